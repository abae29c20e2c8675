"""Prints rules in the subset of GBNF that both llama.cpp and xgrammar read."""

import functools
import re
from typing import override

from callwright.constraints.expressions import (
    MAX_TRACKED_ITEMS_GBNF,
    NOTHING,
    Alternation,
    AnyOrder,
    CharSet,
    Expr,
    Lexeme,
    Repetition,
    RuleRef,
    build_choice,
    build_optional,
    build_repeat,
    build_sequence,
    compute_digest,
    find_common_prefix,
    get_sequence_items,
)
from callwright.constraints.printer import Definitions, GrammarPrinter, get_class_ranges

START_RULE = "root"
_MAX_REPEAT_COUNT = 1000
_MAX_GROUP_LENGTH = 1000
_MAX_FACTORING_DEPTH = 32
_SHORT_ESCAPES = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
_STRING_SPECIAL_CHARACTER = re.compile(r'[^ -~]|["\\]')
_CLASS_SPECIAL_CHARACTER = re.compile(r'[^ -~]|["\\\]^\[-]')


class GbnfPrinter(GrammarPrinter):
    """Prints rules in forms that stay within llama.cpp's limits and are fast in xgrammar."""

    @override
    def define_rule(self, name: str, body: Expr) -> None:
        self.definitions |= _format_definition(name, body)

    @override
    def format_terms(self, expr: Expr) -> str:
        expr = self._convert_loops(expr)
        if not isinstance(expr, Repetition):
            return super().format_terms(expr)
        if max(expr.min_count, expr.max_count or 0) > 1:
            return super().format_terms(self._split_counted_repeat(expr))
        text = super().format_terms(expr)
        if isinstance(expr.item, CharSet | RuleRef | str):
            return text
        # llama.cpp limits the size of a repeated group, so a large one becomes a rule.
        if len(text) < _MAX_GROUP_LENGTH and not re.search(r"\{\d", text):
            return text
        item = self._extract_rule(expr.item)
        return super().format_terms(Repetition(item, expr.min_count, expr.max_count))

    @override
    def format_atom(self, expr: Expr) -> str:
        match expr:
            case str():
                return f'"{_STRING_SPECIAL_CHARACTER.sub(_escape_character, expr)}"'
            case CharSet():
                prefix, ranges = get_class_ranges(expr)
                return f"[{prefix}{''.join(_format_range(low, high) for low, high in ranges)}]"
            case Lexeme(body):
                return self._extract_rule(body).name
            case AnyOrder():
                expr = self._expand_any_order(expr)
        if expr == NOTHING:
            return r"[^\u0000-\U0010ffff]"
        return f"({self.format_alternatives(expr)})"

    def _split_counted_repeat(self, expr: Repetition) -> Expr:
        """llama.cpp copies a group for each repetition, and rejects or ignores a large count."""
        item = (
            expr.item if isinstance(expr.item, CharSet | RuleRef) else self._extract_rule(expr.item)
        )
        if max(expr.min_count, expr.max_count or 0) <= _MAX_REPEAT_COUNT:
            return Repetition(item, expr.min_count, expr.max_count)
        head = Repetition(item, min(expr.min_count, _MAX_REPEAT_COUNT), _MAX_REPEAT_COUNT)
        remaining_max = None if expr.max_count is None else expr.max_count - _MAX_REPEAT_COUNT
        return build_sequence(
            head, build_repeat(item, expr.min_count - head.min_count, remaining_max)
        )

    def _convert_loops(self, expr: Expr) -> Expr:
        """Rewrite `(a | b)* c` as the recursive rule `loop ::= a loop | b loop | c`.

        Otherwise xgrammar moves `a | b` to a rule, and retries every token at each mask.
        """
        reversed_suffix: list[Expr] = []
        for item in reversed(get_sequence_items(expr)):
            match item:
                case Repetition(Alternation(alternatives), 0 | 1 as min_count, None):
                    loop = RuleRef("loop-" + compute_digest(alternatives, reversed_suffix))
                    iteration = build_choice(
                        *(build_sequence(alternative, loop) for alternative in alternatives)
                    )
                    self.define_rule(
                        loop.name,
                        build_choice(iteration, build_sequence(*reversed(reversed_suffix))),
                    )
                    reversed_suffix = [self._extract_rule(iteration) if min_count else loop]
                case _:
                    reversed_suffix.append(item)
        return build_sequence(*reversed(reversed_suffix))

    def _extract_rule(self, expr: Expr) -> RuleRef:
        name = "part-" + compute_digest(expr)
        self.define_rule(name, expr)
        return RuleRef(name)

    def _expand_any_order(self, expr: AnyOrder) -> Expr:
        """Define one rule for each subset of the tracked items that has not been generated yet."""
        prefix = "pairs-" + compute_digest(expr)
        tracked = expr.items[:MAX_TRACKED_ITEMS_GBNF]
        untracked = expr.items[MAX_TRACKED_ITEMS_GBNF:]

        def build_continuation(subset: int) -> Expr:
            if not subset and not untracked:
                return ""
            return build_optional(build_sequence(expr.separator, RuleRef(f"{prefix}x{subset}")))

        repeatable = self._extract_rule(build_choice(*untracked)) if untracked else NOTHING
        all_items = (1 << len(tracked)) - 1
        for subset in range(0 if untracked else 1, all_items + 1):
            alternatives = [
                build_sequence(Lexeme(item), build_continuation(subset ^ (1 << bit)))
                for bit, item in enumerate(tracked)
                if subset & (1 << bit)
            ]
            alternatives.append(build_sequence(repeatable, build_continuation(subset)))
            self.define_rule(f"{prefix}x{subset}", build_choice(*alternatives))
        return RuleRef(f"{prefix}x{all_items}")


