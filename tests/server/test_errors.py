"""The status, headers and body of error responses."""

import gc
import json

import pytest

from callwright.backends.hosted import HostedBackend
from callwright.conversation import Request
from tests.support.background import wait_until
from tests.support.request_bodies import (
    CHAT_PATH,
    MESSAGES_PATH,
    PATHS,
    REQUIRED_TOOL_CHOICES,
    build_request_body,
)
from tests.support.server import run_server_thread

parametrize_dialect = pytest.mark.parametrize("dialect", PATHS)
parametrize_stream = pytest.mark.parametrize("stream", [False, True])


def test_unknown_route_and_method_are_reported(server):
    response = server.post("/chat/completions", build_request_body("chat"))
    assert response.status == 404
    assert CHAT_PATH in response.json["error"]["message"]
    assert server.get(CHAT_PATH).status == 405
    assert server.post("/v1/responses/compact", {}).status == 404
    assert "No route" in server.get("/v1/responses/resp_1/input_items").text


@parametrize_dialect
@parametrize_stream
def test_violation_before_first_event_is_502(server, upstream, dialect, stream):
    upstream.set_response(calls=[["no_such_tool", "{}"]])
    body = build_request_body(dialect, tool_choice=REQUIRED_TOOL_CHOICES[dialect], stream=stream)
    response = server.post(PATHS[dialect], body)
    assert response.status == 502
    assert response.headers["x-should-retry"] == "false"
    assert response.json["error"]["code"] == "tool_policy_violation"


@parametrize_dialect
def test_violation_after_first_event_is_an_error_event(server, upstream, dialect):
    upstream.set_response(calls=[], text="Just text.", event_interval=0.01)
    body = build_request_body(dialect, tool_choice=REQUIRED_TOOL_CHOICES[dialect], stream=True)
    response = server.post(PATHS[dialect], body)
    assert response.status == 200
    assert "tool_policy_violation" in json.dumps(response.events[-1])


@parametrize_stream
def test_upstream_error_keeps_status_and_retry_after(server, upstream, stream):
    error = b'{"error": {"message": "Slow down."}}'
    upstream.set_response(raw=error, status=429, headers=[["retry-after", "7"]])
    response = server.post(MESSAGES_PATH, build_request_body("messages", stream=stream))
    assert response.status == 429
    assert response.headers["retry-after"] == "7"
    assert response.json["error"]["message"] == "Slow down."


@parametrize_stream
def test_upstream_retry_headers_reach_the_client(server, upstream, stream):
    headers = {"retry-after": "2", "retry-after-ms": "1500", "x-should-retry": "false"}
    upstream.set_response(raw=b"{}", status=429, headers=list(headers.items()))
    response = server.post(MESSAGES_PATH, build_request_body("messages", stream=stream))
    assert {name: response.headers[name] for name in headers} == headers


def test_internal_error_is_500_without_request_text(upstream, read_log):
    class FailingBackend(HostedBackend):
        def open_turn(self, request, on_plan=None):
            raise KeyError(request.messages[-1].parts[0].text)

    with run_server_thread(FailingBackend(upstream.url, "chat")) as server:
        response = server.post(CHAT_PATH, {"messages": [{"role": "user", "content": "private"}]})
    assert response.status == 500
    assert read_log()[0]["bug"][0] == "KeyError"
    assert read_log()[0]["id"] in response.text
    assert "private" not in response.text + repr(read_log())


@pytest.mark.parametrize(
    "script", [{}, {"raw": b"{}", "status": 429}, {"disconnect": "abort"}], ids=str
)
def test_request_is_freed_without_garbage_collection(server, upstream, script):
    upstream.set_response(**script)
    name = f"freed {script}"

    def is_request_freed():
        requests = [instance for instance in gc.get_objects() if type(instance) is Request]
        return all(instance.model != name for instance in requests)

    gc.disable()
    try:
        server.post(CHAT_PATH, build_request_body("chat", name, stream=True))
        wait_until(is_request_freed)
    finally:
        gc.enable()
