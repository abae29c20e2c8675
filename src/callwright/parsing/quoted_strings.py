"""Read a quoted string in Python or JSON syntax, and convert it to JSON as it arrives."""

import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Callable
from enum import Enum, auto
from json.encoder import encode_basestring
from typing import Any

from callwright.events import ArgumentsDelta, Event, Repair, RepairType
from callwright.parsing.buffer import CallSyntaxError, ParserBuffer, TextReader
from callwright.parsing.patterns import WHITESPACE, MarkupPattern

type _Matcher = Callable[[str, int], Any]

# These match the string content that needs no conversion. In Python, `\/` is two characters.
_match_verbatim_json: _Matcher = re.compile(
    r"""(?:[^"'\\\x00-\x1f]++|\\["\\nrtbf/]|\\u[0-9a-fA-F]{4})*+"""
).match
_match_verbatim_python: _Matcher = re.compile(
    r"""(?:[^"'\\\x00-\x1f]++|\\["\\nrtbf]|\\u[0-9a-fA-F]{4})*+"""
).match
_match_verbatim_raw: _Matcher = re.compile(r"""[^"'\\\x00-\x1f]*+""").match

# In the regexes below, the group `partial` means that more text is needed.
_match_opening_quote: _Matcher = re.compile(r"""(["'])(?:\1\1|(?P<partial>\1?\Z))?""").match
_match_escape = re.compile(
    r"\\(?:(?P<partial>(?:[uxU][0-9a-fA-F]{0,7}|[0-7]{0,2}|N(?:\{[\w -]{0,99})?)\Z)"
    r"|(?P<hex>x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|(?P<octal>[0-7]{1,3})"
    r"|N\{(?P<name>[\w -]{1,99})\}|.)",
    re.DOTALL,
).match
_PYTHON_ONLY_ESCAPES = {"'": "'", "a": "\a", "v": "\v", "\n": ""}
_VALID_ESCAPE = re.compile(r"""\\[\\nrtbfu/]""")
_AMBIGUOUS_QUOTES = "a string has unescaped quotes, so its end is ambiguous"
_AMBIGUOUS_ESCAPES = "the text mixes valid and invalid escapes, so it is ambiguous"
_INVALID_ESCAPE = Repair(RepairType.ESCAPE, "a string has an invalid escape sequence")
# After a quote, these are more likely to join two strings than to start a quoted phrase.
_STRING_OPERATORS = "+;|\N{FULLWIDTH COMMA}\N{FULLWIDTH SEMICOLON}\N{IDEOGRAPHIC COMMA}"
# These match a valid escape that is probably a literal backslash: one in a Windows path, or one for
# a rare control character, such as the `\b` of a regex.
_WINDOWS_PATH = r"""["'](?:[A-Za-z]:|\.\.?)(?=\\[^\\])[^"'\n]{0,260}?"""
_DOUBTFUL_JSON_ESCAPE = re.compile(rf"{_WINDOWS_PATH}\\[nrt]|(?<!\\)\\[bf]")
_NETWORK_PATH = r"""["']\\\\[\w.-]++\\[^\\]"""
_DOUBTFUL_PYTHON_ESCAPE = re.compile(rf"{_WINDOWS_PATH}\\[nrtx0-7]|{_NETWORK_PATH}|(?<!\\)\\[abfv]")


class Syntax(Enum):
    """The syntax that a format prescribes. Text in another syntax is reported as a repair."""

    JSON = auto()
    PYTHON = auto()
    MARKED = auto()
    JSON_OR_PYTHON = auto()  # Chat templates serialize a value between tags in either syntax.


_JSON, _PYTHON, _MARKED, _JSON_OR_PYTHON = Syntax  # Global lookups are faster than enum attributes.


@functools.cache
def _compile_closing_quote(quote: str) -> re.Pattern[str]:
    """Return a regex for a `quote` that may close a string. `lastgroup` names what follows it."""
    return re.compile(
        rf"{quote}(?:(?={WHITESPACE}[,:\]}}]|\s{{256}})(?P<punctuation>)"
        rf"|(?={WHITESPACE}\))(?P<parenthesis>)"
        rf"|(?={WHITESPACE}(?:\w{{1,64}}+[=:]|[\"']))(?P<member>))"
        rf"|(?P<partial>(?:{quote}{WHITESPACE}\w{{0,64}}+|{quote[0]}{{1,{len(quote)}}})\Z)"
    )


