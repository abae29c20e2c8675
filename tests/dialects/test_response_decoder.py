"""The irregular responses of compatible servers are decoded into regular events."""

import json

import pytest

from tests.dialects.wire import (
    VALID_ARGUMENTS,
    build_call_chunk,
    build_chunk,
    build_client_request,
    build_upstream_response,
    for_each_client,
    for_each_stream_mode,
    get_history,
)
from tests.support.request_bodies import TOOL_ARGUMENTS

EXPECTED_CALLS = [("tool_0", TOOL_ARGUMENTS), ("tool_1", TOOL_ARGUMENTS)]
ARGUMENTS_PREFIX = VALID_ARGUMENTS[:9]
ARGUMENTS_SUFFIX = VALID_ARGUMENTS[9:]
IRREGULAR_CHAT_STREAMS = {
    "interleaved": [
        build_call_chunk(0, "a", name="tool_0"),
        build_call_chunk(1, "b", name="tool_1", arguments=ARGUMENTS_PREFIX),
        build_call_chunk(0, arguments=ARGUMENTS_PREFIX),
        build_call_chunk(1, arguments=ARGUMENTS_SUFFIX),
        build_call_chunk(0, arguments=ARGUMENTS_SUFFIX),
    ],
    "one-based indexes, repeated names": [
        build_call_chunk(index + 1, name=f"tool_{index}", arguments=delta)
        for index in range(2)
        for delta in (ARGUMENTS_PREFIX, ARGUMENTS_SUFFIX)
    ],
    "late or split name": [
        build_call_chunk(0, "a", name="", arguments=ARGUMENTS_PREFIX),
        build_call_chunk(0, name="tool_0", arguments=ARGUMENTS_SUFFIX),
        build_call_chunk(1, "b", name="tool"),
        build_call_chunk(1, name="_1", arguments=VALID_ARGUMENTS),
    ],
    "one index": [
        build_call_chunk(0, name, name=name, arguments=VALID_ARGUMENTS)
        for name, _ in EXPECTED_CALLS
    ],
    "one index and id": [
        build_call_chunk(0, "a", name=name, arguments=VALID_ARGUMENTS) for name, _ in EXPECTED_CALLS
    ],
    "no index or id": [
        build_call_chunk(name=name, arguments=VALID_ARGUMENTS) for name, _ in EXPECTED_CALLS
    ],
    "object arguments": [
        build_call_chunk(index, name=name, arguments=TOOL_ARGUMENTS)
        for index, (name, _) in enumerate(EXPECTED_CALLS)
    ],
}


@for_each_client
@pytest.mark.parametrize("deltas", IRREGULAR_CHAT_STREAMS.values(), ids=IRREGULAR_CHAT_STREAMS)
def test_irregular_chat_streams_are_normalized(gateway, client, deltas):
    gateway.set_upstream_json(None, [*deltas, build_chunk("stop")])
    view = gateway.send_request(client, build_client_request(client, "chat", "strict", stream=True))
    assert view.calls == EXPECTED_CALLS and len(set(filter(None, view.call_ids))) == 2
    assert view.stop_reason in ("tool_calls", "tool_use", "completed")


def test_braces_in_a_string_do_not_begin_another_call(gateway):
    deltas = [build_call_chunk(name="tool_0", arguments=delta) for delta in ('{"a":"{}', '{}"}')]
    gateway.set_upstream_json(None, [*deltas, build_chunk("stop")])
    assert gateway.send_request(
        "chat", build_client_request("chat", "chat", stream=True)
    ).calls == [("tool_0", {"a": "{}{}"})]


@for_each_client
def test_chat_upstream_that_ignores_stream_is_decoded(gateway, client):
    gateway.set_response(
        raw=json.dumps(build_upstream_response("chat", text="Hi")[0], indent=1).encode()
    )
    view = gateway.send_request(client, build_client_request(client, "chat", stream=True))
    assert (view.text, view.calls) == ("Hi", EXPECTED_CALLS[:1])


@for_each_client
def test_text_of_an_unannounced_item_is_emitted_once(gateway, client):
    _, events = build_upstream_response("responses", text="Hi", reasoning=True, calls=())
    del events[3:5]
    for stream in (events, [events[0], events[3], events[-1]]):
        gateway.set_upstream_json(None, stream)
        view = gateway.send_request(client, build_client_request(client, "responses", stream=True))
        assert (view.text, view.reasoning) == ("Hi", "hmm")


