"""The request log."""

import json

import pytest

from tests.support.request_bodies import CHAT_PATH, build_request_body


def test_each_request_logs_one_line_without_prompt(server, upstream, read_log):
    body = build_request_body("chat", "PRIVATE", messages=[{"role": "user", "content": "PRIVATE"}])
    success = server.post(CHAT_PATH, body | {"stream": True})
    upstream.set_response(raw=b'{"error": {"message": "PRIVATE is refused"}}', status=400)
    failure = server.post(CHAT_PATH, body)
    server.get("/health")
    first, second = read_log()
    assert [first["id"], second["id"]] == [
        response.headers["x-request-id"] for response in (success, failure)
    ]
    expected = {"status": 200, "model": "m", "stop": "end", "input_tokens": 100, "stream": True}
    assert expected.items() <= first.items()
    assert second["status"] == 400
    assert second["error"] == "upstream_error"
    assert "PRIVATE" not in repr(read_log())


@pytest.mark.parametrize("path", [b"/\xff", b"/v1/responses/\xff", b"/v1/models/\xed\xa0\x80"])
def test_invalid_utf8_path_is_logged(server, read_log, path):
    with server.open_connection(b"GET %s HTTP/1.1\r\nhost: localhost\r\n\r\n" % path) as sock:
        assert sock.recv(4096).split()[1] in (b"200", b"400", b"404")
    assert len(read_log()) == 1


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ({"code": "private_prompt"}, ("upstream_error", None)),
        ({"type": "private prompt"}, ("upstream_error", None)),
        ({"code": "rate_limit_exceeded", "violation": "private"}, ("rate_limit_exceeded", None)),
        (
            {"code": "tool_policy_violation", "violation": "private_prompt"},
            ("tool_policy_violation", "other"),
        ),
    ],
)
def test_upstream_text_is_not_logged_or_a_label(server, upstream, read_log, error, expected):
    upstream.set_response(raw=json.dumps({"error": error}).encode(), status=502)
    assert "private" in server.post(CHAT_PATH, build_request_body("chat")).text
    assert (read_log()[0]["error"], read_log()[0].get("violation")) == expected
    assert "private" not in repr(read_log()) + server.get("/metrics").text
