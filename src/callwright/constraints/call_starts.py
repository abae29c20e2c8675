"""Patterns for the text that the parser treats as the start of a call, which free text must avoid.

Each pattern covers only the beginning of a call's markup. It matches everything that the parser
accepts as that markup, and ends early enough for one lexeme of a real call to contain it.
"""

import re
from collections.abc import Iterator

from callwright.constraints.expressions import (
    ASCII,
    WORD,
    Repetition,
    SpecialTokenTable,
    build_charset,
)
from callwright.constraints.free_text import ANY_LOOKAHEAD, LINE_BREAK
from callwright.constraints.markup import (
    SPACES,
    WILDCARD,
    AtomPattern,
    build_markup_pattern,
)
from callwright.formats.codecs import Envelope
from callwright.formats.description import Frame
from callwright.formats.marker_table import MarkerTable
from callwright.formats.markup import SLOT_PATTERN, get_first_tag, get_literal_prefix

# A slot at the start of markup, with the word or character that follows it.
_LEADING_SLOT = re.compile(rf"\s*{SLOT_PATTERN.pattern}\s*(?:\w+|\S)")
# These classes are narrow because xgrammar is slow to compile each state with a wide one.
_ASCII_NAME = Repetition(WORD | build_charset(".-"))
_OPTIONAL_BLANKS = Repetition(build_charset(" "))
_ENVELOPE_START = (SPACES, *'{"name":', _OPTIONAL_BLANKS, '"')


class CallStartPatterns:
    """Converts the call rules of a marker table for a vocabulary with the special `tokens`."""

    def __init__(self, table: MarkerTable, tokens: SpecialTokenTable) -> None:
        self._table = table
        self._special_tokens = [token for token, _ in tokens]

    def get_marker(self, frame: Frame) -> str:
        """Return the inline marker of `frame`, extended to the end of any token that it splits."""
        marker = self._table.fmt.get_inline_marker(frame)
        start_markup = self._build_start_markup(frame)
        end = len(marker)
        for token in self._special_tokens:
            index = start_markup.find(token)
            if 0 <= index < len(marker):
                end = max(end, index + len(token))
        return start_markup[:end]

    def map_successors(self, *, forbids_tags: bool) -> dict[str, tuple[AtomPattern, ...]]:
        """Map each inline marker to the patterns before which it starts a call.

        If `forbids_tags` is true, a marker that is a tag applies regardless of what follows it.
        """
        successors: dict[str, tuple[AtomPattern, ...]] = {}
        for frame in self._table.inline_frames:
            marker = self.get_marker(frame)
            suffix = self._build_start_markup(frame)[len(marker) :]
            if forbids_tags and marker[-1] in ">]":
                successors[marker] = ANY_LOOKAHEAD
                inner_markup = get_literal_prefix(suffix).strip()
                if inner_markup.startswith("<"):
                    successors[get_first_tag(inner_markup)] = ANY_LOOKAHEAD
                continue
            if not suffix.startswith("{name}"):
                suffix = " " + suffix
            successor = _build_prefix_pattern(suffix)
            # The parser expects a call after a tag that ends its line, even in another format.
            is_tag = marker[-1] in ">]" and not self._table.fmt.message_start
            known = successors.get(marker, (LINE_BREAK,) if is_tag else ())
            if successor not in known:
                successors[marker] = (*known, successor)
        return successors

    def iter_leading_patterns(self) -> Iterator[AtomPattern]:
        """Yield the patterns that start a call only if no text precedes them."""
        for frame in self._table.frames:
            start_markup = self._build_start_markup(frame)
            if frame.is_untagged and isinstance(frame.body, Envelope):
                # The keys of an envelope may come in any order.
                for key in frame.body.argument_keys:
                    yield (
                        *build_markup_pattern(" " + start_markup),
                        WILDCARD,
                        *build_markup_pattern(f'"{key}":'),
                    )
            elif frame not in self._table.inline_frames:
                literal_prefix = "" if frame.is_untagged else get_literal_prefix(start_markup)
                yield build_markup_pattern(" " + (literal_prefix or get_first_tag(start_markup)))
            elif isinstance(frame.body, Envelope) and frame.open and frame.close:
                # The parser repairs an envelope that lacks its start tag.
                for key in frame.body.argument_keys:
                    yield (*_ENVELOPE_START, _ASCII_NAME, *'",', _OPTIONAL_BLANKS, *f'"{key}"')
        for marker in self._table.list_bare_call_markers():
            yield (SPACES, *marker)

    def list_quotable_tokens(self) -> list[str]:
        """Return the special tokens that free text may always quote: end and reasoning tags."""
        fmt = self._table.fmt
        if fmt.message_start:
            return []
        tags = [fmt.frame.close, fmt.frame.section.close]
        for block in fmt.reasoning:
            tags += (block.open, block.close)
        # A token that is only a part of a tag is excluded, because it could form another marker.
        complete_tags = {tag.strip().rpartition("\n")[2].lstrip("]") for tag in tags}
        return [token for token in self._special_tokens if token in complete_tags]

    def _build_start_markup(self, frame: Frame) -> str:
        """Return the markup of a first call, through the first character of its arguments."""
        arguments_start = self._table.list_call_successors(frame)[0]
        return f"{frame.section.open} {frame.open} {arguments_start[:1]}".lstrip()


def _build_prefix_pattern(markup: str) -> AtomPattern:
    """Return a pattern for the first tag of `markup`, or for its leading slot and delimiter."""
    match = _LEADING_SLOT.match(markup)
    if not match:
        return build_markup_pattern(get_first_tag(get_literal_prefix(markup)))
    atoms = build_markup_pattern(match[0])
    if match[0][-1].isascii():
        return atoms
    # The lexer reads bytes, and the pattern must end at the first byte after the slot.
    return (*atoms[:-1], ~ASCII)
