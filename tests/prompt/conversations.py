"""Builders for small requests, and for prompt renderers."""

import functools
import json
import re

from callwright.conversation import Call, Message, Reasoning, Request, Text, Tool, ToolResult
from callwright.detection import detect_format
from callwright.errors import FormatError
from callwright.formats import Format
from callwright.prompt import ChatTemplate, PromptRenderer
from tests import reference

_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s'\"{]+[|｜]>|</?[a-z_:]+>|\[/?[A-Z_]{3,}\]")

STOCK_TOOL = Tool(
    "get_stock",
    "Count what is on the shelf.",
    {
        "type": "object",
        "properties": {"sku": {"type": "string", "description": "The item's code."}},
        "required": ["sku"],
    },
)
MINIMAL_TOKENS = {"<|start|>": 1, "<|end|>": 2, "<think>": 3, "</think>": 4, "<|END|>": 5}


def build_message(role, text):
    return Message(role, [Text(text)])


def build_tool_round(*skus, text="", reasoning=""):
    """Build an assistant message with one call per SKU, and a tool message with the results."""
    calls = [Call(f"call_{sku}", "get_stock", json.dumps({"sku": sku})) for sku in skus]
    results = [ToolResult(f"call_{sku}", [Text(f"{sku} is in stock")]) for sku in skus]
    return [
        Message("assistant", [Reasoning(reasoning), Text(text), *calls]),
        Message("tool", results),
    ]


def build_request(*messages, tools=(STOCK_TOOL,), **fields):
    return Request(messages=list(messages), tools=list(tools), **fields)


def extract_special_tokens(source):
    """Assign an id to every string in a template's `source` that looks like a special token."""
    tokens = sorted({"<s>", "</s>", *_SPECIAL_TOKEN.findall(source)})
    return {token: token_id for token_id, token in enumerate(tokens)}


def build_minimal_template(content_filter=""):
    """Build a template without tool support, which applies `content_filter` to each message."""
    return ChatTemplate(
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{{ m.content " + content_filter + " }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def create_minimal_renderer(content_filter="", format_name="json_list") -> PromptRenderer:
    template = build_minimal_template(content_filter)
    return PromptRenderer(template, Format.named(format_name), MINIMAL_TOKENS)


def list_chat_templates():
    """List the real templates, except those of speech and translation models."""
    return [
        name for name in reference.list_template_names() if not re.search("-tts|translate", name)
    ]


def load_template(name):
    return ChatTemplate(reference.read_template(name), "<s>", "</s>")


@functools.cache
def load_format(name):
    try:
        return detect_format(reference.read_template(name))
    except FormatError:  # A user of this template must specify a format.
        return Format.named("json_list")


@functools.cache
def load_renderer(name) -> PromptRenderer:
    return PromptRenderer(
        load_template(name),
        load_format(name),
        extract_special_tokens(reference.read_template(name)),
    )