@functools.lru_cache(maxsize=1024)
def _format_definition(name: str, body: Expr) -> Definitions:
    printer = GbnfPrinter()
    if isinstance(body, Alternation):
        body = _factor_prefixes(body.items, depth=0)
    printed_body = printer.format_alternatives(body) or printer.format_atom(body)
    printer.definitions[name] = f"{name} ::= {printed_body}"
    return printer.definitions


def _factor_prefixes(alternatives: tuple[Expr, ...], depth: int) -> Expr:
    """Rewrite `"ab" | "ac"` as `"a" ("b" | "c")`: llama.cpp keeps a stack for each alternative."""
    groups: dict[Expr, list[tuple[Expr, ...]]] = {}
    for alternative in alternatives:
        items = get_sequence_items(alternative)
        first_symbol = items[0][:1] if isinstance(items[0], str) else items[0]
        groups.setdefault(first_symbol, []).append(items)
    if len(groups) == len(alternatives) or depth > _MAX_FACTORING_DEPTH:
        return build_choice(*alternatives)
    factored = []
    for group in groups.values():
        prefix = group[0][0]
        if isinstance(prefix, str):
            prefix = find_common_prefix([str(items[0]) for items in group])
            suffixes = [
                build_sequence(str(items[0]).removeprefix(prefix), *items[1:]) for items in group
            ]
        else:
            suffixes = [build_sequence(*items[1:]) for items in group]
        factored.append(
            build_sequence(prefix, _factor_prefixes(tuple(dict.fromkeys(suffixes)), depth + 1))
        )
    return build_choice(*factored)


def _format_range(low: int, high: int) -> str:
    endpoints = (low,) if low == high else (low, high)
    return "-".join(_CLASS_SPECIAL_CHARACTER.sub(_escape_character, chr(end)) for end in endpoints)


def _escape_character(match: re.Match[str]) -> str:
    if match[0] in _SHORT_ESCAPES:
        return _SHORT_ESCAPES[match[0]]
    code_point = ord(match[0])
    return f"\\u{code_point:04x}" if code_point < 0x10000 else f"\\U{code_point:08x}"
