"""Free text that runs up to a marker and may quote it: content, reasoning and raw values.

A marker such as `<tool_call>` is active only if certain text follows it, here `{`. Otherwise the
model is only quoting it, as in "use <tool_call> tags". So the grammar splits the text at every
occurrence of a marker, and then offers two alternatives: the marker's continuation (the call), or
more text that does not start like that continuation.

Each segment between markers is one lexeme in Lark, and a finite automaton in GBNF.
"""

import functools

from msgspec import Struct

from callwright.constraints.expressions import (
    ANY_CHAR,
    NOTHING,
    SPACE,
    Expr,
    Grammar,
    Language,
    LarkSource,
    Lexeme,
    RuleRef,
    SpecialTokenTable,
    build_charset,
    build_choice,
    build_optional,
    build_repeat,
    build_sequence,
    compute_digest,
)
from callwright.constraints.markup import (
    SPACES,
    WILDCARD,
    AtomPattern,
    build_markup_pattern,
    continues_pattern,
    split_at_tokens,
)
from callwright.constraints.text_automaton import TextAutomaton

ANY_LOOKAHEAD: tuple[AtomPattern, ...] = ((),)  # the empty pattern matches before any text
# A character that does not normally follow a word.
WORD_CONTINUATION: AtomPattern = (~build_charset(" .,:;!?)`'"),)
LINE_BREAK: AtomPattern = ("\n",)
WHITESPACE_LEXEME = Lexeme(build_repeat(SPACE, 1))
OPTIONAL_SHORT_WHITESPACE = build_optional(Lexeme(build_repeat(build_charset(" \n"), 1, 4)))
# Any bytes, including invalid UTF-8. It ends an excluded pattern, so that llguidance sees at once
# that no continuation remains. With WILDCARD, it searches all states of the lexeme to prove that.
_ANY_BYTES = LarkSource(r"(~/[^\s\S]/)")
_TEXT_WITHOUT_LEADING_SPACE = build_sequence(ANY_CHAR - SPACE, WILDCARD)


class TextMarker(Struct, frozen=True):
    """A string that has a meaning to the parser when it occurs in free text."""

    text: str
    # What follows the active marker. It is NOTHING if the marker must not be active here.
    continuation: Expr = NOTHING
    # The marker is active only if one of these follows it.
    lookaheads: tuple[AtomPattern, ...] = ANY_LOOKAHEAD
    quotable_as_token: bool = True  # Whether it can be quoted if it contains a special token.
    # Damaged markup that the parser would repair to this marker. The text must not contain it.
    variants: tuple[AtomPattern, ...] = ()


class FreeText(Struct, frozen=True, cache_hash=True):
    """The description of one run of free text."""

    markers: tuple[TextMarker, ...]
    may_end: bool = False  # whether the turn may end in this text
    forbidden_prefixes: tuple[AtomPattern, ...] = ()  # the text must not start with any of these
    # Whether the text follows a marker that those prefixes would activate. If so, the turn cannot
    # end while the text is still the beginning of one of them.
    after_marker: bool = False


def build_free_text(grammar: Grammar, text: FreeText) -> Expr:
    """Add the rules for `text` to `grammar`, and return the expression that matches it."""
    entry, rules = _build_rules(text, grammar.language, grammar.tokens)
    grammar.rules |= rules
    return entry


def list_active_patterns(marker: TextMarker) -> list[AtomPattern]:
    """Return the patterns of the text that the parser reads as an active `marker`."""
    atoms = _strip_leading_spaces(build_markup_pattern(marker.text.strip()))
    return [atoms + lookahead for lookahead in marker.lookaheads]


def build_text_containing(patterns: list[AtomPattern]) -> Expr:
    """Return an expression for any text that contains one of `patterns`."""
    return build_sequence(
        WILDCARD, build_choice(*(build_sequence(*atoms) for atoms in patterns)), _ANY_BYTES
    )


def _strip_leading_spaces(atoms: AtomPattern) -> AtomPattern:
    return atoms[1:] if atoms[0] == SPACES else atoms


