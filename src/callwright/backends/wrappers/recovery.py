"""Recovers the calls and the reasoning that an upstream returned as text or as an error."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, override

from callwright.backends.protocol import Backend, PlanCallback, TurnStream
from callwright.backends.wrappers.base import BackendWrapper
from callwright.backends.wrappers.call_repair import CallRepairer
from callwright.backends.wrappers.text_scanner import TextScanner
from callwright.conversation import Request
from callwright.dialects.failures import find_error_fields
from callwright.dialects.response_relay import END_OF_RELAYED_TEXT
from callwright.dialects.stop_reasons import NORMAL_STOP_REASONS
from callwright.errors import BackendError
from callwright.events import CallStart, Event, Finish, ReasoningDelta, TextDelta, Usage
from callwright.policy import RequestPlan


class RecoveryBackend(BackendWrapper):
    """Corrects the turns of an upstream whose own tool call parser is missing or has failed."""

    @override
    def open_turn(
        self, request: Request, on_plan: PlanCallback | None = None
    ) -> AbstractAsyncContextManager[TurnStream]:
        return _RecoveredTurn(self._backend, request, on_plan)


class _RecoveredTurn:
    """The context of one turn. A class costs less per request than `asynccontextmanager`."""

    def __init__(self, backend: Backend, request: Request, on_plan: PlanCallback | None) -> None:
        self._backend = backend
        self._request = request
        self._on_plan = on_plan
        self._plan: RequestPlan | None = None
        self._inner_turn: AbstractAsyncContextManager[TurnStream] | None = None
        self._batches: AsyncGenerator[list[Event]] | None = None  # Set if the inner turn opened.

    async def __aenter__(self) -> TurnStream:
        inner_turn = self._backend.open_turn(self._request, self._record_plan)
        try:
            stream = await inner_turn.__aenter__()
        except BackendError as error:
            if self._plan is None:
                raise
            events = await _TextRewriter(self._plan).recover_failed_generation(error)
            return TurnStream(self._plan, _yield_batch(events))
        self._inner_turn = inner_turn
        self._batches = _recover_stream(stream, self._redact_error)
        return TurnStream(stream.plan, self._batches, stream.transcript)

    async def __aexit__(self, *exception_info: Any) -> None:
        if self._batches is None:
            return
        try:
            await self._batches.aclose()
        finally:
            await self._exit_inner_turn(*exception_info)

    async def _exit_inner_turn(self, *exception_info: Any) -> None:
        inner_turn, self._inner_turn = self._inner_turn, None
        if inner_turn:
            await inner_turn.__aexit__(*exception_info)

    async def _redact_error(self, error: BackendError) -> None:
        """Exit the inner turn with `error`, because that is when a back end redacts it in place."""
        await self._exit_inner_turn(type(error), error, error.__traceback__)

    def _record_plan(self, plan: RequestPlan) -> None:
        self._plan = plan
        if self._on_plan:
            self._on_plan(plan)


class _TextRewriter:
    """Replaces a turn's text by the output of a TextScanner, once that has recovered something.

    Until then the upstream's own events pass, so that a relay loses nothing. They are withheld
    while the scanner buffers text, because a `Relayed` event contains that text too.
    """

    def __init__(self, plan: RequestPlan) -> None:
        self._scanner = _create_scanner(plan)
        self._is_relayed = plan.relayed_request is not None
        self._is_rewriting = False
        self._withheld: list[Event] = []
        self._received_texts: list[str] = []
        self._reports_malformed = not plan.is_lenient

    def add_text(self, text: str) -> None:
        self._received_texts.append(text)
        self._scanner.add_text(text)

    async def end_text(self, end: Event) -> None:
        """Decide the buffered text. `end` is the upstream's first `CallStart`, or its `Finish`."""
        scanner = self._scanner
        if scanner.markup and type(end) is Finish and end.reason in NORMAL_STOP_REASONS:
            # Compiling the parsers of several formats would block other requests.
            await asyncio.to_thread(
                scanner.recover_calls, reports_malformed=self._reports_malformed
            )
        scanner.flush_text()

    def release_events(self, events: list[Event]) -> list[Event]:
        """Add `events`, whose text the scanner has received, and return those that are decided."""
        scanner = self._scanner
        if not scanner.has_recovered and scanner.is_buffering:
            self._withheld += events
            return []
        if self._withheld:
            events = self._withheld + events
            self._withheld = []
        if scanner.has_recovered:
            events = self._replace_text(events)
        scanner.events.clear()
        return events

    async def recover_failed_generation(self, error: BackendError) -> list[Event]:
        """Finish the turn with the calls in the `failed_generation` of `error`, or raise `error`.

        That field may repeat the text that the upstream streamed before the error.
        """
        generation = find_error_fields(error.upstream_body.encode()).get("failed_generation")
        if type(generation) is not str:
            raise error
        scanner = self._scanner
        received_text = "".join(self._received_texts)
        if not generation.startswith(received_text):
            if scanner.markup:
                raise error  # The two texts may contain the same call.
            scanner.start_next_text()
        scanner.add_text(generation.removeprefix(received_text))
        await asyncio.to_thread(scanner.recover_calls)
        if not any(type(event) is CallStart for event in scanner.events):
            raise error
        return [*self.release_events([]), Finish("end", Usage())]

    def remove_relayed_reasoning(self, events: list[Event]) -> list[Event]:
        """After END_OF_RELAYED_TEXT, a relay would send the upstream's reasoning twice."""
        if self._is_rewriting and self._is_relayed:
            return [event for event in events if type(event) is not ReasoningDelta]
        return events

    def _replace_text(self, events: list[Event]) -> list[Event]:
        output: list[Event] = []
        if self._is_relayed and not self._is_rewriting:
            output.append(END_OF_RELAYED_TEXT)
        self._is_rewriting = True
        replacement = self._scanner.events
        for event in self.remove_relayed_reasoning(events):
            if type(event) is TextDelta:
                output += replacement
                replacement = []
            else:
                output.append(event)
        return output + replacement


