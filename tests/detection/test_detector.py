"""Detect each template's format, then parse calls that differ from the detector's probes."""

import functools
import json
import re
from pathlib import Path

import pytest

from callwright import Format, FormatError, parse
from callwright.prompt import ChatTemplate, TemplateError
from tests.detection.renaming import build_renames, rename_in_output, rename_in_source
from tests.parsing.helpers import build_tool, decode_calls, parse_all_chunkings, serialize_calls
from tests.reference import read_template

EXPECTED_FORMATS = json.loads(Path(__file__).with_name("formats.json").read_text())


def build_schema(type_name, **keywords):
    return {"type": type_name, "description": "-", **keywords}


TOOLS = [
    build_tool(
        "get_stock",
        sku=build_schema("string"),
        count=build_schema("integer"),
        fresh=build_schema("boolean"),
        tags=build_schema("array", items={"type": "string"}),
        place=build_schema("object", properties={"bin": build_schema("integer")}),
    ),
    build_tool("save_note", text=build_schema("string")),
    build_tool("list_rooms"),
]
for declaration in TOOLS:
    declaration["function"]["description"] = "-"
    declaration["function"]["parameters"]["required"] = []
ARGUMENT_KEYS = ("sku", "count", "fresh", "tags", "place", "bin", "text")
TYPED_ARGUMENTS = {
    "sku": "0042",
    "count": 3,
    "fresh": True,
    "tags": ["a", "7"],
    "place": {"bin": 9},
}
TURNS = [
    [("get_stock", TYPED_ARGUMENTS)],
    [("save_note", {"text": "if a < b && c:\n    print(青岛, {x})"})],
    [("list_rooms", {})],
    [("get_stock", {"sku": "PEN"}), ("save_note", {"text": "order more"})],
]
THINKING_FLAGS = [
    {},
    {"enable_thinking": False, "thinking": False},
    {"enable_thinking": True, "thinking": True},
]


def render_turn(chat_template, calls):
    """Return the generation prompt and the output for `calls`, or None if the template fails."""
    question = [{"role": "user", "content": "Go."}]
    tool_calls = [
        {"id": f"abcdefgh{i}", "type": "function", "function": {"name": name, "arguments": values}}
        for i, (name, values) in enumerate(calls)
    ]
    for flags in THINKING_FLAGS:
        for reasoning in ({}, {"reasoning_content": "Hm."}):
            answer = {"role": "assistant", "content": "", "tool_calls": tool_calls, **reasoning}
            try:
                prompt = chat_template.render(question, TOOLS, **flags).rpartition("Go.")[2]
                conversation = chat_template.render([*question, answer], TOOLS, False, **flags)
            except TemplateError:
                continue
            conversation = conversation.rpartition("Go.")[2]
            if conversation.startswith(prompt) and all(name in conversation for name, _ in calls):
                return prompt, conversation.removeprefix(prompt)
    return None


@functools.cache
def render_turns(source):
    chat_template = ChatTemplate(source, "<s>", "</s>")
    turns = []
    for calls in TURNS:
        if rendered := render_turn(chat_template, calls):
            turns.append((calls, *rendered))
    return turns


def detect_and_verify(source):
    fmt = Format.from_template(source)
    turns = render_turns(source)
    assert len(turns) >= 3
    for calls, prompt, output in turns:
        # An engine stops at the end of the turn, and omits the stop string.
        output = re.sub(r"(</s>|<\|\w*message_sep\|>)\s*\Z", "", output)
        for stop in fmt.stops:
            output = output.partition(stop)[0]
        turn = parse_all_chunkings(fmt, TOOLS, output, fmt.opens_reasoning(prompt), seed_count=0)
        assert serialize_calls(decode_calls(turn)) == serialize_calls(calls)
        assert (turn.text, turn.malformed, turn.unfinished) == ("", [], None)
        assert turn.reasoning in ("", "Hm.")
    return fmt


@pytest.mark.parametrize("name", EXPECTED_FORMATS)
@pytest.mark.download
def test_detected_format_parses_rendered_calls(name):
    assert detect_and_verify(read_template(name)).name == EXPECTED_FORMATS[name]


def select_templates_to_rename():
    """Select one template per format, because compiling templates dominates this file's time."""
    templates_by_format = {}
    for name, format_name in EXPECTED_FORMATS.items():
        if format_name != "llama3_json":  # Its calls have no tags.
            templates_by_format[name if format_name == "derived" else format_name] = name
    return list(templates_by_format.values())


@pytest.mark.parametrize("name", select_templates_to_rename())
@pytest.mark.download
def test_format_is_derived_after_renaming_tags(name):
    source = read_template(name)
    renames = build_renames([output for _, _, output in render_turns(source)], ARGUMENT_KEYS)
    fmt = detect_and_verify(rename_in_output(source, renames))
    assert fmt.name == "derived"
    assert "neo" in fmt.frame.section.open + fmt.frame.open


