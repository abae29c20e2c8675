"""A mock upstream server for Chat Completions, Responses and Messages."""

import asyncio
import collections
import contextlib
import functools
import json

import msgspec
from aiohttp import web

from tests.support.background import HOST, create_listener, run_in_background
from tests.support.request_bodies import PATHS
from tests.support.scripts import ResponseScript, build_response

DIALECT_BY_PATH = {path: dialect for dialect, path in PATHS.items()}


class RecordedRequest(msgspec.Struct):
    """A request that the upstream received."""

    path: str
    headers: dict[str, str]  # The names are in lower case.
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


class _RequestOptions(msgspec.Struct):
    model: str = "mock"
    stream: bool | None = False


@functools.lru_cache(maxsize=64)
def _encode_response(script, path, model):
    body, events = build_response(DIALECT_BY_PATH[path], script, model)
    return msgspec.json.encode(body), events


class MockUpstream:
    """Responds with a script, and records the requests that it receives."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://{HOST}:{port}/v1"
        self.active_count = 0  # The number of responses in progress.
        self.set_response()

    def set_response(self, select_response=None, **script):
        """Reset the counters, and respond with `Script(**script)` or with `choose(request)`."""
        fixed_script = msgspec.convert(script, ResponseScript)
        self._select_script = select_response or (lambda request: fixed_script)
        self.requests = collections.deque(maxlen=64)
        self.request_count = 0
        self.get_request_count = 0
        self.flooded_bytes = 0  # The bytes of repeated events that were sent.
        self.disconnect_count = 0  # The responses during which the client disconnected.

    @property
    def last_request(self):
        return self.requests[-1]

    async def handle_request(self, http_request):
        self.get_request_count += http_request.method == "GET"
        if http_request.path == "/health":
            return web.json_response({})
        if http_request.path == "/v1/models":
            model = {"id": "mock", "object": "model", "created": 1, "owned_by": "vllm"}
            return web.json_response({"object": "list", "data": [model]})
        headers = {name.lower(): value for name, value in http_request.headers.items()}
        request = RecordedRequest(http_request.path, headers, await http_request.content.read())
        if not request.raw or not http_request.path.startswith("/v1/"):
            return web.json_response({"error": {"message": "no such route"}}, status=404)
        self.requests.append(request)
        self.request_count += 1
        self.active_count += 1
        try:
            return await self._send_response(http_request, request, self._select_script(request))
        except (asyncio.CancelledError, ConnectionError):
            self.disconnect_count += 1
            raise asyncio.CancelledError from None
        finally:
            self.active_count -= 1

    async def _send_response(self, http_request, request, script):
        options = msgspec.json.decode(request.raw, type=_RequestOptions)
        is_stream = options.stream and script.status == 200
        content_type = "text/event-stream" if is_stream else "application/json"
        headers = {"content-type": content_type} | dict(script.headers)
        if script.delay:
            await asyncio.sleep(script.delay)
        if script.raw is not None:
            return web.Response(body=script.raw, status=script.status, headers=headers)
        if request.path not in DIALECT_BY_PATH:
            return web.json_response({"error": {"message": "no such route"}}, status=404)
        body, events = _encode_response(script, request.path, options.model)
        if not options.stream:
            return web.Response(body=body, headers=headers)
        response = web.StreamResponse(headers=headers)
        await response.prepare(http_request)
        if script.disconnect or script.stall or script.flood_bytes:
            await self._send_partial_stream(http_request, response, events, script)
        elif script.event_interval:
            for event in events[:-1]:
                await response.write(event)
                await asyncio.sleep(script.event_interval)
            await response.write_eof(events[-1])
        else:
            await response.write_eof(b"".join(events))
        return response

    async def _send_partial_stream(self, http_request, response, events, script):
        middle = len(events) // 2
        await response.write(b"".join(events[:middle]))
        while self.flooded_bytes < script.flood_bytes:
            await response.write(events[middle] * 100)
            self.flooded_bytes += len(events[middle]) * 100
            await asyncio.sleep(0)
        await asyncio.sleep(60 if script.stall else 0.02)
        if script.disconnect == "abort":
            http_request.transport.abort()


@contextlib.asynccontextmanager
async def _serve_socket(handler, sock):
    server = web.Server(handler, handler_cancellation=True, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    await web.SockSite(runner, sock, backlog=2048).start()
    yield
    await runner.cleanup()


@contextlib.contextmanager
def run_mock_upstream():
    """Run a mock upstream on a free loopback port, in a background thread."""
    sock = create_listener()
    upstream = MockUpstream(sock.getsockname()[1])
    with run_in_background(_serve_socket(upstream.handle_request, sock)):
        yield upstream
