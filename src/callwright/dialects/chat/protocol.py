"""The wire types of a Chat Completions request. A field that they lack is reported as ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from callwright.conversation import Json
from callwright.dialects.openai.protocol import CacheableParam, OpenAIRequestBody
from callwright.dialects.protocol import MAX_INT64, Probability, TokenCount, TopK

_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class StreamOptionsParam(Struct):
    include_usage: bool | None = None


class CallFieldsParam(Struct):
    name: str
    arguments: str | Json | None = None
    input: str = ""
    parsed_arguments: Any = None  # The OpenAI SDK's stream helper adds this field.


class ToolCallParam(Struct):
    id: str
    type: Literal["function", "custom"] | None = None
    function: CallFieldsParam | None = None
    custom: CallFieldsParam | None = None
    index: int | None = None


class ChatMessageParam(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    tool_calls: list[ToolCallParam] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    cache_control: Json | None = None


class ChatRequestBody(OpenAIRequestBody):
    messages: Annotated[list[ChatMessageParam], Meta(min_length=1)]
    response_format: Json | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    seed: Annotated[int, Meta(ge=-MAX_INT64 - 1, le=MAX_INT64)] | None = None
    stop: str | list[str] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    cache_control: Json | None = None
    stream_options: StreamOptionsParam | None = None
    n: int | None = None
    functions: Any = None
    function_call: Any = None
    web_search_options: Json | None = None
    modalities: list[str] | None = None
    audio: Any = None
    logit_bias: Any = None
    logprobs: Any = None


class ChatToolParam(CacheableParam):
    function: Any = None
    custom: Any = None
    strict: Any = None  # This belongs inside `function`, but is applied here too.


class ImageUrlParam(Struct):
    url: str
    detail: str | None = None


class ImagePartParam(CacheableParam):
    image_url: ImageUrlParam | str


class FileDataParam(Struct):
    file_data: str | None = None
    filename: str | None = None


class FilePartParam(CacheableParam):
    file: FileDataParam
