"""Repair the markup between the values of a tagged call, and the markup that ends the call."""

import difflib
import re
from collections.abc import Collection
from typing import NamedTuple

from callwright.events import Repair, RepairType
from callwright.formats.codecs import Tagged
from callwright.formats.description import Frame
from callwright.formats.marker_table import MarkerTable
from callwright.formats.markup import SLOT_PATTERN, get_literal_prefix, is_tag, split_tags
from callwright.parsing.approximate import (
    ANY_END_TAG,
    ApproximateMarkup,
    ApproximateMatch,
    is_quoting,
    skip_whitespace,
)
from callwright.parsing.buffer import CallSyntaxError, Window
from callwright.schema.cursor import SchemaCursor

_AMBIGUOUS_END = "the end of a value is ambiguous"
_MAX_DELIMITER_TAGS = 6
_MIN_SIMILARITY = 0.6
_TRAILING_END_TAG = re.compile(r"</([^<>\n]{0,64})>?\s*\Z")


class Delimiter(NamedTuple):
    """The markup after a value or after the header. Its positions are indexes into the window."""

    end: int
    slots: dict[str, str]  # Those of the next argument's start tag. Empty if the call ends.
    repairs: list[Repair]
    has_end_tag: bool  # Whether it starts with the end tag of the value.


class ArgumentState(NamedTuple):
    """The arguments of the current call, which determine what may follow."""

    parameters: SchemaCursor
    keys: Collection[str]  # The keys so far.
    key: str = ""  # The key of the open value. Empty if no value is open.
    value: str = ""  # The text of that value so far.
    may_be_string: bool = True

    def accepts_key(self, key: str) -> bool:
        has_schema = bool(self.list_declared_keys())
        return key not in self.keys and (
            self.parameters.is_property_declared(key) or not has_schema
        )

    def list_declared_keys(self) -> list[str]:
        schemas = self.parameters.collect_applied_schemas()
        return [key for schema in schemas for key in schema.get("properties", ())]


