"""Reads `tools`, `tool_choice` and `response_format` in any dialect's or MCP's representation.

The library's entry points pass their arguments here directly. The request decoders first check that
a value is valid in their own dialect. An unrecognized value raises RequestError.
"""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from callwright.conversation import (
    CUSTOM_PARAMETERS,
    CustomInput,
    ResponseFormat,
    Schema,
    Tool,
    ToolChoice,
)
from callwright.errors import RequestError


class HasTool(Protocol):
    """An object that has its tool definition as an attribute, such as `Function`."""

    tool: Tool


type ToolDefinition = Tool | Mapping[str, Any] | HasTool
type ToolDefinitions = Sequence[ToolDefinition]

# The keys under which OpenAI, Anthropic and MCP put a tool's schema.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
# The other keys of a tool whose values may be containers. They do not describe its arguments.
_METADATA_KEYS = frozenset(
    {"function", "custom", "format", "description", "cache_control", "prompt_cache_breakpoint"}
    | {"allowed_callers", "input_examples", "output_schema", "outputSchema", "metadata"}
    | {"annotations", "execution", "icons", "meta", "_meta"}
)
_CLIENT_TOOL_TYPES = (None, "function", "custom")
_DEFAULT_NAMESPACE = "functions"
_RESPONSE_FORMAT_KEYS = {"type", "name", "description", "strict", "schema", "json_schema"}


# Tool lists


def read_tools(tools: ToolDefinitions | None) -> list[Tool]:
    """Read every tool that a model can call. Provider tools are omitted."""
    return [read_tool_entry(entry) for entry in iterate_tools(check_tool_list(tools))]


def read_tool(tool: ToolDefinition) -> Tool:
    """Read one function or custom tool."""
    tools = read_tools([tool])
    if len(tools) != 1:
        message = f"Expected one function or custom tool; received {reprlib.repr(tool)}."
        raise RequestError(message, param="tools")
    return tools[0]


def check_tool_list(tools: ToolDefinitions | None) -> ToolDefinitions:
    """Check the type of `tools` without reading its entries, so that the cost is constant."""
    if type(tools) is list:
        return tools
    if tools is None:
        return ()
    if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable):
        message = f"tools must be a list of tools; received a {type(tools).__name__}."
        raise RequestError(message, param="tools")
    return tuple(tools)


def check_tool_count(tool_count: int, max_count: int) -> None:
    if tool_count > max_count:
        message = f"tools has {tool_count} entries, and the limit is {max_count} (limits.tools)."
        raise RequestError(message, param="tools")


def check_tool_names(tools: Iterable[Tool]) -> set[str]:
    """Return the names of `tools`. Raises RequestError for an empty or duplicate name."""
    names: set[str] = set()
    for tool in tools:
        if not tool.name:
            raise RequestError("Every entry in tools needs a name; received ''.", param="tools")
        if tool.name in names:
            raise RequestError(f"tools declares {tool.name[:200]!r} twice.", param="tools")
        names.add(tool.name)
    return names


def iterate_tools(tools: Iterable[object]) -> Iterator[Tool | Mapping[str, Any]]:
    """Yield the arguments for `read_tool_entry`, so that a caller can read only those it needs.

    Namespaces are expanded, and provider tools are omitted.
    """
    for entry in tools:
        if (type(entry) is dict and entry.get("type") == "function") or isinstance(entry, Tool):
            yield entry
        elif not isinstance(entry, Mapping):
            yield _unwrap_tool(entry)
        elif entry.get("type") in _CLIENT_TOOL_TYPES:
            yield entry
        elif entry["type"] == "namespace":
            yield from _read_namespace(entry)
        elif function := convert_client_tool_search(entry):
            yield function
        else:
            _check_provider_tool(entry)


