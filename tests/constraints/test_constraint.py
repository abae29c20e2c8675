"""The public interface of `constrain` and `Constraint`."""

import re

import pytest
from msgspec.structs import replace

from callwright.constraints import constrain, readable
from callwright.conversation import Request, ToolChoice
from callwright.errors import RequestError
from callwright.formats import Format
from callwright.limits import Limits
from callwright.policy import plan_hosted_request
from callwright.schema import validator
from callwright.tools import read_tool
from tests.constraints.builders import (
    NOW_CALL,
    STRING,
    TOOLS,
    WRITE_CALL,
    build_call,
    build_object,
    build_tool,
)
from tests.constraints.matchers import (
    MATCHER_CLASSES,
    LlguidanceMatcher,
    accepts_text,
    accepts_tokens,
    create_matcher,
)
from tests.constraints.policy_cases import encode_text

HERMES = Format.named("hermes")
QWEN = Format.named("qwen3_coder")
NAMED_CHOICE = {"type": "function", "function": {"name": "now"}}
PATCH_GRAMMAR = 'start: "*** Begin" LF line+ "*** End" LF?\nline: "+" /(.*)/ LF\n%import common.LF'


@pytest.mark.parametrize(
    ("tool_choice", "choice"),
    [
        (None, ToolChoice()),
        ("none", ToolChoice("none")),
        (NAMED_CHOICE, ToolChoice("required", ("now",), is_named=True)),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED_CHOICE]}},
            ToolChoice("auto", ("now",)),
        ),
    ],
)
def test_tool_choice_is_normalized(tool_choice, choice):
    assert constrain(HERMES, TOOLS, tool_choice).choice == choice


@pytest.mark.parametrize(
    ("name", "tools", "choice", "param", "message"),
    [
        ("hermes", TOOLS, "any", "tool_choice", "must be"),
        ("hermes", [], "required", "tool_choice", "no tool"),
        ("hermes", TOOLS[:1], NAMED_CHOICE, "tool_choice", "'now'"),
        ("hermes", TOOLS * 2, "auto", "tools", "twice"),
        ("hermes", [build_tool("a b", {})], "auto", "tools", "'a b'"),
        ("hermes", [build_tool(f"t{n}", {}) for n in range(1025)], "auto", "tools", "1024"),
        (
            "hermes",
            [build_tool("f", build_object([], a={"type": "text"}), True)],
            "auto",
            "tools",
            "'f'.*/a/type",
        ),
        ("hermes", [build_tool("f", build_object(["a"]), True)], "auto", "tools", "'f'.*required"),
        (
            "hermes",
            [build_tool("f", build_object(["a"], a={"$ref": "#"}), True)],
            "auto",
            "tools",
            "'f'",
        ),
        (
            "qwen3_coder",
            [build_tool("f", build_object(["a>"], **{"a>": STRING}))],
            "auto",
            "tools",
            "'a>'",
        ),
        (
            "pythonic",
            [build_tool("f", build_object([], **{"a b": STRING}), True)],
            "auto",
            "tools",
            "'a b'",
        ),
    ],
)
def test_invalid_request_is_rejected(name, tools, choice, param, message):
    with pytest.raises(RequestError, match=message) as error:
        constrain(Format.named(name), tools, choice).lark()
    assert error.value.param == param


def test_optional_key_that_cannot_be_encoded_is_omitted():
    matcher = create_matcher(constrain(QWEN, [build_tool("f", build_object([], **{"a>": STRING}))]))
    assert accepts_text(matcher, QWEN.render([build_call("f")]))
    assert not accepts_text(matcher, QWEN.render([build_call("f", **{"a>": ""})]))


def test_json_schema_needs_a_required_call():
    with pytest.raises(RequestError, match="optional"):
        constrain(HERMES, TOOLS, "auto").json_schema()
    schema, output_format = constrain(HERMES, TOOLS, NAMED_CHOICE).json_schema()
    results = [
        validator(schema).is_valid(output_format.render([NOW_CALL] * count) or "[]")
        for count in range(3)
    ]
    assert results == [False, True, False]


def test_calls_stop_at_the_limit():
    matcher = create_matcher(constrain(HERMES, TOOLS, limits=Limits(calls=2)))
    assert accepts_text(matcher, HERMES.render([NOW_CALL] * 2))
    assert not accepts_text(matcher, HERMES.render([NOW_CALL] * 3))


def test_markup_up_to_the_first_value_is_forced():
    named = {"type": "function", "function": {"name": "write"}}
    matcher = create_matcher(constrain(HERMES, TOOLS, named, may_reason=False))
    matcher.reset_state()
    assert (
        matcher.native_matcher.compute_ff_bytes()
        == b'<tool_call>\n{"name": "write", "arguments": {"text": "'
    )


