"""Access control: the API key, or without one, the rejection of requests from web pages."""

import functools
import hashlib
import hmac
import ipaddress
from collections.abc import Awaitable
from urllib.parse import urlsplit

from aiohttp import web

from callwright.config import API_KEY_VARIABLE
from callwright.server.errors import HttpError
from callwright.server.request_context import RequestContext, RequestHandler


class Authenticator:
    """A middleware that protects every route except `/health`."""

    def __init__(self, api_key: str | None) -> None:
        self._key_digest = _hash_key(api_key) if api_key else None

    def authenticate_request(
        self, context: RequestContext, handler: RequestHandler
    ) -> Awaitable[web.StreamResponse]:
        request = context.http_request
        if context.record.route != "/health":
            if self._key_digest:
                _check_api_key(request, self._key_digest)
            else:
                _reject_browser_request(request)
        return handler(context)


def _check_api_key(request: web.BaseRequest, expected_digest: bytes) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    bearer_token = token.strip() if scheme.lower() == "bearer" else None
    # Claude Code can send two headers, and one of them may be for another service. The Azure
    # OpenAI SDK sends `api-key`.
    for key in (bearer_token, request.headers.get("x-api-key"), request.headers.get("api-key")):
        if key and hmac.compare_digest(_hash_key(key), expected_digest):
            return
    message = "Missing or invalid API key. Send it as `Authorization: Bearer` or as `x-api-key`."
    raise HttpError(401, "invalid_api_key", message)


def _hash_key(key: str) -> bytes:
    """Comparing digests hides the key's length as well as its content."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _reject_browser_request(request: web.BaseRequest) -> None:
    """A web page can reach a loopback server through DNS rebinding or a cross-site form post."""
    host = request.headers.get("host", "localhost")
    if not _is_loopback_host(host):
        message = (
            f"Without {API_KEY_VARIABLE}, the Host header must be localhost or a loopback address."
        )
        raise HttpError(403, "host_not_allowed", message)
    origin = request.headers.get("origin")
    if origin is not None and origin != f"http://{host}":
        message = f"Without {API_KEY_VARIABLE}, cross-origin requests are rejected."
        raise HttpError(403, "origin_not_allowed", message)
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    if request.method == "POST" and media_type.strip().lower() != "application/json":
        raise HttpError(415, "unsupported_media_type", "Send `Content-Type: application/json`.")


@functools.lru_cache(maxsize=16)
def _is_loopback_host(host_header: str) -> bool:
    try:
        hostname = urlsplit(f"//{host_header}").hostname or ""
        return hostname == "localhost" or ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return False
