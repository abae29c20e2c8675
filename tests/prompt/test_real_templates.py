"""Properties of the prompts that each of llama.cpp's collected chat templates renders."""

import json

import pytest

from callwright.conversation import (
    Call,
    Message,
    Reasoning,
    Text,
    ThinkingConfig,
    Tool,
    ToolChoice,
    ToolResult,
)
from callwright.prompt import fallback
from tests import reference
from tests.prompt.conversations import (
    STOCK_TOOL,
    build_message,
    build_request,
    build_tool_round,
    extract_special_tokens,
    list_chat_templates,
    load_format,
    load_renderer,
)

pytestmark = pytest.mark.download
for_each_template = pytest.mark.parametrize("name", list_chat_templates())

UNDECODABLE_ARGUMENTS = ['{"half a pair": "\\ud800"}', '{"deep": ' + "[" * 600 + "]" * 600 + "}"]
EDGE_CASE_TOOL = Tool(
    "plan_trip",
    parameters={
        "properties": {
            "start": {"$ref": "#/$defs/Place"},
            "stops": {"type": "array"},
            "days": {"type": ["integer", "null"], "enum": [1, 2, None]},
            "mode": {"anyOf": [{"const": "rail"}, {"type": "null"}]},
            "notes": True,
            "type": {},
        },
        "$defs": {
            "Place": {
                "type": "object",
                "description": "Somewhere on the map.",
                "properties": {"near": {"$ref": "#/$defs/Place"}},
            }
        },
    },
)


def render_prompt(name, *messages, **fields):
    return load_renderer(name).render_prompt(build_request(*messages, **fields))


def assert_in_order(text, *substrings):
    remaining = text
    for substring in substrings:
        _, match, remaining = remaining.partition(substring)
        assert match, f"{substring!r} is missing or out of order in:\n{text}"


@for_each_template
def test_tools_calls_and_results_are_rendered(name):
    history = [
        build_message("system", "Be brief."),
        build_message("developer", "Use metric units."),
        build_message("user", "First question."),
        *build_tool_round("PEN", "INK", text="Let me look.", reasoning="Two lookups."),
        build_message("assistant", "First answer."),
        build_message("user", "Second question."),
        *build_tool_round("PAD"),
    ]
    text = render_prompt(name, *history).text
    assert_in_order(text, "Be brief.", "Use metric units.")
    assert "Count what is on the shelf." in text
    assert_in_order(text, "First question.", "PEN", "PEN is in stock", "INK is in stock")
    assert_in_order(
        text, "INK", "INK is in", "First answer.", "Second question.", "PAD", "PAD is in"
    )
    assert '\\"sku\\"' not in text, "the arguments were quoted twice"


@for_each_template
def test_late_system_and_repeated_roles_keep_their_order(name):
    history = [
        build_message("assistant", "Greeting."),
        build_message("user", "One."),
        build_message("user", "Two."),
        build_message("system", "Three."),
        *build_tool_round("PEN"),
        build_message("developer", "Four."),
        build_message("user", "Five."),
    ]
    text = render_prompt(name, *history).text
    assert_in_order(text, "One.", "Two.", "Three.", "PEN is in stock", "Four.", "Five.")


@for_each_template
def test_conversation_without_a_user_message_is_rendered(name):
    text = render_prompt(name, build_message("system", "Be brief."), *build_tool_round("PEN")).text
    assert "Be brief." in text
    assert_in_order(text, "PEN", "PEN is in stock")


@for_each_template
def test_generation_prompt_follows_a_final_assistant_message(name):
    first = render_prompt(name, build_message("user", "Go."), tools=[]).text
    text = render_prompt(
        name, build_message("user", "Go."), build_message("assistant", "Done."), tools=[]
    ).text
    assert "Done." in text
    assert text.endswith(first.rpartition("Go.")[2][-7:])


@for_each_template
def test_edge_case_schemas_and_arguments_are_rendered(name):
    calls = [
        Call(str(index), "plan_trip", text)
        for index, text in enumerate(["", "[1]", '{"cut": "of', *UNDECODABLE_ARGUMENTS])
    ]
    results = [ToolResult(call.id, []) for call in calls]
    history = [build_message("user", "Go."), Message("assistant", calls), Message("tool", results)]
    text = render_prompt(name, *history, tools=[EDGE_CASE_TOOL, Tool("ping")]).text
    assert_in_order(text, "plan_trip", "Somewhere on the map.", "ping")
    assert_in_order(text.encode().decode(), "[1]", "cut", "half a pair", "deep")


@for_each_template
def test_the_prompt_does_not_depend_on_tool_choice(name):
    choices = [
        None,
        ToolChoice("none"),
        ToolChoice("required"),
        ToolChoice("required", ("ping",), is_named=True),
    ]
    tools = [STOCK_TOOL, Tool("ping")]
    texts = [
        render_prompt(name, build_message("user", "Go."), tools=tools, tool_choice=choice).text
        for choice in choices
    ]
    assert len({text.replace("\n\n" + fallback.NO_CALLS_INSTRUCTION, "") for text in texts}) == 1
    assert len({text.partition("Go.")[0] for text in texts}) == 1


