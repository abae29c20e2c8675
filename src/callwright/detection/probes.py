"""Render known turns through a chat template, to find the text that its model generates.

Every probe string starts with "zq", so that it cannot occur in a template's own text.
"""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from callwright.conversation import Call, Schema, Tool
from callwright.detection.alignment import TAG, find_common_prefix
from callwright.prompt import ChatTemplate, TemplateError
from callwright.prompt.capabilities import TemplateMessage, build_text_message, detect_capabilities
from callwright.prompt.thinking import build_thinking_flags

type ProbeCalls = Sequence[tuple[str, dict[str, Any]]]  # Each call's tool name and arguments.

_USER_TEXT = "Zqquestion?"
ASSISTANT_TEXT = "Zqanswer."
REASONING_TEXT = "Zqthought."
EOS_TOKEN = "</s>"
FIRST_TOOL = "zq_first"
SECOND_TOOL = "zq_second"
_DEFAULT_ID = "zqcallid{index}"
NAME_AND_INDEX_ID = "functions.{name}:{index}"
_THINKING_SETTINGS = (None, False, True)  # None selects the template's default.

# The keys are in alphabetical order, because some templates sort them.
STRING_ARGUMENTS = {"zqkeya": "Zqone", "zqkeyb": "Zqtwo"}
_TYPED_ARGUMENTS = {
    "zqkeya": "0042",
    "zqkeyc": 37,
    "zqkeyd": True,
    "zqkeye": ["x", "7"],
    "zqkeyf": {"zqbin": 9},
}
ONE_CALL: ProbeCalls = [(FIRST_TOOL, STRING_ARGUMENTS)]
TWO_CALLS: ProbeCalls = [*ONE_CALL, (SECOND_TOOL, STRING_ARGUMENTS)]
TYPED_CALL: ProbeCalls = [(FIRST_TOOL, _TYPED_ARGUMENTS)]
SPECIAL_CHARACTER_CALL: ProbeCalls = [
    (FIRST_TOOL, {"zqkeya": 'if a < b && c:\n    say "青岛" {x}'})
]

_SCALAR_TYPE_NAMES: dict[type, str] = {str: "string", int: "integer", bool: "boolean"}


def _infer_schema(value: object) -> Schema:
    """Every node has a description, because some templates fail without one."""
    if isinstance(value, dict):
        return {
            "type": "object",
            "description": "-",
            "properties": {key: _infer_schema(child) for key, child in value.items()},
            "required": [],
            "additionalProperties": False,
        }
    if isinstance(value, list):
        return {"type": "array", "description": "-", "items": _infer_schema(value[0])}
    return {"type": _SCALAR_TYPE_NAMES[type(value)], "description": "-"}


PROBE_TOOLS = [
    Tool(name, "-", _infer_schema(STRING_ARGUMENTS | _TYPED_ARGUMENTS))
    for name in (FIRST_TOOL, SECOND_TOOL)
]
_TEMPLATE_TOOLS = [
    {
        "type": "function",
        "function": {"name": tool.name, "description": "-", "parameters": tool.parameters},
    }
    for tool in PROBE_TOOLS
]


class RenderedSample(NamedTuple):
    """An assistant turn, split into the end of the prompt and the text that the model generates."""

    prompt: str
    output: str


