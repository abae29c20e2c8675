"""Measure callwright's overhead in front of an engine: first-token latency, CPU and memory.

    python -m bench.engines [latency] [tokens] [streams]

The engine is a mock on loopback, and callwright is a real `callwright serve` process.
"""

import asyncio
import contextlib
import json
import re
import resource
import statistics
import subprocess
import sys
import time

import aiohttp

from bench.engines.serving import build_unique_body, measure_first_token_ms, start_callwright
from bench.process_stats import get_cpu_seconds, get_peak_rss_mb
from tests.engines.mock_engines import MockEngine, MockSglang, MockVllm, ScriptedModel
from tests.engines.programs import find_free_port
from tests.support.request_bodies import PATHS, SIZES, build_request_body
from tests.support.server import JSON_HEADERS, ServerClient

TEMPLATES = ("Qwen-Qwen3-0.6B", "Qwen3-Coder", "GLM-4.6", "Kimi-K2-Thinking", "openai-gpt-oss-120b")
ROUND_COUNT = 15
STREAM_COUNT = 1000
FILLER_TOKEN = " zebra"
CALL_PREFIX = ["<tool_call>", '\n{"name": "tool_0", "arguments": {"path": "']
CALL_SUFFIX = ['", "limit": 3}}\n', "</tool_call>"]
STREAM_END = re.compile(rb"\[DONE\]|message_stop|response\.completed")


@contextlib.contextmanager
def start_baseline_relay(engine_class: type[MockEngine]):
    """Yield a mock engine of `engine_class`, and a relay that does not parse its stream."""
    server = ServerClient(find_free_port())
    with engine_class(ScriptedModel()).run_server() as engine:
        module = "bench.engines.baseline_relay"
        command = [sys.executable, "-u", "-m", module, engine.url, str(server.port)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server.process:
            try:
                server.process.stdout.readline()  # aiohttp prints a line once it is listening.
                yield engine, server
            finally:
                server.process.terminate()


def report_first_token_latency():
    """Time the first turn of a new 100 KB conversation, and the next turn in each dialect."""
    print("| Template | First turn |", " | ".join(f"Second, {dialect}" for dialect in PATHS), "|")
    print("|---" * 5 + "|")
    for template_name in TEMPLATES:
        first_turn_ms = []
        second_turn_ms = {dialect: [] for dialect in PATHS}
        with start_callwright(MockVllm, template_name) as (engine, server):
            for round_index in range(ROUND_COUNT):
                for dialect in PATHS:
                    for turn_count, samples in (19, first_turn_ms), (20, second_turn_ms[dialect]):
                        size = SIZES["100k"] | {"turns": turn_count}
                        body = build_unique_body(dialect, size, f"{dialect}{round_index}")
                        samples.append(measure_first_token_ms(engine, server, dialect, body))
                        time.sleep(0.005)
        medians = map(statistics.median, [first_turn_ms, *second_turn_ms.values()])
        print(f"| {template_name} |", " | ".join(f"{median:.1f} ms" for median in medians), "|")


def build_output_tokens(filler_count, is_tool_call):
    filler_tokens = [FILLER_TOKEN] * filler_count
    return [*CALL_PREFIX, *filler_tokens, *CALL_SUFFIX] if is_tool_call else filler_tokens


def build_paced_model(tokens, step_seconds, start_barrier=None):
    """Return a mock model that generates one of `tokens` per step, for all streams in lockstep."""

    async def generate_tokens(prompt, structural_tag, max_tokens):
        if start_barrier:
            await start_barrier.wait()
        for token in tokens:
            yield token
            await asyncio.sleep(step_seconds - time.monotonic() % step_seconds)

    return generate_tokens


async def read_streams(server: ServerClient, dialect, stream_count):
    """Read `stream_count` concurrent streams, and return the number of filler tokens in each."""
    body = json.dumps(build_request_body(dialect, stream=True, **SIZES["2k"]))

    async def read_stream(session):
        async with session.post(server.url + PATHS[dialect], data=body) as response:
            content = await response.read()
        assert STREAM_END.search(content[-8000:]), content[-300:]
        return content.count(FILLER_TOKEN.strip().encode())

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(headers=JSON_HEADERS, connector=connector) as session:
        return await asyncio.gather(*(read_stream(session) for _ in range(stream_count)))


def measure_stream_cpu_us(engine: MockEngine, server: ServerClient, dialect, tokens, stream_count):
    """Return the server's CPU time per stream of `tokens`, in microseconds."""
    engine.model = build_paced_model(tokens, 0.004 + stream_count / 8000)
    start_seconds = get_cpu_seconds(server.process.pid)
    filler_counts = asyncio.run(read_streams(server, dialect, stream_count))
    assert min(filler_counts) >= tokens.count(FILLER_TOKEN)
    return (get_cpu_seconds(server.process.pid) - start_seconds) / stream_count * 1e6


def measure_token_cpu_us(
    engine: MockEngine, server: ServerClient, dialect, is_tool_call, stream_count
):
    """Return the marginal CPU time of a token, from streams that differ by 200 tokens."""
    short_output = build_output_tokens(1, is_tool_call)
    long_output = build_output_tokens(201, is_tool_call)
    measure_stream_cpu_us(engine, server, dialect, short_output, stream_count)  # A warm-up run.
    short_us = measure_stream_cpu_us(engine, server, dialect, short_output, stream_count)
    long_us = measure_stream_cpu_us(engine, server, dialect, long_output, stream_count)
    return (long_us - short_us) / 200


def report_token_cost():
    routes = [
        ("Baseline relay", start_baseline_relay, MockVllm, False),
        ("vLLM", start_callwright, MockVllm, False),
        ("SGLang, incremental", start_callwright, MockSglang, True),
        ("SGLang, cumulative", start_callwright, MockSglang, False),
    ]
    argument_columns = " | ".join(f"Arguments, {dialect}" for dialect in PATHS)
    print(f"| Engine | Streams | Text, chat | {argument_columns} |")
    print("|---" * 6 + "|")
    for label, start_server, engine_class, is_incremental in routes:
        with start_server(engine_class) as (engine, server):
            engine.is_incremental = is_incremental
            for stream_count in 8, 64:
                costs = [measure_token_cpu_us(engine, server, "chat", False, stream_count)]
                for dialect in PATHS:
                    costs.append(measure_token_cpu_us(engine, server, dialect, True, stream_count))
                cells = " | ".join(f"{cost:.0f} µs" for cost in costs)
                print(f"| {label} | {stream_count} | {cells} |")


def report_concurrent_streams():
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    filler_count = 100
    tokens = build_output_tokens(filler_count, is_tool_call=True)
    with start_callwright(MockVllm) as (engine, server):
        engine.model = build_paced_model(tokens, 0.02, asyncio.Barrier(STREAM_COUNT))
        counts = asyncio.run(asyncio.wait_for(read_streams(server, "chat", STREAM_COUNT), 120))
        peak_mb = get_peak_rss_mb(server.process.pid)
    print(
        f"{counts.count(filler_count)} of {STREAM_COUNT} concurrent streams were complete. "
        f"Peak memory: {peak_mb:.0f} MB."
    )


REPORTS = {
    "latency": report_first_token_latency,
    "tokens": report_token_cost,
    "streams": report_concurrent_streams,
}

if __name__ == "__main__":
    for report_name in sys.argv[1:] or REPORTS:
        REPORTS[report_name]()
        print()
