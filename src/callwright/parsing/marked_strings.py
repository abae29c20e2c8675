"""Read Gemma's strings, which are unescaped text between two quote markers."""

import re
from collections.abc import Sequence
from json.encoder import encode_basestring

from callwright.events import ArgumentsDelta, Event, RepairType
from callwright.parsing.buffer import CallSyntaxError, ParserBuffer, TextReader
from callwright.parsing.patterns import MarkupOption, MarkupPattern
from callwright.parsing.quoted_strings import get_previous_text

_MAX_REPAIRED_LENGTH = 512  # The limit for a string that lacks a marker.
_KEY = r"[A-Za-z_][\w-]{0,63}+"
# In a string that lacks a marker, this may be syntax, or the remainder of a misspelled marker.
_MEMBER_SYNTAX = re.compile(rf"[\]}}<>]|,\s*{_KEY}:")


class MarkedStringReader:
    """A `marker` ends a string before punctuation, the next key or one of `end_tags`."""

    def __init__(self, marker: str, end_tags: Sequence[str]) -> None:
        self.marker = marker
        options = [MarkupOption(True, marker, lookahead=successor) for successor in ",}]:"]
        options.append(MarkupOption(True, marker, next_character=rf"{_KEY}:"))
        options += [MarkupOption(True, marker, lookahead=end_tag) for end_tag in end_tags]
        self._match_incomplete = re.compile(rf"{re.escape(marker)}{_KEY}\Z").match
        self._string_end = MarkupPattern(options)
        # Matches the start of a marker, or a key between a comma and a marker.
        self._search_delimiter = re.compile(
            rf"{re.escape(marker[0])}|,(?:\Z|{_KEY}(?:\Z|:(?:\Z|(?={re.escape(marker[0])}))))"
        ).search
        self._match_unopened = re.compile(
            rf"[^{re.escape(marker[0])}]{{0,{_MAX_REPAIRED_LENGTH}}}+"
        ).match

    def copy_simple_string(self, buffer: ParserBuffer, output: list[str]) -> bool:
        """Consume the string after an opening marker and return True, if it is complete."""
        text = buffer.text
        end = text.find(self.marker, buffer.position)
        successor_index = end + len(self.marker)
        if end < 0 or not text.startswith((",", "}", "]"), successor_index):
            return False
        output.append(encode_basestring(text[buffer.position : end]))
        buffer.position = successor_index
        return True

    def read_string(self, buffer: ParserBuffer, output: list[str]) -> TextReader[None]:
        """Read the string after an opening marker, and append it to `output` as JSON."""
        first_character = self.marker[0]
        search_delimiter = self._search_delimiter

        def handle_chunk(chunk: str) -> list[Event]:
            if first_character in chunk or not chunk:
                if chunk != self.marker:
                    return buffer.resume_reader(chunk)
                # The marker is usually one token. Its meaning depends on the next chunk.
                buffer.text = chunk
                buffer.position = 0
                buffer.handle_chunk = buffer.resume_reader
                return []
            if "," in chunk and (next_key := search_delimiter(chunk)):
                buffer.text = chunk
                buffer.position = next_key.start()
                buffer.handle_chunk = handle_chunk_after_comma
                chunk = chunk[: buffer.position]
                if not chunk:
                    return []
            return [ArgumentsDelta(encode_basestring(chunk)[1:-1])]

        def handle_chunk_after_comma(chunk: str) -> list[Event]:
            chunk = buffer.text[buffer.position :] + chunk
            buffer.position = len(buffer.text)
            buffer.handle_chunk = handle_chunk
            return handle_chunk(chunk)

        fast_path = handle_chunk if buffer.is_streaming and output is buffer.arguments else None
        output.append('"')
        while True:
            if buffer.position == len(buffer.text):
                yield fast_path
            text = buffer.text
            start = buffer.position
            delimiter = search_delimiter(text, start)
            buffer.position = delimiter.start() if delimiter else len(text)
            if buffer.position > start:
                output.append(encode_basestring(text[start : buffer.position])[1:-1])
            if not delimiter:
                continue

            key_length = len(delimiter[0]) if delimiter[0][0] == "," else 0
            marker_start = buffer.position + key_length
            match = self._string_end.regex.match(text, marker_start)
            option = match and self._string_end.options_by_group[match.lastindex]
            if match and not option:
                yield buffer.wait_for_match(self._string_end, key_length)
            elif marker_start == len(text) or (
                not match and self._match_incomplete(text, marker_start)
            ):
                yield None
            elif match and option:
                output.append(encode_basestring(text[buffer.position : marker_start])[1:-1] + '"')
                buffer.position = marker_start + len(self.marker)
                return
            elif self._is_opening_marker(buffer, marker_start):
                if not key_length or self._may_contain_members(buffer):
                    raise CallSyntaxError("a string has a missing or an extra quote marker")
                buffer.report_repair(RepairType.QUOTES, f"a string lacks the closing {self.marker}")
                output.append('"')
                return
            else:
                output.append(encode_basestring(text[buffer.position])[1:-1])
                buffer.position += 1

    def _is_opening_marker(self, buffer: ParserBuffer, start: int) -> bool:
        """Return whether the text at `start` is a marker that is doubled or starts a value."""
        if not buffer.text.startswith(self.marker, start):
            return False
        following = buffer.text[start + len(self.marker)]
        if following == self.marker[0]:
            return True
        if following.isspace():  # A sentence quotes the marker.
            return False
        return start > buffer.position or get_previous_text(buffer, 1) in ",:=[{" + self.marker[-1]

    def _may_contain_members(self, buffer: ParserBuffer) -> bool:
        """Return whether the current string could end earlier, as in `text,count:3` or `text}`."""
        preceding = get_previous_text(buffer, _MAX_REPAIRED_LENGTH)
        _, marker, value = preceding.rpartition(self.marker)
        return not marker or bool(_MEMBER_SYNTAX.search(value))

    def read_unopened_string(self, buffer: ParserBuffer, prefix: str) -> TextReader[bool]:
        """Read a string that lacks its opening marker, and return False if there is none.

        `prefix` is the part of the string that precedes the buffer's position.
        """
        match = self._match_unopened(buffer.text, buffer.position)
        while match and match.end() == len(buffer.text):
            yield None
            match = self._match_unopened(buffer.text, buffer.position)
        assert match
        value = prefix + match[0]
        if not value or _MEMBER_SYNTAX.search(value) or value[0] in ",:":
            return False
        buffer.position = match.end()
        if not (yield from buffer.read_markup(self._string_end)):
            return False
        buffer.report_repair(RepairType.QUOTES, f"a string lacks the opening {self.marker}")
        buffer.arguments.append(encode_basestring(value))
        return True
