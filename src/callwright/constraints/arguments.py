"""Builds the rules for the arguments of one tool call, in the encoding of each codec."""

import json
import re
from collections.abc import Collection, Sequence
from typing import assert_never

from msgspec.structs import replace

from callwright.constraints import raw_strings
from callwright.constraints.damaged_markup import list_unclosed_value_patterns
from callwright.constraints.expressions import (
    NOTHING,
    WORD,
    Expr,
    Grammar,
    LarkSource,
    Lexeme,
    build_charset,
    build_choice,
    build_repeat,
    build_sequence,
    find_common_prefix,
    split_lark_sources,
)
from callwright.constraints.free_text import (
    OPTIONAL_SHORT_WHITESPACE,
    FreeText,
    TextMarker,
    build_free_text,
)
from callwright.constraints.markup import (
    build_markup_expression,
    build_markup_pattern,
    split_at_tokens,
)
from callwright.constraints.strings import list_string_keywords
from callwright.constraints.type_ambiguity import relax_conflicting_values
from callwright.constraints.values import (
    UNQUOTED_KEY_CHARACTER,
    FlexibleJsonValueBuilder,
    JsonValueBuilder,
    MarkedValueBuilder,
    PythonValueBuilder,
)
from callwright.conversation import CustomInput
from callwright.formats.codecs import Envelope, Json, Marked, Nested, Python, Tagged
from callwright.formats.description import CDATA_BLOCK, Format
from callwright.formats.markup import TOOL_NAME_REGEX, fill_slots, get_literal_prefix
from callwright.schema import SchemaError
from callwright.schema.custom_grammars import build_custom_lark, can_stop_before_tag
from callwright.schema.nodes import (
    ANY_OBJECT,
    ANY_STRING,
    CONTAINER_NODES,
    ArrayNode,
    ConstantNode,
    NumberNode,
    ObjectNode,
    SchemaGraph,
    SchemaNode,
    StringNode,
    UnionId,
    get_node_type,
    list_string_constants,
)

_UNRESTRICTED_NODES = (NumberNode(), NumberNode(integer=True), ArrayNode(), ANY_OBJECT)
_ELEMENT_NAME_CHARACTER = UNQUOTED_KEY_CHARACTER - build_charset("/")


def build_arguments(
    fmt: Format,
    objects: list[ObjectNode],
    graph: SchemaGraph,
    custom: CustomInput | None,
    grammar: Grammar,
    namespace: str,
) -> Expr:
    """Return the arguments that match one of `objects`, and add their rules to `grammar`.

    Raises SchemaError for a key that the format cannot encode.
    """
    if custom and custom.syntax != "text":
        grammar.unenforced.add(custom.syntax)
    values: JsonValueBuilder
    match codec := fmt.frame.body:
        case Envelope() if ": " in codec.open:
            values = JsonValueBuilder(graph, grammar, namespace)
            arguments = values.build_union(objects)
        case Json() | Envelope():
            values = FlexibleJsonValueBuilder(graph, grammar, namespace)
            arguments = values.build_union(objects)
        case Marked():
            values = MarkedValueBuilder(graph, grammar, namespace, codec.quote)
            arguments = values.build_union(objects)
        case Python():
            values = PythonValueBuilder(graph, grammar, namespace)
            arguments = build_choice(*(_build_keyword_arguments(node, values) for node in objects))
        case Tagged():
            values = JsonValueBuilder(graph, grammar, namespace)
            arguments = _TaggedBuilder(fmt, codec, values, custom).build_objects(objects)
        case Nested():
            values = JsonValueBuilder(graph, grammar, namespace)
            arguments = build_choice(*map(_NestedBuilder(codec, values).build_object, objects))
        case _:
            assert_never(codec)
    values.define_deferred_rules()
    return arguments


def _filter_encodable_keys(node: ObjectNode, key_pattern: str) -> ObjectNode:
    """Remove the properties whose keys do not match `key_pattern`.

    Raises SchemaError if such a property is required or belongs to a strict schema.
    """
    properties = []
    for prop in node.properties:
        if re.fullmatch(key_pattern, prop.key):
            properties.append(prop)
        elif prop.required or node.ordered:
            message = f"the model's format cannot encode the key {prop.key!r}"
            raise SchemaError(message, "/properties")
    return replace(node, properties=tuple(properties))


def _build_key_pattern(terminator: str) -> str:
    """Return the pattern of the keys that the parser reads up to the character `terminator`."""
    return rf"(?!\s)[^{re.escape(terminator)}\n]{{1,256}}(?<!\s)"


