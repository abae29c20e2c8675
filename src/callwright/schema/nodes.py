"""Schema nodes: the form of a JSON Schema from which grammars are built.

A schema becomes a `SchemaGraph`, which is a list of unions. A union is a tuple of nodes, and a
value is valid if it matches any of them. Array and object nodes refer to the unions of their
children by index, so a recursive schema is a cycle in the graph.
"""

import math
from collections.abc import Container, Iterable
from decimal import Decimal
from fractions import Fraction

import msgspec
from msgspec import Struct
from msgspec.structs import replace

type UnionId = int  # an index into SchemaGraph.unions
ANY_VALUE_ID: UnionId = 0
ANY_STRING_ID: UnionId = 1


class ConstantNode(Struct, frozen=True):
    """One string, number, boolean or null, encoded as JSON."""

    json: str

    @property
    def is_string(self) -> bool:
        return self.json[0] == '"'


class StringNode(Struct, frozen=True):
    """The strings that match all of `patterns`, the format and the length range."""

    min_length: int = 0
    max_length: int | None = None
    patterns: tuple[str, ...] = ()
    format: str = ""


class NumericBound(Struct, frozen=True):
    """One end of a numeric range."""

    value: Decimal
    exclusive: bool = False

    def find_min_multiplier(self, unit: Fraction | int) -> int:
        """Return the smallest n for which `n * unit` satisfies this as a lower bound."""
        quotient = Fraction(self.value) / unit
        return math.floor(quotient) + 1 if self.exclusive else math.ceil(quotient)

    def find_max_multiplier(self, unit: Fraction | int) -> int:
        """Return the largest n for which `n * unit` satisfies this as an upper bound."""
        quotient = Fraction(self.value) / unit
        return math.ceil(quotient) - 1 if self.exclusive else math.floor(quotient)


class NumberNode(Struct, frozen=True):
    """The numbers or integers in a range."""

    integer: bool = False
    minimum: NumericBound | None = None
    maximum: NumericBound | None = None
    multiple_of: Decimal | None = None

    @property
    def unit(self) -> Fraction | None:
        """The number of which every valid value is a multiple, if there is one."""
        step = Fraction(self.multiple_of or 0)
        if self.integer:
            return Fraction(step.numerator or 1)
        return step or None

    @property
    def multiplier_range(self) -> tuple[int | None, int | None]:
        """The smallest and the largest valid value, each divided by `unit`."""
        unit = self.unit or 1
        low = self.minimum.find_min_multiplier(unit) if self.minimum else None
        high = self.maximum.find_max_multiplier(unit) if self.maximum else None
        return low, high

    @property
    def is_empty(self) -> bool:
        if not (self.minimum and self.maximum):
            return False
        if unit := self.unit:
            return self.minimum.find_min_multiplier(unit) > self.maximum.find_max_multiplier(unit)
        if self.minimum.value == self.maximum.value:
            return self.minimum.exclusive or self.maximum.exclusive
        return self.minimum.value > self.maximum.value


class ArrayNode(Struct, frozen=True):
    """An array. `items` applies after `prefix_items`, and None allows no further item."""

    prefix_items: tuple[UnionId, ...] = ()
    items: UnionId | None = ANY_VALUE_ID
    min_items: int = 0
    max_items: int | None = None
    unique_items: bool = False


class PropertyNode(Struct, frozen=True):
    """A declared or required property of an object."""

    key: str
    value: UnionId
    required: bool


class ObjectNode(Struct, frozen=True):
    """An object. Unless it is `ordered`, its optional properties come last and in any order."""

    properties: tuple[PropertyNode, ...] = ()
    # The alternatives for an undeclared property: the union of its key and that of its value.
    additional_properties: tuple[tuple[UnionId, UnionId], ...] = ()
    ordered: bool = True
    min_properties: int = 0
    max_properties: int | None = None
    forbidden_keys: tuple[str, ...] = ()  # declared, but with no valid value


type SchemaNode = ConstantNode | StringNode | NumberNode | ArrayNode | ObjectNode
type NodeUnion = tuple[SchemaNode, ...]

CONTAINER_NODES = (ArrayNode, ObjectNode)
NULL = ConstantNode("null")
TRUE = ConstantNode("true")
FALSE = ConstantNode("false")
ANY_STRING = StringNode()
ANY_OBJECT = ObjectNode(additional_properties=((ANY_STRING_ID, ANY_VALUE_ID),))
# Every graph begins with these unions, at ANY_VALUE_ID and ANY_STRING_ID.
BUILT_IN_UNIONS: list[NodeUnion] = [
    (ANY_STRING, NumberNode(), TRUE, FALSE, NULL, ArrayNode(), ANY_OBJECT),
    (ANY_STRING,),
]


class SchemaGraph(Struct):
    """The nodes of one schema."""

    unions: list[NodeUnion]  # an empty union allows no value
    root: UnionId
    unenforced: frozenset[str]  # the keywords of a strict schema that the nodes do not express
    steps: int  # the approximate cost of building the graph and its grammar
    pattern_bytes: int  # as the schema's validator counts them
    bound_counts: dict[str, int]  # for each bound keyword, the number of subschemas that apply it


