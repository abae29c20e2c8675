"""The request and response formats of SGLang's /generate."""

import asyncio
from typing import Any, override

import msgspec
from msgspec import Raw, Struct

from callwright.decoding.generation import (
    EngineFinishReason,
    GenerationOutput,
    GenerationRequest,
    ModelConfig,
)
from callwright.dialects.failures import decode_upstream_error
from callwright.engines import api
from callwright.engines.model_files import read_model_config
from callwright.errors import BackendError
from callwright.events import Usage

_SAMPLING_FIELD_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
_RESERVED_TOKENS = 6  # SGLang's maximum input length is the context length minus this.


class SglangApi(api.EngineApi):
    display_name = "SGLang"
    generation_path = "/generate"

    @override
    async def fetch_model_config(self, tokenizer: str | None) -> ModelConfig:
        card = self._model_card
        model_info = await api.fetch_optional_json(self._http, "/model_info")
        server_info = await api.fetch_optional_json(self._http, "/server_info")
        # The size of the KV cache can make this lower than the model's limit.
        max_input_tokens = server_info.get("max_req_input_len")
        if not max_input_tokens:
            max_input_tokens = (card.max_model_len or 0) - _RESERVED_TOKENS
        reported_source = model_info.get("tokenizer_path") or model_info.get("model_path")
        config = await asyncio.to_thread(
            read_model_config, tokenizer or reported_source or card.id, {}
        )
        config.name = card.id
        config.context = max(0, max_input_tokens + 1)
        return config

    @override
    async def tokenize_text(self, text: str) -> list[int]:
        return await self._fetch_token_ids(prompt=text, add_special_tokens=False)

    @override
    def build_body(self, request: GenerationRequest) -> dict[str, Any]:
        sampling = api.build_sampling_fields(
            request.sampling, _SAMPLING_FIELD_NAMES, seed_count=2**63
        )
        if sampling.get("top_k") == 0:
            sampling["top_k"] = -1  # SGLang's value for no limit.
        body = {
            "input_ids": request.prompt,
            "stream": True,
            **api.build_salt_field(request),
            "sampling_params": {
                "skip_special_tokens": False,
                "spaces_between_special_tokens": False,
                "stop_token_ids": sorted(request.end_tokens),
                **sampling,
                **api.build_structural_tag_field(request),
            },
        }
        if self._model_card.parent:
            body["lora_path"] = self._model_card.id
        return body

    @override
    def create_reader(self, request: GenerationRequest) -> api.OutputReader:
        return SglangReader(len(request.prompt))


class _MetaInfo(Struct, frozen=True, gc=False):
    completion_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: dict[str, Any] | None = None


_EMPTY_META_INFO = _MetaInfo()


class _Chunk(Struct, gc=False):
    text: str = ""
    output_ids: Raw = Raw(b"[]")
    meta_info: _MetaInfo = _EMPTY_META_INFO
    error: dict[str, Any] | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class SglangReader(api.OutputReader):
    """Each event repeats all the text so far, unless the server is configured to send deltas."""

    def __init__(self, input_tokens: int) -> None:
        self._input_tokens = input_tokens
        self._token_count = 0
        self._character_count = 0
        self._is_cumulative: bool | None = None  # Unknown until the second event.

    @override
    def read_payloads(self, payloads: list[bytes]) -> GenerationOutput:
        if payloads[-1] == b"[DONE]":
            payloads.pop()
        if self._is_cumulative:
            payloads = payloads[-1:]
        previous_token_count = self._token_count
        text = ""
        meta_info = _EMPTY_META_INFO
        for payload in payloads:
            chunk = _decode_chunk(payload)
            if chunk.error:
                raise decode_upstream_error(payload)
            meta_info = chunk.meta_info
            if self._is_cumulative is None and self._token_count:
                # SGLang serializes a list that is still growing, so it may exceed the count.
                output_ids = msgspec.json.decode(chunk.output_ids)
                self._is_cumulative = len(output_ids) >= meta_info.completion_tokens
            delta = chunk.text[self._character_count :] if self._is_cumulative else chunk.text
            text += delta
            self._token_count = meta_info.completion_tokens
            self._character_count += len(delta)
            if meta_info.finish_reason:
                break

        token_count = self._token_count - previous_token_count
        output = GenerationOutput([text], token_count, cached_tokens=meta_info.cached_tokens)
        if meta_info.finish_reason:
            output.finish_reason = _parse_finish_reason(meta_info.finish_reason)
            output.usage = Usage(
                input_tokens=self._input_tokens,
                output_tokens=self._token_count,
                cached_tokens=meta_info.cached_tokens,
            )
        return output


def _parse_finish_reason(reason: dict[str, Any]) -> EngineFinishReason:
    """Raise BackendError unless the model generated an end token or reached the token limit."""
    reason_type = reason.get("type")
    if reason_type == "length":
        return "length"
    if reason_type != "stop":
        message = f"SGLang ended the turn with finish_reason {reason_type!r}."
        body = {"message": f"{message} {reason.get('message') or ''}".rstrip()}
        status = reason.get("status_code")
        raise decode_upstream_error(
            msgspec.json.encode(body), status if type(status) is int else None
        )
    # We send no stop strings. SGLang reports invalid logits as a match of "NaN happened".
    matched = reason.get("matched")
    if isinstance(matched, str):
        raise BackendError(f"SGLang ended the turn without an end token: {matched!r}.")
    return "end"
