"""Decodes a Messages response into events."""

from typing import Any, override

import msgspec
from msgspec import Raw, Struct

from callwright.dialects.arguments import format_compact_object
from callwright.dialects.failures import decode_upstream_error
from callwright.dialects.messages.builtin_tools import classify_block, find_forbidden_call
from callwright.dialects.response_decoder import PendingCall, ResponseDecoder, build_tagged_decoder


class _OutputDetails(Struct, gc=False):
    thinking_tokens: int | None = None


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None


class _Block(Struct, gc=False):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    toolset_name: str | None = None
    input: Raw = Raw()


class _Delta(Struct, gc=False):
    type: str = ""
    text: str | None = None
    partial_json: str | None = None
    thinking: str | None = None
    signature: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _Message(Struct, gc=False):
    type: str = ""
    content: list[Raw] | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: Raw = Raw()
    message: _Message | None = None
    usage: _Usage | None = None
    error: Any = None


class _PendingThinking(Struct):
    """An open `thinking` block. The upstream verifies its signature against its complete text."""

    text_deltas: list[str]
    signature_deltas: list[str]


_decode_event = build_tagged_decoder(_Event, ("message_", "content_block_", "error"))
_decode_block = build_tagged_decoder(_Block, ("text", "thinking", "redacted_thinking", "tool_use"))
_decode_message = msgspec.json.Decoder(_Message).decode


class MessagesResponseDecoder(ResponseDecoder):
    """Decodes the content blocks of a Messages response."""

    @override
    def _initialize_state(self) -> None:
        self._open_blocks: dict[int, PendingCall | _PendingThinking] = {}
        self._initial_inputs: dict[int, str] = {}  # The `input` with which each open call started.
        self._last_block_call: PendingCall | None = None  # Set if the latest block is a call.
        # The index of the latest block, if that may be a call that the provider executes.
        self._provider_block_index: int | None = None
        self._uncached_tokens = 0

    @override
    def _handle_payload(self, payload: bytes) -> None:
        event = _decode_event(payload)
        if event.type == "error" or (not event.type and event.error):
            raise decode_upstream_error(payload)
        block = self._open_blocks.get(event.index)
        match event.type:
            case "content_block_delta" if type(block) is PendingCall:
                if event.delta:
                    self._add_arguments(block, event.delta.partial_json)
            case "content_block_delta":
                self._forward_payload(payload)
                if event.delta:
                    self._handle_delta(event.index, event.delta, block)
            case "content_block_start":
                self._start_block(event.index, event.content_block, payload)
            case "content_block_stop":
                if type(block) is not PendingCall:
                    self._forward_payload(payload)
                self._stop_block(event.index)
            case _:
                self._forward_payload(payload)
                self._handle_message_event(event)

    @override
    def _flush_buffers(self) -> None:
        for index in list(self._open_blocks):
            self._stop_block(index)

    def _handle_message_event(self, event: _Event) -> None:
        match event.type:
            case "message_start" if event.message:
                if event.message.content:
                    raise ValueError("its message_start already has content")
                self._update_usage(event.message.usage)
            case "message_delta":
                self._update_usage(event.usage)
                if event.delta and event.delta.stop_reason:
                    self._handle_stop(event.delta.stop_reason, event.delta.stop_sequence)
            case "message_stop":
                self._finish_complete_response()

    @override
    def _handle_body(self, body: bytes) -> None:
        message = _decode_message(body)
        if message.error:
            raise decode_upstream_error(body)
        if message.content is None:
            raise ValueError("it has no content")
        for index, raw_block in enumerate(message.content):
            self._start_block(index, raw_block, None)
            self._stop_block(index)
        self._update_usage(message.usage)
        if message.stop_reason:
            self._handle_stop(message.stop_reason, message.stop_sequence)

    def _start_block(self, index: int, raw_block: Raw, payload: bytes | None) -> None:
        """Start a content block. `payload` is its stream event, or None outside a stream."""
        block = _decode_block(raw_block)
        self._stop_block(index)  # Some servers give every block the same index.
        self._last_block_call = None
        if block.type == "tool_use":
            self._start_tool_use(index, block, raw_block)
            return
        self._provider_block_index = None if block.type in ("text", "thinking") else index
        if builtin_call := classify_block(self._request, block.type, block.name):
            self._emit_builtin_call(builtin_call)
        if payload:
            self._forward_payload(payload)
        self._count_bytes(0)  # An empty block still uses memory.
        match block.type:
            case "text":
                self._emit_text(block.text)
            case "thinking":
                thinking = _PendingThinking([block.thinking or ""], [block.signature or ""])
                self._open_blocks[index] = thinking
                self._emit_reasoning(block.thinking)
            case "redacted_thinking":
                self._emit_signature({"type": block.type, "data": block.data}, len(raw_block))

    def _start_tool_use(self, index: int, block: _Block, raw_block: Raw) -> None:
        name = block.name or ""
        if forbidden_call := find_forbidden_call(self._request, name, block.toolset_name):
            self._emit_event(forbidden_call)
        call = self._add_call(block.id or "", name, is_custom=False, raw_call=raw_block)
        self._open_blocks[index] = call
        self._last_block_call = call
        self._initial_inputs[index] = format_compact_object(block.input)
        self._count_bytes(len(block.input))

    def _handle_delta(
        self, index: int, delta: _Delta, block: PendingCall | _PendingThinking | None
    ) -> None:
        if delta.partial_json and index != self._provider_block_index:
            raise ValueError("it has arguments outside a call")
        if delta.type == "text_delta":
            self._emit_text(delta.text)
        elif type(block) is _PendingThinking and delta.thinking:
            block.text_deltas.append(delta.thinking)
            self._emit_reasoning(delta.thinking)
        elif type(block) is _PendingThinking and delta.signature:
            self._count_bytes(len(delta.signature))
            block.signature_deltas.append(delta.signature)

    def _stop_block(self, index: int) -> None:
        block = self._open_blocks.pop(index, None)
        if type(block) is PendingCall:
            initial_input = self._initial_inputs.pop(index)
            if not block.argument_deltas and initial_input != "{}":
                self._add_arguments(block, initial_input)
        elif type(block) is _PendingThinking:
            signature = "".join(block.signature_deltas)
            if signature:
                text = "".join(block.text_deltas)
                signed_block = {"type": "thinking", "thinking": text, "signature": signature}
                self._emit_signature(signed_block, 0)

    def _handle_stop(self, stop_reason: str, stop_sequence: str | None) -> None:
        self._set_stop_reason(stop_reason)
        self._stop_sequence = stop_sequence
        self._flush_buffers()
        # The upstream closes a truncated call and repairs its input, so neither proves completion.
        if self._last_block_call:
            self._last_block_call.is_complete = False

    def _update_usage(self, counts: _Usage | None) -> None:
        """Apply `counts`. Each is cumulative, and one that is absent has not changed."""
        if counts is None:
            return
        usage = self._usage
        self._uncached_tokens = counts.input_tokens or self._uncached_tokens
        usage.cached_tokens = counts.cache_read_input_tokens or usage.cached_tokens
        usage.cache_write_tokens = counts.cache_creation_input_tokens or usage.cache_write_tokens
        usage.input_tokens = self._uncached_tokens + usage.cached_tokens + usage.cache_write_tokens
        usage.output_tokens = counts.output_tokens or usage.output_tokens
        if counts.output_tokens_details:
            usage.reasoning_tokens = counts.output_tokens_details.thinking_tokens or 0
