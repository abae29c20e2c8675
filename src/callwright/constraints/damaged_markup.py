"""Patterns for the most common damaged markup that the parser repairs, which a grammar excludes.

A grammar would treat such markup as part of the text or the value, while the parser starts a call
or ends the value there. Each pattern is the canonical markup in its canonical position, for two
reasons: markup that is quoted or indented stays writable, and a wider pattern slows every mask.
"""

import re

from callwright.constraints.expressions import WORD
from callwright.constraints.markup import AtomPattern
from callwright.formats.codecs import Tagged
from callwright.formats.description import Frame
from callwright.formats.marker_table import MarkerTable
from callwright.formats.markup import get_literal_prefix, is_tag, split_tags


def list_bare_call_patterns(table: MarkerTable) -> tuple[AtomPattern, ...]:
    """Return the patterns that start a call on a new line although its first tag is missing."""
    return tuple(("\n", *marker) for marker in table.list_bare_call_markers())


def list_unclosed_value_patterns(frame: Frame, codec: Tagged) -> tuple[AtomPattern, ...]:
    """Return the patterns that end a value of `codec` although its end tag is missing."""
    argument_start = get_literal_prefix(codec.open)
    call_end = _get_call_end(frame)
    patterns: list[AtomPattern] = []
    for markup, successor in ((argument_start, WORD), (call_end, call_end[:1])):
        if not re.search(r"\w", markup):
            continue  # Punctuation alone, such as `<`, occurs in any text.
        if codec.close.endswith("\n"):
            patterns.append(("\n", *markup))
        else:
            # The tag directly follows the value, so only a key or a tag rules out a quotation.
            patterns.append((*markup, successor))
    return tuple(patterns)


def _get_call_end(frame: Frame) -> str:
    """Return the first two end tags of the last call. One alone also occurs in ordinary XML."""
    markup = frame.close + frame.section.close
    tags = list(filter(is_tag, split_tags(markup)))
    end = 0
    for tag in tags[:2]:
        end = markup.index(tag, end) + len(tag)
    return markup[:end].lstrip()
