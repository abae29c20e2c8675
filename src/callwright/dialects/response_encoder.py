"""The base class that encodes a turn's events as a client's response, in any dialect."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from callwright.conversation import Json, ProviderData, Request, Tool
from callwright.errors import CallwrightError
from callwright.events import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Event,
    Finish,
    ReasoningDelta,
    ReasoningEnd,
    TextDelta,
)
from callwright.jsontext import decode_object
from callwright.policy import RequestPlan

_OUTPUT_FIELDS = ("output", "retries")  # The adjustments that generation appends.


class ResponseEncoder(ABC):
    """Encodes one response: a stream with `encode_events`, or a body with `build_body`.

    The `write_*` methods append the bytes of server-sent events to `frames`.
    """

    id_prefix: str

    def __init__(self, request: Request, model: str) -> None:
        self.id = self.id_prefix + os.urandom(12).hex()
        self.frames: list[bytes] = []
        self.is_started = False  # The stream's first event has been written.
        self.final_body: Json | None = None  # Set at the end, if the dialect stores responses.
        self.plan: RequestPlan | None = None  # Set for a stream, once its turn has begun.
        self._request = request
        self._model = model
        self._has_calls = False

    def encode_events(self, events: Sequence[Event]) -> None:
        """Write the frames for the turn's next events."""
        if not self.is_started and events:
            self.start_stream()
        for event in events:
            if type(event) is ArgumentsDelta:
                self.write_arguments(event.text)
            elif type(event) is TextDelta:
                self.write_text(event.text)
            elif type(event) is ReasoningDelta:
                self.write_reasoning(event.text)
            elif type(event) is CallStart:
                self._has_calls = True
                self.write_call_start(event)
            elif type(event) is CallEnd:
                self.write_call_end()
            elif type(event) is Finish:
                self.write_finish(event)
            elif type(event) is ReasoningEnd:
                self.write_signature(event.signature)

    def start_stream(self) -> None:
        """Write the events that begin the stream, unless they have been written."""
        if not self.is_started:
            self.is_started = True
            self.write_start()

    def build_adjusted_field(self) -> Json:
        """Return the field that reports the adjustments made after a stream's headers were sent."""
        adjustments = self.plan.adjustments if self.plan else ()
        entries = [str(entry) for entry in adjustments if entry.field in _OUTPUT_FIELDS]
        return {"callwright_adjusted": entries} if entries else {}

    def _find_tool(self, name: str) -> Tool | None:
        return next((tool for tool in self._request.tools if tool.name == name), None)

    @abstractmethod
    def write_start(self) -> None: ...

    @abstractmethod
    def write_text(self, text: str) -> None: ...

    @abstractmethod
    def write_reasoning(self, text: str) -> None: ...

    @abstractmethod
    def write_signature(self, signature: ProviderData) -> None: ...

    @abstractmethod
    def write_call_start(self, call: CallStart) -> None: ...

    @abstractmethod
    def write_arguments(self, text: str) -> None: ...

    @abstractmethod
    def write_call_end(self) -> None: ...

    @abstractmethod
    def write_finish(self, finish: Finish) -> None: ...

    @abstractmethod
    def write_ping(self) -> None: ...

    @abstractmethod
    def write_error(self, error: CallwrightError) -> None: ...

    @abstractmethod
    def build_body(self, events: list[Event]) -> Json:
        """Return the non-streaming response for all of a turn's events."""


def decode_upstream_fields(call: CallStart) -> Json:
    """Return the upstream's fields for a relayed call. The caller overwrites the validated ones."""
    if not call.upstream_json:
        return {}
    return decode_object(call.upstream_json) or {}


def as_object(value: Any) -> Json:
    """Return `value` if it is a JSON object, and otherwise an empty object."""
    return value if type(value) is dict else {}
