"""Converts the neutral `Request` to a Responses request body, with `store: false`."""

from typing import override

from callwright.conversation import (
    Call,
    File,
    Image,
    Json,
    Message,
    Part,
    Reasoning,
    Text,
    ToolResult,
)
from callwright.dialects.openai.request_encoder import OpenAIRequestEncoder

_MIN_OUTPUT_TOKENS = 16
_WIRE_NAMES = {"max_tokens": "max_output_tokens", "temperature": "temperature", "top_p": "top_p"}


class ResponsesRequestEncoder(OpenAIRequestEncoder):
    nests_fields = False

    @override
    def encode_request(self) -> Json:
        request = self._request
        items: list[Json] = []
        for message in request.messages:
            items += self._encode_message(message)
        body: Json = {"input": items, "store": False}
        body |= self._encode_tool_policy()
        body |= self._encode_settings(_WIRE_NAMES)

        if body.get("max_output_tokens", _MIN_OUTPUT_TOKENS) < _MIN_OUTPUT_TOKENS:
            body["max_output_tokens"] = _MIN_OUTPUT_TOKENS
            detail = f"raised to {_MIN_OUTPUT_TOKENS}, the fewest that the upstream takes"
            self._report_replaced("max_tokens", detail)
        if request.response_format:
            body["text"] = {"format": self._encode_response_format(request.response_format)}
        if effort := self._encode_reasoning_effort():
            body["reasoning"] = {"effort": effort}
            if effort != "none":
                body["reasoning"]["summary"] = "auto"
                body["include"] = ["reasoning.encrypted_content"]
        if request.prefill and self._is_last_message_assistant():
            self._report_dropped("messages", "the assistant's last turn is not continued")
        return body

    def _encode_message(self, message: Message) -> list[Json]:
        if message.role not in ("assistant", "tool"):
            content = self._encode_content(message.parts)
            return [{"type": "message", "role": message.role, "content": content}]
        items = map(self._encode_item, message.parts)
        return [item for item in items if item]

    def _encode_item(self, part: Part) -> Json | None:
        """Encode one part of an assistant or tool message. Returns None if it is omitted."""
        if type(part) is Call:
            return self._encode_call(part)
        if type(part) is ToolResult:
            return self._encode_result(part)
        if type(part) is Reasoning:
            return self._encode_signed_reasoning(part)
        assert type(part) is Text
        return self._encode_assistant_text(part)

    def _encode_call(self, call: Call) -> Json:
        self._drop_cache_control(call.cache)
        fields = {"call_id": self._assign_call_id(call), "name": self._encode_tool_name(call.name)}
        custom_input = self._get_custom_input(call)
        if custom_input is None:
            return {"type": "function_call", **fields, "arguments": self._encode_arguments(call)}
        return {"type": "custom_tool_call", **fields, "input": custom_input}

    def _encode_result(self, result: ToolResult) -> Json:
        call_id, call = self._pending_calls.popleft()
        is_custom = self._is_custom_call(call)
        return {
            "type": "custom_tool_call_output" if is_custom else "function_call_output",
            "call_id": call_id,
            "output": self._encode_content(self._build_result_content(result)),
        }

    def _encode_assistant_text(self, part: Text) -> Json | None:
        if self._encode_cache_breakpoint(part.cache):
            self._report_dropped("prompt_cache_breakpoint", "dropped from the assistant's text")
        if not part.text:
            return None
        item = {"type": "message", "role": "assistant", "content": part.text}
        if part.phase:
            item["phase"] = part.phase
        return item

    @override
    def _encode_part(self, part: Text | Image | File) -> Json:
        if isinstance(part, Text):
            return {"type": "input_text", "text": part.text}
        if isinstance(part, Image):
            return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}
        if part.url.startswith("data:"):
            filename = part.name or "file.pdf"
            return {"type": "input_file", "file_data": part.url, "filename": filename}
        return {"type": "input_file", "file_url": part.url}
