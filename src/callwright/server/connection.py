"""An aiohttp connection whose reports of malformed HTTP omit the headers, and so the API key."""

import asyncio
from collections.abc import Callable
from typing import Any, override

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.http_exceptions import ContentEncodingError, LineTooLong

from callwright.errors import CallwrightError
from callwright.server.errors import HttpError
from callwright.server.observability.log import log_event, summarize_traceback

# This applies to the request line and to each header. A proxy may add long cookies or tokens.
MAX_LINE_BYTES = 32 * 1024
MAX_HEADER_COUNT = 128


type RejectionHandler = Callable[[web.BaseRequest, CallwrightError], web.Response]


class ClientConnection(web.RequestHandler):
    """`reject_request` builds the response to a request that cannot be parsed."""

    def __init__(
        self,
        server: web.Server,
        reject_request: RejectionHandler,
        idle_timeout_seconds: float,
    ) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=idle_timeout_seconds,  # This also covers incomplete headers.
            max_line_size=MAX_LINE_BYTES,
            max_field_size=MAX_LINE_BYTES,
            max_headers=MAX_HEADER_COUNT,
            access_log=None,  # type: ignore[arg-type]
        )
        self._reject_request = reject_request

    @override
    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc)
        error = HttpError(400, "invalid_http", _describe_http_error(exc))
        response = self._reject_request(request, error)
        response.force_close()
        return response

    @override
    def log_exception(self, *_: Any, exc_info: BaseException | None = None, **__: Any) -> None:
        log_event("http_error", error=summarize_traceback(exc_info) if exc_info else None)


def _describe_http_error(error: HttpProcessingError) -> str:
    """`error.message` is never included, because it can quote a header."""
    if isinstance(error, LineTooLong):
        return f"The request line or a header is over the limit of {MAX_LINE_BYTES} bytes."
    if error.message.startswith("Too many headers"):
        return f"The request has too many headers; the limit is {MAX_HEADER_COUNT}."
    if isinstance(error, ContentEncodingError):
        return "The request's Content-Encoding cannot be decoded. Use gzip or deflate."
    return f"The request is not valid HTTP/1.1 ({type(error).__name__})."
