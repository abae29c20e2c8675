"""Read Python, JSON and Gemma literals, and convert them to JSON as they arrive.

Each syntax also accepts the others, and the errors that have only one reading, as repairs.
"""

import functools
import json
import re
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring
from typing import Any

from callwright.events import Event, RepairType
from callwright.jsontext import exceeds_text_depth
from callwright.parsing.buffer import CallSyntaxError, ChunkHandler, ParserBuffer, TextReader
from callwright.parsing.json_values import copy_complete_json
from callwright.parsing.marked_strings import MarkedStringReader
from callwright.parsing.patterns import ANY_CHARACTER, MarkupOption, MarkupPattern
from callwright.parsing.quoted_strings import Syntax, get_previous_text, read_quoted_string
from callwright.parsing.scalars import convert_scalar

type _Matcher = Callable[[str, int], Any]

_CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_MISPLACED_COMMA = "a comma is missing, or it is on the wrong side of a quote"
_MAX_SEPARATOR_LENGTH = 256  # `_match_separator` may stop inside a longer one.
_MIN_RUN_LENGTH = 6  # A shorter word usually ends in the next chunk, so it needs no fast path.
_RAW_PREFIXES = ("r", "R")
_STRING_PREFIXES = (*_RAW_PREFIXES, "u")
_match_word: _Matcher = re.compile(r"[\w.+-]{0,4096}").match
# Matches a quoted key that needs no decoding. `key` is None if the text ends before its colon.
_match_plain_key: _Matcher = re.compile(r"""(["'])(?:(?P<key>\w{1,64}+)\1:|\w{0,64}+\1?\Z)""").match
# Matches the whitespace between members. Group 1 is the comma, if there is one.
_match_separator: _Matcher = re.compile(r"[ \t\r\n]{0,256}(,)?[ \t\r\n]{0,256}").match
# Matches the start of a Gemma member, which is buffered so that it is read in one step.
_match_member_prefix: _Matcher = re.compile(r",?\w{0,64}(?::\w{0,16})?").match
# A zero-padded number may be a decimal number, an octal number or a string.
_match_zero_padded = re.compile(r"[+-]?0[0-9_]").match
_match_identifier_key: _Matcher = re.compile(r"([\w$@-][\w$./@+-]{0,255}|)\s{0,256}").match
# Matches `key=` before a value, in text that a Gemma key could also contain.
_match_assignment = re.compile(r"""([\w-]+\s*)=\s*(?:\Z|['\[]|[\w.+-]+\s*(?:,|\Z))""").match
# In a Gemma key, this indicates that the previous key lacks its colon.
_search_member_boundary = re.compile(r",\S|\A[,'\[\]]").search


