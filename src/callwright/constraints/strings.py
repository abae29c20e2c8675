"""Expressions for a string's content, for quoted strings, and for undeclared keys."""

import functools
import re
from collections.abc import Callable, Collection
from itertools import groupby

import jsonschema_rs

from callwright.constraints import regexes
from callwright.constraints.expressions import (
    ANY_CHAR,
    DIGIT,
    NOTHING,
    Alternation,
    CharSet,
    Expr,
    Grammar,
    Lexeme,
    Repetition,
    RuleRef,
    build_charset,
    build_choice,
    build_repeat,
    build_sequence,
    compute_digest,
)
from callwright.constraints.lark import is_compilable, is_empty_lexeme
from callwright.constraints.string_formats import EXACT_FORMAT_PATTERNS, FORMAT_PATTERNS
from callwright.schema.nodes import ANY_STRING, StringNode

ANY_TEXT = build_repeat(ANY_CHAR)

_VALIDATED_FORMATS = frozenset(jsonschema_rs.known_formats(jsonschema_rs.Draft202012))
_CONTROL_CHARACTERS = build_charset("", "\x00\x1f")
_SHORT_ESCAPES = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\\": "\\"}
_NEEDS_ESCAPE = {quote: re.compile(rf"[\x00-\x1f\\{quote}]") for quote in "\"'"}
_HEX = DIGIT | build_charset("", "af", "AF")
_HEX_D = build_charset("dD")
_NON_SURROGATE = build_sequence(
    build_choice(
        build_sequence(_HEX - _HEX_D, _HEX), build_sequence(_HEX_D, build_charset("", "07"))
    ),
    _HEX,
    _HEX,
)
_HIGH_SURROGATE = build_sequence(_HEX_D, build_charset("89abAB"), _HEX, _HEX)
_LOW_SURROGATE = build_sequence(_HEX_D, build_charset("", "cf", "CF"), _HEX, _HEX)
_UNICODE_ESCAPE = build_sequence(
    "\\u", build_choice(_NON_SURROGATE, build_sequence(_HIGH_SURROGATE, "\\u", _LOW_SURROGATE))
)
_MAX_KEY_TRIE_DEPTH = 64  # GBNF compares a key with the declared keys for this many characters


def build_content_conditions(node: StringNode, grammar: Grammar) -> list[Expr]:
    """Return the expressions that the unescaped content of the string must all match.

    GBNF has no intersection, so it gets only one, and the other keywords are unenforced.
    """
    if node == ANY_STRING:
        return [ANY_TEXT]
    patterns = [("pattern", pattern) for pattern in node.patterns]
    if node.format in FORMAT_PATTERNS:
        patterns.append(("format", f"^{FORMAT_PATTERNS[node.format]}$"))
    if node.format in _VALIDATED_FORMATS and node.format not in EXACT_FORMAT_PATTERNS:
        grammar.unenforced.add("format")
    conditions: list[tuple[str, Expr]] = []
    for keyword, pattern in patterns:
        expr = regexes.convert_pattern(pattern)
        if expr is None:
            grammar.unenforced.add(keyword)
        else:
            conditions.append((keyword, expr))
    if not all(_overlaps_length_range(expr, node) for _, expr in conditions):
        return [NOTHING]
    min_length, max_length = grammar.limit_counts(node.min_length, node.max_length, "Length")
    first_keyword, first = conditions[0] if conditions else ("", NOTHING)
    if isinstance(first, Repetition) and isinstance(first.item, CharSet):
        # The length range merges into a pattern such as ^[a-z]+$, so no intersection is needed.
        limits = [limit for limit in (max_length, first.max_count) if limit is not None]
        merged = build_repeat(
            first.item, max(min_length, first.min_count), min(limits, default=None)
        )
        conditions[0] = (first_keyword, merged)
    elif min_length or max_length is not None:
        keyword = "minLength" if max_length is None else "maxLength"
        conditions.append((keyword, build_repeat(ANY_CHAR, min_length, max_length)))
    if not grammar.is_lark:
        grammar.unenforced.update(keyword for keyword, _ in conditions[1:])
        del conditions[1:]
    return [expr for _, expr in conditions] or [ANY_TEXT]


