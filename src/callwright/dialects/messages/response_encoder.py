"""Encodes a turn's events as a Messages response."""

from typing import override

from msgspec import Raw
from msgspec.json import encode

from callwright.conversation import Call, Json, ProviderData, Reasoning, Request, Text
from callwright.dialects.arguments import to_messages_input
from callwright.dialects.failures import build_messages_error
from callwright.dialects.response_encoder import ResponseEncoder, decode_upstream_fields
from callwright.dialects.signatures import encode_signature
from callwright.dialects.sse import encode_named_frame
from callwright.dialects.stop_reasons import NORMAL_STOP_REASONS
from callwright.errors import CallwrightError
from callwright.events import CallStart, Event, Finish, Turn, Usage

_STOP_REASON_NAMES = {
    "end": "end_turn",
    "length": "max_tokens",
    "stop_sequence": "stop_sequence",
    "refusal": "refusal",
    "pause": "pause_turn",
}
# The encoded start of a delta event, up to its value. It takes the block index, the delta type
# without `_delta`, and the value's field name.
_DELTA_PREFIX = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    b'"delta":{"type":"%b_delta","%b":'
)
_DELTA_SUFFIX = b"}}\n\n"


class MessagesResponseEncoder(ResponseEncoder):
    """Encodes Messages stream events, or one `message` object."""

    id_prefix = "msg_"

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model)
        self._block_index = -1  # The index of the latest block.
        self._call_index = -1  # The index of the latest `tool_use` block.
        self._open_block_type: str | None = None
        self._text_prefix = b""  # `_DELTA_PREFIX` for the open text or thinking block.
        self._arguments_prefix = b""  # `_DELTA_PREFIX` for the open call.

    def build_empty_message(self, usage: Usage) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _build_usage(usage),
        }

    def write_event(self, event: Json) -> None:
        self.frames.append(encode_named_frame(event))

    def allocate_block_index(self) -> int:
        self._block_index += 1
        return self._block_index

    @override
    def write_start(self) -> None:
        usage = Usage(input_tokens=self.plan.input_token_count if self.plan else 0)
        self.write_event({"type": "message_start", "message": self.build_empty_message(usage)})

    def _start_block(self, block: Json) -> None:
        self.stop_text_block()
        self._open_block_type = block["type"]
        index = self.allocate_block_index()
        self.write_event({"type": "content_block_start", "index": index, "content_block": block})

    def stop_text_block(self) -> None:
        """Stop an open text or thinking block. An open call was truncated, and stays open."""
        if self._open_block_type not in (None, "tool_use"):
            self.write_event({"type": "content_block_stop", "index": self._block_index})
        self._open_block_type = None

    def continue_text_block(self) -> None:
        """Write the next text to the latest block, which is an open text block."""
        self._open_block_type = "text"
        self._text_prefix = _DELTA_PREFIX % (self._block_index, b"text", b"text")

    @override
    def write_text(self, text: str) -> None:
        if self._open_block_type != "text":
            self._start_block({"type": "text", "text": ""})
            self.continue_text_block()
        self.frames += (self._text_prefix, encode(text), _DELTA_SUFFIX)

    @override
    def write_reasoning(self, text: str) -> None:
        if self._open_block_type != "thinking":
            self._start_block({"type": "thinking", "thinking": "", "signature": ""})
            self._text_prefix = _DELTA_PREFIX % (self._block_index, b"thinking", b"thinking")
        if text:
            self.frames += (self._text_prefix, encode(text), _DELTA_SUFFIX)

    @override
    def write_signature(self, signature: ProviderData) -> None:
        self.write_reasoning("")
        prefix = _DELTA_PREFIX % (self._block_index, b"signature", b"signature")
        self.frames += (prefix, encode(encode_signature(signature)), _DELTA_SUFFIX)
        self.stop_text_block()

    @override
    def write_call_start(self, call: CallStart) -> None:
        self._start_block(_build_tool_use(call, {}))
        self._call_index = self._block_index
        self._arguments_prefix = _DELTA_PREFIX % (self._call_index, b"input_json", b"partial_json")

    @override
    def write_arguments(self, text: str) -> None:
        self.frames += (self._arguments_prefix, encode(text), _DELTA_SUFFIX)

    @override
    def write_call_end(self) -> None:
        self._open_block_type = None
        self.write_event({"type": "content_block_stop", "index": self._call_index})

    @override
    def write_finish(self, finish: Finish) -> None:
        if finish.refusal and self._open_block_type != "tool_use":
            self.write_text(finish.refusal)
        self.stop_text_block()
        self.write_event(self.build_message_delta(finish))
        self.write_event({"type": "message_stop"})

    def build_message_delta(self, finish: Finish) -> Json:
        delta = _build_stop_fields(finish, self._has_calls)
        event = {"type": "message_delta", "delta": delta, "usage": _build_usage(finish.usage)}
        return event | self.build_adjusted_field()

    @override
    def write_ping(self) -> None:
        self.write_event({"type": "ping"})

    @override
    def write_error(self, error: CallwrightError) -> None:
        self.write_event(build_messages_error(error))

    @override
    def build_body(self, events: list[Event]) -> Json:
        turn = Turn.from_events(events)
        assert turn.finish is not None
        starts = (event for event in events if type(event) is CallStart)
        content: list[Json] = []
        for part in turn.parts:
            if type(part) is Call:
                content.append(_build_tool_use(next(starts), to_messages_input(part.arguments)))
            elif type(part) is Text:
                content.append({"type": "text", "text": part.text})
            elif type(part) is Reasoning:
                signature = encode_signature(part.signature) if part.signature else ""
                content.append({"type": "thinking", "thinking": part.text, "signature": signature})
        if turn.finish.refusal:
            content.append({"type": "text", "text": turn.finish.refusal})
        stop_fields = _build_stop_fields(turn.finish, bool(turn.calls))
        return self.build_empty_message(turn.finish.usage) | stop_fields | {"content": content}


def _build_stop_fields(finish: Finish, has_calls: bool) -> Json:
    stop_reason = _STOP_REASON_NAMES[finish.reason]
    if has_calls and finish.reason in NORMAL_STOP_REASONS:
        stop_reason = "tool_use"
    stop_sequence = finish.stop_sequence if stop_reason == "stop_sequence" else None
    return {"stop_reason": stop_reason, "stop_sequence": stop_sequence}


def _build_tool_use(call: CallStart, arguments: Raw | Json) -> Json:
    fields = {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    return decode_upstream_fields(call) | fields


def _build_usage(usage: Usage) -> Json:
    uncached_tokens = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
    counts: Json = {
        "input_tokens": max(uncached_tokens, 0),
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
    }
    if usage.reasoning_tokens:
        counts["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
    return counts
