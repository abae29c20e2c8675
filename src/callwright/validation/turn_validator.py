"""Validates a turn's events against the tool policy and the response format of its request."""

from callwright.adjustments import Adjustment, AdjustmentAction, record_repair
from callwright.conversation import CUSTOM_INPUT_KEY, CustomInput, Tool
from callwright.errors import PolicyViolation, ViolationType
from callwright.events import (
    ArgumentsDelta,
    BuiltinCall,
    CallEnd,
    CallStart,
    Event,
    Finish,
    MalformedCall,
    Relayed,
    Repair,
    TextDelta,
    TextEnd,
    UnfinishedCall,
)
from callwright.jsontext import (
    decode_object,
    exceeds_text_depth,
    find_duplicate_key,
    is_json_object,
)
from callwright.policy import RequestPlan
from callwright.schema import find_custom_input_error, validator
from callwright.validation.closing_brace import is_truncated_object
from callwright.validation.tool_call_buffer import ToolCallBuffer

_MAX_QUOTED_OUTPUT = 2000  # The characters of model output that an error message may quote.
_MAX_QUOTED_NAME = 200


class TurnValidator:
    """Validates one turn. No call looks finished to the client until the turn has passed.

    With `delivers_violations`, only an exceeded limit or a truncated or unreadable call fails it.
    """

    def __init__(self, plan: RequestPlan, delivers_violations: bool = False) -> None:
        self.is_finished = False  # True once the `Finish` event has passed.
        self._plan = plan
        self._delivers_violations = delivers_violations
        self._buffer = ToolCallBuffer(plan.request.messages)
        self._has_events = False
        self._call_count = 0
        self._has_provider_call = False  # The provider executed a declared and allowed tool.
        self._open_call: CallStart | None = None
        self._tool: Tool | None = None  # The declaration for `_open_call`, if there is one.
        self._arguments: list[str] = []
        self._remaining_argument_bytes = plan.limits.argument_bytes
        self._unfinished_markup: str | None = None
        response_format = plan.policy.response_format
        is_strict = response_format is not None and response_format.strict
        self._answer: list[str] | None = [] if is_strict else None  # The text to validate.
        self._text_block_start = 0  # The index in `_answer` of the open block's first delta.

    def validate_events(self, events: list[Event]) -> list[Event]:
        """Validate the turn's next events, and return those that the client may receive now.

        Raises PolicyViolation, after which the validator must not be used again.
        """
        is_first_batch = not self._has_events
        self._has_events = True
        for event in events:
            if type(event) is ArgumentsDelta:  # The most frequent event, so it is checked inline.
                text = event.text
                self._arguments.append(text)
                byte_count = len(text) if text.isascii() else len(text.encode())
                self._remaining_argument_bytes -= byte_count
                if self._remaining_argument_bytes < 0:
                    raise _build_size_violation(self._plan.limits.argument_bytes)
            elif type(event) is TextDelta:
                if self._answer is not None:
                    self._answer.append(event.text)
            elif type(event) is not Relayed:
                self._check_event(event)
        if is_first_batch and self.is_finished and not self._plan.request.stream:
            return self._buffer.process_complete_turn(events)
        return self._buffer.process_events(events)

    def _check_event(self, event: Event) -> None:
        if type(event) is CallStart:
            self._check_call_start(event)
        elif type(event) is CallEnd:
            self._check_call_end()
        elif type(event) is Finish:
            self._check_finish(event)
        elif type(event) is BuiltinCall:
            self._check_builtin_call(event)
        elif type(event) is TextEnd:
            self._end_text_block(event.phase)
        elif type(event) is Repair:
            record_repair(self._plan.adjustments, event.type, event.detail)
        elif type(event) is UnfinishedCall:
            self._unfinished_markup = event.raw
        elif type(event) is MalformedCall:
            markup = event.raw[:_MAX_QUOTED_OUTPUT]
            message = f"The model wrote a call that cannot be read ({event.reason}): {markup}"
            raise PolicyViolation(ViolationType.MALFORMED_CALL, message)

    def _reject_unless_lenient(self, violation_type: ViolationType, message: str) -> None:
        """Under plain `auto` on a hosted API, the violation is only reported."""
        if self._plan.is_lenient:
            self._report_delivered(violation_type)
        else:
            self._reject_turn(PolicyViolation(violation_type, message))

    def _reject_turn(self, violation: PolicyViolation) -> None:
        """Raise `violation`, unless violations are delivered."""
        if not self._delivers_violations:
            raise violation
        self._report_delivered(violation.violation_type)

    def _report_delivered(self, violation_type: ViolationType) -> None:
        self._plan.tolerated_violations.append(violation_type)
        detail = f"delivered despite {violation_type}"
        adjustment = Adjustment("output", AdjustmentAction.FORWARDED, detail)
        if adjustment not in self._plan.adjustments:
            self._plan.adjustments.append(adjustment)

    def _end_text_block(self, phase: str | None) -> None:
        """Discard commentary, because the response format applies only to the final answer."""
        if self._answer is None:
            return
        if phase == "commentary":
            del self._answer[self._text_block_start :]
        self._text_block_start = len(self._answer)

    def _count_call(self, name: str) -> None:
        plan = self._plan
        self._call_count += 1
        if plan.policy.choice.mode == "none":
            self._reject_turn(_build_none_violation(name))
        elif self._call_count > 1 and not plan.policy.allows_parallel_calls:
            message = "The model made a second call, though parallel calls are off."
            self._reject_turn(PolicyViolation(ViolationType.PARALLEL_CALLS, message))
        if self._call_count > plan.limits.calls:
            raise PolicyViolation.from_call_limit(plan.limits.calls)

    def _check_call_start(self, call: CallStart) -> None:
        plan = self._plan
        self._count_call(call.name)
        callable_tools = plan.policy.callable_tools
        self._tool = next((tool for tool in callable_tools if tool.name == call.name), None)
        if self._tool is None and not self._is_allowed_provider_tool(call.name):
            if not any(tool.name == call.name for tool in plan.policy.tools):
                message = f"The model called {_quote_name(call.name)}, which is not declared."
                self._reject_unless_lenient(ViolationType.UNKNOWN_TOOL, message)
            elif plan.policy.choice.mode != "none":  # `_count_call` has reported that case.
                self._reject_turn(_build_wrong_tool_violation(call.name))
        self._open_call = call
        self._arguments = []
        self._remaining_argument_bytes = plan.limits.argument_bytes

    def _is_allowed_provider_tool(self, name: str) -> bool:
        if self._plan.relayed_request is None:
            return False
        allowed_names = self._plan.policy.choice.names
        if allowed_names is not None and name not in allowed_names:
            return False
        unsupported = self._plan.request.unsupported
        return unsupported.has_unlisted_tools or name in unsupported.provider_tools

    def _check_builtin_call(self, call: BuiltinCall) -> None:
        plan = self._plan
        # Some hosted models search without a declared tool, so only an explicit `none` forbids it.
        if plan.request.tool_choice and plan.policy.choice.mode == "none":
            self._reject_turn(_build_none_violation(call.name))
            return
        if not call.is_client_executed:
            self._has_provider_call |= call.is_declared and call.is_allowed
            return
        if not call.is_declared and call.may_be_provider_call and plan.is_lenient:
            self._report_delivered(ViolationType.UNKNOWN_TOOL)
            return
        self._count_call(call.name)
        if not call.is_declared:
            name = _quote_name(call.name)
            message = f"The model called the built-in {name}, which is not declared."
            self._reject_turn(PolicyViolation(ViolationType.UNKNOWN_TOOL, message))
        elif not call.is_allowed:
            self._reject_turn(_build_wrong_tool_violation(call.name))

    def _check_call_end(self) -> None:
        assert self._open_call is not None
        arguments = "".join(self._arguments)
        if not arguments or arguments.isspace():
            arguments = "{}"
        self._check_arguments(self._open_call.name, arguments)
        self._open_call = None

    def _check_arguments(self, name: str, arguments: str) -> None:
        tool = self._tool
        limits = self._plan.limits
        subject = f"The arguments for {_quote_name(name)}"
        if exceeds_text_depth(arguments, limits.depth):
            message = f"{subject} nest deeper than the limit of {limits.depth} (limits.depth)."
            raise PolicyViolation(ViolationType.ARGUMENTS_TOO_DEEP, message)
        if not is_json_object(arguments):
            message = f"{subject} are not one JSON object: {arguments[:_MAX_QUOTED_OUTPUT]}"
            if not self._allows_truncated_arguments() and is_truncated_object(arguments):
                raise PolicyViolation(ViolationType.MALFORMED_ARGUMENTS, message)
            self._reject_unless_lenient(ViolationType.MALFORMED_ARGUMENTS, message)
            return
        error = None
        if tool and tool.custom:
            # Never tolerated: the client would receive one value after another was validated.
            if pointer := find_duplicate_key(arguments):
                message = f"{subject} have a duplicate key at {pointer[:_MAX_QUOTED_NAME]}."
                raise PolicyViolation(ViolationType.INVALID_ARGUMENTS, message)
            error = self._find_custom_input_error(tool.custom, arguments)
        elif tool and tool.strict:
            error = validator(tool.parameters, limits).problem(arguments)
        if error:
            message = f"{subject} do not match the tool's schema: {error}"
            self._reject_unless_lenient(ViolationType.INVALID_ARGUMENTS, message)

    def _allows_truncated_arguments(self) -> bool:
        """Under plain `auto` they are delivered, if the client will see that they are invalid."""
        if not self._plan.is_lenient or (self._tool and self._tool.custom):
            return False  # A custom tool's input is plain text, so any prefix looks complete.
        request = self._plan.request
        # Anthropic's SDK completes streamed JSON, so `{"amount":25` would become a valid call.
        return not (request.stream and request.raw and request.raw.dialect == "messages")

    def _find_custom_input_error(self, custom: CustomInput, arguments: str) -> str | None:
        text = (decode_object(arguments) or {}).get(CUSTOM_INPUT_KEY)
        if type(text) is not str:
            return "no input text"
        return find_custom_input_error(custom, text, self._plan.limits)

    def _check_finish(self, finish: Finish) -> None:
        # Only a client of the upstream's dialect can continue a paused turn.
        is_paused = finish.reason == "pause" and self._plan.relayed_request is not None
        if not is_paused and finish.reason not in ("length", "refusal"):
            self._check_complete_turn()
        self.is_finished = True

    def _check_complete_turn(self) -> None:
        """Apply the rules that a truncated, refused or paused turn is exempt from."""
        if self._open_call or self._unfinished_markup is not None:
            markup = self._unfinished_markup or "".join(self._arguments)
            message = f"The model stopped inside a call: {markup[:_MAX_QUOTED_OUTPUT]}"
            raise PolicyViolation(ViolationType.MALFORMED_CALL, message)
        if self._call_count:
            return
        if self._plan.policy.choice.mode == "required" and not self._has_provider_call:
            message = "The model made no call, though tool_choice requires one."
            self._reject_turn(PolicyViolation(ViolationType.MISSING_CALL, message))
        response_format = self._plan.policy.response_format
        if self._answer is None or response_format is None or response_format.schema is None:
            return
        answer = "".join(self._answer)
        if error := validator(response_format.schema, self._plan.limits).problem(answer):
            message = f"The response does not match its format: {error}"
            self._reject_turn(PolicyViolation(ViolationType.INVALID_REPLY, message))


def _quote_name(name: str) -> str:
    return repr(name[:_MAX_QUOTED_NAME])


def _build_none_violation(name: str) -> PolicyViolation:
    message = f"The model called {_quote_name(name)}, though the request allows no call."
    return PolicyViolation(ViolationType.CALL_UNDER_NONE, message)


def _build_wrong_tool_violation(name: str) -> PolicyViolation:
    message = f"The model called {_quote_name(name)}, which tool_choice rules out."
    return PolicyViolation(ViolationType.WRONG_TOOL, message)


def _build_size_violation(max_bytes: int) -> PolicyViolation:
    message = f"A call's arguments exceed the limit of {max_bytes} bytes (limits.argument_bytes)."
    return PolicyViolation(ViolationType.ARGUMENTS_TOO_LARGE, message)
