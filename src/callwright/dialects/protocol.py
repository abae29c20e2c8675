"""The request wire types that all three dialects share."""

from typing import Annotated

from msgspec import Meta, Struct

from callwright.conversation import Json

MAX_INT64 = (1 << 63) - 1

TokenCount = Annotated[int, Meta(ge=1, le=MAX_INT64)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=(1 << 31) - 1)]


class CommonRequestBody(Struct, kw_only=True):
    model: str | None = None
    tools: list[Json] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Probability | None = None
    stream: bool | None = None
    chat_template_kwargs: Json | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None
