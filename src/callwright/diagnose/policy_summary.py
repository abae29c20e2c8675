"""Summarize which parts of a request's policy are enforced, forwarded, validated or dropped."""

from msgspec import Struct, field, structs

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.constraints import readable
from callwright.decoding.preprocessor import PreprocessedRequest
from callwright.policy import RequestPlan


class PolicySummary(Struct, kw_only=True):
    """The grammar applies what is `enforced`, and the validator checks what is `validated`.

    The model or upstream may ignore what is `forwarded`. `dropped` includes replaced values.
    """

    enforced: list[str] = []
    forwarded: list[str] = field(default=[], name="carried")
    validated: list[str] = field(default=[], name="checked")
    dropped: list[str] = []
    prompt: str | None = None
    grammar: str | None = None


def summarize_decoding_policy(
    preprocessed: PreprocessedRequest, traced_adjustments: list[Adjustment]
) -> PolicySummary:
    plan = preprocessed.plan
    constraint = preprocessed.constraint
    summary = PolicySummary(forwarded=_describe_forwarded(plan), prompt=preprocessed.prompt.text)
    unenforced = []
    if constraint:
        summary.grammar = readable(constraint.lark())
        summary.enforced = _describe_guarantees(plan)
        if names := [
            tool.name for tool in plan.policy.callable_tools if not (tool.strict or tool.custom)
        ]:
            summary.enforced.append(f"types, enums and required keys of {_format_names(names)}")
        summary.validated.append("the policy again, on the finished turn")
        unenforced = constraint.list_unenforced_keywords("lark")
        summary.validated += [f"{item} (not in the grammar)" for item in unenforced]
    response_format = plan.request.response_format
    if response_format and not response_format.strict:
        summary.enforced.append("response_format: the text is JSON")
    # Duplicates are compared as text, because a legacy trace does not record the actions.
    listed_texts = set(map(str, unenforced))
    for adjustment in plan.adjustments + traced_adjustments:
        if str(adjustment) not in listed_texts:
            listed_texts.add(str(adjustment))
            _add_adjustment(summary, adjustment)
    return summary


def summarize_hosted_policy(plan: RequestPlan, adjustments: list[Adjustment]) -> PolicySummary:
    summary = PolicySummary(
        forwarded=_describe_guarantees(plan) + _describe_forwarded(plan),
        validated=["the policy, on the finished turn"],
    )
    for adjustment in adjustments:
        _add_adjustment(summary, adjustment)
    return summary


def _add_adjustment(summary: PolicySummary, adjustment: Adjustment) -> None:
    match adjustment.action:
        case AdjustmentAction.VALIDATED:
            summary.validated.append(str(adjustment))
        case AdjustmentAction.MASKED | AdjustmentAction.TOKEN_REJECTED:
            summary.enforced.append(str(adjustment))
        case AdjustmentAction.DROPPED | AdjustmentAction.REPLACED:
            summary.dropped.append(str(adjustment))


def _describe_guarantees(plan: RequestPlan) -> list[str]:
    guarantees = [_describe_choice(plan)]
    if plan.policy.callable_tools and not plan.policy.allows_parallel_calls:
        guarantees.append("parallel calls off: at most one call")
    if strict_names := [tool.name for tool in plan.policy.callable_tools if tool.strict]:
        guarantees.append(f"strict: the schema of {_format_names(strict_names)}")
    if custom_names := [tool.name for tool in plan.policy.callable_tools if tool.custom]:
        guarantees.append(f"the input format of {_format_names(custom_names)}")
    response_format = plan.request.response_format
    if response_format and response_format.strict:
        guarantees.append("strict response_format: the text matches its schema")
    return guarantees


def _describe_choice(plan: RequestPlan) -> str:
    choice = plan.policy.choice
    names = _format_names([tool.name for tool in plan.policy.callable_tools])
    if choice.mode == "none":
        return "tool_choice none: no call" if plan.request.tools else "no tools: no call"
    if choice.is_named:
        return f"a named tool: a call to {names}"
    field_name = "tool_choice" if choice.names is None else "allowed_tools"
    guarantee = "at least one call" if choice.mode == "required" else "text, or calls"
    return f"{field_name} {choice.mode}: {guarantee} to {names}"


def _describe_forwarded(plan: RequestPlan) -> list[str]:
    request = plan.request
    descriptions = []
    if names := [tool.name for tool in request.tools if not tool.deferred]:
        descriptions.append(f"descriptions and schemas of {_format_names(names)}")
    settings = structs.asdict(request.sampling)
    for name, value in structs.asdict(request.thinking).items():
        settings[f"thinking {name}"] = value
    values = [f"{name} {value!r}" for name, value in settings.items() if value not in (None, [])]
    if values:
        descriptions.append(", ".join(values))
    return descriptions


def _format_names(names: list[str], max_count: int = 4) -> str:
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text
