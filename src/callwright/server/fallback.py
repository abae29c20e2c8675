"""Serves a turn from a fallback model if the requested model fails before it has sent output."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.protocol import PlanCallback, TurnStream
from callwright.conversation import Request
from callwright.errors import BackendError, CallwrightError, PolicyViolation
from callwright.events import Event
from callwright.model import FailedAttempt, FailureCallback, Model
from callwright.policy import RequestPlan
from callwright.retries.correction import LIMIT_VIOLATIONS


class FallbackChain:
    """Tries the models in `names` in order. `get_model` returns one started, or raises a 503."""

    def __init__(self, names: list[str], get_model: Callable[[str], Awaitable[Model]]) -> None:
        self._names = names
        self._get_model = get_model

    @asynccontextmanager
    async def stream_turn(
        self, request: Request, on_plan: PlanCallback, on_failure: FailureCallback
    ) -> AsyncGenerator[TurnStream]:
        """Begin a turn on the first model that produces output. See `Model.stream_turn`."""
        previous_error: CallwrightError | None = None
        for name in self._names:
            report_plan = partial(_report_fallback, name, on_plan) if previous_error else on_plan
            stream = None
            has_output = False
            try:
                model = await self._get_model(name)
                async with model.stream_turn(request, report_plan, on_failure) as stream:
                    report_plan(stream.plan)
                    first_events = await _read_first_output(stream.events, request.stream)
                    has_output = True
                    async with aclosing(_prepend_batch(first_events, stream.events)) as events:
                        stream.events = events
                        yield stream
                return
            except CallwrightError as error:
                if has_output:
                    raise
                if not _allows_fallback(error):
                    # A fallback's 400 would blame the client for the requested model's failure.
                    raise previous_error or error from None
                if name == self._names[-1]:
                    raise
                on_failure(FailedAttempt(error, stream.transcript if stream else None))
                previous_error = error


def _allows_fallback(error: CallwrightError) -> bool:
    if isinstance(error, PolicyViolation):
        return error.violation_type not in LIMIT_VIOLATIONS
    return isinstance(error, BackendError) and (error.status == 429 or error.status >= 500)


def _report_fallback(name: str, on_plan: PlanCallback, plan: RequestPlan) -> None:
    adjustment = Adjustment("fallback", AdjustmentAction.REPLACED, name)
    if adjustment not in plan.adjustments:
        plan.adjustments.insert(0, adjustment)  # A long header is truncated at its end.
    on_plan(plan)


async def _read_first_output(batches: AsyncIterator[list[Event]], is_stream: bool) -> list[Event]:
    """Return the events that are sent first: one batch of a stream, or else the complete turn."""
    if is_stream:
        return await anext(batches)
    return [event async for events in batches for event in events]


async def _prepend_batch(
    first_events: list[Event], batches: AsyncIterator[list[Event]]
) -> AsyncGenerator[list[Event]]:
    yield first_events
    async for events in batches:
        yield events
