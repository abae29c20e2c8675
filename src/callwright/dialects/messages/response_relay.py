"""Relays a Messages response to a Messages client."""

from typing import override

from callwright.conversation import Json
from callwright.dialects.messages.response_decoder import MessagesResponseDecoder
from callwright.dialects.messages.response_encoder import MessagesResponseEncoder
from callwright.dialects.response_encoder import as_object
from callwright.dialects.response_relay import (
    RelayDecoder,
    ResponseRelay,
    has_recovered_text,
    replace_calls,
    select_encoded_events,
)
from callwright.events import Event, Finish, Usage

# For the encoder's stop reasons, the more specific ones that are relayed in their place.
_SPECIFIC_STOP_REASONS = {
    "max_tokens": ("model_context_window_exceeded", "server_timeout"),
    "pause_turn": ("compaction",),
}


class MessagesRelayDecoder(RelayDecoder, MessagesResponseDecoder):
    """Decodes Messages, and emits its events for `MessagesResponseRelay`."""


class MessagesResponseRelay(ResponseRelay[MessagesResponseEncoder]):
    """Relays every block except `tool_use`, renumbered to follow the encoder's blocks."""

    text_start_types = ("content_block_start",)

    def __init__(self, encoder: MessagesResponseEncoder) -> None:
        super().__init__(encoder)
        self._message_delta: Json = {}
        self._message_stop: Json = {"type": "message_stop"}
        # The usage in a `message_start` that arrived after a keep-alive had started the stream.
        self._unsent_usage: Json = {}
        self._open_block_indexes: dict[str, int] = {}  # The client's index, by the upstream's.
        self._text_index = ""  # The upstream's index of the latest block, if that is text.

    @override
    def _starts_text(self, event: Json) -> bool:
        return _is_text(as_object(event.get("content_block")))

    @override
    def _transfer_open_text(self) -> None:
        if self._open_block_indexes.pop(self._text_index, None) is not None:
            self._encoder.continue_text_block()

    @override
    def _remove_text(self, event: Json) -> bool:
        return not self._starts_text(event)  # The deltas of a block that is not open are dropped.

    @override
    def _write_event(self, event: Json) -> None:
        event_type = event.get("type")
        if event_type == "message_start":
            self._relay_message_start(event)
            return
        if not self._encoder.is_started:
            self._encoder.start_stream()
        if event_type == "message_delta":
            self._message_delta = event
            return
        if event_type == "message_stop":
            self._message_stop = event
            return
        upstream_index = str(event.get("index"))
        if event_type == "content_block_start":
            self._text_index = upstream_index if self._starts_text(event) else ""
            self._encoder.stop_text_block()
            self._open_block_indexes[upstream_index] = self._encoder.allocate_block_index()
        if upstream_index in self._open_block_indexes:
            event["index"] = self._open_block_indexes[upstream_index]
            if event_type == "content_block_stop":
                del self._open_block_indexes[upstream_index]
        elif str(event_type).startswith("content_block_"):
            return  # Its block is not open, so the client could apply it to a call's block.
        self._encoder.write_event(event)

    def _relay_message_start(self, event: Json) -> None:
        upstream_message = as_object(event.get("message"))
        if self._encoder.is_started:
            self._unsent_usage = as_object(upstream_message.get("usage"))
            return
        message = self._encoder.build_empty_message(Usage()) | upstream_message
        message["content"] = []
        self._encoder.is_started = True
        self._encoder.write_event(event | {"message": message})

    @override
    def _relay_finish(self, finish: Finish) -> None:
        self._encoder.stop_text_block()
        event = self._encoder.build_message_delta(finish)
        upstream_delta = as_object(self._message_delta.get("delta"))
        event["delta"] = _merge_stop_fields(upstream_delta, event["delta"])
        if upstream_usage := self._unsent_usage | as_object(self._message_delta.get("usage")):
            event["usage"] = upstream_usage
        self._encoder.write_event(self._message_delta | event)
        self._encoder.write_event(self._message_stop)

    @override
    def build_body(self, events: list[Event], upstream_body: Json) -> Json:
        body = self._encoder.build_body(select_encoded_events(events))
        content = upstream_body["content"]
        if has_recovered_text(events):
            content = [block for block in content if not (_is_text(block) or _is_tool_use(block))]
            content += body["content"]
        else:
            content = replace_calls(content, _is_tool_use, body["content"])
        return body | _merge_stop_fields(upstream_body, body) | {"content": content}


def _is_text(block: Json) -> bool:
    return block.get("type") == "text"


def _is_tool_use(block: Json) -> bool:
    return block.get("type") == "tool_use"


def _merge_stop_fields(upstream_fields: Json, validated_fields: Json) -> Json:
    """Return `upstream_fields` with the validated stop reason, or a more specific one."""
    stop_reason = validated_fields["stop_reason"]
    if upstream_fields.get("stop_reason") in _SPECIFIC_STOP_REASONS.get(stop_reason, ()):
        stop_reason = upstream_fields["stop_reason"]
    stop_sequence = validated_fields["stop_sequence"]
    return upstream_fields | {"stop_reason": stop_reason, "stop_sequence": stop_sequence}
