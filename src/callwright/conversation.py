"""The neutral model of a request and its conversation, independent of any dialect."""

import os
from typing import Any, Literal, Self

from msgspec import Raw, Struct, field, structs

from callwright.adjustments import Adjustment

Json = dict[str, Any]
Schema = Json
Role = Literal["system", "developer", "user", "assistant", "tool"]
ToolChoiceMode = Literal["none", "auto", "required"]
# The options of a cache breakpoint, which asks the provider to cache the prompt up to that point.
CacheControl = Json | None

SYSTEM_ROLES = ("system", "developer")

# A custom (free-text) tool is represented as a function with this one string parameter.
CUSTOM_INPUT_KEY = "input"
CUSTOM_PARAMETERS: Schema = {
    "type": "object",
    "properties": {CUSTOM_INPUT_KEY: {"type": "string"}},
    "required": [CUSTOM_INPUT_KEY],
    "additionalProperties": False,
}


class ProviderData(Struct):
    """Data that only `dialect` can interpret, and that is sent only to an upstream of it."""

    dialect: str
    data: Any
    provider: str = ""  # The upstream that produced `data`, if it is known.


class Text(Struct):
    text: str
    cache: CacheControl = None
    phase: str | None = None  # For assistant text: "commentary" or "final_answer".


class Image(Struct):
    url: str  # A remote URL, or a data URL with the content.
    detail: str | None = None
    cache: CacheControl = None


class File(Struct):
    url: str  # A remote URL, or a data URL with the content.
    name: str | None = None
    cache: CacheControl = None


class Reasoning(Struct):
    text: str
    signature: ProviderData | None = None


class Call(Struct):
    """A tool call."""

    id: str
    name: str
    arguments: str  # JSON text, because decoding would round long numbers.
    cache: CacheControl = None


Content = Text | Image | File | ProviderData


class ToolResult(Struct):
    call_id: str
    content: list[Content]
    is_error: bool = False
    cache: CacheControl = None


Part = Content | Reasoning | Call | ToolResult


class Message(Struct):
    role: Role  # A "tool" message contains only ToolResult parts, and no other role contains any.
    parts: list[Part]


class CustomInput(Struct, frozen=True):
    """The grammar that the input of a custom tool must match."""

    syntax: Literal["text", "regex", "lark"] = "text"
    definition: str = ""


class Tool(Struct):
    """A function or custom tool that the client executes."""

    name: str  # Unique in a request. For a member of a namespace, this is the qualified name.
    description: str = ""
    parameters: Schema = {}
    strict: bool | None = None
    custom: CustomInput | None = None  # If this is set, `parameters` is CUSTOM_PARAMETERS.
    deferred: bool = False  # The tool is callable, but is not rendered in the prompt yet.
    cache: CacheControl = None
    namespace: tuple[str, str] | None = None  # The namespace and the unqualified name.
    builtin: str | None = None  # The type of the dialect's built-in tool that this represents.


class ToolChoice(Struct, frozen=True):
    """The value of `tool_choice`. A named tool is `ToolChoice("required", (name,), True)`."""

    mode: ToolChoiceMode = "auto"
    names: tuple[str, ...] | None = None  # The callable tools. None allows every declared tool.
    is_named: bool = False  # The client named one tool, instead of sending `allowed_tools`.


class ResponseFormat(Struct):
    """Requires the final text to be JSON. If `schema` is None, any object is valid."""

    schema: Schema | None = None
    strict: bool | None = None
    name: str = "reply"
    description: str = ""


class SamplingParams(Struct, kw_only=True):
    """Sampling parameters. None selects the model's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: list[str] = []


class ThinkingConfig(Struct, kw_only=True):
    """Reasoning parameters. None selects the model's default."""

    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None  # In tokens.


class RawRequest(Struct, frozen=True):
    """A request as the client serialized it, which is relayed to an upstream of `dialect`."""

    dialect: str
    fields: dict[str, Raw]
    headers: dict[str, str] = {}  # The headers that select the API version and beta features.
    repairs: tuple[Adjustment, ...] = ()  # The changes that made the body valid JSON.
    has_provider_tools: bool = False  # Only such tools can contain third-party credentials.


class UnsupportedFields(Struct, frozen=True, kw_only=True):
    """The parts of a raw request that `Request` cannot represent, so only a relay preserves."""

    # Fields that are dropped, with an adjustment, if the request is not relayed.
    ignored: list[str] = []
    # Fields that cause a 400 if the request is not relayed, each with the reason for the client.
    required: dict[str, str] = {}
    # The members of `required` that ask an engine for a constraint that callwright does not check.
    engine_constraints: list[str] = []
    # Tools that the provider defines, each by its name, or by its type if it has no name.
    provider_tools: list[str] = []
    # The provider may know tools that the request does not name, such as a toolset's members.
    has_unlisted_tools: bool = False


class Request(Struct, frozen=True, kw_only=True):
    """A request for one turn. To edit it, use `copy_with`; do not modify its lists in place."""

    model: str = ""
    messages: list[Message] = []
    prefill: bool = False  # If the last message is an assistant message, the model continues it.
    tools: list[Tool] = []
    tool_choice: ToolChoice | None = None  # None if the client omitted `tool_choice`.
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)
    thinking: ThinkingConfig = field(default_factory=ThinkingConfig)
    template_arguments: Json = {}  # The value of `chat_template_kwargs`.
    stream: bool = False
    cache: CacheControl = None  # A cache breakpoint after the last message.
    cache_salt: str | None = None  # Only requests with equal salts share cached prefixes.

    # A dialect sets the following fields when it decodes a request.
    raw: RawRequest | None = None
    unsupported: UnsupportedFields = UnsupportedFields()
    adjustments: tuple[Adjustment, ...] = ()  # The changes that decoding made.

    is_edited: bool = False  # The raw request is stale, so it must not be relayed.

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy in which the fields in `changes` are replaced.

        The copy is converted for every upstream, because a relay would send the unedited fields.
        It keeps the raw request, from which a response encoder reads the client's options.
        """
        return structs.replace(self, **changes, is_edited=True)


def generate_call_id() -> str:
    """Return a random tool call id that is valid in all three dialects."""
    return "call_" + os.urandom(12).hex()
