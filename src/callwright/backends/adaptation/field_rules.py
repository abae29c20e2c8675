"""Rules that drop, rename, clamp or replace a field that does not bear on the contract."""

import re
from collections.abc import Iterator
from functools import partial

from msgspec import structs

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.adaptation.fields import (
    BodyField,
    FieldPattern,
    compute_digest,
    find_parents,
    format_field_name,
    read_number,
)
from callwright.backends.adaptation.rejection import TOKEN_LIMIT_FIELDS, Rejection
from callwright.backends.adaptation.rule import Condition, Rule
from callwright.conversation import Json

# The values that the APIs define. Any other is the client's error, and its rejection is returned.
_VALID_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0, 2),
    "seed": (-(2**63), 2**63),
} | dict.fromkeys(TOKEN_LIMIT_FIELDS, (1, 2**63))
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_VALID_VALUES = {
    "reasoning_effort": _EFFORTS,
    "effort": _EFFORTS,
    "verbosity": ("low", "medium", "high"),
    "detail": ("auto", "low", "high", "original"),
    "summary": ("auto", "concise", "detailed"),
    "display": ("summarized", "omitted"),
    "service_tier": ("auto", "default", "flex", "scale", "priority", "standard_only"),
    "thinking": ("disabled", "enabled", "adaptive"),
}
_VALID_FIELDS = (("stream_options",), ("store",))  # callwright sets these itself.
_ORDERED_FIELDS = ("reasoning_effort", "effort", "verbosity", "detail")
_COMMON_LEVELS = ("low", "medium", "high")
_STOP_FIELDS = ("stop", "stop_sequences")
# Fields that some upstreams have under another name, by dialect.
_SYNONYMS = {
    ("chat", "max_tokens"): "max_completion_tokens",
    ("chat", "max_completion_tokens"): "max_tokens",
    ("chat", "seed"): "random_seed",
    ("chat", "reasoning_content"): "reasoning",
    ("chat", "reasoning"): "reasoning_content",
}
_MIN_TOKEN_LIMIT = 16  # A smaller number in a rejection is not the maximum of `max_tokens`.
_MIN_THINKING_BUDGET = 1024
_BOUND_WORDING = (
    r"at (?:most|least)|\bmax|\bmin|less|greater|more than|[<>≤≥]|range|between|exceed|limit"
    r"|too (?:l|h|m|b|s)|up to|above|below|\bcap|[\[(]\d[\d.]*, ?\d"
)
_LOWER_BOUND_WORDING = r"at least|minimum|below min|>=|greater than or equal|too (?:small|low)"
_PROMPT_DEPENDENT_WORDING = r"(?:input|prompt)s?\W+tokens|remaining|your (?:prompt|messages|input)"


def propose_field_rules(rejection: Rejection, field: BodyField) -> Iterator[Rule]:
    """Yield the rules for the rejected `field`, starting with the smallest change."""
    is_valid = _is_valid_value(field)
    may_be_invalid = is_valid is None and field.name not in _STOP_FIELDS
    names_value = rejection.names_value(field)
    if is_valid is False or (may_be_invalid and names_value):
        return
    rejects_any_value = rejection.is_unsupported and not names_value

    if field.name in _VALID_RANGES:
        yield from _propose_clamp(rejection, field)
    elif field.name in _STOP_FIELDS and type(field.value) is list:
        yield from _propose_stop_rules(rejection, field)
    elif is_valid and not rejects_any_value:
        yield from _propose_replacement(rejection, field)

    yield from _propose_rename(rejection, field, rejects_any_value)

    if field.name in TOKEN_LIMIT_FIELDS:
        # Without its limit, a response can cost more.
        may_drop = rejects_any_value and not rejection.list_numbers()
    else:
        may_drop = is_valid or rejection.is_disallowed
    if may_drop:
        yield _build_drop_rule(rejection, field, rejects_any_value, bool(is_valid))


def propose_effort_rule(rejection: Rejection) -> Iterator[Rule]:
    """Some models accept tools only if reasoning, which is on by default, is turned off."""
    if rejection.body.get("tools") and rejection.has_wording(r"reasoning_effort\W+to\W+none"):
        detail = "set to none, as the upstream rejects reasoning beside tools"
        yield Rule(
            adjustment=Adjustment("reasoning_effort", AdjustmentAction.REPLACED, detail),
            edit=partial(_disable_reasoning),
            conditions=(Condition(("tools",)),),
            field_names=("reasoning_effort",),
        )


