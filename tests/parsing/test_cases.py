"""Edge-case outputs with their expected parse. The labels in the case files are model-labelled."""

import json
from pathlib import Path

import pytest

from tests.parsing.helpers import decode_calls, parse_all_chunkings, serialize_calls
from tests.parsing.reference_outputs import CASES, SAMPLE_FORMATS, TOOLS


def read_cases(file_name):
    lines = Path(__file__).with_name(file_name).read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


LABELLED_CASES = read_cases("cases.jsonl")
DAMAGED_CASES = read_cases("sloppy_cases.jsonl") + read_cases("reported_cases.jsonl")


@pytest.mark.parametrize("case", LABELLED_CASES + DAMAGED_CASES, ids=lambda case: case["id"])
def test_labelled_output(case):
    expected = case["expect"]
    expected_calls = [(call["name"], call["arguments"]) for call in expected["calls"]]
    turn = parse_all_chunkings(
        case["format"], case["tools"], case["output"], case["starts_in_reasoning"]
    )
    assert serialize_calls(decode_calls(turn)) == serialize_calls(expected_calls)
    assert (turn.text, turn.reasoning) == (expected["content"], expected["reasoning"])
    assert (turn.unfinished is not None) == expected["incomplete"]
    assert bool(turn.malformed) == expected.get("malformed", False)


@pytest.mark.parametrize("format_name", SAMPLE_FORMATS)
def test_reference_output(format_name):
    for generic_case in CASES:
        if format_name in generic_case.unsupported_formats:
            continue
        case = generic_case.adapt_to_format(format_name)
        turn = parse_all_chunkings(format_name, TOOLS, case.render_output(format_name))
        complete_calls = case.calls[:-1] if case.truncate_after else case.calls
        assert serialize_calls(decode_calls(turn)) == serialize_calls(complete_calls), case.name
        assert turn.text == case.content, case.name
        assert (turn.unfinished is not None) == bool(case.truncate_after), case.name
        assert not turn.malformed, case.name
