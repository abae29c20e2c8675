"""Free text as a deterministic finite automaton, for grammar languages that have no lexer.

GBNF cannot say "any text that does not contain `</a>`", so this module applies the subset
construction. A state is the set of the forbidden patterns that are partly matched: after `x</` it
holds the remainder `a>`. Each state becomes a rule with one alternative for each transition, and a
character that would complete a pattern has no transition.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from callwright.constraints.expressions import (
    MAX_CODE_POINT,
    SPACE,
    CharSet,
    Expr,
    Grammar,
    Repetition,
    RuleRef,
    build_charset,
    build_choice,
    build_sequence,
    compute_digest,
    merge_ranges,
)
from callwright.constraints.markup import (
    AtomPattern,
    advance_position,
    build_markup_expression,
    get_epsilon_closure,
    split_at_tokens,
)

# The remainder of each partly matched pattern, and whether the text must diverge from that pattern
# before the turn can end.
type _State = frozenset[tuple[AtomPattern, bool]]


class TextAutomaton:
    """Builds text that contains no `forbidden` pattern, and ends at one of the `exits`.

    `exits` maps each marker to what follows it. If `may_end` is true, the turn can end instead.
    """

    def __init__(
        self,
        grammar: Grammar,
        namespace: str,
        exits: dict[str, Expr],
        forbidden: list[AtomPattern],
        may_end: bool,
    ) -> None:
        self._grammar = grammar
        self._namespace = namespace
        self._may_end = may_end
        self._exits = {
            marker: grammar.extract_rule(
                build_sequence(build_markup_expression(marker, grammar.tokens), continuation),
                "marker",
            )
            for marker, continuation in exits.items()
        }
        text_markers = [
            marker for marker in exits if len(split_at_tokens(marker, grammar.tokens)) == 1
        ]
        patterns = [*forbidden, *map(tuple, text_markers)]
        # These patterns can start at any position, so they are an implicit part of every state.
        self._unanchored: _State = frozenset((atoms, False) for atoms in patterns)
        self._literal_characters = _get_literal_characters(patterns)
        self._references: dict[_State, RuleRef] = {}
        self._queue: list[_State] = []

    def build_segment(self, prefixes: tuple[AtomPattern, ...], must_diverge: bool) -> Expr:
        """Return text that starts with none of `prefixes`, followed by an exit.

        If `must_diverge` is true, the turn cannot end while the text is the beginning of a prefix.
        """
        # Otherwise each state of a prefix would need a wide character class of its own.
        self._literal_characters |= _get_literal_characters(prefixes)
        initial_state = frozenset(
            (prefix[index:], must_diverge)
            for prefix in prefixes
            for index in get_epsilon_closure(prefix, 0)
        )
        entry = self._get_reference(initial_state)
        for state in self._queue:  # Defining a state appends its new successors to the queue.
            self._define_state(state)
        self._queue.clear()
        return entry

    def _get_reference(self, state: _State) -> RuleRef:
        if state not in self._references:
            # The name depends on the content, so that texts with the same markers share states.
            digest = compute_digest(self._namespace, sorted(map(compute_digest, state)))
            self._references[state] = RuleRef("text-" + digest)
            self._queue.append(state)
        return self._references[state]

    def _define_state(self, state: _State) -> None:
        alternatives = []
        for next_state, charset in self._compute_transitions(state).items():
            target = self._get_reference(next_state)
            if state and self._grammar.language == "structural_tag":
                alternatives.append(self._build_shared_transition(charset, target))
            else:
                alternatives.append(build_sequence(charset, target))
        for marker, exit_rule in self._exits.items():
            if _accepts_text(state, marker):
                alternatives.append(exit_rule)
        if self._may_end and not any(must_diverge for _, must_diverge in state):
            alternatives.append("")
        self._grammar.define_rule(self._references[state], build_choice(*alternatives))

    def _build_shared_transition(self, charset: CharSet, target: RuleRef) -> Expr:
        """Split a transition out of a partial match into rules that other states can share.

        xgrammar tries every token that a rule can start with, which takes 30 ms or more for a wide
        character class. Most characters lead back to the empty state, so all states share one rule
        for each literal character of the patterns, and two rules for all other characters.
        """
        literals = "".join(char for char in sorted(self._literal_characters) if char in charset)
        if len(literals) < 2:
            return build_sequence(charset, target)
        remaining = charset - build_charset(literals)
        subsets = [*map(build_charset, literals), remaining - SPACE, remaining - ~SPACE]
        transitions = [build_sequence(subset, target) for subset in subsets if subset.ranges]
        return build_choice(
            *(self._grammar.extract_rule(transition, "step") for transition in transitions)
        )

    def _compute_transitions(self, state: _State) -> dict[_State, CharSet]:
        """Return each successor of `state`, with the characters that lead to it."""
        state |= self._unanchored
        # All characters between two adjacent boundaries have the same successor.
        boundaries = {0, MAX_CODE_POINT + 1}
        for (atom, *_), _ in state:
            item = atom.item if isinstance(atom, Repetition) else atom
            charset = item if isinstance(item, CharSet) else build_charset(str(item))
            for low, high in charset.ranges:
                boundaries |= {low, high + 1}
        ranges_by_state = defaultdict(list)
        for start, end in pairwise(sorted(boundaries)):
            next_state = _advance_state(state, chr(start))
            if next_state is not None:
                ranges_by_state[next_state].append((start, end - 1))
        return {next_state: merge_ranges(ranges) for next_state, ranges in ranges_by_state.items()}


def _get_literal_characters(patterns: Iterable[AtomPattern]) -> set[str]:
    return {atom for atoms in patterns for atom in atoms if isinstance(atom, str)}


def _accepts_text(state: _State, text: str) -> bool:
    """Whether `text` can follow, because it diverges from every pattern in `state`."""
    for char in text:
        next_state = _advance_state(state, char)
        if next_state is None:
            return False
        state = next_state
    return not state  # The next segment would not know about a pattern that is still matching.


def _advance_state(state: _State, char: str) -> _State | None:
    """Return the state after `char`, or None if `char` completes a pattern."""
    next_state = frozenset(
        (atoms[index:], must_diverge)
        for atoms, must_diverge in state
        for index in advance_position(atoms, 0, char)
    )
    return next_state if all(remainder for remainder, _ in next_state) else None
