"""Lazy navigation of a schema, for formats whose values do not show their type.

It reads the same branches and keywords as the grammar does, but resolves only the properties and
items that are visited. Bounds are ignored: a value that violates one keeps its type, so that the
validator rejects it.
"""

import json
from collections.abc import Sequence
from typing import Any

from callwright.conversation import Schema
from callwright.schema import keywords
from callwright.schema.branches import BRANCHING_KEYWORDS, BranchResolver
from callwright.schema.keywords import ALL_TYPES, TYPES_BY_NAME, Types

# A schema with a single `type` and none of these needs no resolution.
_RESOLVED_KEYWORDS = BRANCHING_KEYWORDS | {"enum", "const"}
_UNDECLARED_KEYWORDS = frozenset(
    ("additionalProperties", "patternProperties", "unevaluatedProperties")
)


class SchemaCursor:
    """The schema of one value in a tool's arguments. An invalid schema allows every type."""

    __slots__ = ("_factory", "_schemas", "branches", "enum_members", "open_types", "types")

    def __init__(
        self,
        factory: "_CursorFactory",
        schemas: list[Any],
        branches: list[list[Schema]],
        types: Types,
        open_types: Types,
        enum_members: Sequence[Any] = (),
    ) -> None:
        self._factory = factory
        self._schemas = schemas  # the original schemas, before references are resolved
        self.branches = branches  # the parts of each branch that can be an object or an array
        self.types = types
        self.open_types = open_types  # the types that are not limited to `enum_members`
        self.enum_members = enum_members

    def allows_value(self, type_name: str, text: str) -> bool:
        """Whether the type, or else an enum, allows the JSON `text`, which is not a string."""
        if type_name in self.open_types:
            return True
        members = [member for member in self.enum_members if not isinstance(member, str)]
        if not members:
            return False
        try:
            encoded = keywords.encode_canonical(json.loads(text))
        except (ValueError, RecursionError):
            return False
        return any(keywords.encode_canonical(member) == encoded for member in members)

    def is_property_declared(self, key: str) -> bool:
        return any(keywords.is_property_declared(parts, key) for parts in self.branches)

    def collect_applied_schemas(self) -> list[Schema]:
        """Return every subschema that can apply to this value, including conditional ones."""
        if not self._schemas:
            return [part for parts in self.branches for part in parts]
        return self._factory.collect_applied_schemas(self._schemas)

    def count_prefix_items(self) -> int:
        return max(map(keywords.count_prefix_items, self.branches), default=0)

    def get_property(self, key: str) -> "SchemaCursor":
        """Return the cursor of the value of property `key`."""
        factory = self._factory
        branches = self.branches
        if len(branches) == 1 and len(branches[0]) == 1:
            (schema,) = branches[0]
            properties = schema.get("properties")
            is_only_schema = branches[0] is self._schemas  # no other schema can declare a type
            if isinstance(properties, dict) and key in properties:
                cursor = factory.resolve_schema(properties[key])
                if is_only_schema or cursor.types != ALL_TYPES:
                    return cursor
            elif is_only_schema and _UNDECLARED_KEYWORDS.isdisjoint(schema):
                return SchemaCursor(factory, [], [], ALL_TYPES, ALL_TYPES)
        alternatives = [
            schemas
            for parts in self._filter_branches("object")
            for schemas in self._list_alternatives(parts, key)
        ]
        cursor = factory.resolve_alternatives(alternatives)
        if cursor.types != ALL_TYPES:
            return cursor
        # Branches omit a `then` without an `else`, and the factors of a product that is too large.
        # A type that only those declare is still the best available information.
        applied = self.collect_applied_schemas()
        hints = [
            [properties[key]]
            for properties in keywords.collect_keyword(applied, "properties", dict)
            if key in properties
        ]
        return factory.resolve_alternatives(alternatives + hints) if hints else cursor

    def get_item(self, index: int) -> "SchemaCursor":
        return self._factory.resolve_alternatives(
            [
                keywords.collect_item_schemas(parts, index)
                for parts in self._filter_branches("array")
            ]
        )

    def select_branches(self, key: str, tag: str) -> "SchemaCursor":
        """Return a cursor without the branches in which property `key` cannot equal `tag`."""
        selected = []
        for parts in self.branches:
            value = self._factory.resolve_alternatives(self._list_alternatives(parts, key))
            if tag in value.enum_members or "string" in value.open_types:
                selected.append(parts)
        if not selected:
            return self
        # The original schemas still contain the excluded branches, so they are not passed on.
        return SchemaCursor(self._factory, [], selected, self.types, self.open_types)

    def _filter_branches(self, type_name: str) -> list[list[Schema]]:
        if len(self.branches) == 1:
            return self.branches
        strict = self._factory.strict
        return [
            parts for parts in self.branches if type_name in keywords.resolve_types(parts, strict)
        ]

    def _list_alternatives(self, parts: list[Schema], key: str) -> list[list[Any]]:
        strict = self._factory.strict
        if keywords.is_property_declared(parts, key):
            return [keywords.collect_property_schemas(parts, key, strict)]
        return [schemas for _, schemas in keywords.iterate_undeclared_properties(parts, strict)]


