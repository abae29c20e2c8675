"""Runs the rounds: sends a request, validates the complete turn, runs its calls, and repeats."""

from collections.abc import Awaitable, Callable

from msgspec import structs

from callwright.conversation import Call, Message, Request, Text, ToolChoice, ToolResult
from callwright.errors import (
    BackendError,
    CallwrightError,
    PolicyViolation,
    RequestError,
    ViolationType,
)
from callwright.events import CallStart, Event, Turn
from callwright.loop import outcomes
from callwright.loop.execution import Invocation, ToolTimeoutError
from callwright.loop.functions import ToolError
from callwright.loop.options import RunOptions
from callwright.loop.outcomes import CallMade, LoopError, Outcome
from callwright.loop.serialization import decode_arguments, serialize_result
from callwright.model import GeneratedTurn, RejectedTurnError

_ERROR_TYPES_BY_VIOLATION: dict[ViolationType | None, type[LoopError]] = {
    ViolationType.MISSING_CALL: outcomes.MissingCall,
    ViolationType.CALL_UNDER_NONE: outcomes.ForbiddenCall,
    ViolationType.WRONG_TOOL: outcomes.ForbiddenCall,
    ViolationType.UNKNOWN_TOOL: outcomes.ForbiddenCall,
    ViolationType.PARALLEL_CALLS: outcomes.TooManyCalls,
    ViolationType.TOO_MANY_CALLS: outcomes.TooManyCalls,
    ViolationType.INVALID_REPLY: outcomes.BadTurn,
    None: outcomes.BadTurn,  # The endpoint did not report the violation's type.
}

# The model receives these for calls without a return value. They omit exception messages, which
# may contain secrets.
_NOT_RUN = "This call was not run."
_FAILED = "This call failed."
_TIMED_OUT = "This call timed out. It may have taken effect."
_INTERRUPTED = "This call was interrupted. It may have taken effect."
_UNSERIALIZABLE = "This call ran, but serializing its result failed."


class Runner:
    """The state of one run.

    It awaits only `generate_turn` and `run_tool`, so the same code serves `ToolLoop.run`, whose
    callbacks block, and `ToolLoop.arun`, whose callbacks suspend.
    """

    def __init__(
        self,
        options: RunOptions,
        messages: list[Message],
        generate_turn: Callable[[Request], Awaitable[GeneratedTurn]],
        run_tool: Callable[[Invocation, float | None], Awaitable[None]],
    ) -> None:
        self._options = options
        self._generate_turn = generate_turn
        self._run_tool = run_tool
        self._outcome = Outcome(transcript=messages)
        self._unvalidated_events: list[Event] = []

    async def run_rounds(self) -> Outcome:
        """Repeats rounds until the model answers without a tool call."""
        outcome = self._outcome
        try:
            while True:
                turn = await self._get_next_turn()
                invocations = [self._bind_call(call) for call in turn.calls]
                self._unvalidated_events = []
                outcome.transcript.append(Message("assistant", turn.parts))
                if not invocations:
                    outcome.answer = _extract_answer(turn)
                    return outcome
                await self._run_calls(invocations)
        except BaseException as error:
            self._attach_progress(error)
            raise

    def _attach_progress(self, error: BaseException) -> None:
        """Records the calls on any exception, including KeyboardInterrupt and CancelledError."""
        outcome = self._outcome
        vars(error).update(transcript=outcome.transcript, calls=outcome.calls)
        if isinstance(error, LoopError):
            if self._unvalidated_events:
                error.turn = Turn.from_events(self._unvalidated_events)
        elif outcome.calls:
            names = ", ".join(call.name for call in outcome.calls)
            error.add_note(f"Tool calls started: {names}. See this exception's `calls`.")

    def _build_request(self) -> Request:
        options = self._options
        outcome = self._outcome
        choice = options.request.tool_choice
        if outcome.rounds == options.max_rounds or len(outcome.calls) == options.max_calls:
            choice = ToolChoice("none")
        elif choice and outcome.rounds > 1:
            # If every round required a call, the model could never answer.
            allowed_names = None if choice.is_named else choice.names
            choice = ToolChoice("auto", allowed_names)
        messages = options.request.messages + outcome.transcript
        return options.request.copy_with(messages=messages, tool_choice=choice)

    async def _get_next_turn(self) -> Turn:
        outcome = self._outcome
        outcome.rounds += 1
        try:
            generated = await self._generate_turn(self._build_request())
        except RejectedTurnError as error:
            self._unvalidated_events = error.raw_events
            _check_raw_turn(error.turn, error.raw_events)
            raise _convert_error(error) from error
        except (PolicyViolation, BackendError, RequestError) as error:
            raise _convert_error(error) from error
        turn = generated.turn
        self._unvalidated_events = generated.raw_events
        _check_raw_turn(turn, generated.raw_events)

        max_calls = self._options.max_calls
        remaining_calls = max_calls - len(outcome.calls)
        if len(turn.calls) > remaining_calls:
            raise outcomes.TooManyCalls(
                f"The model made {len(turn.calls)} calls, and max_calls={max_calls} "
                f"allows {remaining_calls} more."
            )

        assert turn.finish
        for name, token_count in structs.asdict(turn.finish.usage).items():
            setattr(outcome.usage, name, getattr(outcome.usage, name) + token_count)
        # Generation can append adjustments, so they are read only after the last event.
        adjusted = outcome.adjusted + [str(adjustment) for adjustment in generated.plan.adjustments]
        outcome.adjusted = list(dict.fromkeys(adjusted))
        return turn

    def _bind_call(self, call: Call) -> Invocation:
        try:
            function = self._options.functions[call.name].bind_arguments(call.arguments)
            record = CallMade(call.id, call.name, decode_arguments(call.arguments))
        except ValueError as error:
            raise outcomes.InvalidCall(f"Invalid arguments for {call.name!r}: {error}") from error
        return Invocation(record, function)

    async def _run_calls(self, invocations: list[Invocation]) -> None:
        # Every call has a result from the start, so the transcript is valid whenever the run ends.
        results = [
            ToolResult(item.record.id, [Text(_NOT_RUN)], is_error=True) for item in invocations
        ]
        self._outcome.transcript.append(Message("tool", [*results]))
        for invocation, result in zip(invocations, results, strict=True):
            await self._run_call(invocation, result)

    async def _run_call(self, invocation: Invocation, result: ToolResult) -> None:
        record = invocation.record
        self._outcome.calls.append(record)
        result.content = [Text(_INTERRUPTED)]
        try:
            await self._run_tool(invocation, self._options.tool_timeout)
        except ToolError as error:
            record.error = error
            result.content = [Text(serialize_result(str(error)))]
        except ToolTimeoutError as error:
            record.error = error
            result.content = [Text(_TIMED_OUT)]
            raise outcomes.ToolFailed(f"Tool {record.name!r} timed out: {error}.") from error
        except Exception as error:
            record.error = error
            result.content = [Text(_FAILED)]
            message = f"Tool {record.name!r} failed: {type(error).__name__}: {error}"
            raise outcomes.ToolFailed(message) from error
        except BaseException as error:
            record.error = error
            raise
        else:
            _store_result(record, result)


