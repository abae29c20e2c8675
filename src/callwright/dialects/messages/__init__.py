"""The Anthropic Messages dialect."""

from collections.abc import Sequence

from msgspec.json import encode

from callwright.conversation import Json
from callwright.dialects.dialect import Dialect
from callwright.dialects.failures import build_messages_error
from callwright.dialects.messages.request_decoder import MessagesRequestDecoder
from callwright.dialects.messages.request_encoder import MessagesRequestEncoder
from callwright.dialects.messages.request_relay import MessagesRequestRelay
from callwright.dialects.messages.response_decoder import MessagesResponseDecoder
from callwright.dialects.messages.response_encoder import MessagesResponseEncoder
from callwright.dialects.messages.response_relay import MessagesRelayDecoder, MessagesResponseRelay

# The newer API version rejects sampling parameters.
_API_VERSION = "2023-06-01"


def _build_model(name: str) -> Json:
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
    }


def _encode_model_list(names: Sequence[str]) -> bytes:
    first_id = names[0] if names else None
    last_id = names[-1] if names else None
    models = [_build_model(name) for name in names]
    return encode({"data": models, "has_more": False, "first_id": first_id, "last_id": last_id})


def _build_headers(key: str | None) -> dict[str, str]:
    headers = {"anthropic-version": _API_VERSION}
    if key:
        headers["x-api-key"] = key
    return headers


MESSAGES = Dialect(
    name="messages",
    path="/messages",
    token_count_path="/messages/count_tokens",
    token_count_excluded_fields=frozenset(
        {"cache_salt", "max_tokens", "stream", "temperature", "top_p", "top_k", "stop_sequences"}
    ),
    relayed_headers=("anthropic-version", "anthropic-beta"),
    request_decoder_class=MessagesRequestDecoder,
    response_encoder_class=MessagesResponseEncoder,
    response_relay_class=MessagesResponseRelay,
    encode_error=lambda error: encode(build_messages_error(error)),
    encode_model_list=_encode_model_list,
    encode_model=lambda name: encode(_build_model(name)),
    encode_token_count=lambda token_count: encode({"input_tokens": token_count}),
    build_headers=_build_headers,
    request_encoder_class=MessagesRequestEncoder,
    request_relay_class=MessagesRequestRelay,
    response_decoder_class=MessagesResponseDecoder,
    relay_decoder_class=MessagesRelayDecoder,
)
