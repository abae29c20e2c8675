"""Streams a call's arguments while withholding the brace that would make them parse."""

import re

from callwright.jsontext import is_json_object

_TRAILING_CHARACTERS = "} \t\r\n"
_STRING_CONTENT = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
# Text whose strings and braces JSON, JSON5 and Python all tokenize alike. A quote that follows a
# word or another quote is excluded, because it can begin a prefixed or triple-quoted string.
_STRING = rf'(?<![\w"])"{_STRING_CONTENT}"'
_UNQUOTED = r"[\w\s,:\[\].+-]*+"


def _build_plain_json_pattern(max_depth: int) -> str:
    """Match strings, unquoted text and complete objects, none of which changes the depth."""
    if max_depth == 0:
        return rf"{_UNQUOTED}(?:{_STRING}{_UNQUOTED})*+"
    members = _build_plain_json_pattern(max_depth - 1)
    return rf"{_UNQUOTED}(?:(?:{_STRING}|\{{{members}\}}){_UNQUOTED})*+"


_match_plain_json = re.compile(_build_plain_json_pattern(3), re.S | re.ASCII).match
_match_string_start = re.compile(r'(?<![\w"])"').match
_match_string_content = re.compile(_STRING_CONTENT, re.S).match


class ClosingBraceBuffer:
    """Releases no text that completes a JSON value, even for a lenient parser.

    Trailing braces are always withheld, because some clients take any of them for the end of the
    call. A brace is released once other text follows it and a scan shows that it does not close
    the object. Arguments that do not begin with a brace are withheld entirely.
    """

    def __init__(self) -> None:
        self._withheld: list[str] = []
        self._is_withholding = True  # False once the object is open and no text is withheld.
        self._is_closed = False  # The closing brace has arrived, so nothing more is released.
        # The state of the scanner, which runs only when a brace is about to be released.
        self._unscanned: list[str] = []
        self._depth = 0
        self._in_string = False
        self._is_ambiguous = False

    def add_delta(self, text: str) -> str:
        """Add the next delta of the arguments, and return the text that may be sent now."""
        if self._is_withholding:
            self._withheld.append(text)
            if self._is_closed or not text.rstrip(_TRAILING_CHARACTERS):
                return ""
            text = "".join(self._withheld)
        elif "}" not in text:  # The fast path, for most deltas.
            self._unscanned.append(text)
            return text
        end = self._find_release_end(text)
        self._is_withholding = end < len(text)
        self._withheld = [text[end:]]
        return text[:end]

    def flush_finished(self) -> str:
        """Return the withheld text of a finished call. Blank arguments become an empty object."""
        text = "".join(self._withheld)
        return "{}" if self._depth == 0 and not text.strip() else text

    def flush_truncated(self) -> str:
        """Return the withheld text of a truncated call, unless it has the closing brace."""
        if self._is_closed or self._depth == 0:
            return ""
        text = "".join(self._withheld)
        return text if self._find_closing_brace(text) is None else ""

    def _find_release_end(self, text: str) -> int:
        """Return the length of the prefix of `text` that may be sent."""
        start = 0
        end = _find_trailing_braces(text)
        if self._depth == 0:
            if not text.lstrip().startswith("{"):
                self._is_closed = True
                return 0
            self._depth = 1
            start = text.index("{") + 1
            # A non-streaming response has all its arguments in one delta, which needs no scan.
            if text.find("}", 0, end) >= 0 and is_json_object(text):
                self._is_closed = True
                return end
        closing_index = self._find_closing_brace(text[start:end])
        if closing_index is None:
            return end
        self._is_closed = True
        return _find_trailing_braces(text[: start + closing_index + 1])

    def _find_closing_brace(self, text: str) -> int | None:
        """Pass `text` to the scanner, and return the index in it of the object's closing brace."""
        # A scan ends after a brace, so that it never ends inside an escape sequence.
        end = text.rfind("}") + 1
        if not end:
            self._unscanned.append(text)
            return None
        prefix = "".join(self._unscanned)
        self._unscanned = [text[end:]]
        if self._in_string and '"' not in text and '"' not in prefix:
            return None  # The fast path, for source code inside a string.
        index = self._scan_braces(prefix + text[:end])
        return None if index is None else index - len(prefix)

    def _scan_braces(self, text: str) -> int | None:
        """Return the index of the closing brace in `text`, which ends with a brace.

        After syntax that parsers tokenize differently, such as a comment or a single quote, the
        next brace counts as the closing one.
        """
        index = 0
        while not self._is_ambiguous:
            match_text = _match_string_content if self._in_string else _match_plain_json
            match = match_text(text, index)
            assert match is not None
            index = match.end()
            if index == len(text):
                return None
            if self._in_string or _match_string_start(text, index):
                self._in_string = not self._in_string
            elif text[index] == "{":
                self._depth += 1
            elif text[index] != "}":
                self._is_ambiguous = True
            elif self._depth == 1:
                return index
            else:
                self._depth -= 1
            index += 1
        return text.index("}", index)


class CompleteArgumentsBuffer:
    """Replaces ClosingBraceBuffer in a turn that has already passed, and scans only if needed."""

    def __init__(self) -> None:
        self._deltas: list[str] = []

    def add_delta(self, text: str) -> str:
        self._deltas.append(text)
        return ""

    def flush_finished(self) -> str:
        text = "".join(self._deltas)
        return text if text.strip() else "{}"

    def flush_truncated(self) -> str:
        buffer = ClosingBraceBuffer()
        return buffer.add_delta("".join(self._deltas)) + buffer.flush_truncated()


def is_truncated_object(arguments: str) -> bool:
    """Return whether `arguments` open an object and lack its closing brace."""
    buffer = ClosingBraceBuffer()
    return buffer.add_delta(arguments) + buffer.flush_truncated() == arguments


def _find_trailing_braces(text: str) -> int:
    """Return the index of the first brace that only braces and whitespace follow, or the length."""
    index = text.find("}", len(text.rstrip(_TRAILING_CHARACTERS)))
    return len(text) if index < 0 else index
