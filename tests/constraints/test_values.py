"""The values that each schema keyword accepts, in every grammar language."""

import copy
import json
import random
from decimal import Decimal

import pytest

from callwright.constraints import constrain, shown_parameters
from callwright.constraints.string_formats import EXACT_FORMAT_PATTERNS
from callwright.conversation import Call, Tool
from callwright.errors import RequestError
from callwright.formats import Format
from callwright.parsing import parse
from callwright.schema import validator
from tests.constraints.builders import (
    INTEGER,
    STRING,
    build_call,
    build_object,
    build_tool,
)
from tests.constraints.matchers import (
    accepts_prefix,
    accepts_text,
    create_matcher,
    sample_output,
)
from tests.schema.test_ecmascript import JAVASCRIPT_CASES


class ToolGrammar:
    """One tool's grammar in a real engine. `in` tests whether it accepts the given arguments."""

    def __init__(self, schema, language, strict=True, name="hermes"):
        self.fmt = Format.named(name)
        self.tools = [build_tool("f", schema, strict)]
        self.constraint = constrain(self.fmt, self.tools, "required", False, may_reason=False)
        self.matcher = create_matcher(self.constraint, language)

    def __contains__(self, value):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return accepts_text(self.matcher, self.fmt.render([Call("", "f", text)]))

    def sample_arguments(self, count):
        rng = random.Random(0)
        fragments = [b'"', b"}", b"]", b"\n</parameter>\n</function>"]
        turns = (sample_output(self.matcher, fragments, rng) for _ in range(count))
        texts = [bytes(turn).decode(errors="replace") for turn in turns if turn]
        assert len(texts) > count // 2
        return [parse(self.fmt, self.tools, text).calls[0].arguments for text in texts]


def build_parameters(schema):
    """Return parameters whose only property, `v`, has `schema`."""
    return build_object(["v"], v=schema)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["é\n", "abc"], ["a", "abcd"]),
        ({"type": "string", "pattern": '^a"|b$'}, ['a"x', "xb"], ["xa", "bx"]),
        ({"type": "string", "pattern": r"^([a-c]*,?)*\.[^\d-]{1,2}$"}, ["ab,c.x"], [".1", "d.x"]),
        ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 2}, ["ab"], ["", "abc"]),
        ({"type": "string", "pattern": r"^[\w-.]+$"}, ["a-b.c"], ["a,b"]),
        ({"type": "string", "pattern": r"^\${.*}$"}, ["${x}"], ["$x"]),
        ({"type": "string", "pattern": r"^\<a{,2}\>\a\cJ$"}, ["<a{,2}>a\n"], ["<aa>a\n"]),
        ({"type": "string", "pattern": r"^\ud83d\ude00$"}, ["😀"], ["a"]),
        ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29", "2024-04-31"]),
        ({"enum": [1, "a", None, {"k": [2]}], "not": False, "minimum": 2}, ["a", {"k": [2]}], [1]),
        ({"type": "integer", "multipleOf": 15, "minimum": 1, "maximum": 50}, [45], [0, 20, 60]),
        ({"type": "number", "multipleOf": 0.01, "exclusiveMinimum": 0}, [0.01, 7], [0, 0.011]),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        (
            {"prefixItems": [STRING], "items": INTEGER, "minItems": 2},
            [["a", 1, 2]],
            [["a"], [1, 1]],
        ),
        ({"items": [STRING, INTEGER], "additionalItems": False}, [[], ["a"]], [["a", 1, 1]]),
        ({"items": {"enum": [1, 2, 3]}, "uniqueItems": True}, [[], [3, 1, 2]], [[1, 2, 1]]),
        ({"allOf": [{"minimum": 2}, {"type": "integer", "maximum": 3}]}, [2, 3], [1, 4, 2.5]),
        (
            {"anyOf": [{"not": {}}, build_object(["a"], a=STRING), build_object([], a=INTEGER)]},
            [{"a": 1}],
            [1],
        ),
        ({"properties": {"a": INTEGER}}, [{"a": 1, "ab": "x", "b": []}, 1], [{"a": "x"}]),
        ({"items": {"type": "integer", "minimum": 1.2, "maximum": 1.8}}, [[]], [[1], [2]]),
        ({"properties": {"a": False}}, [{"b": 1}], [{"a": 1}]),
        ({"additionalProperties": INTEGER, "maxProperties": 1}, [{"x": 1}], [{"x": 1, "y": 1}]),
        ({"propertyNames": {"enum": ["x", "y"]}, "minProperties": 1}, [{"y": 1}], [{}, {"z": 1}]),
        (
            {"anyOf": [INTEGER, {"type": "array", "items": {"$ref": "#/properties/v"}}]},
            [[[1]]],
            [[""]],
        ),
    ],
)
def test_keyword_accepts_only_valid_values(language, schema, valid, invalid):
    grammar = ToolGrammar(build_parameters(schema), language)
    assert [value for value in valid if {"v": value} not in grammar] == []
    assert [value for value in invalid if {"v": value} in grammar] == []


