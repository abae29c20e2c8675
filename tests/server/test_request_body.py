"""Reading and decoding request bodies."""

import gzip
import json

import pytest

from callwright.dialects import Dialect
from tests.support.background import wait_until
from tests.support.request_bodies import CHAT_PATH, PATHS, build_request_body


def test_body_limit_applies_to_chunked_and_compressed_bodies(start_server):
    body = json.dumps(build_request_body("chat")).encode()
    gzip_headers = {"content-encoding": "gzip"}
    with start_server(limits={"body_bytes": len(body)}) as server:
        assert server.post(CHAT_PATH, body).status == 200
        assert server.post(CHAT_PATH, gzip.compress(body), gzip_headers).status == 200
        for response in (
            server.post(CHAT_PATH, body + b" "),
            server.post(CHAT_PATH, iter([body, b" "])),
            server.post(CHAT_PATH, gzip.compress(body + b" " * 200_000), gzip_headers),
        ):
            assert response.status == 413
            assert "limits.body_bytes" in response.json["error"]["message"]
        assert server.post(CHAT_PATH, b"not gzip", gzip_headers).status == 400


def test_expect_continue_is_sent_only_for_an_acceptable_size(start_server):
    with start_server(limits={"body_bytes": 2000}) as server:
        server.headers["expect"] = "100-continue"
        header_bytes, _, body = server.serialize_request(
            CHAT_PATH, build_request_body("chat")
        ).partition(b"\r\n\r\n")
        with server.open_connection(header_bytes + b"\r\n\r\n") as sock:
            assert sock.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
            sock.sendall(body)
            assert sock.recv(4096).startswith(b"HTTP/1.1 200")
        header_bytes, _, _ = server.serialize_request(
            CHAT_PATH, build_request_body("chat", system=2000)
        ).partition(b"\r\n\r\n")
        with server.open_connection(header_bytes + b"\r\n\r\n") as sock:
            assert sock.recv(4096).startswith(b"HTTP/1.1 413")


def test_incomplete_request_times_out_or_is_logged_as_disconnect(start_server, read_log):
    with start_server(limits={"stall_seconds": 0.1}) as server:
        truncated_request = server.serialize_request(CHAT_PATH, build_request_body("chat"))[:-10]
        with server.open_connection(truncated_request) as sock:
            assert sock.recv(4096).startswith(b"HTTP/1.1 408")
        for partial_headers in (b"", truncated_request[:30]):
            with server.open_connection(partial_headers) as sock:
                assert sock.recv(4096) == b""
    with start_server() as server:
        with server.open_connection(truncated_request):
            wait_until(lambda: "in_flight 2" in server.get("/metrics").text)
        wait_until(lambda: read_log()[-1]["error"] == "client_left")


@pytest.mark.parametrize("dialect", PATHS)
def test_invalid_json_is_400_and_byte_order_mark_is_accepted(server, dialect):
    valid_body = json.dumps(build_request_body(dialect)).encode()
    for invalid_body in (
        b"",
        b"{",
        b"[]",
        b'{"model": "\xff"}',
        valid_body + b"x",
        valid_body.decode().encode("utf-16"),
    ):
        assert server.post(PATHS[dialect], invalid_body).status == 400, invalid_body
    for depth in (70, 100_000):
        response = server.post(
            PATHS[dialect], b'{"x":%s%s,' % (b"[" * depth, b"]" * depth) + valid_body[1:]
        )
        assert response.status == 400
        assert "64" in response.json["error"]["message"]
    assert server.post(PATHS[dialect], b"\xef\xbb\xbf" + valid_body + b"\r\n").status == 200


def test_large_request_is_decoded_off_the_event_loop(server, monkeypatch):
    decode_raw_request = Dialect.decode_raw_request
    health_statuses = []

    def decode_after_health_request(*arguments):
        # This request would deadlock if the function ran on the event loop.
        health_statuses.append(server.get("/health").status)
        return decode_raw_request(*arguments)

    monkeypatch.setattr(Dialect, "decode_raw_request", decode_after_health_request)
    assert server.post(CHAT_PATH, build_request_body("chat", system=1 << 20)).status == 200
    assert health_statuses == [200]
