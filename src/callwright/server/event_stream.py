"""A streaming HTTP response of server-sent events, with keep-alives."""

import asyncio
import contextlib
from collections.abc import Callable

from aiohttp import web

from callwright.dialects.response_writer import ResponseWriter

TIMER_RESOLUTION_SECONDS = 0.002
_NO_BUFFERING_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class EventStream:
    """Sends a keep-alive after `keepalive_seconds` without a write, counting from its creation.

    The headers are sent with the first event or keep-alive, so that an earlier failure can still
    set the HTTP status. `build_headers` is called then, with the content type.
    """

    def __init__(
        self,
        http_request: web.BaseRequest,
        build_headers: Callable[[str], dict[str, str]],
        writer: ResponseWriter,
        keepalive_seconds: float,
    ) -> None:
        self.writer = writer
        self._http_request = http_request
        self._build_base_headers = build_headers
        self._keepalive_seconds = keepalive_seconds
        self._response: web.StreamResponse | None = None
        self._loop = asyncio.get_running_loop()
        self._last_write_time = self._loop.time()
        self._keepalive_task: asyncio.Task[None] | None = None
        self._timer = self._loop.call_later(keepalive_seconds, self._handle_timer)

    @property
    def is_started(self) -> bool:
        return self._response is not None

    async def send_data(self, data: bytes) -> None:
        """Wait while the write buffer is full, so that a slow client slows the back end."""
        if self._response is None:
            self._response = web.StreamResponse(headers=self._build_headers())
            await self._response.prepare(self._http_request)
        self._last_write_time = self._loop.time()
        await self._response.write(data)

    async def finish_response(self, data: bytes) -> web.StreamResponse:
        """Send the final `data`, and return the response for the handler to return."""
        if self._response is None:
            return web.Response(body=data, headers=self._build_headers())
        await self._response.write_eof(data)
        return self._response

    def stop_keepalives(self) -> None:
        self._timer.cancel()
        if self._keepalive_task:
            self._keepalive_task.cancel()

    def _build_headers(self) -> dict[str, str]:
        return self._build_base_headers("text/event-stream") | _NO_BUFFERING_HEADERS

    def _handle_timer(self) -> None:
        """Writes do not reset the timer, which would be slow. It reschedules itself instead."""
        delay = self._last_write_time + self._keepalive_seconds - self._loop.time()
        if delay < TIMER_RESOLUTION_SECONDS:
            delay = self._keepalive_seconds
            if self._keepalive_task is None or self._keepalive_task.done():
                self._keepalive_task = asyncio.create_task(self._send_keepalive())
        self._timer = self._loop.call_later(delay, self._handle_timer)

    async def _send_keepalive(self) -> None:
        with contextlib.suppress(ConnectionError):  # aiohttp cancels the handler on a disconnect.
            await self.send_data(self.writer.write_keep_alive())
