"""The base classes that relay a response to a client of the upstream's own dialect.

A relay preserves the fields, events and content types that the neutral model lacks. Calls and the
stop reason are never relayed: they are encoded from the events that passed validation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, override

from msgspec import Raw

from callwright.conversation import Json
from callwright.dialects.response_decoder import ResponseDecoder
from callwright.dialects.response_encoder import ResponseEncoder
from callwright.events import (
    ArgumentsDelta,
    BuiltinCall,
    CallEnd,
    CallStart,
    Event,
    Finish,
    ReasoningDelta,
    Relayed,
    TextDelta,
)
from callwright.jsontext import decode_object

_ENCODED_EVENT_TYPES: frozenset[type[Event]] = frozenset(
    {CallStart, ArgumentsDelta, CallEnd, Finish}
)
# Calls or reasoning were recovered from the upstream's text. After this event, a relay omits that
# text, and encodes the text and reasoning events instead.
END_OF_RELAYED_TEXT = Relayed(b"")


class RelayDecoder(ResponseDecoder):
    """A decoder that also emits the upstream's JSON, as `Relayed` events."""

    @override
    def _forward_payload(self, payload: bytes) -> None:
        if self._calls:  # The payload is deferred, so it counts against the limit.
            self._count_bytes(len(payload))
            self._deferred.append(Relayed(payload))
        else:
            self._events.append(Relayed(payload))

    @override
    def _copy_call_json(self, raw_call: Raw) -> bytes:
        return bytes(raw_call)

    @override
    def _resolve_tool_name(self, name: str) -> str:
        return name  # A relayed request has no aliases.

    @override
    def _emit_builtin_call(self, call: BuiltinCall) -> None:
        self._emit_event(call)


class ResponseRelay[EncoderT: ResponseEncoder](ABC):
    """Writes `Relayed` events through an encoder, in place of the text and reasoning events.

    The encoder's stream may already have started, with a keep-alive.
    """

    text_start_types: tuple[str, ...] = ()  # The types of the events that can start a text block.

    def __init__(self, encoder: EncoderT) -> None:
        self._encoder = encoder
        self._relays_text = True
        # The events that start a text block. They wait for its first delta, so that a block whose
        # text is all recovered is never started.
        self._text_start_events: list[Json] = []

    def encode_events(self, events: Sequence[Event]) -> None:
        """Write the frames for the turn's next events."""
        for event in events:
            if type(event) is ArgumentsDelta:
                self._encoder.write_arguments(event.text)
            elif event is END_OF_RELAYED_TEXT:
                self._relays_text = False
                self._text_start_events.clear()
                self._transfer_open_text()
            elif type(event) is Relayed:
                payload = self.decode_payload(event.data) or {}
                if self._relays_text or self._remove_text(payload):
                    self._relay_event(payload)
            elif type(event) is TextDelta or type(event) is ReasoningDelta:
                if not self._relays_text:
                    self._encoder.encode_events((event,))
            elif type(event) is CallStart or type(event) is CallEnd:
                self._flush_text_start()
                self._encoder.encode_events((event,))
            elif type(event) is Finish:
                self._flush_text_start()
                self._encoder.start_stream()
                self._relay_finish(event)

    def _flush_text_start(self) -> None:
        events, self._text_start_events = self._text_start_events, []
        for event in events:
            self._write_event(event)

    def decode_payload(self, data: bytes) -> Json | None:
        """Decode the data of a `Relayed` event. Returns None if it nests too deeply."""
        return decode_object(data)

    def _relay_event(self, event: Json) -> None:
        if event.get("type") in self.text_start_types and self._starts_text(event):
            self._text_start_events.append(event)
            return
        if self._text_start_events:
            self._flush_text_start()
        self._write_event(event)

    def _starts_text(self, event: Json) -> bool:
        """Return whether `event`, whose type is in `text_start_types`, starts a text block."""
        return False

    def _transfer_open_text(self) -> None:  # noqa: B027
        """Make the encoder continue the relayed text block that is open, if there is one."""

    @abstractmethod
    def _remove_text(self, event: Json) -> bool:
        """Remove the text from a stream event, and return whether to relay what remains."""

    @abstractmethod
    def _write_event(self, event: Json) -> None:
        """Write one of the upstream's stream events, starting the stream if necessary."""

    @abstractmethod
    def _relay_finish(self, finish: Finish) -> None:
        """End the stream, with the upstream's additional fields."""

    @abstractmethod
    def build_body(self, events: list[Event], upstream_body: Json) -> Json:
        """Return `upstream_body` with the calls and the stop reason of `events`."""


def has_recovered_text(events: list[Event]) -> bool:
    """Return whether the text of a non-streaming response is replaced by that of its `events`."""
    return events[0] is END_OF_RELAYED_TEXT


def select_encoded_events(events: list[Event]) -> list[Event]:
    """Return the events of a non-streaming response that are encoded although it is relayed."""
    event_types = _ENCODED_EVENT_TYPES
    if has_recovered_text(events):
        event_types |= {TextDelta, ReasoningDelta}
    return [event for event in events if type(event) in event_types]


def replace_calls(
    entries: Iterable[Any], is_call: Callable[[Json], bool], validated_calls: list[Json]
) -> list[Any]:
    """Replace the calls among a response's `entries` by `validated_calls`, in order.

    A call that has no counterpart in `validated_calls` was truncated, and is removed.
    """
    remaining_calls = iter(validated_calls)
    replaced = (next(remaining_calls, None) if is_call(entry) else entry for entry in entries)
    return [entry for entry in replaced if entry is not None]
