"""Read a call that has one tagged value for each argument."""

import functools
import re
from enum import Enum, auto
from json.encoder import encode_basestring

from callwright.events import RepairType
from callwright.formats.codecs import Tagged
from callwright.formats.description import CDATA_BLOCK, Frame
from callwright.formats.marker_table import MarkerTable
from callwright.formats.markup import OPTIONAL_WHITESPACE, get_literal_prefix, join_markup
from callwright.parsing.approximate import MAX_FAILED_TRIGGERS, build_triggers, list_trigger_words
from callwright.parsing.arguments import CallContext
from callwright.parsing.buffer import CallSyntaxError, EndOfOutput, ParserBuffer, TextReader
from callwright.parsing.delimiter_repair import ArgumentState, Delimiter, DelimiterRepairer
from callwright.parsing.patterns import ANY_CHARACTER, CompiledOption, MarkupOption, MarkupPattern
from callwright.parsing.raw_text import NEEDS_WINDOW, NOT_A_DELIMITER, read_raw_text
from callwright.parsing.typed_values import read_typed_value
from callwright.schema.cursor import SchemaCursor
from callwright.schema.keywords import ALL_TYPES, STRING_TYPE

_NON_STRING_TYPES = ALL_TYPES - STRING_TYPE


class _Successor(Enum):
    """What a matched delimiter leads to."""

    ARGUMENT = auto()
    CALL_END = auto()
    UNKNOWN = auto()  # The match is only a trigger, so the markup may be damaged or be text.


_ARGUMENT, _CALL_END, _UNKNOWN = _Successor  # Global lookups are faster than enum attributes.


class TaggedReader:
    """Reads one tagged value for each argument. Each delimiter includes its successor."""

    def __init__(
        self, frame: Frame, codec: Tagged, table: MarkerTable, repairs_markup: bool
    ) -> None:
        self.max_failed_triggers = MAX_FAILED_TRIGGERS if repairs_markup else 0
        self.codec = codec
        self._frame = frame
        self._table = table
        self.has_leading_newline = codec.open.endswith("\n")
        self.strips_newline = codec.close.startswith("\n")
        # A newline before a missing end tag is markup if the end tag is next to one.
        self.buffers_newline = "\n" in codec.close
        self.end_tag_length = len(codec.close.strip())
        self._has_quoted_keys = '"{key}"' in codec.open
        self.first_tag = MarkupPattern(
            self._list_successors(""), skips_whitespace=True, final_value=_UNKNOWN
        )
        markups = (codec.close, codec.open, frame.close)
        triggers = build_triggers(_UNKNOWN, markups, end_tag=codec.close.strip())
        self._delimiters = MarkupPattern(
            self._list_successors(codec.close) + triggers,
            final_value=_UNKNOWN,
            keywords=(_get_first_word(codec.close), *list_trigger_words(markups)),
        )
        if codec.cdata:
            self._cdata_start = MarkupPattern([MarkupOption(None, CDATA_BLOCK.open)])
            self._cdata_end = MarkupPattern(self._list_successors(CDATA_BLOCK.close + codec.close))

    @functools.cached_property
    def repairer(self) -> DelimiterRepairer:
        return DelimiterRepairer(self._frame, self.codec, self._table)

    def is_final_end_tag(self, text: str) -> bool:
        """Return whether `text` is a value's end tag, and the call needs no end tag after it."""
        return not self._frame.close and text.strip() == self.codec.close.strip()

    def _list_successors(self, markup: str) -> list[MarkupOption[_Successor]]:
        """Return the options for `markup` followed by the next argument or by the call's end."""
        # The character after the start tag is needed to recognize the optional newline.
        next_character = ANY_CHARACTER if self.has_leading_newline else ""
        next_argument = join_markup(markup, self.codec.open)
        options = [MarkupOption(_ARGUMENT, next_argument, next_character=next_character)]
        for tag in self._table.list_call_end_tags(self._frame):
            options.append(MarkupOption(_CALL_END, join_markup(markup, tag)))
        return options

    def read_arguments(self, call: CallContext) -> TextReader[None]:
        buffer = call.buffer
        codec = self.codec
        buffers_newline = self.buffers_newline
        values = _ValueTracker(self, buffer, call.create_parameters_cursor())
        keys = values.keys
        find_end = values.find_value_end
        found = yield from buffer.read_markup(self.first_tag)
        buffer.arguments.append("{")
        while True:
            if found and found[0].value is not _UNKNOWN and not values.delimiter:
                option, match = found
                if option.value is _CALL_END:
                    break
                groups = option.slot_groups
                key = match[groups["key"]].strip()
                type_name = match[groups["type"]] if "type" in groups else None
                values.start_markup = match[0]
            else:
                if found:
                    buffer.position = found[1].start()
                slots = yield from values.read_repaired_delimiter()
                if not slots:
                    break
                key = slots["key"].strip()
                type_name = slots.get("type")

            if "&" in key and self._has_quoted_keys:
                key = key.replace("&quot;", '"').replace("&amp;", "&")
            separator = ", " if keys else ""
            buffer.arguments.append(f"{separator}{encode_basestring(key)}: ")
            if key in keys:
                buffer.duplicate_key = key
            keys.add(key)
            values.key = key

            cursor = values.parameters.get_property(key)
            types = cursor.types
            if type_name is not None:
                types = STRING_TYPE if type_name == codec.types.string else _NON_STRING_TYPES
            values.types = types
            if self.has_leading_newline:
                values.starts_on_new_line = buffer.text.startswith("\n", buffer.position)
                buffer.position += values.starts_on_new_line

            if codec.cdata and (yield from buffer.read_markup(self._cdata_start)):
                found = yield from read_raw_text(buffer, self._cdata_end)
            elif types != STRING_TYPE:
                found = yield from read_typed_value(
                    buffer, cursor, types, self._delimiters, find_end, buffers_newline
                )
            elif cursor.enum_members and len(values.parameters.branches) > 1:
                # The value is a discriminator, which selects the schemas of the later arguments.
                segments: list[str] = []
                found = yield from read_raw_text(
                    buffer, self._delimiters, find_end, buffers_newline, segments
                )
                discriminator = "".join(segments)
                buffer.arguments.append(encode_basestring(discriminator))
                values.parameters = values.parameters.select_branches(key, discriminator)
            else:
                found = yield from read_raw_text(
                    buffer, self._delimiters, find_end, buffers_newline
                )
        buffer.arguments.append("}")