def list_string_constants(union: Iterable[SchemaNode]) -> list[str]:
    """Return the decoded values of the string constants in `union`."""
    return [
        msgspec.json.decode(node.json)
        for node in union
        if isinstance(node, ConstantNode) and node.is_string
    ]


def get_node_type(node: SchemaNode) -> str:
    """Return the JSON type of `node`, with "number" for integers too."""
    match node:
        case ConstantNode(json):
            return {'"': "string", "t": "boolean", "f": "boolean", "n": "null"}.get(
                json[0], "number"
            )
        case StringNode():
            return "string"
        case NumberNode():
            return "number"
        case ArrayNode():
            return "array"
    return "object"


def prune_graph(graph: SchemaGraph, strict: bool) -> SchemaGraph:
    """Remove the nodes that no finite value matches.

    Unless `strict` is true, a union that this leaves empty accepts any value instead.
    """
    unions = graph.unions
    satisfiable = set(list_satisfiable_unions(unions))
    if len(satisfiable) < len(unions) and not strict:
        # Empty unions are replaced first, because that may make their parents satisfiable.
        any_value = unions[ANY_VALUE_ID]
        unions = [union or any_value for union in unions]
        satisfiable = set(list_satisfiable_unions(unions))
        unions = [
            union if union_id in satisfiable else any_value for union_id, union in enumerate(unions)
        ]
        satisfiable = set(range(len(unions)))
    pruned_unions = list(BUILT_IN_UNIONS)
    needs_another_pass = False
    for union in unions[len(BUILT_IN_UNIONS) :]:
        nodes = []
        for node in union:
            children = _list_required_children(node)
            if children is None or not satisfiable.issuperset(children):
                continue
            if isinstance(node, ArrayNode):
                node = _prune_array(node, satisfiable)
            elif isinstance(node, ObjectNode) and len(satisfiable) < len(unions):
                node = _prune_object(node, satisfiable)
                # Removing optional properties can leave fewer than minProperties.
                needs_another_pass |= _lacks_properties(node)
            nodes.append(node)
        pruned_unions.append(tuple(nodes))
    pruned = replace(graph, unions=pruned_unions)
    return prune_graph(pruned, strict) if needs_another_pass else pruned


def list_satisfiable_unions(unions: list[NodeUnion]) -> list[UnionId]:
    """Return the unions that have a finite value, each after those that one such value contains."""
    satisfiable = []
    # For each union, the parent nodes that require it, each with its unresolved children.
    dependents: dict[UnionId, list[tuple[UnionId, set[UnionId]]]] = {}
    for union_id, union in enumerate(unions):
        for node in union:
            children = _list_required_children(node)
            if children:
                unresolved = set(children)
                for child_id in unresolved:
                    dependents.setdefault(child_id, []).append((union_id, unresolved))
            elif children is not None:
                satisfiable.append(union_id)
                break
    for union_id in satisfiable:  # The loop appends to this list.
        for parent_id, unresolved in dependents.pop(union_id, ()):
            unresolved.remove(union_id)
            if not unresolved:
                satisfiable.append(parent_id)
    return list(dict.fromkeys(satisfiable))


def _list_required_children(node: SchemaNode) -> list[UnionId] | None:
    """Return the unions that every value of `node` contains, or None if `node` is contradictory."""
    if isinstance(node, ConstantNode):
        return []
    if isinstance(node, StringNode):
        return None if _exceeds_limit(node.min_length, node.max_length) else []
    if isinstance(node, NumberNode):
        return None if node.is_empty else []
    if isinstance(node, ArrayNode):
        if _exceeds_limit(node.min_items, node.max_items):
            return None
        if node.min_items <= len(node.prefix_items):
            return list(node.prefix_items[: node.min_items])
        return None if node.items is None else [*node.prefix_items, node.items]
    required = [prop.value for prop in node.properties if prop.required]
    min_count = max(node.min_properties, len(required))
    if _exceeds_limit(min_count, node.max_properties) or _lacks_properties(node):
        return None
    return required


def _exceeds_limit(count: int, limit: int | None) -> bool:
    return limit is not None and count > limit


def _lacks_properties(node: ObjectNode) -> bool:
    return not node.additional_properties and node.min_properties > len(node.properties)


def _prune_array(node: ArrayNode, satisfiable: Container[UnionId | None]) -> ArrayNode:
    """End the array before its first item that is unsatisfiable or past `max_items`."""
    for index, union_id in enumerate((*node.prefix_items, node.items)):
        if union_id not in satisfiable or index == node.max_items:
            return replace(node, prefix_items=node.prefix_items[:index], items=None)
    return node


def _prune_object(node: ObjectNode, satisfiable: set[UnionId]) -> ObjectNode:
    """Remove the properties whose key or value is unsatisfiable."""
    removed_keys = [prop.key for prop in node.properties if prop.value not in satisfiable]
    return replace(
        node,
        properties=tuple(prop for prop in node.properties if prop.value in satisfiable),
        additional_properties=tuple(filter(satisfiable.issuperset, node.additional_properties)),
        forbidden_keys=(*node.forbidden_keys, *removed_keys),
    )