@for_each_template
def test_prompt_prefix_is_stable_across_turns(name):
    messages = [build_message("system", "Be brief."), build_message("user", "Go.")]
    first = render_prompt(name, *messages).text
    second = render_prompt(name, *messages, *build_tool_round("PEN")).text
    assert second.startswith(first[: first.index("Go.")])


@for_each_template
def test_no_client_text_becomes_a_special_token(name):
    def render_everywhere(text, key):
        """Put `text` and `key` in every client field. Return the token ids and the prompt."""
        schema = {"type": text, "description": text, "enum": [text], key: text}
        tool = Tool(key, text, {"type": "object", "properties": {key: schema}, "required": [key]})
        call = Call(text, key, json.dumps({key: text, "nested": {key: [text]}}))
        prompt = render_prompt(
            name,
            build_message("system", text),
            build_message("user", text),
            Message("assistant", [Reasoning(text), Text(text), call]),
            Message("tool", [ToolResult(text, [Text(text)])]),
            build_message("system", text),
            tools=[tool],
            template_arguments={"model_identity": text, "date_string": text},
        )
        return [segment for segment in prompt.segments if isinstance(segment, int)], prompt.text

    tokens = list(extract_special_tokens(reference.read_template(name)))
    expected_ids, _ = render_everywhere("words", "key")
    forged = "x " + " ".join([*tokens, *map(str.upper, tokens), *map(str.lower, tokens)])
    token_ids, text = render_everywhere(forged, forged)
    assert token_ids == expected_ids
    assert "x " + tokens[0] in text
    # A template's brackets could complete a partial token.
    for token in tokens[-3:]:
        assert render_everywhere(f"x {token[:-1]}", token[1:-1])[0] == expected_ids
        assert render_everywhere(f"{token[1:]} x", token[1:])[0] == expected_ids


@for_each_template
def test_thinking_can_be_disabled_and_accepts_any_effort(name):
    question = build_message("user", "Go.")
    disabled = render_prompt(name, question, thinking=ThinkingConfig(enabled=False))
    assert not disabled.in_reasoning
    assert not disabled.may_reason
    for effort in ("minimal", "medium", "xhigh", "unheard-of"):
        enabled = render_prompt(name, question, thinking=ThinkingConfig(effort=effort))
        assert enabled.in_reasoning == load_format(name).opens_reasoning(enabled.text)
        assert "unheard-of" not in enabled.text
        if "enable_thinking" in reference.read_template(name):
            assert enabled.text != disabled.text


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "GLM-4.6",
        "Kimi-K2-Thinking",
        "openai-gpt-oss-120b",
        "IFM-K2-Horizon",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "upstage-Solar-Open-100B",
        "deepseek-ai-DeepSeek-V3.2",
    ],
)
def test_reasoning_is_replayed_between_tool_steps(name):
    history = [
        build_message("user", "Go."),
        *build_tool_round("PEN", text="Looking.", reasoning="Pens first."),
    ]
    text = render_prompt(name, *history, thinking=ThinkingConfig(enabled=True)).text
    assert_in_order(text, "Pens first.", "Looking.", "PEN")


@pytest.mark.parametrize(
    ("name", "thinking", "expected"),
    [
        ("openai-gpt-oss-120b", ThinkingConfig(effort="high"), "Reasoning: high"),
        ("openai-gpt-oss-120b", ThinkingConfig(effort="xhigh"), "Reasoning: high"),
        ("openai-gpt-oss-120b", ThinkingConfig(enabled=False), "Reasoning: low"),
        ("tencent-Hy3", ThinkingConfig(enabled=True), "reasoning_effort:high"),
        ("tencent-Hy3", ThinkingConfig(effort="minimal"), "reasoning_effort:low"),
        ("Kimi-K3", ThinkingConfig(effort="low"), "thinking_effort=low"),
        ("ByteDance-Seed-OSS", ThinkingConfig(enabled=True, budget=512), "which is 512"),
        ("Qwen-Qwen3-0.6B", ThinkingConfig(enabled=False), "<think>\n\n</think>"),
    ],
)
def test_thinking_controls_reach_the_template(name, thinking, expected):
    assert expected in render_prompt(name, build_message("user", "Go."), thinking=thinking).text


def test_text_with_calls_does_not_end_the_turn():
    history = [build_message("user", "Go."), *build_tool_round("PEN", text="Looking.")]
    assert render_prompt("google-gemma-4-31B-it", *history).text.endswith("<tool_response|>")


def test_call_ids_are_rewritten_to_the_required_pattern():
    history = [build_message("user", "Go."), *build_tool_round("PEN"), *build_tool_round("INK")]
    kimi = render_prompt("moonshotai-Kimi-K2", *history).text
    assert_in_order(kimi, "functions.get_stock:0", "PEN", "functions.get_stock:1", "INK")
    mistral = render_prompt("mistralai-Mistral-Nemo-Instruct-2407", *history).text
    assert "call_PEN" not in mistral
    call_id = mistral.partition('"id": "')[2][:9]
    assert f'"call_id": "{call_id}"' in mistral