class DelimiterRepairer:
    """Reads damaged delimiters of `frame`. Markup that a value quotes remains part of the value."""

    def __init__(self, frame: Frame, codec: Tagged, table: MarkerTable) -> None:
        self._argument_start = ApproximateMarkup(codec.open)
        self._value_end = ApproximateMarkup(codec.close, is_end=True)
        self._call_end = ApproximateMarkup(frame.close, is_end=True)
        self._header = ApproximateMarkup(frame.open)
        self._start_tags = split_tags(codec.open)
        self._start_tag_suffixes = [tag[1:] or tag for tag in self._start_tags if is_tag(tag)]
        self._end_tag = codec.close.strip()
        self._call_end_tags = split_tags(frame.close)
        self._argument_prefix = get_literal_prefix(codec.open).strip()
        self._value_prefix = _get_value_prefix(codec)
        self._header_prefix = split_tags(get_literal_prefix(frame.open) or frame.open)[-1]
        self._header_end = ApproximateMarkup(frame.open[frame.open.find(self._header_prefix) :])
        self._call_markers = tuple(filter(None, (frame.marker, self._header_prefix)))
        fmt = table.fmt
        terminators = (frame.section.close, *fmt.stops, *fmt.end_tokens, *table.message_end_tags)
        self._terminators = tuple(tag.strip() for tag in terminators if tag.strip())
        parts = split_tags(frame.open + codec.open + codec.close)
        fixed_tags = [part for part in parts if is_tag(part) and not SLOT_PATTERN.search(part)]
        self._known_tags = (self._end_tag, *fixed_tags)
        self._tags = (*self._known_tags, *self._call_end_tags, self._argument_prefix)

    def repair_required(self, window: Window, state: ArgumentState) -> Delimiter:
        """Return the delimiter at the start of `window`, where no value can continue."""
        delimiter = self._match_delimiter(window, state)
        if delimiter is None:
            raise CallSyntaxError("expected an argument or the end tag of the call")
        if self._has_two_readings(window.text, delimiter, state._replace(may_be_string=False)):
            raise CallSyntaxError(_AMBIGUOUS_END)
        return delimiter

    def repair_in_value(self, window: Window, state: ArgumentState) -> Delimiter | None:
        """Return the delimiter at the start of `window`, or None if the value continues."""
        delimiter = self._match_delimiter(window, state)
        if not state.may_be_string:
            if delimiter is None and window.text.startswith(self._tags):
                raise CallSyntaxError("a value that cannot be a string contains markup")
        elif self._is_quoting_markup(state.value):
            return None
        if delimiter is None:
            self._check_unreadable_argument(window.text, state)
        elif self._has_two_readings(window.text, delimiter, state):
            raise CallSyntaxError(_AMBIGUOUS_END)
        elif delimiter.slots and self._is_nested_in_value(window.text, delimiter):
            return None
        elif any(tag in state.value for tag in self._tags) and delimiter.repairs:
            raise CallSyntaxError(_AMBIGUOUS_END)
        elif not delimiter.has_end_tag:
            _check_unclosed_value(state.value, self._end_tag)
        return delimiter

    def match_repeated_start(self, window: Window, start_markup: str) -> int:
        """Return the length of the text in `window` that repeats the end of `start_markup`."""
        for tag in (self._argument_prefix, self._value_prefix):
            repeated = start_markup[start_markup.rfind(tag) :]
            if tag in start_markup and window.text.startswith(repeated):
                is_element = self._is_nested_element(window.text[len(repeated) :])
                return 0 if is_element else len(repeated)
        return 0

    def _match_delimiter(self, window: Window, state: ArgumentState) -> Delimiter | None:
        text = window.text
        value_end = self._match_value_end(text, state) if state.key else None
        position = value_end.end if value_end else 0
        repairs = list(value_end.repairs) if value_end else []
        if state.key and not value_end:
            repairs.append(Repair(RepairType.MISSING_END_TAG, self._end_tag))
        is_closed = bool(value_end) or not state.key
        call_end: ApproximateMatch | None = None
        for _ in range(_MAX_DELIMITER_TAGS):
            position = skip_whitespace(text, position)
            argument = None if call_end else self._match_argument(text, position, state, is_closed)
            if argument:
                repairs += argument.repairs
                return Delimiter(argument.end, argument.slots, repairs, is_closed)
            if self._is_call_over(window, position, state, call_end, is_closed):
                if call_end is None:
                    repairs += [Repair(RepairType.MISSING_END_TAG, t) for t in self._call_end_tags]
                return Delimiter(position, {}, repairs, is_closed)
            may_end_call = call_end is None and not text.startswith(self._known_tags, position)
            if may_end_call and (call_end := self._call_end.match(text, position)):
                repairs += call_end.repairs
                position = call_end.end
                continue
            stray_tag = self._match_stray_tag(text, position, call_end)
            if not stray_tag or not (is_closed or call_end):
                return None
            # An exact end tag takes precedence over any markup before it, except its own copy.
            if (
                stray_tag == self._end_tag
                and state.key
                and text[:position].replace(stray_tag, "").strip()
            ):
                return None
            is_known = stray_tag in self._known_tags or stray_tag in self._call_end_tags
            repairs.append(Repair(RepairType.STRAY_TAG, stray_tag if is_known else "unknown tag"))
            position += len(stray_tag)
        return None

    def _match_value_end(self, text: str, state: ArgumentState) -> ApproximateMatch | None:
        """Match the value's end tag. It may be abbreviated, or named after the key."""
        match = self._value_end.match(text, 0)
        if match:
            return match
        tag = ANY_END_TAG.match(text)
        if tag is None or self._call_end.match(text, 0) or text.startswith(self._terminators):
            return None
        name = tag[0][2:-1]
        is_end_tag = name == state.key or _is_similar(name, self._end_tag.strip("</>"))
        if not is_end_tag or f"<{name}" in state.value:
            return None
        return ApproximateMatch(
            tag.end(), {}, (Repair(RepairType.MISSPELLED_TAG, self._end_tag),), 1
        )

    def _match_argument(
        self, text: str, position: int, state: ArgumentState, is_closed: bool
    ) -> ApproximateMatch | None:
        """Match the start markup of an argument that the tool accepts."""
        match = self._argument_start.match(text, position)
        if match is None or not (match.is_complete or is_closed):
            return None
        key = match.slots["key"].strip()
        if not state.accepts_key(key) and (match.repairs or not is_closed or key in state.keys):
            return None
        value = text[match.end :].partition(self._end_tag)[0]
        if not match.is_complete and any(suffix in value for suffix in self._start_tag_suffixes):
            return None  # The missing tag may only be out of order, or have a wrong bracket.
        if Repair(RepairType.MISSING_START_TAG, self._start_tags[-1]) not in match.repairs:
            return match
        # The value has no start tag. If another tag follows, that may be its misspelling.
        value_start = skip_whitespace(text, match.end)
        return None if text.startswith("<", value_start) else match._replace(end=value_start)

    def _match_stray_tag(self, text: str, position: int, call_end: ApproximateMatch | None) -> str:
        for tag in (*self._known_tags, *self._call_end_tags):
            if text.startswith(tag, position):
                return tag
        unknown_tag = ANY_END_TAG.match(text, position) if call_end else None
        return unknown_tag[0] if unknown_tag else ""

    def _is_call_over(
        self,
        window: Window,
        position: int,
        state: ArgumentState,
        call_end: ApproximateMatch | None,
        is_closed: bool,
    ) -> bool:
        """Return whether the text at `position` can follow a call and cannot continue a value."""
        is_complete = call_end is not None and call_end.is_complete
        rest = window.text[position:]
        header = self._header.match(rest, 0) if rest.startswith(self._call_markers) else None
        if header and not header.repairs and not self._is_argument_start(rest, state, call_end):
            if call_end is not None:
                return True
            # If the end tag follows the next header, the two may only be out of order.
            misplaced_end = self._call_end.match(rest, header.end)
            following_text = rest[misplaced_end.end :].lstrip() if misplaced_end else ""
            return is_closed and not following_text.startswith(self._argument_prefix)
        if not (is_closed or is_complete):
            return False
        if not rest:
            # Without an end tag the output may have been cut, unless no argument remains.
            declared_keys = state.list_declared_keys()
            has_all_keys = bool(declared_keys) and set(declared_keys) <= set(state.keys)
            has_no_end_tag = not self._call_end_tags
            return window.is_last and (call_end is not None or has_all_keys or has_no_end_tag)
        if not rest.startswith((*self._terminators, *self._call_markers)):
            is_free_text = call_end is not None and not self._continues_call_end(rest)
            if not is_free_text or not (window.is_last or (is_closed and is_complete)):
                return False
        elif rest.startswith(self._call_markers) and call_end is None:
            return False
        # If an end tag follows before the next call, then that tag ends the value.
        before, end_tag, _ = rest.partition(self._end_tag)
        header_start = before.find(self._header_prefix)
        return not end_tag or (header_start >= 0 and self._has_exact_header(before, header_start))

    def _continues_call_end(self, text: str) -> bool:
        """Return whether `text` has more markup of the call that precedes it."""
        before_next_call = text.partition(self._header_prefix)[0]
        return text.startswith("<") or any(tag in before_next_call for tag in self._call_end_tags)

    def _has_exact_header(self, text: str, position: int) -> bool:
        """Return whether the last tag of a header, and the tool name, are at `position`."""
        header = self._header_end.match(text, position)
        return header is not None and not header.repairs

    def _is_argument_start(
        self, text: str, state: ArgumentState, call_end: ApproximateMatch | None
    ) -> bool:
        """Return whether `text` has a call's start tag in the position of a key's start tag."""
        if call_end is not None:
            return False
        return bool(self._match_argument(text, len(self._header_prefix), state, True))

    def _is_quoting_markup(self, value: str) -> bool:
        """Return whether a tag after `value` is part of a sentence, a code block or an element."""
        return (
            is_quoting(value.removesuffix(self._end_tag))
            or value.count(self._value_prefix) > value.count(self._end_tag)
            or self._header_prefix in value
        )

    def _has_two_readings(self, text: str, delimiter: Delimiter, state: ArgumentState) -> bool:
        """Return whether `delimiter` may also be part of the open value, or be out of order."""
        if text.startswith(self._end_tag):
            is_doubled = text.removeprefix(self._end_tag).lstrip().startswith(self._end_tag)
            return is_doubled and state.may_be_string
        if delimiter.has_end_tag or not delimiter.slots:
            return False
        # The next argument's start tag ends the value only if it is not indented and has a value.
        rest = text[delimiter.end :]
        is_indented = state.value.endswith(("  ", "\t")) and not self._is_nested_element(rest)
        return (is_indented and state.may_be_string) or rest.lstrip().startswith(self._end_tag)

    def _is_nested_in_value(self, text: str, delimiter: Delimiter) -> bool:
        """Return whether the argument that `delimiter` starts is an element of the open value."""
        return not delimiter.has_end_tag and self._is_nested_element(text[delimiter.end :])

    def _is_nested_element(self, text: str) -> bool:
        """Return whether the first end tag in `text` is followed by more of an enclosing value."""
        rest = text.partition(self._end_tag)[2]
        between, end_tag, _ = rest.partition(self._end_tag)
        is_text = between.lstrip()[:1].isalnum()  # The enclosing value may end after the window.
        return bool(end_tag or is_text) and self._value_prefix[1:] not in between

    def _check_unreadable_argument(self, text: str, state: ArgumentState) -> None:
        """Raise CallSyntaxError if `text` ends the value and names a key in unreadable markup."""
        if not text.startswith(self._end_tag):
            return
        rest = text.removeprefix(self._end_tag).lstrip()
        key = re.match(r"[^\n]{0,40}?[>=\"]([\w-]+)[\"<>]", rest)
        prefix = self._argument_prefix
        is_markup = _is_similar(rest[: len(prefix)], prefix)
        if is_markup and key and key[1] in state.list_declared_keys() and key[1] not in state.keys:
            raise CallSyntaxError("expected an argument or the end tag of the call")