def read_quoted_string(
    buffer: ParserBuffer,
    syntax: Syntax,
    *,
    is_raw: bool = False,
    end_tag: MarkupPattern[Any] | None = None,
    key_segments: list[str] | None = None,
) -> TextReader[None]:
    """Read the string whose opening quote is next. `is_raw` means that it has the prefix `r`.

    Some models do not escape inner quotes, so a quote closes a value only before punctuation, the
    next member or the call's `end_tag`. A key ends at its first quote, and its JSON text is
    appended to `key_segments` instead of the arguments.
    """
    opening = _match_opening_quote(buffer.text, buffer.position)
    while opening["partial"] is not None:
        yield None
        opening = _match_opening_quote(buffer.text, buffer.position)
    buffer.position = opening.end()
    quote = opening[0]
    if syntax is _MARKED or (syntax is _JSON and quote != '"'):
        buffer.report_repair(RepairType.QUOTES, "a string has other quotes than the format's")
    if is_raw:
        match_verbatim = _match_verbatim_raw
    elif syntax is _PYTHON or quote != '"':
        match_verbatim = _match_verbatim_python
    else:
        match_verbatim = _match_verbatim_json
    # Python defines every escape. Elsewhere, an invalid escape suggests that the model did not
    # escape backslashes, as in `C:\new\dir`, which makes the valid escapes ambiguous.
    is_python = syntax is _PYTHON or (syntax is _JSON_OR_PYTHON and quote != '"')
    checks_escapes = not is_raw and not is_python
    has_valid_escape = False
    has_invalid_escape = False
    has_apostrophe = False
    has_escaped_apostrophe = False
    is_inner_quote_open = False

    def handle_chunk(chunk: str) -> list[Event]:
        if "\\" in chunk:
            is_verbatim = not checks_escapes or (has_valid_escape and not has_invalid_escape)
            is_verbatim = is_verbatim and match_verbatim(chunk, 0).end() == len(chunk)
        else:
            is_verbatim = '"' not in chunk and "'" not in chunk and chunk.isprintable()
        if is_verbatim and chunk:
            return [ArgumentsDelta(chunk)]
        return buffer.resume_reader(chunk)

    output = buffer.arguments if key_segments is None else key_segments
    output.append('"')
    while True:
        text = buffer.text
        start = buffer.position
        end = match_verbatim(text, start).end()
        buffer.position = end
        segment = text[start:end]
        output.append(segment)
        if checks_escapes and not has_valid_escape and _VALID_ESCAPE.search(segment):
            has_valid_escape = True
        character = text[end : end + 1]
        if not character:
            yield handle_chunk if buffer.is_streaming and key_segments is None else None
        elif character == "\\":
            escape = _match_escape(text, end)
            assert escape
            if escape.lastgroup == "partial":
                yield None
                continue
            buffer.position = escape.end()
            if is_raw:
                output.append(encode_basestring(escape[0])[1:-1])
                continue
            decoded = (
                _decode_python_escape(escape)
                if is_python
                else _repair_escape(escape, buffer, syntax)
            )
            if decoded == escape[0]:
                has_invalid_escape = True
                buffer.report_repair(_INVALID_ESCAPE.type, _INVALID_ESCAPE.detail)
            elif escape[0] == "\\'" and quote == '"':
                has_escaped_apostrophe = True
            output.append(json.dumps(decoded)[1:-1])
        elif character != quote[0]:  # A control character or the other kind of quote.
            if character < " " and (syntax is Syntax.JSON or len(quote) == 1):
                buffer.report_repair(RepairType.ESCAPE, "a string has a raw control character")
            has_apostrophe = has_apostrophe or character == "'"
            output.append(encode_basestring(character)[1:-1])
            buffer.position += 1
        else:
            is_last_quote = text.startswith((",", "}"), end + 1) and not is_inner_quote_open
            if len(quote) == 1 and (key_segments is not None or is_last_quote):
                break
            successor = _classify_successor(buffer, quote, end_tag)
            if successor == "partial":
                yield None
                continue
            if successor and not is_inner_quote_open:
                break
            # An inner quote that lacks its partner may be the end of the string.
            if successor == "punctuation" or (successor and syntax is Syntax.PYTHON):
                raise CallSyntaxError(_AMBIGUOUS_QUOTES)
            if len(quote) == 1:
                buffer.report_repair(RepairType.QUOTES, "a string has unescaped quotes")
                if not _is_apostrophe(buffer):
                    _check_inner_quote(buffer, is_inner_quote_open)
                    is_inner_quote_open = not is_inner_quote_open
            output.append(encode_basestring(character)[1:-1])
            buffer.position += 1

    if checks_escapes and has_valid_escape and has_invalid_escape:
        raise CallSyntaxError(_AMBIGUOUS_ESCAPES)
    # In code such as `print('it\'s')`, the backslash may be part of the value.
    if checks_escapes and has_escaped_apostrophe and (has_apostrophe or has_invalid_escape):
        raise CallSyntaxError(_AMBIGUOUS_ESCAPES)
    buffer.position += len(quote)
    output.append('"')


