"""Keep-alives, and the choice of relay after a keep-alive has started the stream."""

import json

import pytest

from callwright.conversation import Request
from callwright.dialects import DIALECTS
from callwright.dialects.request_encoder import UpstreamProfile
from callwright.events import CallStart
from tests.dialects.wire import APIS, build_upstream_response


@pytest.mark.parametrize(
    ("dialect", "start_marker", "ping_marker"),
    [
        ("chat", b'"role"', b'"delta":{}'),
        ("responses", b"response.created", b"response.in_progress"),
        ("messages", b"message_start", b"event: ping"),
    ],
)
def test_first_keep_alive_starts_the_stream_and_later_ones_ping(dialect, start_marker, ping_marker):
    writer = DIALECTS[dialect].create_response_writer(Request(), "m")
    assert start_marker in writer.write_keep_alive()
    assert start_marker not in writer.write_events([CallStart("c", "f")])
    assert ping_marker in writer.write_keep_alive()


@pytest.mark.parametrize("dialect", APIS)
def test_relay_continues_a_stream_that_a_keep_alive_started(dialect):
    _, upstream_events = build_upstream_response(dialect, calls=(), text="Hi")
    payloads = [json.dumps(event).encode() for event in upstream_events if event != "[DONE]"]
    decoder = DIALECTS[dialect].create_response_decoder(
        Request(), UpstreamProfile(dialect, "m", is_relayed=True)
    )
    writer = DIALECTS[dialect].create_response_writer(Request(), "m")
    stream = writer.write_keep_alive() + writer.write_events(
        decoder.decode_payloads(payloads) + decoder.finish_stream()
    )
    start_marker, text_marker = {
        "chat": (b'"role"', b'"content":"Hi"'),
        "responses": (b"event: response.created", b'"delta":"Hi"'),
        "messages": (b"event: message_start", b'"text":"Hi"'),
    }[dialect]
    assert stream.count(start_marker) == 1
    assert stream.count(text_marker) == 1
