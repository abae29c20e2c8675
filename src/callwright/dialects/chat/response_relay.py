"""Relays a Chat Completions response to a Chat Completions client."""

from typing import Any, override

from msgspec.json import encode

from callwright.conversation import Json
from callwright.dialects.chat.response_decoder import ChatResponseDecoder
from callwright.dialects.chat.response_encoder import ChatResponseEncoder
from callwright.dialects.chat.response_parts import split_content_parts
from callwright.dialects.response_encoder import as_object
from callwright.dialects.response_relay import (
    RelayDecoder,
    ResponseRelay,
    has_recovered_text,
    select_encoded_events,
)
from callwright.dialects.sse import encode_data_frame
from callwright.events import Event, Finish
from callwright.jsontext import check_text_depth, decode_lossless


class ChatRelayDecoder(RelayDecoder, ChatResponseDecoder):
    """Decodes Chat Completions, and emits its chunks for `ChatResponseRelay`."""

    @override
    def _handle_unstreamed_response(self, body: bytes) -> None:
        """Relay the complete response as one chunk."""
        check_text_depth(body)
        chunk = decode_lossless(body)
        choice = chunk["choices"][0]
        choice["delta"] = choice.pop("message")
        self._forward_payload(encode(chunk))
        super()._handle_unstreamed_response(body)

    @override
    def _add_reasoning_details(self, details: list[Json]) -> None:
        """The relayed chunks already contain `details`."""

    @override
    def _emit_call_signature(self, extra_content: Any) -> None:
        """The call's relayed JSON already contains `extra_content`."""


class ChatResponseRelay(ResponseRelay[ChatResponseEncoder]):
    """Relays chunks without their role, calls, finish reason and usage, which the encoder sends."""

    def __init__(self, encoder: ChatResponseEncoder) -> None:
        super().__init__(encoder)
        self._usage: Json = {}
        self._extra_fields: Json = {}  # The latest top-level fields outside `chunk_fields`.

    @override
    def _write_event(self, event: Json) -> None:
        encoder = self._encoder
        chunk_fields = encoder.chunk_fields
        if usage := event.pop("usage", None):
            self._usage = as_object(usage)
        choices = event.pop("choices", None) or []
        if not encoder.is_started:
            chunk_fields |= {
                key: event[key] for key in ("id", "created", "model") if event.get(key)
            }
            encoder.start_stream()
        has_content = False
        if not event.keys() <= chunk_fields.keys():
            extra_fields = {key: value for key, value in event.items() if key not in chunk_fields}
            has_content = extra_fields != self._extra_fields and any(extra_fields.values())
            self._extra_fields = extra_fields
        for choice in choices:
            has_content |= _strip_choice(choice)
        if has_content:
            choices = choices or [{"index": 0, "delta": {}, "finish_reason": None}]
            encoder.frames.append(encode_data_frame({**event, **chunk_fields, "choices": choices}))

    @override
    def _remove_text(self, event: Json) -> bool:
        for choice in event.get("choices") or ():
            delta = as_object(choice.get("delta"))
            _flatten_content(delta)
            delta.pop("content", None)
        return True

    @override
    def _relay_finish(self, finish: Finish) -> None:
        self._encoder.write_final_chunks(finish, self._extra_fields, self._usage)

    @override
    def build_body(self, events: list[Event], upstream_body: Json) -> Json:
        body = self._encoder.build_body(select_encoded_events(events))
        validated_choice = body["choices"][0]
        choice = upstream_body["choices"][0]
        choice["finish_reason"] = validated_choice["finish_reason"]
        choice.pop("delta", None)  # Its calls would not have been validated.
        choice["message"].pop("tool_calls", None)
        _flatten_content(choice["message"])
        if tool_calls := validated_choice["message"].get("tool_calls"):
            choice["message"]["tool_calls"] = tool_calls
        if has_recovered_text(events):
            _replace_text(choice["message"], validated_choice["message"])
        return body | upstream_body


def _flatten_content(message: Json) -> None:
    """Convert a `content` list of text and reasoning. OpenAI's SDK accepts only a string."""
    parts = message.get("content")
    if type(parts) is list and all(part.get("type") in ("text", "thinking") for part in parts):
        reasoning, message["content"] = split_content_parts(parts)
        if reasoning:
            message["reasoning_content"] = reasoning


def _replace_text(message: Json, recovered_message: Json) -> None:
    message["content"] = recovered_message["content"]
    if reasoning := recovered_message.get("reasoning_content"):
        message["reasoning_content"] = (message.get("reasoning_content") or "") + reasoning


def _strip_choice(choice: Json) -> bool:
    """Remove the fields that the encoder sends, and return whether any content remains."""
    delta = as_object(choice.get("delta"))
    delta.pop("tool_calls", None)
    delta.pop("role", None)
    _flatten_content(delta)
    choice.pop("message", None)
    choice["delta"] = delta
    choice["index"] = 0
    choice["finish_reason"] = None
    return any(delta.values()) or any(value for key, value in choice.items() if key != "delta")