@for_each_client
def test_arguments_that_appear_only_in_their_done_event_are_decoded(gateway, client):
    created, added, _, done, _, completed = build_upstream_response("responses")[1]
    completed["response"]["output"] = []
    gateway.set_upstream_json(None, [created, added, done, completed])
    assert (
        gateway.send_request(client, build_client_request(client, "responses", stream=True)).calls
        == EXPECTED_CALLS[:1]
    )


@for_each_client
def test_arguments_outside_their_block_fail_the_turn(gateway, client):
    _, events = build_upstream_response("messages")
    events[2]["index"] = 7
    gateway.set_upstream_json(None, events)
    view = gateway.send_request(client, build_client_request(client, "messages", stream=True))
    assert view.calls == [] and "outside a call" in view.error["message"]


@for_each_client
def test_pause_waives_a_required_call_only_for_a_messages_client(gateway, client):
    gateway.set_upstream_json(
        build_upstream_response("messages", calls=(), text="Hi")[0] | {"stop_reason": "pause_turn"}
    )
    view = gateway.send_request(client, build_client_request(client, "messages", "required"))
    assert view.status == (200 if client == "messages" else 502)


@for_each_client
@pytest.mark.parametrize(("api", "events_per_call"), [("messages", 4), ("responses", 5)])
def test_interleaved_calls_are_separated(gateway, client, api, events_per_call):
    _, events = build_upstream_response(
        api, calls=(("tool_0", VALID_ARGUMENTS), ("tool_1", VALID_ARGUMENTS)), delta_count=2
    )
    first_call = events[1 : 1 + events_per_call]
    second_call = events[1 + events_per_call : 1 + 2 * events_per_call]
    events[1 : 1 + 2 * events_per_call] = [
        event for pair in zip(first_call, second_call, strict=True) for event in pair
    ]
    gateway.set_upstream_json(None, events)
    assert (
        gateway.send_request(client, build_client_request(client, api, "strict", stream=True)).calls
        == EXPECTED_CALLS
    )


@for_each_client
def test_items_that_appear_only_in_the_final_event_are_decoded(gateway, client):
    _, events = build_upstream_response("responses", text="Hi")
    gateway.set_upstream_json(None, [events[0], events[-1]])
    view = gateway.send_request(client, build_client_request(client, "responses", stream=True))
    assert (view.text, view.calls) == ("Hi", EXPECTED_CALLS[:1])


@pytest.mark.parametrize("client", ["responses", "messages"])
@for_each_stream_mode
def test_empty_arguments_become_an_object_and_blank_text_is_dropped(gateway, client, stream):
    gateway.set_response(calls=[("tool_0", "")], text="\n\n")
    view = gateway.send_request(
        client, build_client_request(client, "chat", "required", stream=stream)
    )
    assert (view.calls, view.text) == ([("tool_0", {})], "")


@for_each_stream_mode
def test_cached_tokens_are_converted_between_dialects(gateway, stream):
    response, events = build_upstream_response("chat")
    for usage in (response["usage"], events[-2]["usage"]):
        usage["prompt_tokens_details"] = {"cached_tokens": 80}
    gateway.set_upstream_json(response, events)
    view = gateway.send_request("messages", build_client_request("messages", "chat", stream=stream))
    usage = (view.events[-2] if stream else view.http_response.json)["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (20, 80)
    response, events = build_upstream_response("messages")
    response["usage"] = events[0]["message"]["usage"] = usage
    events[-2]["usage"] = {"output_tokens": 20}
    gateway.set_upstream_json(response, events)
    view = gateway.send_request(
        "responses", build_client_request("responses", "messages", stream=stream)
    )
    usage = (view.events[-1]["response"] if stream else view.http_response.json)["usage"]
    assert (usage["total_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (120, 80)


def test_chat_signatures_return_to_their_original_fields(gateway):
    response, _ = build_upstream_response("chat")
    message = response["choices"][0]["message"]
    message["reasoning_details"] = [{"type": "reasoning.encrypted", "data": "A"}]
    message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "B"}}
    gateway.set_upstream_json(response)
    body = build_client_request("messages", "chat")
    content = gateway.send_request("messages", body).http_response.json["content"]
    get_history(body).append({"role": "assistant", "content": content})
    assert gateway.get_forwarded_request("messages", body)[0]["messages"][2] == message
