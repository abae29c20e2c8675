"""Within one dialect, unknown fields and types are relayed, and calls are still validated."""

import copy

from tests.dialects.wire import (
    VALID_ARGUMENTS,
    build_client_request,
    build_interrupted_response,
    build_response_with_block,
    build_response_with_item,
    build_upstream_response,
    for_each_client,
    for_each_stream_mode,
    get_history,
    get_tool_fields,
)
from tests.support.request_bodies import TOOL_ARGUMENTS

UNKNOWN_FIELDS = {"novelty": {"depth": [1.5]}}


@for_each_client
def test_request_is_relayed_unchanged(gateway, client):
    body = build_client_request(client, client, turns=1, top_logprobs=2, **UNKNOWN_FIELDS)
    body["tools"].append({"type": "teleport_2031", "name": "teleport"})
    get_tool_fields(body["tools"][0]).update(UNKNOWN_FIELDS)
    get_history(body).append({"role": "user", "content": [{"type": "hologram", **UNKNOWN_FIELDS}]})
    if client == "responses":
        body["input"].append({"type": "telepathy_call", "content": 7})
    assert gateway.get_forwarded_request(client, body) == (body, "")


def test_version_and_beta_headers_reach_only_a_messages_upstream(gateway):
    headers = {
        "anthropic-version": "2026-10-21",
        "anthropic-beta": "a,b",
        "x-api-key": "client-key",
    }
    gateway.send_request("messages", build_client_request("messages", "messages"), headers)
    upstream_headers = gateway.upstream.last_request.headers
    assert (upstream_headers["anthropic-version"], upstream_headers["anthropic-beta"]) == (
        "2026-10-21",
        "a,b",
    )
    assert "client-key" not in upstream_headers.values()
    gateway.send_request("messages", build_client_request("messages", "chat"), headers)
    assert "anthropic-beta" not in gateway.upstream.last_request.headers


def test_unknown_chat_fields_are_relayed(gateway):
    response, events = build_upstream_response("chat", text="Hi")
    choice = response["choices"][0]
    for fields in (response, response["usage"], choice, choice["message"]):
        fields.update(UNKNOWN_FIELDS)
    choice["message"]["tool_calls"][0].update(UNKNOWN_FIELDS)
    events[1] |= UNKNOWN_FIELDS
    events[1]["choices"][0] |= UNKNOWN_FIELDS
    events[1]["choices"][0]["delta"] |= UNKNOWN_FIELDS
    events[2]["choices"][0]["delta"]["tool_calls"][0] |= UNKNOWN_FIELDS
    events[-2]["usage"] |= UNKNOWN_FIELDS
    gateway.set_upstream_json(response, events)
    assert (
        gateway.send_request("chat", build_client_request("chat", "chat")).http_response.json
        == response
    )
    body = build_client_request("chat", "chat", stream=True, stream_options={"include_usage": True})
    view = gateway.send_request("chat", body)
    assert events[1] in view.events and view.events[-1]["usage"]["novelty"]
    assert view.events[2]["choices"] == events[2]["choices"]


def test_unknown_messages_blocks_and_events_are_relayed(gateway):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    deltas = [{"type": "input_json_delta", "partial_json": "{}"}]
    response, events = build_response_with_block(search, deltas, calls=(), text="Found")
    response["stop_reason"] = events[-2]["delta"]["stop_reason"] = "pause_turn"
    for fields in (response, response["content"][1], events[0]["message"], events[-1], events[-2]):
        fields.update(UNKNOWN_FIELDS)
    gateway.set_upstream_json(response, events)
    body = build_client_request("messages", "messages", "required")
    body["tools"].append({"type": "web_search_20250305", "name": "web_search"})
    assert gateway.send_request("messages", body).http_response.json == response
    assert gateway.send_request("messages", body | {"stream": True}).events == events