def _get_first_word(markup: str) -> str:
    """Return the text with which every exact match of `markup` starts."""
    return next(filter(None, OPTIONAL_WHITESPACE.split(get_literal_prefix(markup))), "")


class _ValueTracker:
    """The state of one call's arguments. It decides where each value ends."""

    __slots__ = (
        "_buffer",
        "_failed_trigger_count",
        "_reader",
        "delimiter",
        "key",
        "keys",
        "parameters",
        "start_markup",
        "starts_on_new_line",
        "types",
    )

    def __init__(
        self, reader: TaggedReader, buffer: ParserBuffer, parameters: SchemaCursor
    ) -> None:
        self._reader = reader
        self._buffer = buffer
        self.parameters = parameters
        self.keys: set[str] = set()
        self.key = ""  # The key of the open value.
        self.types = STRING_TYPE  # The types that the value may have.
        self.start_markup = ""  # The text of the delimiter before the value.
        self.starts_on_new_line = False
        self.delimiter: Delimiter | None = None  # A repaired delimiter that is not consumed yet.
        self._failed_trigger_count = 0

    def find_value_end(self, option: CompiledOption[_Successor], match: re.Match[str]) -> int:
        """Implement `raw_text.DelimiterFilter`."""
        reader = self._reader
        text = match.string
        start = match.start()
        follows_newline = text.endswith("\n", self._buffer.position, start)
        # A value that starts on a new line ends at an end tag next to a newline.
        if option.value is not _UNKNOWN and (
            follows_newline
            or not self.starts_on_new_line
            or text[start + reader.end_tag_length] == "\n"
        ):
            return start - (follows_newline and reader.strips_newline)
        buffer = self._buffer
        is_complete = buffer.has_ended and not buffer.is_truncated
        if is_complete and reader.is_final_end_tag(text[start:]):
            self.delimiter = Delimiter(len(text) - start, {}, [], has_end_tag=True)
            return start - (follows_newline and reader.strips_newline)
        if self._failed_trigger_count >= reader.max_failed_triggers:
            return NOT_A_DELIMITER
        return self._find_repaired_value_end(start, follows_newline)

    def _find_repaired_value_end(self, start: int, follows_newline: bool) -> int:
        reader = self._reader
        buffer = self._buffer
        window = buffer.get_window(start)
        if window is None:
            return NEEDS_WINDOW
        value = buffer.get_checkpoint_text(start).rpartition(self.start_markup)[2]
        if not value.strip():
            length = reader.repairer.match_repeated_start(window, self.start_markup)
            if length:
                buffer.report_repair(RepairType.STRAY_TAG, reader.codec.open.strip())
                buffer.position = start + length
                if reader.has_leading_newline and window.text.startswith("\n", length):
                    buffer.position += 1
                self.start_markup = window.text[:length]
                return NOT_A_DELIMITER
        state = ArgumentState(self.parameters, self.keys, self.key, value, "string" in self.types)
        self.delimiter = reader.repairer.repair_in_value(window, state)
        if self.delimiter is None:
            self._failed_trigger_count += 1
            return NOT_A_DELIMITER
        is_markup = reader.strips_newline if self.delimiter.has_end_tag else reader.buffers_newline
        return start - (follows_newline and is_markup)

    def read_repaired_delimiter(self) -> TextReader[dict[str, str]]:
        """Consume a damaged delimiter, and return the slots of the next argument if one follows."""
        buffer = self._buffer
        delimiter = self.delimiter
        self.delimiter = None
        if delimiter is None:
            yield from buffer.read_whitespace()
            window = yield from buffer.read_window()
            state = ArgumentState(self.parameters, self.keys, self.key)
            try:
                delimiter = self._reader.repairer.repair_required(window, state)
            except CallSyntaxError:
                if window.is_last and self._reader.first_tag.is_partial_match(window.text):
                    raise EndOfOutput from None  # The call is unfinished rather than malformed.
                raise
        for repair in delimiter.repairs:
            buffer.report_repair(repair.type, repair.detail)
        self.start_markup = buffer.text[buffer.position : buffer.position + delimiter.end]
        buffer.position += delimiter.end
        return delimiter.slots
