"""Grammar expressions, independent of the language that they are printed in.

A `str` is an expression that matches itself, and `NOTHING` matches no text. The builder functions
simplify as they go, so `NOTHING` propagates up to the nearest alternative.
"""

import hashlib
from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct

type Language = Literal["lark", "gbnf", "structural_tag"]
type SpecialTokenTable = tuple[tuple[str, int], ...]  # the text and the id of each special token

MAX_CODE_POINT = 0x10FFFF
# How many items of an `AnyOrder` each language can prevent from repeating.
MAX_TRACKED_ITEMS_LARK = 64  # a parametric rule has one bit for each item
MAX_TRACKED_ITEMS_GBNF = 5  # each subset of the items needs a rule
MAX_INLINE_ITEMS = 200


class _Expression(Struct, frozen=True, cache_hash=True, tag=True, array_like=True):
    """The tag makes the digests of different expression classes differ."""


class CharSet(_Expression, frozen=True):
    """One character from a set."""

    ranges: tuple[tuple[int, int], ...]  # code points: inclusive, sorted and not adjacent

    def __contains__(self, char: str) -> bool:
        code_point = ord(char)
        return any(low <= code_point <= high for low, high in self.ranges)

    def __or__(self, other: "CharSet") -> "CharSet":
        return merge_ranges(self.ranges + other.ranges)

    def __invert__(self) -> "CharSet":
        endpoints = [-1, *(end for pair in self.ranges for end in pair), MAX_CODE_POINT + 1]
        between = zip(endpoints[::2], endpoints[1::2], strict=True)
        return CharSet(tuple((low + 1, high - 1) for low, high in between if high - low > 1))

    def __sub__(self, other: "CharSet") -> "CharSet":
        return ~(~self | other)


class Concatenation(_Expression, frozen=True):
    """All of the items, in order."""

    items: tuple["Expr", ...]


class Alternation(_Expression, frozen=True):
    """Any one of the items."""

    items: tuple["Expr", ...]


class Repetition(_Expression, frozen=True):
    """The item, repeated. A `max_count` of None means no upper limit."""

    item: "Expr"
    min_count: int = 0
    max_count: int | None = None


class RuleRef(_Expression, frozen=True):
    """A reference to a rule."""

    name: str


class TokenRef(_Expression, frozen=True):
    """A special token, which its text does not match."""

    id: int


class AnyOrder(_Expression, frozen=True):
    """One or more of the items in any order, each at most once.

    Items past the language's MAX_TRACKED_ITEMS limit can repeat.
    """

    items: tuple["Expr", ...]
    separator: "Expr"


class Lexeme(_Expression, frozen=True):
    """A regular expression that llguidance's lexer reads in one step. GBNF prints only `body`.

    That lexer never backtracks: it continues while any allowed lexeme can, and then takes those
    that end there. Alternatives with a common prefix must therefore be split into lexemes at the
    same positions.
    """

    body: "Expr"
    intersected: tuple["Expr", ...] = ()  # the text must match all of these too
    excluded: tuple["Expr", ...] = ()  # the text must match none of these
    lazy: bool = False  # it ends at its first match, which ends all competing lexemes too


class LarkSource(_Expression, frozen=True):
    """Lark source code that is passed to llguidance unchanged."""

    source: str