class LiteralReader:
    """Reads values in `syntax`. Gemma's strings are between two `quote_marker`s.

    One of `end_tags` follows a call's arguments. Before it, the last bracket may be missing.
    """

    def __init__(
        self, syntax: Syntax, quote_marker: str = "", end_tags: Sequence[str] = ()
    ) -> None:
        self._syntax = syntax
        self._is_json = syntax is Syntax.JSON
        self._is_python = syntax is Syntax.PYTHON
        self._marker_start = quote_marker[:1]
        self._marked_strings = None
        if quote_marker:
            self._marked_strings = MarkedStringReader(quote_marker, end_tags)
            self._string_start = MarkupPattern([MarkupOption(None, quote_marker)])
            marker = re.escape(quote_marker)
            string = f"{marker}([^{re.escape(self._marker_start)}]{{0,256}}+){marker}"
            self._match_simple_member = re.compile(
                rf"(,?)(\w{{1,64}}+):(?:{string}|(true|false|0|[1-9][0-9]{{0,15}}))(?=[,}}])"
            ).match
        self._key_quotes = ("'", '"', self._marker_start)
        self._end_tag = None
        if end_tags:
            options = [MarkupOption(None, end_tag) for end_tag in end_tags]
            self._end_tag = MarkupPattern(options, skips_whitespace=True)
        self._keyword = MarkupPattern(
            [MarkupOption(None, "{keyword} =", next_character=ANY_CHARACTER)]
        )
        self._match_marked_key: _Matcher = re.compile(
            rf'[^:\n{{}}"{re.escape(self._marker_start)}]{{0,256}}'
        ).match

    def read_value(self, buffer: ParserBuffer, depth: int = 0) -> TextReader[None]:
        """Read one value of any type, at nesting level `depth`."""
        character = buffer.text[buffer.position : buffer.position + 1].strip()
        if not character:
            whitespace = yield from buffer.read_whitespace()
            buffer.arguments.append(_normalize_whitespace(whitespace))
            character = buffer.text[buffer.position]
        if character in _CLOSING_BRACKETS:
            if self._marked_strings or not self._copy_if_json(buffer, depth):
                yield from self.read_container(buffer, depth, has_keys=character == "{")
            return
        if character == self._marker_start:
            yield from self._read_marked_string(buffer, buffer.arguments)
            return
        if character in "\"'":
            yield from read_quoted_string(buffer, self._syntax, end_tag=self._end_tag)
            return

        match = _match_word(buffer.text, buffer.position)
        while match.end() == len(buffer.text):
            is_short = len(match[0]) < _MIN_RUN_LENGTH
            yield None if is_short else _create_run_handler(buffer, _match_word)
            match = _match_word(buffer.text, buffer.position)
        buffer.position = match.end()
        word = match[0]
        if word in _STRING_PREFIXES and buffer.text[buffer.position] in "\"'":
            self._report_literal(buffer)
            yield from read_quoted_string(buffer, Syntax.PYTHON, is_raw=word in _RAW_PREFIXES)
            return
        value = convert_scalar(word)
        if value == word:
            buffer.arguments.append(word)
        elif value is not None and not self._is_ambiguous_number(word):
            self._report_literal(buffer)
            buffer.arguments.append(value)
        elif not (
            self._marked_strings
            and (yield from self._marked_strings.read_unopened_string(buffer, word))
        ):
            raise CallSyntaxError(f"expected a value, not {(word or character)[:40]!r}")

    def _is_ambiguous_number(self, word: str) -> bool:
        """Outside Python, a plus sign may start a string such as a telephone number."""
        has_plus_sign = word.startswith("+") and not self._is_python
        return has_plus_sign or bool(_match_zero_padded(word))

    def _report_literal(self, buffer: ParserBuffer) -> None:
        if self._is_json:
            buffer.report_repair(RepairType.LITERAL, "a value is in Python syntax")

    def _read_marked_string(self, buffer: ParserBuffer, output: list[str]) -> TextReader[None]:
        strings = self._marked_strings
        assert strings
        if buffer.text.startswith(strings.marker, buffer.position):
            buffer.position += len(strings.marker)
        else:
            yield from buffer.read_markup(self._string_start, "a quote marker")
        if not strings.copy_simple_string(buffer, output):
            yield from strings.read_string(buffer, output)

    def _copy_if_json(self, buffer: ParserBuffer, depth: int) -> bool:
        """Consume a complete JSON container in one step, if `read_container` would agree."""

        def is_equivalent(value: str) -> bool:
            if self._is_python and "\\/" in value:
                return False
            return not exceeds_text_depth(value, buffer.max_depth - depth)

        return copy_complete_json(buffer, is_equivalent)

    def read_container(
        self, buffer: ParserBuffer, depth: int = 0, *, has_keys: bool = True
    ) -> TextReader[bool]:
        """Read a dict or keyword arguments if `has_keys` is true, or else a list or a tuple.

        Return False if the end tag replaces the closing bracket, which it may at `depth` 0.
        """
        check_depth(buffer, depth)
        closing_bracket = _CLOSING_BRACKETS[buffer.text[buffer.position]]
        is_parenthesized = closing_bracket == ")"
        buffer.position += 1
        arguments = buffer.arguments
        arguments.append("{" if has_keys else "[")
        keys: set[str] = set()
        member_count = 0
        has_quoted_key = False
        is_doubled = False  # Some chat templates show their example call in doubled braces.
        while True:
            if has_keys and self._marked_strings:
                member_count = self._copy_simple_members(buffer, keys, member_count)
                while _match_member_prefix(buffer.text, buffer.position).end() == len(buffer.text):
                    yield _create_run_handler(buffer, _match_member_prefix)
                    member_count = self._copy_simple_members(buffer, keys, member_count)
            match = _match_separator(buffer.text, buffer.position)
            while match.end() == len(buffer.text):
                yield None
                match = _match_separator(buffer.text, buffer.position)
            buffer.position = match.end()
            separator = match[0]
            has_comma = match[1] is not None
            character = buffer.text[buffer.position]
            if len(separator) >= _MAX_SEPARATOR_LENGTH:
                separator = yield from _read_long_separator(buffer, separator)
                has_comma = "," in separator
                character = buffer.text[buffer.position]
            if character == closing_bracket:
                break
            if character == "{" and has_keys and not (member_count or separator or is_doubled):
                buffer.report_repair(RepairType.BRACKET, "an object has doubled braces")
                buffer.position += 1
                is_doubled = True
                continue
            if has_comma != (member_count > 0):
                if has_comma:
                    raise CallSyntaxError("expected a value before the comma")
                if not depth and not is_doubled and (yield from self._is_at_end_tag(buffer)):
                    arguments.append(separator + "}")
                    return False
                # Two strings or numbers in a list may be one value.
                if not has_keys and character != "{":
                    raise CallSyntaxError(f"expected a comma or {closing_bracket!r} after a value")
                repair_missing_comma(buffer)
                separator += ","
            member_count += 1
            if not has_keys:
                arguments.append(separator)
                yield from self.read_value(buffer, depth + 1)
                continue

            # Without a comma, the key must not be the continuation of a word or a sentence.
            is_delimited = has_comma or member_count == 1
            if character in self._key_quotes:
                has_quoted_key = True
                key = yield from self._read_quoted_key(buffer, separator, is_parenthesized)
            elif has_quoted_key and not is_delimited:
                raise CallSyntaxError(f"expected a comma or {closing_bracket!r} after a value")
            elif is_parenthesized and not self._marked_strings:
                option, match = yield from buffer.read_markup(self._keyword, "a key")
                key = match[option.slot_groups["keyword"]]
                arguments.append(f"{separator}{encode_basestring(key)}: ")
            else:
                key = yield from self._read_unquoted_key(buffer, is_delimited)
                arguments.append(f"{separator}{encode_basestring(key)}:")
            if not is_delimited and key.lstrip().startswith(","):
                raise CallSyntaxError(_MISPLACED_COMMA)
            if key in keys:
                buffer.duplicate_key = key
            keys.add(key)
            if self._marked_strings and buffer.text.startswith(self._marker_start, buffer.position):
                yield from self._read_marked_string(buffer, arguments)
            else:
                yield from self.read_value(buffer, depth + 1)

        buffer.position += 1
        if is_parenthesized and not has_keys:
            if member_count == 1 and not has_comma:
                raise CallSyntaxError("one value in parentheses is not a tuple")
            self._report_literal(buffer)
        elif has_comma and not self._is_python:
            buffer.report_repair(RepairType.SEPARATOR, "a comma precedes a closing bracket")
        if is_doubled:
            yield from buffer.read_whitespace()
            if buffer.text[buffer.position] != "}":
                raise CallSyntaxError("expected a second closing brace")
            buffer.position += 1
        arguments.append(separator.replace(",", "") + ("}" if has_keys else "]"))
        return True

    def _copy_simple_members(self, buffer: ParserBuffer, keys: set[str], member_count: int) -> int:
        """Consume complete Gemma members with a plain key and value, and return the new count."""
        while match := self._match_simple_member(buffer.text, buffer.position):
            comma, key, string, scalar = match.groups()
            if bool(comma) != (member_count > 0) or key in keys:
                break
            buffer.arguments.append(f'{comma}"{key}":{scalar or encode_basestring(string)}')
            buffer.position = match.end()
            keys.add(key)
            member_count += 1
        return member_count

    def _is_at_end_tag(self, buffer: ParserBuffer) -> TextReader[bool]:
        """Return whether the call's end tag is next, without consuming it."""
        found = self._end_tag and (yield from buffer.read_markup(self._end_tag))
        if found:
            buffer.position = found[1].start()
        return bool(found)

    def _read_unquoted_key(self, buffer: ParserBuffer, is_delimited: bool) -> TextReader[str]:
        """Read an unquoted key and its colon. Only Gemma's keys may be other than identifiers."""
        is_free_form = self._marked_strings and is_delimited
        match_key = self._match_marked_key if is_free_form else _match_identifier_key
        match = match_key(buffer.text, buffer.position)
        while match.end() == len(buffer.text):
            yield _create_run_handler(buffer, match_key)
            match = match_key(buffer.text, buffer.position)
        key: str = match[0]
        assignment = "=" in key and _match_assignment(key)
        if assignment:
            key = assignment[1]
        if not key or _search_member_boundary(key):
            raise CallSyntaxError("expected a key")
        if not self._marked_strings:
            buffer.report_repair(RepairType.QUOTES, "a key has no quotes")
        buffer.position += len(key)
        _consume_colon(buffer)
        return key.rstrip()

    def _read_quoted_key(
        self, buffer: ParserBuffer, separator: str, is_keyword: bool
    ) -> TextReader[str]:
        """Read a quoted key and its colon, emit them after `separator`, and return the key."""
        match = self._is_python and _match_plain_key(buffer.text, buffer.position)
        while match and not match["key"]:
            yield None
            match = _match_plain_key(buffer.text, buffer.position)
        if match and not is_keyword:
            key: str = match["key"]
            buffer.position = match.end()
            buffer.arguments.append(f'{separator}"{key}":')
            return key
        segments: list[str] = []
        if buffer.text[buffer.position] == self._marker_start:
            yield from self._read_marked_string(buffer, segments)
        else:
            yield from read_quoted_string(buffer, self._syntax, key_segments=segments)
        if is_keyword:
            buffer.report_repair(RepairType.QUOTES, "a keyword has quotes")
        json_key = "".join(segments)
        whitespace = ""
        if not buffer.text.startswith(":", buffer.position):
            whitespace = _normalize_whitespace((yield from buffer.read_whitespace()))
        _consume_colon(buffer)
        buffer.arguments.append(f"{separator}{json_key}{whitespace}:")
        if buffer.placeholders:
            json_key = buffer.placeholders.restore_json(json_key)
        return str(json.loads(json_key)) if "\\" in json_key else json_key[1:-1]


