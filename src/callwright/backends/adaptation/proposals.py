"""Lists the rules that may resolve a rejection, in the order in which to try them."""

from collections.abc import Collection, Iterator

import msgspec
from msgspec import structs

from callwright.backends.adaptation.contract_rules import (
    is_contract_field,
    propose_contract_rules,
    propose_tool_emulation,
)
from callwright.backends.adaptation.field_rules import propose_effort_rule, propose_field_rules
from callwright.backends.adaptation.fields import BodyField
from callwright.backends.adaptation.history_rules import build_arguments_rule, propose_history_rules
from callwright.backends.adaptation.rejection import Rejection
from callwright.backends.adaptation.rule import RESTRICTION_FIELDS, Rule
from callwright.backends.adaptation.schema_rules import propose_schema_rules
from callwright.jsontext import decode_lossless

_MAX_FIELD_COUNT = 8
# Without one of these fields, the request would have another meaning.
_ESSENTIAL_FIELDS = frozenset(
    {"model", "messages", "input", "system", "instructions", "prompt", "conversation", "stream"}
    | {"mcp_servers", "web_search_options", "continue_final_message", "container", "n"}
    | {"documents", "functions", "function_call"}
    | RESTRICTION_FIELDS
)
# The keys that hold the structure or the content of a message, a call or a tool.
_ESSENTIAL_KEYS = frozenset(
    {"type", "role", "content", "text", "id", "name", "namespace", "description", "tools"}
    | {"tool_calls", "tool_call_id", "tool_use_id", "call_id", "function", "custom", "is_error"}
    | {"arguments", "input", "output", "parameters", "input_schema", "format", "action"}
    | {"source", "image_url", "url", "data", "media_type", "file", "file_data", "file_id"}
    | {"file_url", "input_audio", "thinking", "signature", "summary", "budget_tokens"}
    | {"function_call", "refusal", "audio", "images", "filename", "title", "context", "operation"}
    | {"code", "result", "results", "outputs", "stdout", "stderr", "error", "approve"}
)
# Any other object in a message is content, so each of its fields is essential.
_OBJECTS_WITH_OPTIONAL_KEYS = ("function", "image_url", "cache_control")
# The other fields of a tool can restrict what its provider does, such as `allowed_domains`.
_OPTIONAL_TOOL_KEYS = ("cache_control", "defer_loading", "eager_input_streaming", "input_examples")


def propose_rules(rejection: Rejection, required_fields: Collection[str]) -> list[Rule]:
    """Return the rules that change the rejected body. None changes `required_fields`."""
    serialized_body = msgspec.json.encode(rejection.body)
    rules = {rule.key: rule for rule in _iter_rules(rejection, required_fields)}
    return [
        rule
        for rule in rules.values()
        if rule.matches_body(rejection.body)
        and (not rule.edit or rule.edit(decode_lossless(serialized_body)))
    ]


def _iter_rules(rejection: Rejection, required_fields: Collection[str]) -> Iterator[Rule]:
    yield from propose_history_rules(rejection)
    yield from propose_schema_rules(rejection)
    fields = [
        field
        for field in rejection.fields
        if field.path[0] not in required_fields and _is_in_rejected_array(rejection, field)
    ]
    # An optional field is changed before a field that the upstream would otherwise enforce.
    optional_fields = [field for field in fields if _is_optional(field)]
    for field in optional_fields[:_MAX_FIELD_COUNT]:
        yield from propose_field_rules(rejection, field)
    yield from propose_effort_rule(rejection)
    for field in [field for field in fields if is_contract_field(field)][:_MAX_FIELD_COUNT]:
        yield from propose_contract_rules(rejection, field)
    for field in [field for field in fields if field.contains_format]:
        # Once its format is emulated, the rest of this field is optional.
        path = (*field.path, "format")
        for rule in propose_contract_rules(rejection, BodyField(path, path, field.value["format"])):
            yield structs.replace(rule, is_partial=len(field.value) > 1)
    if not required_fields:  # Emulation converts the request, which would lose them.
        yield from propose_tool_emulation(rejection)
    yield build_arguments_rule()


def _is_in_rejected_array(rejection: Rejection, field: BodyField) -> bool:
    """A rejection of one message or tool is not a rejection of a top-level field."""
    if rejection.array_name is None:
        return True
    return field.is_in_array and (field.path[0] == "tools") == (rejection.array_name == "tools")


def _is_optional(field: BodyField) -> bool:
    if is_contract_field(field):
        return False
    if field.path[0] == "tools":
        return field.name in _OPTIONAL_TOOL_KEYS
    if field.path[0] in ("messages", "input", "system") and field.is_in_array:
        return _is_optional_in_message(field)
    if field.path[0] in _ESSENTIAL_FIELDS or field.name in ("type", "budget_tokens"):
        return False
    return not field.contains_format


def _is_optional_in_message(field: BodyField) -> bool:
    if field.path[0] == "messages" and field.path[2:] == ("name",):  # A participant's name.
        return True
    parent = field.pattern[-2]
    is_part_payload = parent == f"[{field.name}]"  # As in `{"type": "video", "video": ...}`.
    if field.name in _ESSENTIAL_KEYS or is_part_payload or "tools" in field.path:
        return False
    return parent.startswith("[") or parent in _OBJECTS_WITH_OPTIONAL_KEYS
