"""Rules for the fields that bear on the contract. Each replaces its field by an instruction.

The plan keeps the client's policy, so the validator still checks the turn against it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec import structs

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.adaptation.field_rules import build_rule, drop_field
from callwright.backends.adaptation.fields import (
    BodyField,
    FieldPattern,
    compute_digest,
    find_parents,
    list_objects,
)
from callwright.backends.adaptation.rejection import Rejection
from callwright.backends.adaptation.rule import Condition, Rule
from callwright.conversation import Json, ResponseFormat
from callwright.dialects.request_encoder import build_format_instruction
from callwright.policy import RequestPlan

SINGLE_CALL_INSTRUCTION = "Call at most one tool in this turn."
REQUIRED_CALL_INSTRUCTION = "You must call a tool in this turn. Do not reply with text alone."

_FORMAT_PATHS = (
    ("response_format",),
    ("text", "format"),
    ("output_config", "format"),
    ("output_format",),
)
_PARALLEL_PATHS = (("parallel_tool_calls",), ("tool_choice", "disable_parallel_tool_use"))
# The rejection concerns what one client wrote in a schema, and not the feature.
_SCHEMA_WORDING = (
    r"(?<!json.)(?<!json)schema|invalid json.?schema|json_schema\W{1,4}(?:name|strict|description)"
    r"|format\W{1,4}name|keyword|\$ref|\b(?:any|one|all)of\b|additionalproperties|\bproperties\b"
    r"|\bpattern\b|regex|grammar|\bparameters\W{1,4}(?:type|required)"
)
_TOOLS = r"(?:tools|tool.(?:use|usage|call\w+)|functions|function.calling)\b"
_NO_TOOLS_WORDING = (
    rf"(?:support|accept|allow|supplied|field|parameter|name)\W+{_TOOLS}"
    rf"|{_TOOLS}\W+(?:is |are )?(?:currently )?(?:not|un|extra|disabled)"
)
# A rejection of a feature can quote these, although they also occur inside the client's value.
_API_WORDS = ("tools", "auto", "type", "text", "format", "json_schema", "json_object", "body")
_TOOL_LIST_WORDING = (
    r"too (?:many|long)|at most|more than|maximum|duplicate|unique|\btype\b|\bnames?\b(?!\W+tools)"
)


def is_contract_field(field: BodyField) -> bool:
    if field.path[0] in ("tool_choice", "parallel_tool_calls") or field.path == ("tools",):
        return True
    is_strict_flag = field.path[0] == "tools" and field.name == "strict"
    return is_strict_flag or any(field.path[: len(path)] == path for path in _FORMAT_PATHS)


def propose_contract_rules(rejection: Rejection, field: BodyField) -> Iterator[Rule]:
    """Yield the rules for `field`, for which `is_contract_field` is true."""
    if field.path in _PARALLEL_PATHS:
        edit = partial(_emulate_parallel_switch, pattern=field.pattern, dialect=rejection.dialect)
        yield _build_emulation(rejection, field, edit)
    elif field.path == ("tool_choice",):
        yield from _propose_choice_rules(rejection, field)
    elif rejection.has_wording(_SCHEMA_WORDING):
        return
    elif field.path in _FORMAT_PATHS:
        yield from _propose_format_rules(rejection, field)
    elif field.path[0] == "tools" and field.name == "strict" and rejection.is_unsupported:
        edit = partial(drop_field, patterns=(field.pattern,))
        yield build_rule(rejection, field, edit, "only validated", AdjustmentAction.VALIDATED)


def propose_tool_emulation(rejection: Rejection) -> Iterator[Rule]:
    """Propose emulation only if the upstream rejects tools in general, and not one of them."""
    tools = list_objects(rejection.body, "tools")
    field = BodyField(("tools",), ("tools",), tools)
    has_no_parser = rejection.has_wording(r"tool.call.parser|--jinja")
    is_rejected = rejection.names_field("tools") and rejection.is_disallowed
    if not tools or not (has_no_parser or is_rejected) or rejection.array_name:
        return
    if rejection.has_wording(f"{_SCHEMA_WORDING}|{_TOOL_LIST_WORDING}"):
        return
    tool_types = {str(tool.get("type", "function")) for tool in tools} - {"function"}
    is_general = rejection.has_wording(_NO_TOOLS_WORDING)
    quotes_tool = rejection.quotes_content(tools, _API_WORDS)
    if any(map(rejection.has_word, tool_types)) or (quotes_tool and not is_general):
        return
    detail = "described in the prompt and parsed from the text, as the upstream rejected them"
    conditions = () if has_no_parser else rejection.build_conditions(field)
    may_be_specific = not is_general or quotes_tool or rejection.has_unknown_condition(field)
    if may_be_specific and not has_no_parser:
        # The cause can be one of this client's tools.
        conditions += (Condition(field.pattern, compute_digest(tools)),)
    yield Rule(
        adjustment=Adjustment("tools", AdjustmentAction.VALIDATED, detail),
        emulates_tools=True,
        is_reusable=not rejection.may_echo_name("tools"),
        conditions=(Condition(field.pattern), *conditions),
        field_names=("tools",),
    )


def require_json_response(plan: RequestPlan) -> None:
    """Validate what an upstream guarantees for a non-strict format: that the text is JSON."""
    response_format = plan.policy.response_format
    if response_format and not response_format.strict:
        schema = {"type": "object"} if response_format.schema is None else {}
        json_format = ResponseFormat(schema, strict=True)
        plan.policy = structs.replace(plan.policy, response_format=json_format)


def _build_emulation(rejection: Rejection, field: BodyField, edit: partial[bool]) -> Rule:
    change = "replaced by an instruction"
    return _build_contract_rule(rejection, field, edit, change)


def _build_contract_rule(
    rejection: Rejection,
    field: BodyField,
    edit: partial[bool],
    change: str,
    action: AdjustmentAction = AdjustmentAction.VALIDATED,
) -> Rule:
    """`edit` may also remove tools or a schema, so its success does not prove the cause."""
    rule = build_rule(rejection, field, edit, change, action)
    if rejection.may_echo_name(field.name):
        return structs.replace(rule, is_reusable=False)
    return rule


def _propose_choice_rules(rejection: Rejection, field: BodyField) -> Iterator[Rule]:
    dialect = rejection.dialect
    choice_type = _get_choice_type(field.value)
    is_object = type(field.value) is dict and dialect != "messages"
    if is_object and (choice_type == "allowed_tools" or rejection.has_word("required")):
        edit = partial(_replace_choice_by_mode, choice_type=choice_type)
        change = "replaced by sending only the selected tools"
        yield _build_contract_rule(rejection, field, edit, change, AdjustmentAction.REPLACED)
    edit = partial(_emulate_choice, choice_type=choice_type, dialect=dialect)
    if choice_type in ("auto", "none"):
        yield _build_contract_rule(rejection, field, edit, "dropped")
    else:
        yield _build_emulation(rejection, field, edit)


def _propose_format_rules(rejection: Rejection, field: BodyField) -> Iterator[Rule]:
    format_type = field.value.get("type") if type(field.value) is dict else None
    if format_type not in ("json_schema", "json_object") or rejection.has_word("messages"):
        return
    if rejection.quotes_content(field.value, _API_WORDS):
        return
    edit = partial(
        _emulate_format, pattern=field.pattern, format_type=format_type, dialect=rejection.dialect
    )
    rule = structs.replace(_build_emulation(rejection, field, edit), emulates_format=True)
    if not rejection.is_unsupported:  # The cause can be this client's schema.
        condition = Condition(field.pattern, compute_digest(field.value))
        rule = structs.replace(rule, conditions=(*rule.conditions, condition))
    yield rule


def _get_choice_type(choice: Any) -> str:
    return str(choice.get("type") if type(choice) is dict else choice)


def _get_tool_name(entry: Json) -> Any:
    """Return the name in a tool or in a reference to one, or else its type."""
    nested_fields = entry.get("function") or entry.get("custom")
    fields = nested_fields if type(nested_fields) is dict else entry
    return fields.get("name") or entry.get("type")


def _narrow_tools(body: Json) -> str:
    """Remove the tools that `tool_choice` excludes, and return its mode."""
    choice = body["tool_choice"]
    choice_type = _get_choice_type(choice)
    if choice_type in ("auto", "none"):
        return choice_type
    if choice_type in ("required", "any"):
        return "required"
    mode = "required"
    references = [choice]
    if choice_type == "allowed_tools":
        allowed = choice.get("allowed_tools") or choice
        mode = allowed.get("mode", "auto")
        references = list_objects(allowed, "tools")
    names = {str(_get_tool_name(reference)) for reference in references}
    tools = [tool for tool in list_objects(body, "tools") if str(_get_tool_name(tool)) in names]
    if len(tools) == len(names):  # Otherwise a selected tool is inside a namespace.
        body["tools"] = tools
    return mode


def _replace_choice_by_mode(body: Json, choice_type: str) -> bool:
    if _get_choice_type(body.get("tool_choice")) != choice_type:
        return False
    body["tool_choice"] = _narrow_tools(body)
    return True


def _emulate_choice(body: Json, choice_type: str, dialect: str) -> bool:
    choice = body.get("tool_choice")
    if choice is None or _get_choice_type(choice) != choice_type:
        return False
    mode = _narrow_tools(body)
    del body["tool_choice"]  # The default is "auto".
    if mode == "none":
        drop_field(body, (("tools",), ("parallel_tool_calls",)))
    if mode == "required":
        instruction = REQUIRED_CALL_INSTRUCTION
        if type(choice) is dict and choice_type not in ("any", "allowed_tools"):
            instruction += f" The tool is {_get_tool_name(choice)}."
        _add_instruction(body, instruction, dialect)
    if type(choice) is dict and choice.get("disable_parallel_tool_use"):
        if mode == "required":
            body["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
        else:
            _add_instruction(body, SINGLE_CALL_INSTRUCTION, dialect)
    return True


def _emulate_parallel_switch(body: Json, pattern: FieldPattern, dialect: str) -> bool:
    for parent in find_parents(body, pattern):
        value = parent.pop(pattern[-1])
        is_single_call = value is (pattern[-1] == "disable_parallel_tool_use")
        if is_single_call and body.get("tools"):
            _add_instruction(body, SINGLE_CALL_INSTRUCTION, dialect)
        return True
    return False


def _emulate_format(body: Json, pattern: FieldPattern, format_type: str, dialect: str) -> bool:
    for parent in find_parents(body, pattern):
        entry = parent[pattern[-1]]
        if type(entry) is not dict or entry.get("type") != format_type:
            continue
        fields = entry["json_schema"] if type(entry.get("json_schema")) is dict else entry
        description = fields.get("description") or ""
        response_format = ResponseFormat(fields.get("schema"), description=description)
        _add_instruction(body, build_format_instruction(response_format), dialect)
        return drop_field(body, (pattern,))
    return False


def _add_instruction(body: Json, text: str, dialect: str) -> None:
    """Append `text` to the system prompt. Many upstreams accept only one, at the start."""
    if dialect == "chat":
        if body["messages"][0]["role"] not in ("system", "developer"):
            body["messages"].insert(0, {"role": "system"})
        parent, key = body["messages"][0], "content"
    else:
        parent, key = body, "system" if dialect == "messages" else "instructions"
    content = parent.get(key)
    if type(content) is list:
        content.append({"type": "text", "text": text})
    else:
        parent[key] = f"{content}\n\n{text}" if content else text
