"""With `tokens`, only `feed_token` produces a marker."""

import json

import pytest

from callwright import Format, Parser, Turn
from tests.parsing.helpers import decode_calls
from tests.parsing.samples import HERMES, QWEN3_CODER, TOOLS, VALID_CALL

QWEN_TOKENS = {"<tool_call>", "</tool_call>", "<think>", "</think>", "<|im_start|>", "\n\n"}


def feed_segments(fmt, segments, tokens):
    """Parse `segments`, in which a string is text and a one-element list is a special token."""
    parser = Parser(fmt, TOOLS, tokens=tokens)
    events = []
    for segment in segments:
        if isinstance(segment, list):
            events += parser.feed_token(segment[0])
        else:
            events += parser.feed(segment)
    return Turn.from_events(events + parser.finish())


def test_marker_in_ordinary_tokens_is_text():
    segments = [["<think>"], "Not </think> yet.", ["</think>"], VALID_CALL, ["<|im_start|>"]]
    turn = feed_segments(HERMES, segments, QWEN_TOKENS)
    assert (turn.reasoning, turn.text, turn.calls) == (
        "Not </think> yet.",
        VALID_CALL + "<|im_start|>",
        [],
    )


def test_value_may_contain_its_delimiter_as_ordinary_tokens():
    quoted = "\n</parameter>\n</function>\n</tool_call>"
    segments = ["See ", ["<tool_call>"], "!", ["<tool_call>"], "\n<function=f>\n<parameter=a>\n"]
    segments += [["<tool_call>"], quoted, "\n</parameter>\n</function>\n", ["</tool_call>"]]
    turn = feed_segments(QWEN3_CODER, segments, QWEN_TOKENS)
    assert (turn.text, decode_calls(turn)) == (
        "See <tool_call>!",
        [("f", {"a": "<tool_call>" + quoted})],
    )


def test_token_inside_a_value_is_escaped():
    segments = [["<|tool_call>"], "call:f{a:", ['<|"|>'], "x", ['<|"|>'], "y", ['<|"|>'], "}"]
    turn = feed_segments(
        Format.named("gemma4"), [*segments, "<tool_call|>"], {"<|tool_call>", '<|"|>'}
    )
    assert json.loads(turn.calls[0].arguments) == {"a": 'x<|"|>y'}


def test_text_may_end_with_a_marker_that_contains_a_space():
    parser = Parser(Format.named("deepseek_v41"), TOOLS, tokens={"｜DSML｜"})
    events = parser.feed("Use <") + parser.feed_token("｜DSML｜") + parser.feed(" calls>")
    assert Turn.from_events(events + parser.finish()).text == "Use <｜DSML｜ calls>"


def test_end_token_in_the_vocabulary_applies_only_as_a_token():
    parser = Parser("hermes", tokens={"<|im_end|>"})
    events = parser.feed("It is <|im_end|>") + parser.feed_token("<|im_end|>") + parser.finish()
    assert Turn.from_events(events).text == "It is <|im_end|>"


@pytest.mark.parametrize(
    ("format_name", "prefix", "suffix"),
    [
        ("mistral", "[TOOL_CALLS]f[ARGS]", ""),
        ("pythonic", "[f(o=", ")]"),
    ],
)
def test_keys_are_compared_with_their_tokens_restored(format_name, prefix, suffix):
    segments = [prefix + '{"<think>": 1, "', ["<think>"], '": 2}' + suffix]
    turn = feed_segments(format_name, segments, {"<think>"})
    assert not turn.calls
    assert turn.malformed[0].duplicate_key == "<think>"