def build_rule(
    rejection: Rejection,
    field: BodyField,
    edit: partial[bool],
    change: str,
    action: AdjustmentAction = AdjustmentAction.REPLACED,
) -> Rule:
    """Build the rule for `field`, which applies only beside the other fields that are named."""
    detail = f"{change}, as the upstream rejected it"
    return Rule(
        adjustment=Adjustment(format_field_name(field.pattern), action, detail),
        edit=edit,
        conditions=rejection.build_conditions(field),
        is_reusable=not rejection.has_unknown_condition(field),
        field_names=(field.name,),
    )


def drop_field(body: Json, patterns: tuple[FieldPattern, ...], digest: bytes | None = None) -> bool:
    """Remove the fields at `patterns`; with `digest`, only those that have that value."""
    is_changed = False
    for pattern in patterns:
        for parent in find_parents(body, pattern):
            field = BodyField(pattern, pattern, parent[pattern[-1]])
            if _is_invalid_number(field) or field.contains_format:
                continue
            if digest is None or compute_digest(field.value) == digest:
                del parent[pattern[-1]]
                is_changed = True
        if is_changed and body.get(pattern[0]) == {}:
            del body[pattern[0]]
    return is_changed


def _is_valid_value(field: BodyField) -> bool | None:
    """Return None if the values of `field` are not known."""
    if field.name in _VALID_RANGES:
        minimum, maximum = _VALID_RANGES[field.name]
        number = read_number(field.value)
        return number is not None and minimum <= number <= maximum
    if field.name in _VALID_VALUES:
        value = field.value.get("type") if type(field.value) is dict else field.value
        return value in _VALID_VALUES[field.name]
    if field.path in _VALID_FIELDS or field.value == ["reasoning.encrypted_content"]:
        return True
    return None


def _is_invalid_number(field: BodyField) -> bool:
    """No rule changes such a field, so its rejection does not depend on earlier requests."""
    return field.name in _VALID_RANGES and field.value is not None and not _is_valid_value(field)


def _build_drop_rule(
    rejection: Rejection, field: BodyField, rejects_any_value: bool, is_valid: bool
) -> Rule:
    patterns: tuple[FieldPattern, ...] = (field.pattern,)
    if field.is_in_array and rejection.array_name is None:  # The text does not say which one.
        namesakes = [other for other in rejection.fields if other.name == field.name]
        patterns = tuple(other.pattern for other in namesakes if other.is_in_array)
    has_named_member = any(other.path[:-1] == field.path for other in rejection.fields)
    # The upstream may accept another level, another list or a number within a bound.
    has_bound = field.name in _VALID_RANGES and bool(rejection.list_numbers())
    has_alternatives = field.name in _VALID_VALUES or type(field.value) is list or has_bound
    is_any_value = rejects_any_value and not has_named_member
    if has_alternatives and not field.is_in_array:
        is_any_value = False
    digest = None if is_any_value else compute_digest(field.value)
    edit = partial(drop_field, patterns=patterns, digest=digest)
    rule = build_rule(rejection, field, edit, "dropped", AdjustmentAction.DROPPED)
    if field.is_in_array and not is_any_value and not is_valid:
        # The cause can be the rest of that one item.
        return structs.replace(rule, is_reusable=False)
    return rule


def _propose_rename(
    rejection: Rejection, field: BodyField, rejects_any_value: bool
) -> Iterator[Rule]:
    new_name = _SYNONYMS.get((rejection.dialect, field.name))
    if new_name is None or field.path == ("reasoning",):  # That one is not a message's text.
        return
    edit = partial(_rename_field, pattern=field.pattern, new_name=new_name)
    rule = build_rule(rejection, field, edit, f"sent as {new_name}")
    rule = structs.replace(rule, added_field=new_name)
    # An upstream that ignores the new name would seem to accept a value that is out of bounds.
    has_bound = not field.is_in_array and (
        bool(rejection.list_numbers()) or rejection.has_wording(r"\btoo\b|exceed|range")
    )
    if has_bound and not rejection.has_wording(r"instead|unknown|unrecogni[sz]ed"):
        return
    if rejects_any_value or rejection.has_word(new_name):
        yield rule
    elif not field.is_in_array:
        condition = Condition(field.pattern, compute_digest(field.value))
        yield structs.replace(rule, conditions=(*rule.conditions, condition))


