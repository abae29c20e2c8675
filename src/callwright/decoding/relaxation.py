"""Removes enum, const and pattern from schemas, to detect the tokens that they mask."""

from typing import Any

import msgspec
from msgspec.structs import replace

from callwright.conversation import Schema, Tool
from callwright.policy import ToolPolicy
from callwright.schema.references import iter_subschemas
from callwright.schema.validation import encode_schema

VALUE_KEYWORDS = ("enum", "const", "pattern")

_ENCODED_KEYWORDS = [f'"{keyword}"'.encode() for keyword in VALUE_KEYWORDS]
# These select or exclude instead of describing the value, so relaxing them could reject more.
_CONDITION_KEYWORDS = frozenset(("not", "if", "contains", "propertyNames"))
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def relax_policy(policy: ToolPolicy) -> ToolPolicy | None:
    """Return a copy with every schema relaxed, or None if none has one of VALUE_KEYWORDS."""
    callable_tools = [_relax_tool(tool) for tool in policy.callable_tools]
    response_format = policy.response_format
    if response_format:
        schema = _relax_schema(response_format.schema)
        if schema is not None:
            response_format = replace(response_format, schema=schema)
    if callable_tools == policy.callable_tools and response_format is policy.response_format:
        return None
    tools_by_name = {tool.name: tool for tool in callable_tools}
    return replace(
        policy,
        tools=[tools_by_name.get(tool.name, tool) for tool in policy.tools],
        callable_tools=callable_tools,
        response_format=response_format,
    )


def _relax_tool(tool: Tool) -> Tool:
    parameters = _relax_schema(tool.parameters)
    return tool if parameters is None else replace(tool, parameters=parameters)


def _relax_schema(schema: Schema | None) -> Schema | None:
    """Return a relaxed deep copy, or None if there is nothing to remove."""
    encoded = encode_schema(schema) if schema else b""
    if not any(keyword in encoded for keyword in _ENCODED_KEYWORDS):
        return None
    root: Schema = msgspec.json.decode(encoded)
    is_changed = False
    pending = [root]
    while pending:
        node = pending.pop()
        if any(keyword in node for keyword in VALUE_KEYWORDS):
            is_changed = True
            _remove_value_keywords(node)
        pending += [child for key, child in iter_subschemas(node) if key not in _CONDITION_KEYWORDS]
    return root if is_changed else None


def _remove_value_keywords(node: Schema) -> None:
    """Keep the members' types, which determine how a format writes the value."""
    members: Any = [node["const"]] if "const" in node else node.get("enum")
    for keyword in VALUE_KEYWORDS:
        node.pop(keyword, None)
    if members and isinstance(members, list) and "type" not in node:
        node["type"] = sorted({_JSON_TYPES[type(member)] for member in members})
