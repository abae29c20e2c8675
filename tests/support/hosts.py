"""Mock hosts that reject what real hosted APIs reject, with those APIs' messages."""

import json
import re

from msgspec import Struct

from tests.support.scripts import ResponseScript

CALL_ARGUMENTS = '{"command": "ls -l"}'
TOOL_RESULT = "total 0"
ANSWER = "The directory is empty."


def build_rejection(message, param=None, status=400):
    error = {"message": message, "type": "invalid_request_error", "param": param}
    return ResponseScript(raw=json.dumps({"error": error}).encode(), status=status)


def build_pydantic_rejection(location, value):
    entry = {"type": "extra_forbidden", "loc": ["body", *location], "input": value}
    entry["msg"] = "Extra inputs are not permitted"
    body = {"object": "error", "message": {"detail": [entry]}, "type": "invalid_request_error"}
    return ResponseScript(raw=json.dumps(body).encode(), status=422)


class MockHost(Struct):
    """Calls `shell`, and then answers. `check_body` yields the rejections of a request body."""

    dialect: str
    check_body: object
    has_reasoning: bool = False

    def select_response(self, request):
        body = request.body
        if rejection := next(self.check_body(body), None):
            return rejection
        if TOOL_RESULT.encode() in request.raw:
            return ResponseScript(calls=(), text=ANSWER)
        if "tools" in body:
            return ResponseScript(calls=(("shell", CALL_ARGUMENTS),), reasoning=self.has_reasoning)
        markup = f'<tool_call>\n{{"name": "shell", "arguments": {CALL_ARGUMENTS}}}\n</tool_call>'
        return ResponseScript(calls=(), text=markup, text_delta_count=9)


def _list_calls(body):
    return [call for message in body["messages"] for call in message.get("tool_calls") or ()]


def _check_openai_chat(body):
    for name in ("top_k", "chat_template_kwargs"):
        if name in body:
            yield build_rejection(f"Unrecognized request argument supplied: {name}")
    if len(body.get("stop", ())) > 4:
        yield build_rejection(
            "Invalid 'stop': array too long. Expected an array with maximum length 4, but got an "
            f"array with length {len(body['stop'])} instead.",
            "stop",
        )
    for tool in body["tools"]:
        name = tool.get("function", {}).get("name")
        properties = tool.get("function", {}).get("parameters", {}).get("properties", {})
        for key, schema in properties.items():
            prefix = f"Invalid schema for function '{name}':"
            if schema.get("type") == "array" and "items" not in schema:
                cause = f"In context=('properties', '{key}'), array schema missing items."
                yield build_rejection(f"{prefix} {cause}", "tools[0].function.parameters")
            if isinstance(schema.get("items"), list):
                cause = f"{schema['items']} is not of type 'object', 'boolean'."
                yield build_rejection(f"{prefix} {cause}", "tools[0].function.parameters")
    if '"detail": "original"' in json.dumps(body):
        yield build_rejection(
            "Invalid value: 'original'. Supported values are: 'low', 'auto', and 'high'.",
            "messages[1].content[1].image_url.detail",
        )


def _check_gpt_5_4(body):
    if "max_tokens" in body:
        yield build_rejection(
            "Unsupported parameter: 'max_tokens' is not supported with this model. "
            "Use 'max_completion_tokens' instead.",
            "max_tokens",
        )
    if body.get("tools") and "reasoning_effort" in body:
        yield build_rejection(
            f"Function tools with reasoning_effort are not supported for {body['model']} in "
            "/v1/chat/completions. Please use /v1/responses instead.",
            "reasoning_effort",
        )
    yield from _check_openai_chat(body)


def _check_gpt_4o(body):
    if body.get("max_tokens", 0) > 16384:
        yield build_rejection(
            f"max_tokens is too large: {body['max_tokens']}. This model supports at most 16384 "
            f"completion tokens, whereas you provided {body['max_tokens']}.",
            "max_tokens",
        )
    if "reasoning_effort" in body:
        yield build_rejection("Unrecognized request argument supplied: reasoning_effort")
    yield from _check_openai_chat(body)


def _check_unverified_organization(body):
    if "summary" in body.get("reasoning", {}):
        yield build_rejection(
            "Your organization must be verified to generate reasoning summaries. Please go to: "
            "https://platform.openai.com/settings/organization/general and click on Verify "
            "Organization. If you just verified, it can take up to 15 minutes for access to "
            "propagate.",
            "reasoning.summary",
        )
    if "temperature" in body:
        message = "Unsupported parameter: 'temperature' is not supported with this model."
        yield build_rejection(message, "temperature")


def _check_anthropic(body):
    if any(not stop.strip() for stop in body.get("stop_sequences", ())):
        yield build_rejection("stop_sequences: each stop sequence must contain non-whitespace")


def _check_claude_5_5(body):
    for name in ("temperature", "top_p"):
        if name in body:
            yield build_rejection(f"`{name}` is deprecated for this model.")
    if body.get("tool_choice", {}).get("type") in ("any", "tool"):
        yield build_rejection(
            'tool_choice: type "tool" and "any" are not supported for this model.'
        )
    if body.get("thinking", {}).get("type") == "disabled":
        yield build_rejection('"thinking.type.disabled" is not supported for this model.')
    yield from _check_anthropic(body)


