"""Find the layer that caused a turn to fail. Each rule assumes that no earlier rule matched."""

import contextlib
import copy
import re
from typing import Any, Literal

from msgspec import Struct

from callwright.adjustments import AdjustmentAction
from callwright.backends.wrappers.format_search import FormatMatch, find_matching_formats
from callwright.conversation import Schema
from callwright.decoding.preprocessor import PreprocessedRequest
from callwright.diagnose.explain_inputs import ExplainInputs, TraceFile
from callwright.diagnose.protocol_errors import DecodedResponse, decode_arguments
from callwright.diagnose.replay import Replay
from callwright.diagnose.terminal import summarize_turn, truncate_text
from callwright.errors import PolicyViolation, ViolationType
from callwright.events import Turn
from callwright.formats import Format
from callwright.policy import RequestPlan
from callwright.schema import SchemaError, validator
from callwright.schema.interpreter import BOUND_TYPES
from callwright.schema.references import iter_subschemas

type Layer = Literal["request", "model", "constraint", "parser", "serving"]

_SCHEMA_VIOLATIONS = (ViolationType.INVALID_ARGUMENTS, ViolationType.INVALID_REPLY)
# Markup that a server strips from the text if it is a special token.
_SPECIAL_TOKEN = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]")

_GRAMMAR_NOT_APPLIED = (
    "The grammar forbids this output, so the model did not generate it with it. Check "
    "that the server turns tool_choice into a constraint, and that its engine applies it."
)
_BOUND_VIOLATED = (
    "The model's value breaks a bound in the schema. The bound is validated after generation, "
    "because masking it would silently change the value. State it in the prompt, or relax it."
)
_VALUE_CHANGED = (
    "The delivered value is valid, but may not be the one that the model intended. Check it "
    "against the prompt, and that the enum or pattern allows every value that the user can ask for."
)
_BOUNDS_MASKED = "Bounds were masked (mask_bounds), so the grammar may have changed a value."


class Verdict(Struct):
    layer: Layer | None  # None if no fault was found.
    reasons: list[str]
    format: str | None = None  # Another format that parses the output.


def find_root_cause(
    inputs: ExplainInputs,
    fmt: Format,
    preprocessed: PreprocessedRequest,
    replay: Replay,
    response: DecodedResponse | None,
) -> Verdict:
    # A trace's outcome does not apply to an OUTPUT file that replaces its output.
    trace = inputs.trace if inputs.trace and inputs.trace.output == inputs.output else None
    if trace and not (trace.stop or trace.violation):
        cause = trace.error or "The client disconnected, or the server stopped."
        return Verdict("serving", ["The turn was aborted before the model ended it.", cause])
    verdict = _check_output(fmt, preprocessed, replay, inputs.mask_bounds)
    if verdict is None and response:
        verdict = _check_response(replay.turn, response, preprocessed.plan)
    if verdict is None and trace and trace.error and trace.format == fmt.name:
        verdict = Verdict("serving", [f"The output is valid, but the turn failed: {trace.error}"])
    rejections = trace.list_adjustments(AdjustmentAction.TOKEN_REJECTED) if trace else []
    rejection_reasons = [f"{adjustment}." for adjustment in rejections]
    if verdict:
        verdict.reasons += rejection_reasons
        return verdict
    if rejections:
        return Verdict("constraint", [*rejection_reasons, _VALUE_CHANGED])
    return _describe_valid_turn(inputs, preprocessed.plan, replay, response)


def find_trace_root_cause(trace: TraceFile) -> Verdict:
    """Use only the recorded outcome, for a trace with no raw output."""
    if trace.violation:
        reason = "The upstream's turn broke the policy. `callwright check` shows what it enforces."
        return Verdict("constraint", [trace.error or "", reason])
    if trace.error:
        return Verdict("request" if trace.status in (400, 422) else "serving", [trace.error])
    reason = "The turn passed validation. A hosted model's raw output is not known."
    repairs = trace.list_adjustments(AdjustmentAction.REPAIRED)
    return Verdict(None, [reason, *(f"{repair}." for repair in repairs)])