def _build_keyword_arguments(node: ObjectNode, values: JsonValueBuilder) -> Expr:
    """Return the arguments of a Python call, such as `(a=1, b='x')`."""

    def build_undeclared_key(key_node: StringNode, declared_keys: Collection[str]) -> Expr:
        return values.build_unquoted_key(key_node, declared_keys, WORD)

    def build_pair(key: Expr, value_id: UnionId) -> Expr:
        return build_sequence(key, "=", values.build_value(value_id))

    node = _filter_encodable_keys(node, TOOL_NAME_REGEX)
    return build_sequence(
        "(", values.build_properties(node, build_pair, ", ", str, build_undeclared_key), ")"
    )


def _build_raw_value(
    union: Sequence[SchemaNode],
    end_tag: TextMarker,
    padding: str,
    values: JsonValueBuilder,
    free_string: Expr,
    cdata_end_tag: TextMarker | None = None,
) -> Expr:
    """Return a raw value and its end tag. A string is written verbatim, and other types as JSON.

    `free_string` is the fallback for a union with a string whose keywords cannot be enforced. Given
    `cdata_end_tag`, a string may also be enclosed in a CDATA section.
    """
    grammar = values.grammar
    string_nodes = [node for node in union if isinstance(node, StringNode)]
    if not string_nodes:
        return _build_raw_value_without_strings(union, end_tag, padding, values)
    scalars = values.build_scalars(union)
    other_nodes = [node for node in union if not isinstance(node, (StringNode, ConstantNode))]
    if any(node not in _UNRESTRICTED_NODES for node in other_nodes):
        # The parser reads a string such as "12" as the other type, whose keywords may reject it.
        grammar.unenforced.add("type")
    elif len(string_nodes) == 1 and not any(isinstance(node, CONTAINER_NODES) for node in union):
        (string_node,) = string_nodes
        members = list_string_constants(union)
        encodable = [text for text in members if raw_strings.can_encode_text(text, end_tag)]
        excluded_prefix = CDATA_BLOCK.open if cdata_end_tag else ""
        verbatim = raw_strings.build_restricted_string(
            string_node,
            end_tag,
            padding,
            grammar,
            build_choice(scalars, *encodable),
            excluded_prefix,
        )
        if not (verbatim and cdata_end_tag):
            return verbatim or free_string
        # The keywords apply to the content of the section, which is what the parser returns.
        enclosed = raw_strings.build_restricted_string(string_node, cdata_end_tag, "", grammar)
        if enclosed is None:
            enclosed = raw_strings.build_free_string(cdata_end_tag, grammar)
        return build_choice(verbatim, build_sequence(CDATA_BLOCK.open, enclosed))
    for node in string_nodes:
        grammar.unenforced.update(list_string_keywords(node))
    return free_string


def _build_raw_value_without_strings(
    union: Sequence[SchemaNode], end_tag: TextMarker, padding: str, values: JsonValueBuilder
) -> Expr:
    """Return a raw value and its end tag, for a union whose only strings are constants."""
    grammar = values.grammar
    containers = [node for node in union if isinstance(node, CONTAINER_NODES)]
    members = list_string_constants(union)
    scalars, lark_sources = split_lark_sources(values.build_scalars(union))
    if containers and grammar.is_lark and any(text.startswith(("[", "{")) for text in members):
        # llguidance's lexer would follow the constant and drop a container with the same prefix.
        grammar.unenforced.add("type")
        return raw_strings.build_free_string(end_tag, grammar)
    alternatives = [raw_strings.append_end_tag(scalars, end_tag, padding, grammar)]
    if containers or lark_sources:
        non_regular = build_choice(*lark_sources, values.build_union(containers))
        alternatives.append(
            build_sequence(
                non_regular, build_markup_expression(padding + end_tag.text, grammar.tokens)
            )
        )
    if members:
        alternatives.append(raw_strings.build_enum(members, end_tag, padding, grammar))
    return build_choice(*alternatives)