def create_cursor(root: Schema, strict: bool) -> SchemaCursor:
    """Return a cursor at `root`. `strict` must be the same as for the tool's grammar."""
    return _CursorFactory(root, strict).resolve_schema(root)


class _CursorFactory:
    """Creates and caches the cursors of one root schema."""

    __slots__ = ("_branch_resolver", "_cursors", "_root", "strict")

    def __init__(self, root: Schema, strict: bool) -> None:
        self.strict = strict
        self._root = root
        self._branch_resolver: BranchResolver | None = None
        self._cursors: dict[object, SchemaCursor] = {}

    def resolve_schema(self, schema: object) -> SchemaCursor:
        if type(schema) is not dict:
            return self._resolve_conjunction([schema])
        name = schema.get("type")
        types = TYPES_BY_NAME.get(name) if type(name) is str else None
        if types and _RESOLVED_KEYWORDS.isdisjoint(schema):
            parts = [schema]
            return SchemaCursor(self, parts, [parts], types, types)
        if BRANCHING_KEYWORDS.isdisjoint(schema):
            parts = [schema]
            return self._build_cursor(parts, [parts])
        return self._resolve_conjunction([schema])

    def resolve_alternatives(self, alternatives: list[list[Any]]) -> SchemaCursor:
        """Return the union of `alternatives`, each a list of schemas that all apply."""
        if len(alternatives) == 1 and len(alternatives[0]) == 1:
            return self.resolve_schema(alternatives[0][0])
        cursors = list(dict.fromkeys(map(self._resolve_conjunction, alternatives)))
        # An alternative that allows every type gives no information about the value.
        cursors = [cursor for cursor in cursors if cursor.types != ALL_TYPES] or cursors
        if len(cursors) <= 1:
            return cursors[0] if cursors else self._resolve_conjunction([])
        cache_key = tuple(cursors)
        if cache_key not in self._cursors:
            self._cursors[cache_key] = self._merge_cursors(cursors)
        return self._cursors[cache_key]

    def _merge_cursors(self, cursors: list[SchemaCursor]) -> SchemaCursor:
        return SchemaCursor(
            self,
            [schema for cursor in cursors for schema in cursor._schemas],
            [parts for cursor in cursors for parts in cursor.branches],
            frozenset().union(*(cursor.types for cursor in cursors)),
            frozenset().union(*(cursor.open_types for cursor in cursors)),
            [member for cursor in cursors for member in cursor.enum_members],
        )

    def collect_applied_schemas(self, schemas: list[Any]) -> list[Schema]:
        return self._get_branch_resolver().collect_applied_schemas(schemas)

    def _get_branch_resolver(self) -> BranchResolver:
        if self._branch_resolver is None:
            self._branch_resolver = BranchResolver(self._root, self.strict)
        return self._branch_resolver

    def _resolve_conjunction(self, schemas: list[Any]) -> SchemaCursor:
        cache_key = tuple(map(id, schemas))
        if cursor := self._cursors.get(cache_key):
            return cursor
        branch_resolver = self._get_branch_resolver()
        branches = list(map(branch_resolver.get_parts, branch_resolver.intersect_schemas(schemas)))
        cursor = self._cursors[cache_key] = self._build_cursor(schemas, branches)
        return cursor

    def _build_cursor(self, schemas: list[Any], all_branches: list[list[Schema]]) -> SchemaCursor:
        branches = []
        open_types: Types = frozenset()
        enum_members: list[Any] = []
        for parts in all_branches:
            types = keywords.resolve_types(parts, self.strict)
            members = keywords.resolve_enum(parts, types, self.strict)
            if members is None:
                open_types |= types
                if "object" in types or "array" in types:
                    branches.append(parts)
            else:
                enum_members += members
        types = open_types.union(map(keywords.get_type_name, enum_members))
        if enum_members and ("object" in types or "array" in types):
            containers = (member for member in enum_members if isinstance(member, (dict, list)))
            branches += [[keywords.build_container_schema(member)] for member in containers]
        if not types:
            types = open_types = ALL_TYPES
        return SchemaCursor(self, schemas, branches, types, open_types, enum_members)