@pytest.mark.parametrize(("pattern", "valid", "invalid"), JAVASCRIPT_CASES)
def test_javascript_pattern_is_enforced_or_reported(language, pattern, valid, invalid):
    grammar = ToolGrammar(build_parameters({"type": "string", "pattern": pattern}), language)
    assert {"v": valid} in grammar
    is_reported = grammar.constraint.unenforced(language) == ["tool f: pattern"]
    assert ({"v": invalid} in grammar) == is_reported


@pytest.mark.parametrize("draft", ["04", "07"])
def test_keywords_beside_a_reference_apply_in_every_draft(draft):
    schema = build_parameters({"$ref": "#/definitions/R<a b>", "enum": ["ls", 1]})
    schema["definitions"] = {"R<a b>": STRING}
    schema["$schema"] = f"http://json-schema.org/draft-{draft}/schema#"
    grammar = ToolGrammar(schema, "lark")
    assert [value for value in ("ls", "rm", 1) if {"v": value} in grammar] == ["ls"]


def test_number_ranges_agree_with_arithmetic():
    rng = random.Random(1)

    def generate_number():
        if rng.random() < 0.25:
            return Decimal(0)
        return Decimal(rng.randint(-1200, 1200)).scaleb(-rng.choice([0, 0, 1, 2, 4]))

    for _ in range(80):
        low, high = sorted((generate_number(), generate_number() + 2))
        high += 3
        bounds = [
            (rng.choice(["minimum", "exclusiveMinimum"]), float(low)),
            (rng.choice(["maximum", "exclusiveMaximum"]), float(high)),
        ]
        schema = {"type": rng.choice(["integer", "number"])}
        schema |= rng.sample(bounds, rng.randint(1, 2))
        schema |= rng.choice([{}, {}, {"multipleOf": 0.1}, {"multipleOf": 3}])
        schema = build_parameters(schema)
        grammar = ToolGrammar(schema, "lark")
        offsets = [Decimal(text) for text in ("0", "-1", "1", ".001", "-.1")]
        boundary_values = [bound + offset for bound in (low, high) for offset in offsets]
        for value in (*boundary_values, *(generate_number() for _ in range(10))):
            text = f'{{"v": {value.normalize() + 0:f}}}'
            assert (text in grammar) == validator(schema).is_valid(text), (schema, text)


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4"])
def test_lark_enforces_multiple_of_in_an_unbounded_range(name):
    schema = build_parameters({"type": ["integer", "null"], "multipleOf": 15, "minimum": 1})
    grammar = ToolGrammar(schema, "lark", name=name)
    accepted = [value for value in (None, 0, 15, 20, 1500) if {"v": value} in grammar]
    assert accepted == [None, 15, 1500]
    assert grammar.constraint.unenforced("gbnf") == ["tool f: multipleOf"]


@pytest.mark.parametrize("name", EXACT_FORMAT_PATTERNS)
def test_exact_format_generates_only_valid_strings(name):
    schema = build_parameters({"type": "string", "format": name})
    for arguments in ToolGrammar(schema, "lark").sample_arguments(20):
        assert validator(schema).is_valid(arguments), arguments


