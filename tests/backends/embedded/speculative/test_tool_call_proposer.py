"""Drafts of tool calls from their schemas and the last message."""

import json
from itertools import islice

import pytest

from callwright.backends.embedded.speculative.acceptance_rates import AcceptanceRates
from callwright.backends.embedded.speculative.tool_call_proposer import ToolCallProposer
from callwright.conversation import Call, Tool
from callwright.formats import Format
from callwright.formats.catalog import FORMATS
from tests.backends.embedded.hotel_booking import CALLS, MESSAGE, TOOLS


def propose_segments(model_format, tools, message, output):
    proposer = ToolCallProposer(model_format, tools, message)
    proposer.append_output(output)
    # The iterator is unbounded if each predicted call suggests another.
    return list(islice(proposer.propose_segments(), 60))


def propose_text(*arguments):
    return b"".join(segment.text for segment in propose_segments(*arguments))


def propose_after_value(message, schema, value_prefix):
    """Return the first segment after a call's first key and `value_prefix`."""
    tool = Tool("f", "", {"properties": {"a": schema, "b": schema}, "required": ["a", "b"]})
    output = b'<tool_call>[{"name": "f", "arguments": {"a": ' + value_prefix
    return propose_segments(Format.named("json_list"), [tool], message, output)[0]


@pytest.mark.parametrize("format_name", FORMATS)
def test_tool_and_first_argument_are_drafted_from_every_prefix(format_name):
    model_format = Format.named(format_name)
    call = Call("call00001", "book_hotel", json.dumps({"city": "Oslo", "nights": 3}))
    text = model_format.render([call]).encode()
    expected = text[: text.index(b"Oslo") + len(b"Oslo")]
    for length in range(len(expected)):
        output = expected[:length]
        draft = propose_text(model_format, TOOLS, b"Book 3 nights in Oslo.", output)
        assert (output + draft).startswith(expected)


def test_further_call_is_drafted_from_sibling_mentions():
    model_format = Format.named("hermes")
    first_call = model_format.render(CALLS).encode().partition(b"}}")[0]
    draft = propose_text(model_format, TOOLS, MESSAGE.encode(), first_call)
    assert b'{"city": "Oslo", "nights": 12' in draft


@pytest.mark.parametrize("format_name", FORMATS)
def test_malformed_schemas_and_messages_still_give_a_draft(format_name):
    model_format = Format.named(format_name)
    properties = {
        "city": True,
        "nights": {"type": ["array"], "items": []},
        "": {"enum": [{}, None]},
    }
    tools = [Tool("book_hotel", "", {"properties": properties, "required": 3}), Tool("x", "", {})]
    message = MESSAGE.encode() + b" 5% [1,2] '\xff' a.txt"
    output = model_format.render(CALLS).encode()
    drafts = [
        propose_text(model_format, tools, message, output[:length])
        for length in range(0, len(output), 7)
    ]
    assert b"book_hotel" in drafts[0]


def test_nothing_is_drafted_in_normal_content():
    assert propose_text(Format.named("hermes"), TOOLS, MESSAGE.encode(), b"Certainly") == b""


@pytest.mark.parametrize(
    ("message", "schema", "expected"),
    [
        (b"Lend 2.5 million, today", {"type": "integer"}, b"2500000"),
        (b"At 4% a year", {"type": "number"}, b"0.04"),
        (b"At 4% a year", {"type": "integer"}, b"4"),
        (b"Red or Blue", {"type": "array", "items": {"enum": ["blue", "red"]}}, b'["red", "blue"]'),
    ],
)
def test_value_is_converted_to_its_schema_type(message, schema, expected):
    assert propose_after_value(message, schema, b"").text == expected


def test_unpredicted_number_is_less_likely_to_have_ended():
    def get_end_probability(value):
        segment = propose_after_value(b"Add 50 and 60", {"type": "integer"}, value)
        return AcceptanceRates().get_rate((segment.category,))

    assert get_end_probability(b"70") < 0.5 < get_end_probability(b"50")
