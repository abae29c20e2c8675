"""A mock upstream or proxy that a test controls at the socket level, and a client for it."""

import contextlib
import re
import socket
import threading

import pytest

from callwright.errors import BackendError
from callwright.http_client.client import HttpClient
from callwright.limits import Limits
from tests.support.background import HOST, create_listener

UPSTREAM_HOST = "upstream.test"  # Never resolved; only the mock proxy sees it.
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"


@contextlib.contextmanager
def serve_connections(handle_connection):
    """Call `handle_connection(socket)` in a thread per connection, and yield the base URL."""

    def run_handler(connection):
        with connection, contextlib.suppress(OSError):
            connection.settimeout(10)
            handle_connection(connection)

    def accept_connections():
        with contextlib.suppress(OSError):
            while True:
                connection, _ = server.accept()
                threading.Thread(target=run_handler, args=(connection,), daemon=True).start()

    with create_listener() as server:
        threading.Thread(target=accept_connections, daemon=True).start()
        try:
            yield f"http://{HOST}:{server.getsockname()[1]}"
        finally:
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)  # This interrupts accept().


def read_request(connection):
    """Return one complete request. Raises ConnectionError at EOF."""
    data = bytearray()

    def read_more():
        if not (chunk := connection.recv(1 << 20)):
            raise ConnectionError("The client closed the connection.")
        data.extend(chunk)

    while b"\r\n\r\n" not in data:
        read_more()
    head = bytes(data).partition(b"\r\n\r\n")[0]
    match = re.search(rb"(?i)content-length: (\d+)", head)
    body_length = int(match[1]) if match else 0
    while len(data) < len(head) + 4 + body_length:
        read_more()
    return bytes(data)


def build_response(status=200, body=b"{}", headers=None):
    fields = {"content-length": len(body), **(headers or {})}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Status\r\n{lines}\r\n".encode() + body


@contextlib.contextmanager
def serve_response(response):
    """Yield the base URL and the list of requests. `response` is bytes or a function."""
    requests = []

    def handle_connection(connection):
        while True:
            request = read_request(connection)
            requests.append(request)
            connection.sendall(response(request) if callable(response) else response)

    with serve_connections(handle_connection) as url:
        yield url, requests


@contextlib.asynccontextmanager
async def open_client(url, key=None, **limits):
    headers = {"authorization": f"Bearer {key}"} if key else None
    http = HttpClient(url, headers, key, Limits(**limits))
    try:
        yield http
    finally:
        await http.close()


async def fetch_error(url, key=None):
    """POST to /path under `url`, and return the BackendError that it must raise."""
    async with open_client(url, key) as http:
        with pytest.raises(BackendError) as raised:
            await http.fetch_body("/path", b"{}")
    return raised.value
