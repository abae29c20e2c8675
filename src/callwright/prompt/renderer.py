"""Render a request through its model's chat template, and find the state at the prompt's end."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.conversation import Call, Message, Request, Schema, Tool
from callwright.errors import RequestError
from callwright.formats import Format
from callwright.formats.description import Block
from callwright.prompt import fallback
from callwright.prompt.capabilities import detect_capabilities
from callwright.prompt.special_tokens import SpecialTokens, unescape_text
from callwright.prompt.template import ChatTemplate, TemplateError
from callwright.prompt.template_messages import TemplateMessageBuilder, extract_reasoning_and_text
from callwright.prompt.thinking import ThinkingControls, has_thinking_flag, is_thinking_enabled
from callwright.prompt.tool_definitions import ToolDefinitionBuilder

# With these in chat_template_kwargs, a client could replace the conversation or a special token.
_RESERVED_VARIABLES = frozenset(
    {"self", "messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
)
_PREFILL_DROPPED = Adjustment(
    "messages", AdjustmentAction.DROPPED, "the assistant's last turn is not continued"
)


class Prompt(Struct, kw_only=True):
    """A rendered prompt, and the state in which generation starts."""

    text: str
    segments: list[str | int]  # `text`, split into ordinary text and the ids of special tokens.
    open_reasoning_block: Block | None  # The reasoning block that the prompt ends inside.
    is_reasoning_closed: bool  # The prompt ends directly after a reasoning block.
    may_reason: bool
    continues_text: bool  # The prompt ends inside assistant text that the client prefilled.
    template_source: str  # The source of the chat template that rendered the prompt.
    adjustments: list[Adjustment] = []

    @property
    def in_reasoning(self) -> bool:
        return self.open_reasoning_block is not None


class PromptRenderer:
    """Renders requests with a model's chat templates.

    As in Transformers, `tool_template` serves requests with tools, and `template` all others.
    `get_parameters` returns the schema that the prompt contains for a tool.
    """

    def __init__(
        self,
        template: ChatTemplate,
        fmt: Format,
        special_tokens: Mapping[str, int],
        get_parameters: Callable[[Tool], Schema] = lambda tool: tool.parameters,
        *,
        tool_template: ChatTemplate | None = None,
    ) -> None:
        self.special_tokens = SpecialTokens(special_tokens)
        self._default_renderer = _TemplateRenderer(
            template, fmt, self.special_tokens, get_parameters
        )
        self._tool_renderer = self._default_renderer
        if tool_template:
            self._tool_renderer = _TemplateRenderer(
                tool_template, fmt, self.special_tokens, get_parameters
            )

    def render_prompt(self, request: Request) -> Prompt:
        renderer = self._tool_renderer if request.tools else self._default_renderer
        return renderer.render_request(request)


class _TemplateRenderer:
    """Renders requests with one chat template, adapted to that template's capabilities."""

    def __init__(
        self,
        template: ChatTemplate,
        fmt: Format,
        special_tokens: SpecialTokens,
        get_parameters: Callable[[Tool], Schema],
    ) -> None:
        self._template = template
        self._format = fmt
        self._special_tokens = special_tokens
        self._capabilities = detect_capabilities(template)
        self._thinking_controls = ThinkingControls(template)
        self._tool_builder = ToolDefinitionBuilder(
            template, self._capabilities, fmt, special_tokens, get_parameters
        )

    def render_request(self, request: Request) -> Prompt:
        # The definitions do not depend on `tool_choice`, so that prefix caches stay valid.
        tools = [tool for tool in request.tools if not tool.deferred]
        definitions = self._tool_builder.build_definitions(tools)
        adjustments = definitions.adjustments
        mode = request.tool_choice.mode if request.tool_choice else "auto"

        messages = request.messages
        prefill = None
        if _has_prefill(request):
            # A grammar cannot start inside a JSON response, a call or a content block.
            has_content_block = self._format.content and request.tools
            if request.response_format or mode == "required" or has_content_block:
                adjustments.append(_PREFILL_DROPPED)
            else:
                *messages, prefill = messages

        builder = TemplateMessageBuilder(
            self._capabilities, self._format, self._special_tokens, self._template.limits.depth
        )
        instructions = definitions.instructions + self._describe_response_format(request)
        template_messages = builder.build_messages(messages, instructions)
        needs_reminder = mode == "none" and definitions.instructions and not request.response_format
        if needs_reminder and not prefill and template_messages[-1]["role"] == "user":
            template_messages[-1]["content"] += "\n\n" + fallback.NO_CALLS_INSTRUCTION

        variables = self._build_variables(request)
        try:
            text = self._template.render(template_messages, definitions.template_tools, **variables)
        except TemplateError as error:
            raise TemplateError(unescape_text(error.message), param=error.param) from error
        prompt = self._finalize_prompt(text, prefill, _is_thinking_disabled(request))
        prompt.adjustments += adjustments
        return prompt

    def _describe_response_format(self, request: Request) -> list[str]:
        response_format = request.response_format
        if not response_format:
            return []
        schema = self._special_tokens.escape_json(response_format.schema)
        description = self._special_tokens.escape_json(response_format.description)
        return [fallback.describe_response_format(schema, description)]

    def _build_variables(self, request: Request) -> dict[str, Any]:
        arguments = request.template_arguments
        if reserved_names := sorted(_RESERVED_VARIABLES & arguments.keys()):
            message = f"chat_template_kwargs cannot set the reserved name {reserved_names[0]!r}."
            raise RequestError(message, param="chat_template_kwargs")
        variables = self._thinking_controls.build_variables(request.thinking)
        for name, value in arguments.items():
            variables[name] = self._special_tokens.escape_json(value)
        return variables

    def _finalize_prompt(
        self, text: str, prefill: Message | None, is_thinking_disabled: bool
    ) -> Prompt:
        """Append `prefill` to the rendered `text`, and determine the reasoning state after it."""
        fmt = self._format
        escape_text = self._special_tokens.escape_text
        open_block = fmt.find_open_reasoning_block(text)
        is_closed = _has_reasoning_end_suffix(text, fmt)
        # The parser and the grammar start before a content block, so the model must open it.
        for content_block in fmt.content:
            if text.endswith(content_block.open):
                text = text.removesuffix(content_block.open)
                is_closed = True

        reasoning, content = extract_reasoning_and_text(prefill, fmt) if prefill else ("", "")
        ends_in_reasoning = False
        if block := open_block or next(iter(fmt.reasoning), None):
            ends_in_reasoning = content.startswith(block.open)
            if ends_in_reasoning:
                reasoning = content.removeprefix(block.open)
                content = ""
            if ends_in_reasoning or (reasoning and not is_closed):
                if not open_block:
                    text += block.open
                text += escape_text(reasoning)
                open_block = block
                is_closed = False

        has_complete_reasoning = reasoning and not ends_in_reasoning
        if open_block and (content or is_thinking_disabled or has_complete_reasoning):
            text += open_block.close + fmt.message_start
            open_block = None
            is_closed = True
        if content:
            if fmt.content:
                text += fmt.content[0].open
            text += escape_text(content)

        may_start_reasoning = not (is_closed or content or is_thinking_disabled)
        return Prompt(
            text=unescape_text(text),
            segments=self._special_tokens.split_prompt(text),
            open_reasoning_block=open_block,
            is_reasoning_closed=is_closed,
            may_reason=open_block is not None or may_start_reasoning,
            continues_text=bool(content),
            template_source=self._template.source,
        )


def _has_prefill(request: Request) -> bool:
    if not (request.prefill and request.messages):
        return False
    message = request.messages[-1]
    return message.role == "assistant" and not any(type(part) is Call for part in message.parts)


def _is_thinking_disabled(request: Request) -> bool:
    """A flag in chat_template_kwargs takes precedence, and only the template interprets it."""
    if has_thinking_flag(request.template_arguments):
        return False
    return is_thinking_enabled(request.thinking) is False


def _has_reasoning_end_suffix(text: str, fmt: Format) -> bool:
    if fmt.message_start:  # In such a format, the same tag also ends other messages.
        return False
    suffix = text[-256:].rstrip()
    return any(suffix.endswith(block.close.strip()) for block in fmt.reasoning)
