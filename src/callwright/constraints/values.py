"""Builds rules from schema nodes, for the notations with brackets: JSON, Python and Gemma's."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, override

from callwright.constraints import raw_strings, strings
from callwright.constraints.expressions import (
    ANY_CHAR,
    ASCII,
    MAX_INLINE_ITEMS,
    NOTHING,
    SPACE,
    WORD,
    AnyOrder,
    CharSet,
    Expr,
    Grammar,
    Lexeme,
    RuleRef,
    build_charset,
    build_choice,
    build_lexeme,
    build_optional,
    build_repeat,
    build_sequence,
    compute_digest,
)
from callwright.constraints.free_text import TextMarker
from callwright.constraints.markup import build_markup_expression
from callwright.constraints.numbers import build_number
from callwright.schema import SchemaError
from callwright.schema.nodes import (
    BUILT_IN_UNIONS,
    CONTAINER_NODES,
    ArrayNode,
    ConstantNode,
    NumberNode,
    ObjectNode,
    SchemaGraph,
    SchemaNode,
    StringNode,
    UnionId,
    list_string_constants,
)

UNQUOTED_KEY_CHARACTER = WORD | (~ASCII - SPACE) | build_charset("-./$@")
# Omitting one character disables \u escapes, with which a declared key could pass as undeclared.
_QUOTED_KEY_CHARACTER = ANY_CHAR - build_charset("\x00")
_UNQUOTED_MARKED_KEY = re.compile(r"[\w$@.-](?:[^:\n]{0,254}[^:\s])?")
# A key such as `Which port?`. It has no character that could belong to a value or to a tag. It does
# not end in a space, which the parser strips, and a comma without a space would separate members.
_PHRASE_PUNCTUATION = build_charset("!#%&'()*+;?^`|~")
_PHRASE_CHARACTER = UNQUOTED_KEY_CHARACTER | _PHRASE_PUNCTUATION
_PHRASE_SPACE = build_choice(" ", ", ")
_PHRASE_END = build_sequence(
    build_repeat(build_choice(_PHRASE_CHARACTER, _PHRASE_SPACE)), _PHRASE_CHARACTER
)
_PHRASE_KEY = build_sequence(
    build_repeat(UNQUOTED_KEY_CHARACTER, 1),
    build_choice(
        build_sequence(_PHRASE_PUNCTUATION, build_optional(_PHRASE_END)),
        build_sequence(_PHRASE_SPACE, _PHRASE_END),
    ),
)

type PairBuilder = Callable[[Expr, UnionId], Expr]  # takes an encoded key and the value's union
type UndeclaredKeyBuilder = Callable[[StringNode, Collection[str]], Expr]  # and the declared keys


class JsonValueBuilder:
    """Builds JSON with one space after each comma and colon, so that all punctuation is forced.

    Subclasses override the class attributes and the methods for strings and keys. `namespace`
    distinguishes this schema's rules from those of other schemas.
    """

    rule_prefix = "value"
    comma: Expr = ", "
    colon: Expr = ": "
    quotes = '"'
    unescaped = ""  # the control characters that a string may contain without an escape
    literals: ClassVar[Mapping[str, str]] = {}  # replacements for true, false and null

    def __init__(self, graph: SchemaGraph, grammar: Grammar, namespace: str) -> None:
        self.unions = graph.unions
        self.grammar = grammar
        self._namespace = namespace
        self._references: dict[tuple[str, UnionId], RuleRef] = {}
        self._deferred: list[tuple[RuleRef, Callable[[], Expr]]] = []

    def defer_rule(self, union_id: UnionId, prefix: str, build_body: Callable[[], Expr]) -> RuleRef:
        """Return a reference to a rule that `define_deferred_rules` will define.

        Deferring the body lets a recursive schema be built without recursion.
        """
        reference = self._references.get((prefix, union_id))
        if reference is None:
            # All schemas share the rules of the built-in unions.
            namespace = "" if union_id < len(BUILT_IN_UNIONS) else self._namespace
            reference = RuleRef(f"{prefix}-{compute_digest(union_id, namespace)}")
            self._references[prefix, union_id] = reference
            self._deferred.append((reference, build_body))
        return reference

    def define_deferred_rules(self) -> None:
        for reference, build_body in self._deferred:  # Building a body may append to this list.
            body = build_body()
            if body == NOTHING:  # A model that reached this rule would have no valid token.
                raise SchemaError(
                    "no value that the model's format can encode satisfies the pattern, "
                    "length or size of one of its subschemas"
                )
            self.grammar.define_rule(reference, body)

    def build_value(self, union_id: UnionId) -> Expr:
        """Return a single scalar inline, and any other union as a reference to its rule."""
        union = self.unions[union_id]
        if len(union) == 1 and not isinstance(union[0], CONTAINER_NODES):
            return self.build_union(union)
        return self.defer_rule(union_id, self.rule_prefix, lambda: self.build_union(union))

    def build_union(self, union: Sequence[SchemaNode]) -> Expr:
        alternatives = []
        if members := list_string_constants(union):
            alternatives.append(self.build_string_enum(members))
        alternatives.append(build_lexeme(self.build_scalars(union)))
        for node in union:
            if isinstance(node, StringNode):
                alternatives.append(self.build_string(node))
            elif isinstance(node, ArrayNode):
                items = self.build_items(node, self.build_value, self.comma)
                alternatives.append(build_sequence("[", items, "]"))
            elif isinstance(node, ObjectNode):
                properties = self.build_properties(
                    node, self._build_pair, self.comma, self.build_key, self.build_undeclared_key
                )
                alternatives.append(build_sequence("{", properties, "}"))
        return build_choice(*alternatives)

    def build_scalars(self, union: Iterable[SchemaNode]) -> Expr:
        """Return the numbers, booleans and null of `union`."""
        alternatives = []
        for node in union:
            if isinstance(node, NumberNode):
                alternatives.append(build_number(node, self.grammar))
            elif isinstance(node, ConstantNode) and not node.is_string:
                alternatives.append(self.literals.get(node.json, node.json))
        return build_choice(*alternatives)

    def build_string_enum(self, members: list[str]) -> Expr:
        quoted = [strings.quote_literal(text, quote) for quote in self.quotes for text in members]
        return build_lexeme(build_choice(*quoted))

    def build_string(self, node: StringNode) -> Expr:
        alternatives = [
            strings.build_quoted_string(node, quote, self.unescaped, self.grammar)
            for quote in self.quotes
        ]
        return build_choice(*alternatives)

    def build_key(self, key: str) -> Expr:
        return self.build_string_enum([key])

    def build_undeclared_key(self, node: StringNode, declared_keys: Collection[str]) -> Expr:
        conditions = strings.build_content_conditions(node, self.grammar)
        alternatives = [
            strings.build_undeclared_key(
                conditions, _QUOTED_KEY_CHARACTER, declared_keys, self.grammar, quote
            )
            for quote in self.quotes
        ]
        return build_choice(*alternatives)

    def build_unquoted_key(
        self,
        node: StringNode,
        declared_keys: Collection[str],
        characters: CharSet = UNQUOTED_KEY_CHARACTER,
    ) -> Expr:
        """Return an undeclared key without quotes, which consists of `characters`."""
        conditions = strings.build_content_conditions(node, self.grammar)
        return strings.build_undeclared_key(conditions, characters, declared_keys, self.grammar)

    def _build_pair(self, key: Expr, value_id: UnionId) -> Expr:
        return build_sequence(key, self.colon, self.build_value(value_id))

    def build_items(
        self, node: ArrayNode, build_item: Callable[[UnionId], Expr], separator: Expr
    ) -> Expr:
        """Return the items of an array, with `separator` between them."""
        grammar = self.grammar
        min_count, max_count = grammar.limit_counts(node.min_items, node.max_items, "Items")
        if node.unique_items and max_count not in (0, 1):
            members = self._list_set_members(node, min_count, max_count)
            if members and separator:
                return build_repeat(AnyOrder(members, separator), min_count, 1)
            grammar.unenforced.add("uniqueItems")
        leading_ids = node.prefix_items
        suffix: Expr = ""
        if node.items is not None:
            leading_ids = leading_ids or (node.items,)  # The first item has no separator.
            next_item = grammar.extract_rule(
                build_sequence(separator, build_item(node.items)), "item"
            )
            remaining_max = max_count - len(leading_ids) if max_count else max_count
            suffix = build_repeat(next_item, max(min_count - len(leading_ids), 0), remaining_max)
        distinct_ids = dict.fromkeys(reversed(leading_ids))
        items_by_id = {union_id: build_item(union_id) for union_id in distinct_ids}
        terms = [
            build_sequence(separator if index else "", items_by_id[union_id])
            for index, union_id in enumerate(leading_ids)
        ]
        # Optional items nest, as in `a (, b (, c)?)?`.
        for term in reversed(terms[min_count:]):
            suffix = build_optional(grammar.extract_rule(build_sequence(term, suffix), "items"))
        required = terms[:min_count]
        while len(required) > MAX_INLINE_ITEMS:
            chunk = build_sequence(*required[-MAX_INLINE_ITEMS:], suffix)
            suffix = grammar.extract_long_sequence(chunk)
            del required[-MAX_INLINE_ITEMS:]
        return grammar.extract_long_sequence(build_sequence(*required, suffix))

    def _list_set_members(
        self, node: ArrayNode, min_count: int, max_count: int | None
    ) -> tuple[Expr, ...]:
        """Return the enum members of the items if `AnyOrder` expresses the array exactly."""
        if node.items is None or node.prefix_items or min_count > 1:
            return ()
        union = self.unions[node.items]
        if len(union) > self.grammar.max_tracked_items:
            return ()
        if max_count is not None and max_count < len(union):
            return ()
        if not all(isinstance(member, ConstantNode) for member in union):
            return ()
        return tuple(self.build_union([member]) for member in union)

    def build_properties(
        self,
        node: ObjectNode,
        build_pair: PairBuilder,
        separator: Expr,
        build_key: Callable[[str], Expr],
        build_undeclared_key: UndeclaredKeyBuilder,
    ) -> Expr:
        """Return the key-value pairs of an object, with `separator` between them."""
        grammar = self.grammar
        pairs: list[tuple[Expr, bool]] = []  # each pair, and whether it is required
        required_count = 0
        for prop in node.properties:
            pair = build_pair(build_key(prop.key), prop.value)
            if prop.required or pair != NOTHING:
                pairs.append((pair, prop.required))
                required_count += prop.required
        if not node.ordered and len(pairs) > required_count + 1:
            optional_pairs = tuple(pair for pair, _ in pairs[required_count:])
            pairs[required_count:] = [(AnyOrder(optional_pairs, separator), False)]
        undeclared: Expr = NOTHING
        if node.additional_properties:
            alternatives = self._iterate_undeclared_pairs(node, build_pair, build_undeclared_key)
            undeclared = grammar.extract_rule(build_choice(*alternatives), "pair")
        min_count, max_count = grammar.limit_counts(
            node.min_properties, node.max_properties, "Properties"
        )
        if pairs:  # Properties are counted only in an object that declares none.
            if min_count > max(required_count, 1):
                grammar.unenforced.add("minProperties")
            if max_count is not None and (max_count < len(pairs) or undeclared != NOTHING):
                grammar.unenforced.add("maxProperties")
            min_count = min(min_count, 1)
            max_count = None
        if undeclared != NOTHING and max_count != 0:
            next_pair = grammar.extract_rule(build_sequence(separator, undeclared), "pair")
            remaining_max = None if max_count is None else max_count - 1
            remaining = build_repeat(next_pair, max(min_count - 1, 0), remaining_max)
            pairs.append((build_sequence(undeclared, remaining), False))
        return self._join_pairs(pairs, separator, allows_empty=min_count == 0)

    def _join_pairs(
        self, pairs: list[tuple[Expr, bool]], separator: Expr, allows_empty: bool
    ) -> Expr:
        """Join `pairs` in order, with one alternative for each pair that can come first.

        If only `b` is required, `a`, `b` and `c` give `a , b (, c)? | b (, c)?`.
        """
        grammar = self.grammar
        suffix: Expr = ""
        alternatives: list[Expr] = [""] if allows_empty else []
        for pair, is_required in reversed(pairs):
            if is_required:
                alternatives = [build_sequence(pair, suffix)]
                suffix = build_sequence(separator, pair, suffix)
            else:
                pair = grammar.extract_rule(pair, "pair")
                is_first_required = pairs[0][1]
                if not is_first_required:
                    # The alternatives share their suffixes as rules, but llama.cpp follows only
                    # 256 nested rules, so a wide object puts several pairs in each.
                    suffix = grammar.extract_long_sequence(suffix, 1 + len(pairs) // 100)
                alternatives.insert(0, build_sequence(pair, suffix))
                suffix = build_sequence(build_optional(build_sequence(separator, pair)), suffix)
            suffix = grammar.extract_long_sequence(suffix)
        return build_choice(*alternatives)

    def _iterate_undeclared_pairs(
        self, node: ObjectNode, build_pair: PairBuilder, build_key: UndeclaredKeyBuilder
    ) -> Iterator[Expr]:
        declared_keys = dict.fromkeys(
            [*(prop.key for prop in node.properties), *node.forbidden_keys]
        )
        for key_id, value_id in node.additional_properties:
            key_union = self.unions[key_id]
            key_nodes = [key_node for key_node in key_union if isinstance(key_node, StringNode)]
            enum_keys = [
                key for key in list_string_constants(key_union) if key not in declared_keys
            ]
            if enum_keys:
                enum_pattern = f"^({'|'.join(map(re.escape, enum_keys))})$"
                key_nodes.append(StringNode(patterns=(enum_pattern,)))
            keys = build_choice(*(build_key(key_node, declared_keys) for key_node in key_nodes))
            yield build_pair(keys, value_id)


class FlexibleJsonValueBuilder(JsonValueBuilder):
    """JSON with optional spaces, for formats whose markup does not show the model's spacing."""

    rule_prefix = "json"
    comma = Lexeme(build_sequence(",", build_optional(" ")))
    colon = Lexeme(build_sequence(":", build_optional(" ")))


