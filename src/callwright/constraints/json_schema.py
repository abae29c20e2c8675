"""Prints schema nodes as simple JSON Schema, for engines that accept no grammar."""

import json
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from callwright.constraints import regexes
from callwright.constraints.string_formats import EXACT_FORMAT_PATTERNS
from callwright.conversation import Schema
from callwright.formats.codecs import Envelope
from callwright.formats.description import Block, Format, Frame
from callwright.schema.ecmascript import normalize_pattern
from callwright.schema.nodes import (
    ANY_STRING,
    ANY_VALUE_ID,
    CONTAINER_NODES,
    ArrayNode,
    ConstantNode,
    NumberNode,
    ObjectNode,
    SchemaGraph,
    SchemaNode,
    StringNode,
    UnionId,
)

# The format that parses the constrained output: [{"name": ..., "arguments": {...}}, ...]
JSON_CALLS_FORMAT = Format(
    "json_calls", Frame("", Envelope(), "", ", ", Block("[", "]"), True), reasoning=()
)


class JsonSchemaPrinter:
    """Prints the calls of one tool. `namespace` prefixes the names of its `definitions`."""

    def __init__(self, graph: SchemaGraph, namespace: str) -> None:
        self.definitions: dict[str, Schema] = {}
        self.unenforced = set(graph.unenforced)
        self._unions = graph.unions
        self._namespace = namespace
        self._queue: list[UnionId] = []

    def build_call_schema(self, tool_name: str, objects: list[ObjectNode]) -> Schema:
        properties = {"name": {"const": tool_name}, "arguments": self._build_union(objects)}
        for union_id in self._queue:  # Building a definition may append to the queue.
            name = f"{self._namespace}{union_id}"
            self.definitions[name] = self._build_union(self._unions[union_id])
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }

    def _build_subschema(self, union_id: UnionId) -> Schema:
        """Return a union of scalars inline, and any other union as a reference."""
        if union_id == ANY_VALUE_ID:
            return {}
        union = self._unions[union_id]
        if not any(isinstance(node, CONTAINER_NODES) for node in union):
            return self._build_union(union)
        name = f"{self._namespace}{union_id}"
        if name not in self.definitions:
            self.definitions[name] = {}
            self._queue.append(union_id)
        return {"$ref": f"#/$defs/{name}"}

    def _build_union(self, union: Sequence[SchemaNode]) -> Schema:
        alternatives = []
        enum_members = []
        for node in union:
            match node:
                case ConstantNode():
                    enum_members.append(json.loads(node.json))
                case NumberNode():
                    alternatives.append(_build_number(node))
                case StringNode():
                    alternatives.append(self._build_string(node))
                case ArrayNode():
                    alternatives.append(self._build_array(node))
                case ObjectNode():
                    alternatives.append(self._build_object(node))
        if enum_members:
            alternatives.append({"enum": enum_members})
        return alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}

    def _build_string(self, node: StringNode) -> Schema:
        schema: dict[str, Any] = {"type": "string"}
        supported = [text for text in node.patterns if regexes.convert_pattern(text) is not None]
        if supported:
            schema["pattern"] = normalize_pattern(supported[0])
        if tuple(supported[:1]) != node.patterns:
            self.unenforced.add("pattern")
        if node.format in EXACT_FORMAT_PATTERNS:
            schema["format"] = node.format
        elif node.format:
            self.unenforced.add("format")
        return schema | _build_size_keywords("Length", node.min_length, node.max_length)

    def _build_array(self, node: ArrayNode) -> Schema:
        schema: dict[str, Any] = {"type": "array"}
        if node.prefix_items:
            schema["prefixItems"] = list(map(self._build_subschema, node.prefix_items))
        schema["items"] = False if node.items is None else self._build_subschema(node.items)
        if node.unique_items:
            self.unenforced.add("uniqueItems")
        return schema | _build_size_keywords("Items", node.min_items, node.max_items)

    def _build_object(self, node: ObjectNode) -> Schema:
        key_unions = [self._unions[key_id] for key_id, _ in node.additional_properties]
        if node.forbidden_keys or any(union != (ANY_STRING,) for union in key_unions):
            self.unenforced.add("propertyNames")
        value_ids = dict.fromkeys(value_id for _, value_id in node.additional_properties)
        value_schemas = list(map(self._build_subschema, value_ids))
        additional: Schema | bool = False
        if value_schemas:
            additional = value_schemas[0] if len(value_schemas) == 1 else {"anyOf": value_schemas}
        schema: dict[str, Any] = {
            "type": "object",
            "properties": {prop.key: self._build_subschema(prop.value) for prop in node.properties},
            "required": [prop.key for prop in node.properties if prop.required],
            "additionalProperties": additional,
        }
        size_keywords = _build_size_keywords("Properties", node.min_properties, node.max_properties)
        if node.properties:  # Engines count properties only in an object that declares none.
            self.unenforced.update(size_keywords)
            return schema
        return schema | size_keywords


def _build_number(node: NumberNode) -> Schema:
    schema: dict[str, Any] = {"type": "integer" if node.integer else "number"}
    for keyword, bound in (("minimum", node.minimum), ("maximum", node.maximum)):
        if bound:
            name = "exclusive" + keyword.title() if bound.exclusive else keyword
            schema[name] = _to_json_number(bound.value)
    if node.multiple_of:
        schema["multipleOf"] = _to_json_number(node.multiple_of)
    return schema


def _build_size_keywords(suffix: str, min_size: int, max_size: int | None) -> dict[str, int]:
    keywords = {}
    if min_size:
        keywords["min" + suffix] = min_size
    if max_size is not None:
        keywords["max" + suffix] = max_size
    return keywords


def _to_json_number(number: Decimal) -> int | float:
    return int(number) if number.as_tuple().exponent == 0 else float(number)
