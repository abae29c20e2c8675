"""A call to a provider-defined tool that the client executes obeys the tool policy."""

import pytest

from tests.dialects.wire import (
    VALID_ARGUMENTS,
    build_allowed_tools_choice,
    build_client_request,
    build_interrupted_response,
    build_response_with_block,
    build_response_with_item,
    build_upstream_response,
    for_each_client,
    for_each_stream_mode,
)

MCP = {"type": "mcp", "server_label": "files", "server_url": "https://mcp.example/sse"}
# Each item's fields, and the tool that declares it.
CLIENT_CALLS = [
    ({"type": "shell_call"}, {"type": "shell"}),
    ({"type": "local_shell_call"}, {"type": "local_shell"}),
    ({"type": "computer_call"}, {"type": "computer"}),
    ({"type": "computer_call"}, {"type": "computer_use_preview"}),
    ({"type": "apply_patch_call"}, {"type": "apply_patch"}),
    ({"type": "video_metadata_call", "execution": "client"}, {"type": "video_read"}),
    ({"type": "mcp_approval_request", "server_label": "files", "call_id": None}, MCP),
    ({"type": "teleport_call", "input": 7}, {"type": "teleport_2031"}),
    (
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "a"}},
        {"type": "tool_search", "execution": "client"},
    ),
]


def build_item_response(fields):
    return build_response_with_item(
        {"id": "item_1", "call_id": "c9", "status": "completed"} | fields, calls=()
    )


def send_with_tools(gateway, api, policy, tools, **fields):
    body = build_client_request(api, api, policy, **fields)
    body["tools"] += tools
    return gateway.send_request(api, body)


def assert_rejected(view, violation):
    assert view.error["violation"] == violation
    assert "item_1" not in view.http_response.text and view.calls == []


@pytest.mark.parametrize(("item", "tool"), CLIENT_CALLS)
@for_each_stream_mode
def test_responses_client_call_obeys_the_policy(gateway, item, tool, stream):
    def send_with_policy(policy, tools, **fields):
        return send_with_tools(gateway, "responses", policy, tools, stream=stream, **fields)

    gateway.set_upstream_json(*build_item_response(item))
    other_tool = {"type": "web_search"}
    assert_rejected(send_with_policy("", [other_tool]), "unknown_tool")
    assert_rejected(send_with_policy("none", [tool]), "call_under_none")
    assert_rejected(send_with_policy("tool_0", [tool]), "wrong_tool")
    assert_rejected(send_with_policy("", [tool, other_tool], tool_choice=other_tool), "wrong_tool")
    subset = build_allowed_tools_choice("responses", "auto", "tool_0")
    assert_rejected(send_with_policy("", [tool], tool_choice=subset), "wrong_tool")
    for view in (
        send_with_policy("required", [tool]),
        send_with_policy("", [tool], tool_choice={"type": tool["type"]}),
    ):
        assert view.error is None and item["type"] in view.http_response.text


@pytest.mark.parametrize("client", ["chat", "messages"])
@for_each_stream_mode
def test_converted_request_rejects_every_client_call(gateway, client, stream):
    for item, _ in CLIENT_CALLS:
        gateway.set_upstream_json(*build_item_response(item))
        view = gateway.send_request(
            client, build_client_request(client, "responses", stream=stream)
        )
        assert_rejected(view, "unknown_tool")


def test_mcp_approval_must_be_for_the_declared_and_chosen_server(gateway):
    request = {"type": "mcp_approval_request", "server_label": "mail", "name": "send"}
    gateway.set_upstream_json(*build_item_response(request))
    assert_rejected(send_with_tools(gateway, "responses", "", [MCP]), "unknown_tool")
    tools = [MCP, MCP | {"server_label": "mail"}]
    for choice in ({"server_label": "files"}, {"server_label": "mail", "name": "read"}):
        view = send_with_tools(
            gateway, "responses", "", tools, tool_choice={"type": "mcp"} | choice
        )
        assert_rejected(view, "wrong_tool")


