"""Compare rendered prompts with those of Transformers."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

from callwright.prompt import ChatTemplate
from callwright.prompt.capabilities import (
    build_result_message,
    build_text_message,
    detect_capabilities,
)
from callwright.prompt.thinking import build_thinking_flags
from callwright.tools import read_tools
from tests import reference
from tests.prompt.conversations import (
    build_message,
    build_request,
    build_tool_round,
    list_chat_templates,
    load_format,
    load_renderer,
    load_template,
)

pytestmark = [pytest.mark.extended, pytest.mark.download]

TEXT = "Is 1 < 2 & \"青岛\" [x] > 'y'?"
PARAMETERS = {
    "type": "object",
    "properties": {
        "sku": {"type": "string", "description": TEXT},
        "all": {"type": "boolean", "description": "Every shop."},
    },
    "required": ["sku"],
}
FUNCTION = {"name": "get_stock", "description": TEXT, "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# Transformers fails on these templates, which mutate a list or require non-standard variables.
UNSUPPORTED_BY_TRANSFORMERS = {
    "Kimi-K2-Instruct",
    "Kimi-K2-Thinking",
    "fireworks-ai-llama-3-firefunction-v2",
}


@pytest.fixture(scope="module")
def capabilities_by_name():
    names = [name for name in list_chat_templates() if name not in UNSUPPORTED_BY_TRANSFORMERS]
    return {name: detect_capabilities(load_template(name)) for name in names}


def render_with_transformers(cases):
    script = Path(__file__).with_name("transformers_render.py")
    command = [os.environ["CALLWRIGHT_PEERS_PYTHON"], "-B", script]
    return json.loads(subprocess.check_output(command, input=json.dumps(cases).encode()))


def build_template_messages(capabilities, call_id, arguments, result):
    """Build a conversation with one call, omitting the roles that the template does not support."""
    messages = [build_text_message("user", TEXT)]
    if capabilities.supports_system:
        messages.insert(0, build_text_message("system", "Be brief."))
    if capabilities.supports_calls:
        call = capabilities.build_call(call_id, "get_stock", arguments)
        messages.append(capabilities.build_assistant_message("", "Hm.", [call]))
        messages.append(build_result_message(call, result))
    return messages


def test_chat_template_matches_transformers(capabilities_by_name):
    cases = []
    for name, capabilities in capabilities_by_name.items():
        arguments = {"sku": TEXT, "all": True}
        messages = build_template_messages(capabilities, "abcdefgh1", arguments, TEXT)
        tools = TOOLS if capabilities.supports_tools else None
        for flags in ({}, build_thinking_flags(True), build_thinking_flags(False)):
            cases.append((reference.read_template(name), messages, tools, TOKENS | flags))
    compile_template = functools.cache(ChatTemplate)
    for case, expected in zip(cases, render_with_transformers(cases), strict=True):
        source, messages, tools, variables = case
        assert compile_template(source).render(messages, tools, **variables) == expected


def test_request_that_needs_no_adaptation_matches_transformers(capabilities_by_name):
    cases = {}
    for name, capabilities in capabilities_by_name.items():
        if (
            capabilities.supports_tools
            and capabilities.supports_calls
            and capabilities.supports_results
            and capabilities.supports_system_with_final_result
            and capabilities.supports_any_call_id
            and load_format(name).ids == "any"
        ):
            result = "PEN is in stock"
            messages = build_template_messages(capabilities, "call_PEN", {"sku": "PEN"}, result)
            cases[name] = (reference.read_template(name), messages, TOOLS, TOKENS)
    assert len(cases) >= 50

    history = [
        build_message("system", "Be brief."),
        build_message("user", TEXT),
        *build_tool_round("PEN", reasoning="Hm."),
    ]
    chat_request = build_request(*history, tools=read_tools(TOOLS))
    for name, expected in zip(cases, render_with_transformers(list(cases.values())), strict=True):
        prompt = load_renderer(name).render_prompt(chat_request)
        if (
            prompt.is_reasoning_closed
        ):  # A final content start tag is left for the model to generate.
            expected = expected[: len(prompt.text)]
        assert prompt.text == expected, name