def _read_long_separator(buffer: ParserBuffer, prefix: str) -> TextReader[str]:
    """Read the remainder of the separator that starts with `prefix`, and return all of it."""
    separator = prefix + _normalize_whitespace((yield from buffer.read_whitespace()))
    if "," not in separator and buffer.text[buffer.position] == ",":
        buffer.position += 1
        separator += "," + _normalize_whitespace((yield from buffer.read_whitespace()))
    return separator


def _create_run_handler(buffer: ParserBuffer, match_run: _Matcher) -> ChunkHandler:
    """Return a fast path that buffers chunks while `match_run` matches all of the unread text."""

    def handle_chunk(chunk: str) -> list[Event]:
        text = buffer.text + chunk
        if match_run(text, buffer.position).end() < len(text):
            return buffer.resume_reader(chunk)
        buffer.text = text
        return []

    buffer.text = buffer.text[buffer.position :]
    buffer.position = 0
    return handle_chunk


def repair_missing_comma(buffer: ParserBuffer) -> None:
    """Report that no comma precedes the buffer's position, unless one ends the previous string."""
    if get_previous_text(buffer, 64).rstrip().rstrip("\"'").rstrip().endswith(","):
        raise CallSyntaxError(_MISPLACED_COMMA)
    buffer.report_repair(RepairType.SEPARATOR, "a comma is missing")


