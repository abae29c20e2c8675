"""Prints rules in llguidance's Lark dialect."""

import functools
import json
import re
from collections import Counter
from typing import override

from callwright.constraints.expressions import (
    ANY_CHAR,
    MAX_TRACKED_ITEMS_LARK,
    NOTHING,
    SPACE,
    Alternation,
    AnyOrder,
    CharSet,
    Concatenation,
    Expr,
    LarkSource,
    Lexeme,
    Repetition,
    build_choice,
    compute_digest,
)
from callwright.constraints.printer import (
    Definitions,
    GrammarPrinter,
    format_quantifier,
    get_class_ranges,
)
from callwright.schema.custom_grammars import get_byte_tokenizer, is_cheap_to_compile

START_RULE = "start"
# llguidance follows all forced bytes in one step, and fails past 50,000 parser items in a step.
MAX_FORCED_LENGTH = 8192
NO_FORCING: Definitions = {"%llguidance": '%llguidance {"no_forcing": true}'}
_SHORTHAND_CLASSES = {ANY_CHAR: "(?s:.)", SPACE: r"[\s\x1c-\x1f]", ~SPACE: r"[^\s\x1c-\x1f]"}
_RULE_NAME = re.compile(r"([a-zA-Z]+)-[0-9a-fA-F]{14}\w*")
_REGEX_SPECIAL_CHARACTER = re.compile(r"[^a-zA-Z0-9_ \"',:;=@!%<>`]")
_STRING_ENCODER = json.JSONEncoder(ensure_ascii=False)


class LarkPrinter(GrammarPrinter):
    """Prints each lexeme as a terminal, and everything else as parser rules."""

    @override
    def define_rule(self, name: str, body: Expr) -> None:
        printed_body = self.format_alternatives(body) or self.format_atom(body)
        self.definitions[name] = f"{name}: {printed_body}"

    @override
    def format_atom(self, expr: Expr) -> str:
        match expr:
            case str():
                return _STRING_ENCODER.encode(expr).replace("\x7f", "\\u007f")
            case Lexeme():
                name, definitions = _define_terminal(expr)
                self.definitions |= definitions
                return name
            case LarkSource(source):
                name = "custom-" + compute_digest(source)
                self.definitions[name] = f"{name}: {source}"
                return name
            case AnyOrder():
                return self._format_any_order(expr)
        if expr == NOTHING:
            return f"/{_format_regex(expr)}/"
        return f"({self.format_alternatives(expr)})"

    def _format_any_order(self, expr: AnyOrder) -> str:
        """Define a parametric rule, whose parameter has one bit for each item already generated."""
        name = "pairs-" + compute_digest(expr)
        tracked = expr.items[:MAX_TRACKED_ITEMS_LARK]
        untracked = expr.items[MAX_TRACKED_ITEMS_LARK:]
        alternatives = []
        for bit, item in enumerate(tracked):
            self.define_rule(f"{name}i{bit}", item)
            alternatives.append(f"{name}i{bit} {name}m::set_bit({bit}) %if bit_clear({bit})")
        continuation = f"{self.format_terms(expr.separator)} {name}::_"
        if untracked:
            self.define_rule(f"{name}u", build_choice(*untracked))
            alternatives.append(f"{name}u {name}m::_")
        else:
            continuation += f" %if not(is_ones([0:{len(tracked)}]))"
        item_rule = f"{name}::_: {' | '.join(alternatives)}"
        continuation_rule = f'{name}m::_: "" | {continuation}'
        self.definitions[name] = f"{item_rule}\n{continuation_rule}"
        return f"({name}::0)"


def readable(grammar: str) -> str:
    """Return an equivalent Lark grammar with its start rule first, and numbers for digests."""
    lines = grammar.rstrip("\n").split("\n")
    # A custom tool's nested grammar has a start rule too, which comes after the outer one.
    start_index = [line.startswith(START_RULE + ":") for line in lines].index(True)
    lines.insert(0, lines.pop(start_index))
    prefix_counts: Counter[str] = Counter()
    new_names = {}
    for match in filter(None, map(_RULE_NAME.match, lines)):
        prefix = match[1]
        prefix_counts[prefix] += 1
        new_names[match[0]] = f"{prefix}{prefix_counts[prefix]}"
    return _RULE_NAME.sub(lambda match: new_names.get(match[0], match[0]), "\n".join(lines)) + "\n"


