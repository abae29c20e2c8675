"""Compiles one schema to printed rules. Results are cached, so requests share them."""

from typing import NamedTuple

import msgspec

from callwright.constraints import gbnf, lark
from callwright.constraints.arguments import build_arguments
from callwright.constraints.expressions import (
    NOTHING,
    Grammar,
    Language,
    RuleRef,
    SpecialTokenTable,
    compute_digest,
)
from callwright.constraints.node_analysis import (
    estimate_forced_length,
    remove_unsatisfiable_strings,
)
from callwright.constraints.printer import Definitions
from callwright.constraints.type_ambiguity import has_ambiguous_types
from callwright.constraints.values import JsonValueBuilder
from callwright.conversation import CustomInput
from callwright.formats.description import Format
from callwright.limits import Limits
from callwright.schema import SchemaError
from callwright.schema.branches import ASSERTION_KEYWORDS
from callwright.schema.cache import cache_by_schema
from callwright.schema.interpreter import interpret_schema
from callwright.schema.nodes import ANY_OBJECT, ObjectNode, SchemaGraph


class SchemaSource(NamedTuple):
    """The schema of a tool's arguments or of the response, and how to interpret it."""

    encoded: bytes
    strict: bool
    custom: CustomInput | None = None
    is_response: bool = False
    mask_bounds: bool = True


class SchemaRules(NamedTuple):
    """The rules of one schema, for one format, language and vocabulary."""

    entry: RuleRef
    definitions: Definitions
    unenforced: frozenset[str]
    steps: int  # the cache reads this as the weight of the entry


def resolve_graph(source: SchemaSource, limits: Limits) -> SchemaGraph:
    """Raises SchemaError if the schema is invalid, or is strict and unsatisfiable."""
    return _resolve_graph(
        source.encoded, source.strict, source.is_response, source.mask_bounds, limits
    )


def list_root_objects(graph: SchemaGraph) -> list[ObjectNode]:
    """Return the nodes that a call's arguments can match, or any object if there is none."""
    return [node for node in graph.unions[graph.root] if isinstance(node, ObjectNode)] or [
        ANY_OBJECT
    ]


def compile_schema(
    source: SchemaSource, fmt: Format, language: Language, tokens: SpecialTokenTable, limits: Limits
) -> SchemaRules:
    """Raises SchemaError if `fmt` can encode no valid value of the schema."""
    return _compile_schema(source.encoded, source, fmt, language, tokens, limits)


def print_rules(grammar: Grammar) -> Definitions:
    printer = lark.LarkPrinter() if grammar.is_lark else gbnf.GbnfPrinter()
    for name, body in grammar.rules.items():
        printer.define_rule(name, body)
    return printer.definitions


@cache_by_schema
def _resolve_graph(
    encoded: bytes, strict: bool, is_response: bool, mask_bounds: bool, limits: Limits
) -> SchemaGraph:
    graph = interpret_schema(encoded, strict, limits, mask_bounds)
    if not strict:
        return graph
    # The caller rejects a schema that is over the limit, so its patterns are not analyzed.
    if graph.steps <= limits.schema_steps:
        graph = remove_unsatisfiable_strings(graph)
    if not any(is_response or isinstance(node, ObjectNode) for node in graph.unions[graph.root]):
        raise _build_unsatisfiable_error(encoded)
    return graph


@cache_by_schema
def _compile_schema(
    encoded: bytes,
    source: SchemaSource,
    fmt: Format,
    language: Language,
    tokens: SpecialTokenTable,
    limits: Limits,
) -> SchemaRules:
    graph = resolve_graph(source, limits)
    grammar = Grammar(language, tokens)
    namespace = compute_digest(source)
    if source.is_response:
        values = JsonValueBuilder(graph, grammar, namespace)
        body = values.build_value(graph.root)
        values.define_deferred_rules()
    else:
        objects = list_root_objects(graph)
        body = build_arguments(fmt, objects, graph, source.custom, grammar, namespace)
        if source.strict and has_ambiguous_types(fmt.frame.body, objects, graph, encoded):
            grammar.unenforced.add("type")
    if body == NOTHING:
        raise _build_unsatisfiable_error(encoded)
    entry = grammar.define_rule(RuleRef("arguments-" + namespace), body)
    definitions = print_rules(grammar)
    if grammar.is_lark and estimate_forced_length(graph) > lark.MAX_FORCED_LENGTH:
        definitions |= lark.NO_FORCING
    if source.strict:
        unenforced = graph.unenforced | grammar.unenforced
    else:  # A non-strict schema is not validated, but a custom tool's grammar is.
        unenforced = frozenset(grammar.unenforced & {"regex", "lark"})
    return SchemaRules(entry, definitions, unenforced, graph.steps)


def _build_unsatisfiable_error(encoded: bytes) -> SchemaError:
    applied_keywords = ASSERTION_KEYWORDS | {"$ref", "allOf", "anyOf"}
    keywords = ", ".join(key for key in msgspec.json.decode(encoded) if key in applied_keywords)
    return SchemaError(f"no value that can be generated is valid under its keywords ({keywords})")