@functools.lru_cache(maxsize=256)
def _build_rules(
    text: FreeText, language: Language, tokens: SpecialTokenTable
) -> tuple[Expr, dict[str, Expr]]:
    grammar = Grammar(language, tokens)
    namespace = compute_digest(text.markers, text.may_end)
    exits: dict[str, Expr] = {}  # each marker that can end a segment, and what follows it
    forbidden: list[AtomPattern] = []  # what a segment must not contain
    quotable_markers: dict[RuleRef, TextMarker] = {}
    for marker in text.markers:
        has_special_token = len(split_at_tokens(marker.text, tokens)) > 1
        is_always_active = () in marker.lookaheads
        if not is_always_active and (marker.quotable_as_token or not has_special_token):
            reference = RuleRef("after-" + compute_digest(namespace, marker.text))
            exits[marker.text] = reference
            quotable_markers[reference] = marker
        elif marker.continuation != NOTHING:
            exits[marker.text] = marker.continuation
        # A segment ends at the text of any other marker, so it cannot contain that text anyway.
        if has_special_token or marker.text not in exits or not is_always_active:
            forbidden += list_active_patterns(marker)
        forbidden += marker.variants
    builder: _LexemeBuilder | TextAutomaton
    if grammar.is_lark:
        builder = _LexemeBuilder(grammar, exits, forbidden, text.may_end)
    else:
        builder = TextAutomaton(grammar, namespace, exits, forbidden, text.may_end)
    for reference, marker in quotable_markers.items():
        more_text = builder.build_segment(marker.lookaheads, must_diverge=True)
        end_of_turn = "" if text.may_end else NOTHING
        grammar.define_rule(reference, build_choice(marker.continuation, more_text, end_of_turn))
    return builder.build_segment(
        text.forbidden_prefixes, must_diverge=text.after_marker
    ), grammar.rules


class _LexemeBuilder:
    """Builds each segment of text as one lexeme, which keeps llguidance's masks fast."""

    def __init__(
        self, grammar: Grammar, exits: dict[str, Expr], forbidden: list[AtomPattern], may_end: bool
    ) -> None:
        self._grammar = grammar
        self._exits = exits
        self._excluded = (build_text_containing(forbidden),) if forbidden else ()
        self._may_end = may_end

    def build_segment(self, prefixes: tuple[AtomPattern, ...], must_diverge: bool) -> Expr:
        """Return text that starts with none of `prefixes`, followed by an exit.

        If `must_diverge` is true, the turn cannot end while the text is the beginning of a prefix.
        """
        if not prefixes:
            return self._build_exits(build_repeat(ANY_CHAR, 1), (), must_diverge)
        # Leading whitespace is a separate lexeme, so that a marker's continuation can follow it.
        excluded_whitespace = tuple(
            build_sequence(*prefix, WILDCARD)
            for prefix in (WORD_CONTINUATION, LINE_BREAK)
            if prefix in prefixes
        )
        whitespace = Lexeme(WHITESPACE_LEXEME.body, excluded=excluded_whitespace)
        body = _TEXT_WITHOUT_LEADING_SPACE
        prefixes_after_space = tuple(prefix[1:] for prefix in prefixes if prefix[0] == SPACES)
        indented = build_sequence(
            whitespace, self._build_exits(body, prefixes_after_space, must_diverge)
        )
        stripped_prefixes = tuple(map(_strip_leading_spaces, prefixes))
        return build_choice(self._build_exits(body, stripped_prefixes, must_diverge), indented)

    def _build_exits(
        self, body: Expr, prefixes: tuple[AtomPattern, ...], must_diverge: bool
    ) -> Expr:
        """Return one alternative for each way in which the text `body` can end."""
        excluded: tuple[Expr, ...] = self._excluded
        if prefixes:
            excluded += (
                build_sequence(
                    build_choice(*(build_sequence(*prefix) for prefix in prefixes)), _ANY_BYTES
                ),
            )
        alternatives = [
            build_sequence(
                self._build_text_through_marker(body, excluded, prefixes, marker), continuation
            )
            for marker, continuation in self._exits.items()
        ]
        if self._may_end and must_diverge and prefixes:
            partial_matches = build_choice(*map(_build_partial_matches, prefixes))
            alternatives.append(Lexeme(body, excluded=(*excluded, partial_matches)))
        elif self._may_end:
            alternatives.append(build_optional(Lexeme(body, excluded=excluded)))
        return self._grammar.extract_rule(build_choice(*alternatives), "text")

    def _build_text_through_marker(
        self, body: Expr, excluded: tuple[Expr, ...], prefixes: tuple[AtomPattern, ...], marker: str
    ) -> Expr:
        # The text must not be the beginning of a forbidden prefix that the marker would continue.
        beginnings = [
            build_sequence(*prefix[:index])
            for prefix in prefixes
            for index in range(len(prefix))
            if continues_pattern(prefix, index, marker)
        ]
        if nonempty_beginnings := [beginning for beginning in beginnings if beginning]:
            excluded = (*excluded, build_choice(*nonempty_beginnings))
        text: Expr = Lexeme(body, excluded=excluded)
        if "" not in beginnings:
            text = build_optional(text)
        # The marker stays outside the intersection, where llguidance would need a long search to
        # find a path to it.
        leading_text, *remaining = split_at_tokens(marker, self._grammar.tokens)
        if leading_text:
            text = Lexeme(build_sequence(text, leading_text), lazy=not remaining)
        return build_sequence(text, *remaining)


def _build_partial_matches(atoms: AtomPattern) -> Expr:
    """Return an expression for every prefix of the pattern, such as `(a(bc?)?)?` for `abc`."""
    suffix: Expr = ""
    for atom in reversed(atoms):
        suffix = build_optional(build_sequence(atom, suffix))
    return suffix
