"""Encodes a turn's events as a Chat Completions response."""

import time
from typing import override

from msgspec.json import encode

from callwright.conversation import Json, ProviderData, Reasoning, Request
from callwright.dialects.arguments import CustomInputDecoder, unwrap_custom_input
from callwright.dialects.failures import build_openai_error
from callwright.dialects.openai.usage import build_usage
from callwright.dialects.response_encoder import ResponseEncoder, as_object, decode_upstream_fields
from callwright.dialects.signatures import encode_signature
from callwright.dialects.sse import encode_data_frame
from callwright.errors import CallwrightError
from callwright.events import CallStart, Event, Finish, Turn, Usage
from callwright.jsontext import decode_object

_FRAME_SUFFIX = b',"finish_reason":null}]}\n\n'  # The encoded end of a chunk, after its delta.


class ChatResponseEncoder(ResponseEncoder):
    """Encodes Chat Completions chunks, or one `chat.completion` object."""

    id_prefix = "chatcmpl-"

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model)
        self.chunk_fields: Json = {  # The top-level fields of every chunk.
            "id": self.id,
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }
        self._frame_prefix = b""  # The encoded start of a chunk, up to its delta.
        self._arguments_prefix = b""  # The same for the open call, up to the text of its delta.
        # Set if the client expects the open call's input as plain text.
        self._custom_input: CustomInputDecoder | None = None
        self._call_index = -1
        self._signature_count = 0

    def _write_delta(self, delta: bytes) -> None:
        self.frames += (self._frame_prefix, delta, _FRAME_SUFFIX)

    @override
    def write_start(self) -> None:
        unclosed_chunk = encode(self.chunk_fields)[:-1]
        self._frame_prefix = b'data: %b,"choices":[{"index":0,"delta":' % unclosed_chunk
        self._write_delta(b'{"role":"assistant"}')

    @override
    def write_text(self, text: str) -> None:
        self.frames += (self._frame_prefix, b'{"content":', encode(text), b"}", _FRAME_SUFFIX)

    @override
    def write_reasoning(self, text: str) -> None:
        self._write_delta(b'{"reasoning_content":%b}' % encode(text))

    @override
    def write_signature(self, signature: ProviderData) -> None:
        detail = _build_reasoning_detail(self._signature_count, signature)
        self._signature_count += 1
        self._write_delta(encode({"reasoning_details": [detail]}))

    @override
    def write_call_start(self, call: CallStart) -> None:
        self._call_index += 1
        tool_call = self._build_tool_call(call, "", is_finished=False)
        tool_call["index"] = self._call_index
        self._custom_input = CustomInputDecoder() if tool_call["type"] == "custom" else None
        self._write_delta(encode({"tool_calls": [tool_call]}))
        field = b'"custom":{"input"' if self._custom_input else b'"function":{"arguments"'
        template = b'%b{"tool_calls":[{"index":%d,%b:'
        self._arguments_prefix = template % (self._frame_prefix, self._call_index, field)

    @override
    def write_arguments(self, text: str) -> None:
        if self._custom_input:
            text = self._custom_input.decode_delta(text)
        if text:
            self.frames += (self._arguments_prefix, encode(text), b"}}]}", _FRAME_SUFFIX)

    @override
    def write_call_end(self) -> None:
        """Write any remaining custom input. Chat Completions has no event for a call's end."""
        if self._custom_input:
            text = self._custom_input.flush_text()
            self._custom_input = None
            self.write_arguments(text)

    @override
    def write_finish(self, finish: Finish) -> None:
        if finish.refusal:
            self._write_delta(encode({"refusal": finish.refusal}))
        self.write_final_chunks(finish, extra_fields={}, extra_usage={})

    def write_final_chunks(self, finish: Finish, extra_fields: Json, extra_usage: Json) -> None:
        """Write the finish reason, the usage if the client requested it, and `[DONE]`."""
        fields = extra_fields | self.chunk_fields
        finish_reason = _get_finish_reason(finish, self._has_calls)
        choice = {"index": 0, "delta": {}, "finish_reason": finish_reason}
        self.frames.append(
            encode_data_frame(fields | self.build_adjusted_field() | {"choices": [choice]})
        )
        if self._is_usage_requested():
            usage = _build_chat_usage(finish.usage) | extra_usage
            self.frames.append(encode_data_frame(fields | {"choices": [], "usage": usage}))
        self.frames.append(b"data: [DONE]\n\n")

    def _is_usage_requested(self) -> bool:
        source = self._request.raw
        if source is None or "stream_options" not in source.fields:
            return False
        options = decode_object(bytes(source.fields["stream_options"])) or {}
        return bool(options.get("include_usage"))

    @override
    def write_ping(self) -> None:
        self._write_delta(b"{}")

    @override
    def write_error(self, error: CallwrightError) -> None:
        self.frames.append(encode_data_frame({"error": build_openai_error(error, {})}))

    @override
    def build_body(self, events: list[Event]) -> Json:
        turn = Turn.from_events(events)
        assert turn.finish is not None
        tool_calls = self._build_tool_calls(events, turn)
        message = _build_message(turn, turn.finish.refusal, tool_calls)
        choice = {
            "index": 0,
            "message": message,
            "logprobs": None,
            "finish_reason": _get_finish_reason(turn.finish, bool(tool_calls)),
        }
        usage = _build_chat_usage(turn.finish.usage)
        return self.chunk_fields | {
            "object": "chat.completion",
            "usage": usage,
            "choices": [choice],
        }

    def _build_tool_calls(self, events: list[Event], turn: Turn) -> list[Json]:
        starts = [event for event in events if type(event) is CallStart]
        calls = [*turn.calls, turn.unfinished] if turn.unfinished else turn.calls
        # A call that stopped before its name has no `CallStart`, and is omitted.
        return [
            self._build_tool_call(start, call.arguments, is_finished=call is not turn.unfinished)
            for start, call in zip(starts, calls, strict=False)
        ]

    def _build_tool_call(self, call: CallStart, arguments: str, is_finished: bool) -> Json:
        tool_call = decode_upstream_fields(call)
        tool = self._find_tool(call.name)
        is_custom = tool.custom if tool else tool_call.get("custom")
        if is_custom:
            call_type = "custom"
            fields = {"name": call.name, "input": unwrap_custom_input(arguments, is_finished)}
            tool_call.pop("function", None)
        else:
            call_type = "function"
            fields = {"name": call.name, "arguments": arguments}
            tool_call.pop("custom", None)
        fields = as_object(tool_call.get(call_type)) | fields
        return tool_call | {"id": call.id, "type": call_type, call_type: fields}


def _build_message(turn: Turn, refusal: str, tool_calls: list[Json]) -> Json:
    content: str | None = turn.text
    if not content and (tool_calls or refusal):
        content = None
    message: Json = {"role": "assistant", "content": content, "refusal": refusal or None}
    if reasoning := turn.reasoning:
        message["reasoning_content"] = reasoning
    signatures = [
        part.signature for part in turn.parts if type(part) is Reasoning and part.signature
    ]
    if signatures:
        message["reasoning_details"] = [
            _build_reasoning_detail(index, signature) for index, signature in enumerate(signatures)
        ]
    if tool_calls:
        message["tool_calls"] = tool_calls
    return message


def _build_reasoning_detail(index: int, signature: ProviderData) -> Json:
    return {"index": index, "type": "reasoning.encrypted", "data": encode_signature(signature)}


def _get_finish_reason(finish: Finish, has_calls: bool) -> str:
    if finish.reason in ("length", "pause"):  # Chat Completions cannot report a pause.
        return "length"
    if finish.reason == "refusal":
        return "stop" if finish.refusal and not has_calls else "content_filter"
    return "tool_calls" if has_calls else "stop"


def _build_chat_usage(usage: Usage) -> Json:
    return build_usage(usage, "prompt", "completion")
