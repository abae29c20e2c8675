"""`RetryingModel`: a `Model` that generates a rejected turn again."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager
from typing import override

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.protocol import Backend, PlanCallback, TurnStream
from callwright.conversation import Request
from callwright.errors import CallwrightError, ViolationType
from callwright.events import Event, Relayed
from callwright.model import FailedAttempt, FailureCallback, GeneratedTurn, Model, RejectedTurnError
from callwright.policy import RequestPlan
from callwright.retries.attempt import Attempt
from callwright.retries.correction import build_retry_request, is_retryable
from callwright.retries.joining import AttemptJoiner, add_usage

_MAX_PREAMBLE_EVENTS = 64
# Despite the correction, a model can replace a value that broke a bound with the bound itself.
_ARGUMENTS_REGENERATED = Adjustment(
    "output",
    AdjustmentAction.REPLACED,
    "invalid arguments were retried, so a value may have changed",
)


class RetryingModel(Model):
    """Generates a rejected turn again, at most `retries` times.

    With `has_fallback`, the last attempt also withholds the output that can still fail.
    """

    def __init__(self, backend: Backend, retries: int, *, has_fallback: bool = False) -> None:
        super().__init__(backend)
        self._retries = retries
        self._max_attempts = retries + 1 + has_fallback

    @override
    @asynccontextmanager
    async def stream_turn(
        self,
        request: Request,
        on_plan: PlanCallback | None = None,
        on_failure: FailureCallback | None = None,
    ) -> AsyncGenerator[TurnStream]:
        await self.start()
        turn = _RetriedTurn(self._backend, request, on_plan, on_failure)
        async with (
            aclosing(turn.run_attempts(self._retries, self._max_attempts)) as batches,
            aclosing(_defer_preamble(batches)) as events,
        ):
            await anext(batches)  # This opens the first attempt, so a rejected request raises.
            turn.stream.events = events
            yield turn.stream

    @override
    async def generate_turn(self, request: Request, *, strict: bool = False) -> GeneratedTurn:
        """Nothing is streamed, so the result has no text from a rejected attempt."""
        rejections: list[RejectedTurnError] = []
        while True:
            try:
                generated = await super().generate_turn(request, strict=strict)
                break
            except RejectedTurnError as error:
                if len(rejections) == self._retries or not is_retryable(error):
                    if rejections:
                        error.add_note(f"retries: {len(rejections)}")
                    raise
                rejections.append(error)
            except CallwrightError as error:
                if rejections:
                    rejections[-1].add_note(f"retries: {len(rejections)}; the last failed: {error}")
                    raise rejections[-1] from None
                raise
            request = build_retry_request(request, rejections[-1])

        finish = generated.turn.finish
        for rejection in rejections:
            assert finish is not None and rejection.turn.finish is not None
            finish.usage = add_usage(finish.usage, rejection.turn.finish.usage)
        _report_retries(generated.plan, [rejection.violation_type for rejection in rejections])
        return generated


class _RetriedTurn:
    """The attempts at one streamed turn."""

    stream: TurnStream  # It has the plan and the transcript of the latest attempt.

    def __init__(
        self,
        backend: Backend,
        request: Request,
        on_plan: PlanCallback | None,
        on_failure: FailureCallback | None,
    ) -> None:
        self._backend = backend
        self._request = request
        self._on_plan = on_plan
        self._on_failure = on_failure
        self._joiner = AttemptJoiner(request)
        self._retried_types: list[ViolationType] = []  # The violation of each rejected attempt.
        self._rejection: RejectedTurnError | None = None  # That of the previous attempt.

    async def run_attempts(self, retries: int, max_attempts: int) -> AsyncGenerator[list[Event]]:
        """Yield an empty batch when the first attempt is open, and then the response's events."""
        while True:
            retry_count = len(self._retried_types)
            is_final = retry_count + 1 == max_attempts
            try:
                async with self._backend.open_turn(self._request, self._report_plan) as stream:
                    self._start_attempt(stream)
                    if self._rejection is None:
                        yield []
                    withholds_all = self._joiner.has_open_call
                    attempt = Attempt(stream, is_final=is_final, withholds_all=withholds_all)
                    async with aclosing(attempt.read_events()) as batches:
                        async for events in batches:
                            if joined_events := self._join_events(events):
                                yield joined_events
                return
            except RejectedTurnError as error:
                if error is self._rejection or retry_count == retries:
                    raise
                if not is_retryable(error) or not self._joiner.can_continue(error.plan):
                    raise
                rejection = error
            except CallwrightError as error:
                raise self._rejection or error from None
            unsent_events = attempt.list_unsent_relayed_events()
            if unsent_events and (joined_events := self._join_events(unsent_events)):
                yield joined_events
            await self._prepare_retry(rejection)

    def _start_attempt(self, stream: TurnStream) -> None:
        self._report_plan(stream.plan)
        if self._rejection is None:
            self.stream = TurnStream(stream.plan, stream.events, stream.transcript)
            return
        if not self._joiner.can_continue(stream.plan):
            raise self._rejection
        if self._on_failure:
            self._on_failure(FailedAttempt(self._rejection, self.stream.transcript))
        self.stream.plan = stream.plan
        self.stream.transcript = stream.transcript

    def _join_events(self, events: list[Event]) -> list[Event]:
        joined_events = self._joiner.join_events(events)
        if joined_events is None:
            assert self._rejection is not None
            raise self._rejection
        return joined_events

    async def _prepare_retry(self, rejection: RejectedTurnError) -> None:
        try:
            # Decoding a large relayed request again would block other requests.
            self._request = await asyncio.to_thread(build_retry_request, self._request, rejection)
        except CallwrightError:
            raise rejection from None
        self._joiner.end_attempt(rejection)
        self._rejection = rejection
        self._retried_types.append(rejection.violation_type)

    def _report_plan(self, plan: RequestPlan) -> None:
        _report_retries(plan, self._retried_types)
        if self._on_plan:
            self._on_plan(plan)


def _report_retries(plan: RequestPlan, retried_types: list[ViolationType]) -> None:
    adjustments = [Adjustment("retries", AdjustmentAction.REPLACED, str(len(retried_types)))]
    if not retried_types or adjustments[0] in plan.adjustments:
        return
    if ViolationType.INVALID_ARGUMENTS in retried_types:
        adjustments.append(_ARGUMENTS_REGENERATED)
    plan.adjustments[:0] = adjustments  # A long header is truncated at its end.


async def _defer_preamble(batches: AsyncGenerator[list[Event]]) -> AsyncGenerator[list[Event]]:
    """Delay a relay's first events until one has content.

    The response headers can then report a retry, and a fallback model can still take over.
    """
    preamble: list[Event] = []
    async for events in batches:
        preamble += events
        has_content = any(type(event) is not Relayed for event in events)
        if has_content or len(preamble) > _MAX_PREAMBLE_EVENTS:
            yield preamble
            break
    async for events in batches:
        yield events
