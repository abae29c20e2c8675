"""The back end for a hosted API that speaks any of the three dialects."""

import asyncio
import hashlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import NamedTuple, Self, override
from urllib.parse import urlsplit

import msgspec

from callwright.backends.protocol import Backend, PlanCallback, TurnStream
from callwright.conversation import Json, Request
from callwright.dialects import DIALECTS, openai
from callwright.dialects.chat.basic import is_basic_model, uses_non_basic_features
from callwright.dialects.credentials import find_secrets, redact_error, redact_tool_errors
from callwright.dialects.request_encoder import UpstreamProfile
from callwright.dialects.response_decoder import ResponseDecoder
from callwright.errors import BackendError, RequestError, SetupError
from callwright.events import Event, Relayed
from callwright.http_client.client import HttpClient
from callwright.http_client.timeouts import SharedTimeout
from callwright.jsontext import decode_object
from callwright.limits import DEFAULT_LIMITS, LARGE_REQUEST_BYTES, Limits
from callwright.policy import RequestPlan, has_patterns, plan_hosted_request

_AZURE_HOSTS = (
    ".openai.azure.com",
    ".openai.azure.us",
    ".cognitiveservices.azure.com",
    ".services.ai.azure.com",
)
_OPENAI_HOSTS = ("api.openai.com", *_AZURE_HOSTS)
_JWT_PREFIX = "eyJ"
_VENDOR_HOSTS = (*_OPENAI_HOSTS, "api.anthropic.com")
_MISSING_ROUTE_STATUSES = (404, 405, 501)
_MODEL_LIST_TIMEOUT_SECONDS = 5
_END_OF_BODY_TIMEOUT_SECONDS = 0.05
# Separate patterns each start with a literal, which `re` finds much faster than an alternation.
_INLINE_MEDIA_PATTERNS = (re.compile(rb";base64,[\w+/=]+"), re.compile(rb'"data":"[\w+/=]{1000,}'))
_ESTIMATED_TOKENS_PER_MEDIA_ITEM = 2000
_ESTIMATED_BYTES_PER_TOKEN = 3


class EncodingOptions(NamedTuple):
    # Returns the request to convert instead of the plan's. The plan still validates the turn.
    rewrite: Callable[[RequestPlan], Request] | None = None
    sends_unsigned_reasoning: bool = False


_DEFAULT_OPTIONS = EncodingOptions()


class PreparedRequest(NamedTuple):
    plan: RequestPlan
    request: Request  # The request that `body` encodes: the plan's, unless it was rewritten.
    upstream: UpstreamProfile
    body: bytes
    headers: dict[str, str] | None  # The client's headers to forward, if the request is relayed.


