"""The base of the Lark and GBNF printers, which share their syntax for operators."""

from abc import ABC, abstractmethod

from callwright.constraints.expressions import (
    MAX_CODE_POINT,
    CharSet,
    Concatenation,
    Expr,
    Repetition,
    RuleRef,
    TokenRef,
    get_alternatives,
)

type Definitions = dict[str, str]  # printed rules by name, so that merging removes duplicates

_SURROGATES = range(0xD800, 0xE000)
_QUANTIFIERS: dict[tuple[int, int | None], str] = {(0, None): "*", (1, None): "+", (0, 1): "?"}


def format_quantifier(expr: Repetition) -> str:
    if symbol := _QUANTIFIERS.get((expr.min_count, expr.max_count)):
        return symbol
    max_count = "" if expr.max_count is None else expr.max_count
    return f"{{{expr.min_count},{max_count}}}"


def get_class_ranges(charset: CharSet) -> tuple[str, list[tuple[int, int]]]:
    """Return the prefix ("^" or "") and the ranges of the character class for `charset`.

    A set that includes the last code point is negated. The list of ranges is never empty.
    """
    complement = (~charset).ranges
    is_negated = bool(complement) and charset.ranges[-1][1] == MAX_CODE_POINT
    ranges = []
    for low, high in complement if is_negated else charset.ranges:
        # Surrogates are not characters, so no range may start or end on one.
        if low in _SURROGATES:
            low = _SURROGATES.stop
        if high in _SURROGATES:
            high = _SURROGATES.start - 1
        if low <= high:
            ranges.append((low, high))
    if not ranges:
        return "", [(0, MAX_CODE_POINT)]
    return "^" if is_negated else "", ranges


class GrammarPrinter(ABC):
    """Collects the printed definitions of rules."""

    def __init__(self) -> None:
        self.definitions: Definitions = {}

    @abstractmethod
    def define_rule(self, name: str, body: Expr) -> None:
        """Add the definition of rule `name`, and of the auxiliary rules that `body` needs."""

    @abstractmethod
    def format_atom(self, expr: Expr) -> str:
        """Format `expr` as a single term, to which a quantifier can be appended."""

    def format_alternatives(self, expr: Expr) -> str:
        return " | ".join(map(self.format_terms, get_alternatives(expr)))

    def format_terms(self, expr: Expr) -> str:
        """Format `expr` as a sequence of terms."""
        if isinstance(expr, Concatenation):
            return " ".join(map(self.format_terms, expr.items))
        if isinstance(expr, RuleRef):
            return expr.name
        if isinstance(expr, Repetition):
            if isinstance(expr.item, (Concatenation, Repetition)):
                return self.format_atom(expr.item) + format_quantifier(expr)
            return self.format_terms(expr.item) + format_quantifier(expr)
        if isinstance(expr, TokenRef):
            return f"<[{expr.id}]>"
        return self.format_atom(expr)