def _overlaps_length_range(expr: Expr, node: StringNode) -> bool:
    shortest, longest = regexes.measure_length_range(expr)
    return longest >= node.min_length and (node.max_length is None or shortest <= node.max_length)


def list_string_keywords(node: StringNode) -> list[str]:
    """Return the schema keywords that restrict `node`."""
    is_present = {
        "minLength": node.min_length > 0,
        "maxLength": node.max_length is not None,
        "pattern": bool(node.patterns),
        "format": node.format in _VALIDATED_FORMATS,
    }
    return [keyword for keyword in is_present if is_present[keyword]]


def quote_literal(text: str, quote: str) -> str:
    """Return `text` as a string literal between `quote` characters."""

    def escape_character(match: re.Match[str]) -> str:
        char = match[0]
        if char == quote:
            return "\\" + quote
        return "\\" + _SHORT_ESCAPES.get(char, f"u{ord(char):04x}")

    return quote + _NEEDS_ESCAPE[quote].sub(escape_character, text) + quote


@functools.lru_cache(maxsize=1024)
def _escape_charset(charset: CharSet, quote: str, unescaped: str = "") -> Expr:
    """Return one character of `charset` as it is written between quotes.

    `unescaped` lists the control characters that need no escape. An arbitrary \\u escape is
    allowed only if `charset` has every character, because it could denote any of them.
    """
    verbatim = (
        charset - (_CONTROL_CHARACTERS - build_charset(unescaped)) - build_charset(quote + "\\")
    )
    escapes = _SHORT_ESCAPES | {quote: quote}
    letters = "".join(letter for char, letter in escapes.items() if char in charset)
    if not verbatim.ranges and not letters:  # It has only control characters such as U+0001.
        code_points = (point for low, high in charset.ranges for point in range(low, high + 1))
        return build_choice(*(f"\\u{point:04x}" for point in code_points))
    return build_choice(
        verbatim if verbatim.ranges else NOTHING,
        build_sequence("\\", build_charset(letters)) if letters else NOTHING,
        _UNICODE_ESCAPE if charset == ANY_CHAR else NOTHING,
    )


def build_quoted_string(node: StringNode, quote: str, unescaped: str, grammar: Grammar) -> Expr:
    """Return the strings of `node` between `quote` characters."""
    conditions = build_content_conditions(node, grammar)
    first = conditions[0]
    if grammar.language == "structural_tag" and _is_counted_charset(first):
        assert isinstance(first, Repetition) and isinstance(first.item, CharSet)
        character = _escape_charset(first.item, quote, unescaped)
        if isinstance(character, Alternation):
            grammar.unenforced.update(list_string_keywords(node))
            return build_sequence(quote, _build_approximate_count(first, character, quote, grammar))
    quoted = quote_conditions(tuple(conditions), quote, unescaped)
    if isinstance(quoted, Lexeme) and quoted.intersected and not is_compilable(quoted):
        grammar.unenforced.update(list_string_keywords(node))
        return quote_conditions((first,), quote, unescaped)
    return quoted


def _is_counted_charset(expr: Expr) -> bool:
    if not (isinstance(expr, Repetition) and isinstance(expr.item, CharSet)):
        return False
    return max(expr.min_count, expr.max_count or 0) > 1