def check_call_escapes(buffer: ParserBuffer, syntax: Syntax) -> None:
    """Raise CallSyntaxError if an invalid escape makes a valid one in the same call ambiguous."""
    if _INVALID_ESCAPE in buffer.repairs:
        pattern = _DOUBTFUL_PYTHON_ESCAPE if syntax is Syntax.PYTHON else _DOUBTFUL_JSON_ESCAPE
        if pattern.search(buffer.get_checkpoint_text()):
            raise CallSyntaxError(_AMBIGUOUS_ESCAPES)


def _classify_successor(
    buffer: ParserBuffer, quote: str, end_tag: MarkupPattern[Any] | None
) -> str | None:
    """Return a group name of `_compile_closing_quote`, or None if the next quote is content."""
    match = _compile_closing_quote(quote).match(buffer.text, buffer.position)
    if match:
        return match.lastgroup
    if end_tag and buffer.text.startswith(quote, buffer.position):
        match = end_tag.regex.match(buffer.text, buffer.position + len(quote))
        if match:
            return "punctuation" if end_tag.options_by_group[match.lastindex] else "partial"
    return None


def _check_inner_quote(buffer: ParserBuffer, is_closing: bool) -> None:
    """Inner quotes enclose a phrase. Otherwise they may end this string and start another."""
    following = buffer.text[buffer.position + 1]
    if is_closing:
        is_ambiguous = following.isalnum()
    else:
        is_ambiguous = following.isspace() or following in _STRING_OPERATORS
    if is_ambiguous:
        raise CallSyntaxError(_AMBIGUOUS_QUOTES)


def _is_apostrophe(buffer: ParserBuffer) -> bool:
    """Return whether the next character is a single quote between two letters."""
    quote = buffer.text[buffer.position]
    following = buffer.text[buffer.position + 1]
    return quote == "'" and following.isalpha() and get_previous_text(buffer, 1).isalpha()


def get_previous_text(buffer: ParserBuffer, length: int) -> str:
    """Return up to `length` characters before the buffer's position, in time linear in `length`."""
    if length <= buffer.position:
        return buffer.text[buffer.position - length : buffer.position]
    end = buffer.position - len(buffer.text)  # The position, relative to the end of `chunk`.
    segments = []
    for chunk in reversed(buffer.chunks):
        end += len(chunk)
        if end > 0:
            segments.append(chunk[max(end - length, 0) : end])
            length -= len(segments[-1])
            end = 0
        if not length:
            break
    return "".join(reversed(segments))


def _repair_escape(escape: re.Match[str], buffer: ParserBuffer, syntax: Syntax) -> str:
    """Decode an escape sequence that JSON lacks. An invalid one is kept with its backslash."""
    if escape.lastgroup in ("hex", "name") and syntax is Syntax.JSON_OR_PYTHON:
        return _decode_python_escape(escape)  # `repr` uses double quotes around an apostrophe.
    if escape.lastgroup in ("hex", "name") or escape[0][1] in "0\n":
        raise CallSyntaxError("a string has an escape that is valid only in another language")
    buffer.report_repair(_INVALID_ESCAPE.type, _INVALID_ESCAPE.detail)
    return "'" if escape[0] == "\\'" else escape[0]


def _decode_python_escape(escape: re.Match[str]) -> str:
    """Decode a Python escape sequence. An unknown one is kept with its backslash."""
    match escape.lastgroup:
        case "hex":
            return chr(int(escape["hex"][1:], 16))
        case "octal":
            return chr(int(escape["octal"], 8))
        case "name":
            with contextlib.suppress(KeyError):
                return unicodedata.lookup(escape["name"])
    return _PYTHON_ONLY_ESCAPES.get(escape[0][1], escape[0])
