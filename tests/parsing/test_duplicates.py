"""A duplicate key makes its call malformed, and does not affect other calls."""

import json

import pytest

from callwright import Call, Format, parse
from callwright.formats.catalog import FORMATS
from tests.parsing.helpers import build_tool, decode_calls, parse_all_chunkings
from tests.parsing.samples import (
    ORDER_CALL,
    ORDER_SCHEMA,
    ORDER_TOOLS,
    STRING,
    TOOLS,
    build_glm_call,
)


@pytest.mark.parametrize("format_name", FORMATS)
def test_duplicate_key_makes_a_call_malformed(format_name):
    fmt = Format.named(format_name)
    properties = {"rows": {"type": "array", "items": {"type": "object"}}}
    properties |= ORDER_SCHEMA["properties"]
    tools = [{"name": "order", "parameters": {"properties": properties}}]
    for arguments in (
        '{"first": "rm", "other": "ls"}',
        '{"rows": [{"first": "rm", "other": "ls"}]}',
    ):
        calls = [Call("abcdefgh0", "order", arguments), ORDER_CALL]
        output = fmt.render(calls)
        assert len(parse(fmt, tools, output).calls) == 2
        turn = parse_all_chunkings(fmt, tools, output.replace("other", "first"), seed_count=1)
        assert decode_calls(turn) == [("order", {"sku": "42"})]
        assert [call.duplicate_key for call in turn.malformed] == ["first"]


@pytest.mark.parametrize(
    ("format_name", "output"),
    [
        ("hermes", r'<tool_call>{"name": "order", "arguments": {"c": 1, "\u0063": 2}}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {"c": 1, "c": 1}, "name": "order"}</tool_call>'),
        ("hermes", r'<tool_call>{"name":"order","arguments":"{\"c\":1,\"c\":2}"}</tool_call>'),
        ("pythonic", r"[order(a={'c': 1, '\x63': 2})]"),
    ],
)
def test_duplicate_key_is_detected_in_other_serializations(format_name, output):
    turn = parse_all_chunkings(format_name, ORDER_TOOLS, output)
    assert not turn.calls
    assert "duplicate key" in turn.malformed[0].reason


@pytest.mark.parametrize("separators", [(", ", ": "), (",", ":"), (" ,\n", " : ")])
@pytest.mark.parametrize(
    "arguments",
    [
        {"first": "a", "other": "b"},
        {"first": 1, "other": "b"},
        {"a": [{"first": "a", "other": "b"}]},
    ],
)
def test_duplicate_key_is_detected_beside_a_long_string(arguments, separators):
    text = json.dumps({"text": '{"é": 1, "é": 2}' * 50, **arguments}, separators=separators)
    output = Format.named("hermes").render([Call("a", "order", text)])
    assert (
        parse_all_chunkings("hermes", ORDER_TOOLS, output, seed_count=1).calls[0].arguments == text
    )
    turn = parse_all_chunkings(
        "hermes", ORDER_TOOLS, output.replace("other", "first"), seed_count=1
    )
    assert (turn.calls, turn.malformed[0].duplicate_key) == ([], "first")


@pytest.mark.parametrize("schema", [{}, {"type": ["string", "object"]}, {"type": "integer"}])
def test_duplicate_key_is_detected_in_a_buffered_value(schema):
    turn = parse_all_chunkings(
        "glm47", [build_tool("f", v=schema)], build_glm_call(v='{"c": 1, "c": 2}')
    )
    assert not turn.calls
    assert turn.malformed[0].duplicate_key == "c"


@pytest.mark.parametrize("format_name", FORMATS)
def test_equal_keys_in_different_objects_are_not_duplicates(format_name):
    arguments = {"o": {"o": {"a": "x"}, "a": "y"}, "a": "z"}
    output = Format.named(format_name).render([{"name": "f", "arguments": arguments}] * 2)
    assert (
        decode_calls(parse_all_chunkings(format_name, TOOLS, output, seed_count=1))
        == [("f", arguments)] * 2
    )


def test_duplicate_key_outside_the_arguments_is_ignored():
    string_tools = [build_tool("f", a=STRING)]
    turn = parse_all_chunkings("glm47", string_tools, build_glm_call(a='{"c": 1, "c": 2}'))
    assert decode_calls(turn) == [("f", {"a": '{"c": 1, "c": 2}'})]
    output = '<tool_call>{"name": "f", "arguments": {}, "type": {"c": 1, "c": 2}}</tool_call>'
    assert decode_calls(parse_all_chunkings("hermes", TOOLS, output)) == [("f", {})]
