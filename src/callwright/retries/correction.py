"""Decides whether a rejected turn is retried, and builds the request that retries it."""

from callwright.conversation import (
    Call,
    Message,
    Part,
    Request,
    Text,
    ToolResult,
    generate_call_id,
)
from callwright.errors import ViolationType
from callwright.events import BuiltinCall
from callwright.jsontext import is_json_object
from callwright.model import RejectedTurnError
from callwright.policy import RequestPlan
from callwright.retries.relay import append_raw_messages

LIMIT_VIOLATIONS = frozenset(
    {
        ViolationType.ARGUMENTS_TOO_DEEP,
        ViolationType.ARGUMENTS_TOO_LARGE,
        ViolationType.TOO_MANY_CALLS,
    }
)
_VALUE_VIOLATIONS = (ViolationType.INVALID_ARGUMENTS, ViolationType.INVALID_REPLY)

_CALLS_REJECTED = "No call in this turn was run."
_RESPONSE_REJECTED = "Your last response was rejected."
_REPEAT_CALLS = "Correct the error, and send every call that is still needed again."
_REPEAT_RESPONSE = "Correct the error, and respond again."
_KEEP_VALUES = "If the user asked for that value, never replace it with the limit or another value."
_MAY_ANSWER = "In that case make no call and tell the user why, in plain text."


def is_retryable(rejection: RejectedTurnError) -> bool:
    """Return whether another attempt could correct `rejection` and replace its turn."""
    finish = rejection.turn.finish
    if finish is None or finish.reason in ("length", "refusal"):
        return False
    if rejection.violation_type in LIMIT_VIOLATIONS:
        return False
    request = rejection.plan.request
    if request.prefill and request.messages and request.messages[-1].role == "assistant":
        return False  # After a correction, the model would not continue the prefilled message.
    relayed_request = rejection.plan.relayed_request
    if relayed_request and bytes(relayed_request.fields.get("conversation", b"null")) != b"null":
        return False  # The upstream has already stored the rejected turn.
    # A call to a provider's built-in tool is relayed as opaque data, so it cannot be removed.
    return not any(
        type(event) is BuiltinCall and event.is_client_executed for event in rejection.raw_events
    )


def build_retry_request(request: Request, rejection: RejectedTurnError) -> Request:
    """Return `request`, followed by the rejected turn and its violation."""
    messages = _build_correction_messages(rejection)
    if rejection.plan.relayed_request:
        return append_raw_messages(request, messages, rejection.raw_events, rejection.plan.limits)
    return request.copy_with(messages=request.messages + messages)


def _build_correction_messages(rejection: RejectedTurnError) -> list[Message]:
    parts = _build_history_parts(rejection)
    calls = [part for part in parts if type(part) is Call]
    correction = Text(_describe_violation(rejection, has_calls=bool(calls)))
    if calls:
        results: list[Part] = [ToolResult(call.id, [correction], is_error=True) for call in calls]
        return [Message("assistant", parts), Message("tool", results)]
    if any(type(part) is Text for part in parts):
        return [Message("assistant", parts), Message("user", [correction])]
    return [Message("user", [correction])]


def _build_history_parts(rejection: RejectedTurnError) -> list[Part]:
    """Return the parts of the rejected turn in a form that upstreams accept as history."""
    parts: list[Part] = []
    call_ids = {""}
    for part in rejection.turn.parts:
        if type(part) is Call:
            if not rejection.plan.request.tools:
                continue  # Some upstreams reject a call in the history of a request without tools.
            call_id = generate_call_id() if part.id in call_ids else part.id
            call_ids.add(call_id)
            arguments = part.arguments if is_json_object(part.arguments) else "{}"
            parts.append(Call(call_id, part.name, arguments))
        elif type(part) is not Text or part.text.strip():
            parts.append(part)
    return parts


def _describe_violation(rejection: RejectedTurnError, has_calls: bool) -> str:
    lines = [_CALLS_REJECTED if has_calls else _RESPONSE_REJECTED, rejection.message]
    lines.append(_describe_next_step(rejection.plan, has_calls))
    if rejection.violation_type in _VALUE_VIOLATIONS:
        lines.append(_KEEP_VALUES)  # A small model follows the last instruction most.
    allows_text = rejection.plan.tool_choice.mode == "auto"
    if rejection.violation_type is ViolationType.INVALID_ARGUMENTS and allows_text:
        lines.append(_MAY_ANSWER)
    return "\n".join(lines)


def _describe_next_step(plan: RequestPlan, has_calls: bool) -> str:
    choice = plan.tool_choice
    if choice.mode == "none":
        return "Respond again without calling a tool."
    sentences = [_REPEAT_CALLS if has_calls else _REPEAT_RESPONSE]
    if choice.mode == "required":
        sentences.append("You must call a tool.")
    if not plan.allows_parallel_calls:
        sentences.append("Make at most one call.")
    if choice.names:
        sentences.append(f"The tools that you may call: {', '.join(choice.names)}.")
    return " ".join(sentences)
