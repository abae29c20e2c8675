"""Streaming: keep-alives, backpressure, and disconnects on either side."""

import json
import sys

import anthropic
import openai
import pytest

from tests.support.background import wait_until
from tests.support.request_bodies import CHAT_PATH, PATHS, TOOL_ARGUMENTS, build_request_body

LONG_CALL_SCRIPT = {
    "calls": [["tool_0", json.dumps({"path": "word" * 200, "limit": 3})]],
    "delta_count": 200,
}
parametrize_dialect = pytest.mark.parametrize("dialect", PATHS)


def read_until(sock, marker):
    received = b""
    while marker not in received:
        data = sock.recv(65536)
        assert data, received
        received += data
    return received


@pytest.mark.parametrize(
    ("dialect", "event"),
    [("chat", b'"choices"'), ("responses", b"response.in_progress"), ("messages", b"ping")],
)
def test_keepalives_start_before_upstream_responds(start_server, upstream, dialect, event):
    upstream.set_response(delay=30)
    upstream_api = "messages" if dialect == "chat" else "chat"
    with start_server(upstream_api, server={"keepalive_seconds": 0.02}) as server:
        body = build_request_body(dialect, stream=True, unknown_field=1)
        with server.open_connection(server.serialize_request(PATHS[dialect], body)) as sock:
            first_bytes = read_until(sock, event)
            read_until(sock, event)
    assert first_bytes.startswith(b"HTTP/1.1 200")
    assert b"callwright-adjusted: unknown_field" in first_bytes


def test_sdks_assemble_a_turn_with_keepalives(start_server, upstream):
    upstream.set_response(
        delay=0.03, event_interval=0.015, reasoning=True, text="Looking.", delta_count=2
    )
    with (
        start_server(server={"keepalive_seconds": 0.005}) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="x") as openai_client,
        anthropic.Anthropic(base_url=server.url, api_key="x") as anthropic_client,
    ):
        with openai_client.chat.completions.stream(
            model="m",
            messages=build_request_body("chat")["messages"],
            extra_body={"tools": build_request_body("chat")["tools"]},
        ) as stream:
            call = stream.get_final_completion().choices[0].message.tool_calls[0]
        assert json.loads(call.function.arguments) == TOOL_ARGUMENTS
        with openai_client.responses.stream(**build_request_body("responses")) as stream:
            numbers = [event.sequence_number for event in stream]
            assert json.loads(stream.get_final_response().output[-1].arguments) == TOOL_ARGUMENTS
        assert numbers == list(range(len(numbers)))
        with anthropic_client.messages.stream(**build_request_body("messages")) as stream:
            assert stream.get_final_message().content[-1].input == TOOL_ARGUMENTS


@parametrize_dialect
@pytest.mark.parametrize(
    ("stream", "script"),
    [
        (False, {"delay": 30}),
        (True, {"delay": 30}),
        (True, LONG_CALL_SCRIPT | {"stall": True}),
        (True, LONG_CALL_SCRIPT | {"event_interval": 0.1}),
    ],
    ids=["non_streaming", "before_headers", "stalled", "streaming"],
)
def test_client_disconnect_closes_upstream_connection(
    server, upstream, read_log, dialect, stream, script
):
    upstream.set_response(**script)
    with server.open_connection(
        server.serialize_request(PATHS[dialect], build_request_body(dialect, stream=stream))
    ) as sock:
        wait_until(lambda: upstream.active_count)
        if "delay" not in script:
            read_until(sock, b"tool_0")
    wait_until(lambda: upstream.disconnect_count == 1, 3)
    assert wait_until(read_log)[0]["status"] == 499


@pytest.mark.skipif(sys.platform != "linux", reason="requires TCP_USER_TIMEOUT")
def test_stalled_client_applies_backpressure_and_is_dropped(start_server, upstream, read_log):
    flood_bytes = 256 << 20
    upstream.set_response(
        calls=[["tool_0", f'{{"path":"{"x" * 40_000}"}}']], delta_count=8, flood_bytes=flood_bytes
    )
    limits = {"stall_seconds": 0.5, "argument_bytes": flood_bytes}
    with (
        start_server(limits=limits, server={"keepalive_seconds": 0.1}) as server,
        server.open_connection(
            server.serialize_request(CHAT_PATH, build_request_body("chat", stream=True))
        ),
    ):
        wait_until(lambda: upstream.disconnect_count)
        assert wait_until(read_log)[0]["status"] == 499
    assert 0 < upstream.flooded_bytes < flood_bytes / 8  # Only the socket buffers were filled.


@parametrize_dialect
@pytest.mark.parametrize(
    "script",
    [{"disconnect": "clean"}, {"disconnect": "abort"}, {"stall": True}, {"flood_bytes": 1 << 20}],
    ids=str,
)
def test_interrupted_upstream_stream_ends_in_an_error(
    start_server, upstream, read_log, dialect, script
):
    upstream.set_response(**LONG_CALL_SCRIPT, **script)
    stall_seconds = 0.1 if "stall" in script else 10
    with start_server(limits={"stall_seconds": stall_seconds, "argument_bytes": 2000}) as server:
        response = server.post(PATHS[dialect], build_request_body(dialect, stream=True))
    last_event = response.events[-1] if response.status == 200 else response.json
    assert last_event.get("response", last_event)["error"]["message"]
    assert read_log()[0]["status"] in (502, 504)
