"""Evaluate one probe's response against each row of the contract, with the server's validator."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import structs

from callwright.backends.wrappers.format_search import find_matching_formats
from callwright.conversation import Request
from callwright.diagnose import check_probes as probes
from callwright.diagnose.check_probes import ContractRow, Probe
from callwright.diagnose.protocol_errors import DecodedResponse
from callwright.diagnose.terminal import summarize_message, summarize_turn
from callwright.errors import BackendError, PolicyViolation, ViolationType
from callwright.events import Event, Turn
from callwright.policy import RequestPlan, plan_hosted_request
from callwright.validation.turn_validator import TurnValidator

RowVerdict = Literal["held", "broken", "refused", "inconclusive"]

_VIOLATION_SUFFIXES: dict[ViolationType | None, str] = {
    ViolationType.UNKNOWN_TOOL: ", with a name that was not declared",
    ViolationType.MALFORMED_ARGUMENTS: ", with arguments that are not a JSON object",
    ViolationType.MISSING_CALL: ", and no call",
}


class Evaluation(NamedTuple):
    """The verdict of one response on one row."""

    row: ContractRow
    verdict: RowVerdict
    observation: str
    is_truncated: bool = False  # The verdict is inconclusive because of the token limit.
    has_unparsed_call: bool = False  # The text contains call markup.


def evaluate_response(probe: Probe, response: DecodedResponse, api: str) -> Iterator[Evaluation]:
    """Evaluate the row that `probe` targets, and the rows that apply to every response."""
    row = probe.row
    errors = response.protocol_errors
    turn = response.turn
    if response.error:
        yield _evaluate_error(row, response.error, errors.get("finished"))
        return
    if not turn.finish:
        yield Evaluation(row, "inconclusive", next(iter(errors.values())))
        if "calls" in errors:
            yield Evaluation(probes.ANY_TOOLS, "broken", errors["calls"])
        elif probe.request.stream:
            yield Evaluation(probes.EVENT_ORDER, "broken", errors["unreadable"])
        return
    plan = plan_hosted_request(probe.request, api)
    if probe.request.stream:
        yield _build_evaluation(probes.EVENT_ORDER, errors.get("order"), "the events came in order")
    is_truncated = _is_truncated(probe.request, turn)
    if is_truncated and row is probes.TOKEN_LIMIT:
        yield _evaluate_token_limit(plan, response.events, turn)
    elif is_truncated:
        yield _evaluate_truncated_turn(row, plan, response.events, turn)
    elif turn.finish.reason in ("refusal", "pause"):
        yield Evaluation(row, "inconclusive", f"the turn ended in a {turn.finish.reason}")
    else:
        yield from _evaluate_complete_turn(row, plan, response, api)


def _build_evaluation(row: ContractRow, error: str | None, observation: str) -> Evaluation:
    if error:
        return Evaluation(row, "broken", error)
    return Evaluation(row, "held", observation)


def _evaluate_error(
    row: ContractRow, error: BackendError, protocol_error: str | None
) -> Evaluation:
    is_violation = error.code == PolicyViolation.code
    label = error.code if is_violation else error.status
    observation = f"{label}: {summarize_message(error.message)}"
    if not is_violation and error.status not in (400, 422):
        return Evaluation(row, "inconclusive", observation)
    if protocol_error:
        return Evaluation(row, "broken", f"{protocol_error}, {observation}")
    return Evaluation(row, "refused", observation)


def _is_truncated(request: Request, turn: Turn) -> bool:
    """Some servers report a normal stop for a truncated turn, so the usage is checked too."""
    assert turn.finish and request.sampling.max_tokens
    unused_tokens = request.sampling.max_tokens - turn.finish.usage.output_tokens
    return turn.finish.reason == "length" or unused_tokens in (0, -1)


def _find_violation(plan: RequestPlan, events: list[Event]) -> PolicyViolation | None:
    try:
        TurnValidator(plan).validate_events(events)
    except PolicyViolation as violation:
        return violation
    return None


def _find_row_violation(
    row: ContractRow, plan: RequestPlan, events: list[Event]
) -> PolicyViolation | None:
    """Validation stops at the first violation, so retry with invalid names and JSON tolerated."""
    for lenient in (False, True):
        violation = _find_violation(
            structs.replace(plan, is_lenient=lenient, tolerated_violations=[]), events
        )
        if violation and violation.violation_type in row.violation_types:
            return violation
    return None


def _describe_violation(violation: PolicyViolation, summary: str) -> str:
    if violation.violation_type in (ViolationType.INVALID_ARGUMENTS, ViolationType.INVALID_REPLY):
        return f"{summary}. {summarize_message(violation.message)}"
    return summary + _VIOLATION_SUFFIXES.get(violation.violation_type, "")


def _evaluate_token_limit(plan: RequestPlan, events: list[Event], turn: Turn) -> Evaluation:
    row = probes.TOKEN_LIMIT
    if turn.finish and turn.finish.reason == "length":
        return Evaluation(row, "held", "the stop reason is the token limit")
    if _find_row_violation(row, plan, events):
        observation = f"a turn at the token limit is reported as finished: {summarize_turn(turn)}"
        return Evaluation(row, "broken", observation)
    return Evaluation(row, "inconclusive", "the turn was finished within the limit")


def _evaluate_truncated_turn(
    row: ContractRow, plan: RequestPlan, events: list[Event], turn: Turn
) -> Evaluation:
    """Truncation explains missing or unfinished content, but not the calls that preceded it."""
    summary = summarize_turn(turn)
    violation = _find_row_violation(row, plan, events)
    truncation_types = (*probes.TOKEN_LIMIT.violation_types, ViolationType.INVALID_REPLY)
    if turn.calls and violation and violation.violation_type not in truncation_types:
        return Evaluation(row, "broken", _describe_violation(violation, summary))
    if row is probes.REQUIRED and turn.calls and not _find_violation(plan, events):
        return Evaluation(row, "held", summary)
    observation = f"the response was truncated at the token limit, after {summary}"
    return Evaluation(row, "inconclusive", observation, is_truncated=True)


def _evaluate_complete_turn(
    row: ContractRow, plan: RequestPlan, response: DecodedResponse, api: str
) -> Iterator[Evaluation]:
    turn = response.turn
    if row is not probes.ANY_TOOLS or not turn.calls:
        yield _evaluate_policy(row, plan, response.events, turn)
    is_call_missing = plan.policy.choice.mode == "required" and not turn.calls
    if is_call_missing and ViolationType.MISSING_CALL not in row.violation_types:
        observation = summarize_turn(turn) + _VIOLATION_SUFFIXES[ViolationType.MISSING_CALL]
        yield Evaluation(probes.REQUIRED, "broken", observation)
    if api != "responses":
        error = response.protocol_errors.get("stop")
        yield _build_evaluation(probes.STOP_REASON, error, "the stop reason matches the turn")
    if turn.calls:
        yield from _evaluate_calls(plan, response, turn, api)


def _evaluate_policy(
    row: ContractRow, plan: RequestPlan, events: list[Event], turn: Turn
) -> Evaluation:
    summary = summarize_turn(turn)
    if row is probes.TOKEN_LIMIT:
        return Evaluation(row, "inconclusive", "the turn was not truncated at the limit")
    if violation := _find_row_violation(row, plan, events):
        return Evaluation(row, "broken", _describe_violation(violation, summary))
    if row is probes.AUTO and not (turn.calls or turn.text.strip()):
        return Evaluation(row, "broken", summary)
    if plan.policy.choice.mode == "required" and not turn.calls:
        return Evaluation(row, "inconclusive", f"there was no call to evaluate, only {summary}")
    if row is probes.STRICT_TOOL and _find_violation(plan, events):
        observation = f"there was no call to the strict tool, only {summary}"
        return Evaluation(row, "inconclusive", observation)
    if matches := find_matching_formats(turn.text, plan.request.tools):
        observation = f"call markup ({matches[0].fmt.name}) was left in {summary}"
        return Evaluation(row, "held", observation, has_unparsed_call=True)
    return Evaluation(row, "held", summary)


def _evaluate_calls(
    plan: RequestPlan, response: DecodedResponse, turn: Turn, api: str
) -> Iterator[Evaluation]:
    """Evaluate names, ids and argument syntax, regardless of `tool_choice` and `strict`."""
    tools = [structs.replace(tool, strict=None) for tool in plan.request.tools]
    request = plan.request.copy_with(tools=tools, tool_choice=None, parallel_tool_calls=None)
    auto_plan = plan_hosted_request(request, api)
    violation = None
    # Under `auto` without `strict`, the contract allows a hosted model's invalid call.
    if not plan.is_lenient:
        violation = _find_row_violation(probes.ANY_TOOLS, auto_plan, response.events)
    summary = summarize_turn(turn)
    error = response.protocol_errors.get("calls")
    if violation and not error:
        error = _describe_violation(violation, summary)
    if error or not plan.is_lenient:
        yield _build_evaluation(probes.ANY_TOOLS, error, summary)
    if request.stream:
        error = response.protocol_errors.get("assembly")
        if (
            not error
            and violation
            and violation.violation_type in probes.ARGUMENT_DELTAS.violation_types
        ):
            error = f"they add up to {summary}"
        yield _build_evaluation(probes.ARGUMENT_DELTAS, error, summary)
