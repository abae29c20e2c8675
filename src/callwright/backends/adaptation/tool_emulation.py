"""Puts tools, calls and results in the prompt, for an upstream that has no tools.

`wrappers.recovery` parses the calls in the response's text.
"""

import json
import re

from msgspec import structs

from callwright.backends.adaptation.contract_rules import (
    REQUIRED_CALL_INSTRUCTION,
    SINGLE_CALL_INSTRUCTION,
    require_json_response,
)
from callwright.conversation import Call, Message, Part, Request, Text, Tool, ToolResult
from callwright.dialects.downgrade import downgrade_request
from callwright.dialects.request_encoder import build_format_instruction, to_object_arguments
from callwright.formats import Format
from callwright.policy import RequestPlan
from callwright.prompt import fallback

_FORMAT_NAME = "hermes"  # The format that the most models have seen in training.
_CALL_TAG_START = re.compile(r"<(?=/?tool_call>)")


def build_prompted_request(plan: RequestPlan) -> Request:
    """Return the request of `plan` with its tools, calls and results as text."""
    fmt = Format.named(_FORMAT_NAME)
    request, adjustments = downgrade_request(plan.request)
    plan.adjustments += adjustments
    messages = _convert_history(request.messages, fmt)
    response_format = request.response_format

    callable_names = {tool.name for tool in plan.callable_tools}
    if tools := [tool for tool in request.tools if tool.name in callable_names]:
        instructions = [_describe_tools(tools), fallback.describe_call_format(fmt)]
        if plan.tool_choice.mode == "required":
            instructions.append(REQUIRED_CALL_INSTRUCTION)
        if not plan.allows_parallel_calls:
            instructions.append(SINGLE_CALL_INSTRUCTION)
        if response_format:  # An upstream that enforced the format would prevent every call.
            instructions.append(build_format_instruction(response_format))
            require_json_response(plan)
            response_format = None
    else:
        instructions = [fallback.NO_CALLS_INSTRUCTION]
    if not messages or messages[0].role != "system":
        messages.insert(0, Message("system", []))
    messages[0].parts.append(Text("\n\n".join(instructions)))

    return request.copy_with(
        messages=messages,
        tools=[],
        tool_choice=None,
        parallel_tool_calls=None,
        response_format=response_format,
    )


def _describe_tools(tools: list[Tool]) -> str:
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in tools
    ]
    return _escape_call_tags(fallback.describe_tools(functions))


def _convert_history(messages: list[Message], fmt: Format) -> list[Message]:
    """Convert a planned history, in which a tool message has the previous message's results."""
    converted: list[Message] = []
    calls: list[Call] = []
    for message in messages:
        if message.role == "tool":
            converted.append(Message("user", _convert_results(calls, message.parts)))
            continue
        calls = [part for part in message.parts if type(part) is Call]
        parts = [_escape_part(part) for part in message.parts if type(part) is not Call]
        if calls:
            parts.append(Text(fmt.render([_escape_call(call) for call in calls])))
        if converted and converted[-1].role == message.role:
            converted[-1].parts += parts  # Many chat templates require alternating roles.
        else:
            converted.append(Message(message.role, parts))
    return converted


def _convert_results(calls: list[Call], results: list[Part]) -> list[Part]:
    texts = []
    media_parts: list[Part] = []
    for result in results:
        assert type(result) is ToolResult
        text = "\n".join(part.text for part in result.content if type(part) is Text)
        texts.append(fallback.format_error_result(text) if result.is_error else text)
        media_parts += [part for part in result.content if type(part) is not Text]
    text = fallback.format_results([call.name for call in calls], texts)
    return [Text(_escape_call_tags(text)), *media_parts]


def _escape_part(part: Part) -> Part:
    return structs.replace(part, text=_escape_call_tags(part.text)) if type(part) is Text else part


def _escape_call(call: Call) -> Call:
    """In JSON, `<` occurs only in a string, where an escape preserves the value."""
    name = _escape_call_tags(json.dumps(call.name, ensure_ascii=False)[1:-1])
    arguments = _CALL_TAG_START.sub(r"\\u003c", to_object_arguments(call.arguments))
    return Call(call.id, name, arguments)


def _escape_call_tags(text: str) -> str:
    """Keep a tag in the client's text from becoming a call, even if the model repeats it."""
    return _CALL_TAG_START.sub("&lt;", text)
