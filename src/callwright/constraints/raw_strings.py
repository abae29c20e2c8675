"""Expressions for raw values, which have no quotes or escapes and run up to an end tag.

Every expression here includes the end tag. `padding` is the whitespace that the format writes
between a value and that tag.
"""

import re
from collections.abc import Iterable

from callwright.constraints import regexes
from callwright.constraints.expressions import (
    NOTHING,
    Expr,
    Grammar,
    Lexeme,
    build_choice,
    build_lexeme,
    build_sequence,
)
from callwright.constraints.free_text import (
    FreeText,
    TextMarker,
    build_free_text,
    build_text_containing,
    list_active_patterns,
)
from callwright.constraints.lark import is_compilable
from callwright.constraints.markup import (
    build_markup_expression,
    continues_pattern,
    split_at_tokens,
)
from callwright.constraints.strings import ANY_TEXT, build_content_conditions, list_string_keywords
from callwright.schema.nodes import StringNode

_MAX_LOOKAHEAD = 1024


def build_free_string(end_tag: TextMarker, grammar: Grammar) -> Expr:
    """Return any string."""
    return build_free_text(grammar, FreeText((end_tag,)))


def build_restricted_string(
    node: StringNode,
    end_tag: TextMarker,
    padding: str,
    grammar: Grammar,
    other_values: Expr = NOTHING,
    excluded_prefix: str = "",
) -> Expr | None:
    """Return a string that satisfies the keywords of `node`, or one of `other_values`.

    Returns None if the language can enforce none of those keywords. In Lark, the string cannot
    start with `excluded_prefix`.
    """
    conditions = build_content_conditions(node, grammar)
    if conditions == [ANY_TEXT]:
        return None
    ending = build_markup_expression(padding + end_tag.text, grammar.tokens)
    if NOTHING in conditions:
        return build_sequence(build_lexeme(other_values), ending)
    excluded = (build_sequence(excluded_prefix, ANY_TEXT),) if excluded_prefix else ()
    value = Lexeme(conditions[0], tuple(conditions[1:]), excluded)
    if grammar.is_lark:
        if is_compilable(_exclude_end_tag(value, end_tag)):
            return build_terminated_value(value, end_tag, padding, grammar, other_values)
    elif not _can_contain_character(value.body, end_tag.text.strip()[0]):
        # GBNF cannot exclude the end tag, so the pattern itself must not match it.
        return build_sequence(build_choice(value, other_values), ending)
    grammar.unenforced.update(list_string_keywords(node))
    return None


def build_terminated_value(
    value: Expr, end_tag: TextMarker, padding: str, grammar: Grammar, other_values: Expr = NOTHING
) -> Expr:
    """Return the regular expression `value`, restricted so that it cannot consume its end tag."""
    leading_text, *remaining = split_at_tokens(padding + end_tag.text, grammar.tokens)
    body = build_sequence(
        build_choice(_exclude_end_tag(value, end_tag), other_values), leading_text
    )
    return build_sequence(Lexeme(body, lazy=not remaining), *remaining)


def build_enum(members: Iterable[str], end_tag: TextMarker, padding: str, grammar: Grammar) -> Expr:
    """Return one of the strings `members`.

    A member shares a lexeme with the end tag, because a longer member may continue like that tag.
    """
    encodable = [member for member in members if can_encode_text(member, end_tag)]
    value = build_lexeme(build_choice(*encodable))
    leading_text, *remaining = split_at_tokens(padding + end_tag.text, grammar.tokens)
    tag = str(leading_text)
    # A lazy lexeme would stop at an earlier occurrence of the tag, inside the member.
    if any((member + tag).find(tag) < len(member) for member in encodable):
        return build_sequence(build_lexeme(build_sequence(value, leading_text)), *remaining)
    return append_end_tag(value, end_tag, padding, grammar)


def append_end_tag(value: Expr, end_tag: TextMarker, padding: str, grammar: Grammar) -> Expr:
    """Return the regular expression `value`, which cannot contain `end_tag`, and then that tag.

    The lexeme is lazy and includes the tag, like that of a free string. Otherwise llguidance would
    drop it wherever another branch of the schema allows a free string.
    """
    if value == NOTHING:
        return NOTHING
    leading_text, *remaining = split_at_tokens(padding + end_tag.text, grammar.tokens)
    if remaining or not grammar.is_lark:
        return build_sequence(build_lexeme(build_sequence(value, leading_text)), *remaining)
    return Lexeme(build_sequence(value, leading_text), lazy=True)


def can_encode_text(text: str, end_tag: TextMarker) -> bool:
    """Whether `text` can be a raw value, which requires that it contains no active `end_tag`."""
    for match in re.finditer(re.escape(end_tag.text.strip()), text):
        # The NUL prevents a match that is incomplete at the end of `text` from counting.
        suffix = text[match.start() : match.start() + _MAX_LOOKAHEAD] + "\0"
        if any(continues_pattern(atoms, 0, suffix) for atoms in list_active_patterns(end_tag)):
            return False
    return True


def _exclude_end_tag(value: Expr, end_tag: TextMarker) -> Lexeme:
    patterns = [*list_active_patterns(end_tag), *end_tag.variants]
    return Lexeme(value, excluded=(build_text_containing(patterns),))


def _can_contain_character(expr: Expr, char: str) -> bool:
    return regexes.map_charsets(expr, lambda charset: "" if char in charset else charset) != expr
