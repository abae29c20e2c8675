"""Convert a request's tools to a template's `tools` variable, or else to fallback instructions."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cachetools
import msgspec
from msgspec import Struct

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.conversation import CUSTOM_INPUT_KEY, Schema, Tool
from callwright.formats import Format
from callwright.prompt import fallback
from callwright.prompt.capabilities import TemplateCapabilities, build_text_message
from callwright.prompt.special_tokens import SpecialTokens
from callwright.prompt.template import ChatTemplate, TemplateError
from callwright.schema.simplification import add_object_defaults, inline_references, simplify_schema

_MAX_CACHE_BYTES = 4 << 20


class ToolDefinitions(Struct):
    """A request's tools in the form that one template renders, with client text escaped."""

    template_tools: list[dict[str, Any]] | None  # The value of the template's `tools` variable.
    instructions: list[str]  # Text to append to the system prompt.
    adjustments: list[Adjustment] = []


class ToolDefinitionBuilder:
    """Builds and caches the ToolDefinitions for one template."""

    def __init__(
        self,
        template: ChatTemplate,
        capabilities: TemplateCapabilities,
        fmt: Format,
        special_tokens: SpecialTokens,
        get_parameters: Callable[[Tool], Schema],
    ) -> None:
        self._template = template
        self._capabilities = capabilities
        self._format = fmt
        self._special_tokens = special_tokens
        self._get_parameters = get_parameters
        self._cache = cachetools.LRUCache[bytes, bytes](_MAX_CACHE_BYTES, getsizeof=len)
        self._cache_lock = threading.Lock()

    def build_definitions(self, tools: Sequence[Tool]) -> ToolDefinitions:
        return msgspec.json.decode(self._encode_definitions(tools), type=ToolDefinitions)

    @cachetools.cachedmethod(
        lambda self: self._cache,
        key=lambda _, tools: hashlib.sha256(msgspec.json.encode(tools)).digest(),
        lock=lambda self: self._cache_lock,
    )
    def _encode_definitions(self, tools: Sequence[Tool]) -> bytes:
        """The cache stores JSON, so that a template cannot mutate a later request's tools."""
        return msgspec.json.encode(self._convert_tools(tools))

    def _convert_tools(self, tools: Sequence[Tool]) -> ToolDefinitions:
        """Try the template with the full schemas, then with simplified ones, then fall back."""
        capabilities = self._capabilities
        if not tools:
            return ToolDefinitions(capabilities.empty_tools, [])
        schemas = [self._build_schema(tool) for tool in tools]
        if capabilities.supports_tools:
            full_schemas = schemas
            if not capabilities.supports_schema_references:
                full_schemas = [inline_references(schema) for schema in schemas]
            if definitions := self._try_template(tools, full_schemas):
                return definitions
            simple_schemas = [
                simplify_schema(inline_references(schema), "object") for schema in schemas
            ]
            if definitions := self._try_template(tools, simple_schemas):
                detail = "schemas simplified in the prompt"
                definitions.adjustments.append(
                    Adjustment("tools", AdjustmentAction.REPLACED, detail)
                )
                return definitions
        instructions = [
            fallback.describe_tools(self._build_functions(tools, schemas)),
            fallback.describe_call_format(self._format),
        ]
        return ToolDefinitions(capabilities.empty_tools, instructions)

    def _try_template(self, tools: Sequence[Tool], schemas: list[Schema]) -> ToolDefinitions | None:
        """Return None if the template fails to render `tools` with these `schemas`."""
        functions = self._build_functions(tools, schemas)
        template_tools = [{"type": "function", "function": function} for function in functions]
        try:
            prompt = self._template.render([build_text_message("user", "Hello.")], template_tools)
        except TemplateError:
            return None
        start_tag = self._format.frame.start_markup.partition("{")[0].strip(" \n[")
        if self._capabilities.supports_calls or (start_tag and start_tag in prompt):
            return ToolDefinitions(template_tools, [])
        # The template lists the tools, but does not specify the syntax of a call.
        return ToolDefinitions(template_tools, [fallback.describe_call_format(self._format)])

    def _build_schema(self, tool: Tool) -> Schema:
        if not tool.custom:
            return self._get_parameters(tool)
        description = fallback.describe_custom_input(tool.custom.syntax, tool.custom.definition)
        input_schema = {"type": "string", "description": description}
        return tool.parameters | {"properties": {CUSTOM_INPUT_KEY: input_schema}}

    def _build_functions(self, tools: Sequence[Tool], schemas: list[Schema]) -> list[Schema]:
        return [
            {
                "name": self._special_tokens.escape_text(tool.name),
                "description": self._special_tokens.escape_text(tool.description),
                "parameters": self._special_tokens.escape_json(add_object_defaults(schema)),
            }
            for tool, schema in zip(tools, schemas, strict=True)
        ]
