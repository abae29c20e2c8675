"""Prefill, template variables and template selection."""

import json

import pytest

from callwright.conversation import ResponseFormat, ThinkingConfig, ToolChoice
from callwright.dialects import DIALECTS
from callwright.errors import RequestError
from callwright.formats import Format
from callwright.prompt import ChatTemplate, PromptRenderer
from tests.prompt.conversations import (
    MINIMAL_TOKENS,
    build_message,
    build_minimal_template,
    build_request,
    create_minimal_renderer,
    load_renderer,
)

USER_MESSAGE = build_message("user", "Go.")


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "prefill", "expected_suffix", "in_reasoning"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "It is", "assistant\nIt is", False),
        ("Qwen3.5-4B", "It is", "<think>\n</think>It is", False),
        ("Qwen-Qwen3-0.6B", "<think>Hm.</think>", "<think>Hm.</think>", False),
        ("Qwen3.5-4B", "<think>Well,", "assistant\n<think>\nWell,", True),
        ("Qwen-Qwen3-0.6B", "<think>Well,", "assistant\n<think>Well,", True),
        ("Qwen-Qwen3-0.6B", "<think>Hm.</think>It is", "<think>Hm.</think>It is", False),
        ("openai-gpt-oss-120b", "It is", "assistant<|channel|>final<|message|>It is", False),
    ],
)
def test_prefill_ends_the_prompt(name, prefill, expected_suffix, in_reasoning):
    chat_request = build_request(
        USER_MESSAGE, build_message("assistant", prefill), tools=[], prefill=True
    )
    prompt = load_renderer(name).render_prompt(chat_request)
    assert prompt.text.endswith(expected_suffix)
    assert prompt.in_reasoning == prompt.may_reason == in_reasoning


@pytest.mark.parametrize(
    ("dialect", "fields", "is_prefill"),
    [
        ("messages", {}, True),
        ("chat", {"continue_final_message": True}, True),
        ("chat", {}, False),
        ("responses", {}, False),
    ],
)
def test_prefill_follows_the_dialect(dialect, fields, is_prefill):
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Done."}]
    body = {"input" if dialect == "responses" else "messages": messages, **fields}
    chat_request = DIALECTS[dialect].decode_request(json.dumps(body).encode())
    text = create_minimal_renderer().render_prompt(chat_request).text
    assert text.endswith("Done." if is_prefill else "Done.<|end|><|start|>assistant\n")


@pytest.mark.parametrize(
    "fields", [{"response_format": ResponseFormat()}, {"tool_choice": ToolChoice("required")}]
)
def test_prefill_that_a_grammar_cannot_continue_is_reported(fields):
    chat_request = build_request(
        USER_MESSAGE, build_message("assistant", "{"), prefill=True, **fields
    )
    prompt = create_minimal_renderer().render_prompt(chat_request)
    assert prompt.text.endswith("{<|end|><|start|>assistant\n")
    assert "not continued" in prompt.adjustments[0].detail


@pytest.mark.download
@pytest.mark.parametrize(
    ("text", "expected"),
    [("<think>Hm.</think>Yes.", "Yes."), ("<think> is a tag.", "<think> is a tag.")],
)
def test_only_a_closed_reasoning_block_is_extracted_from_history(text, expected):
    chat_request = build_request(
        USER_MESSAGE, build_message("assistant", text), build_message("user", "So?")
    )
    prompt = load_renderer("Qwen-Qwen3-0.6B").render_prompt(chat_request)
    assert f"assistant\n{expected}<|im_end|>" in prompt.text


@pytest.mark.download
@pytest.mark.parametrize(("effort", "enabled"), [("high", False), ("none", True)])
def test_template_arguments_override_thinking_settings(effort, enabled):
    chat_request = build_request(
        USER_MESSAGE,
        thinking=ThinkingConfig(effort=effort),
        template_arguments={"enable_thinking": enabled},
    )
    prompt = load_renderer("Qwen3.5-4B").render_prompt(chat_request)
    assert prompt.may_reason == enabled
    assert prompt.is_reasoning_closed != enabled


@pytest.mark.parametrize("name", ["messages", "bos_token", "add_generation_prompt", "self"])
def test_template_arguments_cannot_set_reserved_variables(name):
    with pytest.raises(RequestError, match=name):
        create_minimal_renderer().render_prompt(
            build_request(USER_MESSAGE, template_arguments={name: "x"})
        )


def test_tool_template_serves_only_requests_with_tools():
    default_template = build_minimal_template()
    tool_template = ChatTemplate("Tools: {{ tools | tojson }}" + default_template.source)
    renderer = PromptRenderer(
        default_template, Format.named("json_list"), MINIMAL_TOKENS, tool_template=tool_template
    )
    without_tools = renderer.render_prompt(build_request(build_message("user", "Hi"), tools=[]))
    with_tools = renderer.render_prompt(
        build_request(build_message("user", "Hi"), tool_choice=ToolChoice("none"))
    )
    assert without_tools.text == "<|start|>user\nHi<|end|><|start|>assistant\n"
    assert without_tools.template_source == default_template.source
    assert with_tools.text.startswith('Tools: [{"type": "function"')
    assert with_tools.template_source == tool_template.source
