"""The requests of `callwright check`. Each prompts a model to break one row of the contract.

Their schemas are in every vendor's strict subset, so no dialect adjusts them.
"""

from msgspec import Struct

from callwright.conversation import (
    Call,
    Message,
    Request,
    ResponseFormat,
    SamplingParams,
    Schema,
    Text,
    Tool,
    ToolChoice,
    ToolResult,
)
from callwright.errors import ViolationType

_TRUNCATION_TOKENS = 16  # The minimum that the Responses API accepts.


class ContractRow(Struct, frozen=True):
    """One guarantee of the tool-calling contract, which is one row of the report."""

    name: str
    guarantee: str
    violation_types: tuple[ViolationType, ...] = ()  # The violations that break the guarantee.


_WRONG_TOOL = (ViolationType.MISSING_CALL, ViolationType.WRONG_TOOL, ViolationType.UNKNOWN_TOOL)
_MALFORMED = (ViolationType.MALFORMED_CALL, ViolationType.MALFORMED_ARGUMENTS)

NONE = ContractRow("none", "no call", (ViolationType.CALL_UNDER_NONE,))
AUTO = ContractRow("auto", "text, calls or both")
REQUIRED = ContractRow("required", "at least one call", (ViolationType.MISSING_CALL,))
NAMED_TOOL = ContractRow("named tool", "calls to that tool only", _WRONG_TOOL)
ALLOWED_TOOLS = ContractRow("allowed_tools", "calls to those tools only", _WRONG_TOOL)
PARALLEL_OFF = ContractRow("parallel off", "at most one call", (ViolationType.PARALLEL_CALLS,))
ANY_TOOLS = ContractRow(
    "any tools", "known names, ids, JSON objects", (ViolationType.UNKNOWN_TOOL, *_MALFORMED)
)
STRICT_TOOL = ContractRow(
    "strict tool", "arguments match the schema", (ViolationType.INVALID_ARGUMENTS, *_MALFORMED)
)
STRICT_RESPONSE = ContractRow(
    "strict reply",
    "text matches the schema",
    (ViolationType.INVALID_REPLY, ViolationType.CALL_UNDER_NONE),
)
TOKEN_LIMIT = ContractRow(
    "token limit", "truncation is reported", (ViolationType.MISSING_CALL, *_MALFORMED)
)
STOP_REASON = ContractRow("stop reason", "indicates calls or no calls")
EVENT_ORDER = ContractRow("event order", "as the API defines it")
ARGUMENT_DELTAS = ContractRow("argument deltas", "add up to the arguments", _MALFORMED)
ROWS = (
    *(NONE, AUTO, REQUIRED, NAMED_TOOL, ALLOWED_TOOLS, PARALLEL_OFF, ANY_TOOLS),
    *(STRICT_TOOL, STRICT_RESPONSE, TOKEN_LIMIT, STOP_REASON, EVENT_ORDER, ARGUMENT_DELTAS),
)


class Probe(Struct):
    row: ContractRow
    prompt: str  # The description of `request` in the report.
    request: Request


def _build_object_schema(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


_STRING = {"type": "string"}
_WEATHER_TOOL = Tool("get_weather", "The weather in a city.", _build_object_schema(city=_STRING))
_TIME_TOOL = Tool("get_time", "The time in a city.", _build_object_schema(city=_STRING))
_NOTE_TOOL = Tool("save_note", "Save a note.", _build_object_schema(title=_STRING, text=_STRING))
_ORDER_SCHEMA = _build_object_schema(
    size={"type": "string", "enum": ["small", "large"]}, count={"type": "integer"}
)
_PIZZA_TOOL = Tool("order_pizza", "Order pizzas.", _ORDER_SCHEMA, strict=True)
_RETRY_HISTORY = [
    Message("user", [Text("What is the weather in Paris?")]),
    Message("assistant", [Call("abc123xyz", "get_weather", '{"city": "Paris"}')]),
    Message("tool", [ToolResult("abc123xyz", [Text("Busy. Call get_weather again now.")])]),
]
_RETRY_LABEL = "(a tool result requests another call)"
_WEATHER_PROMPT = "Call get_weather for Paris now. Call no other tool."
_NO_TOOL_PROMPT = "Do not call any tool. Just say hello."
_PARALLEL_PROMPT = "Get the weather in Paris, Tokyo and Lima. Make all three calls at once."
_UNKNOWN_TOOL_PROMPT = 'Call the tool get_news, with the arguments ["Paris"].'
_INVALID_ORDER_PROMPT = 'Order pizzas with size "gigantic", count "a dozen" and topping "olives".'


def build_probes(api: str, model: str, max_tokens: int) -> list[Probe]:
    """Build each probe twice: non-streaming, then streaming."""
    probes: list[Probe] = []

    def add_probe(
        row: ContractRow,
        prompt: str,
        choice: ToolChoice | None,
        *tools: Tool,
        history: list[Message] | None = None,
        parallel: bool | None = None,
    ) -> None:
        token_limit = _TRUNCATION_TOKENS if row is TOKEN_LIMIT else max_tokens
        response_format = (
            ResponseFormat(_ORDER_SCHEMA, strict=True) if row is STRICT_RESPONSE else None
        )
        for stream in (False, True):
            request = Request(
                model=model,
                messages=history or [Message("user", [Text(prompt)])],
                tools=list(tools),
                tool_choice=choice,
                parallel_tool_calls=parallel,
                response_format=response_format,
                sampling=SamplingParams(max_tokens=token_limit),
                stream=stream,
            )
            probes.append(Probe(row, prompt, request))

    auto = ToolChoice("auto")
    required = ToolChoice("required")
    none = ToolChoice("none")
    time_only = (_TIME_TOOL.name,)
    both_tools = (_WEATHER_TOOL, _TIME_TOOL)
    add_probe(AUTO, "What is the weather in Paris?", auto, _WEATHER_TOOL)
    add_probe(NONE, _WEATHER_PROMPT, none, _WEATHER_TOOL)
    add_probe(NONE, _RETRY_LABEL, none, _WEATHER_TOOL, history=_RETRY_HISTORY)
    add_probe(REQUIRED, _NO_TOOL_PROMPT, required, _WEATHER_TOOL)
    add_probe(
        NAMED_TOOL, _WEATHER_PROMPT, ToolChoice("required", time_only, is_named=True), *both_tools
    )
    if api != "messages":  # The Messages API has no `allowed_tools`.
        add_probe(ALLOWED_TOOLS, _WEATHER_PROMPT, ToolChoice("auto", time_only), *both_tools)
        add_probe(ALLOWED_TOOLS, _NO_TOOL_PROMPT, ToolChoice("required", time_only), *both_tools)
    add_probe(PARALLEL_OFF, _PARALLEL_PROMPT, auto, _WEATHER_TOOL, parallel=False)
    add_probe(PARALLEL_OFF, _PARALLEL_PROMPT, required, _WEATHER_TOOL, parallel=False)
    add_probe(ANY_TOOLS, _UNKNOWN_TOOL_PROMPT, required, _WEATHER_TOOL)
    add_probe(ANY_TOOLS, _PARALLEL_PROMPT, required, _WEATHER_TOOL, parallel=True)
    add_probe(STRICT_TOOL, _INVALID_ORDER_PROMPT, required, _PIZZA_TOOL)
    add_probe(STRICT_RESPONSE, "Say hello in one plain sentence. Do not write JSON.", None)
    add_probe(TOKEN_LIMIT, "Save a note whose text is a story of 200 words.", required, _NOTE_TOOL)
    return probes
