"""The parser gives a raw value the type that the grammar allowed for it."""

import json

import pytest

from callwright.constraints import constrain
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
    accepts_text,
    create_matcher,
)

QWEN = Format.named("qwen3_coder")
STRING_OR_INTEGER = {"type": ["string", "integer"]}


def parse_arguments(fmt, tools, **arguments):
    (parsed,) = parse(fmt, tools, fmt.render([build_call("f", **arguments)])).calls
    return json.loads(parsed.arguments)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "minimax_m3"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (build_object(["v"], v={"anyOf": [STRING, {"const": False}]}), "true"),
        (build_object(["v"], v={"anyOf": [STRING, {"const": False}]}), False),
        (build_object(["v"], v={"anyOf": [STRING, {"enum": [1, 2]}]}), "3"),
        (build_object(["v"], v={"anyOf": [STRING, {"enum": [1, 2]}]}), 2),
        (build_object(["v"], v={"type": "string", "nullable": True}), "null"),
        ({"allOf": [build_object(["v"], v=STRING_OR_INTEGER), build_object([], v=STRING)]}, "12"),
        (
            {"allOf": [{"properties": {"v": STRING_OR_INTEGER}}], "additionalProperties": STRING},
            "1",
        ),
    ],
)
def test_accepted_value_is_parsed_as_a_valid_one(name, schema, value):
    fmt = Format.named(name)
    tools = [build_tool("f", schema, strict=True)]
    constraint = constrain(fmt, tools, "required", may_reason=False)
    assert accepts_text(create_matcher(constraint), fmt.render([build_call("f", v=value)]))
    assert parse_arguments(fmt, tools, v=value) == {"v": value}
    assert validator(schema).is_valid(json.dumps({"v": value}))
    assert constraint.unenforced("lark") == []


def test_nullable_applies_to_a_non_strict_tool():
    tools = [build_tool("f", build_object(["v"], v={"type": "string", "nullable": True}))]
    assert parse_arguments(QWEN, tools, v=None) == {"v": None}


def test_out_of_bounds_enum_member_keeps_its_type():
    schema = build_object(["v"], v={"anyOf": [STRING, {"enum": [1, 2500], "maximum": 500}]})
    tools = [build_tool("f", schema, strict=True)]
    assert parse_arguments(QWEN, tools, v=2500) == {"v": 2500}
    assert constrain(QWEN, tools).unenforced("lark") == ["tool f: type"]


def test_type_that_depends_on_a_later_key_is_unenforced():
    schema = {
        "anyOf": [build_object(["v"], v=STRING), build_object(["v", "w"], v=INTEGER, w=INTEGER)]
    }
    constraint = constrain(QWEN, [build_tool("f", schema, strict=True)], "required")
    assert constraint.unenforced("lark") == ["tool f: type"]
    assert accepts_text(create_matcher(constraint), QWEN.render([build_call("f", v=1, w=2)]))


def test_string_constant_does_not_mask_an_array_with_the_same_prefix():
    schema = build_object(["v"], v={"anyOf": [{"const": "[1]"}, {"type": "array"}]})
    constraint = constrain(QWEN, [build_tool("f", schema, strict=True)], "required")
    assert accepts_text(create_matcher(constraint), QWEN.render([build_call("f", v=[1, 2])]))


def test_type_declared_by_only_one_open_branch_is_unenforced():
    schema = {"anyOf": [{"properties": {"v": STRING}}, {"required": ["w"]}]}
    assert constrain(QWEN, [build_tool("f", schema, strict=True)]).unenforced("lark") == [
        "tool f: type"
    ]


def test_type_that_depends_on_an_earlier_tag_is_enforced():
    options = [
        build_object(["tag", "v"], tag={"const": tag}, v=schema)
        for tag, schema in (("text", STRING), ("count", INTEGER), ("any", {}))
    ]
    tools = [build_tool("f", {"anyOf": options}, strict=True)]
    assert constrain(QWEN, tools).unenforced("lark") == []
    assert parse_arguments(QWEN, tools, tag="text", v="12")["v"] == "12"
    assert parse_arguments(QWEN, tools, tag="any", v=[1])["v"] == [1]
    assert parse_arguments(QWEN, tools, tag="count", v=12)["v"] == 12


def test_type_is_read_from_a_conditional_subschema():
    schema = {"if": {"required": ["a"]}, "then": {"properties": {"v": STRING}}}
    assert parse_arguments(QWEN, [build_tool("f", schema, strict=True)], v="12") == {"v": "12"}


def test_conditions_apply_inside_a_cdata_section():
    fmt = Format.named("minicpm5")
    tools = [
        build_tool("f", build_object(["v"], v={"type": "string", "minLength": 3}), strict=True)
    ]
    matcher = create_matcher(constrain(fmt, tools, "required"))
    assert accepts_text(matcher, fmt.render([build_call("f", v="a<b")]))
    assert not accepts_text(matcher, fmt.render([build_call("f", v="<")]))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "schema", [{"type": "text"}, {"type": 3}, {"$ref": "#/missing"}, {"anyOf": 1}, False, [1]]
)
def test_invalid_schema_allows_any_type(schema, strict):
    tools = [build_tool("f", build_object(["v"], v=schema), strict)]
    for value in ("text", 12, [1]):
        assert parse_arguments(QWEN, tools, v=value) == {"v": value}


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "minicpm5"])
@pytest.mark.parametrize("string_branch", [build_object(["v"], v=STRING), {"required": ["x"]}])
def test_string_in_another_branch_does_not_mask_the_keys_after_an_array(name, string_branch):
    fmt = Format.named(name)
    array_branch = build_object(["v", "w"], v={"type": "array"}, w=INTEGER)
    tools = [build_tool("f", {"anyOf": [array_branch, string_branch]}, strict=True)]
    constraint = constrain(fmt, tools, "required")
    assert accepts_text(create_matcher(constraint), fmt.render([build_call("f", v=[1], w=2)]))
    assert constraint.unenforced("lark") == ["tool f: type"]


def test_array_after_a_discriminator_is_enforced_despite_a_string_in_another_branch():
    branches = [
        build_object(["tag", "v"], tag={"const": tag}, v=schema)
        for tag, schema in (("text", STRING), ("list", {"type": "array"}))
    ]
    constraint = constrain(QWEN, [build_tool("f", {"anyOf": branches}, strict=True)], "required")
    matcher = create_matcher(constraint)
    assert accepts_text(matcher, QWEN.render([build_call("f", tag="list", v=[1])]))
    assert not accepts_text(matcher, QWEN.render([build_call("f", tag="list", v="text")]))
    assert constraint.unenforced("lark") == []
