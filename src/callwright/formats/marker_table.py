"""The marker table: which markers apply in each state of a turn, and what must follow them.

The parser compiles the table into regular expressions (`parsing/marker_patterns.py`). Grammars use
it to keep generated text free of everything that the parser would treat as a marker
(`constraints/turn.py` and `constraints/call_starts.py`).
"""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Literal, assert_never

from msgspec import Struct

from callwright.formats.codecs import Envelope, Json, Marked, Nested, Python, Tagged
from callwright.formats.description import Block, Format, Frame
from callwright.formats.markup import get_literal_prefix, is_tag, join_markup, split_tags

# Where calls are recognized: "first" means only before any text.
CallPosition = Literal["anywhere", "first", "never"]


class ParserState(StrEnum):
    """The position in a turn, outside calls.

    In a boundary state, only whitespace has followed the start of the turn or the last marker. The
    other states are inside free text (text or reasoning), where fewer markers apply.
    """

    # Boundary states. Text counts within the current message, if the format has messages.
    BEFORE_TEXT = auto()
    AFTER_TEXT = auto()
    REASONING_OPENED = auto()
    REASONING_CLOSED = auto()
    REASONING_CLOSED_AFTER_TEXT = auto()
    # Free text states.
    TEXT = auto()
    WRAPPED_TEXT = auto()  # Text after the start tag of a content block.
    REASONING = auto()


FREE_TEXT_STATES = frozenset((ParserState.TEXT, ParserState.WRAPPED_TEXT, ParserState.REASONING))


class MarkerType(StrEnum):
    """The meaning of a marker."""

    REASONING_START = auto()
    REASONING_END = auto()
    CONTENT_START = auto()
    CONTENT_END = auto()
    CALL_START = auto()
    MALFORMED_CALL_START = auto()  # Call markup that is not followed by arguments.
    POSSIBLE_CALL_START = auto()  # It may start damaged call markup, or be free text.
    CALL_END = auto()
    SECTION_END = auto()
    MESSAGE_START = auto()
    STOP = auto()
    END_TOKEN = auto()


class MarkerRule(Struct, frozen=True):
    """One marker, with the conditions under which it applies."""

    type: MarkerType
    markup: str
    successors: tuple[str, ...] = ()  # If not empty, one of these markup strings must follow.
    next_character: str = ""  # If not empty, a regex class that the next character must match.
    is_quotable: bool = False  # It does not apply if a sentence continues after it.
    is_final: bool = False  # It applies only at the end of the output.
    block: Block | None = None  # The block that it starts or ends.
    frame: Frame | None = None  # The frame of the call that it starts.


def select_markup(rules: list[MarkerRule], *marker_types: MarkerType) -> list[str]:
    """Return the markup of the `rules` that have one of `marker_types`, ordered by those types."""
    return [
        rule.markup for marker_type in marker_types for rule in rules if rule.type is marker_type
    ]


