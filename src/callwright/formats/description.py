"""`Format`: how a model serializes a turn. The parser, grammars and renderer derive from it.

Markup is given in its canonical form, which grammars and the renderer use. The parser also accepts
other whitespace between markers, and the format's alternate frames.
"""

import difflib
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from callwright.conversation import Call
from callwright.errors import FormatError
from callwright.formats.codecs import CDATA_END, CDATA_START, Codec, Envelope
from callwright.formats.markup import SLOT_PATTERN, fill_slots, get_first_tag, get_literal_prefix
from callwright.formats.rendering import normalize_calls, render_arguments

# Vocabularies also have added tokens for words and whitespace. Those are not markers.
_MARKER_TOKEN = re.compile(r"[^\w\s]\S*\w\S*|<\S+>")
_NON_MARKUP_FIELDS = ("name", "ids", "types", "item", "end_tokens")
_PROMPT_SUFFIX_LENGTH = 256


class Block(Struct, frozen=True):
    """A start tag and an end tag. Either may be empty."""

    open: str = ""
    close: str = ""


class Frame(Struct, frozen=True, cache_hash=True):
    """The markup around a turn's calls.

    Each call is `open` ARGUMENTS `close`, where the codec `body` serializes ARGUMENTS. Calls are
    joined by `separator` and enclosed in `section`.
    """

    open: str
    body: Codec
    close: str = ""
    separator: str = ""
    section: Block = Block()
    # No marker announces the call, so it counts only before any text and for a declared tool.
    is_untagged: bool = False

    @property
    def start_markup(self) -> str:
        """The markup that starts a turn's first call."""
        return self.section.open + self.open

    @property
    def marker(self) -> str:
        """The first tag, which distinguishes a call from text. Empty for an untagged frame."""
        if self.is_untagged:
            return ""
        start_markup = self.section.open.strip() or self.open
        return get_first_tag(get_literal_prefix(start_markup).strip())

    @property
    def call_prefix(self) -> str:
        """All the markup of one call that precedes its arguments."""
        if isinstance(self.body, Envelope):
            return self.open + self.body.open
        return self.open

    @property
    def call_suffix(self) -> str:
        """All the markup of one call that follows its arguments."""
        if isinstance(self.body, Envelope):
            return self.body.close + self.close
        return self.close

    @property
    def has_name_delimiter(self) -> bool:
        """Whether `open` contains the tool name and ends in markup that delimits it."""
        return "{name}" in self.open and bool(SLOT_PATTERN.split(self.open)[-1].strip())

    def render_section(self, calls: Sequence[Call]) -> str:
        """Return the canonical markup of `calls`, including the tags of their section."""
        rendered = [self._render_call(call, index) for index, call in enumerate(calls)]
        return self.section.open + self.separator.join(rendered) + self.section.close

    def _render_call(self, call: Call, index: int) -> str:
        prefix = fill_slots(
            self.call_prefix, name=call.name, id=call.id, index=index, ordinal=index + 1
        )
        suffix = fill_slots(self.call_suffix, id=call.id)
        return prefix + render_arguments(self.body, call.arguments or "{}") + suffix


THINK_BLOCK = Block("<think>", "</think>")
CDATA_BLOCK = Block(CDATA_START, CDATA_END)


