"""Builds the plan for serving a request on one back end. The request is never modified."""

from msgspec import Struct, structs

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.conversation import RawRequest, Request, Tool, ToolChoice, UnsupportedFields
from callwright.errors import RequestError, ViolationType
from callwright.limits import DEFAULT_LIMITS, Limits
from callwright.policy.history_repair import repair_history
from callwright.policy.schema_checks import check_schemas
from callwright.policy.tool_policy import ToolPolicy, build_tool_policy

_PLAIN_AUTO = ToolChoice("auto")


class RequestPlan(Struct, kw_only=True):
    """A validated request, with the record of how it is served."""

    request: Request  # The request that the back end serves, with its history repaired.
    policy: ToolPolicy
    adjustments: list[Adjustment]  # The back end appends its own adjustments.
    limits: Limits = DEFAULT_LIMITS
    # Set if the upstream receives the client's raw fields.
    relayed_request: RawRequest | None = None
    has_patterns: bool = False  # A grammar or a strict pattern can make validation slow.
    input_token_count: int = 0  # The prompt's length, if it is known before generation.
    is_lenient: bool = False  # Calls with undeclared names or malformed arguments are delivered.
    # The validator appends the type of each such call.
    tolerated_violations: list[ViolationType] = []

    @property
    def callable_tools(self) -> list[Tool]:
        return self.policy.callable_tools

    @property
    def tool_choice(self) -> ToolChoice:
        return self.policy.choice

    @property
    def allows_parallel_calls(self) -> bool:
        return self.policy.allows_parallel_calls


def plan_self_hosted_request(request: Request, limits: Limits = DEFAULT_LIMITS) -> RequestPlan:
    """Plan `request` for a text-only model that callwright prompts and constrains itself."""
    return _build_plan(request, limits, relayed=None, supports_media=False)


def plan_hosted_request(
    request: Request,
    dialect: str,
    limits: Limits = DEFAULT_LIMITS,
    reject_bad_calls: bool = False,
    relay: bool = True,
) -> RequestPlan:
    """Plan `request` for a hosted API in `dialect`.

    An unedited request in that dialect is relayed unless `relay` is false. Any other is converted.
    """
    raw = request.raw
    is_relayed = relay and raw is not None and raw.dialect == dialect and not request.is_edited
    plan = _build_plan(request, limits, relayed=raw if is_relayed else None, supports_media=True)
    plan.is_lenient = (
        plan.policy.choice == _PLAIN_AUTO
        and not reject_bad_calls
        and not any(tool.strict for tool in request.tools)
    )
    return plan


def _build_plan(
    request: Request, limits: Limits, relayed: RawRequest | None, supports_media: bool
) -> RequestPlan:
    adjustments = list(request.adjustments)
    if not relayed:
        _reject_required_fields(request.unsupported)
        adjustments += _list_dropped_fields(request.unsupported)
    elif request.unsupported.engine_constraints:
        adjustments += _list_unvalidated_constraints(request.unsupported)

    policy = build_tool_policy(request, limits, is_relayed=relayed is not None)
    has_patterns = check_schemas(policy, limits)
    messages = request.messages
    if not relayed:
        messages, history_adjustments = repair_history(messages, supports_media)
        adjustments += history_adjustments

    # An omitted `tool_choice` stays omitted, so that the upstream applies its own default.
    choice = policy.choice if request.tool_choice else None
    return RequestPlan(
        request=structs.replace(request, messages=messages, tools=policy.tools, tool_choice=choice),
        policy=policy,
        adjustments=adjustments,
        limits=limits,
        relayed_request=relayed,
        has_patterns=has_patterns,
    )


def _reject_required_fields(unsupported: UnsupportedFields) -> None:
    if unsupported.required:
        field, reason = next(iter(unsupported.required.items()))
        raise RequestError(f"Invalid {field}: {reason}.", param=field)


def _list_dropped_fields(unsupported: UnsupportedFields) -> list[Adjustment]:
    adjustments = [
        Adjustment(field, AdjustmentAction.DROPPED, "dropped") for field in unsupported.ignored
    ]
    for name in unsupported.provider_tools:
        detail = f"{name} left out, as only its provider has it"
        adjustments.append(Adjustment("tools", AdjustmentAction.DROPPED, detail))
    return adjustments


def _list_unvalidated_constraints(unsupported: UnsupportedFields) -> list[Adjustment]:
    """Report each relayed engine constraint, because the upstream may ignore it silently."""
    detail = "forwarded to the upstream, but not validated"
    return [
        Adjustment(field, AdjustmentAction.FORWARDED, detail)
        for field in unsupported.engine_constraints
    ]
