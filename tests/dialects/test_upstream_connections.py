"""HTTP requests to an upstream: headers, interruptions, size limits and timeouts."""

import base64
import json

import pytest

from tests.dialects.wire import (
    APIS,
    VALID_ARGUMENTS,
    Gateway,
    build_client_request,
    build_upstream_response,
    encode_stream,
    for_each_route,
)
from tests.support.background import wait_until
from tests.support.server import run_server_thread


def test_token_count_request_omits_generation_fields(gateway):
    gateway.set_response(raw=b'{"input_tokens":7}')
    body = build_client_request("messages", "responses", output_config={"effort": "high"})
    assert gateway.server.post("/v1/messages/count_tokens", body).json == {"input_tokens": 7}
    assert gateway.upstream.last_request.body.keys() == {"model", "input", "tools", "reasoning"}


def test_repeated_header_lines_are_relayed_together(gateway):
    lines = b"\r\nanthropic-beta: a\r\nAnthropic-Beta: b\r\n"
    data = gateway.server.serialize_request(
        "/v1/messages", build_client_request("messages", "messages")
    )
    with gateway.server.open_connection(data.replace(b"\r\n", lines, 1)) as sock:
        assert b"200" in sock.recv(20)
    assert gateway.upstream.last_request.headers["anthropic-beta"].replace(" ", "") == "a,b"


@for_each_route
def test_interrupted_stream_ends_in_an_error(gateway, client, api):
    _, events = build_upstream_response(api)
    initial_events = events[: -3 if api == "chat" else -2]
    failure = {"type": "error", "error": {"message": "Overloaded."}}
    for script, phrase in [
        ({"disconnect": "abort", "delta_count": 9}, "broke"),
        ({"raw": encode_stream(initial_events)}, "ended before"),
        ({"raw": encode_stream([*initial_events[:-1], "[DONE]"])}, "upstream's response"),
        ({"raw": encode_stream([*initial_events, failure])}, "Overloaded."),
        ({"raw": json.dumps(failure).encode()}, "Overloaded."),
        ({"raw": encode_stream([*initial_events, "{]"])}, "cannot be read"),
        ({"raw": b"data: \xff\xfe\n\n"}, "cannot be read"),
        ({"raw": b"<html>"}, "ended before"),
    ]:
        gateway.set_response(**script)
        view = gateway.send_request(client, build_client_request(client, api, stream=True))
        assert view.calls == [] and view.stop_reason in (None, "failed")
        assert phrase in view.error["message"]


@pytest.mark.parametrize("api", APIS)
def test_malformed_non_streaming_response_is_a_502(gateway, api):
    for raw in (b"", b"<html>", b"{}", b"[]", b'{"choices":1,"content":1,"output":1}', b"[" * 9999):
        gateway.set_response(raw=raw)
        assert gateway.send_request("chat", build_client_request("chat", api)).status == 502


@pytest.fixture(scope="module")
def limited_server(shared_upstream):
    limits = {"argument_bytes": 2000, "event_bytes": 50_000, "calls": 3, "stall_seconds": 0.15}
    model = {"upstream": shared_upstream.url, "key_env": "TEST_UPSTREAM_KEY"}
    models = {api: model | {"upstream_api": api} for api in APIS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_UPSTREAM_KEY", "sk-upstream-secret")
        with run_server_thread(models=models, limits=limits) as server:
            yield server


@pytest.mark.parametrize("api", APIS)
def test_relayed_call_in_many_deltas_counts_only_its_content_against_the_limit(
    limited_server, upstream, api
):
    gateway = Gateway(limited_server, upstream)
    arguments = json.dumps({"path": "x" * 1900})
    gateway.set_response(calls=[("tool_0", arguments)], delta_count=600)
    view = gateway.send_request(api, build_client_request(api, api, stream=True))
    assert not view.error and len(view.calls) == 1


@pytest.mark.parametrize("api", APIS)
def test_turn_that_exceeds_a_limit_fails(limited_server, upstream, api):
    gateway = Gateway(limited_server, upstream)
    long_call = ("tool_0", json.dumps({"path": "é" * 1001}, ensure_ascii=False))
    for script, phrase in [
        ({"calls": [("tool_0", VALID_ARGUMENTS)] * 4}, "limit of 3 calls"),
        ({"calls": [long_call]}, "limit of 2000 bytes"),
        ({"calls": [("tool_0", '{"a":' * 65 + "1" + "}" * 65)]}, "limit of 64"),
        ({"text": "x" * 60_000}, "limit of 50000 bytes"),
        ({"raw": b"data: " + base64.b64encode(bytes(60_000))}, "limit of 50000 bytes"),
    ]:
        for stream in (False, True):
            gateway.set_response(**script)
            view = gateway.send_request("chat", build_client_request("chat", api, stream=stream))
            assert view.calls == [] and phrase in view.error["message"]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("script", "phrase"),
    [({"flood_bytes": 1 << 28}, "limit of"), ({"stall": True}, "sent nothing")],
)
def test_upstream_that_floods_or_stalls_is_disconnected(
    limited_server, upstream, api, script, phrase
):
    upstream.set_response(
        calls=[("tool_0", "{}"), ("tool_1", VALID_ARGUMENTS)], delta_count=20, **script
    )
    view = Gateway(limited_server, upstream).send_request(
        "chat", build_client_request("chat", api, stream=True)
    )
    assert phrase in view.error["message"]
    wait_until(lambda: upstream.disconnect_count == 1)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("status", [200, 401])
def test_upstream_key_is_redacted_from_errors(limited_server, upstream, api, status):
    upstream.set_response(raw=b'{"error":{"message":"Bad key sk-upstream-secret"}}', status=status)
    view = Gateway(limited_server, upstream).send_request("chat", build_client_request("chat", api))
    assert upstream.last_request.headers["authorization"] == "Bearer sk-upstream-secret"
    assert view.error["message"] == "Bad key [key]"


def test_redirect_is_not_followed(gateway):
    gateway.set_response(
        raw=b"", status=307, headers=[("location", f"{gateway.upstream.url}/messages")]
    )
    assert gateway.send_request("chat", build_client_request("chat", "chat")).status == 502
    assert gateway.upstream.request_count == 1


def test_stream_connection_is_reused_except_with_llama_server(gateway):
    for server, connection in (("llama.cpp", "close"), ("another", None)):
        gateway.set_response(headers=[("server", server)])
        for _ in range(2):
            gateway.send_request("chat", build_client_request("chat", "chat", stream=True))
        assert gateway.upstream.last_request.headers.get("connection") == connection
