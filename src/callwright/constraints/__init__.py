"""Builds the grammar that enforces a request's tools and `tool_choice` during decoding."""

from collections.abc import Mapping
from typing import Any

import msgspec

from callwright.constraints.constraint import Constraint
from callwright.constraints.lark import readable
from callwright.conversation import ResponseFormat, Schema, ToolChoice
from callwright.formats.description import Format, resolve_format
from callwright.limits import DEFAULT_LIMITS, Limits
from callwright.policy import read_tool_policy
from callwright.schema.references import as_list, iter_subschemas
from callwright.schema.validation import encode_schema
from callwright.tools import ToolDefinition, ToolDefinitions, read_tool

__all__ = ["Constraint", "constrain", "readable", "shown_parameters"]


def constrain(
    fmt: Format | str,
    tools: ToolDefinitions | None,
    tool_choice: ToolChoice | str | Mapping[str, Any] | None = "auto",
    parallel_tool_calls: bool | None = None,
    in_reasoning: bool = False,
    *,
    response_format: ResponseFormat | Mapping[str, Any] | None = None,
    may_reason: bool = True,
    mask_bounds: bool = True,
    limits: Limits = DEFAULT_LIMITS,
) -> Constraint:
    """Build the constraint for a request, whose fields may be in the JSON form of any dialect.

    Set `in_reasoning` if the prompt has opened a reasoning block, and `may_reason=False` if it has
    closed one.

    `mask_bounds=True` puts numeric ranges, `multipleOf`, `maxLength`, `maxItems`, `uniqueItems` and
    `maxProperties` in the grammar, where the token mask can silently change a value (2500 becomes
    250 under `maximum: 500`). With False they are omitted and listed by `unenforced()`, and the
    caller must validate the output.
    """
    fmt = resolve_format(fmt)
    policy = read_tool_policy(tools, tool_choice, parallel_tool_calls, response_format, limits)
    return Constraint(fmt, policy, in_reasoning, may_reason, limits, mask_bounds=mask_bounds)


def shown_parameters(tool: ToolDefinition) -> Schema:
    """Return the tool's schema for the prompt, with its properties in the grammar's order."""
    tool = read_tool(tool)
    if tool.strict:
        return tool.parameters
    root: Schema = msgspec.json.decode(encode_schema(tool.parameters))
    pending = [root]
    while pending:
        schema = pending.pop()
        required = {key for key in as_list(schema.get("required")) if isinstance(key, str)}
        properties = schema.get("properties")
        if required and isinstance(properties, dict):
            keys = sorted(properties, key=lambda key: key not in required)
            schema["properties"] = {key: properties[key] for key in keys}
        pending += (subschema for _, subschema in iter_subschemas(schema))
    return root
