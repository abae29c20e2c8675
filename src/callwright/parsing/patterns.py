"""Compile markup into regular expressions that also report partial matches."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from callwright.formats.markup import (
    OPTIONAL_WHITESPACE,
    PLACEHOLDER_RANGE,
    SLOT_PATTERN,
    TOOL_NAME_REGEX,
)

# Every repetition is bounded. That bounds the length of a partial match, and therefore how much
# text is buffered and how often a character is scanned.
WHITESPACE = r"\s{0,256}+"
ANY_CHARACTER = r"[\s\S]"
_NEVER_MATCHES = "(?!)"
# The most characters before the keyword of a match: an unknown tag, WHITESPACE and punctuation.
MAX_KEYWORD_OFFSET = 350
_MAX_KEYWORD_SCAN_LENGTH = 65536  # It keeps the total cost linear if a keyword never occurs.
_MAX_CACHED_PREFIXES = 2048
_MAX_CACHED_PREFIX_LENGTH = 160

_SLOT_REGEXES = {
    "name": TOOL_NAME_REGEX,
    "keyword": r"[\w$@-][\w$.:/@+-]{0,255}",
    "id": r"[\w.:-]{1,128}",
    "index": r"\d{1,9}",
    "ordinal": r"\d{1,9}",
    "type": r"\w{1,32}",
    "any": r"[\w./-]{0,64}+",
}


class MarkupOption[T](NamedTuple):
    """One alternative of a MarkupPattern. A match reports its `value`."""

    value: T
    markup: str
    lookahead: str = ""  # Markup that must follow, and is not consumed.
    next_character: str = ""  # A regex class that must match next, and is not consumed.
    is_final: bool = False  # It applies only at the end of the output, so its match stays partial.
    is_quotable: bool = False  # It does not match if a sentence continues after it.
    regex: str = ""  # It continues `markup`, and must also match its own prefix at the text's end.


class CompiledOption[T]:
    """The `value` of an option, and the indexes of its groups in the compiled regex."""

    __slots__ = ("end_group", "slot_groups", "value")

    def __init__(self, value: T, slot_groups: dict[str, int], end_group: int) -> None:
        self.value = value
        self.slot_groups = slot_groups
        self.end_group = end_group  # An empty group at the end of the consumed text.


type MarkupMatch[T] = tuple[CompiledOption[T], re.Match[str]]


class _Atom(NamedTuple):
    """Either `literal` text or a `regex`. It is captured in a group if `slot` is set."""

    literal: str = ""
    regex: str = ""
    slot: str = ""


_WHITESPACE_ATOM = _Atom(regex=WHITESPACE)
_END_ATOM = _Atom(slot="end")
# An optional space, then any character that cannot continue a sentence.
_NO_SENTENCE_ATOMS = (_Atom(regex=" ?+"), _Atom(regex=r"[^\w`'\".,;:!?)]"))


class MarkupPattern[T]:
    """Matches the first of several options, or a prefix of one at the end of the text.

    `options_by_group[match.lastindex]` is the matched option, or None for a partial match.
    If `final_value` is set, a partial match at the end of a complete output reports that value.
    If `keywords` is set, every match has one of them near its start, or is near the text's end.
    """

    def __init__(
        self,
        options: Iterable[MarkupOption[T]],
        *,
        skips_whitespace: bool = False,
        final_value: T | None = None,
        keywords: Iterable[str] = (),
    ) -> None:
        self._keywords = tuple(dict.fromkeys(keywords))
        self.final_option = None if final_value is None else CompiledOption(final_value, {}, 0)
        self.options_by_group: dict[int | None, CompiledOption[T] | None] = {None: None}
        first_characters = []
        branches = []
        for option in options:
            first_characters.append(_get_first_character(option))
            branches.append(self._compile_option(option))
        # A match can start only at one of these. The empty string stands for any character.
        self.first_characters = tuple(dict.fromkeys(first_characters))
        regex = "|".join(branches) or _NEVER_MATCHES
        if skips_whitespace:
            regex = rf"{WHITESPACE}(?:\Z|{regex})"
        self.regex = re.compile(regex)
        # Tool names and keys recur in every turn, and a set lookup is faster than the regex.
        self.cached_prefixes: set[str] = set()

    def is_partial_match(self, text: str) -> bool:
        """Return whether more text is needed to decide if an option matches `text`."""
        if text in self.cached_prefixes:
            return True
        match = self.regex.match(text)
        if match is None or self.options_by_group[match.lastindex]:
            return False
        has_capacity = len(self.cached_prefixes) < _MAX_CACHED_PREFIXES
        if has_capacity and len(text) <= _MAX_CACHED_PREFIX_LENGTH:
            self.cached_prefixes.add(text)
        return True

    def find_match(self, text: str, start: int = 0) -> re.Match[str] | None:
        """Return the first complete or partial match in `text` at or after `start`."""
        # A substring test rules out a long text much faster than the regex. It scans all of `text`,
        # so it is skipped for later searches in the same text.
        for character in self.first_characters:
            if start or character in text:
                return self.regex.search(text, start)
        return None

    def find_search_start(self, text: str, start: int) -> int:
        """Return an index before which no match starts. It is faster than a search for one."""
        if not self._keywords:
            return start
        end = min(len(text), start + _MAX_KEYWORD_SCAN_LENGTH)
        for keyword in self._keywords:
            index = text.find(keyword, start, end)
            if index >= 0:
                end = index
        return max(start, end - MAX_KEYWORD_OFFSET)

    def _compile_option(self, option: MarkupOption[T]) -> str:
        """Return the regex of `option`, and register its groups.

        The atoms nest as `(?:a(?:b()|\\Z)|\\Z)`, so the text may end before any of them. Only a
        complete match reaches the innermost empty group, which identifies the option.
        """
        atoms = _build_option_atoms(option)
        prefix = ""
        suffix = ""
        first_literal = atoms[0].literal
        if first_literal:  # A literal first character lets the regex engine skip ahead.
            prefix = re.escape(first_literal[0])
            atoms[0] = _Atom(first_literal[1:])
        slot_groups: dict[str, int] = {}
        for literal, regex, slot in atoms:
            if slot:
                slot_groups.setdefault(slot, self._register_group(None))
                regex = f"({regex})"
            if regex in (WHITESPACE, "()"):  # These also match at the end of the text.
                prefix += regex
            elif literal or regex:
                prefix += "(?:" + (regex or re.escape(literal))
                suffix = rf"|{build_prefix_regex(literal)}\Z)" + suffix
        end_group = slot_groups.pop(_END_ATOM.slot)
        self._register_group(CompiledOption(option.value, slot_groups, end_group))
        return f"{prefix}(){suffix}"

    def _register_group(self, option: CompiledOption[T] | None) -> int:
        group_index = len(self.options_by_group)
        self.options_by_group[group_index] = option
        return group_index


def _get_first_character[T](option: MarkupOption[T]) -> str:
    atoms = _split_atoms(option.markup) or _split_atoms(option.lookahead)
    return atoms[0].literal[:1] if atoms else ""


def _build_option_atoms[T](option: MarkupOption[T]) -> list[_Atom]:
    atoms = _split_atoms(option.markup)
    if option.regex:
        atoms.append(_Atom(regex=option.regex))
    if option.lookahead:
        atoms += [_WHITESPACE_ATOM, _END_ATOM, *_split_atoms(option.lookahead)]
    else:
        atoms.append(_END_ATOM)
    if option.next_character:
        atoms.append(_Atom(regex=f"(?={option.next_character})"))
    if option.is_quotable:
        atoms += _NO_SENTENCE_ATOMS
    if option.is_final:
        atoms += [_WHITESPACE_ATOM, _Atom(regex=_NEVER_MATCHES)]
    return atoms


def _split_atoms(markup: str) -> list[_Atom]:
    """Split `markup` into literals, slots and optional whitespace, with none at either end."""
    atoms: list[_Atom] = []
    parts = SLOT_PATTERN.split(markup.strip())  # Literal text alternates with slot names.
    for index, part in enumerate(parts):
        next_part = parts[index + 1] if index + 1 < len(parts) else ""
        if index % 2 == 1:
            atoms.append(_build_slot_atom(part, next_part))
            continue
        for word in OPTIONAL_WHITESPACE.split(part):
            if word:
                atoms.append(_Atom(word))
            if atoms[-1:] != [_WHITESPACE_ATOM]:
                atoms.append(_WHITESPACE_ATOM)
        # A slot directly follows its markup: "<tool_call> and </tool_call>" does not call `and`.
        if part and not part[-1].isspace() and next_part != "any":
            atoms.pop()
    while atoms[:1] == [_WHITESPACE_ATOM]:
        del atoms[0]
    while atoms[-1:] == [_WHITESPACE_ATOM]:
        del atoms[-1]
    return atoms


def _build_slot_atom(slot: str, following_markup: str) -> _Atom:
    if slot != "key":
        return _Atom(regex=_SLOT_REGEXES[slot], slot=slot)
    delimiter = re.escape(following_markup[:1])
    return _Atom(regex=f"[^{delimiter}\n{PLACEHOLDER_RANGE}]{{1,256}}+", slot=slot)


def build_prefix_regex(literal: str) -> str:
    """Return a regex that matches every proper prefix of `literal`, including the empty one."""
    groups = [f"(?:{re.escape(character)}" for character in literal[:-1]]
    return "".join(groups) + "|)" * len(groups)
