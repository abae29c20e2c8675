"""Translates the keywords of a JSON Schema into schema nodes.

For a strict schema, every keyword that nodes can express is applied, and properties keep their
declared order. For a non-strict schema, only types, enums and required keys are applied, and
invalid keywords are ignored.
"""

import time
from collections import Counter
from decimal import Decimal
from typing import Any

import msgspec

from callwright.conversation import Schema
from callwright.limits import Limits
from callwright.schema import keywords
from callwright.schema.branches import UNCONSTRAINED, BranchResolver, BranchUnion
from callwright.schema.keywords import Types, collect_keyword
from callwright.schema.nodes import (
    ANY_OBJECT,
    ANY_STRING,
    ANY_STRING_ID,
    ANY_VALUE_ID,
    BUILT_IN_UNIONS,
    CONTAINER_NODES,
    FALSE,
    NULL,
    TRUE,
    ArrayNode,
    ConstantNode,
    NodeUnion,
    NumberNode,
    NumericBound,
    ObjectNode,
    PropertyNode,
    SchemaGraph,
    SchemaNode,
    StringNode,
    UnionId,
    prune_graph,
)
from callwright.schema.validation import SchemaError, check_schema_depth, validator

# Nodes never express these keywords exactly.
_UNSUPPORTED_KEYWORDS = frozenset(
    {
        *keywords.CONDITIONAL_KEYWORDS,
        *("dependentRequired", "not", "oneOf", "contains", "patternProperties"),
        *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    }
)
_NUMERIC_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# Keywords whose token mask would change a value (2500 to 250), with the type that each applies to.
# Masking `uniqueItems` would replace a repeated item with a different one.
BOUND_TYPES = {
    **dict.fromkeys(_NUMERIC_KEYWORDS, "integer"),
    "maxLength": "string",
    "maxItems": "array",
    "uniqueItems": "array",
    "maxProperties": "object",
}
# An enum member can be checked against these keywords without resolving a reference.
_LOCAL_KEYWORDS = frozenset(
    {*BOUND_TYPES, "pattern", "format", "minLength", "required", "minItems", "minProperties"}
)
_SUBSCHEMA_KEYWORDS = frozenset(
    {"properties", "additionalProperties", "propertyNames", "items", "prefixItems"}
)
_MAX_STEPS = 50_000  # past this, the deepest subschemas accept any value
_MAX_PREFIX_ITEMS = 500  # each nests a rule, and llguidance compiles rules recursively
# llguidance's parser tracks at most 2,000 alternatives at a time.
_MAX_UNION_CONTAINERS = 1500
_MAX_OPTIONAL_PROPERTIES = 500


def interpret_schema(
    encoded_schema: bytes, strict: bool, limits: Limits, mask_bounds: bool = True
) -> SchemaGraph:
    """Return the nodes of a schema. Raises SchemaError if it is too deep, or strict and invalid.

    If `mask_bounds` is false, numeric ranges, `multipleOf`, `maxLength`, `maxItems`, `uniqueItems`
    and `maxProperties` are omitted from the nodes and reported in `SchemaGraph.unenforced`.
    """
    schema = msgspec.json.decode(encoded_schema)
    pattern_bytes = 0
    if strict:
        pattern_bytes = validator(schema, limits).pattern_bytes
    elif isinstance(schema, dict):
        check_schema_depth(schema, limits)
    else:
        schema = {}
    graph = _Interpreter(schema, strict, limits, mask_bounds).build_graph(pattern_bytes)
    return prune_graph(graph, strict)


def _estimate_grammar_steps(node: SchemaNode) -> int:
    """Return a cost that is proportional to the time it takes to build the grammar of `node`."""
    if isinstance(node, ObjectNode):
        return len(node.properties)
    if isinstance(node, StringNode):
        if node.min_length or node.max_length or node.patterns or node.format:
            return 48 + sum(min(len(pattern), 2000) for pattern in node.patterns)
    elif isinstance(node, NumberNode) and (node.minimum or node.maximum or node.multiple_of):
        return 32
    return 1


