"""Converts the ECMAScript regular expression of a `pattern` keyword to a grammar expression.

A recursive descent parser reads the pattern. JSON Schema searches a string for its pattern, whereas
a grammar matches the complete string, so each unanchored end is then padded: `^a|b` becomes
`a.*|.*b.*`. A pattern with a lookaround, a backreference or an anchor in the middle is not
converted, and only the validator enforces it.
"""

import functools
import math
import re
from collections.abc import Callable

from callwright.constraints.expressions import (
    ANY_CHAR,
    DIGIT,
    SPACE,
    WORD,
    Alternation,
    CharSet,
    Concatenation,
    Expr,
    Repetition,
    build_charset,
    build_choice,
    build_repeat,
    build_sequence,
)
from callwright.schema.ecmascript import normalize_pattern

_MAX_PATTERN_LENGTH = 2000
_MAX_EXPANDED_SIZE = 20_000  # in characters, with counted repetitions expanded
_MAX_GROUP_DEPTH = 24
_SPACE = (SPACE - build_charset("\x85", "\x1c\x1f")) | build_charset("\ufeff")  # ECMAScript's \s
_CLASS_ESCAPES = {"d": DIGIT, "D": ~DIGIT, "w": WORD, "W": ~WORD, "s": _SPACE, "S": ~_SPACE}
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v"}
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u((?![dD][89a-fA-F])[0-9a-fA-F]{4})|(.))", re.DOTALL)
_GROUP_START = re.compile(r"\((?:\?:|\?P?<\w+>|(?!\?))")
_QUANTIFIER = re.compile(r"(?:(?P<symbol>[*+?])|\{(?P<min>\d{1,6})(?:,(?P<max>\d{0,6}))?\})\??")
_QUANTIFIER_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
# Invalid code points represent the anchors until `_resolve_anchor` removes them.
_ANCHORS = {"^": CharSet(((-1, -1),)), "$": CharSet(((-2, -2),))}


class _UnsupportedPatternError(Exception):
    """The pattern uses a feature that a grammar expression cannot represent."""


def convert_pattern(pattern: str) -> Expr | None:
    """Return the expression for the strings that contain a match, or None if it is unsupported."""
    return _convert_pattern(pattern) if len(pattern) <= _MAX_PATTERN_LENGTH else None


@functools.lru_cache(maxsize=512)
def _convert_pattern(pattern: str) -> Expr | None:
    try:
        # The validator normalizes the pattern in the same way.
        expr = _RegexParser(normalize_pattern(pattern)).parse_pattern()
        expr = _resolve_anchor(_resolve_anchor(expr, "^"), "$")
        return expr if _measure_expanded_size(expr) <= _MAX_EXPANDED_SIZE else None
    except (_UnsupportedPatternError, IndexError):  # IndexError: the pattern ends prematurely
        return None


def map_charsets(expr: Expr, transform: Callable[[CharSet], Expr]) -> Expr:
    """Return `expr` with `transform` applied to each of its character sets."""
    match expr:
        case CharSet():
            return transform(expr)
        case Concatenation(items):
            return build_sequence(*(map_charsets(item, transform) for item in items))
        case Alternation(items):
            return build_choice(*(map_charsets(item, transform) for item in items))
        case Repetition(item, min_count, max_count):
            return build_repeat(map_charsets(item, transform), min_count, max_count)
    return expr


def measure_length_range(expr: Expr) -> tuple[int, float]:
    """Return the minimum and maximum length of a match of `expr`. The maximum may be infinite."""
    match expr:
        case Concatenation(items):
            minimums, maximums = zip(*map(measure_length_range, items), strict=True)
            return sum(minimums), sum(maximums)
        case Alternation(items):
            ranges = [measure_length_range(item) for item in items] or [(0, 0)]
            return min(low for low, _ in ranges), max(high for _, high in ranges)
        case Repetition(item, min_count, max_count):
            low, high = measure_length_range(item)
            return low * min_count, math.inf if max_count is None else high * max_count
        case str():
            return len(expr), len(expr)
    return 1, 1


def _resolve_anchor(expr: Expr, anchor: str) -> Expr:
    """Remove `anchor` from its end of `expr`, or allow any text at that end if it is absent."""
    if expr == _ANCHORS[anchor]:
        return ""
    if isinstance(expr, Alternation):
        return build_choice(*(_resolve_anchor(item, anchor) for item in expr.items))
    if not isinstance(expr, Concatenation):
        return (
            build_sequence(build_repeat(ANY_CHAR), expr)
            if anchor == "^"
            else build_sequence(expr, build_repeat(ANY_CHAR))
        )
    if anchor == "^":
        return build_sequence(_resolve_anchor(expr.items[0], anchor), *expr.items[1:])
    return build_sequence(*expr.items[:-1], _resolve_anchor(expr.items[-1], anchor))


