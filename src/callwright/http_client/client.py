"""The HTTP client that hosted APIs and engines share. Every failure is a BackendError."""

import io
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from callwright.dialects.failures import decode_upstream_error
from callwright.dialects.sse import EventSplitter
from callwright.errors import BackendError, SetupError
from callwright.http_client.connections import ReuseTrackingConnector, SendAttempt
from callwright.http_client.credentials import CredentialRedactor
from callwright.http_client.keepalives import is_keepalive
from callwright.http_client.proxies import is_local_host, select_proxy
from callwright.http_client.timeouts import BodyReader, SharedTimeout
from callwright.http_client.urls import parse_host
from callwright.limits import DEFAULT_LIMITS, Limits

_MAX_UNCHUNKED_BODY_BYTES = 256 * 1024
# Many servers close an idle connection after 5 seconds, losing a request sent at that moment.
_IDLE_TIMEOUT_SECONDS = 4
_MAX_HEADER_BYTES = 64 * 1024
_MAX_HEADER_COUNT = 256
_MAX_LOCATION_CHARACTERS = 500
_TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
# OpenAI's and Anthropic's SDKs read these. Each is forwarded if its value matches.
_RETRY_HEADERS = {
    "retry-after-ms": re.compile(r"[0-9]{1,12}(\.[0-9]{1,20})?"),
    "x-should-retry": re.compile("true|false"),
}
_URL_CREDENTIALS = re.compile(r"(?<=//)[^/?#]*@|[?#].*")  # Userinfo, query and fragment.

type _StartedStream = tuple[aiohttp.ClientResponse, AsyncGenerator[list[bytes]]]


class InvalidResponseError(BackendError):
    """The upstream responded, but not as its API does, so a retry would not help."""


