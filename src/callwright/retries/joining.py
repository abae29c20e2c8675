"""Joins the output of a turn's attempts into one response.

Streamed text and reasoning cannot be retracted, so a rejected attempt's stay in the response. A
non-streaming response has only the accepted attempt.
"""

from msgspec import structs

from callwright.conversation import Request
from callwright.dialects.response_relay import END_OF_RELAYED_TEXT
from callwright.events import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Event,
    Finish,
    ReasoningDelta,
    Relayed,
    TextDelta,
    Usage,
)
from callwright.model import RejectedTurnError
from callwright.policy import RequestPlan
from callwright.retries.relay import RelayRewriter, build_text_chunk

_TEXT_SEPARATOR = "\n\n"


class AttemptJoiner:
    """Converts the events that each attempt releases to the events of the client's response."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._dialect = request.raw.dialect if request.raw else ""
        self._rejected_usage = Usage()
        self._rewriter = RelayRewriter()
        self._is_relayed = False
        self._is_text_encoded = False  # Any attempt has had END_OF_RELAYED_TEXT.
        self._is_attempt_recovered = False  # The current attempt has had it.
        self._has_text = False
        self._needs_separator = False
        # A call that has been sent up to its closing brace, and the arguments sent so far.
        self._open_call: CallStart | None = None
        self._open_arguments: list[str] = []
        self._is_call_interrupted = False  # A rejected attempt left `_open_call` open.

    @property
    def has_open_call(self) -> bool:
        return self._open_call is not None

    def can_continue(self, plan: RequestPlan) -> bool:
        """Return whether an attempt with `plan` can continue the response."""
        if self._request.response_format and self._has_text:
            return False
        if self._is_relayed:
            return plan.relayed_request is not None and not self.has_open_call
        return True

    def end_attempt(self, rejection: RejectedTurnError) -> None:
        assert rejection.turn.finish is not None
        self._rejected_usage = add_usage(self._rejected_usage, rejection.turn.finish.usage)
        self._rewriter.add_rejected_attempt(rejection.raw_events)
        self._needs_separator = self._has_text
        self._is_attempt_recovered = False
        self._is_call_interrupted = self.has_open_call

    def join_events(self, events: list[Event]) -> list[Event] | None:
        """Return the events to send, or None if the accepted turn lacks the interrupted call.

        If a call was interrupted, `events` must be the complete attempt.
        """
        if self._is_call_interrupted:
            reordered_events = self._resume_open_call(events)
            if reordered_events is None:
                return None
            events = reordered_events
        joined = self._separate_relayed_text(events)
        for event in events:
            if event is END_OF_RELAYED_TEXT:
                joined += self._end_relayed_text()
            elif type(event) is Relayed:
                self._is_relayed = True
                joined.append(self._rewriter.rewrite_event(event))
            elif type(event) is Finish:
                usage = add_usage(self._rejected_usage, event.usage)
                joined.append(structs.replace(event, usage=usage))
            else:
                joined += self._track_event(event)
        return joined

    def _track_event(self, event: Event) -> list[Event]:
        if type(event) is CallStart:
            self._open_call = event
        elif type(event) is ArgumentsDelta:
            self._open_arguments.append(event.text)
        elif type(event) is ReasoningDelta and self._is_relayed and not self._is_attempt_recovered:
            return []  # It is in a `Relayed` event. With encoded text, it would be sent twice.
        elif type(event) is TextDelta:
            self._has_text = True
            if self._needs_separator:
                self._needs_separator = False
                return [TextDelta(_TEXT_SEPARATOR), event]
        return [event]

    def _separate_relayed_text(self, events: list[Event]) -> list[Event]:
        """Only Chat Completions concatenates the text of two attempts without a block boundary."""
        is_relayed_chat = self._is_relayed and self._dialect == "chat"
        if self._needs_separator and is_relayed_chat:
            for event in events:
                if event is END_OF_RELAYED_TEXT:
                    break
                if type(event) is TextDelta:
                    return [build_text_chunk(_TEXT_SEPARATOR)]
        return []

    def _end_relayed_text(self) -> list[Event]:
        """The marker applies to the remainder of the response, so it is sent only once."""
        markers: list[Event] = [] if self._is_text_encoded else [END_OF_RELAYED_TEXT]
        self._is_text_encoded = self._is_attempt_recovered = True
        return markers

    def _resume_open_call(self, events: list[Event]) -> list[Event] | None:
        """Finish the open call with the first accepted call that starts with the same text."""
        assert self._open_call is not None
        prefix = "".join(self._open_arguments)
        name, start = "", 0
        deltas: list[str] = []
        for index, event in enumerate(events):
            if type(event) is CallStart:
                name, start, deltas = event.name, index, []
            elif type(event) is ArgumentsDelta:
                deltas.append(event.text)
            elif type(event) is CallEnd and name == self._open_call.name:
                arguments = "".join(deltas)
                if arguments.startswith(prefix):
                    suffix = ArgumentsDelta(arguments.removeprefix(prefix))
                    return [suffix, event, *events[:start], *events[index + 1 :]]
        return None


def add_usage(first: Usage, second: Usage) -> Usage:
    counts = structs.asdict(first)
    return Usage(**{name: count + getattr(second, name) for name, count in counts.items()})
