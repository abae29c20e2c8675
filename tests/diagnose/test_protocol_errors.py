"""Inject one protocol error at a time into a valid stream."""

import pytest

from callwright.conversation import Request
from callwright.diagnose.protocol_errors import decode_response
from callwright.dialects import DIALECTS
from tests.support import scripts

SCRIPT = scripts.ResponseScript(
    calls=(("f", '{"a":1}'), ("f", '{"a":2}')), delta_count=2, text="Hi."
)


def drop_events(fragment):
    return lambda events: [event for event in events if fragment not in event]


def replace_bytes(old, new, count=1):
    return lambda events: [b"".join(events).replace(old, new, count)]


def swap_with_previous(fragment):
    def swap_events(events):
        index = next(i for i, event in enumerate(events) if fragment in event)
        return [*events[: index - 1], events[index], events[index - 1], *events[index + 1 :]]

    return swap_events


@pytest.mark.parametrize(
    ("api", "mutate_events", "category", "expected_text"),
    [
        ("chat", replace_bytes(b'"index":1', b'"index":2', -1), "order", "index 2"),
        ("chat", replace_bytes(b'"id":"call_0",', b""), "order", "lacks its id"),
        ("chat", replace_bytes(b"call_1", b"call_0"), "calls", "same id"),
        (
            "chat",
            swap_with_previous(b'"finish_reason":"tool_calls"'),
            "order",
            "after finish_reason",
        ),
        ("chat", replace_bytes(b'{"arguments"', b'{"name":"f","arguments"'), "assembly", "again"),
        ("messages", drop_events(b"message_start"), "order", "first event"),
        ("messages", drop_events(b"message_stop"), "order", "does not end"),
        ("messages", drop_events(b"content_block_stop"), "order", "before block 0"),
        ("messages", swap_with_previous(b"content_block_stop"), "order", "not open"),
        ("messages", replace_bytes(b"event: message_start\n", b""), "order", "`event:`"),
        (
            "messages",
            replace_bytes(b"input_json_delta", b"text_delta"),
            "order",
            "gets a text_delta",
        ),
        ("messages", replace_bytes(b'"input":{}', b'"input":{"a":1}'), "assembly", "both"),
        ("messages", replace_bytes(b'n":"tool_use"', b'n":"end_turn"'), "stop", "end_turn"),
        ("responses", drop_events(b"response.created"), "order", "first event"),
        ("responses", swap_with_previous(b"content_part.added"), "order", "sequence_number"),
        (
            "responses",
            drop_events(b'"role":"assistant","status":"in_progress"'),
            "order",
            "not open",
        ),
        ("responses", drop_events(b"output_item.done"), "order", "never done"),
        (
            "responses",
            replace_bytes(b'"delta":"\\":1}"', b'"delta":"\\":7}"'),
            "assembly",
            "add up",
        ),
        ("responses", drop_events(b"response.completed"), "unreadable", "ended before"),
    ],
)
def test_injected_protocol_error_is_reported(api, mutate_events, category, expected_text):
    def find_errors(events):
        response = decode_response(DIALECTS[api], Request(), b"".join(events), streamed=True)
        return response.protocol_errors

    events = scripts.build_response(api, SCRIPT)[1]
    assert find_errors(events) == {}
    assert expected_text in find_errors(mutate_events(events))[category]


def test_body_without_a_stop_reason_is_reported():
    body = b'{"choices": [{"message": {"content": "Hi."}, "finish_reason": null}]}'
    response = decode_response(DIALECTS["chat"], Request(), body, streamed=False)
    assert response.protocol_errors == {"stop": "the turn has no stop reason"}