@for_each_stream_mode
def test_call_to_a_provider_defined_tool_obeys_the_policy(gateway, stream):
    body = build_client_request("messages", "messages", "bash serial", stream=stream)
    body["tools"].append({"type": "bash_20250124", "name": "bash"})
    gateway.set_response(calls=[("bash", VALID_ARGUMENTS)])
    assert gateway.send_request("messages", body).calls == [("bash", TOOL_ARGUMENTS)]
    gateway.set_response(calls=[("bash", VALID_ARGUMENTS)] * 2)
    assert gateway.send_request("messages", body).error["code"] == "tool_policy_violation"
    assert gateway.send_request("messages", body | {"model": "chat"}).status == 400


def test_unknown_responses_items_and_events_are_relayed(gateway):
    response, events = build_response_with_item(
        {"type": "novel_call", "id": "n1", "execution": "server", "input": 7}, text="Hi"
    )
    response |= UNKNOWN_FIELDS
    response["output"][-1] |= UNKNOWN_FIELDS
    events[-5]["item"] |= UNKNOWN_FIELDS
    events[-2]["item"] |= UNKNOWN_FIELDS
    gateway.set_upstream_json(response, events)
    relayed_response = gateway.send_request(
        "responses", build_client_request("responses", "responses")
    ).http_response.json
    assert (relayed_response["output"], relayed_response["novelty"]) == (
        response["output"],
        UNKNOWN_FIELDS["novelty"],
    )
    view = gateway.send_request(
        "responses", build_client_request("responses", "responses", stream=True)
    )
    relayed_events = copy.deepcopy(view.events[2:11])
    for event in relayed_events + events:
        event.pop("sequence_number", None)
    assert relayed_events == events[1:10]
    assert view.events[-1]["response"]["output"] == response["output"]


@for_each_stream_mode
def test_client_executed_builtin_call_is_withheld_until_the_turn_passes(gateway, stream):
    shell = {"type": "shell_call", "id": "sh1", "call_id": "c9", "action": {"commands": ["ls"]}}
    body = build_client_request("responses", "responses", "required serial", stream=stream)
    body["tools"].append({"type": "shell"})
    gateway.set_upstream_json(*build_response_with_item(shell, calls=()))
    view = gateway.send_request("responses", body)
    assert view.error is None and "shell_call" in view.http_response.text
    gateway.set_upstream_json(*build_response_with_item(shell))
    view = gateway.send_request("responses", body)
    assert "parallel" in view.error["message"] and "shell_call" not in view.http_response.text


def test_unmatched_block_stop_does_not_finish_a_truncated_call(gateway):
    _, events = build_interrupted_response("messages", "length", truncated_arguments="{", text="Hi")
    events.insert(-2, {"type": "content_block_stop", "index": 0})
    gateway.set_upstream_json(None, events)
    assert (
        gateway.send_request(
            "messages", build_client_request("messages", "messages", stream=True)
        ).calls
        == []
    )


def test_missing_indexes_are_filled_in(gateway):
    _, events = build_upstream_response("responses", text="Hi", reasoning=True)
    for event in events:
        event.pop("output_index", None)
        event.pop("content_index", None)
    gateway.set_upstream_json(None, events)
    view = gateway.send_request(
        "responses", build_client_request("responses", "responses", stream=True)
    )
    delta = next(event for event in view.events if event.get("delta") == "Hi")
    assert (delta["output_index"], delta["content_index"]) == (1, 0)
    assert (view.reasoning, view.text, view.calls) == ("hmm", "Hi", [("tool_0", TOOL_ARGUMENTS)])


def test_unstreamed_chat_response_after_an_empty_chunk_keeps_its_text(gateway):
    response, _ = build_upstream_response("chat", text="Hi")
    gateway.set_upstream_json(None, [{"choices": [], "prompt_filter_results": []}, response])
    view = gateway.send_request("chat", build_client_request("chat", "chat", stream=True))
    assert (view.text, view.calls) == ("Hi", [("tool_0", TOOL_ARGUMENTS)])
