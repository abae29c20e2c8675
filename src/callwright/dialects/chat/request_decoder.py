"""Converts a client's Chat Completions request to the neutral `Request`."""

from typing import override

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
    SamplingParams,
    Text,
    Tool,
    ToolResult,
)
from callwright.dialects.arguments import serialize_arguments, wrap_custom_input
from callwright.dialects.chat import protocol
from callwright.dialects.openai.request_decoder import (
    OpenAIRequestDecoder,
    build_data_url,
    build_thinking_config,
    has_extra_keys,
)
from callwright.dialects.request_decoder import build_field_error, build_missing_field_error
from callwright.dialects.signatures import is_encoded_signature

_RELAY_ONLY_FIELDS = ("audio", "logit_bias", "logprobs", "top_logprobs")


class ChatRequestDecoder(OpenAIRequestDecoder):
    nests_fields = True
    policy_fields = "tools, tool_choice, parallel_tool_calls and response_format"

    @override
    def decode_request(self) -> Request:
        body = self._convert_body(protocol.ChatRequestBody)
        self._check_unsupported_fields(body)
        self._record_unknown_message_fields()
        for index, message in enumerate(body.messages):
            self._decode_message(message, f"messages[{index}]")
        request = Request(
            prefill=bool(body.continue_final_message),
            tools=self._decode_tools(body.tools or []),
            tool_choice=self._decode_tool_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=self._decode_response_format(body.response_format, "response_format"),
            sampling=_build_sampling_params(body),
            thinking=build_thinking_config(body.reasoning_effort),
            cache=body.cache_control,
        )
        return self._add_common_fields(request, body)

    def _check_unsupported_fields(self, body: protocol.ChatRequestBody) -> None:
        if body.n not in (None, 1):
            raise build_field_error("n", f"it must be 1; received {body.n}")
        if body.functions or body.function_call:
            field = "functions" if body.functions else "function_call"
            raise build_field_error(field, "it is not supported; use tools and tool_choice")
        for field in _RELAY_ONLY_FIELDS:
            if self._fields.get(field):
                self._require_relay(field)
        if body.modalities not in (None, [], ["text"]):
            self._require_relay("modalities")
        if body.web_search_options is not None:
            self._provider_tools.append("web_search_options")

    def _record_unknown_message_fields(self) -> None:
        messages = self._fields["messages"]
        self._record_unknown_fields(messages, protocol.ChatMessageParam, "messages[]")
        calls = [call for message in messages for call in message.get("tool_calls") or ()]
        self._record_unknown_fields(calls, protocol.ToolCallParam, "messages[].tool_calls[]")

    def _decode_tools(self, entries: list[Json]) -> list[Tool]:
        tools = []
        for index, entry in enumerate(entries):
            tool_type = entry.get("type", "function")
            if tool_type not in ("function", "custom"):
                self._provider_tools.append(str(tool_type))
                continue
            tool = self._decode_tool(entry, f"tools[{index}]")
            if has_extra_keys(entry):
                outer_fields = self._convert_value(entry, protocol.ChatToolParam, "tools[]")
                tool.cache = outer_fields.cache_control
            tools.append(tool)
        return tools

    def _decode_message(self, message: protocol.ChatMessageParam, path: str) -> None:
        content = self._decode_content(message.content, f"{path}.content")
        if message.role == "tool":
            if message.tool_call_id is None:
                raise build_missing_field_error(f"{path}.tool_call_id")
            result = ToolResult(message.tool_call_id, content, cache=message.cache_control)
            self._append_parts("tool", [result])
            return

        if message.role == "assistant":
            parts = self._decode_assistant_parts(message, content, path)
        elif message.content is None:
            raise build_missing_field_error(f"{path}.content")
        else:
            parts = [*content]
        if message.cache_control and parts and not isinstance(parts[-1], ProviderData | Reasoning):
            parts[-1].cache = message.cache_control
        self._append_parts(message.role, parts)

    def _decode_assistant_parts(
        self, message: protocol.ChatMessageParam, content: list[Content], path: str
    ) -> list[Part]:
        parts: list[Part] = []
        if message.reasoning_content or message.reasoning or message.reasoning_details:
            parts += self._decode_reasoning(message)
        for part in content:
            if type(part) is not Text or part.text:
                parts.append(part)
        if message.refusal:
            parts.append(Text(message.refusal))
        for index, call in enumerate(message.tool_calls or ()):
            if call.custom:
                parts.append(Call(call.id, call.custom.name, wrap_custom_input(call.custom.input)))
            elif call.function:
                arguments = serialize_arguments(call.function.arguments) or "{}"
                parts.append(Call(call.id, call.function.name, arguments))
            else:
                raise build_missing_field_error(f"{path}.tool_calls[{index}].function")
        return parts

    def _decode_reasoning(self, message: protocol.ChatMessageParam) -> list[Reasoning]:
        """Return one part per signature. The text is one field, so the first part gets it all."""
        parts = []
        native_details = []
        for detail in message.reasoning_details or ():
            if is_encoded_signature(detail.get("data")):
                parts.append(Reasoning("", self._signatures.decode_signature(detail["data"])))
            else:
                native_details.append(detail)
        if native_details:
            parts.append(Reasoning("", ProviderData("chat", {"reasoning_details": native_details})))

        text = message.reasoning_content or message.reasoning or ""
        if not parts:
            return [Reasoning(text)]
        parts[0].text = text
        return parts

    @override
    def _decode_media(self, part: Json, path: str) -> Image | File | None:
        if part.get("type") == "image_url":
            image_part = self._convert_value(part, protocol.ImagePartParam, path)
            image = image_part.image_url
            if isinstance(image, str):
                return Image(image, cache=image_part.cache)
            return Image(image.url, image.detail, image_part.cache)
        if part.get("type") == "file":
            file_part = self._convert_value(part, protocol.FilePartParam, path)
            file = file_part.file
            if file.file_data:
                return File(build_data_url(file.file_data), file.filename, file_part.cache)
        return None


def _build_sampling_params(body: protocol.ChatRequestBody) -> SamplingParams:
    stop_strings = [body.stop] if isinstance(body.stop, str) else body.stop
    return SamplingParams(
        max_tokens=body.max_completion_tokens or body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        seed=body.seed,
        stop=[stop for stop in stop_strings or () if stop],
    )
