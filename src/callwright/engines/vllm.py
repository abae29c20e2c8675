"""The request and response formats of vLLM's /v1/completions."""

import asyncio
from typing import Any, override

import msgspec
from msgspec import Struct

from callwright.conversation import SamplingParams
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

_FINISH_REASONS: dict[str, EngineFinishReason] = {"stop": "end", "length": "length"}


class VllmApi(api.EngineApi):
    display_name = "vLLM"
    generation_path = "/v1/completions"

    @override
    async def fetch_model_config(self, tokenizer: str | None) -> ModelConfig:
        card = self._model_card
        tokenizer_info = await api.fetch_optional_json(self._http, "/tokenizer_info")
        source = tokenizer or card.root or card.id
        config = await asyncio.to_thread(read_model_config, source, tokenizer_info)
        config.name = card.id
        config.context = card.max_model_len or 0
        config.sampling = SamplingParams()  # vLLM applies the model's or its operator's defaults.
        return config

    @override
    async def tokenize_text(self, text: str) -> list[int]:
        model = self._model_card.id
        return await self._fetch_token_ids(model=model, prompt=text, add_special_tokens=False)

    @override
    def build_body(self, request: GenerationRequest) -> dict[str, Any]:
        return {
            "model": self._model_card.id,
            "prompt": request.prompt,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "add_special_tokens": False,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "stop_token_ids": sorted(request.end_tokens),
            "structured_outputs": api.build_structural_tag_field(request) or None,
            **api.build_salt_field(request),
            **api.build_sampling_fields(request.sampling, {}, seed_count=2**63),
        }

    @override
    def create_reader(self, request: GenerationRequest) -> api.OutputReader:
        return VllmReader(len(request.prompt))


class _Choice(Struct, gc=False):
    text: str = ""
    finish_reason: str | None = None


class _Usage(Struct, gc=False):
    completion_tokens: int
    prompt_tokens_details: dict[str, Any] | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: dict[str, Any] | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class VllmReader(api.OutputReader):
    """Reports the finish reason only at [DONE], because the cached token count follows it."""

    def __init__(self, input_tokens: int) -> None:
        self._usage = Usage(input_tokens=input_tokens)
        self._finish_reason: EngineFinishReason | None = None

    @override
    def read_payloads(self, payloads: list[bytes]) -> GenerationOutput:
        usage = self._usage
        previous_token_count = usage.output_tokens
        text = ""
        is_done = False
        for payload in payloads:
            if payload == b"[DONE]":
                is_done = True
                break
            chunk = _decode_chunk(payload)
            if chunk.error:
                raise decode_upstream_error(payload)
            for choice in chunk.choices:
                text += choice.text
                usage.output_tokens += 1  # An estimate, in case the chunk has no usage.
                if choice.finish_reason:
                    self._finish_reason = _parse_finish_reason(choice.finish_reason)
            if chunk.usage:
                usage.output_tokens = chunk.usage.completion_tokens
                if details := chunk.usage.prompt_tokens_details:
                    usage.cached_tokens = details.get("cached_tokens") or 0

        token_count = usage.output_tokens - previous_token_count
        output = GenerationOutput([text], token_count, cached_tokens=usage.cached_tokens)
        if is_done:
            output.finish_reason = self._finish_reason
            output.usage = usage
        return output


def _parse_finish_reason(reason: str) -> EngineFinishReason:
    """Raise BackendError unless the model generated an end token or reached the token limit."""
    if reason not in _FINISH_REASONS:
        raise BackendError(f"vLLM ended the turn with finish_reason {reason!r}.")
    return _FINISH_REASONS[reason]
