"""Matches the output items of provider-defined tools to the tools that a request allows."""

import functools
import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from callwright.conversation import Json, Request, UnsupportedFields
from callwright.dialects.responses.items import TOOL_SEARCH
from callwright.events import BuiltinCall
from callwright.jsontext import decode_lossless, iter_objects

_MCP_APPROVAL = "mcp_approval_request"
_CLIENT_CALL_TYPES = (
    "apply_patch_call",
    "computer_call",
    "local_shell_call",
    "shell_call",
    _MCP_APPROVAL,
)
_PROVIDER_CALL_TYPES = (
    "clock_call",
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_call",
    "tool_search_call",
    "web_search_call",
)
# For other items, the tool's type is the item's type without `_call`.
_TOOL_TYPE_BY_ITEM_TYPE = {_MCP_APPROVAL: "mcp", "video_metadata_call": "video_read"}
_VERSION_SUFFIX = re.compile(r"(_use)?(_preview)?(_v?\d[\d_]{0,15})?\Z")


class _ItemHeader(Struct, gc=False):
    """The fields that classify an item. An unknown item type may give them any JSON type."""

    type: str = ""
    call_id: Any = None
    execution: Any = None
    server_label: Any = None
    name: Any = None


_decode_header = msgspec.json.Decoder(_ItemHeader).decode


class BuiltinCallClassifier:
    """Classifies the output items of the response to one request."""

    def __init__(self, request: Request) -> None:
        self._request = request
        # A request of another dialect reaches the upstream without provider-defined tools.
        is_same_dialect = request.raw is not None and request.raw.dialect == "responses"
        self._declarations = request.unsupported if is_same_dialect else UnsupportedFields()

    def classify_item(self, raw_item: Raw) -> BuiltinCall | None:
        """Return the call that an item makes to a provider-defined tool, or None."""
        item = _decode_header(raw_item)
        if not _is_call(item):
            return None
        tool_type = _get_tool_type(item.type)
        allowed_names = self._request.tool_choice.names if self._request.tool_choice else None
        matching_tools = {
            name for name in self._declarations.provider_tools if _is_version_of(name, tool_type)
        }
        is_declared = bool(matching_tools)
        is_allowed = allowed_names is None or not matching_tools.isdisjoint(allowed_names)
        if item.type == _MCP_APPROVAL:
            is_declared = is_declared and _contains_mcp_tool(self._declared_mcp_servers, item)
            is_allowed = allowed_names is None or _contains_mcp_tool(self._chosen_mcp_tools, item)
        is_client_type = item.type in _CLIENT_CALL_TYPES or item.execution == "client"
        is_provider_type = item.type in _PROVIDER_CALL_TYPES or item.execution == "server"
        return BuiltinCall(
            item.type,
            is_client_executed=is_client_type or not is_provider_type,
            is_declared=is_declared or self._declarations.has_unlisted_tools,
            is_allowed=is_allowed,
            may_be_provider_call=not is_client_type and self._may_be_provider_call(item),
        )

    def allows_client_search(self) -> bool:
        """Return whether the request declares a `tool_search` that the client executes."""
        is_declared = any(tool.builtin == TOOL_SEARCH for tool in self._request.tools)
        return is_declared or self._declarations.has_unlisted_tools

    def _may_be_provider_call(self, item: _ItemHeader) -> bool:
        """Return whether `item` can belong to a new provider tool that it is not named after."""
        # A client sends a result under `call_id`, and an approval under the item's `id`.
        if item.call_id is not None or not item.type.endswith("_call"):
            return False
        return not all(map(_is_known_tool, self._declarations.provider_tools))

    @functools.cached_property
    def _declared_mcp_servers(self) -> list[Json]:
        return self._find_mcp_entries("tools") + self._find_mcp_entries("input")

    @functools.cached_property
    def _chosen_mcp_tools(self) -> list[Json]:
        return self._find_mcp_entries("tool_choice")

    def _find_mcp_entries(self, field: str) -> list[Json]:
        source = self._request.raw
        if source is None or field not in source.fields:
            return []
        entries = iter_objects(decode_lossless(source.fields[field]))
        return [entry for entry in entries if entry.get("type") == "mcp"]


def _is_call(item: _ItemHeader) -> bool:
    if item.type.endswith(("_call", "_approval_request")):
        return True
    # The provider executes a `program`, whose calls to the client's tools are separate items.
    is_result = item.type.endswith(("_output", "_result"))
    return item.call_id is not None and not is_result and item.type != "program"


def _get_tool_type(item_type: str) -> str:
    return _TOOL_TYPE_BY_ITEM_TYPE.get(item_type) or item_type.removesuffix("_call")


def _is_known_tool(declared_type: str) -> bool:
    item_types = (*_CLIENT_CALL_TYPES, *_PROVIDER_CALL_TYPES, *_TOOL_TYPE_BY_ITEM_TYPE)
    return any(_is_version_of(declared_type, _get_tool_type(name)) for name in item_types)


def _is_version_of(declared_type: str, tool_type: str) -> bool:
    """Return whether `declared_type` is a version of `tool_type`, as `computer_use_preview` is."""
    if not declared_type.startswith(tool_type):
        return False
    return _VERSION_SUFFIX.match(declared_type, len(tool_type)) is not None


def _contains_mcp_tool(entries: list[Json], item: _ItemHeader) -> bool:
    return any(
        entry.get("server_label") in (None, item.server_label)
        and entry.get("name") in (None, item.name)
        for entry in entries
    )
