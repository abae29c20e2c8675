"""`Model`: a back end whose turns are validated. The server and the tool loop both use it."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from msgspec import Struct

from callwright.backends.protocol import Backend, PlanCallback, Transcript, TurnStream
from callwright.conversation import Request
from callwright.errors import BackendError, CallwrightError, PolicyViolation, SetupError
from callwright.events import CallEnd, Event, Finish, Turn
from callwright.policy import RequestPlan
from callwright.validation.turn_validator import TurnValidator

_MISSING_FINISH_MESSAGE = "The back end's response ended before its turn did."


class GeneratedTurn(Struct):
    """A complete turn that passed validation."""

    plan: RequestPlan
    turn: Turn
    raw_events: list[Event]  # From the back end, before the validator replaced any call id.


class RejectedTurnError(PolicyViolation):
    """A violation from `Model.generate_turn`, with the turn that caused it."""

    def __init__(
        self, violation: PolicyViolation, plan: RequestPlan, raw_events: list[Event]
    ) -> None:
        super().__init__(violation.violation_type, violation.message)
        self.plan = plan
        self.raw_events = raw_events
        # Its `finish` is None if the parser stopped generation at a limit.
        self.turn = Turn.from_events(raw_events)


class FailedAttempt(Struct):
    """An attempt at a turn that a retry or a fallback model replaced."""

    error: CallwrightError
    transcript: Transcript | None


type FailureCallback = Callable[[FailedAttempt], None]


class Model:
    """Starts a back end on first use, and validates every turn against its request.

    With `delivers_violations`, a streamed turn's violations are reported instead of raised.
    An instance belongs to one event loop.
    """

    def __init__(self, backend: Backend, *, delivers_violations: bool = False) -> None:
        self.is_started = False
        self.delivers_violations = delivers_violations
        self._backend = backend
        self._start_task: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        """Empty until the back end reports it, and for an upstream with no configured model."""
        return self._backend.name

    async def start(self) -> None:
        """Start the back end unless it has started. The call after a failure tries again.

        Concurrent callers share one task, so cancelling a caller does not discard a model load.
        """
        if self.is_started:
            return
        if self._start_task is None or self._start_task.done():
            self._start_task = asyncio.create_task(self._start_backend())
            self._start_task.add_done_callback(retrieve_exception)
        task = self._start_task
        await asyncio.wait([task])
        if task.cancelled():
            raise SetupError("The model was closed while it was starting.")
        task.result()

    async def close(self) -> None:
        """Cancel a start in progress, and release the back end's connections or memory."""
        if self._start_task:
            self._start_task.cancel()
            await asyncio.wait([self._start_task])
        await self._backend.close()

    def get_description(self) -> dict[str, str]:
        """Return a started model's settings for display, such as its format and context length."""
        return self._backend.get_description()

    async def list_model_names(self) -> list[str]:
        """Return `name`, or the upstream's model list if no model is configured."""
        await self.start()
        return await self._backend.list_model_names()

    async def count_tokens(self, request: Request) -> int:
        await self.start()
        return await self._backend.count_tokens(request)

    def stream_turn(
        self,
        request: Request,
        on_plan: PlanCallback | None = None,
        on_failure: FailureCallback | None = None,
    ) -> AbstractAsyncContextManager[TurnStream]:
        """Begin a turn whose events satisfy the request, or end in a CallwrightError.

        A rejected request raises on entry. Leaving the block stops generation. `on_plan` receives
        the plan before the request is sent. A subclass that retries calls `on_failure`.
        """
        return _ValidatedTurn(self, self._backend, request, on_plan)

    async def generate_turn(self, request: Request, *, strict: bool = False) -> GeneratedTurn:
        """Generate a complete turn and then validate it. A violation is a RejectedTurnError.

        `strict` also rejects the invalid calls that a hosted API delivers under plain `auto`.
        """
        await self.start()
        raw_events: list[Event] = []
        async with self._backend.open_turn(request) as stream:
            plan = stream.plan
            try:
                async for events in stream.events:
                    raw_events += events
            except PolicyViolation as violation:
                raise RejectedTurnError(violation, plan, raw_events) from None

        if strict:
            plan.is_lenient = False
        validator = TurnValidator(plan)
        try:
            if plan.has_patterns:
                events = await asyncio.to_thread(validator.validate_events, raw_events)
            else:
                events = validator.validate_events(raw_events)
        except PolicyViolation as violation:
            raise RejectedTurnError(violation, plan, raw_events) from None
        if not validator.is_finished:
            raise BackendError(_MISSING_FINISH_MESSAGE)
        return GeneratedTurn(plan, Turn.from_events(events), raw_events)

    async def _start_backend(self) -> None:
        await self._backend.start()
        self.is_started = True


class _ValidatedTurn:
    """The context of `Model.stream_turn`. A class costs less CPU than `asynccontextmanager`."""

    def __init__(
        self, model: Model, backend: Backend, request: Request, on_plan: PlanCallback | None
    ) -> None:
        self._model = model
        self._backend = backend
        self._request = request
        self._on_plan = on_plan

    async def __aenter__(self) -> TurnStream:
        if not self._model.is_started:
            await self._model.start()
        self._backend_turn = self._backend.open_turn(self._request, self._on_plan)
        stream = await self._backend_turn.__aenter__()
        self._events = validate_stream(stream, self._model.delivers_violations)
        return TurnStream(stream.plan, self._events, stream.transcript)

    async def __aexit__(self, *exception_info: Any) -> None:
        try:
            await self._events.aclose()
        finally:
            await self._backend_turn.__aexit__(*exception_info)


async def validate_stream(
    stream: TurnStream, delivers_violations: bool = False
) -> AsyncGenerator[list[Event]]:
    """Yield the non-empty batches of `stream` that the client may receive."""
    validator = TurnValidator(stream.plan, delivers_violations)
    # Patterns are matched at CallEnd and Finish, and a slow one would block other requests.
    needs_thread = stream.plan.has_patterns
    async for events in stream.events:
        if needs_thread and any(isinstance(event, CallEnd | Finish) for event in events):
            validated_events = await asyncio.to_thread(validator.validate_events, events)
        else:
            validated_events = validator.validate_events(events)
        if validated_events:
            yield validated_events
    if not validator.is_finished:
        raise BackendError(_MISSING_FINISH_MESSAGE)


def retrieve_exception[T](task: asyncio.Future[T]) -> None:
    """A done callback that keeps asyncio from logging the failure of an abandoned task."""
    if not task.cancelled():
        task.exception()