@pytest.mark.download
def test_reasoning_and_turn_end_are_derived():
    renames = {"tool_call>": "act>", "think>": "ponder>", "<|im_end|>": "<|over|>"}
    fmt = Format.from_template(rename_in_output(read_template("Qwen3.5-4B"), renames))
    assert fmt.stops == ("<|over|>",)
    assert fmt.opens_reasoning("<|im_start|>assistant\n<ponder>\n")
    turn = parse(fmt, TOOLS, "<ponder>\nHm.\n</ponder>\n\nHello.<|over|>")
    assert (turn.reasoning, turn.text) == ("Hm.", "Hello.")


@pytest.mark.parametrize(
    ("name", "renames", "block"),
    [
        ("deepseek-ai-DeepSeek-V3.1", {"<think>": "<|go|>", "</think>": "<|halt|>"}, None),
        ("deepseek-ai-DeepSeek-V3.2", {"<think>": "⟪go⟫", "</think>": "⟪/go⟫"}, None),
        ("Apertus-8B-Instruct", {"<|tools_": "<|act_"}, ("<|inner_prefix|>", "<|inner_suffix|>")),
    ],
)
@pytest.mark.download
def test_reasoning_is_derived_after_renaming_in_the_source(name, renames, block):
    fmt = Format.from_template(rename_in_source(read_template(name), renames))
    turn = parse(fmt, TOOLS, "Hm.".join(block or renames.values()) + "Hello.")
    assert (turn.reasoning, turn.text) == ("Hm.", "Hello.")


def build_template(call):
    return (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


ARGUMENT_LOOP = "{%% for k, v in f.arguments.items() %%}%s{%% endfor %%}"
VALUE = "{{ v if v is string else v | tojson }}"


@pytest.mark.parametrize(
    "call",
    [
        "⟦use⟧{{ f.name }}⟦with⟧{{ f.arguments | tojson }}⟦done⟧",
        "@@CALL {{ f.name }} {{ f.arguments | tojson }} @@END\n",
        '```tool\n{"fn": "{{ f.name }}", "input": {{ f.arguments | tojson }}}\n```\n',
        "<run>{{ {'input': f.arguments, 'tool': f.name} | tojson }}</run>",
        "[[call {{ f.name }}]]"
        + ARGUMENT_LOOP % ("[[arg {{ k }}]]" + VALUE + "[[/arg]]")
        + "[[/call]]",
        "<use tool='{{ f.name }}'>"
        + ARGUMENT_LOOP % ("<set k='{{ k }}'>" + VALUE + "</set>")
        + "</use>",
        "<do>{{ f.name }}\n" + ARGUMENT_LOOP % ("<{{ k }}>" + VALUE + "</{{ k }}>\n") + "</do>",
    ],
)
def test_format_is_derived_for_invented_syntax(call):
    assert detect_and_verify(build_template(call)).name == "derived"


@pytest.mark.parametrize(
    "call",
    [
        "<call>{{ f.name }}</call>",
        "<call>{{ f.arguments | tojson }}</call>",
        "<call>{{ f.name }} {{ f.arguments.values() | join(' ') }}</call>",
        "<call>{{ f.name }} {{ f.arguments | tojson | upper }}</call>",
    ],
)
def test_lossy_call_syntax_is_rejected(call):
    with pytest.raises(FormatError, match="cannot be parsed"):
        Format.from_template(build_template(call))


@pytest.mark.parametrize(
    ("call", "expected_name"),
    [
        (
            "<start_function_call>call:{{ f.name }}{{ '{' }}"
            + ARGUMENT_LOOP % "{{ k }}:<escape>{{ v }}<escape>{{ '' if loop.last else ',' }}"
            + "}<end_function_call>",
            "functiongemma",
        ),
        (
            '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ "{" }}'
            + ARGUMENT_LOOP % """"{{ k }}": "{{ v }}"{{ '' if loop.last else ', ' }}"""
            + "}}\n</tool_call>\n",
            "hermes",
        ),
    ],
)
def test_catalog_format_is_detected_if_every_value_is_quoted(call, expected_name):
    assert Format.from_template(build_template(call)).name == expected_name


@pytest.mark.download
def test_template_without_calls_gets_the_fallback():
    fmt = Format.from_template(read_template("microsoft-Phi-3.5-mini-instruct"))
    assert (fmt.name, fmt.stops, fmt.reasoning) == ("json_list", ("<|end|>",), ())


@pytest.mark.download
def test_template_that_renders_calls_only_with_null_content():
    source = read_template("deepseek-ai-DeepSeek-R1-Distill-Llama-8B")
    assert Format.from_template(source).name == "deepseek_v3"


@pytest.mark.download
def test_template_that_renders_reasoning_only_without_calls():
    (block,) = Format.from_template(read_template("Apriel-1.6-15b-Thinker-fixed")).reasoning
    assert block.close == "[BEGIN FINAL RESPONSE]"


def test_template_that_rejects_conversations_raises_format_error():
    with pytest.raises(FormatError, match="Give me a song"):
        Format.from_template("{{ raise_exception('Give me a song.') }}")


def test_syntax_error_names_the_line():
    with pytest.raises(FormatError, match="line 2"):
        Format.from_template("ok\n{% if %}")