def _check_output(
    fmt: Format, preprocessed: PreprocessedRequest, replay: Replay, mask_bounds: bool
) -> Verdict | None:
    """Return a verdict if the output alone explains a failure."""
    turn = replay.turn
    grammar = replay.grammar_result
    violation = replay.violation
    is_forbidden = bool(grammar and not grammar.is_accepted and not grammar.is_prefix)
    if match := _find_better_format(fmt, preprocessed, replay):
        return _describe_format_mismatch(fmt, match, replay.output)
    if violation and violation.violation_type in _SCHEMA_VIOLATIONS:
        may_be_masked = mask_bounds and is_forbidden
        if not may_be_masked and _is_bound_violation(turn, preprocessed.plan):
            return Verdict("model", [violation.message, _BOUND_VIOLATED])
    if turn.finish and turn.finish.reason == "length" and not (is_forbidden and violation):
        reason = "The output was truncated at the token limit. Raise max_tokens, or the context."
        return Verdict("serving", [reason])
    if violation:
        return _classify_violation(violation, replay)
    if is_forbidden and (error := _find_tolerated_error(turn, preprocessed.plan)):
        return Verdict("constraint", [error, _GRAMMAR_NOT_APPLIED])
    return None


def _classify_violation(violation: PolicyViolation, replay: Replay) -> Verdict:
    turn = replay.turn
    grammar = replay.grammar_result
    if turn.finish and turn.finish.reason == "stop_sequence":
        reason = f"Its stop string {turn.finish.stop_sequence!r} ended the turn."
        return Verdict("request", [reason])
    if turn.unfinished and grammar and grammar.is_prefix:
        reason = (
            "The output is a valid prefix that ends inside a call. Look for a token limit, "
            "a stop string or stop token, or a truncated stream."
        )
        return Verdict("serving", [reason])
    if grammar and not grammar.is_accepted:
        return Verdict("constraint", [violation.message, _GRAMMAR_NOT_APPLIED])
    if violation.violation_type in _SCHEMA_VIOLATIONS:
        reason = "The grammar is looser than the schema here, so only the validator detects this."
        return Verdict("constraint", [violation.message, reason])
    if turn.malformed and turn.malformed[0].duplicate_key is not None:
        reason = "A grammar cannot forbid a repeated undeclared key, so only the parser catches it."
        return Verdict("model", [violation.message, reason])
    reason = "The grammar accepts text that the parser rejects. That is a bug in callwright."
    return Verdict("parser", [violation.message, reason])


def _find_better_format(
    fmt: Format, preprocessed: PreprocessedRequest, replay: Replay
) -> FormatMatch | None:
    turn = replay.turn
    grammar = replay.grammar_result
    is_malformed = bool(turn.malformed or turn.unfinished)
    if not turn.text and not is_malformed:
        if not turn.calls:
            return None  # The output is only reasoning, where call markup is not a call.
        if grammar and grammar.is_accepted:
            return None  # The output is only calls in this format.
    tools = preprocessed.plan.request.tools
    for match in find_matching_formats(replay.output, tools, preprocessed.prompt.in_reasoning):
        if match.fmt.name == fmt.name:
            return None
        if match.turn.repairs:
            continue  # The output is not in that format either.
        if is_malformed or turn.repairs or len(match.turn.calls) > len(turn.calls):
            return match
        has_less_text = len(match.turn.text.strip()) < len(turn.text.strip())
        if has_less_text and match.rendered_calls in replay.output:
            return match
    return None


def _describe_format_mismatch(fmt: Format, match: FormatMatch, output: str) -> Verdict:
    name = match.fmt.name
    rendered = fmt.render(match.turn.calls, match.turn.text)
    without_tokens = _SPECIAL_TOKEN.sub("", rendered)
    if without_tokens != rendered and without_tokens.split() == output.split():
        reason = (
            f"This is a {fmt.name} call without its tags, which servers strip along with "
            f"special tokens. If the model generates none, try --format {name}."
        )
        return Verdict("serving", [reason], name)
    calls = summarize_turn(Turn([*match.turn.calls]))
    reason = f"The output is not in the {fmt.name} format. {name} parses it as {calls}."
    return Verdict("parser", [reason, f"Try --format {name}."], name)