def test_key_order(language):
    schema = {"properties": {"a": INTEGER, "b": INTEGER, "c": INTEGER}, "required": ["b"]}
    non_strict = ToolGrammar(schema, language, strict=False)
    strict = ToolGrammar(schema, language)
    assert list(shown_parameters(Tool("f", "", schema))["properties"]) == ["b", "a", "c"]
    assert list(shown_parameters(Tool("f", "", schema, True))["properties"]) == ["a", "b", "c"]
    assert {"b": 1, "c": 1, "a": 1} in non_strict
    assert {"a": 1, "b": 1} not in non_strict
    assert {"b": 1, "x": 1} not in non_strict
    assert '{"b": 1, "a": 1, "a": 1}' not in non_strict
    assert {"a": 1, "b": 1, "x": 1} in strict
    assert {"b": 1, "a": 1} not in strict
    assert '{"b":\n\n1}' not in non_strict


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_wide_non_strict_object_rejects_repeats_of_its_first_optional_keys(language, name):
    keys = [f"key{index}" for index in range(70)]
    grammar = ToolGrammar({"properties": dict.fromkeys(keys, INTEGER)}, language, False, name)
    assert dict.fromkeys(reversed(keys), 1) in grammar
    text = grammar.fmt.render([build_call("f", key1=1, key69=1, key2=1)])
    assert accepts_text(grammar.matcher, text)
    assert not accepts_text(grammar.matcher, text.replace("key2", "key1"))


def test_max_items_applies_to_unique_items_of_a_large_enum(language):
    schema = {"items": {"enum": list(range(70))}, "uniqueItems": True, "maxItems": 70}
    grammar = ToolGrammar(build_parameters(schema), language)
    assert {"v": list(range(70))} in grammar
    assert {"v": [69] * 71} not in grammar
    assert grammar.constraint.unenforced(language) == ["tool f: uniqueItems"]


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "pythonic", "minimax_m3"])
def test_undeclared_keys_in_every_codec(language, name):
    counts = {"type": "object", "additionalProperties": INTEGER}
    schema = {"properties": {"n": counts}, "additionalProperties": counts}
    grammar = ToolGrammar(schema, language, name=name)
    value = {"n": {"a": 1}, "nn": {"b": 2}}
    assert value in grammar
    assert {"x": {"a": "one"}} not in grammar
    if name == "minimax_m3":  # Its grammar cannot make an end tag repeat an undeclared key.
        text = grammar.fmt.render([Call("", "f", json.dumps(value))])
        text = text.replace("</nn>", "</m>").replace("</b>", "</invoke>")
        assert accepts_text(grammar.matcher, text)
        assert json.loads(parse(grammar.fmt, grammar.tools, text).calls[0].arguments) == value


def test_invalid_keywords_of_a_non_strict_schema_are_ignored(language):
    properties = {
        "a": {"type": "dict", "required": True},
        "b": {"type": "integer", "enum": ["1"], "maximum": 0},
        "c": {"$ref": "#/nowhere"},
        "d": {"type": "string", "nullable": True, "pattern": "("},
        "e": {"type": "object"},
    }
    schema = {"properties": properties, "required": ["a", "undeclared"]}
    grammar = ToolGrammar(schema, language, strict=False)
    assert {"a": {}, "undeclared": 1, "e": {"x": 1}, "b": 5, "c": [], "d": None} in grammar
    assert {"a": 1, "undeclared": 1, "d": 1} not in grammar
    assert {"x": 1} in ToolGrammar({"type": "string"}, language, strict=False)
    assert grammar.constraint.unenforced(language) == []


def test_malformed_schema_compiles_or_raises_request_error():
    rng = random.Random(2)
    keywords = [
        *("type", "enum", "const", "properties", "required", "items", "prefixItems", "anyOf"),
        *("allOf", "oneOf", "$ref", "$id", "not", "if", "then", "additionalProperties"),
        *("patternProperties", "propertyNames", "pattern", "format", "minimum", "multipleOf"),
        *("maxLength", "minItems", "nullable", "unevaluatedProperties"),
    ]

    def generate_json(depth):
        scalars = [None, True, False, 0, 2, -1.5, "", "#", "a", "object", "string", "[", ["a"]]
        category = rng.randrange(4) if depth else 0
        if category > 1:
            return {rng.choice([*keywords, "a"]): generate_json(depth - 1) for _ in range(3)}
        return [generate_json(depth - 1)] if category else rng.choice(scalars)

    for _ in range(200):
        schema = {"properties": {"a": generate_json(3)}, rng.choice(keywords): generate_json(2)}
        name = rng.choice(["hermes", "qwen3_coder", "gemma4", "minimax_m3"])
        ToolGrammar(schema, "lark", strict=False, name=name)
        shown_parameters(Tool("f", "", schema))
        try:
            ToolGrammar(schema, "lark", name=name)
        except RequestError as error:
            assert "tool 'f'" in error.message


