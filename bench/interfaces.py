"""Measure user-visible latency: each command as a process, and a turn in front of an engine.

python -m bench.interfaces [commands] [turns]
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.engines.serving import build_unique_body, measure_first_token_ms, start_callwright
from callwright import Call, Format
from tests import reference
from tests.engines.mock_engines import MockSglang, MockVllm
from tests.support.request_bodies import PATHS, SIZES, build_filler_text, build_request_body
from tests.support.server import CALLWRIGHT_COMMAND
from tests.support.upstream import run_mock_upstream

ROUND_COUNT = 5
REQUEST_SIZES = {
    "2 KB, 2 tools": SIZES["2k"],
    "1.2 MB, 128 tools": {"tools": 128, "turns": 420, "system": 10000, "about": 900},
}
# For each request size, the length of the argument in the model's output, and its label.
ARGUMENT_LENGTHS = [(20, ""), (1 << 20, ", a call of 1 MB")]
# An installed package has cached bytecode, so the first run is allowed to write it.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"
}


def measure_process_ms(command):
    """Return the median wall time of `command`, excluding one warm-up run."""
    durations = []
    for _ in range(1 + ROUND_COUNT):
        start_time = time.perf_counter()
        result = subprocess.run(command, env=ENVIRONMENT, capture_output=True)
        durations.append((time.perf_counter() - start_time) * 1e3)
        assert result.returncode < 2 and not result.stderr, result.stderr
    return statistics.median(durations[1:])


def render_call(argument_length):
    arguments = json.dumps({"path": build_filler_text(argument_length), "limit": 3})
    return Format.named("qwen3_coder").render([Call("1", "tool_0", arguments)])


def iter_commands(directory, upstream_url):
    """Yield each command with its label. A command's input files last until the next is yielded."""

    def write_file(name, text):
        path = directory / name
        path.write_text(text, encoding="utf-8")
        return path

    for code in "pass", "import callwright", "from callwright import ToolLoop":
        yield f"`python -c '{code}'`", [sys.executable, "-c", code]
    empty_typer_app = "import typer\ndef main(word: str): ...\ntyper.run(main)"
    yield "An empty Typer command", [sys.executable, "-c", empty_typer_app, "word"]
    yield "`--help`", [*CALLWRIGHT_COMMAND, "--help"]
    yield "`formats`", [*CALLWRIGHT_COMMAND, "formats"]
    yield "`check`, 28 requests", [*CALLWRIGHT_COMMAND, "check", upstream_url]
    template_option = ["--template", write_file("template", reference.read_template("Qwen3-Coder"))]
    for size_label, (length, suffix) in zip(REQUEST_SIZES, ARGUMENT_LENGTHS, strict=True):
        label = size_label + suffix
        body = build_request_body("chat", **REQUEST_SIZES[size_label])
        request_path = write_file("request", json.dumps(body))
        output_path = write_file("output", render_call(length))
        parse_command = [*CALLWRIGHT_COMMAND, "parse", output_path, "--tools", request_path]
        explain_command = [*CALLWRIGHT_COMMAND, "explain", request_path, output_path]
        yield f"`parse --format`: {label}", [*parse_command, "--format", "qwen3_coder"]
        yield f"`parse --template`: {label}", [*parse_command, *template_option]
        yield f"`explain`: {label}", [*explain_command, *template_option]


def report_commands():
    print("| Command | Time |\n|---|---|")
    with tempfile.TemporaryDirectory() as directory, run_mock_upstream() as upstream:
        for label, command in iter_commands(Path(directory), upstream.url):
            print(f"| {label} | {measure_process_ms(command):,.0f} ms |")


def measure_two_turns(engine, server, dialect, size, conversation_ids):
    """Return the median first-token latency of a new conversation, and that of its next turn."""
    first_turn_ms = []
    second_turn_ms = []
    next_size = size | {"turns": size["turns"] + 1}
    for conversation_id in itertools.islice(conversation_ids, ROUND_COUNT):
        for turn_size, samples in (size, first_turn_ms), (next_size, second_turn_ms):
            body = build_unique_body(dialect, turn_size, conversation_id)
            samples.append(measure_first_token_ms(engine, server, dialect, body))
    return statistics.median(first_turn_ms), statistics.median(second_turn_ms)


def report_turns():
    print("| Engine | Request |", " | ".join(PATHS), "|")
    print("|---" * 5 + "|")
    conversation_ids = itertools.count()
    for engine_name, engine_class in {"vLLM": MockVllm, "SGLang": MockSglang}.items():
        with start_callwright(engine_class) as (engine, server):
            for label, size in REQUEST_SIZES.items():
                cells = []
                for dialect in PATHS:
                    first_ms, second_ms = measure_two_turns(
                        engine, server, dialect, size, conversation_ids
                    )
                    cells.append(f"{first_ms:.1f}, {second_ms:.1f} ms")
                print(f"| {engine_name} | {label} |", " | ".join(cells), "|")


REPORTS = {"commands": report_commands, "turns": report_turns}

if __name__ == "__main__":
    for report_name in sys.argv[1:] or REPORTS:
        REPORTS[report_name]()
        print()
