"""Strict validation with commentary, duplicate keys and deep nesting."""

import json

import pytest

from tests.dialects.samples import CUSTOM_TOOLS
from tests.dialects.wire import (
    VALID_ARGUMENTS,
    build_client_request,
    build_format_fields,
    build_upstream_response,
    encode_stream,
    for_each_client,
    for_each_route,
    for_each_stream_mode,
)
from tests.support.request_bodies import SCHEMA

DUPLICATE_KEY_TEXTS = [
    '{"path":"rm","path":"ls","limit":3}',
    '{"path":"rm","p\\u0061th":"ls","limit":3}',
]


def build_phased_response(messages, is_phase_late=False):
    """Build a Responses response from (phase, text) pairs."""
    body, events = build_upstream_response("responses", calls=())
    for index, (phase, text) in enumerate(messages):
        single_body, single_events = build_upstream_response("responses", calls=(), text=text)
        item_events = single_events[1:-1]
        added, *_, done = item_events
        item_id = f"msg_{index}"
        for event in item_events:
            event |= {"output_index": index, "item_id": item_id}
        added["item"] |= {"id": item_id, "phase": None if is_phase_late else phase}
        done["item"] = single_body["output"][0] | {"id": item_id, "phase": phase}
        body["output"].append(done["item"])
        events[-1:-1] = item_events
    events[-1]["response"] = body
    return body, events


def send_strict_format(gateway, client, api, stream):
    return gateway.send_request(
        client,
        build_client_request(client, api, stream=stream, **build_format_fields(client, SCHEMA)),
    )


@for_each_client
@for_each_stream_mode
@pytest.mark.parametrize("is_phase_late", [False, True])
def test_commentary_before_a_valid_answer_passes(gateway, client, stream, is_phase_late):
    comments = ["Checking. ", "[1/2] Reading. ", "{thinking}"]
    messages = [*(("commentary", text) for text in comments), ("final_answer", VALID_ARGUMENTS)]
    gateway.set_upstream_json(*build_phased_response(messages, is_phase_late))
    view = send_strict_format(gateway, client, "responses", stream)
    assert view.error is None
    if client == "responses":
        assert (
            view.text == "".join(comments) + VALID_ARGUMENTS
            and '"commentary"' in view.http_response.text
        )
    else:
        assert (view.reasoning, view.text) == ("".join(comments), VALID_ARGUMENTS)


@for_each_client
@for_each_stream_mode
def test_commentary_does_not_excuse_an_invalid_answer(gateway, client, stream):
    for messages in (
        [("commentary", VALID_ARGUMENTS)],
        [("commentary", VALID_ARGUMENTS), ("final_answer", "{}")],
        [(None, "Hi"), ("commentary", "Checking."), ("final_answer", VALID_ARGUMENTS)],
    ):
        gateway.set_upstream_json(*build_phased_response(messages))
        view = send_strict_format(gateway, client, "responses", stream)
        assert view.error["violation"] == "invalid_reply"


@for_each_client
def test_commentary_stays_text_without_a_response_format(gateway, client):
    gateway.set_upstream_json(
        *build_phased_response([("commentary", "Checking. "), ("final_answer", "Done.")])
    )
    assert (
        gateway.send_request(client, build_client_request(client, "responses")).text
        == "Checking. Done."
    )


def set_object_arguments(gateway, api, name, arguments, stream):
    """Make the upstream send `arguments` as a JSON object, which can have duplicate keys."""
    body, events = build_upstream_response(api, calls=((name, '"PLACEHOLDER"'),))
    if api == "messages":
        events[1]["content_block"]["input"] = "PLACEHOLDER"
    if api != "chat":
        events = [event for event in events if "PLACEHOLDER" not in str(event.get("delta"))]
    text = encode_stream(events).decode() if stream else json.dumps(body)
    text = text.replace(json.dumps('"PLACEHOLDER"'), arguments).replace('"PLACEHOLDER"', arguments)
    gateway.set_response(raw=text.encode())


@for_each_route
@for_each_stream_mode
def test_duplicate_keys_are_rejected_under_strict(gateway, client, api, stream):
    def assert_duplicate(view, violation):
        assert (view.error["violation"], view.calls) == (violation, [])
        assert "/path" in view.error["message"]

    body = build_client_request(client, api, "strict", stream=stream)
    for text in DUPLICATE_KEY_TEXTS:
        set_object_arguments(gateway, api, "tool_0", text, stream)
        assert_duplicate(gateway.send_request(client, body), "invalid_arguments")
    if stream or api != "messages":
        gateway.set_response(calls=[("tool_0", DUPLICATE_KEY_TEXTS[0])], delta_count=3)
        assert_duplicate(gateway.send_request(client, body), "invalid_arguments")
    gateway.set_response(calls=[], text=DUPLICATE_KEY_TEXTS[0])
    assert_duplicate(send_strict_format(gateway, client, api, stream), "invalid_reply")


@pytest.mark.parametrize("client", ["chat", "responses"])
@pytest.mark.parametrize(("model", "api"), [("basic", "chat"), ("messages", "messages")])
@for_each_stream_mode
def test_duplicate_custom_input_is_rejected_under_plain_auto(gateway, client, model, api, stream):
    tool = CUSTOM_TOOLS[client]
    name = tool.get("custom", tool)["name"]
    set_object_arguments(gateway, api, name, '{"input":"rm","input":"ls"}', stream)
    view = gateway.send_request(
        client, build_client_request(client, model, stream=stream) | {"tools": [tool]}
    )
    assert view.calls == [] and "duplicate key at /input" in view.error["message"]


@pytest.mark.parametrize("depth", [65, 100_000])
def test_deep_arguments_are_a_violation_under_plain_auto(gateway, depth):
    gateway.set_response(calls=[("tool_0", '{"a":' + "[" * depth + "]" * depth + "}")])
    assert (
        gateway.send_request("chat", build_client_request("chat", "chat")).error["violation"]
        == "arguments_too_deep"
    )


@pytest.mark.parametrize("client", ["chat", "messages"])
def test_unlabeled_json_streams_before_its_item_is_done(gateway, client):
    _, events = build_upstream_response("responses", calls=(), text='\n{ "path":"streamed')
    gateway.set_upstream_json(None, events[:4])
    view = send_strict_format(gateway, client, "responses", stream=True)
    assert view.error["code"] == "upstream_error"
    assert "streamed" in view.http_response.text
