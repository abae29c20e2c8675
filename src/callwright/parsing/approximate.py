"""Match markup approximately: its tags may be misspelled, repeated or missing.

Approximate matching is slow and reports no partial matches. So the readers first match a cheap
trigger, and then match approximately in a bounded window (`ParserBuffer.read_window`).
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from callwright.events import Repair, RepairType
from callwright.formats.markup import PLACEHOLDER_RANGE, SLOT_PATTERN, is_tag, split_tags
from callwright.parsing.patterns import ANY_CHARACTER, WHITESPACE, MarkupOption, build_prefix_regex

# Matches the end of the text before a tag that is inside a sentence or a quotation.
INSIDE_SENTENCE = re.compile(r"""(?:[\w,] |(?<!`)`| ["'(])\Z""")
ANY_END_TAG = re.compile(r"</[^<>\s]{0,64}>")
# The number of triggers that may fail in one call or in a turn's free text. It bounds the cost.
MAX_FAILED_TRIGGERS = 64

_SLOT_REGEXES = {
    "name": re.compile(r"\w(?:[\w./@+-]|:(?!\d))*"),
    "key": re.compile(rf"[^<>\"'=\n{PLACEHOLDER_RANGE}]+"),
    "index": re.compile(r"\d+"),
    "any": re.compile(r"[\w./-]*"),
}
_DEFAULT_SLOT_REGEX = re.compile(r"[\w.-]+")
# Other spellings of a tag. Each substitution also applies to the results of the preceding ones.
_RESPELLINGS = (
    (re.compile(r' \w+="\{(?:type|ordinal)\}"|:\{index\}'), ""),  # An optional attribute.
    (re.compile(r"^\w+[.:](?=\{name\})"), ""),  # The prefix of a tool name.
    (
        re.compile(rf"^(</?)(?:[|｜]?\w+[:|｜] ?|[{PLACEHOLDER_RANGE}])(?=\w)"),
        r"\1",
    ),  # A namespace.
    (re.compile(r"^[^<].*(?=<)"), ""),  # A namespace that precedes the tag.
    (re.compile(r'(=| name=")(\{name\}|\{key\})"?>$'), None),  # `<a=b>` or `<a name="b">`.
)
_EQUIVALENT_CHARACTERS = {"｜": "|", "▁": "_", "'": '"'}
_WORD = re.compile(rf"[^\W_]{{3,}}|[{PLACEHOLDER_RANGE}]")
_TRIGGER_WORD_LENGTH = 5
_LONG_LITERAL_LENGTH = 10  # A literal of this length may have two wrong characters, others one.


class ApproximateMatch(NamedTuple):
    end: int
    slots: dict[str, str]
    repairs: tuple[Repair, ...]
    tag_count: int  # The number of tags that are present.

    @property
    def is_complete(self) -> bool:
        return all(repair.type not in _MISSING_TYPES for repair in self.repairs)


_MISSING_TYPES = (RepairType.MISSING_START_TAG, RepairType.MISSING_END_TAG)


class ApproximateMarkup:
    """Matches `markup` with at least one tag present, and at most `max_missing` parts missing."""

    def __init__(self, markup: str, *, is_end: bool = False, max_missing: int = 1) -> None:
        self._parts = split_tags(markup)
        self._is_end = is_end
        self._max_missing = max_missing

    def match(self, text: str, position: int) -> ApproximateMatch | None:
        """Return the match at `position` that has the most tags, and then the fewest repairs."""
        start = ApproximateMatch(position, {}, (), 0)
        matches = self._iterate_matches(text, 0, start, self._max_missing)
        best = min(matches, key=lambda match: (-match.tag_count, len(match.repairs)), default=None)
        return best if best and best.tag_count else None

    def _iterate_matches(
        self, text: str, index: int, prefix: ApproximateMatch, max_missing: int
    ) -> Iterator[ApproximateMatch]:
        """Yield the ways to extend `prefix`, which covers the parts before `index`."""
        if index == len(self._parts):
            yield prefix
            return
        part = self._parts[index]
        for extended in _extend_match(part, text, prefix):
            yield from self._iterate_matches(text, index + 1, extended, max_missing)
        if max_missing and not SLOT_PATTERN.search(part):
            repair_type = _MISSING_TYPES[self._is_end or "</" in part]
            skipped = prefix._replace(repairs=(*prefix.repairs, Repair(repair_type, part)))
            yield from self._iterate_matches(text, index + 1, skipped, max_missing - 1)


def is_quoting(text: str) -> bool:
    """Return whether a tag after `text` is inside a sentence or a code block."""
    return bool(INSIDE_SENTENCE.search(text[-2:])) or text.count("```") % 2 == 1


def skip_whitespace(text: str, position: int) -> int:
    return len(text) - len(text[position:].lstrip())


def build_triggers[T](
    value: T, markups: Iterable[str], *, end_tag: str = ""
) -> list[MarkupOption[T]]:
    """Return options that match where a tag of `markups`, or a misspelling of it, may start.

    If `end_tag` is given, they also match at an unknown end tag that may be in its position.
    """
    options = []
    for character, prefixes in _group_trigger_words(markups).items():
        if not prefixes:
            if _WORD.match(character):  # A special token.
                options.append(MarkupOption(value, character))
            continue
        complete = "|".join(sorted(prefixes))
        partial = "|".join(map(build_prefix_regex, sorted(prefixes)))
        initials = "".join(sorted({prefix[0] for prefix in prefixes}))
        # The lookahead rejects most text before the slower alternation.
        word = rf"(?![^{initials}])(?:{complete}|(?:{partial})\Z)"
        regex = rf"[^\w\s{PLACEHOLDER_RANGE}]{{0,3}}+{word}"
        if end_tag and character == "<":
            other_tag = rf"(?:{build_prefix_regex(end_tag)}\Z|(?!{re.escape(end_tag)})<)"
            regex = rf"(?:/[^<>\s]{{0,64}}+(?:>{WHITESPACE}{other_tag}|\Z)|){regex}"
        options.append(MarkupOption(value, character, next_character=ANY_CHARACTER, regex=regex))
    return options


def list_trigger_words(markups: Iterable[str]) -> list[str]:
    """Return words such that every complete match of the triggers of `markups` contains one."""
    groups = _group_trigger_words(markups)
    return [word for character, words in groups.items() for word in sorted(words) or [character]]


def _group_trigger_words(markups: Iterable[str]) -> dict[str, set[str]]:
    """Return the prefixes of the words that identify the tags, by the tags' first character."""
    words_by_character: dict[str, set[str]] = {}
    for markup in markups:
        for tag in filter(is_tag, split_tags(markup)):
            words = _WORD.findall(SLOT_PATTERN.split(tag)[0], 1)
            prefixes = words_by_character.setdefault(tag[0], set())
            prefixes.update(word[:_TRIGGER_WORD_LENGTH] for word in words[:2])
    return words_by_character


def _extend_match(part: str, text: str, prefix: ApproximateMatch) -> Iterator[ApproximateMatch]:
    """Yield `prefix` extended by the first spelling of `part` that matches, and its repetitions."""
    start = skip_whitespace(text, prefix.end)
    for spelling in _list_spellings(part):
        slots = dict(prefix.slots)
        end = _match_spelling(spelling, text, start, slots)
        if end is not None:
            break
    else:
        return
    repairs = prefix.repairs
    written = text[start:end]
    if written != SLOT_PATTERN.sub(lambda slot: slots.get(slot[1], "?"), part):
        repairs += (Repair(RepairType.MISSPELLED_TAG, part),)
    while is_tag(part) and text.startswith(written, skip_whitespace(text, end)):
        end = skip_whitespace(text, end) + len(written)
        repairs = (*dict.fromkeys((*repairs, Repair(RepairType.STRAY_TAG, part))),)
    yield ApproximateMatch(end, slots, repairs, prefix.tag_count + is_tag(part))


@functools.lru_cache(maxsize=1024)
def _list_spellings(part: str) -> list[list[str]]:
    """Return the spellings of `part`. In each, literal text alternates with slot names."""

    def swap_attribute_style(match: re.Match[str]) -> str:
        return f' name="{match[2]}">' if match[1] == "=" else f"={match[2]}>"

    spellings = [part]
    for regex, replacement in _RESPELLINGS:
        replace = swap_attribute_style if replacement is None else replacement
        spellings += [regex.sub(replace, spelling) for spelling in spellings]
    return [SLOT_PATTERN.split(spelling) for spelling in dict.fromkeys(spellings)]


def _match_spelling(
    spelling: list[str], text: str, start: int, slots: dict[str, str]
) -> int | None:
    """Return the end of `spelling` in `text`, and add the values of its slots to `slots`."""
    position = start
    for index, segment in enumerate(spelling):
        if index % 2 == 1:
            match = _SLOT_REGEXES.get(segment, _DEFAULT_SLOT_REGEX).match(text, position)
            if match is None:
                return None
            slots[segment] = match[0]
            position = match.end()
            continue
        max_edits = 2 if len(segment) >= _LONG_LITERAL_LENGTH else 1
        if not is_tag("".join(spelling[::2])):
            max_edits = 0
        if index == 0 and max_edits and not text.startswith(segment[0], position):
            # The first character may only be missing. Otherwise the tag would absorb other text.
            segment = segment[1:]
            max_edits -= 1
            if not text.startswith(segment[:2], position):
                return None
        end = _match_literal(segment, text, position, max_edits, index == len(spelling) - 1)
        if end is None:
            return None
        position = end
    return position if position > start else None


def _match_literal(
    literal: str, text: str, position: int, max_edits: int, ends_tag: bool
) -> int | None:
    """Return the end of `literal` in `text`, allowing `max_edits` wrong characters."""
    if text.startswith(literal, position):
        return position + len(literal)
    while text.startswith(literal[0], position):
        literal = literal[1:]
        position += 1
    character = text[position : position + 1]
    if not character:
        return None
    if _normalize_character(character) == _normalize_character(literal[0]):
        return _match_literal(literal[1:], text, position + 1, max_edits, ends_tag)
    is_repeated = character == text[position - 1] != text[position - 2 : position - 1]
    if is_repeated and character in "|｜":
        return _match_literal(literal, text, position + 1, max_edits, ends_tag)
    if not max_edits:
        return None

    is_last = len(literal) == 1
    starts_next_tag = character in "<\n"
    edits = []  # Each is the remaining literal and the position at which it must match.
    if not starts_next_tag:
        edits.append((literal, position + 1))  # An extra character.
        if not is_last or not (ends_tag or character.isalnum()):
            edits.append((literal[1:], position + 1))  # A wrong character.
    if starts_next_tag or not (is_last and ends_tag):
        edits.append((literal[1:], position))  # A missing character.
    for remainder, next_position in edits:
        end = _match_literal(remainder, text, next_position, max_edits - 1, ends_tag)
        if end is not None:
            return end
    return None


def _normalize_character(character: str) -> str:
    return _EQUIVALENT_CHARACTERS.get(character, character)
