"""Repair the markup around calls: headers, the tags of a section, and the headers of messages."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from callwright.events import Repair, RepairType
from callwright.formats.codecs import Envelope, Json, Marked, Nested, Python, Tagged
from callwright.formats.description import Block, Frame
from callwright.formats.marker_table import MarkerRule, MarkerTable, MarkerType, ParserState
from callwright.formats.markup import is_tag, split_tags
from callwright.parsing.approximate import (
    ANY_END_TAG,
    ApproximateMarkup,
    build_triggers,
    skip_whitespace,
)
from callwright.parsing.patterns import MarkupOption

# The syntaxes that models write inside the outer tags of another format.
_COMMON_FRAMES = (
    Frame("<function={name}>\n", Tagged("<parameter={key}>\n", "\n</parameter>\n"), "</function>"),
    Frame(
        '<invoke name="{name}">', Tagged('<parameter name="{key}">', "</parameter>\n"), "</invoke>"
    ),
)
# The text with which the arguments of each codec may start. Tags are checked by the reader.
_ARGUMENTS_START = {
    Json: re.compile(r"\{|```"),
    Envelope: re.compile(r"(?:```\w*\s*)?(?:\[\s*)?\{"),
    Marked: re.compile(r"[{(]"),
    Python: re.compile(r"\("),
    Tagged: re.compile(r"[^\w`'\".,;:!?)]|[\w-]+(?:[=<]| name=)"),
    Nested: re.compile(r"[^\w`'\".,;:!?)]"),
}
_ANY_TAG = re.compile(r"<[^<>\s]{1,64}>")
_RECIPIENT_SLOT = re.compile(r"(\w+=)([\w.]*)\{name\}")
_MAX_MESSAGE_HEADER_LENGTH = 256

type ToolPredicate = Callable[[str], bool]


class RepairedHeader(NamedTuple):
    """The start of a call, which ends at the index `end` of the window."""

    frame: Frame
    end: int
    slots: dict[str, str]
    repairs: tuple[Repair, ...]
    is_tentative: bool = False  # The text is free text unless the call names a declared tool.


class RepairedMarker(NamedTuple):
    """Markup other than the start of a call, which ends at the index `end` of the window."""

    rule: MarkerRule
    end: int
    repairs: tuple[Repair, ...]


class HeaderRepairer:
    """Finds the reading of damaged markup at the start of a window, if it has one."""

    def __init__(self, table: MarkerTable) -> None:
        self._table = table
        self._fmt = fmt = table.fmt
        frames = [frame for frame in table.frames if not frame.is_untagged]
        self._frames = sorted(frames, key=lambda frame: frame != fmt.frame)
        frame = fmt.frame
        end_parts = split_tags(frame.call_suffix + frame.section.close)
        # The markup that ends the calls of a turn.
        self.last_tag = end_parts[-1] if end_parts else "}"
        self._end_tags = tuple(filter(is_tag, end_parts))
        self._untagged_frame = _remove_marker(frame) if self._frames else None

    def list_triggers(
        self, state: ParserState, options: list[MarkupOption[MarkerRule]]
    ) -> list[MarkupOption[MarkerRule]]:
        """Return the options that start a repair in `state`, after its exact `options`."""
        fmt = self._fmt
        rule = MarkerRule(MarkerType.POSSIBLE_CALL_START, "", frame=fmt.frame)
        has_calls = any(option.value.frame for option in options)
        if not self._frames or not has_calls or state is ParserState.REASONING:
            return []
        is_in_text = state in (ParserState.TEXT, ParserState.WRAPPED_TEXT)
        if fmt.message_start:
            recipient = _RECIPIENT_SLOT.search(fmt.frame.open)
            if is_in_text or recipient is None:
                return []
            triggers = build_triggers(rule, (fmt.message_start, fmt.frame.open))
            return [*triggers, MarkupOption(rule, recipient[1])]
        markups = [frame.start_markup for frame in self._frames]
        triggers = build_triggers(rule, (*markups, *self._end_tags))
        if self._untagged_frame and state in (
            ParserState.BEFORE_TEXT,
            ParserState.REASONING_CLOSED,
        ):
            triggers.append(MarkupOption(rule, self._untagged_frame.section.open + '{ "name":'))
        return triggers

    def repair_first_header(self, text: str, is_tool: ToolPredicate) -> RepairedHeader | None:
        """Return the header of the first call of a section."""
        untagged = self._untagged_frame
        if untagged and (start := re.match(rf"{re.escape(untagged.section.open)}\s*(?={{)", text)):
            repair = Repair(RepairType.MISSING_START_TAG, self._fmt.frame.marker)
            return RepairedHeader(untagged, start.end(), {}, (repair,), is_tentative=True)
        for frame in self._frames:
            header = _match_header(frame, frame.start_markup, text, 0, is_tool)
            if header:
                return header._replace(is_tentative=not text.startswith(frame.marker))
        return self._match_other_format(text, is_tool) or self._match_after_tag(text, is_tool)

    def repair_next_header(
        self, frame: Frame, text: str, is_tool: ToolPredicate
    ) -> RepairedHeader | None:
        """Return the header of a call that follows another call of `frame` in its section."""
        position = len(text) - len(text.removeprefix(frame.separator.strip()))
        return _match_header(frame, frame.open, text, position, is_tool)

    def repair_section_end(self, frame: Frame, text: str) -> RepairedMarker | None:
        """Return a damaged end tag of the section of `frame`. It is empty if the tag is missing."""
        end_markup = frame.section.close.strip()
        rule = MarkerRule(MarkerType.SECTION_END, end_markup)
        match = _get_markup(end_markup, is_end=True).match(text, 0)
        if match:
            return RepairedMarker(rule, match.end, match.repairs)
        fmt = self._fmt
        if text.startswith((*fmt.stops, *fmt.end_tokens, frame.marker or end_markup)):
            return RepairedMarker(rule, 0, (Repair(RepairType.MISSING_END_TAG, end_markup),))
        tag = ANY_END_TAG.match(text)
        if tag and not text[tag.end() :].lstrip().startswith("<"):
            return RepairedMarker(rule, tag.end(), (Repair(RepairType.MISSPELLED_TAG, end_markup),))
        return None

    def match_end_tag(self, text: str) -> RepairedMarker | None:
        """Return the end tag of a call or a section that starts `text`, as a stray tag."""
        for tag in self._end_tags:
            if text.startswith(tag):
                rule = MarkerRule(MarkerType.CALL_END, tag)
                return RepairedMarker(rule, len(tag), (Repair(RepairType.STRAY_TAG, tag),))
        return None

    def ends_with_arguments(self, text: str) -> bool:
        """Return whether `text` ends like the arguments of a call."""
        codec = self._fmt.frame.body
        endings = (codec.close.strip(),) if isinstance(codec, Tagged) else ("}", "}]", ")]")
        return text.rstrip().endswith(endings)

    def measure_unreadable_header(self, text: str, is_tool: ToolPredicate) -> int:
        """Return the length of a fragment of a header that starts `text`, or 0 if there is none."""
        header = self._fmt.frame.open
        if recipient_slot := _RECIPIENT_SLOT.search(header):
            recipient = re.escape(recipient_slot[1] + recipient_slot[2])
            match = re.match(rf"(?:<\S{{1,64}} )?{recipient}([\w.-]+)", text)
            return match.end() if match and is_tool(match[1]) else 0
        for tag in filter(is_tag, split_tags(header)[1:]):
            if text.startswith(tag + "{"):
                return len(tag)
        return 0

    def repair_message_header(
        self, text: str, is_tool: ToolPredicate
    ) -> RepairedHeader | RepairedMarker | None:
        """Read the header's fields in any order. They must name one tool, or else one block."""
        fmt = self._fmt
        recipient_slot = _RECIPIENT_SLOT.search(fmt.frame.open)
        if recipient_slot is None:
            return None
        terminator = split_tags(fmt.reasoning[0].open)[-1]
        fields, found, _ = text[:_MAX_MESSAGE_HEADER_LENGTH].partition(terminator)
        if not found or "\n" in fields.strip():
            return None
        end = len(fields) + len(terminator)
        repairs = (Repair(RepairType.HEADER, terminator),)
        recipients = re.findall(rf"{recipient_slot[1]}\s*([\w.-]+)", fields)
        names = {recipient.removeprefix(recipient_slot[2]) for recipient in recipients}
        if names:
            name = names.pop()
            if names or not is_tool(name) or not fmt.frame.open.endswith(terminator):
                return None
            return _check_arguments(RepairedHeader(fmt.frame, end, {"name": name}, repairs), text)
        words = set(re.findall(r"\w+", _ANY_TAG.sub(" ", fields)))
        rules = {
            keyword: rule
            for rule in self._table.list_rules(ParserState.BEFORE_TEXT)
            if rule.type in (MarkerType.REASONING_START, MarkerType.CONTENT_START)
            for keyword in words.intersection(split_tags(rule.markup))
        }
        # Any other word may be the name of a tool.
        if len(rules) != 1 or words - {*rules, *split_tags(fmt.message_start)}:
            return None
        return RepairedMarker(rules.popitem()[1], end, repairs)

    def _match_other_format(self, text: str, is_tool: ToolPredicate) -> RepairedHeader | None:
        """Match a call in a common syntax, inside the outer tags of this format."""
        outer = Block(self._fmt.frame.marker, self.last_tag)
        if not outer.open or not is_tag(outer.close) or not text.startswith(outer.open):
            return None
        frames = [replace(frame, section=outer) for frame in _COMMON_FRAMES]
        for frame in (*frames, Frame(outer.open, Envelope(), outer.close)):
            header = _match_header(frame, frame.start_markup, text, 0, is_tool)
            if header and not header.repairs:
                return header._replace(repairs=(Repair(RepairType.OTHER_FORMAT, outer.open),))
        return None

    def _match_after_tag(self, text: str, is_tool: ToolPredicate) -> RepairedHeader | None:
        """Match a header after a tag that is not the format's start tag."""
        tag = _ANY_TAG.match(text)
        if tag is None or tag[0].startswith("</") or not self._frames:
            return None
        frame = self._frames[0]
        header = _match_header(frame, frame.start_markup, text, tag.end(), is_tool)
        if header is None:
            return None
        repairs = (Repair(RepairType.MISSPELLED_TAG, frame.marker),)
        return header._replace(repairs=repairs, is_tentative=True)


