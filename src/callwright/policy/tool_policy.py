"""The validated combination of `tools`, `tool_choice` and the related request fields."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from callwright.conversation import Request, ResponseFormat, Tool, ToolChoice, UnsupportedFields
from callwright.errors import RequestError
from callwright.limits import DEFAULT_LIMITS, Limits
from callwright.tools import (
    ToolDefinitions,
    check_tool_count,
    check_tool_names,
    disables_parallel_calls,
    qualify_tool_choice,
    read_response_format,
    read_tool_choice,
    read_tools,
)

_AUTO = ToolChoice("auto")
_NONE = ToolChoice("none")


class ToolPolicy(Struct, frozen=True, kw_only=True):
    """What a model may generate in one turn. The grammar and the validator both enforce it."""

    tools: list[Tool]  # Every declared tool.
    callable_tools: list[Tool]  # The tools that `choice` allows, in the order of `tools`.
    choice: ToolChoice  # Its mode is "none" if no tool is callable.
    allows_parallel_calls: bool
    response_format: ResponseFormat | None


def read_tool_policy(
    tools: ToolDefinitions | None,
    tool_choice: ToolChoice | str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool | None = None,
    response_format: ResponseFormat | Mapping[str, Any] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> ToolPolicy:
    """Build the policy from a library caller's arguments, in any dialect's representation."""
    declared_tools = read_tools(tools)
    if disables_parallel_calls(tool_choice):
        parallel_tool_calls = False
    request = Request(
        tools=declared_tools,
        tool_choice=qualify_tool_choice(read_tool_choice(tool_choice), declared_tools),
        parallel_tool_calls=parallel_tool_calls,
        response_format=read_response_format(response_format),
    )
    return build_tool_policy(request, limits)


def build_tool_policy(request: Request, limits: Limits, is_relayed: bool = False) -> ToolPolicy:
    """Validate the tool names and `tool_choice` of `request`.

    The provider's own tools are callable only if `is_relayed` is true.
    """
    tools = request.tools
    check_tool_count(len(tools) + len(request.unsupported.provider_tools), limits.tools)
    tool_names = check_tool_names(tools)
    choice = _resolve_choice(
        request.tool_choice or _AUTO, tool_names, request.unsupported, is_relayed
    )

    if choice.mode == "none":
        callable_tools = []
    elif choice.names is None:
        callable_tools = tools
    else:
        # The model must see a tool that `tool_choice` selects, even if the client deferred it.
        selected_names = set(choice.names)
        tools = [
            structs.replace(tool, deferred=False) if tool.name in selected_names else tool
            for tool in tools
        ]
        callable_tools = [tool for tool in tools if tool.name in selected_names]
    return ToolPolicy(
        tools=tools,
        callable_tools=callable_tools,
        choice=choice,
        allows_parallel_calls=request.parallel_tool_calls is not False,
        response_format=request.response_format,
    )


def _resolve_choice(
    choice: ToolChoice, tool_names: set[str], unsupported: UnsupportedFields, is_relayed: bool
) -> ToolChoice:
    """Return `choice` without duplicate names and without tools that the back end lacks."""
    provider_tools = unsupported.provider_tools
    callable_names = tool_names
    if is_relayed and provider_tools:
        callable_names = tool_names.union(provider_tools)

    if choice.names is not None:
        for name in choice.names:
            if name not in tool_names and name not in provider_tools:
                message = f"tool_choice names {name!r}, which is not among the tools."
                raise RequestError(message, param="tool_choice")
        names = tuple(name for name in dict.fromkeys(choice.names) if name in callable_names)
        choice = structs.replace(choice, names=names)
        callable_names = set(names)

    if callable_names or (is_relayed and unsupported.has_unlisted_tools):
        return choice
    if choice.mode != "required":
        return _NONE
    if provider_tools:
        reason = "only their provider has those tools"
    else:
        reason = "there are no tools to call"
    raise RequestError(f"tool_choice requires a call, but {reason}.", param="tool_choice")