def _store_result(record: CallMade, result: ToolResult) -> None:
    try:
        result.content = [Text(serialize_result(record.result))]
    except Exception as error:
        record.error = error
        result.content = [Text(_UNSERIALIZABLE)]
        raise outcomes.ToolFailed(
            f"Tool {record.name!r} ran, but its result cannot be serialized: {error}. "
            "The result is in `calls`."
        ) from error
    result.is_error = False


def _check_raw_turn(turn: Turn, raw_events: list[Event]) -> None:
    """Applies stricter rules than the server does, because these calls are about to run."""
    if turn.finish is None:
        return
    match turn.finish.reason:
        case "refusal":
            refusal = turn.finish.refusal or turn.text
            raise outcomes.Refused(
                f"The model refused: {refusal}" if refusal else "The model refused."
            )
        case "length":
            raise outcomes.CutOff("The model's turn was truncated at the token limit.")
        case "pause":
            raise outcomes.CutOff("The model's turn was paused by its provider.")

    # The validator replaces these ids, and a call that was delivered twice would then run twice.
    call_ids = [event.id for event in raw_events if type(event) is CallStart]
    if not all(call_ids) or len(set(call_ids)) < len(call_ids):
        raise outcomes.InvalidCall(
            f"Tool call ids must be non-empty and unique; received {call_ids}."
        )


def _extract_answer(turn: Turn) -> str:
    """Omits commentary, unless the turn has no other text."""
    texts = [part.text for part in turn.parts if type(part) is Text and part.phase != "commentary"]
    return "".join(texts) or turn.text


def _convert_error(error: CallwrightError) -> LoopError:
    error_type: type[LoopError] = outcomes.RequestFailed
    if error.code == PolicyViolation.code:  # Raised in this process or by a callwright server.
        error_type = _ERROR_TYPES_BY_VIOLATION.get(error.violation_type, outcomes.InvalidCall)
    converted = error_type(error.message, param=error.param)
    for note in getattr(error, "__notes__", ()):
        converted.add_note(note)
    converted.status = error.status
    converted.code = error.code
    converted.violation_type = error.violation_type
    return converted
