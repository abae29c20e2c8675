"""With mask_bounds=False, an out-of-bounds value passes the grammar and fails validation."""

import json

import pytest

from callwright.constraints import constrain
from callwright.conversation import Call
from callwright.errors import RequestError
from callwright.formats import Format
from callwright.limits import Limits
from callwright.parsing import parse
from callwright.schema import validator
from tests.constraints.builders import (
    STRING,
    build_object,
    build_tool,
)
from tests.constraints.matchers import (
    accepts_text,
    create_matcher,
)

HERMES = Format.named("hermes")
AMOUNT = {"type": "integer", "maximum": 500}
# A schema, a value that violates only its bounds, and the keywords of those bounds.
OUT_OF_BOUNDS = [
    (AMOUNT, 2500, "maximum"),
    ({"type": "integer", "minimum": 100}, 18, "minimum"),
    ({"type": "number", "exclusiveMinimum": 0}, -2.5, "exclusiveMinimum"),
    ({"type": "number", "multipleOf": 0.01}, 1.234, "multipleOf"),
    ({"type": "integer", "minimum": 5, "maximum": 5}, 55, "maximum, minimum"),
    ({"type": "string", "maxLength": 4}, "/tmp/file", "maxLength"),
    ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 2}, "abc", "maxLength"),
    ({"type": "array", "items": STRING, "maxItems": 1}, ["a", "b"], "maxItems"),
    ({"type": "array", "prefixItems": [STRING, STRING], "maxItems": 0}, ["a", "b"], "maxItems"),
    (
        {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        ["a", "a"],
        "uniqueItems",
    ),
    ({"type": "object", "maxProperties": 1}, {"a": 1, "b": 2}, "maxProperties"),
    ({"type": "object", "propertyNames": {"maxLength": 1}}, {"ab": 1}, "maxLength"),
    ({"enum": [250, 2500], **AMOUNT}, 2500, "maximum"),
    ({"$ref": "#/$defs/amount"}, 2500, "maximum"),
    ({"allOf": [{"type": "integer"}, {"maximum": 500}]}, 2500, "maximum"),
    ({"anyOf": [AMOUNT, STRING]}, 2500, "maximum"),
    ({"anyOf": [{**AMOUNT, "minimum": 501}, STRING]}, 2500, "maximum, minimum"),
    ({"oneOf": [AMOUNT, {"type": "null"}]}, 2500, "maximum, oneOf"),
    ({"if": STRING, "then": STRING, "else": AMOUNT}, 2500, "if, maximum"),
]


def build_tools(schema, strict=True):
    return [build_tool("f", build_object(["v"], v=schema) | {"$defs": {"amount": AMOUNT}}, strict)]


@pytest.mark.parametrize(
    ("name", "language"),
    [
        *((name, "lark") for name in ("hermes", "qwen3_coder", "gemma4", "pythonic", "minimax_m3")),
        pytest.param("hermes", "gbnf", marks=pytest.mark.llama_cpp),
    ],
)
def test_out_of_bounds_argument_reaches_the_validator_unchanged(name, language):
    fmt = Format.named(name)
    for schema, value, keywords in OUT_OF_BOUNDS:
        tools = build_tools(schema)
        constraint = constrain(fmt, tools, "required", may_reason=False, mask_bounds=False)
        text = fmt.render([Call("", "f", json.dumps({"v": value}))])
        assert accepts_text(create_matcher(constraint, language), text), schema
        (call,) = parse(fmt, tools, text).calls
        assert json.loads(call.arguments) == {"v": value}
        assert not validator(tools[0]["function"]["parameters"]).is_valid(call.arguments)
        (adjustment,) = constraint.unenforced(language)
        assert adjustment.startswith(f"tool f: {keywords}")
        assert constraint.list_masked_bounds(language) == []


