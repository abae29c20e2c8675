"""Withholds the events that would make a call look finished, until its turn has passed."""

from callwright.conversation import Call, Message, generate_call_id
from callwright.events import (
    ArgumentsDelta,
    BuiltinCall,
    CallEnd,
    CallStart,
    Event,
    Finish,
    TextDelta,
)
from callwright.validation.closing_brace import ClosingBraceBuffer, CompleteArgumentsBuffer

_BOUNDARY_TYPES = frozenset({CallStart, CallEnd, BuiltinCall, Finish})


class ToolCallBuffer:
    """Streams a turn up to its first call's closing brace, and releases the remainder at `Finish`.

    It also normalizes what breaks clients: an empty or repeated call id, empty arguments, and
    text that is only whitespace next to a call.
    """

    def __init__(self, history: list[Message]) -> None:
        self._history = history
        self._withheld: list[Event] | None = None  # None until the first call has ended.
        # Some clients execute a call as soon as its arguments parse.
        self._brace_buffer: ClosingBraceBuffer | CompleteArgumentsBuffer | None = None
        self._brace_buffer_type: type[ClosingBraceBuffer | CompleteArgumentsBuffer] = (
            ClosingBraceBuffer
        )
        self._has_calls = False
        self._call_ids: set[str] = set()
        self._blank_text: list[str] | None = []  # None once the text is more than whitespace.

    def process_events(self, events: list[Event]) -> list[Event]:
        """Add events that passed validation, and return those that the client may receive now."""
        released: list[Event] = []
        output = released if self._withheld is None else self._withheld
        for event in events:
            if type(event) is ArgumentsDelta:
                assert self._brace_buffer is not None
                if text := self._brace_buffer.add_delta(event.text):
                    output.append(event if text is event.text else ArgumentsDelta(text))
            elif type(event) is TextDelta and self._blank_text is not None:
                # Whitespace alone next to a call ends or crashes some clients' runs.
                self._blank_text.append(event.text)
                if event.text.strip():
                    output.append(TextDelta("".join(self._blank_text)))
                    self._blank_text = None
            elif type(event) not in _BOUNDARY_TYPES:
                output.append(event)
            elif type(event) is CallStart:
                output.append(self._start_call(event))
            elif type(event) is CallEnd:
                output = self._start_withholding()
                output += self._end_call()
            elif type(event) is Finish:
                released += self._flush_turn()
                released.append(event)
            elif type(event) is BuiltinCall and event.is_client_executed and event.is_declared:
                self._has_calls = True
                output = self._start_withholding()
        return released

    def process_complete_turn(self, events: list[Event]) -> list[Event]:
        """Add a whole turn that passed validation, whose finished calls need no scan for braces."""
        self._brace_buffer_type = CompleteArgumentsBuffer
        return self.process_events(events)

    def _start_withholding(self) -> list[Event]:
        if self._withheld is None:
            self._withheld = []
        return self._withheld

    def _start_call(self, call: CallStart) -> CallStart:
        """Return `call` with an id that is unique in the conversation."""
        if not self._call_ids:
            self._call_ids = {
                part.id for message in self._history for part in message.parts if type(part) is Call
            }
        if not call.id or call.id in self._call_ids:
            call = CallStart(generate_call_id(), call.name, call.upstream_json)
        self._call_ids.add(call.id)
        self._has_calls = True
        self._brace_buffer = self._brace_buffer_type()
        self._blank_text = []
        return call

    def _end_call(self) -> list[Event]:
        assert self._brace_buffer is not None
        suffix = self._brace_buffer.flush_finished()
        self._brace_buffer = None
        return [ArgumentsDelta(suffix), CallEnd()] if suffix else [CallEnd()]

    def _flush_turn(self) -> list[Event]:
        events = self._withheld or []
        if self._brace_buffer and (suffix := self._brace_buffer.flush_truncated()):
            events.append(ArgumentsDelta(suffix))
        blank_text = "".join(self._blank_text or ())
        if blank_text and not self._has_calls:
            events.append(TextDelta(blank_text))
        return events
