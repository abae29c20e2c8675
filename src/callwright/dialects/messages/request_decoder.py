"""Converts a client's Messages request to the neutral `Request`."""

from typing import override

import msgspec

from callwright.conversation import (
    Call,
    Content,
    File,
    Image,
    Json,
    Part,
    ProviderData,
    Reasoning,
    Request,
    ResponseFormat,
    SamplingParams,
    Text,
    ThinkingConfig,
    Tool,
    ToolChoice,
    ToolResult,
)
from callwright.dialects.messages import protocol
from callwright.dialects.misplaced_fields import GRAMMAR_KEYS, SCHEMA_KEYS, reject_keys
from callwright.dialects.request_decoder import (
    RequestDecoder,
    ToolRegistry,
    build_field_error,
    build_missing_field_error,
)
from callwright.dialects.signatures import is_encoded_signature
from callwright.tools import build_function_tool, read_tool_choice

_STANDARD_TOOL_KEYS = frozenset({"type", "name", "description", "input_schema", "strict"})


class MessagesRequestDecoder(RequestDecoder):
    exact_field = "messages"  # The arguments of its calls are JSON objects, and not strings.
    policy_fields = "tools, tool_choice (with disable_parallel_tool_use) and output_config.format"

    @override
    def decode_request(self) -> Request:
        body = self._convert_body(protocol.MessagesRequestBody)
        self._registry = ToolRegistry(self._decode_tools(body.tools or []))
        self._check_unsupported_fields(body)
        self._decode_history(body)
        if any("tool_search" in name for name in self._provider_tools):
            self._registry.load_deferred_tools()

        output_fields = body.output_config or {}
        output = self._convert_value(output_fields, protocol.OutputConfigParam, "output_config")
        output_format = output.format or body.output_format
        request = Request(
            prefill=True,
            tools=self._registry.list_tools(),
            tool_choice=self._decode_tool_choice(body.tool_choice),
            parallel_tool_calls=_decode_parallel_tool_calls(body.tool_choice),
            response_format=self._decode_response_format(output_format, output_fields),
            sampling=SamplingParams(
                max_tokens=body.max_tokens,
                temperature=body.temperature,
                top_p=body.top_p,
                top_k=body.top_k,
                stop=[stop for stop in body.stop_sequences or () if stop],
            ),
            thinking=self._decode_thinking(body.thinking, output.effort),
            cache=body.cache_control,
        )
        return self._add_common_fields(request, body)

    def _check_unsupported_fields(self, body: protocol.MessagesRequestBody) -> None:
        if body.mcp_servers:
            self._provider_tools.append("mcp_servers")
        if body.max_tokens == 0:
            self._require_relay("max_tokens")
        if body.thread:
            self._require_relay("thread")

    def _decode_tools(self, entries: list[Json]) -> list[Tool]:
        tools = []
        for index, entry in enumerate(entries):
            if tool := self._decode_tool(entry, f"tools[{index}]"):
                tools.append(tool)
        return tools

    def _decode_tool(self, entry: Json, path: str) -> Tool | None:
        """Decode a client-defined tool. Record a provider tool, and return None for it."""
        tool_type = entry.get("type")
        if tool_type == "function":
            reason = 'a tool in this API has a name and an input_schema; received "function"'
            raise build_field_error(f"{path}.type", reason)
        if tool_type not in (None, "custom"):
            self._provider_tools.append(str(entry.get("name") or tool_type))
            if "name" not in entry and tool_type != "mcp_toolset":
                self._has_unlisted_tools = True
            return None

        spec = self._convert_value(entry, protocol.MessagesToolParam, path)
        if not _STANDARD_TOOL_KEYS.issuperset(entry):
            self._misplaced.check_policy_fields(entry, ("strict",), path)
            reject_keys(entry, GRAMMAR_KEYS, path, f"{path}.input_schema")
            if not spec.input_schema:
                reject_keys(entry, SCHEMA_KEYS, path, f"{path}.input_schema")
        tool = build_function_tool(entry, spec.input_schema, spec.strict)
        if tool.strict and not spec.strict:
            self._misplaced.report_misplaced_strict()
        tool.deferred = bool(spec.defer_loading)
        tool.cache = spec.cache_control
        return tool

    def _decode_tool_choice(self, choice: protocol.ToolChoiceParam | None) -> ToolChoice | None:
        if choice is None:
            return None
        fields = self._fields["tool_choice"]
        self._misplaced.check_policy_fields(fields, ("disable_parallel_tool_use",), "tool_choice")
        reject_keys(fields, ("tools",), "tool_choice", "tools")
        if choice.type in ("auto", "any"):
            reject_keys(fields, ("name",), "tool_choice", 'the type "tool"')
        if choice.type == "tool" and choice.name is None:
            raise build_missing_field_error("tool_choice.name")
        return read_tool_choice({"type": choice.type, "name": choice.name})

    def _decode_response_format(
        self, output_format: protocol.OutputFormatParam | None, output_fields: Json
    ) -> ResponseFormat | None:
        # A format is always strict in this dialect, so a misplaced `strict` changes nothing.
        self._misplaced.check_policy_fields(output_fields, ("strict",), "output_config")
        if output_format is None:
            reject_keys(output_fields, SCHEMA_KEYS, "output_config", "output_config.format")
            return None
        return ResponseFormat(output_format.schema, strict=True)

    def _decode_thinking(self, value: Json | None, effort: str | None) -> ThinkingConfig:
        if value is None:
            return ThinkingConfig(effort=effort)
        thinking = self._convert_value(value, protocol.ThinkingParam, "thinking")
        is_enabled = thinking.type != "disabled"
        return ThinkingConfig(enabled=is_enabled, effort=effort, budget=thinking.budget_tokens)

    def _decode_history(self, body: protocol.MessagesRequestBody) -> None:
        if system_content := self._decode_content(body.system, "system"):
            self._append_parts("system", [*system_content])
        self._record_unknown_fields(self._fields["messages"], protocol.MessageParam, "messages[]")
        for index, message in enumerate(body.messages):
            self._decode_message(message, f"messages[{index}]")

    def _decode_message(self, message: protocol.MessageParam, message_path: str) -> None:
        if isinstance(message.content, str):
            self._append_parts(message.role, [Text(message.content)])
            return
        parts: list[Part] = []
        for index, block in enumerate(message.content):
            path = f"{message_path}.content[{index}]"
            match block.get("type"):
                case "tool_result" if message.role == "user":
                    # Results precede the message's other blocks, which are appended at the end.
                    self._append_parts("tool", [self._decode_result(block, path)])
                case "tool_use" if message.role == "assistant":
                    parts.append(self._decode_call(block, path))
                case "thinking" | "redacted_thinking" if message.role == "assistant":
                    parts.append(self._decode_reasoning(block, path))
                case "tool_addition" | "tool_removal":
                    self._apply_tool_change(block, path)
                case _:
                    parts += self._decode_content_block(block, path)
        if parts or not message.content:
            self._append_parts(message.role, parts)

    def _decode_call(self, block: Json, path: str) -> Call:
        tool_use = self._convert_value(block, protocol.ToolUseBlockParam, path)
        arguments = msgspec.json.encode(tool_use.input).decode()
        return Call(tool_use.id, tool_use.name, arguments, tool_use.cache_control)

    def _decode_result(self, block: Json, path: str) -> ToolResult:
        result = self._convert_value(block, protocol.ToolResultBlockParam, path)
        is_error = bool(result.is_error) or result.status == "failed"
        content = self._decode_content(result.content, f"{path}.content")
        return ToolResult(result.tool_use_id, content, is_error, result.cache_control)

    def _decode_reasoning(self, block: Json, path: str) -> Reasoning:
        thinking_block = self._convert_value(block, protocol.ThinkingBlockParam, path)
        text = thinking_block.thinking
        signature = thinking_block.signature or thinking_block.data
        if not signature:
            return Reasoning(text)
        if is_encoded_signature(signature):
            return Reasoning(text, self._signatures.decode_signature(signature))
        return Reasoning(text, ProviderData("messages", block))

    def _apply_tool_change(self, block: Json, path: str) -> None:
        change = self._convert_value(block, protocol.ToolChangeBlockParam, path)
        if change.type == "tool_removal":
            self._registry.remove_tool(change.tool.name)
        elif change.tool.definition is None:
            self._registry.load_tool(change.tool.name)
        else:
            # The floats in `messages` are still serialized, and a schema needs their values.
            entry = msgspec.json.decode(msgspec.json.encode(change.tool.definition))
            if tool := self._decode_tool(entry, f"{path}.tool.definition"):
                self._registry.add_tool(tool)

    def _decode_content(self, content: str | list[Json] | None, path: str) -> list[Content]:
        if not content:
            return []
        if isinstance(content, str):
            return [Text(content)]
        parts: list[Content] = []
        for index, block in enumerate(content):
            parts += self._decode_content_block(block, f"{path}[{index}]")
        return parts

    def _decode_content_block(self, block: Json, path: str) -> list[Content]:
        match block.get("type"):
            case "text":
                text_block = self._convert_value(block, protocol.TextBlockParam, path)
                return [Text(text_block.text, text_block.cache_control)]
            case "image" | "document":
                return self._decode_media(block, path) or [ProviderData("messages", block)]
            case "search_result":
                result = self._convert_value(block, protocol.SearchResultBlockParam, path)
                heading = Text(f"{result.title} ({result.source})")
                return [heading, *self._decode_content(result.content, f"{path}.content")]
            case "tool_reference":
                reference = self._convert_value(block, protocol.ToolReferenceBlockParam, path)
                self._registry.load_tool(reference.tool_name)
                return [Text(f"The tool {reference.tool_name} is now available.")]
        return [ProviderData("messages", block)]

    def _decode_media(self, block: Json, path: str) -> list[Content]:
        """Return an empty list for a source that only the provider can read, such as a file id."""
        media = self._convert_value(block, protocol.MediaBlockParam, path)
        source = media.source
        heading = [Text(media.title)] if media.title else []
        match source.type:
            case "text":
                return [*heading, Text(source.data, media.cache_control)]
            case "content":
                return [*heading, *self._decode_content(source.content, f"{path}.source.content")]
            case "base64" | "url":
                url = source.url or f"data:{source.media_type};base64,{source.data}"
                if media.type == "image":
                    return [Image(url, cache=media.cache_control)]
                return [File(url, media.title, media.cache_control)]
        return []


def _decode_parallel_tool_calls(choice: protocol.ToolChoiceParam | None) -> bool | None:
    if choice is None or choice.disable_parallel_tool_use is None:
        return None
    return not choice.disable_parallel_tool_use
