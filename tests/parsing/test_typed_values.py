"""The schema determines the type of an unquoted value."""

import pytest

from callwright import Format
from tests.parsing.helpers import build_tool, decode_calls, parse_all_chunkings, serialize_calls
from tests.parsing.samples import INTEGER, NULL, STRING, build_glm_call


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"anyOf": [STRING, NULL]}, "null and void", "null and void"),
        ({"anyOf": [STRING, NULL]}, "12", "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "null"], "enum": ["None", None]}, "None", "None"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "array"]}, "[1, 2]", [1, 2]),
        ({"type": ["string", "array"]}, "[1] is a note", "[1] is a note"),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "12", "12"),
        ({"allOf": [{"minimum": 1}, INTEGER]}, " 12\n", 12),
        ({"oneOf": [{"const": "1"}, {"const": "2"}]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"enum": ["1", 2]}, "1", "1"),
        (INTEGER, "three", "three"),
        (INTEGER, "+1_000", 1000),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "array"}, "['it\\'s', (1, 2,), None]", ["it's", [1, 2], None]),
        ({"type": "array"}, '["</arg_value></tool_call>"]', ["</arg_value></tool_call>"]),
        ({"type": "array"}, r"""["a\/b", 'a\/b']""", ["a/b", "a\\/b"]),
        ({}, "12", 12),
        ({}, '"12"', '"12"'),
        ({}, "12 monkeys", "12 monkeys"),
        ({"$ref": "#/properties/v"}, "x", "x"),
        ({"$ref": "https://example.invalid/schema"}, "x", "x"),
        ({"type": 7, "anyOf": "invalid"}, "x", "x"),
    ],
)
def test_raw_value_takes_its_type_from_the_schema(schema, raw, value):
    turn = parse_all_chunkings(
        Format.named("glm47"), [build_tool("f", v=schema)], build_glm_call(v=raw)
    )
    assert serialize_calls(decode_calls(turn)) == serialize_calls([("f", {"v": value})])


@pytest.mark.parametrize(("tag", "value"), [("text", "12"), ("number", 12)])
def test_discriminator_selects_the_schema_of_later_values(tag, value):
    branches = [
        {"properties": {"type": {"const": "text"}, "v": STRING}},
        {"properties": {"type": {"const": "number"}, "v": INTEGER}},
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"oneOf": branches}}}]
    turn = parse_all_chunkings(Format.named("glm47"), tools, build_glm_call(type=tag, v=12))
    assert decode_calls(turn) == [("f", {"type": tag, "v": value})]