def test_provider_call_satisfies_required_only_if_declared_and_chosen(gateway):
    gateway.set_upstream_json(*build_item_response({"type": "web_search_call"}))
    search = {"type": "web_search_preview_2025_03_11"}
    shell = {"type": "shell"}
    assert send_with_tools(gateway, "responses", "required", [search]).error is None
    undeclared = send_with_tools(gateway, "responses", "required", [])
    not_chosen = send_with_tools(gateway, "responses", "", [search, shell], tool_choice=shell)
    assert undeclared.error["violation"] == not_chosen.error["violation"] == "missing_call"


@for_each_stream_mode
def test_client_call_after_a_truncated_call_is_checked(gateway, stream):
    body, events = build_interrupted_response("responses", "length", truncated_arguments="{")
    body["output"].append({"type": "shell_call", "id": "item_1", "call_id": "c9"})
    gateway.set_upstream_json(body, events)
    assert_rejected(send_with_tools(gateway, "responses", "", [], stream=stream), "unknown_tool")


def test_truncated_client_call_has_no_done_event(gateway):
    gateway.set_upstream_json(*build_item_response({"type": "shell_call", "status": "incomplete"}))
    view = send_with_tools(gateway, "responses", "", [{"type": "shell"}], stream=True)
    assert (
        view.stop_reason == "max_output_tokens"
        and "output_item.done" not in view.http_response.text
    )


@for_each_client
@for_each_stream_mode
def test_undeclared_messages_builtin_is_a_violation(gateway, client, stream):
    body = build_client_request(client, "messages", stream=stream)
    gateway.set_response(calls=[("bash", VALID_ARGUMENTS)])
    assert_rejected(gateway.send_request(client, body), "unknown_tool")
    block = {"type": "robot_tool_use", "id": "item_1", "name": "move"}
    gateway.set_upstream_json(*build_response_with_block(block, calls=()))
    assert_rejected(gateway.send_request(client, body), "unknown_tool")


@for_each_stream_mode
def test_messages_toolset_member_obeys_the_policy(gateway, stream):
    def send_with_policy(policy, toolset):
        tools = [{"type": f"{toolset}_toolset_20260801"}]
        return send_with_tools(gateway, "messages", policy, tools, stream=stream)

    body, events = build_upstream_response("messages", calls=(("wait", VALID_ARGUMENTS),))
    body["content"][0]["toolset_name"] = events[1]["content_block"]["toolset_name"] = "computer"
    gateway.set_upstream_json(body, events)
    assert len(send_with_policy("required", "computer").calls) == 1
    assert_rejected(send_with_policy("", "browser"), "unknown_tool")
    assert_rejected(send_with_policy("tool_0", "computer"), "wrong_tool")
    assert_rejected(send_with_policy("none", "computer"), "call_under_none")


@for_each_stream_mode
def test_unknown_call_is_tolerated_only_if_a_declared_unknown_tool_explains_it(gateway, stream):
    def send_with_policy(policy, tools):
        return send_with_tools(gateway, "responses", policy, tools, stream=stream)

    unknown_tools = [{"type": "beam"}]
    gateway.set_upstream_json(*build_item_response({"type": "teleport_call", "call_id": None}))
    view = send_with_policy("", unknown_tools)
    assert view.error is None and "teleport_call" in view.http_response.text
    for known_tools in ([], [{"type": "web_search_preview"}, MCP]):
        assert_rejected(send_with_policy("", known_tools), "unknown_tool")
    for policy in ("strict", "required", "tool_0"):
        assert_rejected(send_with_policy(policy, unknown_tools), "unknown_tool")
    for item in ({"type": "teleport_call"}, {"type": "pay_approval_request", "call_id": None}):
        gateway.set_upstream_json(*build_item_response(item))
        assert_rejected(send_with_policy("", unknown_tools), "unknown_tool")


@pytest.mark.parametrize("status", ["completed", "incomplete"])
def test_in_progress_client_call_is_done_only_if_the_response_completes(gateway, status):
    body, events = build_item_response({"type": "shell_call", "status": "in_progress"})
    events[-1] |= {"type": f"response.{status}", "response": body | {"status": status}}
    gateway.set_upstream_json(None, events)
    view = send_with_tools(gateway, "responses", "", [{"type": "shell"}], stream=True)
    assert view.events[-1]["type"] == f"response.{status}"
    assert ("output_item.done" in view.http_response.text) == (status == "completed")
