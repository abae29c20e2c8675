"""Token usage in Chat Completions and Responses, which differ only in their field names."""

from msgspec import Struct

from callwright.conversation import Json
from callwright.events import Usage


class TokenDetails(Struct, gc=False):
    """The breakdown of the input tokens or of the output tokens."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class OpenAIUsage(Struct, gc=False):
    """The `usage` object, with the field names of the Responses API."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None

    def to_usage(self) -> Usage:
        input_details = self.input_tokens_details or TokenDetails()
        output_details = self.output_tokens_details or TokenDetails()
        input_tokens = self.input_tokens or 0
        output_tokens = self.output_tokens or 0
        reasoning_tokens = output_details.reasoning_tokens or 0
        # xAI counts reasoning in the total, but not in the output.
        if self.total_tokens == input_tokens + output_tokens + reasoning_tokens:
            output_tokens += reasoning_tokens
        return Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cached_tokens=input_details.cached_tokens or 0,
            cache_write_tokens=input_details.cache_write_tokens or 0,
            reasoning_tokens=reasoning_tokens,
        )


def build_usage(usage: Usage, input_prefix: str = "input", output_prefix: str = "output") -> Json:
    """Build the `usage` object. Chat Completions uses the prefixes "prompt" and "completion"."""
    return {
        f"{input_prefix}_tokens": usage.input_tokens,
        f"{output_prefix}_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        f"{input_prefix}_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        f"{output_prefix}_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
