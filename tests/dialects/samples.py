"""Sample tools, content parts and upstream responses in each dialect."""

import json

from tests.dialects.wire import build_chunk, build_upstream_response
from tests.support.request_bodies import SCHEMA

PNG_URL = "data:image/png;base64,AAAA"
PDF_URL = "data:application/pdf;base64,BBBB"
IMAGE_PARTS = {
    "chat": {"type": "image_url", "image_url": {"url": PNG_URL}},
    "responses": {"type": "input_image", "image_url": PNG_URL, "detail": "auto"},
    "messages": {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
    },
}
FILE_PARTS = {
    "chat": {"type": "file", "file": {"file_data": PDF_URL, "filename": "a.pdf"}},
    "responses": {"type": "input_file", "file_data": PDF_URL, "filename": "a.pdf"},
    "messages": {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": "BBBB"},
        "title": "a.pdf",
    },
}

# A custom tool with a grammar, and an input for it that needs JSON escapes.
GRAMMAR = {"syntax": "regex", "definition": r"BEGIN[\s\S]*END"}
CUSTOM_TOOLS = {
    "chat": {
        "type": "custom",
        "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}},
    },
    "responses": {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}},
}
CUSTOM_INPUT = 'BEGIN "é😀"\n\\ END'


def build_function(name, **fields):
    """Return a function tool in the Responses dialect."""
    return {"type": "function", "name": name, "parameters": SCHEMA, **fields}


def build_custom_call_response(api, text):
    """Return the body and the stream events of a response that calls `patch` with `text`."""
    if api == "messages":
        return build_upstream_response(
            api, calls=(("patch", json.dumps({"input": text})),), delta_count=30
        )
    if api == "responses":
        serialized = json.dumps(
            build_upstream_response(api, calls=(("patch", text),), delta_count=5)
        )
        serialized = serialized.replace("function_call_arguments", "custom_tool_call_input")
        serialized = serialized.replace("function_call", "custom_tool_call")
        return json.loads(serialized.replace('"arguments"', '"input"'))

    call = {"id": "c1", "type": "custom", "custom": {"name": "patch", "input": text}}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    body = {"choices": [{"message": message, "finish_reason": "tool_calls"}]}
    events = [
        build_chunk(tool_calls=[call | {"index": 0, "custom": {"name": "patch", "input": ""}}])
    ]
    for character in text:
        events.append(build_chunk(tool_calls=[{"index": 0, "custom": {"input": character}}]))
    return body, [*events, build_chunk("tool_calls"), "[DONE]"]
