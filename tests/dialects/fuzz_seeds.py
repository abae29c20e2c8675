"""Requests and responses that use most features of each dialect, which the fuzzer mutates."""

from callwright.conversation import ProviderData
from callwright.dialects.signatures import encode_signature
from tests.dialects.samples import (
    CUSTOM_TOOLS,
    FILE_PARTS,
    IMAGE_PARTS,
    build_custom_call_response,
    build_function,
)
from tests.dialects.wire import (
    VALID_ARGUMENTS,
    build_allowed_tools_choice,
    build_client_request,
    build_format_fields,
    build_interrupted_response,
    build_response_with_block,
    build_response_with_item,
    build_upstream_response,
)
from tests.support.request_bodies import SCHEMA

SIGNATURE = encode_signature(ProviderData("chat", {"reasoning_details": [{}], "extra_content": {}}))
CACHED_TEXT = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral", "ttl": "1h"}}


def build_base_request(client):
    body = build_client_request(
        client, "m", "strict serial", turns=1, **build_format_fields(client, SCHEMA)
    )
    if client in CUSTOM_TOOLS:
        body["tools"].append(CUSTOM_TOOLS[client])
        body |= {
            "tool_choice": build_allowed_tools_choice(client, "auto", "tool_0"),
            "stream": True,
        }
    return body


def build_chat_request():
    body = build_base_request("chat")
    body |= {"stop": "a", "reasoning_effort": "low", "stream_options": {}}
    body["messages"] += [
        {"role": "user", "content": [CACHED_TEXT, IMAGE_PARTS["chat"], FILE_PARTS["chat"]]},
        {"role": "assistant", "reasoning_content": "a", "reasoning_details": [{"data": SIGNATURE}]},
    ]
    return body


def build_responses_request():
    body = build_base_request("responses")
    body["reasoning"] = {"effort": "low", "summary": "auto"}
    members = [build_function("f")]
    namespace = {"type": "namespace", "name": "n", "description": "a", "tools": members}
    update = {"add": [{"definition": build_function("g")}], "remove": [{"name": "tool_1"}]}
    summary = [{"text": "a"}]
    body["input"] += [
        {"role": "user", "content": [IMAGE_PARTS["responses"], FILE_PARTS["responses"]]},
        {"type": "reasoning", "id": "r", "summary": summary, "encrypted_content": SIGNATURE},
        {"type": "tool_search_call", "execution": "client", "call_id": "s", "arguments": {}},
        {"type": "tool_search_output", "execution": "client", "call_id": "s", "tools": [namespace]},
        {"type": "configuration_update", "tools": update},
    ]
    return body


def build_messages_request():
    body = build_base_request("messages")
    body |= {"thinking": {"type": "enabled", "budget_tokens": 9}, "system": [CACHED_TEXT]}
    tool_result = body["messages"][-1]["content"][0]
    tool_result["content"] = [
        CACHED_TEXT,
        IMAGE_PARTS["messages"],
        FILE_PARTS["messages"],
        {"type": "tool_reference", "tool_name": "tool_0"},
        {"type": "search_result", "source": "a", "title": "b", "content": [CACHED_TEXT]},
    ]
    thinking = {"type": "thinking", "thinking": "a", "signature": SIGNATURE}
    added_tool = {"type": "tool_definition", "definition": {"name": "f", "input_schema": SCHEMA}}
    body["messages"] += [
        {"role": "assistant", "content": [thinking]},
        {"role": "system", "content": [{"type": "tool_addition", "tool": added_tool}]},
    ]
    return body


def build_responses(api):
    """Return several upstream responses, each as its body and its stream events."""
    script = {
        "calls": (("tool_0", VALID_ARGUMENTS), ("tool_1", VALID_ARGUMENTS)),
        "text": "Hi",
        "reasoning": True,
    }
    responses = [
        build_upstream_response(api, **script),
        build_interrupted_response(api, "length", "{", **script),
        build_custom_call_response(api, "a"),
    ]
    if api == "messages":
        responses.append(build_response_with_block({"type": "server_tool_use", "name": "search"}))
    if api == "responses":
        responses.append(
            build_response_with_item({"type": "shell_call", "id": "s", "execution": "client"})
        )
    return responses


REQUESTS = {
    "chat": build_chat_request(),
    "responses": build_responses_request(),
    "messages": build_messages_request(),
}
RESPONSES = {api: build_responses(api) for api in REQUESTS}