class Format(Struct, frozen=True, cache_hash=True):
    """How a model serializes a turn: optional reasoning, optional text, then optional calls."""

    name: str
    frame: Frame
    # Alternate frames, which the parser accepts and the renderer does not produce.
    alternate_frames: tuple[Frame, ...] = ()
    # The tags around reasoning. The first block is canonical.
    reasoning: tuple[Block, ...] = (THINK_BLOCK,)
    # The tags around text. The first block encloses a final answer, the last text before calls.
    content: tuple[Block, ...] = ()
    # If a turn is a sequence of messages, the markup that starts each one. The prompt may contain
    # the first occurrence.
    message_start: str = ""
    # Markers that end the turn, in addition to the model's end-of-sequence tokens.
    stops: tuple[str, ...] = ()
    # Whether the model makes at most one call per turn.
    single_call: bool = False
    # The style of call id that the chat template requires in the history.
    ids: Literal["any", "nine_characters", "name_and_index"] = "any"
    # End-of-sequence tokens of the models that use a named format. The parser drops one that ends
    # the output. They are not markup, so grammars and prompts ignore them.
    end_tokens: tuple[str, ...] = ()

    @staticmethod
    def named(name: str) -> "Format":
        """Return the format that has this `name` in callwright, vLLM or SGLang."""
        fmt = NAMED_FORMATS.get(name)
        if fmt:
            return fmt
        suggestions = difflib.get_close_matches(name, NAMED_FORMATS, n=1)
        hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
        raise FormatError(f"No format is named {name!r}.{hint} `callwright formats` lists them.")

    @staticmethod
    def from_template(template: str) -> "Format":
        """Detect the format of a chat template, and verify it by parsing the template's calls."""
        from callwright.detection import detect_format

        return detect_format(template)

    @property
    def frames(self) -> tuple[Frame, ...]:
        """All frames in matching order. `frame` is last unless the alternate frames list it."""
        return tuple(dict.fromkeys((*self.alternate_frames, self.frame)))

    def get_inline_marker(self, frame: Frame | None = None) -> str:
        """Return the marker with which `frame` (default: `self.frame`) starts a call inside text.

        The result is empty if there is none. A message header that starts with a word does not
        qualify, because normal text can contain that word.
        """
        marker = (frame or self.frame).marker
        if self.message_start and re.match(r"[\w{]", marker):
            return ""
        return marker

    def opens_reasoning(self, prompt: str) -> bool:
        """Return whether `prompt` ends with the start tag of a reasoning block."""
        return self.find_open_reasoning_block(prompt) is not None

    def find_open_reasoning_block(self, prompt: str) -> Block | None:
        """Return the reasoning block whose start tag ends `prompt`, or None."""
        suffix = prompt[-_PROMPT_SUFFIX_LENGTH:].rstrip()
        for block in self.reasoning:
            if suffix.endswith(block.open.strip()):
                return block
        return None

    def render(
        self, calls: Sequence[Call | Mapping[str, Any]] = (), text: str = "", reasoning: str = ""
    ) -> str:
        """Return the model output for this turn. A call may be a dict in any dialect."""
        normalized_calls = normalize_calls(calls)
        parts = []
        if reasoning and self.reasoning:
            block = self.reasoning[0]
            parts.append(block.open + reasoning + block.close)
        if text:
            blocks = self.content or (Block(),)
            block = blocks[-1] if normalized_calls else blocks[0]
            parts.append(block.open + text + block.close)
        if normalized_calls:
            parts.append(self.frame.render_section(normalized_calls))
        return self.message_start.join(parts)

    def list_markup(self) -> tuple[str, ...]:
        """Return every non-empty markup string of the format, with its slots."""
        return _collect_markup(self)

    def select_special_tokens(self, added_tokens: Iterable[str]) -> list[str]:
        """Return those of a vocabulary's `added_tokens` that occur in the markup, longest first."""
        markup = "\n".join(self.list_markup())
        used = [
            token for token in added_tokens if token in markup and _MARKER_TOKEN.fullmatch(token)
        ]
        return sorted(used, key=lambda token: (-len(token), token))

    def map_markup(self, transform: Callable[[str], str]) -> "Format":
        """Return a copy of the format with `transform` applied to every markup string."""
        return _map_strings(self, transform)


# The formats of `Format.named`, by name and by alias. The catalog registers them.
NAMED_FORMATS: dict[str, Format] = {}


def resolve_format(fmt: Format | str) -> Format:
    """Return `fmt` if it is a Format, or else the format with that name."""
    if isinstance(fmt, Format):
        return fmt
    if isinstance(fmt, str):
        return Format.named(fmt)
    raise FormatError(f"fmt must be a Format or a format name; received a {type(fmt).__name__}.")


@functools.lru_cache(maxsize=64)
def _collect_markup(fmt: Format) -> tuple[str, ...]:
    strings: list[str] = []

    def record_string(markup: str) -> str:
        if markup:
            strings.append(markup)
        return markup

    _map_strings(fmt, record_string)
    return tuple(strings)


def _map_strings[T](value: T, transform: Callable[[str], str]) -> T:
    result: Any = value
    if isinstance(value, str):
        result = transform(value)
    elif isinstance(value, tuple):
        result = tuple(_map_strings(member, transform) for member in value)
    elif isinstance(value, Struct):
        changes = {
            field: _map_strings(getattr(value, field), transform)
            for field in value.__struct_fields__
            if field not in _NON_MARKUP_FIELDS
        }
        result = replace(value, **changes)
    return result  # type: ignore[no-any-return]
