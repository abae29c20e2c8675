"""Convert a conversation to the messages that one template supports, with client text escaped."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

import msgspec

from callwright.conversation import SYSTEM_ROLES, Call, Message, Part, Reasoning, Text, ToolResult
from callwright.formats import Format
from callwright.jsontext import exceeds_value_depth
from callwright.prompt import fallback
from callwright.prompt.capabilities import (
    TemplateCapabilities,
    TemplateMessage,
    build_result_message,
    build_text_message,
)
from callwright.prompt.special_tokens import SpecialTokens

# The content of a message that is inserted only to satisfy a template's order of roles.
_PLACEHOLDER_TEXT = "…"


def extract_reasoning_and_text(message: Message, fmt: Format) -> tuple[str, str]:
    """Also extract reasoning that a client sent back in its tags, at the start of the text."""
    text = _join_text(message.parts, separator="")
    for block in fmt.reasoning:
        prefix, start_tag, suffix = text.partition(block.open)
        reasoning, end_tag, content = suffix.partition(block.close)
        if start_tag and end_tag and not prefix.strip():
            return reasoning.strip("\n"), content.lstrip("\n")
    reasoning_texts = [part.text for part in message.parts if type(part) is Reasoning and part.text]
    return "\n\n".join(reasoning_texts), text


class TemplateMessageBuilder:
    """Converts one conversation, in which results follow their calls in the same order."""

    def __init__(
        self,
        capabilities: TemplateCapabilities,
        fmt: Format,
        special_tokens: SpecialTokens,
        max_depth: int,
    ) -> None:
        self._capabilities = capabilities
        self._format = fmt
        self._escape_text = special_tokens.escape_text
        self._escape_json = special_tokens.escape_json
        self._max_depth = max_depth
        self._messages: list[TemplateMessage] = []
        self._call_count = 0

    def build_messages(
        self, messages: Sequence[Message], instructions: Sequence[str]
    ) -> list[TemplateMessage]:
        """Convert `messages`, and append `instructions` to the client's system prompt."""
        capabilities = self._capabilities
        system_messages = list(itertools.takewhile(_is_system_message, messages))
        system_texts = [*map(self._extract_text, system_messages), *instructions]
        system_prompt = "\n\n".join(filter(None, system_texts))
        if system_prompt:
            role = "system" if capabilities.supports_system else "user"
            self._messages.append(build_text_message(role, system_prompt))

        turns = _merge_assistant_messages(messages[len(system_messages) :])
        if self._needs_leading_user(turns):
            self._add_user_text(_PLACEHOLDER_TEXT)
        for message, next_message in itertools.zip_longest(turns, turns[1:]):
            self._add_message(message, next_message.parts if next_message else [])
        if self._last_role == "assistant" and not capabilities.supports_consecutive_assistant:
            self._add_user_text(_PLACEHOLDER_TEXT)

        has_system_message = system_prompt and capabilities.supports_system
        if has_system_message and not capabilities.supports_system_with_final_result:
            self._move_system_prompt()
        return self._messages

    @property
    def _last_role(self) -> str | None:
        return self._messages[-1]["role"] if self._messages else None

    def _needs_leading_user(self, turns: Sequence[Message]) -> bool:
        """Return whether the template needs a user message before `turns`."""
        capabilities = self._capabilities
        if self._last_role == "user":  # The system prompt is rendered as a user message.
            return False
        if not turns or turns[0].role == "user":
            return not turns and capabilities.requires_user_message
        if not capabilities.supports_leading_assistant:
            return True
        has_user_message = any(message.role == "user" for message in turns)
        return capabilities.requires_user_message and not has_user_message

    def _extract_text(self, message: Message) -> str:
        return self._escape_text(_join_text(message.parts))

    def _move_system_prompt(self) -> None:
        """Prepend the system prompt to the last user message, if a tool result is last.

        The template does this itself only if the user message is last, and otherwise omits it.
        """
        user_messages = [message for message in self._messages if message["role"] == "user"]
        if user_messages and self._last_role == "tool":
            system_prompt = self._messages.pop(0)["content"]
            user_messages[-1]["content"] = f"{system_prompt}\n\n{user_messages[-1]['content']}"

    def _add_message(self, message: Message, next_parts: Sequence[Part]) -> None:
        """Skip a tool message, because its results are added with the preceding calls."""
        if message.role == "assistant":
            results = [part for part in next_parts if type(part) is ToolResult]
            self._add_assistant_turn(message, results)
        elif message.role == "user":
            self._add_user_text(self._extract_text(message))
        elif _is_system_message(message):
            text = self._extract_text(message)
            if self._capabilities.supports_late_system:
                self._messages.append(build_text_message("system", text))
            else:
                self._add_user_text(fallback.format_late_system_text(text))

    def _add_user_text(self, text: str) -> None:
        capabilities = self._capabilities
        last_role = self._last_role
        if last_role == "user" and capabilities.requires_alternating_roles:
            self._messages[-1]["content"] += "\n\n" + text
            return
        if last_role == "tool" and not capabilities.supports_user_after_results:
            self._messages.append(capabilities.build_assistant_message(_PLACEHOLDER_TEXT))
        self._messages.append(build_text_message("user", text))

    def _add_assistant_turn(self, message: Message, results: list[ToolResult]) -> None:
        capabilities = self._capabilities
        reasoning, text = map(self._escape_text, extract_reasoning_and_text(message, self._format))
        calls = [part for part in message.parts if type(part) is Call]
        if capabilities.requires_alternating_roles and self._last_role in (None, "system"):
            self._add_user_text(_PLACEHOLDER_TEXT)
        if not calls:
            if text or reasoning:
                self._messages.append(capabilities.build_assistant_message(text, reasoning))
            return

        if not self._can_render_text_with_calls(reasoning):
            reasoning = f"{reasoning}\n\n{text}".strip()
            text = ""
        result_texts = [self._format_result(result) for result in results]
        batch_size = len(calls) if self._can_render_parallel_calls() else 1
        for start in range(0, len(calls), batch_size):
            end = start + batch_size
            self._add_tool_round(reasoning, text, calls[start:end], result_texts[start:end])
            reasoning = text = ""

    def _can_render_text_with_calls(self, reasoning: str) -> bool:
        capabilities = self._capabilities
        if not capabilities.supports_calls:
            return True  # The calls are rendered as part of the text.
        if reasoning and capabilities.reasoning_field:
            return (
                capabilities.supports_text_with_calls and capabilities.supports_text_with_reasoning
            )
        return capabilities.supports_text_with_calls

    def _can_render_parallel_calls(self) -> bool:
        if self._capabilities.supports_calls:
            return self._capabilities.supports_parallel_calls
        return not self._format.single_call

    def _add_tool_round(
        self, reasoning: str, text: str, calls: list[Call], result_texts: list[str]
    ) -> None:
        """Add one assistant message with `calls`, and then their results."""
        capabilities = self._capabilities
        escaped_calls = [
            (self._assign_call_id(call), self._escape_text(call.name), self._decode_arguments(call))
            for call in calls
        ]
        template_calls = [capabilities.build_call(*call) for call in escaped_calls]
        if capabilities.supports_calls:
            message = capabilities.build_assistant_message(text, reasoning, template_calls)
        else:
            serialized_calls = [
                Call(call_id, name, json.dumps(arguments, ensure_ascii=False))
                for call_id, name, arguments in escaped_calls
            ]
            content = self._format.render(serialized_calls, text)
            message = capabilities.build_assistant_message(content, reasoning)
        self._messages.append(message)

        if capabilities.supports_results:
            self._messages += map(build_result_message, template_calls, result_texts)
        else:
            tool_names = [name for _, name, _ in escaped_calls]
            self._add_user_text(fallback.format_results(tool_names, result_texts))

    def _decode_arguments(self, call: Call) -> Any:
        """Templates require an object, so other text, such as truncated JSON, is wrapped in one."""
        try:
            arguments = msgspec.json.decode(call.arguments.strip() or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict) or exceeds_value_depth(arguments, self._max_depth):
            arguments = {"arguments": call.arguments}
        return self._escape_json(arguments)

    def _format_result(self, result: ToolResult) -> str:
        text = self._escape_text(_join_text(result.content))
        return fallback.format_error_result(text) if result.is_error else text

    def _assign_call_id(self, call: Call) -> str:
        """A replaced id depends only on the call's index, so it is stable across requests."""
        index = self._call_count
        self._call_count += 1
        if self._format.ids == "name_and_index":
            return f"functions.{self._escape_text(call.name)}:{index}"
        if self._format.ids == "nine_characters" or not self._capabilities.supports_any_call_id:
            return hashlib.sha256(str(index).encode()).hexdigest()[:9]
        return self._escape_text(call.id)


def _is_system_message(message: Message) -> bool:
    return message.role in SYSTEM_ROLES


def _join_text(parts: Sequence[Part], separator: str = "\n\n") -> str:
    return separator.join([part.text for part in parts if type(part) is Text and part.text])


def _merge_assistant_messages(messages: Sequence[Message]) -> list[Message]:
    """Merge consecutive assistant messages, with a blank line between their texts."""
    merged: list[Message] = []
    for message in messages:
        if not (merged and merged[-1].role == message.role == "assistant"):
            merged.append(Message(message.role, [*message.parts]))
            continue
        parts = merged[-1].parts
        earlier_texts = (part.text for part in reversed(parts) if type(part) is Text)
        if _join_text(message.parts) and any(earlier_texts):
            parts.append(Text("\n\n"))
        parts.extend(message.parts)
    return merged