type Expr = (
    str
    | CharSet
    | Concatenation
    | Alternation
    | Repetition
    | RuleRef
    | TokenRef
    | AnyOrder
    | Lexeme
    | LarkSource
)
NOTHING = Alternation(())


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> CharSet:
    """Return the set of the code points in `ranges`, which may overlap."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            low, previous_high = merged.pop()
            high = max(high, previous_high)
        merged.append((low, high))
    return CharSet(tuple(merged))


def build_charset(characters: str = "", *ranges: str) -> CharSet:
    """Return the set of `characters` and `ranges`, where a range such as "az" is inclusive."""
    return merge_ranges((ord(span[0]), ord(span[-1])) for span in (*characters, *ranges))


ANY_CHAR = ~build_charset()
DIGIT = build_charset("", "09")
WORD = build_charset("_", "09", "az", "AZ")
SPACE = build_charset(
    " \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000", "\t\r", "\x1c\x1f", "\u2000\u200a"
)
ASCII = build_charset("", "\x00\x7f")


def build_sequence(*items: Expr) -> Expr:
    """Return the concatenation of `items`."""
    flattened: list[Expr] = []
    for item in items:
        if type(item) is str:
            if item:
                flattened.append(item)
        elif type(item) is Concatenation:
            flattened += item.items
        elif type(item) is Alternation and not item.items:
            return NOTHING
        else:
            flattened.append(item)
    if len(flattened) > 1:
        return Concatenation(tuple(flattened))
    return flattened[0] if flattened else ""


def build_choice(*items: Expr) -> Expr:
    """Return the alternation of `items`, without duplicates."""
    flattened: list[Expr] = []
    for item in items:
        if type(item) is Alternation:
            flattened += item.items
        else:
            flattened.append(item)
    if len(flattened) > 1:
        flattened = list(dict.fromkeys(flattened))
    return flattened[0] if len(flattened) == 1 else Alternation(tuple(flattened))


def build_repeat(item: Expr, min_count: int = 0, max_count: int | None = None) -> Expr:
    """Return `item` repeated from `min_count` to `max_count` times."""
    if max_count is not None and min_count > max_count:
        return NOTHING
    if item == "" or max_count == 0 or item == NOTHING:
        return item if min_count else ""
    if min_count == max_count == 1:
        return item
    return Repetition(item, min_count, max_count)


def build_optional(item: Expr) -> Expr:
    return build_repeat(item, 0, 1)


def get_alternatives(expr: Expr) -> tuple[Expr, ...]:
    return expr.items if isinstance(expr, Alternation) else (expr,)


def get_sequence_items(expr: Expr) -> tuple[Expr, ...]:
    return expr.items if isinstance(expr, Concatenation) else (expr,)


def split_lark_sources(expr: Expr) -> tuple[Expr, list[Expr]]:
    """Split `expr` into its regular alternatives and those that are Lark source code."""
    alternatives = get_alternatives(expr)
    sources: list[Expr] = [item for item in alternatives if isinstance(item, LarkSource)]
    if not sources:
        return expr, sources
    return build_choice(
        *(item for item in alternatives if not isinstance(item, LarkSource))
    ), sources


def build_lexeme(body: Expr) -> Expr:
    """Return `body` with its regular alternatives combined in one lexeme."""
    if isinstance(body, str) or body == NOTHING:
        return body
    regular, sources = split_lark_sources(body)
    if not isinstance(regular, str) and regular != NOTHING:
        regular = Lexeme(regular)
    return build_choice(regular, *sources)


def find_common_prefix(texts: list[str]) -> str:
    # A prefix of the lexicographic minimum and maximum is a prefix of every text between them.
    first = min(texts, default="")
    last = max(texts, default="")
    for index, character in enumerate(first):
        if character != last[index]:
            return first[:index]
    return first


def compute_digest(*content: object) -> str:
    """Hash `content` for a rule's name, so that identical rules of different tools merge."""
    return hashlib.blake2b(msgspec.msgpack.encode(content), digest_size=7).hexdigest()


class Grammar:
    """A set of rules under construction, for one language and one vocabulary."""

    def __init__(self, language: Language, tokens: SpecialTokenTable) -> None:
        self.language = language
        self.is_lark = language == "lark"
        self.tokens = tokens
        self.rules: dict[str, Expr] = {}
        self.unenforced: set[str] = set()  # the schema keywords that the rules do not enforce

    @property
    def max_tracked_items(self) -> int:
        return MAX_TRACKED_ITEMS_LARK if self.is_lark else MAX_TRACKED_ITEMS_GBNF

    def define_rule(self, reference: RuleRef, body: Expr) -> RuleRef:
        self.rules[reference.name] = body
        return reference

    def extract_rule(self, body: Expr, prefix: str) -> Expr:
        """Move `body` to a rule whose name starts with `prefix`, so that it is printed once."""
        if isinstance(body, (str, RuleRef, Lexeme)) or body == NOTHING:
            return body
        return self.define_rule(RuleRef(f"{prefix}-{compute_digest(body)}"), body)

    def extract_long_sequence(self, body: Expr, max_length: int = MAX_INLINE_ITEMS) -> Expr:
        """Move `body` to a rule if it is long, so that repeated prepending is not quadratic."""
        if isinstance(body, Concatenation) and len(body.items) > max_length:
            return self.extract_rule(body, "rest")
        return body

    def limit_counts(
        self, min_count: int, max_count: int | None, keyword_suffix: str
    ) -> tuple[int, int | None]:
        """Drop each repetition count that is too large, and report its keyword as unenforced."""
        # llama.cpp creates a rule for each repetition and allows 2,000; llguidance counts lazily.
        limit = 100_000 if self.is_lark else 1000
        if min_count > limit:
            self.unenforced.add("min" + keyword_suffix)
            min_count = 0
        if max_count is not None and max_count > limit:
            self.unenforced.add("max" + keyword_suffix)
            max_count = None
        return min_count, max_count
