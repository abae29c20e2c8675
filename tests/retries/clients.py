"""Sends one turn with each dialect's official SDK, and returns the result in one form."""

import functools
import json
import ssl

import anthropic
import openai
from msgspec import Struct

SDK_ERRORS = (openai.APIError, anthropic.APIError)
_OPTIONS = {"api_key": "-", "max_retries": 0}
PROMPT = "Transfer 2500 dollars."
BOUNDED_SCHEMA = {
    "type": "object",
    "properties": {"amount": {"type": "integer", "maximum": 500}},
    "required": ["amount"],
    "additionalProperties": False,
}


class TurnResult(Struct):
    text: str  # The blocks of a response that has several are joined with a blank line.
    calls: list[tuple[str, dict]]
    usage: tuple[int, int]  # The input and output tokens.


def send_turn(server, dialect, stream, *, strict=True, required=False, **extra_body):
    tool = {"name": "transfer"} | ({"strict": True} if strict else {})
    if dialect == "messages":
        http_client = anthropic.DefaultHttpxClient(verify=_create_tls_context())
        with anthropic.Anthropic(
            base_url=server.url, http_client=http_client, **_OPTIONS
        ) as client:
            return _send_messages_turn(client, stream, tool, required, extra_body)
    send_openai_turn = _send_chat_turn if dialect == "chat" else _send_responses_turn
    options = {"model": "m", "tool_choice": "required" if required else "auto"}
    http_client = openai.DefaultHttpxClient(verify=_create_tls_context())
    with openai.OpenAI(base_url=f"{server.url}/v1", http_client=http_client, **_OPTIONS) as client:
        tool["parameters"] = BOUNDED_SCHEMA
        return send_openai_turn(client, stream, tool, options | {"extra_body": extra_body})


@functools.cache
def _create_tls_context():
    """By default, each client loads the system's certificates, which is slow."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _send_chat_turn(client, stream, tool, options):
    options["messages"] = [{"role": "user", "content": PROMPT}]
    options["tools"] = [{"type": "function", "function": tool}]
    if stream:
        options["stream_options"] = {"include_usage": True}
        with client.chat.completions.stream(**options) as events:
            response = events.get_final_completion()
    else:
        response = client.chat.completions.create(**options)
    message = response.choices[0].message
    functions = [call.function for call in message.tool_calls or ()]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    usage = (response.usage.prompt_tokens, response.usage.completion_tokens)
    return TurnResult(message.content or "", calls, usage)


def _send_responses_turn(client, stream, tool, options):
    options |= {"input": PROMPT, "tools": [{"type": "function", "strict": False} | tool]}
    if stream:
        with client.responses.stream(**options) as events:
            response = events.get_final_response()
    else:
        response = client.responses.create(**options)
    texts = [item.content[0].text for item in response.output if item.type == "message"]
    items = [item for item in response.output if item.type == "function_call"]
    calls = [(item.name, json.loads(item.arguments)) for item in items]
    return TurnResult(_join_texts(texts), calls, _get_token_counts(response.usage))


def _send_messages_turn(client, stream, tool, required, extra_body):
    options = {
        "model": "m",
        "max_tokens": 100,
        "messages": [{"role": "user", "content": PROMPT}],
        "tools": [tool | {"input_schema": BOUNDED_SCHEMA}],
        "tool_choice": {"type": "any" if required else "auto"},
        "extra_body": extra_body,
    }
    if stream:
        with client.messages.stream(**options) as events:
            response = events.get_final_message()
    else:
        response = client.messages.create(**options)
    texts = [block.text for block in response.content if block.type == "text"]
    calls = [(block.name, block.input) for block in response.content if block.type == "tool_use"]
    return TurnResult(_join_texts(texts), calls, _get_token_counts(response.usage))


def _join_texts(texts):
    return "\n\n".join(text.strip() for text in texts)


def _get_token_counts(usage):
    return usage.input_tokens, usage.output_tokens
