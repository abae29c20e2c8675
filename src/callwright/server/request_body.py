"""Reading and decoding a request body within the configured limits."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from callwright.conversation import Call, RawRequest, Request
from callwright.dialects import Dialect
from callwright.http_client.timeouts import SharedTimeout
from callwright.jsontext import count_values
from callwright.limits import LARGE_REQUEST_BYTES, Limits
from callwright.server.errors import HttpError

_BODY_SUBJECT = "The request body"


async def read_body(
    request: web.BaseRequest, limits: Limits, stall_timeout: SharedTimeout
) -> bytes:
    """Return the decompressed body. `limits.body_bytes` applies before and after decompression."""
    check_byte_count(request.content_length or 0, limits, _BODY_SUBJECT)
    expects_continue = request.headers.get("expect", "").lower() == "100-continue"
    if expects_continue and request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    content = request.content
    chunks = []
    byte_count = 0
    try:
        while not content.at_eof():
            with stall_timeout:
                chunk = await content.readany()
            chunks.append(chunk)
            byte_count += len(chunk)
            check_byte_count(byte_count, limits, _BODY_SUBJECT)
    except TimeoutError:
        message = (
            f"No request body data arrived for {limits.stall_seconds:g} s (limits.stall_seconds)."
        )
        raise HttpError(408, "request_timeout", message) from None
    except (web.RequestPayloadError, HttpProcessingError):
        message = "The request body does not match its Content-Encoding or Transfer-Encoding."
        raise HttpError(400, "invalid_request", message) from None
    return b"".join(chunks)


async def run_by_size[T, *Ts](byte_count: int, function: Callable[[*Ts], T], *args: *Ts) -> T:
    """Call `function`, on a worker thread if `byte_count` is enough to block the event loop."""
    if byte_count > LARGE_REQUEST_BYTES:
        return await asyncio.to_thread(function, *args)
    return function(*args)


def split_body(
    body: bytes, headers: Mapping[str, str], dialect: Dialect, limits: Limits
) -> RawRequest:
    """Return the body's top-level fields, still serialized."""
    if _can_exceed_value_limit(len(body), limits):
        check_value_count([body], limits, _BODY_SUBJECT)
    return dialect.split_request(body, headers, limits)


def decode_request(
    raw_request: RawRequest, byte_count: int, dialect: Dialect, limits: Limits
) -> Request:
    """Convert `raw_request`, whose fields total `byte_count`, to the neutral model."""
    request = dialect.decode_raw_request(raw_request, limits)
    if _can_exceed_value_limit(byte_count, limits):
        # Call arguments are JSON inside a string, and a chat template decodes them.
        parts = (part for message in request.messages for part in message.parts)
        arguments = [part.arguments.encode() for part in parts if type(part) is Call]
        check_value_count(arguments, limits, "The sum of the history's call arguments")
    return request


def check_byte_count(byte_count: int, limits: Limits, subject: str) -> None:
    """Raise a 413 whose message starts with `subject` if `limits.body_bytes` is exceeded."""
    if byte_count > limits.body_bytes:
        message = f"{subject} is over the limit of {limits.body_bytes} bytes (limits.body_bytes)."
        raise HttpError(413, "request_too_large", message)


def check_value_count(texts: Sequence[bytes], limits: Limits, subject: str) -> None:
    """Raise a 413 if `texts` exceed `limits.json_values`.

    This runs before decoding, because a small value takes 25 times its size once decoded.
    """
    # Counting delimiters, even those inside strings, is a fast upper bound.
    delimiter_count = sum(text.count(delimiter) for text in texts for delimiter in b",[{")
    limit = limits.json_values
    if delimiter_count > limit and sum(map(count_values, texts)) > limit:
        message = f"{subject} is over the limit of {limit} JSON values (limits.json_values)."
        raise HttpError(413, "request_too_large", message)


def _can_exceed_value_limit(byte_count: int, limits: Limits) -> bool:
    """A value and its delimiter take at least two bytes."""
    return byte_count > 2 * limits.json_values
