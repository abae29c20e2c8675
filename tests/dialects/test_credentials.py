"""An MCP server's credentials reach the upstream that needs them, and nothing else."""

import json

import pytest

from callwright.dialects.credentials import redact_body
from tests.dialects.wire import (
    APIS,
    build_client_request,
    build_response_with_block,
    build_response_with_item,
    build_upstream_response,
    encode_stream,
    for_each_stream_mode,
)

URL = "https://user:SECRET-password@mcp.example/sse?key=SECRET-query"
PUBLIC_TOOL = {"type": "mcp", "server_label": "files", "server_url": "https://mcp.example/sse"}
MCP_TOOL = PUBLIC_TOOL | {
    "server_url": URL,
    "authorization": "SECRET-token",
    "headers": {"X-Key": "Bearer SECRET-header", "Accept": "application/json"},
}
MCP_SERVER = {"type": "url", "name": "files", "url": URL, "authorization_token": "SECRET-token"}


def build_request(client, api, stream):
    if client == "messages":
        return build_client_request(client, api, stream=stream, mcp_servers=[MCP_SERVER])
    return build_client_request(client, api, stream=stream) | {"tools": [MCP_TOOL]}


def assert_no_secret(view):
    assert "SECRET" not in view.http_response.text + str(view.http_response.headers)


@pytest.mark.parametrize("api", APIS)
@for_each_stream_mode
def test_response_repeats_tools_without_credentials(gateway, api, stream):
    body, events = build_upstream_response(api, calls=(), text="Hi")
    if api == "responses":
        body["tools"] = [MCP_TOOL]
        events[0]["response"]["tools"] = [MCP_TOOL]
        events[-1]["response"] = body
    gateway.set_upstream_json(body, events)
    view = gateway.send_request("responses", build_request("responses", api, stream))
    assert_no_secret(view)
    response = view.events[-1]["response"] if stream else view.http_response.json
    assert response["tools"] == [PUBLIC_TOOL]
    if api == "responses":
        assert gateway.upstream.last_request.body["tools"] == [MCP_TOOL]
    else:
        assert b"SECRET" not in gateway.upstream.last_request.raw


@for_each_stream_mode
def test_relayed_items_have_no_credentials(gateway, stream):
    for item in (
        {"type": "tool_search_output", "id": "a", "tools": [MCP_TOOL]},
        {"type": "mcp_list_tools", "id": "a", "error": f"401 from {URL} for SECRET-header"},
    ):
        gateway.set_upstream_json(
            *build_response_with_item(item, calls=(), text="Use application/json")
        )
        view = gateway.send_request("responses", build_request("responses", "responses", stream))
        assert item["type"] in view.http_response.text
        assert view.text == "Use application/json"
        assert_no_secret(view)


@for_each_stream_mode
def test_relayed_mcp_result_error_has_no_credentials(gateway, stream):
    block = {"type": "mcp_tool_result", "is_error": True, "content": "Invalid SECRET-token"}
    gateway.set_upstream_json(*build_response_with_block(block, calls=()))
    view = gateway.send_request("messages", build_request("messages", "messages", stream))
    assert "Invalid [key]" in view.http_response.text
    assert gateway.upstream.last_request.body["mcp_servers"] == [MCP_SERVER]


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_upstream_error_has_no_credentials(gateway, api):
    for message in (f"Rejected SECRET-token at {URL}", "Rejected ".ljust(3990) + "SECRET-token"):
        error = {"type": "error", "error": {"message": message}}
        for stream, script in [
            (False, {"raw": json.dumps(error).encode(), "status": 400}),
            (True, {"raw": encode_stream([error])}),
        ]:
            gateway.set_response(**script)
            view = gateway.send_request(api, build_request(api, api, stream))
            assert "Rejected" in view.error["message"]
            assert_no_secret(view)


def test_token_count_error_has_no_credentials(gateway):
    gateway.set_response(raw=b'{"error":{"message":"Rejected SECRET-token"}}', status=400)
    body = build_request("messages", "messages", False)
    response = gateway.server.post("/v1/messages/count_tokens", body)
    assert response.json["error"]["message"] == "Rejected [key]"


def test_redact_body_finds_credentials_in_every_position():
    policy = {"domain_secrets": [{"domain": "a", "name": "b", "value": "SECRET"}]}
    for value in (
        {"mcp_servers": [MCP_SERVER]},
        [{"type": "configuration_update", "tools": {"add": [{"definition": MCP_TOOL}]}}],
        {"input": [{"type": "additional_tools", "tools": [MCP_TOOL]}]},
        {"tools": [{"type": "shell", "environment": {"network_policy": policy}}]},
    ):
        text = json.dumps(value)
        for serialization in (text, text.replace("mcp", "m\\u0063p")):
            assert b"SECRET" not in redact_body(serialization.encode())


def test_redact_body_preserves_schemas_arguments_and_digits():
    data = {"type": "mcp", "headers": {"a": "b"}}
    value = [{"parameters": {"default": data}}, {"type": "tool_use", "input": data}, PUBLIC_TOOL]
    body = json.dumps(value).encode()
    assert redact_body(body) == body
    assert redact_body(b'[{"type":"mcp","headers":{}},1.10]') == b'[{"type":"mcp"},1.10]'
