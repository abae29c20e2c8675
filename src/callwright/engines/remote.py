"""An `Engine` behind a URL. Its type is detected at startup, and its outages become 503s."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from typing import override

import msgspec
from msgspec import Struct

from callwright.decoding.generation import GenerationOutput, GenerationRequest, ModelConfig
from callwright.engines.api import (
    EngineApi,
    ModelCard,
    OutputReader,
    fetch_json,
    fetch_optional_json,
    is_outage,
)
from callwright.engines.llama_server import LlamaServerApi
from callwright.engines.model_files import TokenizerFilesError
from callwright.engines.protocol import Engine
from callwright.engines.sglang import SglangApi
from callwright.engines.tokenizer import RemoteTokenizer
from callwright.engines.vllm import VllmApi
from callwright.errors import BackendError, EngineUnavailableError, SetupError
from callwright.http_client.client import HttpClient
from callwright.http_client.urls import parse_api_url
from callwright.limits import DEFAULT_LIMITS, Limits

# The key is `owned_by` in /v1/models. Register a new type of engine here.
_API_CLASSES: dict[str | None, type[EngineApi]] = {
    "vllm": VllmApi,
    "sglang": SglangApi,
    "llamacpp": LlamaServerApi,
}
_HINTS_BY_STATUS = {
    401: " Set CALLWRIGHT_UPSTREAM_KEY to its key.",
    404: " Check that {url} is the root of its paths, such as /v1/models and /tokenize.",
}
_RETRY_INTERVAL_SECONDS = 1
_MODEL_CHECK_INTERVAL_SECONDS = 2  # No engine restarts with another model in less time.


class _ModelList(Struct):
    data: list[ModelCard] | None = None


class RemoteEngine(Engine):
    """Generates tokens on vLLM, SGLang or llama-server.

    `model` selects one of the engine's models, by default the first. `context` lowers the context
    length. `tokenizer` is a directory or hub repository with the model's tokenizer files.
    """

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        key: str | None = None,
        context: int | None = None,
        tokenizer: str | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        headers = {"authorization": f"Bearer {key}"} if key else None
        root_url, _ = parse_api_url(url)
        base_url, separator, query = root_url.partition("?")
        # Most endpoints, such as /tokenize, are not under /v1.
        self._http = HttpClient(
            base_url.removesuffix("/v1") + separator + query, headers, key, limits
        )
        self._model_name = model
        self._max_context = context
        self._tokenizer_source = tokenizer
        self._limits = limits

    @override
    async def start(self) -> ModelConfig:
        """Raise EngineUnavailableError during an outage, and SetupError for a permanent failure."""
        try:
            model_config = await self._connect_to_engine()
        except BackendError as error:
            hint = _HINTS_BY_STATUS.get(error.status, "").format(url=self._http.url)
            cause = error.message.rstrip(".")
            error_class = EngineUnavailableError if is_outage(error) else SetupError
            raise error_class(f"Cannot use the engine: {cause}.{hint}") from error
        except TokenizerFilesError as error:
            hint = "Pass --tokenizer with the model's directory or hub repository."
            raise SetupError(f"{error} {hint}") from error

        engine_name = self._api.display_name
        context_limits = [limit for limit in (model_config.context, self._max_context) if limit]
        if not context_limits:
            raise SetupError(f"{engine_name} does not report its context length. Pass --context.")
        model_config.context = min(context_limits)
        engine_details = {"engine": f"{engine_name} at {self._http.url}"}
        model_config.details = engine_details | model_config.details
        model_config.needs_probe = True
        self._last_check_time = time.monotonic()
        return model_config

    @override
    async def close(self) -> None:
        await self._http.close()

    @override
    async def encode_prompt(self, segments: Sequence[str | int]) -> list[int]:
        with _convert_outage_to_503():
            if time.monotonic() - self._last_check_time > _MODEL_CHECK_INTERVAL_SECONDS:
                await self._check_model_is_unchanged()
            return await self._tokenizer.encode_prompt(segments)

    @override
    @asynccontextmanager
    async def generate_tokens(
        self, request: GenerationRequest
    ) -> AsyncGenerator[AsyncIterator[GenerationOutput]]:
        # Serializing a large grammar would block other requests.
        body = await asyncio.to_thread(lambda: msgspec.json.encode(self._api.build_body(request)))
        async with AsyncExitStack() as stack:
            with _convert_outage_to_503():
                stream = self._http.open_stream(self._api.generation_path, body)
                payload_batches = await stack.enter_async_context(stream)
            outputs = self._read_outputs(payload_batches, self._api.create_reader(request))
            async with aclosing(outputs):
                yield outputs

    async def _read_outputs(
        self, payload_batches: AsyncIterator[list[bytes]], reader: OutputReader
    ) -> AsyncGenerator[GenerationOutput]:
        async for payloads in payload_batches:
            try:
                output = reader.read_payloads(payloads)
            except msgspec.DecodeError as error:
                message = f"Cannot read {self._api.display_name}'s stream: {error}."
                raise BackendError(message) from None
            except BackendError as error:
                self._http.redact_error(error)
                raise error from None
            yield output

    async def _connect_to_engine(self) -> ModelConfig:
        self._model_card = await self._select_model(await self._wait_for_model_cards())
        self._api = _API_CLASSES[self._model_card.owned_by](self._http, self._model_card)
        model_config = await self._api.fetch_model_config(self._tokenizer_source)
        self._tokenizer = RemoteTokenizer(self._api.tokenize_text, model_config.special_tokens)
        if not await self._tokenizer.has_matching_special_tokens():
            raise SetupError(
                f"The special tokens of {self._api.display_name} differ from those in the "
                "tokenizer files. Pass --tokenizer with the files that it uses, in Transformers' "
                "format."
            )
        return model_config

    async def _fetch_model_cards(self) -> list[ModelCard]:
        model_list = await fetch_json(self._http, "/v1/models", _ModelList)
        return model_list.data or []

    async def _wait_for_model_cards(self) -> list[ModelCard]:
        """Retry for `stall_seconds` while the engine is loading, but not if it is unreachable."""
        deadline = time.monotonic() + self._limits.stall_seconds
        while True:
            try:
                return await self._fetch_model_cards()
            except BackendError as error:
                is_loading = error.status == 503 and error.code != "upstream_unavailable"
                if not is_loading or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)

    async def _select_model(self, cards: list[ModelCard]) -> ModelCard:
        url = self._http.url
        cards = [card for card in cards if card.owned_by in _API_CLASSES]
        if not cards:
            if "version" in await fetch_optional_json(self._http, "/api/version"):
                cause = f"{url} is Ollama, which accepts no grammar."
            else:
                cause = f"{url} is not a supported engine."
            raise SetupError(
                f"{cause} --engine supports vLLM, SGLang and llama-server. Use --upstream "
                f"{url}/v1 --upstream-api chat instead, which validates its responses."
            )
        for card in cards:
            if self._model_name in (None, card.id, card.root, *(card.aliases or ())):
                return card
        served_names = ", ".join(card.id for card in cards)
        raise SetupError(
            f"{url} does not serve {self._model_name!r}. Pass --model with one of: {served_names}."
        )

    async def _check_model_is_unchanged(self) -> None:
        """The token ids and template from `start` are invalid for any other model."""
        served_identities = map(_get_identity, await self._fetch_model_cards())
        if _get_identity(self._model_card) not in served_identities:
            raise BackendError(
                f"The engine no longer serves {self._model_card.id}. Restart callwright to serve "
                "its new model.",
                status=503,
            )
        self._last_check_time = time.monotonic()


def _get_identity(card: ModelCard) -> tuple[object, ...]:
    return card.id, card.owned_by, card.root, (card.meta or {}).get("n_params")


@contextmanager
def _convert_outage_to_503() -> Iterator[None]:
    """Use this only before generation begins, when a client can safely retry."""
    try:
        yield
    except BackendError as error:
        if error.status in (502, 503):
            error.status = 503
            error.code = "upstream_unavailable"
            error.retry_after = error.retry_after or str(_RETRY_INTERVAL_SECONDS)
        raise
