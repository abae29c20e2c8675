"""Graceful shutdown: waiting for the requests in flight, and aborting them."""

import asyncio

from aiohttp import web

from callwright.server.errors import HttpError
from callwright.server.request_context import RequestContext, RequestHandler


class RequestDrainer:
    """A middleware that tracks the requests in flight. While it drains, new ones get a 503."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[object]] = set()
        self._is_draining = False
        self._is_aborted = False

    async def track_request(
        self, context: RequestContext, handler: RequestHandler
    ) -> web.StreamResponse:
        if self._is_draining:
            return await _finish_with_shutdown_error(context)
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            response = await handler(context)
        except asyncio.CancelledError:
            if not self._is_aborted:  # The client disconnected.
                raise
            task.uncancel()
            return await _finish_with_shutdown_error(context)
        finally:
            self._tasks.discard(task)
        if self._is_draining:
            response.force_close()
        return response

    async def drain_requests(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for the requests in flight, and then abort the others."""
        self._is_draining = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_seconds)
        self.abort_requests()

    def abort_requests(self) -> None:
        """End every request in flight with a `shutting_down` error."""
        if self._is_aborted:
            return
        self._is_aborted = True
        for task in self._tasks:
            task.cancel()


async def _finish_with_shutdown_error(context: RequestContext) -> web.StreamResponse:
    error = HttpError(503, "shutting_down", "The server is shutting down.")
    response = await context.finish_with_error(error)
    response.force_close()
    return response
