"""Repairs a conversation for a model other than the one that generated it."""

import re
from collections import deque

from msgspec import structs

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.conversation import (
    Call,
    Content,
    File,
    Image,
    Message,
    Part,
    ProviderData,
    Text,
    ToolResult,
)
from callwright.errors import RequestFieldError

_NON_TEXT_TYPES: set[type] = {ProviderData, Image, File}
# Claude Code starts its system prompt with this line. The line differs in every request, so it
# would prevent all prefix caching.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:.*\n*")
_MISSING_RESULT_TEXT = "[No result was given for this call.]"


def repair_history(
    messages: list[Message], supports_media: bool
) -> tuple[list[Message], list[Adjustment]]:
    """Return the repaired messages and the adjustments. `messages` is not modified.

    Each assistant message with calls is then followed by one tool message, which has one result for
    each call, in order. `supports_media` says whether the model accepts images and files.
    """
    messages = _remove_billing_line(messages)
    if _is_well_formed(messages):
        return messages, []
    adjustments: list[Adjustment] = []
    unsupported_types: set[type] = {ProviderData} if supports_media else _NON_TEXT_TYPES
    messages = _remove_unsupported_parts(messages, unsupported_types, adjustments)
    messages = _pair_calls_with_results(messages, adjustments)
    return messages, list(dict.fromkeys(adjustments))


def _remove_billing_line(messages: list[Message]) -> list[Message]:
    if not messages or messages[0].role != "system" or not messages[0].parts:
        return messages
    first_part = messages[0].parts[0]
    if type(first_part) is not Text:
        return messages
    billing_line = _BILLING_LINE.match(first_part.text)
    if billing_line is None:
        return messages

    parts = messages[0].parts[1:]
    if remaining_text := first_part.text[billing_line.end() :]:
        parts.insert(0, structs.replace(first_part, text=remaining_text))
    if not parts:
        return messages[1:]
    return [Message("system", parts), *messages[1:]]


def _is_well_formed(messages: list[Message]) -> bool:
    """Return whether `messages` is all text, with every turn's results in order after it.

    This is the fast path: most histories need no repair, and so no copy.
    """
    pending_call_ids: deque[str] = deque()
    for message in messages:
        is_tool_message = message.role == "tool"
        if is_tool_message != bool(pending_call_ids):
            return False
        for part in message.parts:
            if type(part) is Call:
                pending_call_ids.append(part.id)
            elif type(part) is ToolResult:
                if not pending_call_ids or pending_call_ids.popleft() != part.call_id:
                    return False
                if not _NON_TEXT_TYPES.isdisjoint(map(type, part.content)):
                    return False
            elif type(part) in _NON_TEXT_TYPES:
                return False
        if is_tool_message and pending_call_ids:
            return False
    return not pending_call_ids


def _remove_unsupported_parts(
    messages: list[Message], unsupported_types: set[type], adjustments: list[Adjustment]
) -> list[Message]:
    """Reject unsupported content in a user message, and replace or drop it in any other."""
    repaired_messages = []
    for message in messages:
        parts: list[Part] = []
        for part in message.parts:
            if type(part) is ToolResult:
                parts.append(_replace_unsupported_content(part, unsupported_types, adjustments))
            elif message.role == "user" and type(part) in unsupported_types:
                prefix = f"This model cannot read the {_get_type_name(part)} content in "
                raise RequestFieldError(prefix, "messages", ".")
            elif message.role != "user" and type(part) in _NON_TEXT_TYPES:
                detail = f"{_get_type_name(part)} left out"
                adjustments.append(Adjustment("messages", AdjustmentAction.DROPPED, detail))
            else:
                parts.append(part)
        if parts or not message.parts:
            repaired_messages.append(Message(message.role, parts))
    return repaired_messages


def _replace_unsupported_content(
    result: ToolResult, unsupported_types: set[type], adjustments: list[Adjustment]
) -> ToolResult:
    content: list[Content] = []
    for part in result.content:
        if type(part) in unsupported_types:
            type_name = _get_type_name(part)
            content.append(Text(f"[{type_name} left out: this model cannot read it]"))
            adjustments.append(_build_replacement(f"{type_name} replaced by a placeholder"))
        else:
            content.append(part)
    return structs.replace(result, content=content)


def _get_type_name(part: Part) -> str:
    if type(part) is not ProviderData:
        return type(part).__name__.lower()
    wire_type = part.data.get("type")
    if type(wire_type) is str and wire_type:
        return wire_type[:64]
    return "item"


def _pair_calls_with_results(
    messages: list[Message], adjustments: list[Adjustment]
) -> list[Message]:
    """Add an empty result for each call, and then copy each of the client's results into one."""
    paired_messages: list[Message] = []
    # A call id can be reused, even within a turn. A result belongs to the latest turn with its id,
    # and each list is a stack of that turn's results with the first call's on top.
    slots_by_call_id: dict[str, list[ToolResult]] = {}
    empty_slots: dict[int, ToolResult] = {}  # Keyed by object identity.

    for message in messages:
        if message.role != "tool":
            paired_messages.append(message)
            slots = [ToolResult(part.id, []) for part in message.parts if type(part) is Call]
            if slots:
                paired_messages.append(Message("tool", [*slots]))
                slots_by_call_id |= {slot.call_id: [] for slot in slots}
                for slot in reversed(slots):
                    slots_by_call_id[slot.call_id].append(slot)
                    empty_slots[id(slot)] = slot
            continue

        for result in message.parts:
            assert type(result) is ToolResult
            stack = slots_by_call_id.get(result.call_id)
            if not stack:
                paired_messages.append(_convert_orphan_result(result))
                detail = "a result with no call became a user's message"
                adjustments.append(_build_replacement(detail))
                continue
            # The last slot stays on the stack, and collects any further results with this id.
            slot = stack.pop() if len(stack) > 1 else stack[0]
            slot.content += result.content
            slot.is_error = result.is_error
            slot.cache = result.cache
            empty_slots.pop(id(slot), None)

    for slot in empty_slots.values():
        slot.content.append(Text(_MISSING_RESULT_TEXT))
        adjustments.append(_build_replacement("a call with no result was given a placeholder"))
    return paired_messages


def _convert_orphan_result(result: ToolResult) -> Message:
    label = "Error from" if result.is_error else "Result of"
    return Message("user", [Text(f"[{label} an earlier tool call]\n"), *result.content])


def _build_replacement(detail: str) -> Adjustment:
    return Adjustment("messages", AdjustmentAction.REPLACED, detail)