class MarkerTable:
    """The marker rules of one format. Every list of rules is in matching order."""

    def __init__(self, fmt: Format, call_position: CallPosition = "anywhere") -> None:
        self.fmt = fmt
        self._call_position = call_position
        self.frames = () if call_position == "never" else fmt.frames
        # The frames whose calls can start inside free text.
        self.inline_frames = tuple(frame for frame in self.frames if fmt.get_inline_marker(frame))
        self._content_blocks = [block for block in fmt.content if block.close]
        self.content_end_tags = [block.close for block in self._content_blocks]
        # The markers that end a message. Empty unless a turn is a sequence of messages.
        self.message_end_tags: list[str] = []
        if fmt.message_start:
            self.message_end_tags = [rule.markup for rule in self._list_end_rules()]

    def list_rules(self, state: ParserState, block: Block | None = None) -> list[MarkerRule]:
        """Return the rules of `state`. `block` is the open reasoning block, if it is known."""
        match state:
            case ParserState.BEFORE_TEXT:
                return self._list_boundary_rules(allows_reasoning=True, is_before_text=True)
            case ParserState.AFTER_TEXT | ParserState.REASONING_OPENED:
                return self._list_boundary_rules(allows_reasoning=True, is_before_text=False)
            case ParserState.REASONING_CLOSED:
                return self._list_boundary_rules(allows_reasoning=False, is_before_text=True)
            case ParserState.REASONING_CLOSED_AFTER_TEXT:
                return self._list_boundary_rules(allows_reasoning=False, is_before_text=False)
            case ParserState.TEXT:
                return self._list_inline_rules(allows_calls=self._call_position == "anywhere")
            case ParserState.WRAPPED_TEXT:
                end_rules = self._list_content_end_rules(is_quotable=True)
                return end_rules + self.list_rules(ParserState.TEXT)
            case ParserState.REASONING:
                blocks = (block,) if block else self.fmt.reasoning
                end_rules = _list_reasoning_end_rules(
                    blocks, is_quotable=bool(self.fmt.message_start)
                )
                return end_rules + self._list_inline_rules(allows_calls=True)
        assert_never(state)

    def list_rules_after_call(self, frame: Frame) -> list[MarkerRule]:
        """Return the rules for the next call of a section, and for the end of the section.

        The list is empty if the calls of `frame` are independent, so that a boundary state follows.
        """
        separator = frame.separator.strip()
        section = frame.section
        if not section.open and (self.fmt.message_start or not separator):
            return []
        rules = []
        for prefix in dict.fromkeys((separator, "")):
            if section.close.strip():
                rules.append(MarkerRule(MarkerType.SECTION_END, f"{prefix} {section.close}"))
            for next_frame in dict.fromkeys((*self.frames, frame)):
                if next_frame.section == section:
                    rules.append(self._build_call_rule(next_frame, prefix))
        return rules

    def list_recovery_rules(self, frame: Frame) -> list[MarkerRule]:
        """Return the rules for the markers that end a malformed call of `frame`."""
        end_rules = [
            MarkerRule(MarkerType.CALL_END, frame.close),
            MarkerRule(MarkerType.SECTION_END, frame.section.close),
        ]
        # An end tag that consists only of brackets also occurs inside arguments.
        distinctive_rules = [rule for rule in end_rules if rule.markup.strip(" ]}")]
        return distinctive_rules + self._list_inline_rules(allows_calls=True)

    def list_call_end_tags(self, frame: Frame) -> list[str]:
        """Return the end tag of `frame`, or the markers that end a message if it has none."""
        return [frame.close] if frame.close.strip() else self.message_end_tags

    def list_bare_call_markers(self) -> list[str]:
        """Return the markup at which the parser may start a call that lacks its first tags."""
        markers: list[str] = []
        for frame in self.inline_frames:
            tags = list(filter(is_tag, split_tags(frame.start_markup)))
            header_tags = [tag for tag in tags[1:] if tag in frame.open.partition("{name}")[0]]
            header_tags += [tag for tag in tags[1:] if "{name}" in tag]
            markers += map(get_literal_prefix, header_tags)
        return list(dict.fromkeys(markers))

    def list_call_successors(self, frame: Frame) -> tuple[str, ...]:
        """Return the markup that can follow `frame.open`. The first entry starts the arguments."""
        # A call without arguments may omit its brackets if its name and its end are unambiguous.
        may_omit_brackets = frame.has_name_delimiter and len(frame.close.strip()) > 1
        empty_call = (frame.close,) if may_omit_brackets else ()
        codec = frame.body
        match codec:
            case Json() | Marked():
                return ("{", *empty_call)
            case Python():
                return ("( )", "( {keyword} =", *empty_call)
            case Envelope():
                return ("{",)
            case Tagged():
                # The typed and untyped variants of a codec may differ only after the key.
                start_tag = codec.open if "{type}" in codec.open else get_literal_prefix(codec.open)
                return (start_tag, *self.list_call_end_tags(frame))
            case Nested():
                return (get_literal_prefix(codec.open), frame.close)
        assert_never(codec)

    def _list_boundary_rules(
        self, *, allows_reasoning: bool, is_before_text: bool
    ) -> list[MarkerRule]:
        fmt = self.fmt
        rules = []
        if allows_reasoning or fmt.message_start:
            rules += [_build_reasoning_start_rule(block) for block in fmt.reasoning]
            rules += _list_reasoning_end_rules(fmt.reasoning, is_quotable=False)
        rules += [
            MarkerRule(MarkerType.CONTENT_START, block.open, block=block) for block in fmt.content
        ]
        rules += self._list_first_call_rules(self.frames if is_before_text else self.inline_frames)
        rules += self._list_end_rules()
        if is_before_text and self.frames and fmt.frame.marker and not fmt.message_start:
            # Text that starts by quoting the marker continues with a space or with punctuation.
            # Any of these characters indicates a call instead.
            rule = MarkerRule(
                MarkerType.MALFORMED_CALL_START,
                fmt.frame.marker,
                next_character=r"[\r\n\w<\[{]",
                frame=fmt.frame,
            )
            rules.append(rule)
        return rules

    def _list_inline_rules(self, *, allows_calls: bool) -> list[MarkerRule]:
        """Return the rules that apply inside all free text."""
        fmt = self.fmt
        rules = self._list_first_call_rules(self.inline_frames if allows_calls else ())
        if fmt.message_start:
            rules += self._list_end_rules(is_quotable=True)
        rules += [MarkerRule(MarkerType.STOP, stop, is_final=True) for stop in fmt.stops]
        rules += [
            MarkerRule(MarkerType.END_TOKEN, token, is_final=True) for token in fmt.end_tokens
        ]
        return rules

    def _list_end_rules(self, *, is_quotable: bool = False) -> list[MarkerRule]:
        """Return the rules that end a content block, a message or the turn."""
        fmt = self.fmt
        rules = self._list_content_end_rules(is_quotable=is_quotable)
        if fmt.message_start:
            rules.append(MarkerRule(MarkerType.MESSAGE_START, fmt.message_start))
        rules += [MarkerRule(MarkerType.STOP, stop, is_quotable=is_quotable) for stop in fmt.stops]
        return rules

    def _list_content_end_rules(self, *, is_quotable: bool) -> list[MarkerRule]:
        return [
            MarkerRule(MarkerType.CONTENT_END, block.close, is_quotable=is_quotable, block=block)
            for block in self._content_blocks
        ]

    def _list_first_call_rules(self, frames: tuple[Frame, ...]) -> list[MarkerRule]:
        rules = [self._build_call_rule(frame, frame.section.open) for frame in frames]
        # A complete header announces a call even if no arguments follow it.
        for frame in frames:
            if frame.has_name_delimiter and (frame == self.fmt.frame or self.fmt.message_start):
                header = join_markup(frame.section.open, frame.open)
                rules.append(MarkerRule(MarkerType.MALFORMED_CALL_START, header, frame=frame))
        return rules

    def _build_call_rule(self, frame: Frame, prefix: str) -> MarkerRule:
        header = join_markup(prefix, frame.open)
        successors = self.list_call_successors(frame)
        return MarkerRule(MarkerType.CALL_START, header, successors, frame=frame)


def _build_reasoning_start_rule(block: Block) -> MarkerRule:
    # A start tag that ends in a word, such as "<|channel>thought", needs a word boundary.
    ends_in_word = block.open.strip()[-1].isalpha()
    next_character = r"\W" if ends_in_word else ""
    return MarkerRule(
        MarkerType.REASONING_START, block.open, next_character=next_character, block=block
    )


def _list_reasoning_end_rules(blocks: Iterable[Block], *, is_quotable: bool) -> list[MarkerRule]:
    return [
        MarkerRule(MarkerType.REASONING_END, block.close, is_quotable=is_quotable, block=block)
        for block in blocks
    ]