_get_markup = functools.lru_cache(maxsize=1024)(ApproximateMarkup)


def _remove_marker(frame: Frame) -> Frame | None:
    """Return `frame` without its start tags, if its JSON alone identifies a call."""
    if frame.is_untagged or not isinstance(frame.body, Envelope):
        return None
    list_start = "[" if frame.section.open.rstrip().endswith("[") else ""
    if not list_start and not (frame.open and frame.close):
        return None
    section = Block(list_start, frame.section.close)
    return replace(frame, open="", section=section, is_untagged=True)


def _match_header(
    frame: Frame, markup: str, text: str, position: int, is_tool: ToolPredicate
) -> RepairedHeader | None:
    """Match `markup`, which starts a call of `frame`, if arguments follow it."""
    max_missing = 1 + len(split_tags(frame.section.open))
    match = _get_markup(markup, max_missing=max_missing).match(text, position)
    if match is None:
        return None
    header = RepairedHeader(frame, match.end, match.slots, match.repairs)
    name = match.slots.get("name")
    if name is None or is_tool(name):
        return _check_arguments(header, text)
    if frame.has_name_delimiter or not text.startswith("</", match.end):
        return None
    # The start tag of the first key is missing, so the key directly follows the tool name.
    tool_names = list(filter(is_tool, _iterate_prefixes(name)))
    if len(tool_names) != 1:
        return None
    key_length = len(name) - len(tool_names[0])
    return header._replace(end=match.end - key_length, slots={"name": tool_names[0]})


def _check_arguments(header: RepairedHeader, text: str) -> RepairedHeader | None:
    """Return `header` extended to the start of its arguments, or None if none follow."""
    position = skip_whitespace(text, header.end)
    has_arguments = _ARGUMENTS_START[type(header.frame.body)].match(text, position)
    return header._replace(end=position) if has_arguments else None


def _iterate_prefixes(text: str) -> Iterator[str]:
    return (text[:length] for length in range(1, len(text)))
