"""Writes a turn's events as the bytes of a client's response, by conversion or by relay."""

from collections.abc import Sequence
from typing import Any

from msgspec.json import encode

from callwright.conversation import Json
from callwright.dialects.response_encoder import ResponseEncoder
from callwright.dialects.response_relay import ResponseRelay
from callwright.errors import CallwrightError
from callwright.events import Event, Relayed, TextEnd
from callwright.policy import RequestPlan


class ResponseWriter:
    """Writes one response, either as a stream or as a complete body.

    A writer exists before its backend has chosen between conversion and relay, so that it can
    send keep-alives. The first `Relayed` event selects the relay for the rest of the response.
    """

    def __init__(self, encoder: ResponseEncoder, relay_type: type[ResponseRelay[Any]]) -> None:
        self._encoder = encoder
        self._relay_type = relay_type
        self._relay: ResponseRelay[Any] | None = None

    @property
    def body(self) -> Json | None:
        """The finished response of a dialect that stores its responses, and otherwise None."""
        return self._encoder.final_body

    def set_plan(self, plan: RequestPlan) -> None:
        """Let a stream report the input tokens and the output's adjustments in `plan`."""
        self._encoder.plan = plan

    def write_events(self, events: Sequence[Event]) -> bytes:
        """Return the server-sent events for the turn's next `events`."""
        if self._relay is None:
            for event in events:
                if type(event) is Relayed:
                    self._relay = self._relay_type(self._encoder)
                    break
        (self._relay or self._encoder).encode_events(events)
        return self._flush_frames()

    def write_keep_alive(self) -> bytes:
        """Return an event that resets a client's idle timer, which an SSE comment may not do."""
        if self._encoder.is_started:
            self._encoder.write_ping()
        else:
            self._encoder.start_stream()
        return self._flush_frames()

    def write_error(self, error: CallwrightError) -> bytes:
        """Return the events that end the stream with `error`. An open call stays open."""
        self._encoder.start_stream()
        self._encoder.write_error(error)
        return self._flush_frames()

    def write_body(self, events: list[Event]) -> bytes:
        """Return the non-streaming response for all of a turn's `events`."""
        relayed = next((event for event in events if type(event) is Relayed and event.data), None)
        if relayed:
            relay = self._relay_type(self._encoder)
            if upstream_body := relay.decode_payload(relayed.data):
                return encode(relay.build_body(events, upstream_body))
        # A stream joins adjacent text blocks, so the body does too.
        events = [event for event in events if type(event) is not TextEnd]
        return encode(self._encoder.build_body(events))

    def _flush_frames(self) -> bytes:
        frames = self._encoder.frames
        data = b"".join(frames)
        frames.clear()
        return data
