"""Malformed HTTP."""

import pytest

KEY = "sk-test-0123456789"


@pytest.mark.parametrize("suffix", ["\x01", "x" * 40_000], ids=["control", "long"])
def test_malformed_http_is_logged_without_headers(server, read_log, suffix):
    response = server.get("/health", {"x-api-key": KEY + suffix})
    assert response.status == 400
    assert response.json["error"]["code"] == "invalid_http"
    assert [line["id"] for line in read_log()] == [response.headers["x-request-id"]]
    assert KEY not in response.text + repr(read_log())


def test_header_limits_name_their_cause(server):
    headers = {f"x-{index}": "1" for index in range(125)}  # The client adds three more.
    assert server.get("/health", headers).status == 200
    response = server.get("/health", headers | {"x-last": "1"})
    assert response.status == 400
    assert "too many headers; the limit is 128" in response.text
    assert "32768 bytes" in server.get("/health", {"x": "x" * 40_000}).text