def _measure_expanded_size(expr: Expr) -> int:
    """Raises _UnsupportedPatternError if an anchor remains in the middle of `expr`."""
    if expr in _ANCHORS.values():
        raise _UnsupportedPatternError
    if isinstance(expr, Concatenation | Alternation):
        return sum(map(_measure_expanded_size, expr.items))
    if isinstance(expr, Repetition):
        return _measure_expanded_size(expr.item) * (expr.max_count or expr.min_count + 1)
    return 1


def _simplify_loop_body(expr: Expr) -> Expr:
    """Return a body with the same Kleene star as `expr` that does not match the empty string.

    For example, `(a*b?)*` equals `(a|b)*`. llama.cpp hangs on a loop whose body can be empty.
    """
    if not _is_nullable(expr):
        return expr
    if isinstance(expr, Repetition):
        return _simplify_loop_body(expr.item)
    items = expr.items if isinstance(expr, Concatenation | Alternation) else ()
    return build_choice(*map(_simplify_loop_body, items))


def _is_nullable(expr: Expr) -> bool:
    """Whether `expr` matches the empty string."""
    match expr:
        case Concatenation(items):
            return all(map(_is_nullable, items))
        case Alternation(items):
            return any(map(_is_nullable, items))
        case Repetition(min_count=min_count):
            return min_count == 0
    return expr == ""


def _parse_counts(quantifier: re.Match[str]) -> tuple[int, int | None]:
    if quantifier["symbol"]:
        return _QUANTIFIER_COUNTS[quantifier["symbol"]]
    min_count = int(quantifier["min"])
    if quantifier["max"] is None:
        return min_count, min_count
    return min_count, int(quantifier["max"]) if quantifier["max"] else None


class _RegexParser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0

    def parse_pattern(self) -> Expr:
        expr = self._parse_alternatives(depth=0)
        if self._peek_character():  # an unmatched ")"
            raise _UnsupportedPatternError
        return expr

    def _peek_character(self, offset: int = 0) -> str:
        index = self._position + offset
        return self._pattern[index : index + 1]

    def _consume_character(self, char: str) -> bool:
        if self._peek_character() != char:
            return False
        self._position += 1
        return True

    def _consume_regex(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        if match := regex.match(self._pattern, self._position):
            self._position = match.end()
        return match

    def _parse_alternatives(self, depth: int) -> Expr:
        if depth > _MAX_GROUP_DEPTH:
            raise _UnsupportedPatternError
        alternatives: list[list[Expr]] = [[]]
        while self._peek_character() not in ("", ")"):
            if self._consume_character("|"):
                alternatives.append([])
            else:
                alternatives[-1].append(self._apply_quantifier(self._parse_atom(depth)))
        return build_choice(*(build_sequence(*items) for items in alternatives))

    def _apply_quantifier(self, item: Expr) -> Expr:
        quantifier = self._consume_regex(_QUANTIFIER)
        if not quantifier:
            return item
        min_count, max_count = _parse_counts(quantifier)
        if not _is_nullable(item):
            return build_repeat(item, min_count, max_count)
        if max_count is None:
            return build_repeat(_simplify_loop_body(item))
        if max_count == 1:
            return item
        raise _UnsupportedPatternError

    def _parse_atom(self, depth: int) -> Expr:
        if self._consume_regex(_GROUP_START):
            group = self._parse_alternatives(depth + 1)
            if not self._consume_character(")"):
                raise _UnsupportedPatternError
            return group
        if self._consume_character("["):
            return self._parse_class()
        if self._consume_character("."):
            return ~build_charset("\n\r\u2028\u2029")
        char = self._peek_character()
        if char in "(*+?":
            raise _UnsupportedPatternError
        if char in _ANCHORS:
            self._position += 1
            return _ANCHORS[char]
        return self._parse_character()

    def _parse_class(self) -> CharSet:
        is_negated = self._consume_character("^")
        charset = build_charset()
        while not self._consume_character("]"):
            first = self._parse_character()
            if self._peek_character(1) == "]" or not self._consume_character("-"):
                charset |= first
                continue
            last = self._parse_character()
            low = first.ranges[0][0]
            high = last.ranges[-1][1]
            if first.ranges == ((low, low),) and last.ranges == ((high, high),):
                charset |= CharSet(((low, high),))
            else:  # A hyphen next to a class escape is a literal, as in [\w-.].
                charset |= first | last | build_charset("-")
        return ~charset if is_negated else charset

    def _parse_character(self) -> CharSet:
        escape = self._consume_regex(_ESCAPE)
        if not escape:
            char = self._pattern[self._position]
            self._position += 1
            return build_charset(char)
        byte_digits, unicode_digits, letter = escape.groups()
        if not letter:
            return build_charset(chr(int(byte_digits or unicode_digits, 16)))
        if letter in _CLASS_ESCAPES:
            return _CLASS_ESCAPES[letter]
        if letter.isalnum() and letter not in _CONTROL_ESCAPES:
            raise _UnsupportedPatternError
        return build_charset(_CONTROL_ESCAPES.get(letter, letter))