class _TaggedBuilder:
    """Builds arguments that are a sequence of tagged raw values: `<parameter=a>1</parameter>`."""

    def __init__(
        self, fmt: Format, codec: Tagged, values: JsonValueBuilder, custom: CustomInput | None
    ) -> None:
        self._codec = codec
        self._values = values
        self._custom = custom
        self._grammar = values.grammar
        before_key, _, self._after_key = codec.open.partition("{key}")
        self._before_key = build_markup_expression(before_key, self._grammar.tokens)
        self._has_type_attribute = "{type}" in self._after_key
        self._trailing_whitespace = codec.close[len(codec.close.rstrip()) :]
        # A newline on either side delimits the end tag, so the one before it may be omitted.
        end_text = codec.close.strip() if self._trailing_whitespace else codec.close
        self._padding = codec.close.partition(end_text)[0]
        # The end tag is active only before the next parameter or the end of the call.
        call_ends = [frame.close.strip() for frame in fmt.frames if frame.body == codec]
        if not all(call_ends):
            call_ends = [*(block.close for block in fmt.content), fmt.message_start, *fmt.stops]
        lookaheads = dict.fromkeys(
            build_markup_pattern(" " + get_literal_prefix(markup))
            for markup in (codec.open, *call_ends)
            if markup
        )
        variants = list_unclosed_value_patterns(fmt.frame, codec)
        self._end_tag = TextMarker(
            end_text, "", tuple(lookaheads), quotable_as_token=False, variants=variants
        )

    def build_objects(self, objects: list[ObjectNode]) -> Expr:
        if self._grammar.is_lark and not self._has_type_attribute:
            relaxed = relax_conflicting_values(objects, self._values.unions)
            if relaxed != objects:
                self._grammar.unenforced.add("type")
                objects = relaxed
        return build_choice(*map(self._build_object, objects))

    def _build_object(self, node: ObjectNode) -> Expr:
        values = self._values
        node = _filter_encodable_keys(node, _build_key_pattern(self._after_key[:1]))
        return values.build_properties(node, self._build_pair, "", str, values.build_unquoted_key)

    def _build_pair(self, key: Expr, value_id: UnionId) -> Expr:
        union = self._values.unions[value_id]
        value = self._values.defer_rule(value_id, "raw", lambda: self._build_typed_value(union))
        # After a free string, unexpected whitespace would leave the model inside the value.
        whitespace = OPTIONAL_SHORT_WHITESPACE if ANY_STRING in union else self._trailing_whitespace
        return build_sequence(self._before_key, key, value, whitespace)

    def _build_typed_value(self, union: Sequence[SchemaNode]) -> Expr:
        """Return the remainder of the start tag, which may name the type, and then the value."""
        nodes_by_markup: dict[str, list[SchemaNode]] = {}
        for node in union:
            type_attribute = getattr(self._codec.types, get_node_type(node))
            markup = fill_slots(self._after_key, type=type_attribute)
            nodes_by_markup.setdefault(markup, []).append(node)
        alternatives = [
            build_sequence(
                build_markup_expression(markup, self._grammar.tokens), self._build_value(nodes)
            )
            for markup, nodes in nodes_by_markup.items()
        ]
        return build_choice(*alternatives)

    def _build_value(self, union: list[SchemaNode]) -> Expr:
        grammar = self._grammar
        end_tag = self._end_tag
        if self._custom and (custom_input := self._build_custom_input(self._custom)):
            grammar.unenforced.discard(self._custom.syntax)
            return custom_input
        union = [*union, *self._list_alternative_constants(union)]
        cdata_end_tag = None
        if self._codec.cdata:
            cdata_end_tag = replace(end_tag, text=CDATA_BLOCK.close + end_tag.text, variants=())
        free_string: Expr = NOTHING
        if any(isinstance(node, StringNode) for node in union):
            free_string = raw_strings.build_free_string(end_tag, grammar)
            if cdata_end_tag:
                enclosed = raw_strings.build_free_string(cdata_end_tag, grammar)
                verbatim = build_free_text(
                    grammar, FreeText((end_tag,), forbidden_prefixes=(tuple(CDATA_BLOCK.open),))
                )
                free_string = build_choice(verbatim, build_sequence(CDATA_BLOCK.open, enclosed))
        return _build_raw_value(
            union, end_tag, self._padding, self._values, free_string, cdata_end_tag
        )

    def _list_alternative_constants(self, union: list[SchemaNode]) -> list[ConstantNode]:
        """Return the other serializations that chat templates use for the constants of `union`."""
        constants = []
        # Templates without a type attribute often print True, False and None as Python does.
        if not self._has_type_attribute and "string" not in map(get_node_type, union):
            for json_literal, python_literal in PythonValueBuilder.literals.items():
                if ConstantNode(json_literal) in union:
                    constants.append(ConstantNode(python_literal))
        if self._codec.cdata:
            for text in list_string_constants(union):
                if re.search("[<&\n]", text) and CDATA_BLOCK.close not in text:
                    constants.append(
                        ConstantNode(json.dumps(CDATA_BLOCK.open + text + CDATA_BLOCK.close))
                    )
        return constants

    def _build_custom_input(self, custom: CustomInput) -> Expr | None:
        """Return a custom tool's grammar and the end tag, or None if it would consume that tag."""
        grammar = self._grammar
        if custom.syntax == "text" or not grammar.is_lark:
            return None
        source = build_custom_lark(custom)
        if custom.syntax == "regex":
            regex = LarkSource(source.removeprefix("start: "))
            return raw_strings.build_terminated_value(regex, self._end_tag, self._padding, grammar)
        ending = self._padding + self._end_tag.text
        leading_text = split_at_tokens(ending, grammar.tokens)[0]
        if leading_text and not can_stop_before_tag(custom, str(leading_text)):
            return None
        return build_sequence(
            LarkSource(f"%lark {{\n{source}\n}}"), build_markup_expression(ending, grammar.tokens)
        )


