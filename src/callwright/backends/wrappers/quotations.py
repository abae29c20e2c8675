"""Tracks whether a position in Markdown text is inside code or a quotation."""

import re

_LIST_MARKERS = r"(?:[ \t*+-]|\d++[.)])*+"
_FENCE = re.compile(r"^[ \t>*+\d.)-]*+(`{3,}+|~{3,}+)([^`\n]*+)$", re.MULTILINE)
# A block quote, an open fence, an indented code block, or an opening quotation mark.
_QUOTED_LINE = re.compile(
    rf"""\A(?:{_LIST_MARKERS}(?:>|```|~~~)| {{4}}|\t)|(?:[“‘«「]|(?<!\w)')\s?\Z"""
)
_CODE_DELIMITER = re.compile(r"`+")
_SYMMETRIC_DELIMITERS = ('"', "`", "'''")
_QUOTING_ELEMENTS = ("pre", "code", "blockquote", "example", "thinking", "tool_response")
_DELIMITER_PAIRS = (
    ("“", "”"),
    ("‘", "’"),
    ("«", "»"),
    ("「", "」"),
    ("<!--", "-->"),
    *((f"<{element}", f"</{element}>") for element in _QUOTING_ELEMENTS),
)


class QuotationTracker:
    """Receives a text in chunks. They are scanned only when a method needs them."""

    def __init__(self) -> None:
        self.chunks: list[str] = []  # The unscanned text, from the start of a line.
        self._scanned_lines: list[str] = []
        self._fence = ""  # The delimiter of the open code fence.

    def is_quoted(self) -> bool:
        """Return whether the end of the text is inside code or a quotation."""
        line = self._scan_lines()
        if self._fence or _QUOTED_LINE.search(line):
            return True
        return len(_CODE_DELIMITER.findall(line)) % 2 == 1 or line.count('"') % 2 == 1

    def is_closed_by(self, suffix: str) -> bool:
        """Return whether `suffix` ends a quotation that is open, possibly from an earlier line.

        A start delimiter alone is weak evidence there, because it can be an inch mark or a typo.
        """
        if not suffix:
            return False
        text = "".join(self._scanned_lines + self.chunks)
        if any(suffix.count(mark) % 2 and text.count(mark) % 2 for mark in _SYMMETRIC_DELIMITERS):
            return True
        return any(
            end in suffix and text.rfind(start) > text.rfind(end) for start, end in _DELIMITER_PAIRS
        )

    def is_at_line_start(self) -> bool:
        return not self._scan_lines().strip()

    def _scan_lines(self) -> str:
        """Consume the complete lines, and return the incomplete last one."""
        complete_lines, line_break, last_line = "".join(self.chunks).rpartition("\n")
        self._scanned_lines.append(complete_lines + line_break)
        self.chunks[:] = [last_line]
        for delimiter, info_string in _FENCE.findall(complete_lines):
            if not self._fence:
                self._fence = delimiter
            elif delimiter.startswith(self._fence) and not info_string.strip():
                self._fence = ""
        return last_line