class HttpClient:
    """Sends requests to paths under `url`.

    `headers` must already hold the key. `key` is used to redact errors and to select a proxy.
    """

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        key: str | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        host = parse_host(url)
        if not host:
            raise SetupError("A back end's URL must look like http://HOST:PORT/PATH.")
        if key and not (key.isascii() and key.isprintable()):
            raise SetupError("The upstream's key must be printable ASCII, to be sent in a header.")
        self._redactor = CredentialRedactor(url, key)
        if key and self._redactor.has_userinfo:
            raise SetupError(
                "The upstream has both a key and USER:PASSWORD@ in its URL, and the Authorization "
                "header holds only one. Remove one of them."
            )
        self.host = host
        parts = urlsplit(url)
        self._base_url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self._query = f"?{parts.query}" if parts.query else ""
        self.url = _URL_CREDENTIALS.sub("", self._base_url)  # Safe to display.
        self.is_local = is_local_host(host)
        self._proxy = select_proxy(url, has_credentials=self._redactor.has_credentials)
        self.headers = {"content-type": "application/json", **(headers or {})}
        self._limits = limits
        # aiohttp's `sock_read` creates a timer for each read, and does not cover an upload that
        # the upstream stops reading, or 1xx responses. BodyReader times the body.
        self._response_timeout = SharedTimeout(limits.stall_seconds)
        self._pooled_session: aiohttp.ClientSession | None = None
        self._unpooled_session: aiohttp.ClientSession | None = None
        # llama-server advertises keep-alive for a stream and then closes the connection. Streams
        # send `connection: close` until a response identifies a different server.
        self._can_reuse_after_stream = False

    async def close(self) -> None:
        sessions = self._pooled_session, self._unpooled_session
        self._pooled_session = self._unpooled_session = None
        for session in filter(None, sessions):
            await session.close()

    async def fetch_body(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> bytes:
        """POST `body`, or GET if it is None, and return the response body."""
        try:
            async with await self._send_request(path, body, headers) as response:
                return await self._read_body(response)
        except _TRANSPORT_ERRORS as error:
            raise self._convert_error(error) from None

    def open_stream(
        self, path: str, body: bytes, headers: Mapping[str, str] | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[list[bytes]]]:
        """POST `body`, and yield an iterator over the SSE payloads of each network read.

        An error status raises on entry. Leaving the block early closes the connection.
        """
        return _PayloadStream(partial(self._start_stream, path, body, headers))

    def redact_secrets(self, data: bytes) -> bytes:
        """Replace the key, and any credential in the URL, wherever `data` quotes one."""
        return self._redactor.redact_secrets(data)

    def redact_error(self, error: BackendError) -> None:
        """Apply `redact_secrets` to each text attribute of `error`, in place."""
        for name, text in vars(error).items():
            if type(text) is str:
                setattr(error, name, self.redact_secrets(text.encode(errors="replace")).decode())
        error.args = (error.message,)

    async def _start_stream(
        self, path: str, body: bytes, headers: Mapping[str, str] | None
    ) -> _StartedStream:
        if not self._can_reuse_after_stream:
            headers = {**(headers or {}), "connection": "close"}
        try:
            response = await self._send_request(path, body, headers)
        except _TRANSPORT_ERRORS as error:
            raise self._convert_error(error) from None
        return response, self._read_payloads(response)

    async def _read_payloads(self, response: aiohttp.ClientResponse) -> AsyncGenerator[list[bytes]]:
        splitter = EventSplitter(self._limits.event_bytes)
        reader = BodyReader(response, self._limits.stall_seconds)
        try:
            while data := await reader.read_chunk():
                if payloads := splitter.split_chunk(data):
                    yield payloads
                    if reader.is_progress_stale() and not all(map(is_keepalive, payloads)):
                        reader.record_progress()
        except _TRANSPORT_ERRORS as error:
            raise self._convert_error(error) from None
        finally:
            reader.cancel_timer()
        if payloads := splitter.finish_stream():
            yield payloads

    async def _send_request(
        self, path: str, body: bytes | None, headers: Mapping[str, str] | None
    ) -> aiohttp.ClientResponse:
        """Return a successful response, with its body unread."""
        response = await self._send_with_retry(path, body, headers)
        self._can_reuse_after_stream = response.headers.get("server") != "llama.cpp"
        if response.status < 300:
            return response
        async with response:
            error = await self._read_error(response)
        self.redact_error(error)
        raise error

    async def _send_with_retry(
        self, path: str, body: bytes | None, headers: Mapping[str, str] | None
    ) -> aiohttp.ClientResponse:
        """Send on a pooled connection, and on a new one if the upstream had closed it."""
        if self._pooled_session is None:
            self._pooled_session = self._create_session(keepalive_timeout=_IDLE_TIMEOUT_SECONDS)
        with SendAttempt(self._response_timeout) as attempt:
            try:
                return await self._send_once(self._pooled_session, path, body, headers)
            except aiohttp.ClientConnectionError as error:
                if self._pooled_session is None or not attempt.is_request_unread(error):
                    raise
        if self._unpooled_session is None:
            self._unpooled_session = self._create_session(force_close=True)
        with SendAttempt(self._response_timeout):
            return await self._send_once(self._unpooled_session, path, body, headers)

    def _create_session(self, **connector_options: float | bool) -> aiohttp.ClientSession:
        # No `headers`: aiohttp sends a session's default headers to the proxy, in clear text.
        # No `trust_env`: it would add credentials from .netrc.
        return aiohttp.ClientSession(
            connector=ReuseTrackingConnector(**connector_options),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=self._proxy,
            timeout=aiohttp.ClientTimeout(
                sock_connect=self._limits.connect_seconds,  # For each of the host's addresses.
                connect=self._limits.connect_seconds + self._limits.stall_seconds,
            ),
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
            max_headers=_MAX_HEADER_COUNT,
        )

    def _send_once(
        self,
        session: aiohttp.ClientSession,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str] | None,
    ) -> Awaitable[aiohttp.ClientResponse]:
        data: bytes | io.BytesIO | None = body
        if body and len(body) > _MAX_UNCHUNKED_BODY_BYTES:
            data = io.BytesIO(body)  # aiohttp warns about large `bytes`, which it writes at once.
        return session.request(
            "GET" if body is None else "POST",
            self._base_url + path + self._query,
            data=data,
            headers={**self.headers, **headers} if headers else self.headers,
            allow_redirects=False,  # A redirect would send the key to another URL.
        )

    async def _read_body(self, response: aiohttp.ClientResponse) -> bytes:
        content = response.content
        if content.is_eof() and content.total_bytes <= self._limits.event_bytes:
            return content.read_nowait()  # A small body usually arrives with the headers.
        reader = BodyReader(response, self._limits.stall_seconds)
        try:
            return await self._read_chunks(reader)
        finally:
            reader.cancel_timer()

    async def _read_chunks(self, reader: BodyReader) -> bytes:
        chunks = []
        byte_count = 0
        while data := await reader.read_chunk():
            chunks.append(data)
            byte_count += len(data)
            if byte_count > self._limits.event_bytes:
                limit = f"{self._limits.event_bytes} bytes (limits.event_bytes)"
                raise InvalidResponseError(f"The upstream's response passed the limit of {limit}.")
            if not data.isspace():  # Some providers send blank lines as keep-alives.
                reader.record_progress()
        return b"".join(chunks)

    async def _read_error(self, response: aiohttp.ClientResponse) -> BackendError:
        headers = response.headers
        if response.status < 400 and "location" in headers:
            return InvalidResponseError(
                f"{self.url} responded with a {response.status} redirect to "
                f"{self._format_location(headers['location'])}. Redirects are not followed, so "
                "configure the final URL."
            )
        # Redact first, because truncating the message could leave part of a key.
        body = self.redact_secrets(await self._read_body(response))
        error = decode_upstream_error(body, response.status)
        retry_after = headers.get("retry-after", "")
        if retry_after and retry_after.isascii() and retry_after.isprintable():
            error.retry_after = retry_after
        for name, pattern in _RETRY_HEADERS.items():
            value = headers.get(name, "")
            if pattern.fullmatch(value):
                error.retry_headers[name] = value
        return error

    def _format_location(self, location: str) -> str:
        redacted = self.redact_secrets(_URL_CREDENTIALS.sub("", location).encode(errors="replace"))
        return repr(redacted.decode()[:_MAX_LOCATION_CHARACTERS])

    def _convert_error(self, error: Exception) -> BackendError:
        """Build a new message, because aiohttp's messages quote the URL with its query."""
        if cause := _describe_connect_failure(error):
            route = " through the proxy" if self._proxy else ""
            return BackendError(
                f"Cannot connect to {self.url}{route} ({cause}).",
                status=503,
                code="upstream_unavailable",
                retry_after="1",
            )
        if isinstance(error, TimeoutError):
            limit = f"{self._limits.stall_seconds:g} seconds (limits.stall_seconds)"
            message = f"{self.url} sent nothing for {limit}, apart from any keep-alives."
            return BackendError(message, status=504, code="upstream_timeout")
        if isinstance(error, aiohttp.ClientResponseError):
            return InvalidResponseError(
                f"The response from {self.url} is not valid HTTP, or exceeds the limit of "
                f"{_MAX_HEADER_BYTES} bytes per header or {_MAX_HEADER_COUNT} headers."
            )
        return BackendError(f"The connection to {self.url} broke ({type(error).__name__}).")


class _PayloadStream:
    """The context of `HttpClient.open_stream`. It costs less CPU than `asynccontextmanager`."""

    def __init__(self, start_stream: Callable[[], Awaitable[_StartedStream]]) -> None:
        self._start_stream = start_stream

    async def __aenter__(self) -> AsyncIterator[list[bytes]]:
        self._response, self._batches = await self._start_stream()
        return self._batches

    async def __aexit__(self, *exception_info: Any) -> None:
        try:
            await self._batches.aclose()
        finally:
            await self._response.__aexit__(*exception_info)


def _describe_connect_failure(error: Exception) -> str | None:
    """Return the cause, or None if `error` occurred after the connection was established."""
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return "no response within limits.connect_seconds"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"it responded to CONNECT with status {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return getattr(error, "strerror", None) or type(error).__name__
    return None
