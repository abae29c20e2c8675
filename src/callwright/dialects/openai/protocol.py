"""The request wire types that Chat Completions and Responses share."""

from typing import Any, Literal

from msgspec import Struct

from callwright.conversation import CacheControl, Json
from callwright.dialects.protocol import CommonRequestBody


class OpenAIRequestBody(CommonRequestBody, kw_only=True):
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    top_logprobs: Any = None


class CacheableParam(Struct, kw_only=True):
    """An object that may have OpenAI's cache breakpoint, or Anthropic's as gateways accept it."""

    type: str = ""
    prompt_cache_breakpoint: Json | None = None
    cache_control: Json | None = None

    @property
    def cache(self) -> CacheControl:
        return self.prompt_cache_breakpoint or self.cache_control


class TextPartParam(CacheableParam):
    text: str
    annotations: Any = None
    logprobs: Any = None


class RefusalPartParam(CacheableParam):
    refusal: str


class ToolFieldsParam(CacheableParam):
    """The fields of a function or a custom tool."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    defer_loading: bool | None = None


class GrammarParam(Struct):
    syntax: Literal["lark", "regex"]
    definition: str
    type: str = ""


class JsonSchemaParam(Struct):
    schema: Json | None = None
    name: str = "reply"
    description: str | None = None
    strict: bool | None = None
    type: str = ""


class AllowedToolsParam(Struct):
    mode: Literal["auto", "required"]
    tools: list[Json]
    type: str = ""
