"""Detection of a request that was sent on a pooled connection which the upstream had closed.

Generation is not idempotent, so a request is sent again only if the upstream did not read it.
"""

import asyncio
import errno
import os
import sys
import time
import weakref
from contextvars import ContextVar
from typing import Any, Self, override

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

from callwright.http_client.timeouts import SharedTimeout

_RESET_ERRNOS = (errno.ECONNRESET, errno.EPIPE)
_MAX_ROUND_TRIP_SECONDS = 1  # A later reset was not caused by the arrival of the request.
_SHUTDOWN_TIMEOUT_SECONDS = 0.25
_TLS_CLOSE_BYTES = 100  # More than our final close_notify, and less than any request.

_current_attempt: ContextVar["SendAttempt"] = ContextVar("current_attempt")


class SendAttempt:
    """A context manager around one request of a session that uses ReuseTrackingConnector.

    `response_timeout` runs from when the request has a connection until the end of the block.
    """

    def __init__(self, response_timeout: SharedTimeout) -> None:
        self._response_timeout = response_timeout
        self._is_connected = False
        self._reuse_time: float | None = None
        self._descriptor: int | None = None

    def __enter__(self) -> Self:
        self._token = _current_attempt.set(self)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        _current_attempt.reset(self._token)
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._is_connected:
            self._response_timeout.__exit__(error_type)

    def start_timeout(self) -> None:
        if not self._is_connected:  # aiohttp itself can send a GET request twice.
            self._is_connected = True
            self._response_timeout.__enter__()

    def record_reuse(self, connection: Connection) -> None:
        self._reuse_time = time.monotonic()
        if sys.platform == "linux" and connection.transport and self._descriptor is None:
            # asyncio closes its descriptor at EOF, before we can inspect the socket.
            self._descriptor = os.dup(connection.transport.get_extra_info("socket").fileno())

    def is_request_unread(self, error: Exception) -> bool:
        """Whether `error` shows that a reused connection closed before the request was read."""
        if self._reuse_time is None:
            return False
        # TCP resets a connection on which data arrives after, or is unread at, the close.
        if isinstance(error, ConnectionResetError) or getattr(error, "errno", 0) in _RESET_ERRNOS:
            return time.monotonic() - self._reuse_time < _MAX_ROUND_TRIP_SECONDS
        # An orderly close acknowledges every byte that the upstream has received.
        is_orderly_close = isinstance(error, aiohttp.ServerDisconnectedError)
        return is_orderly_close and self._count_unacknowledged_bytes() > _TLS_CLOSE_BYTES

    def _count_unacknowledged_bytes(self) -> int:
        if sys.platform != "linux" or self._descriptor is None:
            return 0
        # These modules do not exist on Windows.
        import fcntl
        import termios

        count = fcntl.ioctl(self._descriptor, termios.TIOCOUTQ, bytes(4))
        return int.from_bytes(count, sys.byteorder)


class ReuseTrackingConnector(aiohttp.TCPConnector):
    """Reports each connection, and whether it is reused, to the current SendAttempt."""

    def __init__(self, **options: Any) -> None:
        super().__init__(limit=0, **options)
        self._used_protocols: weakref.WeakSet[ResponseHandler] = weakref.WeakSet()

    @override
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        assert connection.protocol is not None
        attempt = _current_attempt.get()
        attempt.start_timeout()
        if connection.protocol in self._used_protocols:
            attempt.record_reuse(connection)
        else:
            self._used_protocols.add(connection.protocol)
        return connection

    @override
    async def close(self, *, abort_ssl: bool = False) -> None:
        """Also wait for connections in TLS shutdown, which aiohttp no longer tracks.

        Their sockets would leak if the caller closed the event loop next.
        """
        await super().close(abort_ssl=abort_ssl)
        futures = [protocol.closed for protocol in self._used_protocols]
        pending = [future for future in futures if future is not None]
        if pending:
            shutdown = asyncio.gather(*pending, return_exceptions=True)
            await asyncio.wait([shutdown], timeout=_SHUTDOWN_TIMEOUT_SECONDS)
