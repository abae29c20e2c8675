"""Conversations whose order of roles a template rejects or renders incorrectly."""

import pytest

from callwright.formats import Format
from callwright.prompt import ChatTemplate, PromptRenderer
from tests.prompt.conversations import (
    MINIMAL_TOKENS,
    build_message,
    build_request,
    build_tool_round,
)

TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
MESSAGE = (
    "<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>"
)
GENERATION_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
SKIP_SYSTEM = (
    "{% set start = 1 if messages[0].role == 'system' else 0 %}"
    "{% if start %}{{ messages[0].content }}{% endif %}"
)
ALL_MESSAGES = "{% for m in messages %}" + MESSAGE + "{% endfor %}"
TEMPLATES = {
    "any_order": ALL_MESSAGES,
    "requires_user": (
        "{% if 'user' not in messages | map(attribute='role') %}{{ raise_exception('No user') }}"
        "{% endif %}" + ALL_MESSAGES
    ),
    "first_message_is_user": (
        SKIP_SYSTEM + "<|start|>user\n{{ messages[start].content }}<|end|>"
        "{% for m in messages[start + 1:] %}" + MESSAGE + "{% endfor %}"
    ),
    "counts_messages": (
        SKIP_SYSTEM + "{% for m in messages[start:] %}"
        "{% if (m.role in ('user', 'tool')) == (loop.index is even) %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}" + MESSAGE + "{% endfor %}"
    ),
}
SYSTEM = build_message("system", "Be brief.")
USER = build_message("user", "Count.")
ASSISTANT = build_message("assistant", "Six.")
LATE_SYSTEM = build_message("developer", "Use dozens.")
LAST_USER = build_message("user", "Again.")


def render_text(template_name, *messages):
    template = ChatTemplate(TOOLS + TEMPLATES[template_name] + GENERATION_PROMPT)
    renderer = PromptRenderer(template, Format.named("hermes"), MINIMAL_TOKENS)
    return renderer.render_prompt(build_request(*messages)).text


@pytest.mark.parametrize("template_name", TEMPLATES)
@pytest.mark.parametrize(
    ("messages", "expected_texts"),
    [
        ([SYSTEM], ["Be brief."]),
        ([SYSTEM, *build_tool_round("PEN")], ["Be brief.", '"PEN"', "PEN is in stock"]),
        ([*build_tool_round("PEN"), USER], ['"PEN"', "PEN is in stock", "Count."]),
        ([SYSTEM, ASSISTANT, USER], ["Be brief.", "assistant\nSix.", "Count."]),
        ([SYSTEM, USER, ASSISTANT, LATE_SYSTEM, LAST_USER], ["Six.", "Use dozens.", "Again."]),
        ([USER, LATE_SYSTEM, ASSISTANT, LAST_USER], ["Count.", "Use dozens.", "Six.", "Again."]),
        ([USER, *build_tool_round("PEN"), LATE_SYSTEM], ["PEN is in stock", "Use dozens."]),
    ],
)
def test_every_message_is_rendered_in_order(template_name, messages, expected_texts):
    text = render_text(template_name, *messages)
    offsets = [text.index(expected_text) for expected_text in expected_texts]
    assert offsets == sorted(offsets)


@pytest.mark.parametrize(
    ("template_name", "messages"),
    [("any_order", [SYSTEM, *build_tool_round("PEN")]), ("requires_user", [ASSISTANT, USER])],
)
def test_no_placeholder_is_inserted_unless_required(template_name, messages):
    assert "…" not in render_text(template_name, *messages)