class _Instance(Struct):
    """A call's arguments or a JSON response, with its schema."""

    label: str
    schema: Schema
    strict: bool | None
    text: str


def _list_instances(turn: Turn, plan: RequestPlan) -> list[_Instance]:
    tools = {tool.name: tool for tool in plan.policy.callable_tools}
    instances = []
    for call in turn.calls:
        if tool := tools.get(call.name):
            label = f"The call to {call.name!r}"
            instances.append(_Instance(label, tool.parameters, tool.strict, call.arguments))
    response_format = plan.request.response_format
    if response_format and not turn.calls:
        schema = response_format.schema or {"type": "object"}
        instances.append(_Instance("The text", schema, response_format.strict, turn.text))
    return instances


def _is_bound_violation(turn: Turn, plan: RequestPlan) -> bool:
    """Return whether the first invalid strict instance is valid once its schema has no bounds."""
    for instance in _list_instances(turn, plan):
        if instance.strict and validator(instance.schema).problem(instance.text):
            return not validator(_remove_bounds(instance.schema)).problem(instance.text)
    return False


def _remove_bounds(schema: Schema) -> Schema:
    root = copy.deepcopy(schema)
    pending = [root]
    while pending:
        node = pending.pop()
        for keyword in BOUND_TYPES:
            node.pop(keyword, None)
        # These keywords depend on a subschema failing, which it may do only because of a bound.
        pending += [child for key, child in iter_subschemas(node) if key not in ("not", "if")]
    return root


def _find_tolerated_error(turn: Turn, plan: RequestPlan) -> str | None:
    """Find an error that the validator allows, such as invalid arguments without `strict`."""
    if plan.policy.choice.is_named and len(turn.calls) > 1:
        return "A named tool is called once, and this output has more calls."
    for instance in _list_instances(turn, plan):
        with contextlib.suppress(SchemaError):  # Without `strict`, the schema may be invalid.
            if error := validator(instance.schema).problem(instance.text):
                return f"{instance.label} does not match its schema: {error}."
    return None


def _check_response(turn: Turn, response: DecodedResponse, plan: RequestPlan) -> Verdict | None:
    prefix = "The grammar and the parser agree on this output, but the client got"
    if response.error:
        return Verdict("serving", [f"{prefix} an error: {response.error}"])
    received = response.turn
    has_fewer_calls = len(received.calls) < len(turn.calls)
    if has_fewer_calls and find_matching_formats(received.text, plan.request.tools):
        reason = (
            "The client got the call as text: the server's parser is off, or for another format."
        )
        return Verdict("parser", [reason])
    reasons = []
    if received.finish and _decode_calls(received) != _decode_calls(turn):
        reasons.append(f"{prefix} {summarize_turn(received)}.")
    elif received.finish and received.text.strip() != turn.text.strip():
        reasons.append(f'{prefix} the text "{truncate_text(received.text)}".')
    reasons += [f"Protocol error: {error}." for error in response.protocol_errors.values()]
    return Verdict("serving", reasons) if reasons else None


def _decode_calls(turn: Turn) -> list[tuple[str, Any]]:
    return [(call.name, decode_arguments(call.arguments)) for call in turn.calls]


def _describe_valid_turn(
    inputs: ExplainInputs, plan: RequestPlan, replay: Replay, response: DecodedResponse | None
) -> Verdict:
    reasons = ["The parser accepts this output, and the turn satisfies the policy."]
    if repair_types := dict.fromkeys(repair.type for repair in replay.turn.repairs):
        reasons.append(f"The parser repaired the model's errors: {', '.join(repair_types)}.")
    if replay.grammar_result and not replay.grammar_result.is_accepted:
        reasons.append(
            "The grammar does not accept it, so the model did not generate it with this grammar."
        )
    if error := _find_tolerated_error(replay.turn, plan):
        reasons.append(f"{error} The request does not set strict, so the turn is delivered.")
    if inputs.mask_bounds:
        reasons.append(_BOUNDS_MASKED)
    if response:
        reasons.append("The client got that same turn.")
    else:
        reasons.append(
            "If the client got something else, the fault is in the serving layer: "
            "--received FILE compares the two."
        )
    return Verdict(None, reasons)
