"""Validates a run's options and prompt before any request is sent."""

import itertools
import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from callwright.config import parse_settings
from callwright.conversation import Message, Request, Text
from callwright.dialects import DIALECTS
from callwright.errors import RequestError, SetupError
from callwright.limits import Limits
from callwright.loop.functions import Function, check_optional_type

type Tools = Iterable[Function | Callable[..., Any]]
type Prompt = str | Sequence[Message | Mapping[str, Any]]

_PLACEHOLDER_MESSAGES = [{"role": "user", "content": ""}]


class RunOptions:
    """The validated options of a run, and the `request` that each round copies.

    `fields` are fields of a Chat Completions request, whichever dialect the endpoint uses.
    """

    def __init__(
        self,
        tools: Tools = (),
        system: str | None = None,
        max_rounds: int = 8,
        max_calls: int = 16,
        tool_timeout: float | None = None,
        **fields: Any,
    ) -> None:
        _check_count("max_rounds", max_rounds)
        _check_count("max_calls", max_calls)
        _check_timeout(tool_timeout)
        check_optional_type("system", system, str)
        self.max_rounds = max_rounds
        self.max_calls = max_calls
        self.tool_timeout = tool_timeout
        self.functions = _build_functions(tools)

        if "tool_choice" in fields:
            fields["tool_choice"] = self._convert_tool_choice(fields["tool_choice"])
        request = _build_request(fields).copy_with(
            tools=[function.tool for function in self.functions.values()],
            messages=[Message("system", [Text(system)])] if system else [],
        )
        if max_rounds == 1 and request.tool_choice and request.tool_choice.mode == "required":
            raise SetupError(
                "A required call needs max_rounds >= 2, because the last round uses "
                'tool_choice "none"; received 1.'
            )
        self.request = request

    def _convert_tool_choice(self, choice: Any) -> Any:
        """Converts a tool or a tool's name to the Chat Completions form."""
        if choice in ("none", "auto", "required"):
            return choice
        for name, function in self.functions.items():
            if choice in (name, function, function.function):
                return {"type": "function", "function": {"name": name}}
        if isinstance(choice, str | Function) or callable(choice):
            raise SetupError(
                'tool_choice must be "none", "auto", "required" or one of the tools; '
                f"received {choice!r}."
            )
        return choice


def parse_limits(limits: Limits | Mapping[str, Any]) -> Limits:
    """Returns `limits` as a Limits. Raises SetupError for an unknown key or an invalid value."""
    if isinstance(limits, Limits):
        limits = msgspec.structs.asdict(limits)  # The Limits constructor does not validate values.
    if not isinstance(limits, Mapping):
        raise SetupError(f"`limits` must be a Limits or a mapping; received {limits!r}.")
    return parse_settings(dict(limits), Limits, "limits")


def parse_prompt(prompt: Prompt) -> list[Message]:
    """Accepts text, or any mix of Chat Completions messages and a transcript's messages."""
    if type(prompt) is str and prompt and prompt.isascii():
        # This skips the request parser. Other text may contain surrogates, which it rejects.
        return [Message("user", [Text(prompt)])]
    entries = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(entries, Iterable) or isinstance(entries, Mapping | bytes):
        raise RequestError(
            f"The prompt must be a str or a list of messages; received {type(prompt).__name__}.",
            param="messages",
        )
    messages: list[Any] = []
    for is_parsed, group in itertools.groupby(entries, lambda entry: isinstance(entry, Message)):
        if is_parsed:
            messages.extend(group)
        else:
            messages.extend(_parse_chat_request({"messages": list(group)}).messages)
    if not messages:
        raise RequestError("The prompt must contain at least one message.", param="messages")
    return messages


def _check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise SetupError(f"{name} must be an integer >= 1; received {value!r}.")


def _check_timeout(timeout: object) -> None:
    if timeout is None:
        return
    if (
        isinstance(timeout, bool)
        or not isinstance(timeout, int | float)
        or not 0 < timeout <= threading.TIMEOUT_MAX
    ):
        raise SetupError(
            f"tool_timeout must be a finite number of seconds > 0, or None; received {timeout!r}."
        )


def _build_functions(tools: Tools) -> dict[str, Function]:
    if not isinstance(tools, Iterable) or isinstance(tools, str | Mapping):
        raise SetupError(f"tools must be a list of functions; received {type(tools).__name__}.")
    functions: dict[str, Function] = {}
    for tool in tools:
        function = tool if isinstance(tool, Function) else Function(tool)
        if function.tool.name in functions:
            raise SetupError(f"Two tools are named {function.tool.name!r}.")
        functions[function.tool.name] = function
    return functions


def _build_request(fields: dict[str, Any]) -> Request:
    """Returns the request that each round copies."""
    for name, value in fields.items():
        if name in ("model", "messages"):
            raise SetupError(f"`{name}` is not an option of a run.")
        _check_json_value(name, value)
    request = _parse_chat_request(fields | {"messages": _PLACEHOLDER_MESSAGES})
    _reject_unknown_fields(request)
    return request.copy_with(raw=None)


def _check_json_value(name: str, value: Any) -> None:
    try:
        # msgspec alone would encode NaN as null, which selects the field's default.
        json.dumps(msgspec.to_builtins(value), allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        pass
    else:
        return

    # If the name is unknown too, that is the more useful error.
    try:
        probe = _parse_chat_request({name: "probe", "messages": _PLACEHOLDER_MESSAGES})
    except RequestError:
        pass  # The field exists, and does not accept a string.
    else:
        _reject_unknown_fields(probe)
    message = f"`{name}` must be a JSON value; received {value!r:.200}."
    if name == "response_format":
        message += ' Use {"type": "json_schema", "json_schema": {"name": NAME, "schema": SCHEMA}}.'
    raise RequestError(message, param=name)


def _reject_unknown_fields(request: Request) -> None:
    unsupported = request.unsupported
    unknown_fields = [*unsupported.ignored, *unsupported.required, *unsupported.provider_tools]
    if unknown_fields:
        raise SetupError(f"ToolLoop has no option `{unknown_fields[0]}`.")


def _parse_chat_request(fields: dict[str, Any]) -> Request:
    try:
        body = msgspec.json.encode(fields)
    except (TypeError, UnicodeError, RecursionError) as error:  # Options are already checked.
        message = f"The prompt cannot be serialized as JSON: {error}."
        raise RequestError(message, param="messages") from None
    return DIALECTS["chat"].decode_request(body)
