"""Requests with the structure that Codex, Claude Code and opencode send, and our own text."""

import json

from callwright.dialects import DIALECTS

TEMPLATE_NAMES = [
    "Qwen3-Coder",
    "GLM-4.6",
    "GLM-4.7-Flash",
    "Kimi-K2-Thinking",
    "openai-gpt-oss-120b",
]
LATE_INSTRUCTION = "The sandbox is read-only."
TOOL_RESULT = "total 0"

_SHELL_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "timeout": {"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1},
        "command": {"type": "string", "maxLength": 524288, "encrypted": True},
        "source": {"type": "string", "format": "uri"},
        "label": {
            "type": "string",
            "allOf": [{"pattern": "^[^\\n]*$"}, {"pattern": "^(?!-).{0,200}$"}],
        },
        "mode": {"type": "string", "enum": ["quiet", "loud"], "default": "quiet"},
        "paths": {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 4096},
        "env": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
    },
    "required": ["command"],
    "additionalProperties": False,
}
_EDIT_GRAMMAR = 'start: "BEGIN" LF line+ "END" LF?\nline: /[+-][^\\n]*/ LF\n%import common.LF'
_CALL_ARGUMENTS = '{"command": "ls -l"}'


def _build_message_item(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


_FUNCTION_TOOL = {"type": "function", "name": "shell", "strict": False, "parameters": _SHELL_SCHEMA}
_CUSTOM_TOOL = {
    "type": "custom",
    "name": "edit",
    "format": {"type": "grammar", "syntax": "lark", "definition": _EDIT_GRAMMAR},
}
_NAMESPACE_TOOL = {
    "type": "namespace",
    "name": "jobs",
    "description": "Background work.",
    "tools": [_FUNCTION_TOOL],
}

BODIES = {
    "responses": {
        "tools": [_FUNCTION_TOOL, _CUSTOM_TOOL, {"type": "web_search"}],
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [_NAMESPACE_TOOL]},
            _build_message_item("developer", "You fix code."),
            _build_message_item("developer", "Keep edits small."),
            _build_message_item("user", "The directory is empty."),
            _build_message_item("user", "List it."),
            _build_message_item("developer", LATE_INSTRUCTION),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look first."}]},
            {
                "type": "function_call",
                "call_id": "a",
                "namespace": "jobs",
                "name": "shell",
                "arguments": _CALL_ARGUMENTS,
            },
            {"type": "custom_tool_call", "call_id": "b", "name": "edit", "input": "BEGIN\n+x\nEND"},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "done"},
            {"type": "function_call_output", "call_id": "a", "output": TOOL_RESULT},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "xhigh", "summary": "auto"},
        "store": False,
    },
    "messages": {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: build=1;"},
            {"type": "text", "text": "You fix code.", "cache_control": {"type": "ephemeral"}},
        ],
        "tools": [
            {"name": "shell", "description": "Run it.", "input_schema": _SHELL_SCHEMA},
            {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True},
        ],
        "messages": [
            {"role": "user", "content": "List it."},
            {"role": "system", "content": [{"type": "text", "text": LATE_INSTRUCTION}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Look first.", "signature": ""},
                    {"type": "text", "text": "Listing."},
                    {
                        "type": "tool_use",
                        "id": "a",
                        "name": "shell",
                        "input": json.loads(_CALL_ARGUMENTS),
                    },
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": TOOL_RESULT}],
            },
        ],
        "max_tokens": 128000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
    },
    "chat": {
        "tools": [{"type": "function", "function": {"name": "shell", "parameters": _SHELL_SCHEMA}}],
        "messages": [
            {"role": "system", "content": "You fix code."},
            {"role": "user", "content": "List it."},
            {"role": "user", "content": LATE_INSTRUCTION},
            {
                "role": "assistant",
                "content": "",
                "reasoning_content": "Look first.",
                "tool_calls": [
                    {
                        "id": "a",
                        "type": "function",
                        "function": {"name": "shell", "arguments": _CALL_ARGUMENTS},
                    }
                ],
            },
            {"role": "tool", "tool_call_id": "a", "content": TOOL_RESULT},
        ],
        "tool_choice": "auto",
        "max_tokens": 32000,
    },
}


def build_agent_request(dialect):
    return DIALECTS[dialect].decode_request(
        json.dumps({"model": "any", **BODIES[dialect]}).encode()
    )
