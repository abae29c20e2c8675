"""Detect what a chat template supports, by rendering small probe conversations through it."""

import json
from operator import itemgetter
from typing import Any

from msgspec import Struct

from callwright.prompt.template import ChatTemplate, TemplateError
from callwright.prompt.thinking import build_thinking_flags

type TemplateMessage = dict[str, Any]
type TemplateCall = dict[str, Any]
type TemplateTool = dict[str, Any]

# With this reasoning field, `content` is a list of blocks that starts with a thinking block.
_CONTENT_BLOCKS = "content"
_REASONING_FIELDS = (
    "reasoning_content",
    "thinking",
    "reasoning",
    "thought",
    "tool_plan",
    _CONTENT_BLOCKS,
)


class TemplateCapabilities(Struct, kw_only=True):
    """What one chat template renders, and the message structure that it requires."""

    empty_tools: list[TemplateTool] | None = None  # The `tools` value that means no tools.
    supports_system: bool = False
    supports_system_with_final_result: bool = False  # The last message is a tool result.
    supports_late_system: bool = False  # A mid-conversation system message keeps its position.
    requires_alternating_roles: bool = False
    requires_user_message: bool = False  # A conversation without one fails or loses its text.
    supports_leading_assistant: bool = False  # That role can precede the first user message.
    supports_consecutive_assistant: bool = False  # A generation prompt can follow that role.
    supports_tools: bool = False
    supports_schema_references: bool = False  # The target of a `$ref` is rendered.
    supports_calls: bool = False
    requires_json_arguments: bool = False  # `arguments` must be JSON text instead of a dict.
    supports_any_call_id: bool = False
    supports_parallel_calls: bool = False
    supports_text_with_calls: bool = False  # Both are rendered, and the text precedes the results.
    supports_results: bool = False
    supports_user_after_results: bool = False
    reasoning_field: str | None = None
    requires_reasoning_field: bool = False  # The field must be present even if it is empty.
    supports_text_with_reasoning: bool = False  # Both are rendered in a message that has calls.

    def build_call(self, call_id: str, name: str, arguments: dict[str, Any]) -> TemplateCall:
        function = {"name": name, "arguments": arguments}
        if self.requires_json_arguments:
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)
        return {"id": call_id, "type": "function", "function": function}

    def build_assistant_message(
        self, text: str, reasoning: str = "", calls: list[TemplateCall] | None = None
    ) -> TemplateMessage:
        message = build_text_message("assistant", text)
        if reasoning and self.reasoning_field == _CONTENT_BLOCKS:
            message["content"] = [
                {"type": "thinking", "thinking": reasoning},
                {"type": "text", "text": text},
            ]
        elif (reasoning or self.requires_reasoning_field) and self.reasoning_field:
            message[self.reasoning_field] = reasoning
        if calls:
            message["tool_calls"] = calls
        return message


def build_text_message(role: str, text: str) -> TemplateMessage:
    return {"role": role, "content": text}


def build_result_message(call: TemplateCall, text: str) -> TemplateMessage:
    name = call["function"]["name"]
    return {"role": "tool", "content": text, "tool_call_id": call["id"], "name": name}


def detect_capabilities(template: ChatTemplate) -> TemplateCapabilities:
    """Raise TemplateError if `template` cannot render a single user message."""
    prober = _CapabilityProber(template)
    prober.probe_tools()
    prober.probe_roles()
    prober.probe_calls()
    prober.probe_conversation_start()
    prober.probe_late_system()
    prober.probe_reasoning()
    return prober.capabilities


def _build_probe_tools(parameters: dict[str, Any]) -> list[TemplateTool]:
    function = {"name": "probe", "description": "TOOL0", "parameters": parameters}
    return [{"type": "function", "function": function}]


