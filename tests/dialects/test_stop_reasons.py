"""A turn succeeds only if the upstream reports a stop reason that is known to be normal."""

import pytest

from tests.dialects.wire import (
    CALL_STOP,
    LENGTH_STOP,
    REFUSAL_STOP,
    TEXT_STOP,
    VALID_ARGUMENTS,
    build_client_request,
    build_upstream_response,
    for_each_client,
    for_each_route,
    for_each_stream_mode,
)
from tests.support.request_bodies import TOOL_ARGUMENTS


def build_stopped_response(api, reason, arguments=None):
    """Build a response that stops with `reason`, after a call if `arguments` is given."""
    calls = () if arguments is None else (("tool_0", arguments or "{}"),)
    if api != "messages" and arguments == "":
        calls = (("tool_0", ""),)
    body, events = build_upstream_response(api, calls=calls, text="Hi")
    if api == "chat":
        body["choices"][0]["finish_reason"] = events[-3]["choices"][0]["finish_reason"] = reason
    elif api == "messages":
        body["stop_reason"] = events[-2]["delta"]["stop_reason"] = reason
    else:
        body |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        events[-1] |= {"type": "response.incomplete", "response": body}
    return body, events


@for_each_route
@for_each_stream_mode
def test_unknown_stop_reason_is_never_success(gateway, client, api, stream):
    for arguments in (None, "", VALID_ARGUMENTS):
        gateway.set_upstream_json(*build_stopped_response(api, "network_error", arguments))
        view = gateway.send_request(client, build_client_request(client, api, stream=stream))
        assert view.calls == []
        if api == "responses":  # Its status already says that the response is incomplete.
            assert view.stop_reason in (LENGTH_STOP[client], "network_error")
        else:
            assert view.error["code"] == "upstream_error"
            assert "network_error" in view.error["message"]


@for_each_route
@for_each_stream_mode
def test_truncation_and_filter_synonyms_finish_no_empty_call(gateway, client, api, stream):
    for reason, expected, arguments in [
        ("model_context_window_exceeded", LENGTH_STOP, ""),
        ("MAX_TOKENS", LENGTH_STOP, "{}"),
        ("sensitive", REFUSAL_STOP, ""),
    ]:
        gateway.set_upstream_json(*build_stopped_response(api, reason, arguments))
        view = gateway.send_request(client, build_client_request(client, api, stream=stream))
        assert (view.error, view.calls) == (None, [])
        assert view.stop_reason == expected[client] or (
            client == api and view.stop_reason == reason
        )


@for_each_client
@pytest.mark.parametrize("api", ["chat", "messages"])
@for_each_stream_mode
def test_normal_stop_synonyms_pass(gateway, client, api, stream):
    for reason in ("eos", "eos_token", "end_turn", "STOP", "tool_use", "function_call"):
        gateway.set_upstream_json(*build_stopped_response(api, reason, VALID_ARGUMENTS))
        view = gateway.send_request(client, build_client_request(client, api, stream=stream))
        assert (view.calls, view.stop_reason) == ([("tool_0", TOOL_ARGUMENTS)], CALL_STOP[client])
    gateway.set_upstream_json(*build_stopped_response(api, "eos"))
    assert (
        gateway.send_request(client, build_client_request(client, api, stream=stream)).stop_reason
        == TEXT_STOP[client]
    )


@for_each_client
@for_each_stream_mode
def test_response_status_overrides_a_completed_event(gateway, client, stream):
    for fields in (
        {"status": "cancelled"},
        {"status": "failed"},
        {"status": "evaporated"},
        {"incomplete_details": {"reason": "evaporated"}},
    ):
        body, events = build_upstream_response("responses", calls=(("tool_0", ""),))
        events[-1]["response"] |= fields
        gateway.set_upstream_json(body | fields, events)
        view = gateway.send_request(
            client, build_client_request(client, "responses", stream=stream)
        )
        assert view.error and view.calls == []


@for_each_client
@for_each_stream_mode
def test_unfinished_item_in_a_completed_response_is_not_a_call(gateway, client, stream):
    for status in ("incomplete", "in_progress", "failed"):
        body, events = build_upstream_response("responses", calls=(("tool_0", ""),))
        body["output"][0]["status"] = events[-2]["item"]["status"] = status
        gateway.set_upstream_json(body, events)
        view = gateway.send_request(
            client, build_client_request(client, "responses", stream=stream)
        )
        assert view.calls == []
        assert view.error if status == "failed" else view.stop_reason == LENGTH_STOP[client]


@for_each_client
def test_later_normal_reason_does_not_replace_truncation(gateway, client):
    _, events = build_stopped_response("messages", "end_turn", "")
    events.insert(-2, {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}})
    gateway.set_upstream_json(None, events)
    view = gateway.send_request(client, build_client_request(client, "messages", stream=True))
    assert (view.calls, view.stop_reason) == ([], LENGTH_STOP[client])


@for_each_client
@for_each_stream_mode
def test_paused_turn_is_not_finished(gateway, client, stream):
    for reason in ("pause_turn", "compaction", "server_timeout"):
        gateway.set_upstream_json(*build_stopped_response("messages", reason))
        view = gateway.send_request(client, build_client_request(client, "messages", stream=stream))
        assert view.stop_reason == (reason if client == "messages" else LENGTH_STOP[client])


@for_each_route
def test_complete_body_without_a_stop_reason_passes(gateway, client, api):
    body, _ = build_upstream_response(api, text="Hi")
    if api == "chat":
        body["choices"][0]["finish_reason"] = None
    else:
        del body["stop_reason" if api == "messages" else "status"]
    gateway.set_upstream_json(body)
    view = gateway.send_request(client, build_client_request(client, api))
    assert (view.calls, view.stop_reason) == ([("tool_0", TOOL_ARGUMENTS)], CALL_STOP[client])


@for_each_client
@pytest.mark.parametrize("api", ["chat", "messages"])
def test_stream_without_a_stop_reason_needs_its_end_marker(gateway, client, api):
    request = build_client_request(client, api, stream=True)
    _, events = build_stopped_response(api, None, VALID_ARGUMENTS)
    gateway.set_upstream_json(None, events)
    assert gateway.send_request(client, request).stop_reason == CALL_STOP[client]

    for incomplete_events in (events[:-1], events[-1:]):
        gateway.set_upstream_json(None, incomplete_events)
        view = gateway.send_request(client, request)
        assert view.calls == [] and "no stop reason" in view.error["message"]


@for_each_stream_mode
@pytest.mark.parametrize("arguments", ["", '{"path":"a'])
def test_partial_call_without_a_stop_reason_fails(gateway, stream, arguments):
    gateway.set_upstream_json(*build_stopped_response("chat", None, arguments))
    view = gateway.send_request("chat", build_client_request("chat", "chat", stream=stream))
    assert view.calls == [] and "no stop reason" in view.error["message"]
