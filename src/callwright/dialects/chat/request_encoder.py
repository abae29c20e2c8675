"""Converts the neutral `Request` to a Chat Completions request body."""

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
from callwright.dialects.request_encoder import UpstreamProfile

_COMMON_SETTINGS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop")
_ENGINE_SETTINGS = ("max_tokens", "top_k", "min_p", "repetition_penalty", "chat_template_kwargs")
_COMPATIBLE_SERVER_WIRE_NAMES = {name: name for name in _COMMON_SETTINGS + _ENGINE_SETTINGS}
_OPENAI_WIRE_NAMES = {name: name for name in _COMMON_SETTINGS}
_OPENAI_WIRE_NAMES["max_tokens"] = "max_completion_tokens"


class ChatRequestEncoder(OpenAIRequestEncoder):
    nests_fields = True
    max_tool_name_length = 64
    max_call_id_length = 40
    accepts_unsigned_reasoning = True

    @override
    def _needs_downgrade(self, upstream: UpstreamProfile) -> bool:
        return upstream.is_basic

    @override
    def encode_request(self) -> Json:
        request = self._request
        messages: list[Json] = []
        for message in request.messages:
            messages += self._encode_message(message)
        body = {"messages": messages, **self._encode_tool_policy()}
        wire_names = (
            _OPENAI_WIRE_NAMES if self._upstream.is_vendor else _COMPATIBLE_SERVER_WIRE_NAMES
        )
        body |= self._encode_settings(wire_names)

        if request.prefill and self._is_last_message_assistant():
            detail = "continuing the assistant's last turn is left to the upstream"
            self._report_dropped("messages", detail)
        if request.response_format:
            body["response_format"] = self._encode_response_format(request.response_format)
        if effort := self._encode_reasoning_effort():
            body["reasoning_effort"] = effort
        if request.stream:
            body["stream_options"] = {"include_usage": True}
        return body

    def _encode_message(self, message: Message) -> list[Json]:
        role = message.role
        if role == "tool":
            return self._encode_results(message.parts)
        if role == "assistant":
            return [self._encode_assistant_message(message.parts)]
        # Most chat templates do not know the developer role.
        if role == "developer" and not self._upstream.is_vendor:
            role = "system"
        return [{"role": role, "content": self._encode_content(message.parts)}]

    def _encode_assistant_message(self, parts: list[Part]) -> Json:
        message: Json = {"role": "assistant"}
        text_parts = []
        reasoning_texts = []
        calls = []
        # Gemini's signature is the `extra_content` of the call that follows the reasoning.
        next_call_fields: Json = {}
        for part in parts:
            if type(part) is Text:
                text_parts.append(part)
            elif type(part) is Call:
                calls.append(self._encode_call(part) | next_call_fields)
                next_call_fields = {}
            elif type(part) is Reasoning:
                if part.text:
                    reasoning_texts.append(part.text)
                signed_fields = self._encode_signed_reasoning(part) or {}
                details = signed_fields.get("reasoning_details")
                if type(details) is list:
                    message.setdefault("reasoning_details", []).extend(details)
                if "extra_content" in signed_fields:
                    next_call_fields = {"extra_content": signed_fields["extra_content"]}

        has_only_calls = bool(calls) and not text_parts
        message["content"] = None if has_only_calls else self._encode_content(text_parts)
        if reasoning_texts and self._upstream.is_vendor:
            self._report_dropped("messages", "reasoning left out")
        elif reasoning_texts:
            message["reasoning_content"] = "\n\n".join(reasoning_texts)
        if calls:
            message["tool_calls"] = calls
        return message

    def _encode_call(self, call: Call) -> Json:
        name = self._encode_tool_name(call.name)
        custom_input = self._get_custom_input(call)
        self._drop_cache_control(call.cache)
        if custom_input is None:
            arguments = self._encode_arguments(call)
            entry = self._build_entry("function", {"name": name, "arguments": arguments})
        else:
            entry = self._build_entry("custom", {"name": name, "input": custom_input})
        return {"id": self._assign_call_id(call), **entry}

    def _encode_results(self, results: list[Part]) -> list[Json]:
        """Encode `results`. A tool message has only text, so media follows in a user message."""
        messages: list[Json] = []
        attachments: list[Part] = []
        for result in results:
            assert type(result) is ToolResult
            call_id, _ = self._pending_calls.popleft()
            parts = self._build_result_content(result)
            if media_parts := [part for part in parts if type(part) is not Text]:
                detail = "a result's images and files moved to a user's message"
                self._report_replaced("messages", detail)
                attachments += [Text(f"[Attached to the result of call {call_id}]"), *media_parts]
                parts = [part for part in parts if type(part) is Text]
                parts.append(Text("[The rest of this result is attached below.]"))
            content = self._encode_content(parts)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        if attachments:
            messages.append({"role": "user", "content": self._encode_content(attachments)})
        return messages

    @override
    def _encode_part(self, part: Text | Image | File) -> Json:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        if isinstance(part, Image):
            image: Json = {"url": part.url}
            if part.detail not in (None, "auto"):
                image["detail"] = part.detail
            return self._build_entry("image_url", image)
        if part.url.startswith("data:"):
            file = {"file_data": part.url, "filename": part.name or "file.pdf"}
            return self._build_entry("file", file)
        self._report_replaced("messages", "a file replaced by its URL")
        return {"type": "text", "text": f"[A file that was not fetched: {part.url}]"}
