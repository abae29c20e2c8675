"""Rules that put a conversation's history in the form that an upstream requires."""

import hashlib
import re
from collections.abc import Iterator
from functools import partial

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.adaptation.fields import list_objects
from callwright.backends.adaptation.rejection import Rejection
from callwright.backends.adaptation.rule import Rule
from callwright.conversation import SYSTEM_ROLES, Json
from callwright.dialects.chat.response_parts import merge_reasoning_details
from callwright.dialects.request_encoder import sanitize_identifier, to_object_arguments

_MISSING_WORDING = r"missing|required|passed back|must (?:be |include|contain|have)|expected"
_CALL_ID_WORDING = r"(?:call|tool_use)s?(?:\W{1,2}\d+\W{0,2})?[\W_]{1,2}ids?\b"
_ID_FORMAT_WORDING = r"length|long|pattern|character|alphanumeric|a-z|letters"
_TURN_ORDER_WORDING = r"(?:user|system)\b.{0,60}\b(?:after|follow\w*)\b.{0,30}\btool|alternate"
_LATE_SYSTEM_WORDING = r"system\b.{0,60}\b(?:beginning|first|start|after|only one)|role\W+system"
_MAX_ID_LENGTH = 64
_MIN_SANITIZED_ID_LENGTH = 16
# Gemini documents this value for a call that it did not generate.
_SIGNATURE_PLACEHOLDER = "skip_thought_signature_validator"
_ACKNOWLEDGEMENT = "[Tool results received.]"

UNSIGNED_REASONING_RULE = Rule(
    adjustment=Adjustment(
        "messages",
        AdjustmentAction.FORWARDED,
        "unsigned reasoning sent, as the upstream signs none",
    ),
    sends_unsigned_reasoning=True,
    field_names=("thinking", "signature"),
)


def propose_history_rules(rejection: Rejection) -> Iterator[Rule]:
    """Yield the rules that the wording of `rejection` suggests."""
    if rejection.dialect == "chat":
        yield from _propose_chat_rules(rejection)
    is_missing_thinking = rejection.has_word("thinking") and rejection.has_wording(_MISSING_WORDING)
    if rejection.dialect == "messages" and is_missing_thinking:
        yield UNSIGNED_REASONING_RULE
    if rejection.has_wording(_CALL_ID_WORDING) and rejection.has_wording(_ID_FORMAT_WORDING):
        lengths = [int(number) for number in rejection.list_numbers() if number > 4]
        max_length = min([*lengths, _MAX_ID_LENGTH])
        yield _build_rule(partial(_replace_call_ids, max_length=max_length), "call ids replaced")
    if rejection.has_word("developer") or rejection.has_wording(r"\brole\b.*\bsystem\b"):
        yield _build_rule(partial(_replace_developer_role), "the developer role sent as system")
    if rejection.has_wording(_LATE_SYSTEM_WORDING):
        change = "a later system message sent as the user's"
        yield _build_rule(partial(_replace_late_system_role), change)


def build_arguments_rule() -> Rule:
    """An upstream that parses the arguments in history often returns only its parser's error."""
    change = "arguments that are not an object wrapped in one"
    return _build_rule(partial(_wrap_invalid_arguments), change)


def _propose_chat_rules(rejection: Rejection) -> Iterator[Rule]:
    if rejection.has_wording(_MISSING_WORDING) and not rejection.is_unsupported:
        if rejection.has_word("reasoning_content"):
            change = "reasoning_content added to each turn with calls"
            yield _build_rule(partial(_add_reasoning_content), change, "reasoning_content")
        if rejection.has_word("thought_signature"):
            change = "a placeholder thought signature added"
            yield _build_rule(partial(_add_thought_signatures), change, "thought_signature")
    if rejection.has_word("signature") or rejection.has_word("reasoning_details"):
        change = "the fragments of reasoning_details merged"
        yield _build_rule(partial(_merge_reasoning_details), change, "signature")
    if rejection.has_word("content") and rejection.has_wording(r"null|none|string|required"):
        yield _build_rule(partial(_add_empty_content), "null content sent as an empty string")
    if rejection.has_wording(_TURN_ORDER_WORDING):
        change = "an assistant message inserted after tool results"
        yield _build_rule(partial(_separate_results_from_user), change)


