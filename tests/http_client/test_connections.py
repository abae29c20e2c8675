"""A request is sent again only if a reused connection closed before it was read."""

import contextlib
import select
import sys
import threading

import pytest

from callwright.errors import BackendError
from tests.http_client.mock_sockets import (
    build_response,
    open_client,
    read_request,
    serve_connections,
)


@pytest.fixture(params=["http", "https"])
def serve_closing(request):
    """Serves one request per connection, then calls `before_close(connection, requests)`."""
    tls_context = request.param == "https" and request.getfixturevalue("tls_server_context")

    @contextlib.contextmanager
    def serve_and_close(before_close, after_close=lambda: None):
        requests = []

        def handle_connection(connection):
            if tls_context:
                connection = tls_context.wrap_socket(connection, server_side=True)
            with connection:
                requests.append(read_request(connection))
                connection.sendall(build_response(body=b"%d" % len(requests)))
                before_close(connection, requests)
            after_close()

        with serve_connections(handle_connection) as url:
            yield url.replace("http", request.param), requests

    return serve_and_close


async def test_request_that_is_unread_at_the_close_is_sent_again(serve_closing):
    def wait_for_request(connection, requests):
        select.select([connection], [], [], 5)

    with serve_closing(wait_for_request) as (url, requests):
        async with open_client(url) as http:
            assert await http.fetch_body("/", b"first") == b"1"
            assert await http.fetch_body("/", b"second") == b"2"
    assert requests[1].endswith(b"\r\n\r\nsecond")


@pytest.mark.skipif(sys.platform != "linux", reason="needs the count of unacknowledged bytes")
async def test_request_that_is_sent_after_the_close_is_sent_again(serve_closing):
    may_close, closed = threading.Event(), threading.Event()
    with serve_closing(lambda *_: may_close.wait(5), closed.set) as (url, _):
        async with open_client(url) as http:
            assert await http.fetch_body("/", b"first") == b"1"
            may_close.set()
            assert closed.wait(5)  # This blocks the event loop, so the pool misses the close.
            assert await http.fetch_body("/", b"second") == b"2"


async def test_request_that_was_read_is_not_sent_again(serve_closing):
    def read_next_request(connection, requests):
        requests.append(read_request(connection))

    with serve_closing(read_next_request) as (url, requests):
        async with open_client(url) as http:
            await http.fetch_body("/", b"first")
            with pytest.raises(BackendError, match="broke"):
                await http.fetch_body("/", b"second")
    assert len(requests) == 2


async def test_reset_of_a_new_connection_is_not_retried():
    connections = []

    def close_unread(connection):
        connections.append(select.select([connection], [], [], 5))

    with serve_connections(close_unread) as url:
        async with open_client(url) as http:
            with pytest.raises(BackendError, match="broke"):
                await http.fetch_body("/", b"{}")
    assert len(connections) == 1