class PythonValueBuilder(JsonValueBuilder):
    """Python literals."""

    rule_prefix = "python"
    quotes = "\"'"
    unescaped = "\n\t"
    literals: ClassVar[Mapping[str, str]] = {"true": "True", "false": "False", "null": "None"}


class MarkedValueBuilder(JsonValueBuilder):
    """Gemma's notation: unquoted keys, and raw strings between two `quote_marker`s."""

    rule_prefix = "marked"
    comma = ","
    colon = ":"

    def __init__(
        self, graph: SchemaGraph, grammar: Grammar, namespace: str, quote_marker: str
    ) -> None:
        super().__init__(graph, grammar, namespace)
        self._start_tag = build_markup_expression(quote_marker, grammar.tokens)
        # Inside a string, the parser would take the marker for a missing or misplaced one.
        self._end_tag = TextMarker(quote_marker, "")

    @override
    def build_string_enum(self, members: list[str]) -> Expr:
        content = raw_strings.build_enum(members, self._end_tag, "", self.grammar)
        return build_sequence(self._start_tag, content)

    @override
    def build_string(self, node: StringNode) -> Expr:
        content = raw_strings.build_restricted_string(node, self._end_tag, "", self.grammar)
        if content is None:
            content = raw_strings.build_free_string(self._end_tag, self.grammar)
        return build_sequence(self._start_tag, content)

    @override
    def build_key(self, key: str) -> Expr:
        return key if _UNQUOTED_MARKED_KEY.fullmatch(key) else self.build_string_enum([key])

    @override
    def build_undeclared_key(self, node: StringNode, declared_keys: Collection[str]) -> Expr:
        word = self.build_unquoted_key(node, declared_keys)
        grammar = self.grammar
        conditions = strings.build_content_conditions(node, grammar)
        declared_phrases = [
            key for key in declared_keys if any(char not in UNQUOTED_KEY_CHARACTER for char in key)
        ]
        if conditions == [strings.ANY_TEXT] and not declared_phrases:
            return build_choice(word, Lexeme(_PHRASE_KEY))
        if not grammar.is_lark:  # GBNF has no intersection and no subtraction.
            return word
        characters = _PHRASE_CHARACTER | build_charset(", ")
        phrase = strings.build_undeclared_key(
            [_PHRASE_KEY, *conditions], characters, declared_phrases, grammar
        )
        return build_choice(word, phrase)
