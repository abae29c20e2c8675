"""Prompt text for the features that a chat template lacks. Callers pass escaped strings."""

import json
from collections.abc import Iterator
from typing import Any

from callwright.conversation import Call
from callwright.formats import Format

# This ends the last user message under `tool_choice: none`. Without it, a model that was given
# `describe_call_format` imitates the markup that the grammar forbids.
NO_CALLS_INSTRUCTION = "Do not use the tools now. Reply in plain words."

_IMPLIED_KEYWORDS = (("type", "object"), ("additionalProperties", False))
_GRAMMAR_LABELS = {"regex": "regular expression", "lark": "Lark grammar"}


def describe_tools(functions: list[dict[str, Any]]) -> str:
    """Describe `functions`, each of which has a name, a description and parameters.

    One line per parameter is shorter than JSON Schema, whose keywords small models tend to copy
    into their arguments.
    """
    lines = []
    for function in functions:
        lines += [line.replace("\n", "\n  ") for line in _describe_function(function)]
    return (
        "You are given a question and some tools. If none of the tools can be used for the "
        "question, point that out and do not call any.\n\nThe tools:\n" + "\n".join(lines)
    )


def _describe_function(function: dict[str, Any]) -> Iterator[str]:
    yield f"{_dump_json(function['name'])}: {function['description']}".rstrip(": ")
    remaining = dict(
        item for item in function["parameters"].items() if item not in _IMPLIED_KEYWORDS
    )
    properties = remaining.get("properties")
    required = remaining.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        del remaining["properties"]
        for name, schema in properties.items():
            yield _describe_parameter(name, schema, name in required)
        if all(isinstance(name, str) and name in properties for name in required):
            remaining.pop("required", None)
    if remaining:
        yield f"- The arguments also follow {_dump_json(remaining)}"


def _describe_parameter(name: str, schema: Any, is_required: bool) -> str:
    remaining = dict(schema) if isinstance(schema, dict) else {}
    type_name = _pop_string(remaining, "type")
    description = _pop_string(remaining, "description")
    qualifiers = [type_name, "" if is_required else "optional"]
    details = [description, _dump_json(remaining) if remaining else ""]
    line = f"- {name}"
    if any(qualifiers):
        line += f" ({', '.join(filter(None, qualifiers))})"
    if any(details):
        line += f": {' '.join(filter(None, details))}"
    return line


def _pop_string(schema: dict[str, Any], keyword: str) -> str:
    return str(schema.pop(keyword)) if isinstance(schema.get(keyword), str) else ""


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe_call_format(fmt: Format) -> str:
    example = fmt.render([Call("call00001", "tool_name", '{"parameter": "value"}')]).strip()
    return (
        f"Calls are written in exactly this form:\n{example}\n"
        "If the question cannot be answered with these tools, reply in plain words instead."
    )


def format_results(tool_names: list[str], results: list[str]) -> str:
    """Return the text of the user message that replaces tool messages."""
    lines = [f"Result of {name}: {text}" for name, text in zip(tool_names, results, strict=True)]
    if len(results) == 1:
        lines.append("Use this result to answer me, and do not repeat the call.")
    else:
        lines.append("Use these results to answer me, and do not repeat the calls.")
    return "\n".join(lines)


def format_error_result(result: str) -> str:
    return f"Error: {result}"


def format_late_system_text(text: str) -> str:
    """Return the text of the user message that replaces a mid-conversation system message."""
    return f"System note: {text}"


def describe_response_format(schema: dict[str, Any] | None, description: str) -> str:
    if schema is None:
        return "Write your final answer as one JSON object."
    text = _dump_json(schema)
    return f"Write your final answer as JSON that fits this schema:\n{text}\n{description}".rstrip()


def describe_custom_input(syntax: str, definition: str) -> str:
    """Describe the single argument of a custom tool."""
    if label := _GRAMMAR_LABELS.get(syntax):
        return f"Text that matches this {label}:\n{definition}"
    return "Free-form text."
