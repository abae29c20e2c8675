"""Converts a client's Responses request to the neutral `Request`.

The caller must already have inserted the items of any stored previous response into `input`.
"""

from typing import override

from callwright.conversation import (
    Call,
    File,
    Image,
    Json,
    ProviderData,
    Reasoning,
    Request,
    ResponseFormat,
    SamplingParams,
    Text,
    Tool,
    ToolResult,
)
from callwright.dialects.arguments import serialize_arguments, wrap_custom_input
from callwright.dialects.misplaced_fields import SCHEMA_KEYS, reject_keys
from callwright.dialects.openai.request_decoder import (
    OpenAIRequestDecoder,
    build_data_url,
    build_thinking_config,
)
from callwright.dialects.request_decoder import (
    ToolRegistry,
    build_field_error,
    build_missing_field_error,
)
from callwright.dialects.responses import protocol
from callwright.dialects.responses.items import TOOL_SEARCH, is_call, is_converted_reasoning
from callwright.dialects.signatures import is_encoded_signature
from callwright.tools import (
    convert_client_tool_search,
    qualify_tool_choice,
    qualify_tool_name,
    qualify_tools,
)

_RELAY_ONLY_FIELDS = ("conversation", "prompt", "top_logprobs")


class ResponsesRequestDecoder(OpenAIRequestDecoder):
    nests_fields = False
    policy_fields = "tools, tool_choice, parallel_tool_calls and text.format"

    @override
    def decode_request(self) -> Request:
        body = self._convert_body(protocol.ResponsesRequestBody)
        self._check_unsupported_fields(body)
        # Items in `input` can change these three values.
        self._text_config = body.text or {}
        self._reasoning_config = body.reasoning or {}
        self._registry = ToolRegistry(self._decode_tools(body.tools or [], "tools"))
        self._decode_input(body)

        if TOOL_SEARCH in self._provider_tools:
            self._registry.load_deferred_tools()
        tools = self._registry.list_tools()
        reasoning = self._convert_value(
            self._reasoning_config, protocol.ReasoningConfigParam, "reasoning"
        )
        choice = self._decode_tool_choice(body.tool_choice)
        request = Request(
            tools=tools,
            tool_choice=qualify_tool_choice(choice, tools) if choice else None,
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=self._decode_text_format(),
            sampling=SamplingParams(
                max_tokens=body.max_output_tokens, temperature=body.temperature, top_p=body.top_p
            ),
            thinking=build_thinking_config(reasoning.effort),
        )
        return self._add_common_fields(request, body)

    def _check_unsupported_fields(self, body: protocol.ResponsesRequestBody) -> None:
        if body.background:
            reason = "it must be false, because a turn is validated before it is delivered"
            raise build_field_error("background", reason)
        has_stored_input = body.previous_response_id or body.prompt or body.conversation
        if not (body.input or body.instructions or has_stored_input):
            raise build_missing_field_error("input")
        for field in _RELAY_ONLY_FIELDS:
            if self._fields.get(field):
                self._require_relay(field)
        if "message.output_text.logprobs" in (body.include or ()):
            self._require_relay("include")
        # A prompt or a conversation that the provider stores can declare more tools.
        self._has_unlisted_tools = bool(body.prompt or body.conversation)

    def _decode_text_format(self) -> ResponseFormat | None:
        fields = self._text_config
        text_config = self._convert_value(fields, protocol.TextConfigParam, "text")
        self._misplaced.check_policy_fields(fields, ("strict",), "text")
        if text_config.format is None:
            reject_keys(fields, SCHEMA_KEYS, "text", "text.format")
        response_format = self._decode_response_format(text_config.format, "text.format")
        if response_format and response_format.schema is not None:
            response_format.strict = self._misplaced.resolve_strict(
                response_format.strict, "text.format", fields, "text"
            )
        return response_format

    def _decode_tools(self, entries: list[Json], list_path: str) -> list[Tool]:
        tools = []
        for index, entry in enumerate(entries):
            path = f"{list_path}[{index}]"
            tool_type = entry.get("type", "function")
            if tool_type in ("function", "custom"):
                tools.append(self._decode_tool(entry, path))
            elif tool_type == "namespace":
                tools += self._decode_namespace(entry, path)
            elif function := convert_client_tool_search(entry):
                tool = self._decode_tool(function, path)
                tool.builtin = TOOL_SEARCH
                tools.append(tool)
            else:
                self._provider_tools.append(str(tool_type))
        return tools

    def _decode_namespace(self, entry: Json, path: str) -> list[Tool]:
        reject_keys(entry, ("strict",), path, f"{path}.tools[].strict")
        namespace = self._convert_value(entry, protocol.NamespaceParam, path)
        if any(member.get("type") == "namespace" for member in namespace.tools):
            raise build_field_error(f"{path}.tools", "a namespace cannot contain a namespace")
        members = self._decode_tools(namespace.tools, f"{path}.tools")
        return qualify_tools(members, namespace.name, namespace.description)

    def _decode_input(self, body: protocol.ResponsesRequestBody) -> None:
        if body.instructions:
            self._append_parts("system", [Text(body.instructions)])
        if isinstance(body.input, str):
            self._append_parts("user", [Text(body.input)])
            return
        for index, item in enumerate(body.input or ()):
            self._decode_item(item, f"input[{index}]")

    def _decode_item(self, item: Json, path: str) -> None:
        item_type = item.get("type") or _infer_item_type(item)
        match item_type:
            case "message":
                message = self._convert_value(item, protocol.MessageItemParam, path)
                content = self._decode_content(message.content, f"{path}.content")
                self._append_parts(message.role, [*content])
            case _ if is_call(item_type, item.get("execution")):
                self._append_parts("assistant", [self._decode_call(item, path)])
            case "function_call_output" | "custom_tool_call_output":
                output = self._convert_value(item, protocol.CallOutputItemParam, path)
                content = self._decode_content(output.output, f"{path}.output")
                self._append_parts("tool", [ToolResult(output.call_id or "", content)])
            case "reasoning":
                self._append_parts("assistant", [self._decode_reasoning(item, path)])
            case "additional_tools" | "tool_search_output":
                self._add_tools(self._convert_value(item, protocol.ToolsItemParam, path), path)
            case "configuration_update":
                update = self._convert_value(item, protocol.ConfigurationUpdateParam, path)
                self._apply_configuration_update(update, path)
            case "item_reference":
                reason = "no stored item has that id: it was deleted, or never stored"
                self._require_relay(path, reason)
            case "compaction":
                self._require_relay(path)
            case _:
                self._append_parts("assistant", [ProviderData("responses", item)])

    def _decode_call(self, item: Json, path: str) -> Call:
        call = self._convert_value(item, protocol.CallItemParam, path)
        name = TOOL_SEARCH if call.type == "tool_search_call" else call.name
        if name is None:
            raise build_missing_field_error(f"{path}.name")
        if call.type == "custom_tool_call":
            arguments = wrap_custom_input(call.input)
        else:
            arguments = serialize_arguments(call.arguments) or "{}"
        return Call(call.call_id, qualify_tool_name(call.namespace, name), arguments)

    def _decode_reasoning(self, item: Json, path: str) -> Reasoning:
        reasoning = self._convert_value(item, protocol.ReasoningItemParam, path)
        sections = reasoning.content or reasoning.summary or []
        text = "\n\n".join([section.text for section in sections])
        encrypted_content = reasoning.encrypted_content
        if encrypted_content and is_encoded_signature(encrypted_content):
            return Reasoning(text, self._signatures.decode_signature(encrypted_content))
        if is_converted_reasoning(item):
            return Reasoning(text)
        return Reasoning(text, ProviderData("responses", item))

    def _add_tools(self, item: protocol.ToolsItemParam, path: str) -> None:
        tools = self._decode_tools(item.tools, f"{path}.tools")
        for tool in tools:
            # A tool that a search returned is visible, even if it has `defer_loading`.
            is_deferred = tool.deferred and item.type == "additional_tools"
            self._registry.add_tool(tool, is_deferred)
        if item.execution == "client":
            names = ", ".join(tool.name for tool in tools)
            text = f"These tools are now available: {names}." if tools else "No tools were found."
            self._append_parts("tool", [ToolResult(item.call_id or "", [Text(text)])])

    def _apply_configuration_update(
        self, update: protocol.ConfigurationUpdateParam, path: str
    ) -> None:
        self._text_config = self._text_config | (update.text or {})
        self._reasoning_config = self._reasoning_config | (update.reasoning or {})
        if update.tools is None:
            return
        if update.tools.replace is not None:
            self._registry.remove_all_tools()
        for reference in update.tools.remove:
            self._registry.remove_tool(qualify_tool_name(reference.namespace, reference.name))
        for entry in update.tools.replace or update.tools.add:
            if entry.reference:
                name = qualify_tool_name(entry.reference.namespace, entry.reference.name)
                self._registry.load_tool(name)
            if entry.definition:
                for tool in self._decode_tools([entry.definition], path):
                    self._registry.add_tool(tool)

    @override
    def _decode_media(self, part: Json, path: str) -> Image | File | None:
        if part.get("type") not in ("input_image", "input_file"):
            return None
        media = self._convert_value(part, protocol.MediaPartParam, path)
        if media.image_url:
            return Image(media.image_url, media.detail, media.cache)
        if media.file_data:
            return File(build_data_url(media.file_data), media.filename, media.cache)
        if media.file_url:
            return File(media.file_url, media.filename, media.cache)
        return None


def _infer_item_type(item: Json) -> str:
    """Return the type of an item that omits it, which only a reference or a message may do."""
    return "item_reference" if item.keys() <= {"id", "type"} else "message"
