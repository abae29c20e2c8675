"""Trace files, and the secrets that they omit."""

import json
import stat
from contextlib import asynccontextmanager

import pytest

from callwright.backends.hosted import HostedBackend
from callwright.backends.protocol import Transcript
from tests.support.background import wait_until
from tests.support.request_bodies import CHAT_PATH, PATHS, RESPONSES_PATH, build_request_body
from tests.support.server import run_server_thread

MCP_TOOL = {
    "type": "mcp",
    "server_label": "docs",
    "server_url": "https://mcp.example/sse?key=SECRET-QUERY",
    "authorization": "SECRET-TOKEN",
    "headers": {"X-Key": "SECRET-HEADER"},
}
USER_MESSAGE = {"role": "user", "content": "Go on."}


def read_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_trace_contains_turn_without_keys(start_server, upstream, tmp_path, monkeypatch):
    client_key, upstream_key, mcp_key = (
        "sk-client-0123456789",
        "sk-upstream-0123456789",
        "sk-mcp-0123456789",
    )
    monkeypatch.setenv("CALLWRIGHT_UPSTREAM_KEY", upstream_key)
    directory = tmp_path / "traces"
    body = build_request_body("responses", input=f"My keys: {client_key} {upstream_key}")
    body["tools"].append({"type": "mcp", "server_label": "x", "authorization": mcp_key})
    upstream.set_response(calls=[["no_such_tool", "{}"]])
    with start_server("responses", key=client_key, server={"trace": str(directory)}) as server:
        response = server.post(
            PATHS["responses"], body | {"tool_choice": "none"}, {"x-api-key": client_key}
        )
        server.post(CHAT_PATH, build_request_body("chat"))  # This gets a 401, which is not traced.
    (path,) = directory.iterdir()
    trace = json.loads(path.read_text())
    assert "0123456789" not in path.read_text()
    assert trace["id"] == response.headers["x-request-id"]
    assert trace["dialect"] == "responses"
    assert trace["status"] == 502
    assert trace["error"] == response.json["error"]["message"]
    assert trace["request"]["input"] == "My keys: [key] [key]"
    assert trace["request"]["tools"][:2] == body["tools"][:2]
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in (directory, path)] == [0o700, 0o600]


def test_disconnected_turn_is_traced(start_server, upstream, tmp_path):
    upstream.set_response(delay=30)
    with start_server(server={"trace": str(tmp_path)}) as server:
        with server.open_connection(
            server.serialize_request(CHAT_PATH, build_request_body("chat"))
        ):
            wait_until(lambda: upstream.active_count)
        (path,) = wait_until(lambda: list(tmp_path.glob("*.json")))
    assert json.loads(path.read_text())["status"] == 499


def test_trace_contains_prompt_and_raw_output(upstream, tmp_path):
    transcript_fields = {
        "format": "hermes",
        "template": "{{ t }}",
        "prompt": "<s>Hi",
        "in_reasoning": True,
    }

    class TranscribingBackend(HostedBackend):
        @asynccontextmanager
        async def open_turn(self, request, on_plan=None):
            async with super().open_turn(request, on_plan) as stream:
                stream.transcript = Transcript(**transcript_fields, output=["<tool", "_call>"])
                yield stream

    with run_server_thread(
        TranscribingBackend(upstream.url), server={"trace": str(tmp_path)}
    ) as server:
        server.post(CHAT_PATH, build_request_body("chat"))
    trace = json.loads(next(tmp_path.iterdir()).read_text())
    assert (
        transcript_fields | {"output": "<tool_call>", "request": build_request_body("chat")}
    ).items() <= trace.items()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_credentials_are_not_stored_served_logged_or_traced(
    start_server, upstream, tmp_path, read_log, api, stream
):
    upstream.set_response(calls=[], text="ANSWER")
    items = [{"type": "additional_tools", "role": "developer", "tools": [MCP_TOOL]}, USER_MESSAGE]
    body = {"model": "m", "input": items, "tools": [MCP_TOOL], "cache_salt": "SECRET-SALT"}
    settings = {"store": {"path": f"{tmp_path}/r.db"}, "server": {"trace": f"{tmp_path}/traces"}}
    with start_server(api, **settings) as server:
        response = server.post(RESPONSES_PATH, body | {"stream": stream})
        final_body = response.events[-1]["response"] if stream else response.json
        assert (b"SECRET-TOKEN" in upstream.last_request.raw) == (api == "responses")
        stored_response = server.get(f"{RESPONSES_PATH}/{final_body['id']}")
        assert stored_response.json == final_body
    assert len(list(tmp_path.glob("traces/*.json"))) == 1
    assert "SECRET" not in response.text + str(response.headers) + stored_response.text + repr(
        read_log()
    )
    assert b'"server_label":"docs"' in (tmp_path / "r.db").read_bytes()
    assert b"SECRET" not in read_files(tmp_path)


def test_trace_omits_secrets_that_an_error_quotes(start_server, upstream, tmp_path, read_log):
    mcp_server = {"type": "url", "name": "d", "url": "https://mcp.example"}
    mcp_server["authorization_token"] = "SECRET-TOKEN"
    body = build_request_body("messages", mcp_servers=[mcp_server], cache_salt="SECRET-SALT")
    error = {"message": f"Invalid body: {json.dumps(body)}", "code": "SECRET-SALT"}
    upstream.set_response(raw=json.dumps({"error": error}).encode(), status=400)
    with start_server("messages", server={"trace": str(tmp_path)}) as server:
        assert server.post(PATHS["messages"], body).status == 400
    assert b"Invalid body" in read_files(tmp_path)
    assert "SECRET" not in read_files(tmp_path).decode() + repr(read_log())
