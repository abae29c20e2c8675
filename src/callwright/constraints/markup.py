"""Convert markup to grammar expressions, and to patterns for what the parser accepts."""

import functools
import re
from collections.abc import Mapping

from callwright.constraints.expressions import (
    ANY_CHAR,
    ASCII,
    DIGIT,
    SPACE,
    WORD,
    CharSet,
    Expr,
    Lexeme,
    Repetition,
    SpecialTokenTable,
    TokenRef,
    build_charset,
    build_repeat,
    build_sequence,
)
from callwright.formats.description import Format
from callwright.formats.markup import OPTIONAL_WHITESPACE, SLOT_PATTERN, fill_slots

# A sequence of atoms. Each matches one character, except a Repeat, which repeats one Chars.
AtomPattern = tuple[str | CharSet | Repetition, ...]

SPACES = Repetition(SPACE)
WILDCARD = Repetition(ANY_CHAR)
# A superset of the characters that start a tool name, which compiles faster than the exact set.
_NAME_START = WORD | ~ASCII
_NAME_SUFFIX = Repetition(_NAME_START | build_charset(".:/@+-"))
_COUNTER = Lexeme(build_repeat(DIGIT, 1, 4))
_SLOT_EXPRESSIONS = {
    "index": _COUNTER,
    "ordinal": _COUNTER,
    "id": Lexeme(build_repeat(WORD, 1, 40)),
    "any": Lexeme(build_repeat(WORD, 1, 16)),
}


def select_format_tokens(fmt: Format, vocabulary: Mapping[str, int] | None) -> SpecialTokenTable:
    """Return the special tokens of `vocabulary` that the format's markup uses, longest first."""
    token_ids = vocabulary or {}
    return tuple((token, token_ids[token]) for token in fmt.select_special_tokens(token_ids))


@functools.lru_cache(maxsize=1024)
def split_at_tokens(markup: str, tokens: SpecialTokenTable) -> tuple[str | TokenRef, ...]:
    """Split `markup` at `tokens`. Even indexes are text, possibly empty, and odd ones tokens."""
    if not tokens:
        return (markup,)
    token_ids = dict(tokens)
    any_token = "|".join(map(re.escape, token_ids))
    segments = re.split(f"({any_token})", markup)
    return tuple(
        TokenRef(token_ids[segment]) if index % 2 else segment
        for index, segment in enumerate(segments)
    )


def build_markup_expression(markup: str, tokens: SpecialTokenTable, **slots: str) -> Expr:
    """Return the expression for `markup`. A slot that is not in `slots` accepts any valid value."""
    expressions: list[Expr] = []
    for segment in split_at_tokens(markup, tokens):
        if isinstance(segment, TokenRef):
            expressions.append(segment)
            continue
        # Splitting alternates between literal text and slot names.
        for index, part in enumerate(SLOT_PATTERN.split(fill_slots(segment, **slots))):
            expressions.append(_SLOT_EXPRESSIONS[part] if index % 2 else part)
    return build_sequence(*expressions)


def build_markup_pattern(markup: str) -> AtomPattern:
    """Return a pattern for `markup` with the whitespace that the parser accepts, except last."""
    atoms: list[str | CharSet | Repetition] = []
    for index, part in enumerate(SLOT_PATTERN.split(markup)):
        is_slot = index % 2 == 1
        if is_slot:
            if part != "any":
                atoms.append(_NAME_START)
            atoms.append(_NAME_SUFFIX)
            continue
        for word_index, word in enumerate(OPTIONAL_WHITESPACE.split(part)):
            if word_index > 0 and atoms[-1:] != [SPACES]:
                atoms.append(SPACES)
            atoms.extend(word)
    if atoms[-1:] == [SPACES]:
        atoms.pop()
    return tuple(atoms)


def get_epsilon_closure(atoms: AtomPattern, position: int) -> list[int]:
    """Return `position` and the positions that are reachable without consuming a character."""
    positions = [position]
    while position < len(atoms) and isinstance(atoms[position], Repetition):
        position += 1
        positions.append(position)
    return positions


def advance_position(atoms: AtomPattern, position: int, char: str) -> list[int]:
    """Return the positions that are reachable from `position` by consuming `char`."""
    atom = atoms[position]
    if isinstance(atom, Repetition):
        return get_epsilon_closure(atoms, position) if char in atom.item else []  # type: ignore[operator]
    return get_epsilon_closure(atoms, position + 1) if char in atom else []


def continues_pattern(atoms: AtomPattern, position: int, text: str) -> bool:
    """Return whether `text`, matched from `position`, completes the pattern or is its prefix."""
    positions = set(get_epsilon_closure(atoms, position))
    for char in text:
        if len(atoms) in positions:
            break
        positions = {
            target for source in positions for target in advance_position(atoms, source, char)
        }
    return bool(positions)
