"""Matches the content blocks of provider-defined tools to the tools that a request allows."""

from collections.abc import Sequence

from callwright.conversation import Request
from callwright.events import BuiltinCall

# The fixed names of the provider-defined tools that the client executes.
_CLIENT_TOOL_NAMES = (
    "bash",
    "computer",
    "memory",
    "str_replace_based_edit_tool",
    "str_replace_editor",
    "wait",
)
_PROVIDER_BLOCK_TYPES = ("server_tool_use", "mcp_tool_use")


def find_forbidden_call(request: Request, name: str, toolset: str | None) -> BuiltinCall | None:
    """Return the call if a `tool_use` block names a provider-defined tool that is not allowed."""
    provider_tools = _get_provider_tools(request)
    if toolset:
        is_declared = any(tool.startswith(f"{toolset}_toolset") for tool in provider_tools)
        # `tool_choice` cannot name a member, so a member with the forced name is another tool.
        is_allowed = request.tool_choice is None or request.tool_choice.names is None
        if is_declared and is_allowed:
            return None
        return BuiltinCall(
            f"{toolset}.{name}",
            is_client_executed=True,
            is_declared=is_declared,
            is_allowed=is_allowed,
        )
    if name not in _CLIENT_TOOL_NAMES or name in provider_tools:
        return None
    if any(tool.name == name for tool in request.tools):
        return None
    return BuiltinCall(name, is_client_executed=True, is_declared=False, is_allowed=False)


def classify_block(request: Request, block_type: str, name: str | None) -> BuiltinCall | None:
    """Return the call that a block other than `tool_use` makes, or None."""
    if not block_type.endswith(("_tool_use", "_call")):
        return None
    provider_tools = _get_provider_tools(request)
    allowed_names = request.tool_choice.names if request.tool_choice else None
    if block_type in _PROVIDER_BLOCK_TYPES:
        # Its name can differ from its tool's, as `bash_code_execution` does from `code_execution`.
        candidates = [tool for tool in provider_tools if tool not in _CLIENT_TOOL_NAMES]
    else:
        candidates = [tool for tool in provider_tools if tool == name]
    return BuiltinCall(
        name or block_type,
        is_client_executed=block_type not in _PROVIDER_BLOCK_TYPES,
        is_declared=bool(candidates),
        is_allowed=allowed_names is None or any(tool in allowed_names for tool in candidates),
    )


def _get_provider_tools(request: Request) -> Sequence[str]:
    """Return the provider-defined tools that the upstream received. Conversion drops them."""
    if request.raw is None or request.raw.dialect != "messages":
        return ()
    return request.unsupported.provider_tools
