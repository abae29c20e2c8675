"""Request bodies with the same conversation in each of the three dialects."""

import json

CHAT_PATH = "/v1/chat/completions"
RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"
PATHS = {"chat": CHAT_PATH, "responses": RESPONSES_PATH, "messages": MESSAGES_PATH}
SENTENCE = 'Read the file, then run "make test" and report what failed.\n'
TOOL_ARGUMENTS = {"path": "a.txt", "limit": 3}
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {
            "type": "string",
            "description": "Path of the file, relative to the project root.",
        },
        "limit": {"type": "integer", "description": "The most lines to return."},
    },
    "required": ["path", "limit"],
    "additionalProperties": False,
}
# Keyword arguments for bodies of about 2 KB and 100 KB.
SIZES = {
    "2k": {"tools": 2, "turns": 0, "system": 900, "about": 120},
    "100k": {"tools": 30, "turns": 20, "system": 10000, "about": 900},
}
# The `tool_choice` that requires a call.
REQUIRED_TOOL_CHOICES = {"chat": "required", "responses": "required", "messages": {"type": "any"}}


def build_filler_text(length, prefix=""):
    """Return exactly `length` characters of filler text that start with `prefix`."""
    return (prefix + SENTENCE * (length // len(SENTENCE) + 1))[:length]


def build_tool_round(dialect, call_id, result):
    """Return the history entries for one tool call and its `result`."""
    function = {"name": "tool_0", "arguments": json.dumps(TOOL_ARGUMENTS)}
    if dialect == "chat":
        call = {"id": call_id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
    if dialect == "responses":
        return [
            {"type": "function_call", "call_id": call_id, **function},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
    tool_use = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": TOOL_ARGUMENTS}
    tool_result = {"type": "tool_result", "tool_use_id": call_id, "content": result}
    return [
        {"role": "assistant", "content": [tool_use]},
        {"role": "user", "content": [tool_result]},
    ]


def build_request_body(dialect, model="mock", *, tools=2, turns=0, system=40, about=20, **fields):
    """Return a body that declares tool_0, tool_1 and so on, with `fields` added unchanged.

    `tools` and `turns` are counts. `system` and `about` are the lengths of the system prompt and of
    each tool's description.
    """
    specs = [
        {"name": f"tool_{index}", "description": build_filler_text(about, f"{index} ")}
        for index in range(tools)
    ]
    history = [{"role": "user", "content": build_filler_text(120)}]
    for index in range(turns):
        history += build_tool_round(dialect, f"call_h{index}", build_filler_text(2250, f"{index} "))
    body = {"model": model}
    if dialect == "chat":
        body["messages"] = [{"role": "system", "content": build_filler_text(system)}, *history]
        body["tools"] = [
            {"type": "function", "function": spec | {"parameters": SCHEMA}} for spec in specs
        ]
    elif dialect == "responses":
        body |= {"instructions": build_filler_text(system), "input": history, "store": False}
        body["tools"] = [{"type": "function", **spec, "parameters": SCHEMA} for spec in specs]
    else:
        body |= {"system": build_filler_text(system), "messages": history, "max_tokens": 4096}
        body["tools"] = [spec | {"input_schema": SCHEMA} for spec in specs]
    return body | fields
