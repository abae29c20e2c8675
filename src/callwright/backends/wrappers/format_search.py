"""Find the known formats that parse calls out of a text."""

import bisect
import re
import sys
from collections.abc import Iterable, Sequence

from msgspec import Struct

from callwright.conversation import Tool
from callwright.events import Event, MalformedCall, TextDelta, Turn
from callwright.formats import Format
from callwright.formats.catalog import FORMATS
from callwright.formats.markup import SLOT_PATTERN
from callwright.parsing import Parser

_CHUNK_LENGTH = 4096


class FormatMatch(Struct):
    fmt: Format
    turn: Turn
    rendered_calls: str  # The turn's calls, rendered again in `fmt`.


def find_matching_formats(
    text: str,
    tools: Sequence[Tool],
    in_reasoning: bool = False,
    formats: Iterable[Format] = FORMATS.values(),
    max_text_length: int = sys.maxsize,
) -> list[FormatMatch]:
    """Return the formats that parse only well-formed calls to declared tools, best match first.

    A format is rejected once it has left more than `max_text_length` characters as text.
    """
    declared_names = {tool.name for tool in tools}
    if not any(name in text for name in declared_names):
        return []
    matches = []
    for fmt in formats:
        if not may_contain_call(fmt, text):
            continue
        parser = Parser(fmt, tools, in_reasoning and bool(fmt.reasoning))
        turn = _parse_until_failure(parser, text, max_text_length)
        if turn is None or turn.malformed or turn.unfinished or not turn.calls:
            continue
        if all(call.name in declared_names for call in turn.calls):
            matches.append(FormatMatch(fmt, turn, fmt.render(turn.calls).strip()))

    def rank_match(match: FormatMatch) -> tuple[int, ...]:
        prefix_length = _measure_contained_prefix(match.rendered_calls, text)
        turn = match.turn
        return -len(turn.calls), len(turn.text), len(turn.repairs), -prefix_length

    return sorted(matches, key=rank_match)


def _parse_until_failure(parser: Parser, text: str, max_text_length: int) -> Turn | None:
    """Return None early if `text` cannot match, because each format would otherwise read it all."""
    events: list[Event] = []
    text_length = 0
    for start in range(0, len(text), _CHUNK_LENGTH):
        new_events = parser.feed(text[start : start + _CHUNK_LENGTH])
        text_length += sum(len(event.text) for event in new_events if type(event) is TextDelta)
        if text_length > max_text_length or MalformedCall in map(type, new_events):
            return None
        events += new_events
    return Turn.from_events(events + parser.finish())


def may_contain_call(fmt: Format, text: str) -> bool:
    """Prefilter on the start tag's words, because building a parser takes about 20 ms."""
    for frame in fmt.frames:
        words = re.findall(r"\w+", SLOT_PATTERN.sub(" ", frame.start_markup))
        if all(word in text for word in words):
            return True
    return False


def _measure_contained_prefix(rendered: str, text: str) -> int:
    """Return the length of the longest prefix of `rendered` that occurs in `text`."""

    def is_prefix_missing(last_index: int) -> bool:
        return rendered[: last_index + 1] not in text

    # Every extension of a missing prefix is missing too, so binary search finds the first.
    return bisect.bisect_left(range(len(rendered)), True, key=is_prefix_missing)