def test_special_token_is_not_matched_by_its_text(language):
    vocabulary = {"<tool_call>": 257, "</tool_call>": 258}
    text = HERMES.render([NOW_CALL])
    for choice in ("auto", "required"):
        grammar = getattr(constrain(HERMES, TOOLS, choice), language)(vocabulary)
        matcher = MATCHER_CLASSES[language](grammar, tuple(vocabulary))
        assert accepts_tokens(matcher, encode_text(text, vocabulary))
        assert not accepts_text(matcher, text)
        quoted_tags = encode_text("Calls go in <tool_call></tool_call> tags.", vocabulary)
        assert accepts_tokens(matcher, quoted_tags) == (choice == "auto")


def test_maximum_number_of_tools(language):
    tools = [
        build_tool(f"tool_{n}", build_object([f"k{n % 9}"], **{f"k{n % 9}": STRING}))
        for n in range(1024)
    ]
    matcher = create_matcher(constrain(HERMES, tools), language)
    assert accepts_text(
        matcher, HERMES.render([build_call("tool_1023", k6=""), build_call("tool_1", k1="")])
    )
    assert not accepts_text(matcher, HERMES.render([build_call("tool_1023", k1="")]))


def test_readable_grammar_is_equivalent():
    tools = [*TOOLS, *build_custom_tools("lark", PATCH_GRAMMAR)]
    grammar = readable(constrain(QWEN, tools).lark())
    assert grammar.startswith("start: answer1 |") and not re.search("[0-9a-fA-F]{14}", grammar)
    turns = (QWEN.render([call], "Hi.") for call in (WRITE_CALL, build_call("write")))
    assert [accepts_text(LlguidanceMatcher(grammar), turn) for turn in turns] == [True, False]


def build_custom_tools(syntax, definition):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return [{"type": "custom", "custom": {"name": "f", "format": grammar}}]


@pytest.mark.parametrize(
    ("syntax", "definition", "valid", "invalid"),
    [
        ("regex", r"\d+/(?s:.)*", "12/<b>\n", "12"),
        ("lark", PATCH_GRAMMAR, "*** Begin\n+a </b>\n*** End\n", "*** Begin\n-a\n*** End"),
        ("lark", 'start: "a" | "b" start', "bba", "bb"),
    ],
)
def test_custom_grammar_is_enforced_on_a_raw_value(syntax, definition, valid, invalid):
    constraint = constrain(QWEN, build_custom_tools(syntax, definition), "required")
    matcher = create_matcher(constraint)
    assert accepts_text(matcher, QWEN.render([build_call("f", input=valid)]))
    assert not accepts_text(matcher, QWEN.render([build_call("f", input=invalid)]))
    assert constraint.unenforced("lark") == []
    assert constraint.unenforced("gbnf") == [f"tool f: {syntax}"]
    assert constrain(HERMES, build_custom_tools(syntax, definition)).unenforced("lark") == [
        f"tool f: {syntax}"
    ]


def test_custom_grammar_that_would_consume_its_end_tag_is_unenforced():
    constraint = constrain(QWEN, build_custom_tools("lark", r"start: /x(.|\n)*/"), "required")
    assert accepts_text(create_matcher(constraint), QWEN.render([build_call("f", input="xy")]))
    assert constraint.unenforced("lark") == ["tool f: lark"]


@pytest.mark.parametrize(
    ("limit", "tool", "max_tool_count"),
    [
        (
            "pattern_bytes",
            build_tool("f", build_object([], a={"pattern": "^(.a){1,400}$"}), True),
            63,
        ),
        ("pattern_bytes", build_custom_tools("regex", "a+")[0], 63),
        ("schema_steps", build_tool("f", build_object([], a={"enum": list(range(1000))})), 88),
    ],
)
def test_tools_share_a_budget(limit, tool, max_tool_count):
    tools = [replace(read_tool(tool), name=f"f{index}") for index in range(max_tool_count + 1)]
    constrain(HERMES, tools[:-1])
    constrain(HERMES, tools, limits=Limits(**{limit: 2**30}))
    with pytest.raises(RequestError, match=limit):
        constrain(HERMES, tools)
    if limit == "pattern_bytes":
        with pytest.raises(RequestError, match=limit):
            plan_hosted_request(Request(model="m", messages=[], tools=tools), "chat")


@pytest.mark.parametrize("fmt", [HERMES, QWEN], ids=lambda fmt: fmt.name)
def test_structural_tag_avoids_constructs_that_are_slow_in_xgrammar(fmt):
    """A wide class costs one pass over the vocabulary, and a repeated group one for each mask."""
    grammar = constrain(fmt, TOOLS).structural_tag()["format"]["grammar"]
    assert grammar.count("[^") < 20 and not re.search(r"\)[*+]", grammar)
