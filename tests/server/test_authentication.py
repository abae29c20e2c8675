"""The API key, and the protection of a server without one."""

import json

import pytest

from tests.support.request_bodies import CHAT_PATH, PATHS, build_request_body

KEY = "sk-test-0123456789"


def test_key_is_required_except_for_health(start_server, upstream, read_log):
    with start_server(key=KEY) as server:
        assert server.get("/health").status == 200
        for path in ("/metrics", "/v1/models", "/v1/responses/resp_1", "/absent"):
            assert server.get(path).status == 401
        for invalid_header in ("", "Bearer ", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"):
            response = server.post(
                CHAT_PATH, build_request_body("chat"), {"authorization": invalid_header}
            )
            assert response.status == 401
            assert response.json["error"]["code"] == "invalid_api_key"
            assert KEY not in response.text
        response = server.post(PATHS["messages"], build_request_body("messages"))
        assert response.json["error"]["type"] == "authentication_error"
        assert upstream.request_count == 0
        for headers in (
            {"authorization": f"bearer {KEY}", "host": "example.test"},
            {"x-api-key": KEY, "authorization": "Bearer another"},
            {"api-key": KEY},
        ):
            assert (
                server.post(f"{CHAT_PATH}?key={KEY}", build_request_body("chat"), headers).status
                == 200
            )
            assert KEY not in repr(upstream.last_request)
    assert len(read_log()) == 13
    assert KEY not in repr(read_log())


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"content-type": "Application/JSON; charset=utf-8"}, 200),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "example.test"}, 403),
        ({"host": "127.0.0.1.example.test:8000"}, 403),
        ({"host": "[nonsense"}, 403),
        ({"origin": "https://example.test"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"origin": "null"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "text/plain; x=application/json"}, 415),
        ({"content-type": ""}, 415),
    ],
)
def test_keyless_server_rejects_browser_requests(server, upstream, headers, status):
    response = server.post(CHAT_PATH, build_request_body("chat"), headers)
    assert response.status == status
    assert upstream.request_count == (status == 200)
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("status", [200, 401])
def test_upstream_key_is_redacted_from_errors(
    start_server, upstream, read_log, monkeypatch, status
):
    monkeypatch.setenv("CALLWRIGHT_UPSTREAM_KEY", KEY)
    error = json.dumps({"error": dict.fromkeys(["message", "code", "type", "param"], KEY)})
    upstream_bodies = [f"data: {error}\n\n"] if status == 200 else [error, "x" * 3990 + KEY]
    with start_server() as server:
        for upstream_body in upstream_bodies:
            upstream.set_response(raw=upstream_body.encode(), status=status)
            response = server.post(CHAT_PATH, build_request_body("chat", stream=True))
            assert "[key]" in response.text
            assert KEY[:8] not in response.text + repr(read_log())
