"""The code that the Chat Completions and Responses dialects share."""

from collections.abc import Sequence

from msgspec.json import encode

from callwright.conversation import Json


def build_headers(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def _build_model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "callwright"}


def encode_model(name: str) -> bytes:
    return encode(_build_model(name))


def encode_model_list(names: Sequence[str]) -> bytes:
    return encode({"object": "list", "data": [_build_model(name) for name in names]})


def encode_token_count(token_count: int) -> bytes:
    return encode({"object": "response.input_tokens", "input_tokens": token_count})
