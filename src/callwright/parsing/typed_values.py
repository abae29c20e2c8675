"""Read an unquoted value whose type is determined by the schema or by a type attribute."""

import functools
import re
from json.encoder import encode_basestring

from callwright.parsing.buffer import ParserBuffer, TextReader
from callwright.parsing.duplicates import check_json_text
from callwright.parsing.literals import convert_literal, get_literal_reader
from callwright.parsing.patterns import WHITESPACE, MarkupMatch, MarkupPattern
from callwright.parsing.quoted_strings import Syntax
from callwright.parsing.raw_text import DelimiterFilter, read_raw_text
from callwright.parsing.scalars import JSON_CONSTANTS, JSON_NUMBER, convert_scalar
from callwright.schema.cursor import SchemaCursor
from callwright.schema.keywords import STRING_TYPE, Types

_TYPES_BY_BRACKET = {"[": "array", "{": "object"}
_LITERALS = get_literal_reader(Syntax.JSON_OR_PYTHON)


def read_typed_value[T](
    buffer: ParserBuffer,
    cursor: SchemaCursor,
    types: Types,
    delimiters: MarkupPattern[T],
    find_end: DelimiterFilter[T] | None = None,
    buffers_newline: bool = False,
) -> TextReader[MarkupMatch[T]]:
    """Read a value of one of `types` and its delimiter. It streams once its type is known.

    The last three parameters are those of `read_raw_text`.
    """
    if types == STRING_TYPE:
        return read_raw_text(buffer, delimiters, find_end, buffers_newline)
    return _read_ambiguous_value(buffer, cursor, types, delimiters, find_end, buffers_newline)


def _read_ambiguous_value[T](
    buffer: ParserBuffer,
    cursor: SchemaCursor,
    types: Types,
    delimiters: MarkupPattern[T],
    find_end: DelimiterFilter[T] | None,
    buffers_newline: bool,
) -> TextReader[MarkupMatch[T]]:
    segments = []
    if "string" in types:
        non_string = _compile_non_string_regex(types, delimiters.first_characters)
        match = non_string.match(buffer.text, buffer.position)
        while match and match.lastgroup == "partial":
            yield None
            match = non_string.match(buffer.text, buffer.position)
        if not match:
            return (yield from read_raw_text(buffer, delimiters, find_end, buffers_newline))
    elif "array" in types or "object" in types:
        if buffer.text[buffer.position : buffer.position + 1] not in _TYPES_BY_BRACKET:
            whitespace = yield from buffer.read_whitespace()
            segments.append(whitespace)
        if buffer.text[buffer.position] in _TYPES_BY_BRACKET:
            yield from _LITERALS.read_value(buffer)
            yield from buffer.read_whitespace()
            return (yield from buffer.read_markup(delimiters, "the end tag of the value"))

    delimiter = yield from read_raw_text(buffer, delimiters, find_end, buffers_newline, segments)
    text = "".join(segments)
    if "string" in types:
        value = _convert_if_allowed(text, cursor, types, buffer)
    else:
        value = _convert_non_string(text.strip(), buffer)
    if value is None:  # The validator rejects the string if the schema does not allow one.
        value = encode_basestring(text)
    elif value[0] in _TYPES_BY_BRACKET:
        check_json_text(buffer, value)
    buffer.arguments.append(value)
    return delimiter


@functools.lru_cache(maxsize=256)
def _compile_non_string_regex(types: Types, delimiter_starts: tuple[str, ...]) -> re.Pattern[str]:
    """Return a regex that matches the start of a value that may have a type other than string."""
    alternatives = [
        re.escape(bracket) for bracket, name in _TYPES_BY_BRACKET.items() if name in types
    ]
    delimiter = "|".join(map(re.escape, delimiter_starts))
    # The longest constant has five characters.
    word = r"[\w.+-]{0,512}+" if types & {"integer", "number"} else r"\w{0,5}+"
    alternatives.append(rf"{word}{WHITESPACE}(?:(?P<partial>\Z)|{delimiter})")
    return re.compile(f"{WHITESPACE}(?:{'|'.join(alternatives)})")


def _convert_non_string(word: str, buffer: ParserBuffer) -> str | None:
    """Return `word` as JSON of any type, or None if it is not a literal."""
    return (
        convert_scalar(word)
        or JSON_CONSTANTS.get(word.lower())
        or convert_literal(word, _LITERALS, buffer)
    )


def _convert_if_allowed(
    text: str, cursor: SchemaCursor, types: Types, buffer: ParserBuffer
) -> str | None:
    """Return `text` as a non-string JSON value that the schema allows, or None for a string."""
    if text in cursor.enum_members:
        return None
    word = text.strip()
    value: str | None
    if word in JSON_CONSTANTS:
        value = JSON_CONSTANTS[word]
        type_name = "null" if value == "null" else "boolean"
    elif number := JSON_NUMBER.fullmatch(word):
        value = word
        type_name = "number" if number.lastindex else "integer"
    else:
        type_name = _TYPES_BY_BRACKET.get(word[:1], "")
        if type_name not in types:
            return None
        # Text that needs a repair to be a container is a valid string as it is.
        value = convert_literal(word, _LITERALS, buffer, allows_repairs=False)
    if value is None:
        return None
    # If only enum strings are allowed, any other value keeps its type for the error message.
    is_string_excluded = type_name in types and "string" not in cursor.open_types
    return value if is_string_excluded or cursor.allows_value(type_name, value) else None
