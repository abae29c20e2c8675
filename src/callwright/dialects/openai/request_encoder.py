"""The request encoding that Chat Completions and Responses share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from callwright.conversation import (
    CacheControl,
    Call,
    Content,
    File,
    Image,
    Json,
    Part,
    ResponseFormat,
    Text,
    Tool,
    ToolChoice,
    ToolResult,
)
from callwright.dialects.arguments import unwrap_custom_input
from callwright.dialects.request_encoder import RequestEncoder, to_object_arguments
from callwright.schema.vendor_subsets import is_openai_strict_schema

# Thinking budgets, in tokens, from which the next higher reasoning effort is used.
_MEDIUM_EFFORT_BUDGET = 4096
_HIGH_EFFORT_BUDGET = 16384


class OpenAIRequestEncoder(RequestEncoder):
    """Encodes tools, `tool_choice`, content parts and response formats."""

    # Chat Completions nests an object's fields under the name of its type. Responses does not.
    nests_fields: ClassVar[bool]

    @abstractmethod
    def _encode_part(self, part: Text | Image | File) -> Json: ...

    def _build_entry(self, entry_type: str, fields: Json) -> Json:
        if self.nests_fields:
            return {"type": entry_type, entry_type: fields}
        return {"type": entry_type, **fields}

    def _encode_tool_policy(self) -> Json:
        """Encode `tools`, `tool_choice` and `parallel_tool_calls`."""
        request = self._request
        self._drop_cache_control(request.cache)
        if not request.tools:
            return {}
        body: Json = {"tools": [self._encode_tool(tool) for tool in request.tools]}
        if request.parallel_tool_calls is not None:
            body["parallel_tool_calls"] = request.parallel_tool_calls
        if request.tool_choice:
            body["tool_choice"] = self._encode_tool_choice(request.tool_choice)
        return body

    def _encode_tool_choice(self, choice: ToolChoice) -> str | Json:
        if not choice.names:
            return choice.mode
        references = []
        for name in choice.names:
            tool_type = "custom" if self._tools_by_name[name].custom else "function"
            references.append(self._build_entry(tool_type, {"name": self._encode_tool_name(name)}))
        if choice.is_named:
            return references[0]
        return self._build_entry("allowed_tools", {"mode": choice.mode, "tools": references})

    def _encode_tool(self, tool: Tool) -> Json:
        fields = self._encode_name_and_description(tool)
        self._drop_cache_control(tool.cache)
        if tool.custom:
            if tool.custom.syntax != "text":
                grammar = {"syntax": tool.custom.syntax, "definition": tool.custom.definition}
                fields["format"] = self._build_entry("grammar", grammar)
            return self._build_entry("custom", fields)

        fields["parameters"] = self._encode_parameters(tool)
        is_strict = bool(tool.strict) and is_openai_strict_schema(fields["parameters"])
        if tool.strict and not is_strict:
            self._report_unenforced_strict(tool)
        # The Responses API defaults `strict` to true, so it is always sent there.
        if tool.strict is not None or not self.nests_fields:
            fields["strict"] = is_strict
        return self._build_entry("function", fields)

    def _encode_response_format(self, response_format: ResponseFormat) -> Json:
        schema = response_format.schema
        if schema is None:
            return {"type": "json_object"}
        is_strict = bool(response_format.strict) and is_openai_strict_schema(schema)
        if response_format.strict and not is_strict:
            detail = "strict only checked, as the upstream would reject it"
            self._report_validated("response_format", detail)
        fields = {"name": response_format.name, "schema": schema, "strict": is_strict}
        if response_format.description:
            fields["description"] = response_format.description
        return self._build_entry("json_schema", fields)

    def _encode_reasoning_effort(self) -> str | None:
        thinking = self._request.thinking
        if thinking.enabled is False:
            return "none"
        if thinking.budget is None:
            return thinking.effort
        effort = thinking.effort or _convert_budget_to_effort(thinking.budget)
        self._report_replaced("thinking", f"the budget replaced by effort {effort}")
        return effort

    def _encode_cache_breakpoint(self, cache: CacheControl) -> Json:
        """Return the field for `cache` only if the client sent OpenAI's own breakpoint.

        Anthropic's `cache_control` is not converted, because only OpenAI's newest models accept
        breakpoints.
        """
        if cache is not None and "mode" in cache:
            return {"prompt_cache_breakpoint": cache}
        self._drop_cache_control(cache)
        return {}

    def _drop_cache_control(self, cache: CacheControl) -> None:
        if cache is not None and "mode" not in cache:
            self._report_dropped("cache_control", "dropped, as the upstream caches by itself")

    def _encode_arguments(self, call: Call) -> str:
        """A server with a chat template parses these arguments, and rejects a non-object."""
        if self._upstream.is_vendor:
            return call.arguments
        arguments = to_object_arguments(call.arguments)
        if arguments != call.arguments:
            self._report_replaced("messages", "arguments that are not an object wrapped in one")
        return arguments

    def _get_custom_input(self, call: Call) -> str | None:
        """Return the input text if `call` is to a custom tool, or None if it is to a function."""
        return unwrap_custom_input(call.arguments) if self._is_custom_call(call) else None

    def _is_custom_call(self, call: Call) -> bool:
        tool = self._tools_by_name.get(call.name)
        return tool is not None and tool.custom is not None

    def _build_result_content(self, result: ToolResult) -> list[Content]:
        """Return the content of `result`, with `is_error` as text. These APIs lack that field."""
        content = result.content
        if result.is_error:
            self._report_replaced("messages", "is_error shown in the result's text")
            first_part = content[0] if content else None
            if type(first_part) is Text:
                content = [Text(f"Error: {first_part.text}", first_part.cache), *content[1:]]
            else:
                content = [Text("Error"), *content]
        self._drop_cache_control(result.cache)
        return content

    def _encode_content(self, parts: Sequence[Part]) -> str | list[Json]:
        """Return one string if that loses nothing, because every server accepts a string."""
        plain_texts = [
            part.text
            for part in parts
            if type(part) is Text and not self._encode_cache_breakpoint(part.cache)
        ]
        if len(plain_texts) == len(parts):
            return "\n\n".join(plain_texts)
        return [
            self._encode_part(part) | self._encode_cache_breakpoint(part.cache)
            for part in parts
            if isinstance(part, Text | Image | File)
        ]


def _convert_budget_to_effort(budget: int) -> str:
    if budget < _MEDIUM_EFFORT_BUDGET:
        return "low"
    if budget < _HIGH_EFFORT_BUDGET:
        return "medium"
    return "high"
