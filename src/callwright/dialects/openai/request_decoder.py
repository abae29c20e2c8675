"""The request decoding that Chat Completions and Responses share."""

import reprlib
from abc import abstractmethod
from typing import Any, ClassVar

from callwright.conversation import (
    Content,
    File,
    Image,
    Json,
    ProviderData,
    ResponseFormat,
    Text,
    ThinkingConfig,
    Tool,
    ToolChoice,
)
from callwright.dialects.misplaced_fields import GRAMMAR_KEYS, SCHEMA_KEYS, reject_keys
from callwright.dialects.openai import protocol
from callwright.dialects.request_decoder import (
    RequestDecoder,
    build_field_error,
    build_missing_field_error,
)
from callwright.tools import (
    build_custom_tool,
    build_function_tool,
    read_tool_choice,
    resolve_schema_strict,
)

_STANDARD_FUNCTION_KEYS = frozenset({"type", "name", "description", "parameters", "strict"})
_ENTRY_SCHEMA_KEYS = frozenset(SCHEMA_KEYS) - {"function", "custom"}
# `read_tool_choice` accepts these types for the Messages API. OpenAI's dialects do not have them.
_MESSAGES_CHOICE_TYPES = ("none", "auto", "any", "tool")


class OpenAIRequestDecoder(RequestDecoder):
    """Decodes tools, `tool_choice`, content parts and response formats."""

    # Chat Completions nests an object's fields under the name of its type. Responses does not.
    nests_fields: ClassVar[bool]

    @abstractmethod
    def _decode_media(self, part: Json, path: str) -> Image | File | None:
        """Return None for a part of another type, or for a file that only the provider stores."""

    def _get_fields(self, entry: Json, path: str) -> tuple[Any, str]:
        """Return the value that has the type-specific fields of `entry`, and its path."""
        entry_type = entry.get("type", "function")
        if not self.nests_fields or type(entry_type) is not str:
            return entry, path
        if entry.get(entry_type) is None:
            raise build_missing_field_error(f"{path}.{entry_type[:100]}")
        return entry[entry_type], f"{path}.{entry_type}"

    def _decode_tool(self, entry: Json, entry_path: str) -> Tool:
        """Decode a function or a custom tool."""
        fields, path = self._get_fields(entry, entry_path)
        spec = self._convert_value(fields, protocol.ToolFieldsParam, path)
        strict = spec.strict
        if self.nests_fields and has_extra_keys(entry):
            self._check_outer_fields(entry, entry_path, has_schema=bool(spec.parameters))
            strict = self._misplaced.resolve_strict(strict, path, entry, entry_path)

        if entry.get("type") == "custom":
            self._check_custom_fields(fields, path)
            tool = build_custom_tool(fields)
        else:
            if not _STANDARD_FUNCTION_KEYS.issuperset(fields):
                self._check_function_fields(fields, path)
            tool = build_function_tool(fields, spec.parameters, strict)
            if tool.strict and not strict:
                self._misplaced.report_misplaced_strict()
        tool.deferred = bool(spec.defer_loading)
        tool.cache = spec.cache_control
        return tool

    def _check_outer_fields(self, entry: Json, path: str, has_schema: bool) -> None:
        """Reject the constraints beside `function` or `custom` that belong inside it."""
        self._misplaced.check_policy_fields(entry, ("strict",), path)
        reject_keys(entry, GRAMMAR_KEYS, path, f"{path}.custom.format")
        if not has_schema:
            reject_keys(entry, _ENTRY_SCHEMA_KEYS, path, f"{path}.function.parameters")

    def _check_function_fields(self, fields: Json, path: str) -> None:
        self._misplaced.check_policy_fields(fields, ("strict",), path)
        reject_keys(fields, GRAMMAR_KEYS, path, "a custom tool")
        if not fields.get("parameters"):
            reject_keys(fields, SCHEMA_KEYS, path, f"{path}.parameters")

    def _check_custom_fields(self, fields: Json, path: str) -> None:
        format_path = f"{path}.format"
        reject_keys(fields, SCHEMA_KEYS, path, "a function tool")
        reject_keys(fields, ("grammar",), path, format_path)
        input_format = fields.get("format")
        if input_format and input_format.get("type") != "text":
            entry = {"type": "grammar"} | input_format
            grammar, grammar_path = self._get_fields(entry, format_path)
            self._convert_value(grammar, protocol.GrammarParam, grammar_path)

    def _decode_tool_choice(self, value: str | Json | None) -> ToolChoice | None:
        if value is None:
            return None
        if isinstance(value, dict):
            self._check_tool_choice(value)
        return read_tool_choice(value, allow_provider_tools=True)

    def _check_tool_choice(self, value: Json) -> None:
        choice_type = value.get("type")
        if choice_type == "allowed_tools":
            known_fields = ("allowed_tools",) if self.nests_fields else ()
            self._misplaced.check_policy_fields(value, known_fields, "tool_choice")
            fields, path = self._get_fields(value, "tool_choice")
            allowed_tools = self._convert_value(fields, protocol.AllowedToolsParam, path)
            for index, entry in enumerate(allowed_tools.tools):
                self._check_tool_reference(entry, f"{path}.tools[{index}]")
        elif choice_type != "mcp":  # The provider reads the `allowed_tools` of an MCP server.
            self._misplaced.check_policy_fields(value, (), "tool_choice")
            self._check_tool_reference(value, "tool_choice")

    def _check_tool_reference(self, entry: Json, entry_path: str) -> None:
        """Check an object in `tool_choice` that selects one tool."""
        tool_type = entry.get("type", "function")
        if type(tool_type) is not str or tool_type in _MESSAGES_CHOICE_TYPES:
            reason = f"expected the type of a tool; received {reprlib.repr(tool_type)}"
            raise build_field_error(entry_path, reason)
        if tool_type in ("function", "custom"):
            fields, path = self._get_fields(entry, entry_path)
            if type(fields) is not dict or type(fields.get("name")) is not str:
                raise build_field_error(f"{path}.name", "expected the name of a tool")

    def _decode_content(self, content: str | list[Json] | None, path: str) -> list[Content]:
        if isinstance(content, str):
            return [Text(content)]
        if content is None:
            return []
        return [self._decode_part(part, f"{path}[{index}]") for index, part in enumerate(content)]

    def _decode_part(self, part: Json, path: str) -> Content:
        part_type = part.get("type")
        if part_type in ("text", "input_text", "output_text"):
            text_part = self._convert_value(part, protocol.TextPartParam, path)
            return Text(text_part.text, text_part.cache)
        if part_type == "refusal":
            return Text(self._convert_value(part, protocol.RefusalPartParam, path).refusal)
        return self._decode_media(part, path) or ProviderData(self._raw.dialect, part)

    def _decode_response_format(self, value: Json | None, path: str) -> ResponseFormat | None:
        if value is None:
            return None
        format_type = value.get("type")
        if format_type == "json_schema":
            return self._decode_schema_format(value, path)
        if format_type == "json_object" and value.get("schema") is not None:
            # llama.cpp and Fireworks accept a schema here.
            spec = self._convert_value(value, protocol.JsonSchemaParam, path)
            return self._build_response_format(spec, path)
        if format_type not in ("text", "json_object"):
            self._require_relay(f"{path}.type")
            return None
        reject_keys(value, (*SCHEMA_KEYS, *GRAMMAR_KEYS), path, 'the type "json_schema"')
        return ResponseFormat() if format_type == "json_object" else None

    def _decode_schema_format(self, value: Json, path: str) -> ResponseFormat:
        fields, fields_path = self._get_fields(value, path)
        spec = self._convert_value(fields, protocol.JsonSchemaParam, fields_path)
        if spec.schema is None:
            reject_keys(fields, SCHEMA_KEYS, fields_path, f"{fields_path}.schema")
            reject_keys(value, ("schema",), path, f"{fields_path}.schema")
        spec.strict = self._misplaced.resolve_strict(spec.strict, fields_path, value, path)
        return self._build_response_format(spec, fields_path)

    def _build_response_format(self, spec: protocol.JsonSchemaParam, path: str) -> ResponseFormat:
        strict = resolve_schema_strict(spec.strict, spec.schema)
        if strict and spec.schema is None:
            raise build_field_error(f"{path}.schema", "it is required with strict")
        if strict and not spec.strict:
            self._misplaced.report_misplaced_strict()
        return ResponseFormat(spec.schema, strict, spec.name, spec.description or "")


def has_extra_keys(entry: Json) -> bool:
    """Return whether a Chat Completions tool may have keys besides `type` and the nested object."""
    return len(entry) > 2 or "type" not in entry


def build_data_url(file_data: str) -> str:
    """Return `file_data` as a data URL. Base64 without a media type is a PDF."""
    if file_data.startswith("data:"):
        return file_data
    return f"data:application/pdf;base64,{file_data}"


def build_thinking_config(effort: str | None) -> ThinkingConfig:
    if not effort:
        return ThinkingConfig()
    return ThinkingConfig(enabled=effort != "none", effort=effort)