def _build_rule(edit: partial[bool], change: str, *field_names: str) -> Rule:
    adjustment = Adjustment("messages", AdjustmentAction.REPLACED, f"{change} for the upstream")
    return Rule(adjustment=adjustment, edit=edit, field_names=field_names)


def _list_history(body: Json) -> list[Json]:
    return list_objects(body, "messages") or list_objects(body, "input")


def _add_reasoning_content(body: Json) -> bool:
    is_changed = False
    for message in _list_history(body):
        if message.get("tool_calls") and message.get("reasoning_content") is None:
            message["reasoning_content"] = message.get("reasoning") or ""
            is_changed = True
    return is_changed


def _add_empty_content(body: Json) -> bool:
    messages = [message for message in _list_history(body) if message.get("content") is None]
    for message in messages:
        message["content"] = ""
    return bool(messages)


def _add_thought_signatures(body: Json) -> bool:
    """Only the first call of a turn has a signature."""
    is_changed = False
    for message in _list_history(body):
        calls = list_objects(message, "tool_calls")
        if calls and not calls[0].get("extra_content"):
            calls[0]["extra_content"] = {"google": {"thought_signature": _SIGNATURE_PLACEHOLDER}}
            is_changed = True
    return is_changed


def _merge_reasoning_details(body: Json) -> bool:
    """A signature covers the complete text, but a client may replay the streamed fragments."""
    is_changed = False
    for message in _list_history(body):
        details = list_objects(message, "reasoning_details")
        merged_details = merge_reasoning_details(details)
        if len(merged_details) < len(details):
            message["reasoning_details"] = merged_details
            is_changed = True
    return is_changed


def _separate_results_from_user(body: Json) -> bool:
    messages: list[Json] = []
    for message in body["messages"]:
        if messages and messages[-1]["role"] == "tool" and message["role"] in ("user", "system"):
            messages.append({"role": "assistant", "content": _ACKNOWLEDGEMENT})
        messages.append(message)
    is_changed = len(messages) > len(body["messages"])
    body["messages"] = messages
    return is_changed


def _replace_developer_role(body: Json) -> bool:
    messages = [message for message in _list_history(body) if message.get("role") == "developer"]
    for message in messages:
        message["role"] = "system"
    return bool(messages)


def _replace_late_system_role(body: Json) -> bool:
    messages = [item for item in _list_history(body)[1:] if item.get("role") in SYSTEM_ROLES]
    for message in messages:
        message["role"] = "user"
    return bool(messages)


def _replace_call_ids(body: Json, max_length: int) -> bool:
    is_changed = False
    for parent, key in _iter_call_ids(body):
        new_id = _convert_call_id(parent[key], max_length)
        is_changed |= new_id != parent[key]
        parent[key] = new_id
    return is_changed


def _iter_call_ids(body: Json) -> Iterator[tuple[Json, str]]:
    """Yield the object and the key of each call id, in calls and in results."""
    for message in _list_history(body):
        locations = [(message, "tool_call_id"), (message, "call_id")]
        locations += [(call, "id") for call in list_objects(message, "tool_calls")]
        for block in list_objects(message, "content"):
            if block.get("type") == "tool_use":
                locations.append((block, "id"))
            elif block.get("type") == "tool_result":
                locations.append((block, "tool_use_id"))
        yield from ((parent, key) for parent, key in locations if type(parent.get(key)) is str)


def _convert_call_id(call_id: str, max_length: int) -> str:
    """The result is deterministic, so that a call matches its result and prefixes stay cached."""
    if max_length >= _MIN_SANITIZED_ID_LENGTH:
        return sanitize_identifier(call_id, max_length)
    # An upstream with such short ids requires exactly that many letters and digits.
    if len(call_id) == max_length and re.fullmatch("[A-Za-z0-9]+", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:max_length]


def _wrap_invalid_arguments(body: Json) -> bool:
    is_changed = False
    for message in _list_history(body):
        functions = [call.get("function") for call in list_objects(message, "tool_calls")]
        if message.get("type") == "function_call":
            functions.append(message)
        for function in functions:
            if type(function) is dict and type(function.get("arguments")) is str:
                arguments = to_object_arguments(function["arguments"])
                is_changed |= arguments != function["arguments"]
                function["arguments"] = arguments
    return is_changed
