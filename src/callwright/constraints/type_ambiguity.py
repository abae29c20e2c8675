"""Finds raw values whose type depends on which branch of a schema applies.

The raw text `12` can be a string or a number. A grammar tracks the branch that it is in, but the
parser streams, so it must choose a type from every branch that is still possible. It also ignores
bounds. Where the two can disagree, the keyword `type` is reported as unenforced.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from callwright.formats.codecs import Codec, Nested, Tagged
from callwright.schema.cursor import SchemaCursor, create_cursor
from callwright.schema.keywords import ALL_TYPES, STRING_TYPE, collect_keyword, encode_canonical
from callwright.schema.nodes import (
    ANY_OBJECT,
    ANY_STRING,
    ANY_VALUE_ID,
    CONTAINER_NODES,
    FALSE,
    NULL,
    TRUE,
    ArrayNode,
    ConstantNode,
    NodeUnion,
    NumberNode,
    ObjectNode,
    SchemaGraph,
    SchemaNode,
    StringNode,
    UnionId,
    get_node_type,
    list_string_constants,
)

_MAX_STEPS = 20_000  # a schema that needs more is reported as ambiguous
_MAX_COMPARED_BRANCHES = 64  # comparing branches takes quadratic time
_UNDECLARED_KEY = "\0"
_NON_STRING_PREFIXES = (*"[{-0123456789", "true", "false", "null", "True", "False", "None")
# For each type, the alternative sets of nodes that accept all of its values.
_COVERING_NODES: dict[str, list[set[SchemaNode]]] = {
    "integer": [{NumberNode()}, {NumberNode(integer=True)}],
    "number": [{NumberNode()}],
    "boolean": [{TRUE, FALSE}],
    "null": [{NULL}],
    "array": [{ArrayNode()}],
    "object": [{ANY_OBJECT}],
}


def relax_conflicting_values(
    objects: list[ObjectNode], unions: list[NodeUnion]
) -> list[ObjectNode]:
    """Allow any value for a container that another of `objects` reads as a raw string.

    llguidance's lexer never backtracks. Once the string's lexeme has read past `[`, the container's
    branch is lost, and with it the keys that only that branch allows.
    """
    if not 1 < len(objects) <= _MAX_COMPARED_BRANCHES:
        return objects
    string_ids = set()
    container_ids = set()
    for union_id, union in enumerate(unions):
        if any(isinstance(node, StringNode) for node in union):
            string_ids.add(union_id)
        elif any(isinstance(node, CONTAINER_NODES) for node in union):
            container_ids.add(union_id)
    # For each object, the unions that a key can have. The key None stands for any undeclared key.
    value_tables: list[dict[str | None, list[UnionId]]] = []
    for node in objects:
        value_tables.append({prop.key: [prop.value] for prop in node.properties})
        value_tables[-1][None] = [value_id for _, value_id in node.additional_properties]

    def relax_object(node: ObjectNode, own_table: dict[str | None, list[UnionId]]) -> ObjectNode:
        competitors = [table for table in value_tables if table is not own_table]
        properties = []
        for prop in node.properties:
            competing_ids = [table.get(prop.key, table[None]) for table in competitors]
            if prop.value in container_ids and not all(map(string_ids.isdisjoint, competing_ids)):
                prop = replace(prop, value=ANY_VALUE_ID)
            properties.append(prop)
            if prop.required:  # A required key excludes the branches that cannot have its value.
                competitors = [
                    table
                    for table, value_ids in zip(competitors, competing_ids, strict=True)
                    if any(_may_intersect(unions[prop.value], unions[other]) for other in value_ids)
                ]
        has_competing_string = any(
            not string_ids.isdisjoint(value_ids)
            for table in competitors
            for key, value_ids in table.items()
            if key is None or key not in own_table
        )
        additional = tuple(
            (key_id, ANY_VALUE_ID if has_competing_string and value in container_ids else value)
            for key_id, value in node.additional_properties
        )
        return replace(node, properties=tuple(properties), additional_properties=additional)

    return list(map(relax_object, objects, value_tables))


def _may_intersect(first: NodeUnion, second: NodeUnion) -> bool:
    """Return False only if the unions consist of constants and share none."""
    has_only_constants = all(isinstance(node, ConstantNode) for node in (*first, *second))
    return not has_only_constants or not set(first).isdisjoint(second)


def has_ambiguous_types(
    codec: Codec, objects: list[ObjectNode], graph: SchemaGraph, encoded_schema: bytes
) -> bool:
    """Whether `codec` can encode a value of `objects` that the parser reads as an invalid one."""
    item_key = codec.item if isinstance(codec, Nested) else None
    if item_key is None and not (isinstance(codec, Tagged) and "{type}" not in codec.open):
        return False
    root = create_cursor(msgspec.json.decode(encoded_schema), strict=True)
    step_count = 0
    visited: set[tuple[UnionId, SchemaCursor]] = set()
    pending: list[tuple[SchemaNode, SchemaCursor]] = [(node, root) for node in objects]
    while pending:
        container, parent = pending.pop()
        for union_id, cursor in _iterate_children(container, parent, graph, item_key is None):
            step_count += len(parent.branches)
            if step_count > _MAX_STEPS:
                return True
            if (union_id, cursor) in visited:
                continue
            visited.add((union_id, cursor))
            union = graph.unions[union_id]
            if union_id == ANY_VALUE_ID:
                if cursor.types != ALL_TYPES:  # The parser applies another branch's type.
                    return True
            elif _is_text_ambiguous(union, cursor):
                return True
            elif item_key:
                if _are_elements_ambiguous(union, cursor, item_key):
                    return True
                pending += [(node, cursor) for node in union if isinstance(node, CONTAINER_NODES)]
    return False


def _iterate_children(
    container: SchemaNode, cursor: SchemaCursor, graph: SchemaGraph, selects_branches: bool
) -> Iterator[tuple[UnionId, SchemaCursor]]:
    """Yield the union of each item or property, with the cursor that the parser has there.

    If `selects_branches` is true, the parser narrows the branches after each discriminator.
    """
    if isinstance(container, ArrayNode):
        for index, union_id in enumerate(container.prefix_items):
            yield union_id, cursor.get_item(index)
        if container.items is not None:
            first_index = len(container.prefix_items)
            for index in range(first_index, max(first_index, cursor.count_prefix_items()) + 1):
                yield container.items, cursor.get_item(index)
    if not isinstance(container, ObjectNode):
        return
    for prop in container.properties:
        child = cursor.get_property(prop.key)
        yield prop.value, child
        if selects_branches and len(cursor.branches) > 1:
            union = graph.unions[prop.value]
            is_discriminator = prop.required and len(union) == 1 and child.types == STRING_TYPE
            tags = list_string_constants(union) if is_discriminator else []
            if tags:
                cursor = cursor.select_branches(prop.key, tags[0])
    if container.additional_properties:
        declared_keys = {*(prop.key for prop in container.properties), *container.forbidden_keys}
        # An undeclared key of this branch may be a declared key of another.
        all_properties = collect_keyword(cursor.collect_applied_schemas(), "properties", dict)
        for key in {_UNDECLARED_KEY}.union(*all_properties) - declared_keys:
            child = cursor.get_property(key)
            yield from ((value_id, child) for _, value_id in container.additional_properties)


def _is_text_ambiguous(union: Sequence[SchemaNode], cursor: SchemaCursor) -> bool:
    """Whether the parser can read the raw text of a value of `union` as a value outside it."""
    nodes = set(union)
    for node in union:
        if isinstance(node, CONTAINER_NODES) and get_node_type(node) not in cursor.types:
            return True
    if any(isinstance(node, StringNode) for node in union):
        if "string" not in cursor.open_types:
            return True
        for type_name in cursor.open_types - STRING_TYPE:
            if not any(covering <= nodes for covering in _COVERING_NODES[type_name]):
                return True
        for member in cursor.enum_members:
            if not isinstance(member, str) and not _accepts_constant(nodes, member):
                return True
    if ANY_STRING in nodes:
        return False
    # The parser prefers an enum's string to a value of another type with the same text.
    string_constants = set(list_string_constants(union))
    if len(string_constants) == len(union):
        return False
    return any(
        member.startswith(_NON_STRING_PREFIXES) and member not in string_constants
        for member in cursor.enum_members
        if isinstance(member, str)
    )


def _accepts_constant(nodes: set[SchemaNode], value: object) -> bool:
    if ConstantNode(encode_canonical(value).decode()) in nodes:
        return True
    return type(value) in (int, float) and NumberNode() in nodes


def _are_elements_ambiguous(
    union: Sequence[SchemaNode], cursor: SchemaCursor, item_key: str
) -> bool:
    """An empty element can be a string, an array or an object, and `item_key` starts an array."""
    if "array" in cursor.types:
        objects = [node for node in union if isinstance(node, ObjectNode)]
        if any(prop.key == item_key for node in objects for prop in node.properties):
            return True
    empty_types = {get_node_type(node) for node in union if _accepts_empty_value(node)}
    parsed_type = next((name for name in ("string", "array") if name in cursor.types), "object")
    return bool(empty_types) and parsed_type not in empty_types


def _accepts_empty_value(node: SchemaNode) -> bool:
    match node:
        case StringNode():
            return not (node.min_length or node.patterns or node.format)
        case ArrayNode():
            return not node.min_items
        case ObjectNode():
            return not node.min_properties and not any(prop.required for prop in node.properties)
    return node == ConstantNode('""')
