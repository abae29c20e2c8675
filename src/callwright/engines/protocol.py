"""The interface of a token generator: the embedded model, vLLM, SGLang or llama-server."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from callwright.decoding.generation import GenerationOutput, GenerationRequest, ModelConfig


class Engine(Protocol):
    """Generates tokens from token ids and a constraint. It knows nothing about tools."""

    async def start(self) -> ModelConfig:
        """Load or connect to the model, or raise a SetupError. It may be called again after one."""

    async def close(self) -> None:
        """Release connections and memory. It may be called before or without `start`."""

    async def encode_prompt(self, segments: Sequence[str | int]) -> list[int]:
        """Return the token ids of `segments`, which are text or token ids, with none added.

        Text is never encoded as a special token, even if it contains that token's string.
        """

    def generate_tokens(
        self, request: GenerationRequest
    ) -> AbstractAsyncContextManager[AsyncIterator[GenerationOutput]]:
        """Begin generation. A rejected request raises on entry, and leaving the block cancels."""