def _build_approximate_count(
    counted: Repetition, character: Alternation, quote: str, grammar: Grammar
) -> Expr:
    """Return a string's content and closing quote, with a count that restarts at each escape.

    xgrammar takes up to a second for each mask in a counted repetition of anything but a class.
    """
    verbatim = character.items[0]
    escape = build_choice(*character.items[1:])
    segment = build_repeat(verbatim, 0, counted.max_count)
    after_escape = RuleRef("counted-" + compute_digest(counted.max_count, character, quote))
    with_escape = build_sequence(segment, escape, after_escape)
    grammar.define_rule(after_escape, build_choice(build_sequence(segment, quote), with_escape))
    without_escape = build_sequence(
        build_repeat(verbatim, counted.min_count, counted.max_count), quote
    )
    return grammar.extract_rule(build_choice(without_escape, with_escape), "counted")


@functools.lru_cache(maxsize=256)
def quote_conditions(conditions: tuple[Expr, ...], quote: str, unescaped: str) -> Expr:
    """Return the lexeme for a quoted string whose content matches all of `conditions`."""
    escape = functools.partial(_escape_charset, quote=quote, unescaped=unescaped)
    quoted = [
        build_sequence(quote, regexes.map_charsets(expr, escape), quote) for expr in conditions
    ]
    return NOTHING if NOTHING in quoted else Lexeme(quoted[0], tuple(quoted[1:]))


def build_undeclared_key(
    conditions: list[Expr],
    allowed_characters: CharSet,
    declared_keys: Collection[str],
    grammar: Grammar,
    quote: str = "",
) -> Expr:
    """Return a non-empty key that matches `conditions` and is none of `declared_keys`."""

    def encode_charset(charset: CharSet) -> Expr:
        charset -= ~allowed_characters
        if not charset.ranges:
            return NOTHING
        return _escape_charset(charset, quote) if quote else charset

    encoded = [
        regexes.map_charsets(expr, encode_charset) for expr in conditions if expr != ANY_TEXT
    ]
    if NOTHING in encoded:
        return NOTHING
    if declared_keys and not grammar.is_lark:
        if not encoded:
            key_trie = _build_trie_complement(sorted(declared_keys), 0, encode_charset, grammar)
            return build_sequence(quote, key_trie, quote)
        grammar.unenforced.add("properties")  # GBNF cannot subtract keys from a pattern.
    encoded.append(build_repeat(encode_charset(ANY_CHAR), 1))
    body, *intersected = (build_sequence(quote, expr, quote) for expr in encoded)
    literals = [quote_literal(key, quote) if quote else key for key in declared_keys if key]
    key = Lexeme(body, tuple(intersected), (build_choice(*literals),) if literals else ())
    # An empty intersection would leave the model with no token after the separator.
    if intersected and grammar.is_lark and is_empty_lexeme(key):
        return NOTHING
    return key


def _build_trie_complement(
    keys: list[str], depth: int, encode_charset: Callable[[CharSet], Expr], grammar: Grammar
) -> Expr:
    """Return the suffixes of the keys that are not among `keys`, after a shared prefix.

    `keys` is sorted, and its members share their first `depth` characters. For ["ab"] the result
    is `[^a] .* | "a" ([^b] .* | "b" .+ | "")`.
    """
    longer_keys = [key for key in keys if len(key) > depth] if depth < _MAX_KEY_TRIE_DEPTH else []
    any_suffix = grammar.extract_rule(build_repeat(encode_charset(ANY_CHAR)), "key")
    diverging = encode_charset(~build_charset("".join(key[depth] for key in longer_keys)))
    # This is a separate, shared rule because xgrammar is slow to compile each wide class.
    alternatives = [grammar.extract_rule(build_sequence(diverging, any_suffix), "key")]
    for char, group in groupby(longer_keys, lambda key: key[depth]):
        suffixes = _build_trie_complement(list(group), depth + 1, encode_charset, grammar)
        alternatives.append(build_sequence(encode_charset(build_charset(char)), suffixes))
    is_prefix_undeclared = depth > 0 and len(keys[0]) > depth
    if is_prefix_undeclared:
        alternatives.append("")
    return grammar.extract_rule(build_choice(*alternatives), "key")
