"""Validates one attempt at a turn, and withholds the output that a retry would have to retract."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from callwright.adjustments import AdjustmentAction
from callwright.backends.protocol import TurnStream
from callwright.errors import CallwrightError, PolicyViolation
from callwright.events import (
    ArgumentsDelta,
    BuiltinCall,
    CallStart,
    Event,
    Finish,
    MalformedCall,
    Relayed,
    TextDelta,
)
from callwright.model import RejectedTurnError, validate_stream
from callwright.retries.correction import LIMIT_VIOLATIONS

# The first event of a turn that the validator rejects has one of these types, or follows one.
_CHECKED_TYPES = frozenset({CallStart, MalformedCall, BuiltinCall, Finish})


class Attempt:
    """Streams one attempt. Unless `is_final` is true, output that can still fail is withheld.

    With `withholds_all`, or if the request does not stream, nothing is released until the attempt
    has passed.
    """

    def __init__(self, stream: TurnStream, *, is_final: bool, withholds_all: bool) -> None:
        plan = stream.plan
        self._stream = stream
        self._is_final = is_final
        self._raw_events: list[Event] = []
        self._relayed_count = 0  # The number of `Relayed` events that were released.
        # Text from two attempts would not be one JSON value.
        self._withholds_text = not is_final and _can_json_turn_fail(stream)
        is_relayed = plan.relayed_request is not None
        self._withholds_all = (
            withholds_all or not plan.request.stream or (self._withholds_text and is_relayed)
        )
        self._is_withholding = self._withholds_all
        self._withheld: list[Event] = []

    async def read_events(self) -> AsyncGenerator[list[Event]]:
        """Yield the events that the client may receive. A violation is a RejectedTurnError."""
        plan = self._stream.plan
        try:
            async with (
                aclosing(self._read_raw_events()) as raw_events,
                aclosing(validate_stream(TurnStream(plan, raw_events))) as batches,
            ):
                async for events in batches:
                    if released := self._release_events(events):
                        yield released
        except PolicyViolation as violation:
            if not self._is_final and violation.violation_type not in LIMIT_VIOLATIONS:
                await self._read_to_finish()
            raise RejectedTurnError(violation, plan, self._raw_events) from None

    def list_unsent_relayed_events(self) -> list[Event]:
        """Return the events of a rejected attempt that close the blocks which it has opened."""
        if self._withholds_all:
            return []
        events: list[Event] = [event for event in self._raw_events if type(event) is Relayed]
        return events[self._relayed_count :]

    async def _read_raw_events(self) -> AsyncGenerator[list[Event]]:
        """Split each batch, so that the text before a violation does not depend on chunking."""
        async for events in self._stream.events:
            self._raw_events += events
            start = 0
            for index, event in enumerate(events):
                if index and type(event) in _CHECKED_TYPES:
                    yield events[start:index]
                    start = index
            yield events[start:]

    async def _read_to_finish(self) -> None:
        """Read the remainder of a rejected attempt, for its usage, stop reason and other calls."""
        limits = self._stream.plan.limits
        remaining_calls = limits.calls
        remaining_characters = limits.argument_bytes
        try:
            async for events in self._stream.events:
                self._raw_events += events
                for event in events:
                    if type(event) is CallStart:
                        remaining_calls -= 1
                    elif isinstance(event, ArgumentsDelta | TextDelta):
                        remaining_characters -= len(event.text)
                if remaining_calls < 0 or remaining_characters < 0:
                    return
        except CallwrightError:
            return  # Without `Finish` there is no retry, and the client receives the violation.

    def _release_events(self, events: list[Event]) -> list[Event]:
        released: list[Event] = []
        for event in events:
            self._is_withholding = self._is_withholding or self._must_withhold(event)
            if self._is_withholding:
                self._withheld.append(event)
            else:
                self._relayed_count += type(event) is Relayed
                released.append(event)
        if type(events[-1]) is Finish:
            released += self._withheld
        return released

    def _must_withhold(self, event: Event) -> bool:
        if type(event) is TextDelta:
            return self._withholds_text
        if type(event) is not CallStart or self._is_final:
            return False
        return _can_call_fail(self._stream, event.name)


def _can_call_fail(stream: TurnStream, tool_name: str) -> bool:
    plan = stream.plan
    if plan.is_lenient:
        return not plan.allows_parallel_calls
    if not _has_grammar(stream):
        return True
    tool = next((tool for tool in plan.callable_tools if tool.name == tool_name), None)
    if tool is None:
        return True
    return bool(tool.strict or tool.custom) and _is_unenforced(stream, f"tool {tool_name}")


def _can_json_turn_fail(stream: TurnStream) -> bool:
    response_format = stream.plan.policy.response_format
    if response_format is None:
        return False
    if response_format.strict and (
        not _has_grammar(stream) or _is_unenforced(stream, "response_format")
    ):
        return True
    return any(_can_call_fail(stream, tool.name) for tool in stream.plan.callable_tools)


def _has_grammar(stream: TurnStream) -> bool:
    """Return whether a grammar is certain to constrain the turn."""
    if stream.transcript is None or _is_unenforced(stream, "tools"):
        return False
    return stream.transcript.constrain_auto or stream.plan.tool_choice.mode == "required"


def _is_unenforced(stream: TurnStream, field: str) -> bool:
    return any(
        adjustment.action is AdjustmentAction.VALIDATED and adjustment.field == field
        for adjustment in stream.plan.adjustments
    )