def _check_haiku_4_5(body):
    if body["max_tokens"] > 64000:
        yield build_rejection(
            f"max_tokens: {body['max_tokens']} > 64000, which is the maximum allowed number of "
            "output tokens for claude-haiku-4-5-20251001"
        )
    if body.get("thinking", {}).get("type") == "adaptive":
        yield build_rejection("adaptive thinking is not supported on this model")
    if "effort" in body.get("output_config", {}):
        yield build_rejection("This model does not support the effort parameter.")
    if "temperature" in body and "top_p" in body:
        yield build_rejection(
            "`temperature` and `top_p` cannot both be specified for this model. "
            "Please use only one."
        )
    yield from _check_anthropic(body)


def _check_groq(body):
    for index, message in enumerate(body["messages"]):
        if "reasoning_content" in message:
            yield build_rejection(
                f"'messages.{index}' : for 'role:assistant' the following must be satisfied"
                f"[('messages.{index}' : property 'reasoning_content' is unsupported)]"
            )
    if body.get("reasoning_effort", "low") not in ("low", "medium", "high"):
        yield build_rejection("`reasoning_effort` must be one of `low`, `medium`, or `high`")


def _check_groq_llama(body):
    if "reasoning_effort" in body:
        yield build_rejection("`reasoning_effort` is not supported with this model")
    if body.get("max_tokens", 0) > 8192:
        yield build_rejection(
            "`max_tokens` must be less than or equal to `8192`, the maximum value for "
            "`max_tokens` is less than the `context_window` for this model",
            "max_tokens",
        )
    yield from _check_groq(body)


def _check_deepseek(body):
    if body.get("response_format", {}).get("type") == "json_schema":
        yield build_rejection("This response_format type is unavailable now")
    for message in body["messages"]:
        if message.get("tool_calls") and "reasoning_content" not in message:
            yield build_rejection(
                "The `reasoning_content` in the thinking mode must be passed back to the API."
            )


def _check_mistral(body):
    for name in ("stream_options", "reasoning_effort", "top_k"):
        if name in body:
            yield build_pydantic_rejection([name], body[name])
    roles = [message["role"] for message in body["messages"]]
    for index, message in enumerate(body["messages"]):
        for name in message.keys() - {"role", "content", "tool_calls", "tool_call_id"}:
            yield build_pydantic_rejection(["messages", index, roles[index], name], message[name])
    ids = [call["id"] for call in _list_calls(body)]
    for call_id in ids:
        if not re.fullmatch("[a-zA-Z0-9]{9}", call_id):
            yield build_rejection(
                f"Tool call id was {call_id} but must be a-z, A-Z, 0-9, with a length of 9."
            )
    for index, message in enumerate(body["messages"]):
        if roles[index] == "tool" and message["tool_call_id"] not in ids:
            yield build_rejection("Not the same number of function calls and responses")
        if roles[index - 1 : index + 1] == ["tool", "user"]:
            yield build_rejection("Unexpected role 'user' after role 'tool'")


def _check_gemini(body):
    messages = []
    if "top_k" in body:
        messages.append('Invalid JSON payload received. Unknown name "top_k": Cannot find field.')
    if any("extra_content" not in call for call in _list_calls(body)):
        messages.append(
            "Function call is missing a thought_signature in functionCall parts. This is required "
            "for tools to work correctly, and missing thought_signature may lead to degraded model "
            "performance. Additional data, function call `default_api:shell` , position 2."
        )
    for message in messages:
        error = {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}
        yield ResponseScript(raw=json.dumps([{"error": error}]).encode(), status=400)


def _check_openrouter(body):
    for message in body["messages"]:
        if not all(detail.get("signature") for detail in message.get("reasoning_details", ())):
            inner = {"message": "messages.1.content.0: Invalid `signature` in `thinking` block"}
            metadata = {"raw": json.dumps({"type": "error", "error": inner})}
            error = {"message": "Provider returned error", "code": 400, "metadata": metadata}
            yield ResponseScript(raw=json.dumps({"error": error}).encode(), status=400)


def _check_kimi(body):
    if body.get("reasoning_effort") == "none":
        yield build_rejection("invalid reasoning_effort: none")


def _check_no_tools(body):
    history = json.dumps(body.get("messages") or body["input"])
    if "tools" in body or re.search(r'"(tool|tool_use|tool_result|function_call)"', history):
        yield build_rejection(f"registry.ollama.ai/library/{body['model']} does not support tools")


def _check_strict_server(body):
    for call in _list_calls(body):
        try:
            json.loads(call["function"]["arguments"])
        except ValueError as error:
            yield build_rejection(str(error))


HOSTS = {
    "gpt-5.4": MockHost("chat", _check_gpt_5_4),
    "gpt-4o": MockHost("chat", _check_gpt_4o),
    "openai-unverified": MockHost("responses", _check_unverified_organization, True),
    "claude-5.5": MockHost("messages", _check_claude_5_5, True),
    "claude-haiku-4.5": MockHost("messages", _check_haiku_4_5),
    "groq-gpt-oss": MockHost("chat", _check_groq, True),
    "groq-llama": MockHost("chat", _check_groq_llama),
    "deepseek": MockHost("chat", _check_deepseek),
    "mistral": MockHost("chat", _check_mistral, True),
    "gemini": MockHost("chat", _check_gemini),
    "openrouter": MockHost("chat", _check_openrouter, True),
    "kimi": MockHost("chat", _check_kimi, True),
    "ollama-chat": MockHost("chat", _check_no_tools),
    "ollama-responses": MockHost("responses", _check_no_tools),
    "ollama-messages": MockHost("messages", _check_no_tools),
    "strict-server": MockHost("chat", _check_strict_server),
}