def convert_client_tool_search(entry: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a client-executed `tool_search` as a function. Return None for any other tool."""
    if entry.get("type") != "tool_search" or entry.get("execution") != "client":
        return None
    function = {**entry, "type": "function", "name": "tool_search"}
    del function["execution"]
    return function


def _unwrap_tool(entry: object) -> Tool:
    tool = getattr(entry, "tool", None)
    if isinstance(tool, Tool):
        return tool
    message = f"A tool must be a dict, a Tool or a Function; received {reprlib.repr(entry)}."
    if callable(entry):
        message += " Pass callwright.Function(function) to derive a schema from its signature."
    raise RequestError(message, param="tools")


def _check_provider_tool(entry: Mapping[str, Any]) -> None:
    """Reject a function with a misspelled `type`, which would otherwise be omitted silently."""
    has_schema = "name" in entry and any(key in entry for key in _SCHEMA_KEYS)
    if has_schema or "function" in entry or "properties" in entry:
        message = f'A tool with a schema must have type "function"; received {entry["type"]!r}.'
        raise RequestError(message, param="tools")


# Namespaces


def qualify_tool_name(namespace: str | None, name: str) -> str:
    """Return the name that the member `name` of `namespace` has in the neutral model."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def qualify_tools(members: list[Tool], namespace: str, description: str | None) -> list[Tool]:
    """Return copies of `members` that have their qualified names."""
    tools = []
    for member in members:
        name = qualify_tool_name(namespace, member.name)
        tools.append(replace(member, name=name, namespace=(namespace, member.name)))
    # The members are rendered together, so only the first needs the namespace's description.
    if tools and description:
        tools[0].description = f"{description}\n\n{tools[0].description}".rstrip()
    return tools


def qualify_tool_choice(choice: ToolChoice, tools: list[Tool]) -> ToolChoice:
    """Replace each unqualified name in `choice` by the namespace members that have that name.

    The Responses API has no field for a namespace in `tool_choice`. A tool outside any namespace
    takes precedence over members with the same name.
    """
    if choice.names is None:
        return choice
    matches: dict[str, list[str]] = {}
    for tool in tools:
        if tool.namespace:
            _, member_name = tool.namespace
            matches.setdefault(member_name, []).append(tool.name)
    matches |= {tool.name: [tool.name] for tool in tools}
    names: list[str] = []
    for name in dict.fromkeys(choice.names):
        names += matches.get(name, [name])
    return ToolChoice(choice.mode, tuple(names), choice.is_named and len(names) == 1)


def _read_namespace(entry: Mapping[str, Any]) -> list[Tool]:
    namespace = entry.get("name")
    members = entry.get("tools")
    if not isinstance(namespace, str) or not isinstance(members, list):
        message = f"A namespace needs a name and a list of tools; received {reprlib.repr(entry)}."
        raise RequestError(message, param="tools")
    for member in members:
        if isinstance(member, Mapping) and member.get("type") == "namespace":
            raise RequestError(f"Namespace {namespace!r} contains a namespace.", param="tools")
    return qualify_tools(read_tools(members), namespace, entry.get("description"))


# Single tools


def read_tool_entry(entry: Tool | Mapping[str, Any]) -> Tool:
    """Read one value that `iterate_tools` yields."""
    if isinstance(entry, Tool):
        return entry
    fields = _get_tool_fields(entry)
    schema = _find_schema(fields, entry)
    # In the Messages API, the type "custom" with a schema is an ordinary function.
    has_custom_type = entry.get("type") == "custom" or fields is entry.get("custom")
    if has_custom_type and schema is None:
        return build_custom_tool(fields)
    return build_function_tool(fields, schema, _read_strict(fields, entry, "tools"))


def get_tool_name(entry: Tool | Mapping[str, Any]) -> str:
    """Return the name of `entry` without the cost of `read_tool_entry`."""
    if isinstance(entry, Tool):
        return entry.name
    name: str = _get_tool_fields(entry)["name"]
    return name


def build_function_tool(
    fields: Mapping[str, Any], schema: Schema | None, strict: bool | None
) -> Tool:
    """Build a function from `fields`, the object that has its name and description."""
    strict = resolve_schema_strict(strict, schema)
    return Tool(fields["name"], fields.get("description") or "", schema or {}, strict)


def build_custom_tool(fields: Mapping[str, Any]) -> Tool:
    """Build a custom tool from `fields`, the object that has its name, description and format."""
    description = fields.get("description") or ""
    return Tool(fields["name"], description, CUSTOM_PARAMETERS, custom=_read_custom_input(fields))


def resolve_schema_strict(strict: bool | None, schema: Mapping[str, Any] | None) -> bool | None:
    """Return `strict`, or True if it is omitted and the root of `schema` has `strict: true`."""
    if strict is None and schema and schema.get("strict") is True:
        return True
    return strict


def _get_tool_fields(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the object that has the tool's name. Only Chat Completions nests it in `entry`."""
    try:
        fields: Mapping[str, Any] = entry.get("function") or entry.get("custom") or entry
        if isinstance(fields.get("name"), str):
            return fields
    except AttributeError:
        pass
    raise RequestError(f"Every tool needs a name; received {reprlib.repr(entry)}.", param="tools")


def _find_schema(fields: Mapping[str, Any], entry: Mapping[str, Any]) -> Schema | None:
    """Return the schema in `fields` or in the enclosing `entry`, or None if neither has one."""
    tool_name = fields["name"]
    objects = (fields,) if fields is entry else (fields, entry)
    schema: Schema | None = None
    for current in objects:
        for key in _SCHEMA_KEYS:
            if key not in current or current[key] is None:
                continue
            value = current[key]
            if not isinstance(value, dict):
                reason = f"must be a dict; received a {type(value).__name__}"
                raise RequestError(f"`{key}` of tool {tool_name!r} {reason}.", param="tools")
            if schema and value and value != schema:
                message = f"Tool {tool_name!r} has two different schemas. Remove `{key}`."
                raise RequestError(message, param="tools")
            schema = schema or value
    if not schema:
        for current in objects:
            _reject_unknown_schema_key(current, tool_name)
    return schema


def _reject_unknown_schema_key(fields: Mapping[str, Any], tool_name: str) -> None:
    for key, value in fields.items():
        if key in _METADATA_KEYS or not value:
            continue
        is_json_text = isinstance(value, str) and value.lstrip().startswith("{")
        if is_json_text or isinstance(value, Mapping | list | type):
            message = (
                f"Tool {tool_name!r} has the unknown key `{key}` and no schema. "
                "Put its schema in `parameters`, `input_schema` or `inputSchema`."
            )
            raise RequestError(message, param="tools")


def _read_strict(inner: Mapping[str, Any], outer: Mapping[str, Any], param: str) -> bool | None:
    """Read `strict` from both objects, because callers often put it one level too high."""
    strict: bool | None = None
    for value in (inner.get("strict"), outer.get("strict")):
        if value is None:
            continue
        if not isinstance(value, bool):
            message = f"`strict` in {param} must be a boolean; received {reprlib.repr(value)}."
            raise RequestError(message, param=param)
        strict = strict or value
    return strict


def _read_custom_input(fields: Mapping[str, Any]) -> CustomInput:
    input_format = fields.get("format") or {"type": "text"}
    if isinstance(input_format, Mapping):
        input_format = input_format.get("grammar") or input_format
    match input_format:
        case {"syntax": "lark" | "regex" as syntax, "definition": str(definition)}:
            return CustomInput(syntax, definition)
        case {"type": "text"}:
            return CustomInput()
    message = (
        f"The format of tool {fields['name']!r} must be text, a lark grammar or a regex; "
        f"received {reprlib.repr(input_format)}."
    )
    raise RequestError(message, param="tools")


# tool_choice


def read_tool_choice(
    tool_choice: ToolChoice | str | Mapping[str, Any] | None, *, allow_provider_tools: bool = False
) -> ToolChoice:
    """Read `tool_choice`.

    With `allow_provider_tools`, a provider tool is selected by its type. Otherwise it is omitted
    from `allowed_tools`, and naming it is an error.
    """
    match tool_choice:
        case ToolChoice():
            return tool_choice
        case None:
            return ToolChoice()
        case "none" | "auto" | "required":
            return ToolChoice(tool_choice)
        case {"type": "none" | "auto" as mode}:
            return ToolChoice(mode)
        case {"type": "any"}:
            return ToolChoice("required")
        case {"type": "mcp"} if allow_provider_tools:
            # An `allowed_tools` key here lists the server's tools, and only the provider reads it.
            return ToolChoice("required", ("mcp",), is_named=True)
        case {"allowed_tools": allowed_tools}:
            return _read_allowed_tools(allowed_tools, allow_provider_tools)
        case {"type": "allowed_tools"}:
            return _read_allowed_tools(tool_choice, allow_provider_tools)
        case Mapping():
            name = _find_selected_name(tool_choice, allow_provider_tools)
            if name is not None:
                return ToolChoice("required", (name,), is_named=True)
    expected = '"none", "auto", "required", a named function or custom tool, or allowed_tools'
    message = f"tool_choice must be {expected}; received {reprlib.repr(tool_choice)}."
    raise RequestError(message, param="tool_choice")


def disables_parallel_calls(tool_choice: object) -> bool:
    """Read `disable_parallel_tool_use`, which the Messages API puts inside `tool_choice`."""
    return isinstance(tool_choice, Mapping) and bool(tool_choice.get("disable_parallel_tool_use"))


def _find_selected_name(entry: Mapping[str, Any], allow_provider_tools: bool) -> str | None:
    """Return the name of the tool that `entry` selects, or None if it selects none."""
    tool_type = entry.get("type")
    if tool_type == "tool_search":
        return "tool_search"
    if tool_type not in (*_CLIENT_TOOL_TYPES, "tool"):
        return str(tool_type) if allow_provider_tools else None

    names = set()
    for fields in (entry, entry.get("function"), entry.get("custom")):
        if isinstance(fields, Mapping) and isinstance(fields.get("name"), str):
            names.add(fields["name"])
    if len(names) > 1:
        message = f"tool_choice must name one tool; received {reprlib.repr(sorted(names))}."
        raise RequestError(message, param="tool_choice")
    if not names:
        return None
    namespace = entry.get("namespace")
    return qualify_tool_name(namespace if isinstance(namespace, str) else None, names.pop())


def _read_allowed_tools(allowed_tools: object, allow_provider_tools: bool) -> ToolChoice:
    match allowed_tools:
        case {"mode": "auto" | "required" as mode, "tools": [*entries]}:
            names: list[str] = []
            for entry in entries:
                names += _read_allowed_names(entry, allow_provider_tools)
            return ToolChoice(mode, tuple(names))
    message = (
        'allowed_tools needs a mode of "auto" or "required", and a list of tools; '
        f"received {reprlib.repr(allowed_tools)}."
    )
    raise RequestError(message, param="tool_choice")


def _read_allowed_names(entry: ToolDefinition, allow_provider_tools: bool) -> list[str]:
    """Read one entry of `allowed_tools`, which is a reference to a tool or a full definition."""
    if isinstance(entry, Mapping):
        name = _find_selected_name(entry, allow_provider_tools)
        if name is not None:
            return [name]
    return [tool.name for tool in read_tools([entry])]


# response_format


def read_response_format(value: ResponseFormat | Mapping[str, Any] | None) -> ResponseFormat | None:
    """Read `response_format`. Returns None for plain text."""
    # The Responses API's `text` and the Messages API's `output_config` wrap the format.
    if isinstance(value, Mapping) and "type" not in value:
        value = value.get("format", value)
    match value:
        case None | ResponseFormat():
            return value
        case {"type": "text"}:
            return None
        case {"type": "json_schema" | "json_object"}:
            return _read_json_format(value)
    expected = '"text", "json_object" or "json_schema"'
    message = f"response_format must have type {expected}; received {reprlib.repr(value)}."
    raise RequestError(message, param="response_format")


def _read_json_format(value: Mapping[str, Any]) -> ResponseFormat:
    nested_fields = value.get("json_schema") or {}
    if not isinstance(nested_fields, Mapping):
        message = "response_format.json_schema must be a dict with a `schema` key."
        raise RequestError(message, param="response_format")
    fields = {**value, **nested_fields}
    schema = fields.get("schema")
    strict = _read_strict(nested_fields, value, "response_format")
    if schema is None:
        lacks_definition = value["type"] == "json_schema" and not nested_fields
        if strict or lacks_definition or fields.keys() - _RESPONSE_FORMAT_KEYS:
            message = "response_format needs its JSON Schema in `json_schema.schema` or `schema`."
            raise RequestError(message, param="response_format")
        return ResponseFormat()
    if not isinstance(schema, Mapping):
        received = type(schema).__name__
        message = f"The schema of response_format must be a dict; received a {received}."
        raise RequestError(message, param="response_format")
    # The Messages API's format has only these two keys, and is always enforced.
    if value.keys() == {"type", "schema"} and value["type"] == "json_schema":
        strict = True
    return ResponseFormat(dict(schema), resolve_schema_strict(strict, schema))