@functools.lru_cache(maxsize=256)
def is_compilable(expr: Lexeme | LarkSource) -> bool:
    """Whether llguidance accepts `expr`. It rejects an intersection that is costly to search."""
    return is_cheap_to_compile(_format_start_rule(expr))


def is_empty_lexeme(expr: Expr) -> bool:
    """Whether llguidance can quickly show that no text matches the intersection `expr`."""
    from llguidance import LLMatcher

    if not (isinstance(expr, Lexeme) and is_compilable(expr)):
        return False
    grammar = _format_start_rule(expr, NO_FORCING)
    matcher = LLMatcher(get_byte_tokenizer(), grammar, log_level=0)
    matcher.compute_logit_bias()
    return matcher.get_error().startswith("NoExtension")


def _format_start_rule(expr: Expr, options: Definitions | None = None) -> str:
    printer = LarkPrinter()
    printer.define_rule(START_RULE, expr)
    return "\n".join((printer.definitions | (options or {})).values())


@functools.lru_cache(maxsize=512)
def _define_terminal(lexeme: Lexeme) -> tuple[str, Definitions]:
    """Return the name that refers to `lexeme`, and the definitions that it needs."""
    definitions: Definitions = {}

    def format_term(expr: Expr) -> str:
        if isinstance(expr, LarkSource):
            return expr.source
        if isinstance(expr, Lexeme):
            name, nested_definitions = _define_terminal(expr)
            definitions.update(nested_definitions)
            return name
        if not _contains_terminal(expr):
            return f"/{_format_regex(expr)}/" if expr != "" else '""'
        if isinstance(expr, Repetition):
            return format_term(expr.item) + format_quantifier(expr)
        assert isinstance(expr, Concatenation | Alternation)
        separator = " " if isinstance(expr, Concatenation) else " | "
        return f"({separator.join(map(format_term, expr.items))})"

    terms = [format_term(expr) for expr in (lexeme.body, *lexeme.intersected)]
    terms += ["~" + format_term(expr) for expr in lexeme.excluded]
    body = " & ".join(terms)
    digest = compute_digest(body)
    terminal_name = "TEXT-" + digest.upper()
    definitions[terminal_name] = f"{terminal_name}: {body}"
    if not lexeme.lazy:
        return terminal_name, definitions
    rule_name = "until-" + digest
    definitions[rule_name] = f"{rule_name}[lazy]: {terminal_name}"
    return rule_name, definitions


def _contains_terminal(expr: Expr) -> bool:
    """Whether `expr` contains a lexeme or Lark source, which a regex literal cannot contain."""
    if isinstance(expr, (Concatenation, Alternation)):
        return any(map(_contains_terminal, expr.items))
    if isinstance(expr, Repetition):
        return _contains_terminal(expr.item)
    return isinstance(expr, (Lexeme, LarkSource))


def _escape_character(match: re.Match[str]) -> str:
    char = match[0]
    return "\\" + char if "!" < char <= "~" else f"\\x{{{ord(char):x}}}"


def _escape_regex(text: str) -> str:
    return _REGEX_SPECIAL_CHARACTER.sub(_escape_character, text)


def _format_range(low: int, high: int) -> str:
    if low == high:
        return _escape_regex(chr(low))
    return f"{_escape_regex(chr(low))}-{_escape_regex(chr(high))}"


def _format_regex(expr: Expr) -> str:
    match expr:
        case str():
            return _escape_regex(expr)
        case CharSet() if expr in _SHORTHAND_CLASSES:
            return _SHORTHAND_CLASSES[expr]
        case CharSet(((low, high),)) if low == high:
            return _escape_regex(chr(low))
        case CharSet():
            prefix, ranges = get_class_ranges(expr)
            return f"[{prefix}{''.join(_format_range(low, high) for low, high in ranges)}]"
        case Concatenation(items):
            return "".join(map(_format_regex, items))
        case Repetition(item):
            regex = _format_regex(item)
            if not isinstance(item, (CharSet, Alternation)):
                regex = f"({regex})"
            return regex + format_quantifier(expr)
        case Alternation(items) if items:
            return f"({'|'.join(map(_format_regex, items))})"
    return r"[^\s\S]"