def _consume_colon(buffer: ParserBuffer) -> None:
    character = buffer.text[buffer.position]
    if character == "=":
        buffer.report_repair(RepairType.SEPARATOR, "an equals sign follows a key")
    elif character != ":":
        raise CallSyntaxError("expected a colon after a key")
    buffer.position += 1


@functools.cache
def get_literal_reader(syntax: Syntax) -> LiteralReader:
    """Return the reader for a value in `syntax` that no end tag follows."""
    return LiteralReader(syntax)


def convert_literal(
    text: str, reader: LiteralReader, buffer: ParserBuffer, *, allows_repairs: bool = True
) -> str | None:
    """Return `text` as JSON and record its repairs in `buffer`, or None if it is not a literal."""
    source = create_text_buffer(text + ",", buffer.max_depth)  # The comma terminates a scalar.
    try:
        for _ in reader.read_value(source):
            return None  # The reader needs more text, so the literal is incomplete.
    except CallSyntaxError:
        return None
    if source.position != len(text) or (source.repairs and not allows_repairs):
        return None
    for repair in source.repairs:
        buffer.report_repair(repair.type, repair.detail)
    return "".join(source.arguments)


def create_text_buffer(text: str, max_depth: int) -> ParserBuffer:
    buffer = ParserBuffer(max_depth, text=text)
    buffer.chunks.append(text)
    return buffer


def check_depth(buffer: ParserBuffer, depth: int) -> None:
    """Raise CallSyntaxError if a container at nesting level `depth` exceeds the limit."""
    if depth > buffer.max_depth:
        raise CallSyntaxError(f"the arguments nest more than {buffer.max_depth} deep")


def _normalize_whitespace(whitespace: str) -> str:
    """Return `whitespace`, or one space if it contains a character that JSON does not allow."""
    return " " if whitespace.strip(" \t\r\n") else whitespace
