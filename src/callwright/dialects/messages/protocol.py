"""The wire types of a Messages request. A field that they lack is reported as ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from callwright.conversation import Json
from callwright.dialects.protocol import MAX_INT64, CommonRequestBody, TokenCount, TopK


class ToolChoiceParam(Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingParam(Struct):
    type: str
    budget_tokens: TokenCount | None = None


class OutputFormatParam(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfigParam(Struct):
    effort: str | None = None
    format: OutputFormatParam | None = None


class MessageParam(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class MessagesRequestBody(CommonRequestBody):
    messages: Annotated[list[MessageParam], Meta(min_length=1)]
    system: str | list[Json] | None = None
    tool_choice: ToolChoiceParam | None = None
    max_tokens: Annotated[int, Meta(ge=0, le=MAX_INT64)] | None = None
    top_k: TopK | None = None
    stop_sequences: list[str] | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    output_format: OutputFormatParam | None = None  # The beta API's name for the format.
    cache_control: Json | None = None
    mcp_servers: list[Json] | None = None
    thread: Any = None


class BlockParam(Struct, kw_only=True):
    type: str | None = None
    cache_control: Json | None = None


class MessagesToolParam(BlockParam):
    name: str
    input_schema: Json | None = None
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    eager_input_streaming: Any = None  # This has no effect, because arguments always stream.


class TextBlockParam(BlockParam):
    text: str


class MediaSourceParam(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: str | list[Json] = ""


class MediaBlockParam(BlockParam):
    source: MediaSourceParam
    title: str | None = None


class SearchResultBlockParam(BlockParam):
    source: str
    title: str
    content: list[Json]


class ToolUseBlockParam(BlockParam):
    id: str
    name: str
    input: Json


class ToolResultBlockParam(BlockParam):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None
    status: str | None = None


class ThinkingBlockParam(BlockParam):
    thinking: str = ""
    signature: str | None = None
    data: str | None = None


class ToolReferenceBlockParam(BlockParam):
    tool_name: str


class ChangedToolParam(Struct):
    type: str
    name: str = ""
    definition: Json | None = None


class ToolChangeBlockParam(BlockParam):
    tool: ChangedToolParam