@pytest.mark.parametrize("mask_bounds", [False, True])
def test_mask_bounds_applies_to_response_format_and_json_schema(mask_bounds):
    for schema, value, _ in OUT_OF_BOUNDS:
        tools = build_tools(schema)
        arguments = json.dumps({"v": value})
        specification = {"schema": tools[0]["function"]["parameters"], "strict": True}
        response_format = {"type": "json_schema", "json_schema": specification}
        constraint = constrain(HERMES, [], response_format=response_format, mask_bounds=mask_bounds)
        assert accepts_text(create_matcher(constraint), arguments) != mask_bounds, schema
        if "propertyNames" not in schema and "uniqueItems" not in schema:  # never printed
            constraint = constrain(HERMES, tools, "required", mask_bounds=mask_bounds)
            printed, fmt = constraint.json_schema()
            assert (
                validator(printed).is_valid(fmt.render([Call("", "f", arguments)])) != mask_bounds
            )


@pytest.mark.parametrize(
    ("schema", "invalid"),
    [
        (AMOUNT, 2.5),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "a"),
        ({"type": "string", "pattern": "^a+$", "maxLength": 3}, "b"),
        ({"type": "string", "format": "date", "maxLength": 10}, "today"),
        ({"type": "array", "minItems": 1, "maxItems": 2}, []),
        ({"enum": [250, 2500], **AMOUNT}, 25),
    ],
)
def test_other_keywords_stay_in_the_grammar(schema, invalid):
    constraint = constrain(HERMES, build_tools(schema), "required", mask_bounds=False)
    text = HERMES.render([Call("", "f", json.dumps({"v": invalid}))])
    assert not accepts_text(create_matcher(constraint), text)


@pytest.mark.parametrize("mask_bounds", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        {**AMOUNT, "minimum": 501},
        {**AMOUNT, "enum": [2500]},
        {"type": "integer", "minimum": 1, "maximum": 4, "multipleOf": 5},
        {"type": "string", "minLength": 3, "maxLength": 2},
        {"type": "string", "pattern": "^abc$", "maxLength": 2},
        {"type": "string", "format": "uuid", "maxLength": 32},
        {"type": "array", "minItems": 3, "maxItems": 2},
        {"type": "object", "required": ["a", "b"], "maxProperties": 1},
    ],
)
def test_unsatisfiable_schema_is_rejected(schema, mask_bounds):
    with pytest.raises(RequestError, match="tool 'f'"):
        constrain(HERMES, build_tools(schema), mask_bounds=mask_bounds).lark()


@pytest.mark.parametrize("number", ["1e1000", "1.5E-0001", "9" * 400, "0." + "1" * 400])
def test_digits_of_a_number_are_never_masked(language, number):
    constraint = constrain(HERMES, build_tools({"type": "number"}), "required", mask_bounds=False)
    text = f'<tool_call>\n{{"name": "f", "arguments": {{"v": {number}}}}}\n</tool_call>'
    assert accepts_text(create_matcher(constraint, language), text)


def test_masked_bounds_are_listed_for_each_language():
    tools = build_tools({"type": ["string", "integer"], "maxLength": 5000, "maximum": 500})
    constraint = constrain(HERMES, tools)
    assert list(map(str, constraint.list_masked_bounds("lark"))) == [
        "tool f: masked maxLength, maximum"
    ]
    assert list(map(str, constraint.list_masked_bounds("gbnf"))) == ["tool f: masked maximum"]


def test_non_strict_bounds_are_never_masked():
    tools = build_tools(AMOUNT, strict=False)
    assert constrain(HERMES, tools).lark() == constrain(HERMES, tools, mask_bounds=False).lark()
    assert constrain(HERMES, tools).list_masked_bounds("lark") == []


def test_enum_pattern_timeout_is_a_request_error():
    tools = build_tools({"enum": ["a" * 60 + "b"], "pattern": r"^(?=a)(a+)+\1$"})
    with pytest.raises(RequestError, match=r"tool 'f'.*check_seconds \(0.01 s\)"):
        constrain(HERMES, tools, limits=Limits(check_seconds=0.01))