def _propose_clamp(rejection: Rejection, field: BodyField) -> Iterator[Rule]:
    value = read_number(field.value)
    is_token_limit = field.name in TOKEN_LIMIT_FIELDS
    if value is None or not (is_token_limit or rejection.has_wording(_BOUND_WORDING)):
        return
    numbers = rejection.list_numbers()
    smallest_maximum = _MIN_TOKEN_LIMIT if is_token_limit else 0
    smaller_numbers = [number for number in numbers if smallest_maximum < number < value]
    larger_numbers = [number for number in numbers if number > value]
    if smaller_numbers:
        bound = max(smaller_numbers)
        if is_token_limit and rejection.has_wording(rf"\[\d+, ?{bound:.0f}\)|\(exclusive\)"):
            bound -= 1
    elif larger_numbers and rejection.has_wording(_LOWER_BOUND_WORDING):
        bound = min(larger_numbers)
    else:
        return
    bound = int(bound) if bound.is_integer() else bound
    is_maximum = bound < value
    edit = partial(_clamp_number, pattern=field.pattern, bound=bound, is_maximum=is_maximum)
    rule = build_rule(rejection, field, edit, f"{'lowered' if is_maximum else 'raised'} to {bound}")
    if rejection.has_wording(_PROMPT_DEPENDENT_WORDING):
        rule = structs.replace(rule, is_reusable=False)
    yield rule


def _propose_stop_rules(rejection: Rejection, field: BodyField) -> Iterator[Rule]:
    dropped = AdjustmentAction.DROPPED
    counts = [int(number) for number in rejection.list_numbers() if 1 <= number < len(field.value)]
    if counts:
        edit = partial(_truncate_array, name=field.name, max_length=max(counts))
        yield build_rule(rejection, field, edit, f"reduced to the first {max(counts)}", dropped)
    edit = partial(_drop_blank_strings, name=field.name)
    yield build_rule(rejection, field, edit, "each string of only whitespace dropped", dropped)


def _propose_replacement(rejection: Rejection, field: BodyField) -> Iterator[Rule]:
    """Propose the nearest value that the rejection lists, or else the nearest common one."""
    new_value: str | tuple[tuple[str, str]]
    if field.name in _ORDERED_FIELDS:
        levels = _VALID_VALUES[field.name]
        alternatives = [level for level in levels[1:] if level != field.value]
        listed = [level for level in alternatives if re.search(rf"\b{level}\b", rejection.text)]
        if not listed and field.value in _COMMON_LEVELS:
            return
        index = levels.index(field.value)
        label = min(listed or _COMMON_LEVELS, key=lambda level: abs(levels.index(level) - index))
        new_value = label
    elif field.path == ("thinking",) and rejection.has_word("adaptive"):
        if type(field.value) is not dict or field.value["type"] != "enabled":
            return
        label = "adaptive"
        new_value = (("type", label),)
    else:
        return
    digest = compute_digest(field.value)
    edit = partial(_replace_value, pattern=field.pattern, digest=digest, new_value=new_value)
    yield build_rule(rejection, field, edit, f"replaced by {label}")


def _rename_field(body: Json, pattern: FieldPattern, new_name: str) -> bool:
    parents = find_parents(body, pattern)
    for parent in parents:
        value = parent.pop(pattern[-1])
        if parent.get(new_name) is None:
            parent[new_name] = value
    return bool(parents)


def _replace_value(
    body: Json, pattern: FieldPattern, digest: bytes, new_value: str | tuple[tuple[str, str]]
) -> bool:
    name = pattern[-1]
    parents = [item for item in find_parents(body, pattern) if compute_digest(item[name]) == digest]
    for parent in parents:
        parent[name] = new_value if isinstance(new_value, str) else dict(new_value)
    return bool(parents)


def _clamp_number(body: Json, pattern: FieldPattern, bound: float, is_maximum: bool) -> bool:
    name = pattern[-1]
    is_changed = False
    for parent in find_parents(body, pattern):
        value = read_number(parent[name])
        if value is None or _is_invalid_number(BodyField(pattern, pattern, parent[name])):
            continue
        if value > bound if is_maximum else value < bound:
            parent[name] = bound
            is_changed = True
    if is_changed and name in TOKEN_LIMIT_FIELDS:
        _lower_thinking_budget(body, int(bound))
    return is_changed


def _lower_thinking_budget(body: Json, max_tokens: int) -> None:
    """The Messages API requires a budget that is less than `max_tokens`."""
    for thinking in find_parents(body, ("thinking", "budget_tokens")):
        if (read_number(thinking["budget_tokens"]) or 0) >= max_tokens:
            thinking["budget_tokens"] = max(max_tokens // 2, _MIN_THINKING_BUDGET)


def _truncate_array(body: Json, name: str, max_length: int) -> bool:
    values = body.get(name)
    if type(values) is not list or len(values) <= max_length:
        return False
    del values[max_length:]
    return True


def _drop_blank_strings(body: Json, name: str) -> bool:
    values = body.get(name)
    if type(values) is not list or all(str(value).strip() for value in values):
        return False
    body[name] = [value for value in values if str(value).strip()]
    if not body[name]:
        del body[name]
    return True


def _disable_reasoning(body: Json) -> bool:
    is_changed = body.get("reasoning_effort") != "none"
    body["reasoning_effort"] = "none"
    return is_changed