class FormatProber:
    """Renders probe turns through one template. Each result starts after the user's text."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._template = ChatTemplate(source, "<s>", EOS_TOKEN)
        self._capabilities = detect_capabilities(self._template)
        self._render_cache: dict[str, str | None] = {}
        # Some templates render a call's id instead of its name, and some render calls only if
        # `content` is null.
        for id_pattern, empty_content in itertools.product(
            (_DEFAULT_ID, NAME_AND_INDEX_ID), ("", None)
        ):
            self.id_pattern = id_pattern
            self._empty_content = empty_content
            if FIRST_TOOL in self.render_output(ONE_CALL):
                break
        else:
            self.id_pattern = _DEFAULT_ID
            self._empty_content = ""

    @functools.cached_property
    def supports_parallel_calls(self) -> bool:
        return SECOND_TOOL in self.render_output(TWO_CALLS)

    def build_calls(self, calls: ProbeCalls, id_pattern: str = "") -> list[Call]:
        id_pattern = id_pattern or self.id_pattern
        return [
            Call(
                id_pattern.format(name=name, index=index),
                name,
                json.dumps(arguments, ensure_ascii=False),
            )
            for index, (name, arguments) in enumerate(calls)
        ]

    def render_generation_prompts(self) -> list[str]:
        """Render the generation prompt with thinking at its default, disabled and enabled."""
        prompts = [self._render_messages([], thinking) for thinking in _THINKING_SETTINGS]
        return [prompt for prompt in prompts if prompt is not None]

    def render_turns(
        self, calls: ProbeCalls = (), text: str = "", reasoning: str = "", id_pattern: str = ""
    ) -> Iterator[tuple[str, str]]:
        """Yield the generation prompt and the complete turn for each thinking setting."""
        message = self._build_message(calls, text, reasoning, id_pattern)
        for thinking in _THINKING_SETTINGS:
            prompt = self._render_messages([], thinking)
            turn = self._render_messages([message], thinking)
            if prompt is None or turn is None:
                continue
            # Some templates append the next turn's header even without `add_generation_prompt`.
            if user_end_tag := TAG.search(prompt):
                turn = turn.removesuffix(prompt[user_end_tag.end() :].lstrip())
            yield prompt, turn

    def render_sample(
        self, calls: ProbeCalls = (), text: str = "", reasoning: str = "", id_pattern: str = ""
    ) -> RenderedSample | None:
        """Return None if the template fails on this turn, or omits its `reasoning`."""
        partial_match = None
        for prompt, turn in self.render_turns(calls, text, reasoning, id_pattern):
            if reasoning not in turn:
                continue
            # A generation prompt may add reasoning tags that a rendered turn lacks, so a
            # thinking setting whose prompt is a prefix of the turn is preferred.
            if turn.startswith(prompt):
                return RenderedSample(prompt, turn.removeprefix(prompt))
            if partial_match is None:
                prefix = find_common_prefix(prompt, turn)
                partial_match = RenderedSample(prefix, turn.removeprefix(prefix))
        return partial_match

    def render_output(self, calls: ProbeCalls) -> str:
        """Return the text that the model generates for `calls`, or "" if the template fails."""
        sample = self.render_sample(calls)
        return sample.output if sample else ""

    def render_past_turn(self, text: str = ASSISTANT_TEXT) -> str:
        """Render a turn that a user message follows. Templates omit the reasoning of such turns."""
        messages = [self._build_message((), text, "", ""), build_text_message("user", "And?")]
        return self._render_messages(messages, None) or ""

    def is_reasoning_end_tag(self, tag: str) -> bool:
        """Return whether the template removes the text before `tag` from a past turn."""
        rendered = self.render_past_turn(REASONING_TEXT + tag + ASSISTANT_TEXT)
        return ASSISTANT_TEXT in rendered and REASONING_TEXT not in rendered

    def _build_message(
        self, calls: ProbeCalls, text: str, reasoning: str, id_pattern: str
    ) -> TemplateMessage:
        template_calls = [
            self._capabilities.build_call(call.id, call.name, json.loads(call.arguments))
            for call in self.build_calls(calls, id_pattern)
        ]
        message = self._capabilities.build_assistant_message(text, reasoning, template_calls)
        if not message["content"]:
            message["content"] = self._empty_content
        if reasoning:
            # The detected field works with calls, but some templates render reasoning only
            # in a turn without calls.
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        return message

    def _render_messages(
        self, messages: list[TemplateMessage], thinking: bool | None
    ) -> str | None:
        """Render what follows the user's text: `messages`, or else the generation prompt."""
        cache_key = repr((messages, thinking))
        if cache_key not in self._render_cache:
            flags = {} if thinking is None else build_thinking_flags(thinking)
            conversation = [build_text_message("user", _USER_TEXT), *messages]
            try:
                text = self._template.render(
                    conversation, _TEMPLATE_TOOLS, add_generation_prompt=not messages, **flags
                )
                self._render_cache[cache_key] = text.rpartition(_USER_TEXT)[2]
            except TemplateError:
                self._render_cache[cache_key] = None
        return self._render_cache[cache_key]


def strip_turn_end(output: str, turn_end: str) -> str:
    """Remove `turn_end` from `output`, and any header of the next turn that follows it."""
    if end_markup := turn_end.strip():
        last_probe_index = max(output.lower().rfind("zq"), 0)
        end_index = output.find(end_markup, last_probe_index)
        if end_index >= 0:
            output = output[:end_index]
    return output.rstrip()
