"""HttpClient against real sockets: timeouts, headers and bodies."""

import asyncio
import gzip
import threading
import time
import warnings

import pytest

from callwright.errors import BackendError
from tests.http_client.mock_sockets import (
    STREAM_HEAD,
    build_response,
    open_client,
    read_request,
    serve_connections,
    serve_response,
)


async def read_stream(http):
    async with http.open_stream("/", b"{}") as batches:
        return [payload async for payloads in batches for payload in payloads]


def serve_repeated(data, count):
    """Send `data` every 10 ms, `count` times."""

    def handle_connection(connection):
        read_request(connection)
        connection.sendall(STREAM_HEAD)
        for _ in range(count):
            connection.sendall(data)
            time.sleep(0.01)

    return serve_connections(handle_connection)


@pytest.mark.parametrize(
    ("keepalive", "is_stream"),
    [
        (b":\n\n", True),
        (b": PROCESSING\r\n", True),
        (b'event: ping\ndata: {"type": "ping"}\n\n', True),
        (b"event: ping\ndata: {}\n\n", True),
        (b'data: {"sequence_number":2,"type":"keepalive"}\n\n', True),
        (b'data: {"type":"response.in_progress","response":{"id":"%b"}}\n\n' % (b"a" * 2000), True),
        (b'data: {"choices":[{"index":0,"delta":{},"finish_reason":null}]}\n\n', True),
        (b"\n", False),
    ],
    ids=lambda value: repr(value)[:48],
)
async def test_keepalives_do_not_prevent_the_stall_timeout(keepalive, is_stream):
    with serve_repeated(keepalive, 500) as url:
        async with open_client(url, stall_seconds=0.08) as http:
            with pytest.raises(BackendError, match="stall_seconds") as raised:
                await (read_stream(http) if is_stream else http.fetch_body("/", b"{}"))
    assert (raised.value.status, raised.value.code) == (504, "upstream_timeout")


async def test_progress_between_keepalives_resets_the_stall_timeout():
    event = b'{"content":"","prompt_progress":{"processed":32}}'
    with serve_repeated(b":\n\ndata: %b\n\n:\n\n" % event, 60) as url:
        async with open_client(url, stall_seconds=0.4) as http:
            assert await read_stream(http) == [event] * 60


async def test_time_in_the_consumer_does_not_count_as_a_stall():
    consumer_finished = threading.Event()

    def handle_connection(connection):
        read_request(connection)
        connection.sendall(STREAM_HEAD + b"data: 1\n\n")
        while not consumer_finished.wait(0.01):
            connection.sendall(b":\n\n")
        time.sleep(0.02)
        connection.sendall(b"data: 2\n\n")

    with serve_connections(handle_connection) as url:
        async with (
            open_client(url, stall_seconds=0.3) as http,
            http.open_stream("/", b"{}") as events,
        ):
            assert await anext(events) == [b"1"]
            await asyncio.sleep(0.35)
            consumer_finished.set()
            assert [payloads async for payloads in events] == [[b"2"]]


async def test_upload_that_is_not_read_times_out():
    finished = threading.Event()
    with serve_connections(lambda connection: finished.wait(10)) as url:
        async with open_client(url, stall_seconds=0.05, connect_seconds=0.2) as http:
            with pytest.raises(BackendError, match="stall_seconds"):
                await http.fetch_body("/", bytes(32 << 20))
            finished.set()


async def test_large_response_header_is_accepted_up_to_the_limit():
    def build_large_response(request):
        return build_response(headers={"set-cookie": "x" * int(request.split()[1][1:])})

    with serve_response(build_large_response) as (url, _):
        async with open_client(url) as http:
            assert await http.fetch_body("/60000") == b"{}"
            with pytest.raises(BackendError, match="65536 bytes per header"):
                await http.fetch_body("/70000")


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (
            {"Retry-After-Ms": "250.5", "X-Should-Retry": "false"},
            {"retry-after-ms": "250.5", "x-should-retry": "false"},
        ),
        ({"retry-after-ms": "soon", "x-should-retry": "é"}, {}),
    ],
)
async def test_valid_retry_headers_are_kept(headers, expected):
    with serve_response(build_response(429, headers=headers | {"retry-after": "1"})) as (url, _):
        async with open_client(url) as http:
            with pytest.raises(BackendError) as raised:
                await read_stream(http)
    assert (raised.value.retry_after, raised.value.retry_headers) == ("1", expected)


async def test_large_body_is_sent_complete_without_a_warning():
    body = bytes(range(256)) * 8192
    with serve_response(build_response()) as (url, requests), warnings.catch_warnings():
        warnings.simplefilter("error")
        async with open_client(url) as http:
            await http.fetch_body("/", body)
    head, _, received_body = requests[0].partition(b"\r\n\r\n")
    assert received_body == body
    assert b"content-type: application/json" in head.lower()


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("byte_count", [0, 1000, 3_000_000])
async def test_response_body_is_read_completely_up_to_the_limit(byte_count, is_compressed):
    body = b"x" * byte_count
    response = build_response(body=body)
    if is_compressed:
        response = build_response(body=gzip.compress(body), headers={"content-encoding": "gzip"})
    with serve_response(response) as (url, _):
        async with open_client(url, event_bytes=byte_count + 1) as http:
            assert await http.fetch_body("/") == body
        if body:
            async with open_client(url, event_bytes=byte_count - 1) as http:
                with pytest.raises(BackendError, match="event_bytes"):
                    await http.fetch_body("/")