_SYSTEM = build_text_message("system", "SYSTEM0")
_LATE_SYSTEM = build_text_message("system", "LATE0")
_FIRST_USER = build_text_message("user", "FIRST0")
_SECOND_USER = build_text_message("user", "SECOND0")
# Mistral's templates accept only ids of nine characters. The last one numbers the call's values.
_FIRST_ID = "abcdefgh1"
_SECOND_ID = "abcdefgh2"
_SIMPLE_TOOLS = _build_probe_tools(
    {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "key"}},
        "required": ["key"],
    }
)
_TOOLS_WITH_REFERENCE = _build_probe_tools(
    {
        "type": "object",
        "properties": {"key": {"$ref": "#/$defs/key"}},
        "$defs": {"key": {"type": "string", "description": "TARGET0"}},
    }
)


class _CapabilityProber:
    """Sets the capabilities in order. Each probe builds its messages from the earlier results."""

    def __init__(self, template: ChatTemplate) -> None:
        self.capabilities = TemplateCapabilities()
        self._template = template
        self._tools: list[TemplateTool] | None = None

    def probe_tools(self) -> None:
        capabilities = self.capabilities
        if not self._is_rendered([_FIRST_USER], "FIRST0"):
            capabilities.empty_tools = []
            # A TemplateError from this render propagates, because it explains the failure.
            if "FIRST0" not in self._template.render([_FIRST_USER], []).upper():
                raise TemplateError("The chat template does not render the user's message.")
        self._tools = _TOOLS_WITH_REFERENCE
        capabilities.supports_schema_references = self._is_rendered([_FIRST_USER], "TARGET0")
        self._tools = _SIMPLE_TOOLS
        capabilities.supports_tools = self._is_rendered([_FIRST_USER], "TOOL0")
        if not capabilities.supports_tools:
            self._tools = capabilities.empty_tools

    def probe_roles(self) -> None:
        capabilities = self.capabilities
        assistant = build_text_message("assistant", "ANSWER0")
        if not self._is_rendered([_FIRST_USER, assistant, _SECOND_USER], "ANSWER0"):
            capabilities.reasoning_field = _REASONING_FIELDS[0]
            capabilities.requires_reasoning_field = True
            assistant = capabilities.build_assistant_message("ANSWER0")
        capabilities.supports_system = self._is_rendered([_SYSTEM, _FIRST_USER], "SYSTEM0")
        capabilities.requires_alternating_roles = not self._is_rendered(
            [_FIRST_USER, _SECOND_USER], "FIRST0", "SECOND0"
        )
        with_prompt = self._render_messages([_FIRST_USER, assistant])
        without_prompt = self._render_messages([_FIRST_USER, assistant], False)
        capabilities.supports_consecutive_assistant = with_prompt not in without_prompt

    def probe_calls(self) -> None:
        capabilities = self.capabilities
        # A template that expects JSON text fails on a dict, or renders its Python representation.
        text = self._render_messages(self._build_tool_round(_FIRST_ID))
        capabilities.requires_json_arguments = "value1" not in text or "{'key': 'value1'}" in text

        one_call = self._build_tool_round(_FIRST_ID)
        two_calls = self._build_tool_round(_FIRST_ID, _SECOND_ID)
        short_id_call = self._build_tool_round("call_1")
        capabilities.supports_calls = self._is_rendered(one_call, "value1")
        capabilities.supports_any_call_id = self._is_rendered(short_id_call, "value1")
        capabilities.supports_parallel_calls = self._is_rendered(two_calls, "value1", "value2")
        # A generic template renders any role, but its model was not trained on the tool role.
        has_tool_role = "tool" in self._template.source
        capabilities.supports_results = has_tool_role and self._is_rendered(one_call, "result1")

        with_text = self._build_tool_round(_FIRST_ID, text="TEXT0")
        expected = ["TEXT0", "result1"] if capabilities.supports_results else ["TEXT0"]
        if self._is_rendered(with_text, *expected):
            capabilities.supports_text_with_calls = self._is_rendered(with_text, "value1")
        capabilities.supports_system_with_final_result = self._is_rendered(
            [_SYSTEM, *one_call], "SYSTEM0"
        )
        capabilities.supports_user_after_results = self._is_rendered(
            [*one_call, _SECOND_USER], "result1", "SECOND0"
        )

    def probe_conversation_start(self) -> None:
        capabilities = self.capabilities
        assistant = capabilities.build_assistant_message("ANSWER0")
        system = [_SYSTEM] if capabilities.supports_system else []
        without_user = [system, [*system, assistant]] if system else [[assistant]]
        capabilities.requires_user_message = not all(map(self._are_texts_rendered, without_user))

        # Some templates render the first message as the user's, regardless of its role.
        conversation = [assistant, _SECOND_USER]
        as_user = self._render_messages([build_text_message("user", "ANSWER0"), _SECOND_USER])
        keeps_role = self._render_messages(conversation) != as_user
        _, *tool_round = self._build_tool_round(_FIRST_ID)
        tool_round += [assistant, _SECOND_USER]
        keeps_calls = not capabilities.supports_calls or self._is_rendered(tool_round, "value1")
        capabilities.supports_leading_assistant = (
            keeps_role and keeps_calls and self._are_texts_rendered(conversation)
        )

    def probe_late_system(self) -> None:
        """Probe each position, since a template that counts messages accepts only some."""
        capabilities = self.capabilities
        assistant = capabilities.build_assistant_message("ANSWER0")
        conversations = [
            [_SYSTEM, _FIRST_USER, assistant, _SECOND_USER, _LATE_SYSTEM],
            [_SYSTEM, _FIRST_USER, assistant, _LATE_SYSTEM, _SECOND_USER],
            [_FIRST_USER, _LATE_SYSTEM, assistant, _SECOND_USER],
        ]
        if capabilities.supports_calls and capabilities.supports_results:
            conversations.append([*self._build_tool_round(_FIRST_ID), _LATE_SYSTEM, _SECOND_USER])
        capabilities.supports_late_system = all(map(self._are_texts_rendered, conversations))

    def probe_reasoning(self) -> None:
        capabilities = self.capabilities
        for field in _REASONING_FIELDS:
            capabilities.reasoning_field = field
            if self._is_rendered(self._build_tool_round(_FIRST_ID, reasoning="WHY0"), "WHY0"):
                break
        else:
            capabilities.reasoning_field = None
        messages = self._build_tool_round(_FIRST_ID, text="TEXT0", reasoning="WHY0")
        capabilities.supports_text_with_reasoning = self._is_rendered(messages, "WHY0", "TEXT0")

    def _render_messages(
        self, messages: list[TemplateMessage], add_generation_prompt: bool = True
    ) -> str:
        """Return an empty string if the template fails."""
        flags = build_thinking_flags(True)
        try:
            return self._template.render(messages, self._tools, add_generation_prompt, **flags)
        except TemplateError:
            return ""

    def _is_rendered(self, messages: list[TemplateMessage], *substrings: str) -> bool:
        """Return whether the prompt has `substrings` in order, and no thinking block as data."""
        prompt = self._render_messages(messages)
        remaining = prompt
        for substring in substrings:
            _, match, remaining = remaining.partition(substring)
            if not match:
                return False
        return "'type': 'thinking'" not in prompt.replace('"', "'")

    def _are_texts_rendered(self, messages: list[TemplateMessage]) -> bool:
        return self._is_rendered(messages, *filter(None, map(itemgetter("content"), messages)))

    def _build_tool_round(
        self, *call_ids: str, text: str = "", reasoning: str = ""
    ) -> list[TemplateMessage]:
        """Build a user message, an assistant message with calls, and the calls' results."""
        calls = [
            self.capabilities.build_call(call_id, "probe", {"key": f"value{call_id[-1]}"})
            for call_id in call_ids
        ]
        results = [build_result_message(call, f"result{call['id'][-1]}") for call in calls]
        assistant = self.capabilities.build_assistant_message(text, reasoning, calls)
        return [_FIRST_USER, assistant, *results]