class _NestedBuilder:
    """Builds arguments that are nested elements: `<a><item>1</item></a>`.

    The content of an element includes the prefix that all tags share, which is `<` in this example.
    One rule for free text therefore serves every key.
    """

    def __init__(self, codec: Nested, values: JsonValueBuilder) -> None:
        self._values = values
        self._item_key = codec.item
        prefix = find_common_prefix([codec.open, codec.close])
        self._start_tag_suffix = codec.open.removeprefix(prefix)
        self._end_tag_suffix = codec.close.removeprefix(prefix)
        self._end_marker = TextMarker(prefix, "")
        self._tag_prefix = build_markup_expression(prefix, values.grammar.tokens)
        # Inside an element, the prefix competes with a lazy lexeme of text, so it must be lazy too.
        is_text = self._tag_prefix == prefix
        self._inner_tag_prefix = Lexeme(prefix, lazy=True) if is_text else self._tag_prefix

    def build_object(self, node: ObjectNode, is_inner: bool = False) -> Expr:
        tag_prefix = self._inner_tag_prefix if is_inner else self._tag_prefix

        def build_pair(key: Expr, value_id: UnionId) -> Expr:
            return self._build_element(tag_prefix, key, value_id)

        def build_undeclared_key(key_node: StringNode, declared_keys: Collection[str]) -> Expr:
            return self._values.build_unquoted_key(key_node, declared_keys, _ELEMENT_NAME_CHARACTER)

        key_pattern = "(?!/)" + _build_key_pattern(self._start_tag_suffix[-1])
        node = _filter_encodable_keys(node, key_pattern)
        node = replace(node, forbidden_keys=(*node.forbidden_keys, self._item_key))
        return self._values.build_properties(node, build_pair, "", str, build_undeclared_key)

    def _build_item(self, value_id: UnionId) -> Expr:
        return self._build_element(self._inner_tag_prefix, self._item_key, value_id)

    def _build_element(self, tag_prefix: Expr, key: Expr, value_id: UnionId) -> Expr:
        content = self._values.defer_rule(
            value_id, "content", lambda: self._build_content(value_id)
        )
        # The key is a separate lexeme, because another branch may read it as an undeclared key.
        before_key, after_key = self._start_tag_suffix.split("{key}")
        start_tag = build_sequence(tag_prefix, before_key, key, after_key)
        # A grammar cannot repeat an undeclared key, so the parser accepts any name in its end tag.
        end_key = key if isinstance(key, str) else Lexeme(build_repeat(_ELEMENT_NAME_CHARACTER, 1))
        before_key, after_key = self._end_tag_suffix.split("{key}")
        return build_sequence(start_tag, content, before_key, end_key, after_key)

    def _build_content(self, value_id: UnionId) -> Expr:
        values = self._values
        alternatives = []
        scalars = []
        for node in values.unions[value_id]:
            if isinstance(node, ArrayNode):
                items = values.build_items(node, self._build_item, "")
                alternatives.append(build_sequence(items, self._inner_tag_prefix))
            elif isinstance(node, ObjectNode):
                properties = self.build_object(node, is_inner=True)
                alternatives.append(build_sequence(properties, self._inner_tag_prefix))
            else:
                scalars.append(node)
        free_string = raw_strings.build_free_string(self._end_marker, values.grammar)
        return build_choice(
            *alternatives, _build_raw_value(scalars, self._end_marker, "", values, free_string)
        )