def _is_similar(text: str, markup: str) -> bool:
    return difflib.SequenceMatcher(None, text, markup).ratio() >= _MIN_SIMILARITY


def _check_unclosed_value(value: str, end_tag: str) -> None:
    """Raise CallSyntaxError if `value` is empty, or may end in a misspelling of its end tag."""
    tag = _TRAILING_END_TAG.search(value[-100:])
    has_unmatched_end_tag = tag and f"<{tag[1]}" not in value
    _, bracket, suffix = value.rstrip()[-len(end_tag) - 2 :].rpartition("<")
    is_misspelled = bracket and not tag and _is_similar(bracket + suffix, end_tag)
    lacks_bracket = len(end_tag) > 1 and value.rstrip().endswith(end_tag[1:])
    if not value.strip() or lacks_bracket or has_unmatched_end_tag or is_misspelled:
        raise CallSyntaxError(_AMBIGUOUS_END)


def _get_value_prefix(codec: Tagged) -> str:
    """Return the start of the markup that `codec.close` balances."""
    start_tags = split_tags(codec.open)
    prefix = get_literal_prefix(codec.open).strip()
    if len(start_tags) == 1:
        return re.split(r"(?<=\w)[ =]", prefix)[0]  # The tag's name, without its attributes.
    return start_tags[-1] if len(split_tags(codec.close)) == 1 else prefix
