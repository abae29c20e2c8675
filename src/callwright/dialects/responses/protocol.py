"""The wire types of a Responses request. A field that they lack is reported as ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from callwright.conversation import Json
from callwright.dialects.openai.protocol import CacheableParam, OpenAIRequestBody
from callwright.dialects.protocol import TokenCount


class ResponsesRequestBody(OpenAIRequestBody):
    input: str | list[Json] | None = None
    instructions: str | None = None
    text: Json | None = None
    reasoning: Json | None = None
    max_output_tokens: TokenCount | None = None
    include: list[str] | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    metadata: Json | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None


class TextConfigParam(Struct):
    format: Json | None = None
    strict: Any = None  # This belongs inside `format`, but is applied here too.


class ReasoningConfigParam(Struct):
    effort: str | None = None
    summary: str | None = None


class InputItemParam(Struct, kw_only=True):
    type: str | None = None
    id: str | None = None
    status: str | None = None


class MessageItemParam(InputItemParam):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class CallItemParam(InputItemParam):
    call_id: str
    name: str | None = None  # A `tool_search_call` has no name.
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str = ""
    execution: Any = None
    parsed_arguments: Any = None  # The OpenAI SDK's stream helper adds this field.


class CallOutputItemParam(InputItemParam):
    output: str | list[Json]
    call_id: str | None = None
    name: Any = None


class ReasoningTextParam(Struct):
    text: str = ""


class ReasoningItemParam(InputItemParam):
    summary: list[ReasoningTextParam] | None = None
    content: list[ReasoningTextParam] | None = None
    encrypted_content: str | None = None


class ToolsItemParam(InputItemParam):
    tools: list[Json]
    call_id: str | None = None
    execution: Any = None
    role: Any = None


class NamespaceParam(Struct):
    type: str
    name: Annotated[str, Meta(max_length=256)]  # Bounded, as each qualified name includes it.
    tools: list[Json]
    description: str | None = None


class ToolReferenceParam(Struct):
    name: str = ""
    namespace: str | None = None


class ToolUpdateEntryParam(Struct):
    definition: Json | None = None
    reference: ToolReferenceParam | None = None


class ToolUpdateParam(Struct):
    add: list[ToolUpdateEntryParam] = []
    remove: list[ToolReferenceParam] = []
    replace: list[ToolUpdateEntryParam] | None = None


class ConfigurationUpdateParam(InputItemParam):
    tools: ToolUpdateParam | None = None
    text: Json | None = None
    reasoning: Json | None = None


class MediaPartParam(CacheableParam):
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None
