"""Count how each parser reads outputs with the syntax errors that public bug reports describe."""

import argparse
import itertools
import json
from collections import Counter
from enum import IntEnum
from pathlib import Path

from bench.parsers.drivers import DRIVERS, ParseResult, normalize_json
from bench.parsers.tokens import split_into_chunks
from callwright import Format

CASES_PATH = Path(__file__).parents[2] / "tests/parsing/sloppy_cases.jsonl"
PARSER_NAMES = ("callwright", "vllm", "sglang")
CHUNK_SIZES = (1, 4, 11)


class CaseOutcome(IntEnum):
    """Ordered from best to worst."""

    CORRECT = 0
    REPORTED = 1  # The parser raised an exception, or reported a malformed or unfinished call.
    SILENT = 2  # The calls or the text differ from the expected ones, and nothing is reported.


def _classify_result(result: ParseResult, expected: dict) -> CaseOutcome:
    if result.has_error:
        return CaseOutcome.REPORTED
    calls = [(name, normalize_json(arguments)) for name, arguments in result.calls]
    expected_calls = [
        (call["name"], json.dumps(call["arguments"], sort_keys=True)) for call in expected["calls"]
    ]
    if calls == expected_calls and result.content.strip() == expected["content"]:
        return CaseOutcome.CORRECT
    return CaseOutcome.SILENT


def _run_case(parser_name: str, case: dict, chunk_size: int | None) -> CaseOutcome:
    """Parse the output of `case` as a stream, or in one step if `chunk_size` is None."""
    fmt = case["format"].replace("gpt_oss", "gpt-oss")
    output = case["output"]
    if parser_name != "callwright" and fmt != "gpt-oss":
        for stop in Format.named(fmt).stops:  # A peer's server removes the stop token.
            output = output.removesuffix(stop)
    stream = chunk_size is not None
    chunks = split_into_chunks(fmt, output, itertools.repeat(chunk_size)) if stream else [output]
    has_reasoning = bool(case["expect"]["reasoning"])
    run_parser = DRIVERS[parser_name](fmt, case["tools"], chunks, stream, has_reasoning)
    try:
        result = run_parser()
    except Exception:
        return CaseOutcome.REPORTED
    return _classify_result(result, case["expect"])


def report_repairs(options: argparse.Namespace) -> None:
    cases = [json.loads(line) for line in CASES_PATH.read_text(encoding="utf-8").splitlines()]
    print(f"{f'{len(cases)} cases':28}{'correct':>10}{'reported':>10}{'silently wrong':>16}")
    # A case counts with its worst outcome among the chunk sizes.
    modes = {"non-streaming": (None,), "all chunkings": (None, *CHUNK_SIZES)}
    for parser_name, (mode, chunk_sizes) in itertools.product(PARSER_NAMES, modes.items()):
        outcomes = {
            case["id"]: max(_run_case(parser_name, case, size) for size in chunk_sizes)
            for case in cases
        }
        counts = Counter(outcomes.values())
        correct, reported, silent = (counts[outcome] for outcome in CaseOutcome)
        print(f"{parser_name:12}{mode:16}{correct:10}{reported:10}{silent:16}", flush=True)
        for case_id, outcome in outcomes.items():
            if options.verbose and outcome is not CaseOutcome.CORRECT:
                print(f"    {outcome.name.lower():10}{case_id}")
