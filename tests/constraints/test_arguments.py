"""Variants of a call's syntax that models and templates produce, but `render` does not."""

import json

import pytest

from callwright import Format, constrain, parse
from callwright.formats.markup import fill_slots, get_literal_prefix
from tests.constraints.builders import (
    STRING,
    build_call,
    build_object,
    build_tool,
)
from tests.constraints.matchers import (
    accepts_prefix,
    accepts_text,
    create_matcher,
)

TOOLS = [
    build_tool(
        "f",
        build_object([], a={"type": ["boolean", "null"]}, s=STRING, e={"enum": ["x", None]}),
        True,
    )
]
HERMES_CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
QWEN_CALL_TEMPLATE = (
    "<tool_call>\n<function=f>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>"
)


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", HERMES_CALL + "\n", [{}]),
        ("hermes", HERMES_CALL + HERMES_CALL, [{}, {}]),
        ("hermes", HERMES_CALL + "\n\n", None),
        ("qwen3_coder", QWEN_CALL_TEMPLATE.format("a", "True"), [{"a": True}]),
        ("qwen3_coder", QWEN_CALL_TEMPLATE.format("a", "None"), [{"a": None}]),
        ("qwen3_coder", QWEN_CALL_TEMPLATE.format("e", "True"), None),
        (
            "qwen3_coder",
            QWEN_CALL_TEMPLATE.format("s", "x").replace("</parameter>\n", "</parameter>"),
            [{"s": "x"}],
        ),
        (
            "glm47",
            "<tool_call>f<arg_key>s</arg_key><arg_value>x</arg_value>\n</tool_call>",
            [{"s": "x"}],
        ),
        ("llama3_json", '<|python_tag|>{"name": "f", "parameters": {}}', [{}]),
        ("llama3_json", '<|python_tag|>{"name": "g", "parameters": {}}', None),
        ("pythonic", "<|python_start|>[f(), f()]<|python_end|>", [{}, {}]),
        ("pythonic", "<|python_start|>[f()]", None),
        ("lfm2", "<|tool_call_start|>[f(s='a\n\tb')]<|tool_call_end|>", [{"s": "a\n\tb"}]),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a":true,"s":" "}', [{"a": True, "s": " "}]),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a":  true}', None),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"s": "\n"}', None),
        ("ergo", '<ctrl3>{"name":"f","arguments":{"a":null}}<ctrl4>', [{"a": None}]),
    ],
)
def test_syntax_variant(language, name, text, arguments):
    fmt = Format.named(name)
    for choice in ("auto", "required"):
        matcher = create_matcher(constrain(fmt, TOOLS, choice), language)
        assert accepts_text(matcher, text) == (arguments is not None)
    if arguments:
        assert [json.loads(call.arguments) for call in parse(fmt, TOOLS, text).calls] == arguments


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_tool_name_may_share_a_prefix_with_a_built_in_recipient(language, choice):
    fmt = Format.named("muse")
    names = ("search", "selfie", "use", "comment")
    tools = [build_tool(name, build_object([])) for name in names]
    matcher = create_matcher(constrain(fmt, tools, choice), language)
    for name in names:
        assert accepts_text(matcher, fmt.render([build_call(name)]))
        assert accepts_text(matcher, fmt.render([build_call(name)], reasoning="Hm."))


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "minicpm5", "gemma4"])
def test_enum_member_may_share_a_prefix_with_its_end_tag(language, name):
    fmt = Format.named(name)
    members = ["<", "<<", "", "a", "a\nb"]
    tools = [build_tool("f", build_object(["v"], v={"enum": members}))]
    matcher = create_matcher(constrain(fmt, tools), language)
    for value in (*members, "<<<"):
        text = fmt.render([build_call("f", v=value)])
        assert accepts_text(matcher, text) == (value in members)
        assert json.loads(parse(fmt, tools, text).calls[0].arguments) == {"v": value}


@pytest.mark.parametrize("name", ["gemma4", "functiongemma"])
@pytest.mark.parametrize(
    ("key", "is_accepted"),
    [
        ("port", True),
        ("Which port?", True),
        ("What's first, rope (or tar)?", True),
        ("Où ça", True),
        ("port ", False),
        (" port", False),
        ('port="Vigo",days', False),
        ("port}", False),
        ("days3,port", False),
    ],
)
def test_unquoted_key_of_a_record_may_be_a_phrase(language, name, key, is_accepted):
    fmt = Format.named(name)
    record = {"type": "object", "additionalProperties": STRING}
    tools = [build_tool("f", build_object(["answers"], answers=record))]
    call = build_call("f", answers={key: "Vigo", "b c": "Cork"})
    text = fmt.render([call])
    matcher = create_matcher(constrain(fmt, tools, "required"), language)
    assert accepts_text(matcher, text) == is_accepted
    if is_accepted:
        assert json.loads(parse(fmt, tools, text).calls[0].arguments) == json.loads(call.arguments)


def test_phrase_key_does_not_bypass_the_schema_of_a_declared_key(language):
    fmt = Format.named("gemma4")
    schema = {"properties": {"a b": {"type": "integer"}}, "additionalProperties": STRING}
    matcher = create_matcher(constrain(fmt, [build_tool("f", schema)], "required"), language)
    assert accepts_text(matcher, fmt.render([build_call("f", **{"a b": 1})]))
    assert not accepts_text(matcher, fmt.render([build_call("f", **{"a b": "x"})]))


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "minimax_m2", "deepseek_v4"])
def test_value_and_text_may_quote_markup(language, name):
    fmt = Format.named(name)
    argument_start = get_literal_prefix(fmt.frame.body.open)
    header = fill_slots(fmt.frame.open, name="f").strip().rpartition("\n")[2]
    values = [
        f"Write `{argument_start}` first.",
        f"It ends with {fmt.frame.close} here.",
        f'tag = "{argument_start}"',
        "<function>\n  <parameters>1</parameters>\n</function>\n<function>",
    ]
    matcher = create_matcher(constrain(fmt, TOOLS, "auto"), language)
    for value in values:
        text = fmt.render([build_call("f", s=value)], f"It starts with `{header}` and goes on.")
        assert accepts_text(matcher, text), value
        (call,) = parse(fmt, TOOLS, text).calls
        assert json.loads(call.arguments) == {"s": value}


@pytest.mark.parametrize("schema", [STRING, {"type": "string", "pattern": "^V[\\s\\S]*$"}])
@pytest.mark.parametrize("successor", ["<parameter=days>", "</function>\n</tool_call>"])
def test_unclosed_value_cannot_continue_past_its_successor(language, schema, successor):
    tools = [build_tool("f", build_object(["port"], port=schema, days={"type": "integer"}), True)]
    matcher = create_matcher(constrain("qwen3_coder", tools, "auto"), language)
    prefix = "<tool_call>\n<function=f>\n<parameter=port>\nVigo\n"
    assert accepts_prefix(matcher, prefix.encode())
    assert not accepts_prefix(matcher, (prefix + successor).encode())