def _resolve_size_range(parts: list[Schema], suffix: str) -> tuple[int, int | None]:
    """Return the tightest `min` and `max` keywords of `parts` that end in `suffix` ("Items")."""
    if not parts:
        return 0, None
    minimums = collect_keyword(parts, "min" + suffix, (int, float))
    maximums = collect_keyword(parts, "max" + suffix, (int, float))
    return int(max(minimums, default=0)), int(min(maximums)) if maximums else None


def _resolve_bound(parts: list[Schema], keyword: str) -> NumericBound | None:
    """Return the tightest "minimum" or "maximum" of `parts`, including its exclusive form."""
    bounds = []
    for part in parts:
        exclusive = part.get("exclusive" + keyword.title())  # a boolean in draft 4
        if keyword in part:
            bounds.append(NumericBound(Decimal(str(part[keyword])), exclusive is True))
        if type(exclusive) in (int, float):
            bounds.append(NumericBound(Decimal(str(exclusive)), True))
    sign = 1 if keyword == "minimum" else -1
    return max(bounds, key=lambda bound: (sign * bound.value, bound.exclusive), default=None)


class _Interpreter:
    """Builds the graph of one schema breadth first, with one union for each distinct subschema.

    In the methods below, `parts` are the subschemas of one branch. `strict_parts` are the same
    without the bounds that are not masked, and are empty for a non-strict schema.
    """

    def __init__(self, root: Schema, strict: bool, limits: Limits, mask_bounds: bool) -> None:
        self._root = root
        self._strict = strict
        self._limits = limits
        self._mask_bounds = mask_bounds
        self._bounds: set[tuple[str, int]] = set()  # each keyword, with the id of its subschema
        self._enum_check_seconds = 0.0
        self._resolver = BranchResolver(root, strict)
        self._unenforced = self._resolver.unenforced
        self._union_ids: dict[BranchUnion | ConstantNode, UnionId] = {UNCONSTRAINED: ANY_VALUE_ID}
        self._queue: list[BranchUnion | ConstantNode] = []
        self._steps = 0

    def build_graph(self, pattern_bytes: int) -> SchemaGraph:
        root_id = self._enqueue_schemas([self._root])
        unions = list(BUILT_IN_UNIONS)
        distinct_nodes: set[SchemaNode] = set()
        for entry in self._queue:  # Building a union appends its children to the queue.
            union = (entry,) if isinstance(entry, ConstantNode) else self._build_union(entry)
            unions.append(union)
            distinct_nodes.update(union)
        grammar_steps = sum(map(_estimate_grammar_steps, distinct_nodes))
        steps = self._steps + self._resolver.cost // 16 + grammar_steps
        bound_counts = Counter(keyword for keyword, _ in self._bounds) if self._bounds else {}
        if not self._mask_bounds:
            self._unenforced.update(bound_counts)
        unenforced = frozenset(self._unenforced if self._strict else ())
        return SchemaGraph(unions, root_id, unenforced, steps, pattern_bytes, bound_counts)

    def _enqueue_schemas(self, schemas: list[Any]) -> UnionId:
        """Return the id of the union for the values that are valid under all of `schemas`."""
        branches = self._resolver.intersect_schemas(schemas)
        self._steps += 1 + len(schemas) + len(branches) // 16
        return self._enqueue_entry(branches)

    def _enqueue_constant(self, value: Any) -> UnionId:
        if isinstance(value, list | dict) or self._steps > _MAX_STEPS:
            return self._enqueue_schemas([{"const": value}])
        self._steps += 2
        return self._enqueue_entry(ConstantNode(msgspec.json.encode(value).decode()))

    def _enqueue_entry(self, entry: BranchUnion | ConstantNode) -> UnionId:
        union_id = self._union_ids.get(entry)
        if union_id is None:
            union_id = self._union_ids[entry] = len(BUILT_IN_UNIONS) + len(self._queue)
            self._queue.append(entry)
        return union_id

    def _build_union(self, branches: BranchUnion) -> NodeUnion:
        nodes: list[SchemaNode] = []
        for branch in branches:
            self._steps += 1 + len(branch)
            if self._steps > _MAX_STEPS:
                self._unenforced.add("properties")
                return BUILT_IN_UNIONS[ANY_VALUE_ID]
            nodes += self._build_nodes(self._resolver.get_parts(branch))
        if len(nodes) == 1:
            return tuple(nodes)
        return self._limit_containers(tuple(dict.fromkeys(nodes)))

    def _limit_containers(self, union: NodeUnion) -> NodeUnion:
        """Replace the arrays and objects of `union` by unconstrained ones if there are too many."""
        containers = [node for node in union if isinstance(node, CONTAINER_NODES)]
        if len(containers) <= _MAX_UNION_CONTAINERS:
            return union
        self._unenforced.update(("anyOf", "enum"))
        scalars = [node for node in union if not isinstance(node, CONTAINER_NODES)]
        relaxed = (
            ArrayNode() if isinstance(node, ArrayNode) else ANY_OBJECT for node in containers
        )
        return (*scalars, *dict.fromkeys(relaxed))

    def _build_nodes(self, parts: list[Schema]) -> list[SchemaNode]:
        """Return one node for each enum member of a branch, or else for each of its types."""
        types = keywords.resolve_types(parts, self._strict)
        strict_parts = []
        if self._strict:
            for part in parts:
                self._unenforced |= _UNSUPPORTED_KEYWORDS.intersection(part)
                strict_parts.append(self._select_keywords(part, types))
        self._steps += sum(map(len, collect_keyword(parts, "enum", list))) // 8
        enum_members = keywords.resolve_enum(parts, types, self._strict)
        if enum_members is not None:
            valid_members = self._select_enum_members(enum_members, strict_parts)
            return list(map(self._build_constant, valid_members))
        nodes: list[SchemaNode] = []
        if "string" in types:
            nodes.append(self._build_string(strict_parts))
        if "integer" in types:
            nodes.append(self._build_number(strict_parts, integer="number" not in types))
        if "boolean" in types:
            nodes += (TRUE, FALSE)
        if "null" in types:
            nodes.append(NULL)
        if "array" in types:
            nodes.append(self._build_array(parts, strict_parts))
        if "object" in types:
            nodes.append(self._build_object(parts, strict_parts))
        return nodes

    def _select_keywords(self, part: Schema, types: Types) -> Schema:
        """Record the bounds of `part`, and return it without them unless bounds are masked."""
        bounds = BOUND_TYPES.keys() & part.keys()
        for keyword in bounds:
            if BOUND_TYPES[keyword] in types and part[keyword] is not False:
                self._bounds.add((keyword, id(part)))
        if self._mask_bounds or not bounds:
            return part
        return {keyword: value for keyword, value in part.items() if keyword not in bounds}

    def _select_enum_members(self, values: list[Any], parts: list[Schema]) -> list[Any]:
        """Return the distinct `values` that are valid under the local keywords of `parts`."""
        members = {keywords.encode_canonical(value): value for value in values}
        for part in parts:
            if any(isinstance(value, dict | list) for value in members.values()):
                self._unenforced |= _SUBSCHEMA_KEYWORDS.intersection(part)
            local_schema = {key: value for key, value in part.items() if key in _LOCAL_KEYWORDS}
            if local_schema:
                members = self._filter_enum_members(members, local_schema)
        return list(members.values())

    def _filter_enum_members(self, members: dict[bytes, Any], schema: Schema) -> dict[bytes, Any]:
        """Return the members, keyed by their JSON, that are valid under `schema`.

        All pattern matches of one root schema share `limits.check_seconds`.
        """
        is_valid = validator(schema, self._limits).is_valid
        if "pattern" not in schema:
            return {encoded: value for encoded, value in members.items() if is_valid(encoded)}
        timeout = self._limits.check_seconds
        timeout_error = SchemaError(
            f"matching its enum members against the pattern {schema['pattern'][:100]!r} "
            f"exceeds the limit check_seconds ({timeout:g} s)"
        )
        valid_members = {}
        for encoded, value in members.items():
            start_time = time.thread_time()
            try:
                if is_valid(encoded):
                    valid_members[encoded] = value
            except ValueError:
                raise timeout_error from None
            self._enum_check_seconds += time.thread_time() - start_time
            if self._enum_check_seconds > timeout:
                raise timeout_error
        return valid_members

    def _build_constant(self, value: Any) -> SchemaNode:
        if isinstance(value, list):
            items = tuple(map(self._enqueue_constant, value))
            return ArrayNode(prefix_items=items, items=None, min_items=len(items))
        if isinstance(value, dict):
            properties = (
                PropertyNode(key, self._enqueue_constant(item), required=True)
                for key, item in value.items()
            )
            return ObjectNode(tuple(properties))
        return ConstantNode(msgspec.json.encode(value).decode())

    def _build_string(self, strict_parts: list[Schema]) -> StringNode:
        if not strict_parts:
            return ANY_STRING
        formats = collect_keyword(strict_parts, "format", str)
        if len(set(formats)) > 1:
            self._unenforced.add("format")
        patterns = tuple(dict.fromkeys(collect_keyword(strict_parts, "pattern", str)))
        min_length, max_length = _resolve_size_range(strict_parts, "Length")
        return StringNode(min_length, max_length, patterns, formats[0] if formats else "")

    def _build_number(self, strict_parts: list[Schema], integer: bool) -> NumberNode:
        if not strict_parts:
            return NumberNode(integer)
        steps = [Decimal(str(step)) for step in collect_keyword(strict_parts, "multipleOf")]
        if len(set(steps)) > 1:
            self._unenforced.add("multipleOf")
        minimum = _resolve_bound(strict_parts, "minimum")
        maximum = _resolve_bound(strict_parts, "maximum")
        return NumberNode(integer, minimum, maximum, max(steps, default=None))

    def _build_array(self, parts: list[Schema], strict_parts: list[Schema]) -> ArrayNode:
        prefix_length = keywords.count_prefix_items(parts)
        *prefix_items, items = (
            self._enqueue_schemas(keywords.collect_item_schemas(parts, index))
            for index in range(min(prefix_length, _MAX_PREFIX_ITEMS) + 1)
        )
        if prefix_length > _MAX_PREFIX_ITEMS:
            self._unenforced.update(("prefixItems", "items"))
            items = ANY_VALUE_ID
        min_items, max_items = _resolve_size_range(strict_parts, "Items")
        unique_items = any(collect_keyword(strict_parts, "uniqueItems"))
        return ArrayNode(tuple(prefix_items), items, min_items, max_items, unique_items)

    def _build_object(self, parts: list[Schema], strict_parts: list[Schema]) -> ObjectNode:
        required_keys: dict[str, None] = {}
        for required in collect_keyword(parts, "required", list):
            required_keys |= {key: None for key in required if type(key) is str}
        keys: dict[str, object] = {}
        for declared in (*collect_keyword(parts, "properties", dict), required_keys):
            keys |= declared
        if len(keys) - len(required_keys) > _MAX_OPTIONAL_PROPERTIES:
            self._unenforced.add("properties")
            properties = [PropertyNode(key, ANY_VALUE_ID, required=True) for key in required_keys]
            return ObjectNode(tuple(properties), ANY_OBJECT.additional_properties)
        properties = []
        for key in keys:
            schemas = keywords.collect_property_schemas(parts, key, self._strict)
            properties.append(
                PropertyNode(key, self._enqueue_schemas(schemas), key in required_keys)
            )
        if not self._strict:
            properties.sort(key=lambda prop: not prop.required)
        key_schemas = collect_keyword(strict_parts, "propertyNames")
        if keys and key_schemas:  # propertyNames is applied only to undeclared keys.
            self._unenforced.add("propertyNames")
        additional = self._build_additional_properties(parts, key_schemas)
        min_count, max_count = _resolve_size_range(strict_parts, "Properties")
        return ObjectNode(tuple(properties), additional, self._strict, min_count, max_count)

    def _build_additional_properties(
        self, parts: list[Schema], key_schemas: list[Any]
    ) -> tuple[tuple[UnionId, UnionId], ...]:
        key_schemas = [{"type": "string"}, *key_schemas]
        alternatives = []
        for pattern, schemas in keywords.iterate_undeclared_properties(parts, self._strict):
            if pattern is not None:
                key_id = self._enqueue_schemas([*key_schemas, {"pattern": pattern}])
            elif self._strict:
                key_id = self._enqueue_schemas(key_schemas)
            else:
                key_id = ANY_STRING_ID
            alternatives.append((key_id, self._enqueue_schemas(schemas)))
        return tuple(alternatives)
