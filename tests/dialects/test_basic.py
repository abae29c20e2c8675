"""Chat Completions servers that lack OpenAI's newer features."""

import asyncio
import json

import pytest

from callwright.backends.hosted import HostedBackend
from callwright.dialects import DIALECTS
from callwright.errors import BackendError
from callwright.http_client.client import HttpClient
from tests.dialects.samples import CUSTOM_INPUT, CUSTOM_TOOLS, GRAMMAR
from tests.dialects.wire import (
    build_allowed_tools_choice,
    build_client_request,
    for_each_stream_mode,
    get_history,
)

openai_clients = pytest.mark.parametrize("client", CUSTOM_TOOLS)


@openai_clients
@for_each_stream_mode
def test_custom_tool_is_wrapped_and_restored(gateway, client, stream):
    choice = {"type": "custom", "name": "patch", "custom": {"name": "patch"}}
    body = build_client_request(client, "basic", stream=stream) | {
        "tools": [CUSTOM_TOOLS[client]],
        "tool_choice": choice,
    }
    gateway.set_response(calls=[("patch", json.dumps({"input": CUSTOM_INPUT}))], delta_count=30)
    view = gateway.send_request(client, body)
    assert view.calls == [("patch", CUSTOM_INPUT)]
    assert '"custom' in view.http_response.text
    upstream_body = gateway.upstream.last_request.body
    assert GRAMMAR["definition"] in upstream_body["tools"][0]["function"]["description"]
    assert upstream_body["tool_choice"] == {"type": "function", "function": {"name": "patch"}}
    if not stream:
        response = view.http_response.json
        get_history(body).extend(response.get("output") or [response["choices"][0]["message"]])
        (call,) = gateway.get_forwarded_request(client, body)[0]["messages"][2]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"input": CUSTOM_INPUT}


@openai_clients
@for_each_stream_mode
@pytest.mark.parametrize("text", ['say "hi" to all', r"grep a\.b in every file", r"a\."])
def test_incorrectly_escaped_input_is_not_truncated(gateway, client, stream, text):
    gateway.set_response(calls=[("patch", f'{{"input":"{text}"}}')], delta_count=9)
    view = gateway.send_request(
        client,
        build_client_request(client, "basic", stream=stream) | {"tools": [CUSTOM_TOOLS[client]]},
    )
    assert view.calls == [("patch", text)]


@openai_clients
def test_allowed_tools_is_replaced_by_a_shorter_tool_list(gateway, client):
    body = build_client_request(
        client,
        "basic",
        tool_choice=build_allowed_tools_choice(client, "required", "tool_1"),
        novel=1,
    )
    upstream_body, adjustments = gateway.get_forwarded_request(client, body)
    assert [tool["function"]["name"] for tool in upstream_body["tools"]] == ["tool_1"]
    assert upstream_body["tool_choice"] == "required"
    assert "allowed_tools" in adjustments
    assert ("novel" in upstream_body) == (client == "chat")


def test_system_messages_are_merged_or_converted(gateway):
    roles_and_texts = zip(("developer", "developer", "user", "developer"), "bcde", strict=True)
    items = [{"role": role, "content": text} for role, text in roles_and_texts]
    body = build_client_request("responses", "basic", instructions="a", input=items)
    upstream_body, adjustments = gateway.get_forwarded_request("responses", body)
    assert upstream_body["messages"] == [
        {"role": "system", "content": "a\n\nb\n\nc"},
        {"role": "user", "content": "d\n\ne"},
    ]
    assert "later system message" in adjustments


@pytest.mark.parametrize(
    ("host", "model_entry", "expected_tool_type", "expected_lookup_count"),
    [
        ("api.openai.com", None, "custom", 0),
        ("api.example.com", None, "function", 0),
        ("localhost", {"owned_by": "llamacpp"}, "function", 1),
        ("localhost", {"owned_by": "library"}, "function", 1),
        ("localhost", {"owned_by": "vllm", "max_model_len": 9}, "function", 1),
        ("localhost", {"owned_by": "openai"}, "custom", 1),
        ("localhost", 404, "custom", 1),
        ("localhost", 503, "function", 2),
    ],
)
def test_basic_server_is_detected_by_host_or_model_list(
    monkeypatch, host, model_entry, expected_tool_type, expected_lookup_count
):
    """`model_entry` is the server's model list entry, or an error status. No socket is opened."""
    model_list_paths = []
    request_bodies = []

    async def fetch_mock_response(http, path, body=None, headers=None):
        if body:
            request_bodies.append(body)
            return b'{"choices":[{"message":{"content":"Hi"},"finish_reason":"stop"}]}'
        model_list_paths.append(path)
        if type(model_entry) is int:
            raise BackendError("No.", status=model_entry)
        return json.dumps({"data": [model_entry]}).encode()

    async def send_requests():
        backend = HostedBackend(f"http://{host}/v1")
        for tools in ([], [CUSTOM_TOOLS["responses"]], [CUSTOM_TOOLS["responses"]]):
            body = json.dumps(build_client_request("responses", "m") | {"tools": tools}).encode()
            async with backend.open_turn(DIALECTS["responses"].decode_request(body)):
                pass

    monkeypatch.setattr(HttpClient, HttpClient.fetch_body.__name__, fetch_mock_response)
    asyncio.run(send_requests())
    assert json.loads(request_bodies[-1])["tools"][0]["type"] == expected_tool_type
    assert len(model_list_paths) == expected_lookup_count