def test_definitions_are_scoped_to_their_tool(language):
    tools = [
        build_tool(
            name,
            build_parameters({"$ref": "#/$defs/Item"})
            | {"$defs": {"Item": build_object(["x"], x=item)}},
            True,
        )
        for name, item in (("f", STRING), ("g", INTEGER))
    ]
    original = copy.deepcopy(tools)
    fmt = Format.named("hermes")
    constraint = constrain(fmt, tools, "required")
    matcher = create_matcher(constraint, language)
    schema, output_format = constraint.json_schema()
    for name, value, is_valid in (("f", "a", True), ("g", 1, True), ("f", 1, False)):
        calls = [Call("", name, json.dumps({"v": {"x": value}}))]
        assert accepts_text(matcher, fmt.render(calls)) == is_valid
        assert validator(schema).is_valid(output_format.render(calls)) == is_valid
        indented = json.dumps(json.loads(output_format.render(calls)), indent=1)
        (parsed,) = parse(output_format, tools, indented).calls
        assert (parsed.name, json.loads(parsed.arguments)) == (name, {"v": {"x": value}})
    assert tools == original


def test_inexpressible_keywords_are_unenforced(language):
    schema = build_object(
        ["a"],
        a={"type": "string", "pattern": "^(?!x)", "maxLength": 10**9},
        b={"type": "array", "uniqueItems": True, "items": INTEGER},
        c={"type": "integer", "minimum": 0, "maximum": 1e300},
    )
    grammar = ToolGrammar(schema, language)
    assert {"a": "x", "b": [1, 1], "c": 5} in grammar
    assert {"a": "", "c": -1} not in grammar
    assert grammar.constraint.unenforced(language) == [
        "tool f: maxLength, maximum, pattern, uniqueItems"
    ]


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_intersection_that_exceeds_llguidance_limits_is_unenforced(name):
    schema = build_parameters({"type": "string", "pattern": "^(a.b|c)*$", "minLength": 90_000})
    grammar = ToolGrammar(schema, "lark", name=name)
    assert grammar.constraint.unenforced("lark") == ["tool f: minLength, pattern"]


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "minimax_m3", "pythonic"])
def test_length_keywords_apply_to_raw_strings(name):
    schema = build_parameters({"type": ["string", "null"], "minLength": 5, "maxLength": 8})
    grammar = ToolGrammar(schema, "lark", name=name)
    assert {"v": "a<b\nc"} in grammar
    assert {"v": None} in grammar
    assert {"v": "abc"} not in grammar
    assert {"v": "abcdefghi"} not in grammar
    assert all(map(validator(schema).is_valid, grammar.sample_arguments(8)))


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {
            "allOf": [
                {"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(60)
            ]
        },
        build_object([], **{f"key{n}": STRING for n in range(490)}),
        build_object([], **{f"key{n}": STRING for n in range(3000)}),
        build_object([], **{f"key{n}": {"type": "string", "maxLength": 900} for n in range(5)}),
        build_parameters({"type": "string", "pattern": r"^(a{900}){900}$|^\w{0,1500}$"})
        | {"required": []},
    ],
    ids=["loop", "product", "wide", "wider", "counts", "repeats"],
)
def test_large_schemas_compile(language, schema):
    for strict in (False, "pattern" not in str(schema)):
        matcher = ToolGrammar(schema, language, strict).matcher
        assert accepts_prefix(matcher, b'<tool_call>\n{"name": "f", "arguments": {')
        assert matcher.list_allowed_tokens()
