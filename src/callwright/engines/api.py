"""`EngineApi`, the HTTP API of one type of engine, and the helpers that its subclasses share."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from callwright.conversation import SamplingParams
from callwright.decoding.generation import GenerationOutput, GenerationRequest, ModelConfig
from callwright.errors import BackendError
from callwright.http_client.client import HttpClient, InvalidResponseError

_VALID_CACHE_SALT = re.compile(r"[^@/\\\0]{1,128}")  # vLLM rejects any other salt.
_OUTAGE_STATUSES = (408, 429, 502, 503, 504)


class ModelCard(Struct):
    """An entry of /v1/models."""

    id: str
    aliases: list[str] | None = None
    owned_by: str | None = None  # Identifies the type of engine.
    root: str | None = None  # The directory or hub repository that vLLM loaded.
    parent: str | None = None  # The base model of a LoRA adapter.
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None


class OutputReader(Protocol):
    """Decodes the event stream of one generation request."""

    def read_payloads(self, payloads: list[bytes]) -> GenerationOutput:
        """Merge the SSE payloads of one network read, or raise the BackendError in them."""


class _TokenizeResponse(Struct):
    tokens: list[int]


class EngineApi(ABC):
    """The request and response formats of one type of engine. RemoteEngine sends the requests."""

    display_name: str
    generation_path: str  # The path of the streaming completion endpoint.

    def __init__(self, http: HttpClient, model_card: ModelCard) -> None:
        self._http = http
        self._model_card = model_card

    @abstractmethod
    async def fetch_model_config(self, tokenizer: str | None) -> ModelConfig:
        """Return the model's config, whose `context` is 0 if the engine does not report it.

        `tokenizer` is the directory or hub repository from --tokenizer.
        """

    @abstractmethod
    async def tokenize_text(self, text: str) -> list[int]:
        """Return token ids. The string of a special token becomes that token; none is added."""

    @abstractmethod
    def build_body(self, request: GenerationRequest) -> dict[str, Any]:
        """Return the JSON body to send to `generation_path`."""

    @abstractmethod
    def create_reader(self, request: GenerationRequest) -> OutputReader:
        """Return a reader for the response to `request`."""

    async def _fetch_token_ids(self, **body: Any) -> list[int]:
        response = await fetch_json(self._http, "/tokenize", _TokenizeResponse, body)
        return response.tokens


async def fetch_json[T](
    http: HttpClient, path: str, response_type: type[T], body: object = None
) -> T:
    """POST `body` as JSON, or GET if it is None, and decode the response."""
    encoded_body = None if body is None else msgspec.json.encode(body)
    response_body = await http.fetch_body(path, encoded_body)
    try:
        return msgspec.json.decode(response_body, type=response_type)
    except msgspec.DecodeError as error:
        message = f"Cannot read the response from {http.url}{path}: {error}."
        raise InvalidResponseError(message) from None


async def fetch_optional_json(http: HttpClient, path: str) -> dict[str, Any]:
    """GET an object, or return {} if the endpoint is missing, disabled or for administrators."""
    try:
        return await fetch_json(http, path, dict[str, Any])
    except BackendError as error:
        if is_outage(error):
            raise
        return {}


def is_outage(error: BackendError) -> bool:
    """Whether the engine is unreachable, loading or overloaded, so that a retry may succeed."""
    return error.status in _OUTAGE_STATUSES and not isinstance(error, InvalidResponseError)


def build_sampling_fields(
    sampling: SamplingParams, field_names: Mapping[str, str], seed_count: int
) -> dict[str, Any]:
    """Return the parameters that are set. `field_names` has the engine's names where they differ.

    The seed is reduced modulo `seed_count`, because some engines read -1, or the largest unsigned
    integer, as a request for a random seed.
    """
    fields = msgspec.structs.asdict(sampling)
    del fields["stop"]
    if sampling.top_p == 0:
        # This means greedy decoding, but vLLM and SGLang reject it.
        fields |= {"top_p": 1, "top_k": 1}
    if sampling.seed is not None:
        fields["seed"] %= seed_count
    return {
        field_names.get(name, name): value for name, value in fields.items() if value is not None
    }


def build_salt_field(request: GenerationRequest) -> dict[str, str]:
    """Return the `cache_salt` field of vLLM and SGLang. A salt that vLLM rejects is hashed."""
    salt = request.cache_salt
    if not salt:
        return {}
    if not _VALID_CACHE_SALT.fullmatch(salt):
        salt = hashlib.sha256(salt.encode()).hexdigest()
    return {"cache_salt": salt}


def build_structural_tag_field(request: GenerationRequest) -> dict[str, str]:
    """Return the `structural_tag` field of vLLM and SGLang, or {} without a constraint."""
    if request.constraint is None:
        return {}
    return {"structural_tag": msgspec.json.encode(request.constraint.structural_tag()).decode()}
