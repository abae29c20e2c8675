"""Builds a response's fields other than its output, with every key that the SDKs require."""

import time

import msgspec
from msgspec import Raw

from callwright.conversation import Json, Request
from callwright.dialects.credentials import redact_body
from callwright.jsontext import decode_object

# The request fields that a response repeats, with their values if the request omits them.
_ECHOED_DEFAULTS: Json = {
    "background": False,
    "frequency_penalty": 0,
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": None,
    "safety_identifier": None,
    "service_tier": "default",
    "store": True,
    "temperature": 1,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1,
    "truncation": "disabled",
    "user": None,
}
# The keys that the SDKs require inside echoed objects.
_NESTED_DEFAULTS: dict[str, Json] = {
    "reasoning": {"effort": None, "summary": None},
    "text": _ECHOED_DEFAULTS["text"],
}
_FUNCTION_DEFAULTS: Json = {"description": None, "parameters": None, "strict": None}
_NULL = Raw(b"null")
_FUNCTION_TYPE = Raw(b'"function"')
_decode_tools = msgspec.json.Decoder(list[dict[str, Raw]]).decode


def build_envelope(request: Request, response_id: str, model: str, overrides: Json) -> Json:
    """Build an in-progress response with no output. The fields in `overrides` take precedence."""
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        **_ECHOED_DEFAULTS,
        **_build_echoed_fields(request, overrides),
        **overrides,
    }


def _build_echoed_fields(request: Request, overrides: Json) -> Json:
    """Return the request's fields that a response repeats, without credentials."""
    fields = request.raw.fields if request.raw else {}
    keys = (fields.keys() & _ECHOED_DEFAULTS.keys()) - overrides.keys()
    echoed: Json = {key: fields[key] for key in keys if fields[key] != _NULL}
    if "tools" in echoed:
        tools = _decode_tools(redact_body(bytes(echoed["tools"])))
        echoed["tools"] = [
            _FUNCTION_DEFAULTS | tool if tool.get("type") == _FUNCTION_TYPE else tool
            for tool in tools
        ]
    if "tool_choice" in echoed:  # It may repeat the complete definition of an `mcp` tool.
        echoed["tool_choice"] = Raw(redact_body(bytes(echoed["tool_choice"])))
    for key, defaults in _NESTED_DEFAULTS.items():
        if key in echoed:
            echoed[key] = defaults | (decode_object(bytes(echoed[key])) or {})
    return echoed
