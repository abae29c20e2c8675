"""Checks the schemas and grammars of a tool policy before a back end receives them."""

from callwright.conversation import CustomInput, Request, Schema, Tool
from callwright.errors import RequestError, RequestFieldError
from callwright.limits import Limits
from callwright.policy.tool_policy import ToolPolicy
from callwright.schema import (
    SchemaBudget,
    SchemaError,
    SchemaValidator,
    check_custom_grammar,
    check_schema_depth,
    validator,
)
from callwright.schema.validation import encode_schema, serialize_schema


def has_patterns(request: Request) -> bool:
    """Return whether `request` has a grammar or a strict pattern, which can be slow to compile.

    This is for callers that have no plan yet. Afterwards, read `RequestPlan.has_patterns`.
    """
    strict_schemas = []
    for tool in request.tools:
        if tool.custom and tool.custom.definition:
            return True
        if tool.strict:
            strict_schemas.append(tool.parameters)
    response_format = request.response_format
    if response_format and response_format.strict and response_format.schema:
        strict_schemas.append(response_format.schema)
    return bool(strict_schemas) and b'"pattern' in serialize_schema({"anyOf": strict_schemas})


def check_schemas(policy: ToolPolicy, limits: Limits) -> bool:
    """Raise RequestError for an invalid schema or grammar in `policy`.

    Returns whether any grammar or strict pattern was found.
    """
    found_patterns = _check_tools(policy.tools, limits)
    response_format = policy.response_format
    if response_format and response_format.schema is not None:
        try:
            compiled = _check_schema(response_format.schema, response_format.strict, limits)
        except SchemaError as error:
            suffix = f" has an invalid schema {error.message}"
            raise RequestFieldError("The format in ", "response_format", suffix) from None
        if compiled and compiled.has_patterns:
            found_patterns = True
    return found_patterns


def _check_tools(tools: list[Tool], limits: Limits) -> bool:
    # Without `$ref`, a schema is no deeper than its JSON, whose depth is already limited. One
    # search of all non-strict schemas therefore usually replaces checking each of them.
    non_strict_schemas = [tool.parameters for tool in tools if not tool.strict]
    has_references = b'"$ref"' in serialize_schema({"anyOf": non_strict_schemas})
    budget = SchemaBudget(limits, "pattern_bytes")
    found_patterns = False
    for tool in tools:
        if tool.custom:
            budget.add_cost(_check_custom_input(tool.name, tool.custom))
            found_patterns |= bool(tool.custom.definition)
        elif tool.strict or has_references:
            compiled = _check_parameters(tool, limits)
            if compiled:
                budget.add_cost(compiled.pattern_bytes)
                found_patterns |= compiled.has_patterns
    return found_patterns


def _check_custom_input(tool_name: str, custom_input: CustomInput) -> int:
    """Return the cost of the compiled grammar toward `limits.pattern_bytes`."""
    try:
        return check_custom_grammar(custom_input)
    except SchemaError as error:
        message = f"Tool {tool_name!r} has an invalid format {error.message}"
        raise RequestError(message, param="tools") from None


def _check_parameters(tool: Tool, limits: Limits) -> SchemaValidator | None:
    try:
        compiled = _check_schema(tool.parameters, tool.strict, limits)
        if tool.strict and "object" not in tool.parameters.get("type", "object"):
            raise SchemaError('it must be "object".', "/type")
    except SchemaError as error:
        message = f"Tool {tool.name!r} has an invalid schema {error.message}"
        raise RequestError(message, param="tools") from None
    return compiled


def _check_schema(schema: Schema, strict: bool | None, limits: Limits) -> SchemaValidator | None:
    """Compile a strict schema and return its validator. Check only the depth of any other."""
    if strict:
        return validator(schema, limits)
    if b'"$ref"' in encode_schema(schema):
        check_schema_depth(schema, limits)
    return None
