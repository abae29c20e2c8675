"""Analyses of schema nodes that depend on their patterns, which only this package parses."""

import functools
from collections.abc import Mapping

from msgspec.structs import replace

from callwright.constraints import regexes, strings
from callwright.constraints.expressions import NOTHING, Grammar
from callwright.constraints.lark import is_empty_lexeme
from callwright.schema.nodes import (
    ArrayNode,
    ConstantNode,
    ObjectNode,
    SchemaGraph,
    SchemaNode,
    StringNode,
    UnionId,
    list_satisfiable_unions,
    prune_graph,
)


def remove_unsatisfiable_strings(graph: SchemaGraph) -> SchemaGraph:
    """Remove the string nodes that no string matches, and the nodes that require them."""
    unsatisfiable = {
        node
        for union in graph.unions
        for node in union
        if isinstance(node, StringNode) and (node.patterns or node.format) and _is_empty(node)
    }
    if not unsatisfiable:
        return graph
    unions = [tuple(node for node in union if node not in unsatisfiable) for union in graph.unions]
    return prune_graph(replace(graph, unions=unions), strict=True)


@functools.lru_cache(maxsize=1024)
def _is_empty(node: StringNode) -> bool:
    conditions = strings.build_content_conditions(node, Grammar("lark", ()))
    quoted = strings.quote_conditions(tuple(conditions), '"', "")
    return quoted == NOTHING or (len(conditions) > 1 and is_empty_lexeme(quoted))


def estimate_forced_length(graph: SchemaGraph) -> int:
    """Estimate the most characters that the choice of one node can force a model to generate.

    That is the greatest minimum length of any node's JSON.
    """
    min_lengths: dict[UnionId, int] = {}
    max_length = 0
    recursive_nodes = []  # these require a union whose length was not known at their turn
    for union_id in list_satisfiable_unions(graph.unions):
        lengths = []
        for node in graph.unions[union_id]:
            try:
                lengths.append(_measure_min_length(node, min_lengths))
            except KeyError:
                recursive_nodes.append(node)
        min_lengths[union_id] = min(lengths)
        max_length = max(max_length, *lengths)
    return max([max_length, *(_measure_min_length(node, min_lengths) for node in recursive_nodes)])


def _measure_min_length(node: SchemaNode, min_lengths: Mapping[UnionId, int]) -> int:
    """Raises KeyError if `node` requires a union that is not in `min_lengths`."""
    if isinstance(node, ConstantNode):
        return len(node.json)
    length = 2  # the quotes or brackets
    if isinstance(node, StringNode):
        content_length = node.min_length
        for pattern in node.patterns:
            if expr := regexes.convert_pattern(pattern):
                content_length = max(content_length, regexes.measure_length_range(expr)[0])
        return length + content_length
    if isinstance(node, ArrayNode):
        for union_id in node.prefix_items[: node.min_items]:
            length += min_lengths[union_id] + len(", ")
        remaining_count = node.min_items - len(node.prefix_items)
        if node.items is not None and remaining_count > 0:
            length += remaining_count * (min_lengths[node.items] + len(", "))
        return length
    if isinstance(node, ObjectNode):
        for prop in node.properties:
            if prop.required:
                length += len(prop.key) + min_lengths[prop.value] + len('"": , ')
        return length
    return 1