async def _recover_stream(
    stream: TurnStream, redact_error: Callable[[BackendError], Awaitable[None]]
) -> AsyncGenerator[list[Event]]:
    rewriter: _TextRewriter | None = None  # Set once the upstream has sent text.
    repairer: CallRepairer | None = None  # Set once the upstream has sent a call of its own.
    try:
        async for events in stream.events:
            released: list[Event] = []
            suffix = events  # The events from the first call or `Finish`.
            if not repairer:
                text, end_index = _collect_text(events)
                if text:
                    rewriter = rewriter or _TextRewriter(stream.plan)
                    rewriter.add_text(text)
                if end_index == len(events):
                    released = rewriter.release_events(events) if rewriter else events
                    if released:
                        yield released
                    continue
                released, suffix = events[:end_index], events[end_index:]
                if rewriter:
                    await rewriter.end_text(suffix[0])
                    released = rewriter.release_events(released)
                if type(suffix[0]) is CallStart:
                    repairer = CallRepairer(stream.plan)
            if rewriter:
                suffix = rewriter.remove_relayed_reasoning(suffix)
            released += repairer.repair_events(suffix) if repairer else suffix
            if released:
                yield released
    except BackendError as error:
        if repairer or "failed_generation" not in error.upstream_body:
            raise
        await redact_error(error)
        yield await (rewriter or _TextRewriter(stream.plan)).recover_failed_generation(error)


def _collect_text(events: list[Event]) -> tuple[str, int]:
    """Return the text before the first call or `Finish`, and the index of that event."""
    deltas = []
    for event in events:
        if type(event) is TextDelta:
            deltas.append(event.text)
        elif type(event) is CallStart or type(event) is Finish:
            return "".join(deltas), events.index(event)
    return "".join(deltas), len(events)


def _create_scanner(plan: RequestPlan) -> TextScanner:
    policy = plan.policy
    tools = [] if policy.choice.mode == "none" else policy.tools
    # An answer in the requested response format can have the structure of an untagged call.
    allows_untagged = policy.response_format is None or policy.choice.mode == "required"
    return TextScanner(tools, allows_untagged=allows_untagged)


async def _yield_batch(events: list[Event]) -> AsyncIterator[list[Event]]:
    yield events