class HostedBackend(Backend):
    """Sends requests to `url`, the root of an API's paths, which usually ends in /v1.

    Without `model`, each request's model is forwarded, unless `use_first_model` makes `start`
    select the first that the upstream lists. `reject_bad_calls` rejects the invalid calls that
    plain `auto` would deliver. `basic` states whether a Chat Completions server implements only
    the basic subset of that API; if it is None, that is detected.
    """

    def __init__(
        self,
        url: str,
        api: str = "chat",
        *,
        model: str | None = None,
        key: str | None = None,
        reject_bad_calls: bool = False,
        basic: bool | None = None,
        use_first_model: bool = False,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        if api not in DIALECTS:
            raise SetupError(f"`api` must be one of {', '.join(DIALECTS)}; received {api!r}.")
        self.name = model or ""
        self._dialect = DIALECTS[api]
        self._reject_bad_calls = reject_bad_calls
        self._use_first_model = use_first_model
        self._limits = limits
        self._http = HttpClient(url, key=key, limits=limits)
        self._end_of_body_timeout = SharedTimeout(_END_OF_BODY_TIMEOUT_SECONDS)
        self._is_vendor = self._http.host.endswith(_VENDOR_HOSTS)
        self._http.headers |= self.build_auth_headers(key)
        # A reasoning signature is returned only to the provider that issued it.
        authority = urlsplit(self._http.url).netloc
        self._provider_id = hashlib.sha256(authority.encode()).hexdigest()[:12]

        self._is_basic = basic
        if api != "chat":
            self._is_basic = False
        elif basic is None and not self._http.is_local:
            self._is_basic = not self._http.host.endswith(_OPENAI_HOSTS)

    @override
    async def start(self) -> None:
        """No request is sent by default, because an upstream that is down may recover."""
        if self._use_first_model and not self.name:
            model_names = await self.fetch_model_names()
            if not model_names:
                raise RequestError("The endpoint lists no models; pass `model`.", param="model")
            self.name = model_names[0]

    @override
    async def close(self) -> None:
        await self._http.close()

    @override
    def get_description(self) -> dict[str, str]:
        return {"upstream": self._http.url, "api": self._dialect.name}

    @override
    async def list_model_names(self) -> list[str]:
        return [self.name] if self.name else await self.fetch_model_names()

    @override
    @asynccontextmanager
    async def open_turn(
        self, request: Request, on_plan: PlanCallback | None = None
    ) -> AsyncGenerator[TurnStream]:
        prepared = await self.prepare_request(request)
        if on_plan:
            on_plan(prepared.plan)
        async with self.open_prepared_turn(prepared) as stream:
            yield stream

    async def prepare_request(
        self, request: Request, options: EncodingOptions = _DEFAULT_OPTIONS
    ) -> PreparedRequest:
        """Plan and encode `request`, without sending it."""
        is_basic = False
        if self._is_basic is not False and uses_non_basic_features(request):
            is_basic = await self._detect_basic_server()
        byte_count = sum(map(len, request.raw.fields.values())) if request.raw else 0
        # Encoding a large request, or compiling a pattern, would block other requests.
        if byte_count > LARGE_REQUEST_BYTES or has_patterns(request):
            return await asyncio.to_thread(self._encode_request, request, is_basic, options)
        return self._encode_request(request, is_basic, options)

    def open_prepared_turn(
        self, prepared: PreparedRequest
    ) -> AbstractAsyncContextManager[TurnStream]:
        if prepared.request.stream:
            return self._stream_turn(prepared)
        return _CompleteTurn(self._fetch_turn(prepared))

    @override
    async def count_tokens(self, request: Request) -> int:
        return await self.count_prepared_tokens(await self.prepare_request(request))

    async def count_prepared_tokens(self, prepared: PreparedRequest) -> int:
        """Use the upstream's counting endpoint, or return an estimate if it has none."""
        body = _omit_fields(prepared.body, self._dialect.token_count_excluded_fields)
        if path := self._dialect.token_count_path:
            try:
                response_body = await self._http.fetch_body(path, body, prepared.headers)
            except BackendError as error:
                if error.status not in _MISSING_ROUTE_STATUSES:
                    redact_error(error, find_secrets(prepared.plan.relayed_request))
                    raise
            else:
                token_count = (decode_object(response_body) or {}).get("input_tokens")
                if type(token_count) is int:
                    return token_count
        return _estimate_token_count(body)

    def build_auth_headers(self, key: str | None) -> dict[str, str]:
        """Return the headers that authenticate with `key`."""
        headers = self._dialect.build_headers(key)
        if not self._is_vendor:
            # vLLM reads only a bearer token, in every dialect.
            return headers | openai.build_headers(key)
        # Azure's versioned routes read an API key from `api-key`. An Entra ID token is a JWT.
        if key and self._http.host.endswith(_AZURE_HOSTS) and not key.startswith(_JWT_PREFIX):
            return headers | {"api-key": key}
        return headers

    async def fetch_model_names(self) -> list[str]:
        """Return the ids in the upstream's model list."""
        return [str(entry["id"]) for entry in await self._fetch_model_list() if "id" in entry]

    @asynccontextmanager
    async def _stream_turn(self, prepared: PreparedRequest) -> AsyncGenerator[TurnStream]:
        plan, request, upstream, body, headers = prepared
        reader = self._dialect.create_response_decoder(request, upstream, self._limits)
        secrets = find_secrets(plan.relayed_request)
        try:
            async with (
                self._http.open_stream(self._dialect.path, body, headers) as payload_batches,
                aclosing(
                    _read_stream(reader, payload_batches, secrets, self._end_of_body_timeout)
                ) as events,
            ):
                yield TurnStream(plan, events)
        except BackendError as error:
            raise self._redact_error(error, secrets) from None

    async def _fetch_turn(self, prepared: PreparedRequest) -> TurnStream:
        plan, request, upstream, body, headers = prepared
        reader = self._dialect.create_response_decoder(request, upstream, self._limits)
        secrets = find_secrets(plan.relayed_request)
        try:
            response_body = await self._http.fetch_body(self._dialect.path, body, headers)
            events = reader.decode_body(response_body)
        except BackendError as error:
            raise self._redact_error(error, secrets) from None
        return TurnStream(plan, _SingleBatch(_redact_events(events, secrets)))

    def _redact_error(self, error: BackendError, secrets: list[str]) -> BackendError:
        """The upstream's error may quote our key, or a credential in the client's request."""
        self._http.redact_error(error)
        redact_error(error, secrets)
        return error

    async def _fetch_model_list(self) -> list[Json]:
        response = decode_object(await self._http.fetch_body("/models")) or {}
        entries = response.get("data")
        if type(entries) is not list:
            return []
        return [entry for entry in entries if type(entry) is dict]

    async def _detect_basic_server(self) -> bool:
        """A local server that is not a known basic one is assumed to be a proxy for a full API."""
        if self._is_basic is not None:
            return self._is_basic
        # After a transient failure, use the subset that every server accepts, and do not cache.
        try:
            async with asyncio.timeout(_MODEL_LIST_TIMEOUT_SECONDS):
                entries = await self._fetch_model_list()
        except TimeoutError:
            return True
        except BackendError as error:
            if error.status not in _MISSING_ROUTE_STATUSES:
                return True
            entries = []
        self._is_basic = any(map(is_basic_model, entries))
        return self._is_basic

    def _encode_request(
        self, request: Request, is_basic: bool, options: EncodingOptions
    ) -> PreparedRequest:
        dialect = self._dialect
        # A basic server receives custom tools as functions, so the request must be converted.
        has_wrapped_tools = is_basic and any(tool.custom for tool in request.tools)
        may_relay = not has_wrapped_tools and options.rewrite is None
        plan = plan_hosted_request(
            request, dialect.name, self._limits, self._reject_bad_calls, may_relay
        )
        model = self.name or request.model
        is_relayed = plan.relayed_request is not None
        upstream = UpstreamProfile(
            dialect.name,
            model,
            self._provider_id,
            self._is_vendor,
            is_basic,
            is_relayed,
            options.sends_unsigned_reasoning,
        )
        request = options.rewrite(plan) if options.rewrite else plan.request
        body = dialect.encode_request(request, upstream, plan.adjustments)
        headers = plan.relayed_request.headers if plan.relayed_request else None
        return PreparedRequest(plan, request, upstream, msgspec.json.encode(body), headers)


class _CompleteTurn:
    """The context of a non-streaming turn, which holds no connection once it is entered."""

    def __init__(self, turn: Awaitable[TurnStream]) -> None:
        self._turn = turn

    async def __aenter__(self) -> TurnStream:
        return await self._turn

    async def __aexit__(self, *_: object) -> None:
        return None


class _SingleBatch:
    """Yields `events` once. Unlike an async generator, it needs no registration or closing."""

    def __init__(self, events: list[Event]) -> None:
        self._batches = [events]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        if not self._batches:
            raise StopAsyncIteration
        return self._batches.pop()


async def _read_stream(
    reader: ResponseDecoder,
    payload_batches: AsyncIterator[list[bytes]],
    secrets: list[str],
    end_of_body_timeout: SharedTimeout,
) -> AsyncGenerator[list[Event]]:
    async for payloads in payload_batches:
        events = reader.decode_payloads(payloads)
        if secrets:
            _redact_events(events, secrets)
        if reader.is_finished:
            # A connection can be reused only if its response was read to the end.
            with suppress(TimeoutError, BackendError), end_of_body_timeout:
                await anext(payload_batches, None)
            yield events
            return
        yield events
    yield _redact_events(reader.finish_stream(), secrets)


def _redact_events(events: list[Event], secrets: list[str]) -> list[Event]:
    """Replace `secrets`, in place, in the errors of provider tools, which may quote the request."""
    if secrets:
        for event in events:
            if type(event) is Relayed:
                event.data = redact_tool_errors(event.data, secrets)
    return events


def _omit_fields(body: bytes, names: Collection[str]) -> bytes:
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    return msgspec.json.encode({name: fields[name] for name in fields if name not in names})


def _estimate_token_count(body: bytes) -> int:
    """Overestimate, because a client that receives too low a count compacts too late."""
    media_count = 0
    for pattern in _INLINE_MEDIA_PATTERNS:
        body, match_count = pattern.subn(b"", body)
        media_count += match_count
    text_tokens = len(body) // _ESTIMATED_BYTES_PER_TOKEN
    return text_tokens + media_count * _ESTIMATED_TOKENS_PER_MEDIA_ITEM
