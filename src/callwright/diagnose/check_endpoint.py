"""The HTTP client that sends the probes of `callwright check`."""

import asyncio
import shlex
from urllib.parse import urlsplit

import msgspec

from callwright.backends.hosted import HostedBackend
from callwright.config import UPSTREAM_KEY_VARIABLE, UpstreamSettings, read_key
from callwright.conversation import Request
from callwright.diagnose.protocol_errors import DecodedResponse, decode_response
from callwright.diagnose.terminal import summarize_message
from callwright.dialects.request_encoder import UpstreamProfile
from callwright.errors import BackendError, SetupError
from callwright.http_client.urls import parse_api_url
from callwright.limits import Limits

# Probing stops at these statuses, because every later request would receive them too.
ADVICE_BY_FATAL_STATUS = {
    401: "Put its key in CALLWRIGHT_UPSTREAM_KEY, or name another variable with --key-env.",
    402: "",
    403: "Check the key.",
    404: "Check the URL, --api and --model.",
    405: "Check the URL and --api.",
    429: "",
    503: "",
    504: "",
}


class ProbedEndpoint(HostedBackend):
    """The endpoint under test. Requests are not adjusted, and responses are not validated."""

    def __init__(self, url: str, api: str | None, key_env: str | None, timeout: float) -> None:
        base_url, implied_api = parse_api_url(url)
        key_env = key_env or UPSTREAM_KEY_VARIABLE
        key = _read_key(base_url, key_env)
        limits = Limits(stall_seconds=timeout + 1)
        super().__init__(base_url, api or implied_api or "chat", key=key, limits=limits)
        self.dialect = self._dialect
        self.timeout = timeout
        self.url = self._http.url + self.dialect.path
        self.key_env = key_env if key else None
        self._has_query = bool(urlsplit(url).query)

    def encode_request(self, request: Request) -> bytes:
        upstream = UpstreamProfile(self.dialect.name, request.model, is_vendor=self._is_vendor)
        return msgspec.json.encode(self.dialect.encode_request(request, upstream, []))

    async def send_request(self, request: Request) -> tuple[DecodedResponse, bytes]:
        """Return the decoded response and its raw body."""
        try:
            async with asyncio.timeout(self.timeout):
                body = await self._http.fetch_body(self.dialect.path, self.encode_request(request))
        except BackendError as error:
            return DecodedResponse(error=error), b""
        except TimeoutError:
            message = f"No complete response arrived in {self.timeout:g} seconds (--timeout)."
            return DecodedResponse(error=BackendError(message, status=504)), b""
        body = self._http.redact_secrets(body)
        return decode_response(self.dialect, request, body, request.stream), body

    async def fetch_first_model(self) -> str:
        try:
            async with asyncio.timeout(self.timeout):
                models = await self.fetch_model_names()
        except TimeoutError:
            raise SetupError(f"No list of models arrived in {self.timeout:g} seconds.") from None
        except BackendError as error:
            if error.status in (401, 403, 503):
                raise SetupError(describe_error(error)) from None
            models = []
        if not models:
            raise SetupError("The endpoint lists no model. Check the URL, or specify --model.")
        return models[0]

    def format_curl_command(self, request: Request) -> str:
        """Shell variables replace the key and the URL's query, which may contain a key."""
        key_variable = f"${self.key_env}" if self.key_env else None
        headers = {"content-type": "application/json"} | self.build_auth_headers(key_variable)
        query = '"?$QUERY"' if self._has_query else ""
        lines = [f"curl -sN {shlex.quote(self.url)}{query}"]
        lines += [f'-H "{name}: {value}"' for name, value in headers.items()]
        lines.append("-d " + shlex.quote(self.encode_request(request).decode()))
        return " \\\n         ".join(lines)


def _read_key(base_url: str, key_env: str) -> str | None:
    """Validate both options as the server does. The messages omit them, as either may be secret."""
    try:
        settings = UpstreamSettings(upstream=base_url)
    except ValueError:
        message = "The address must be a URL such as http://localhost:8080/v1, with no password."
        raise SetupError(message) from None
    try:
        UpstreamSettings(upstream=base_url, key_env=key_env)
    except ValueError:
        message = "--key-env must be the name of an environment variable, in capitals."
        raise SetupError(message) from None
    key = read_key(key_env)
    if not key and key_env != settings.key_env:
        raise SetupError(f"--key-env names {key_env}, which is not set.")
    return key


def describe_error(error: BackendError) -> str:
    message = summarize_message(error.message).rstrip(".")
    # Our HTTP client reports connection failures and timeouts as 503 and 504.
    if error.status not in (503, 504):
        message = f"The endpoint returned status {error.status}: {message}"
    advice = ADVICE_BY_FATAL_STATUS.get(error.status, "")
    return f"{message}. {advice}".strip()
