"""The subsets of JSON Schema that OpenAI and Anthropic accept. They reject any other schema."""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from callwright.conversation import Schema
from callwright.schema import SchemaError, check_schema_depth, validator
from callwright.schema.branches import collect_applied_schemas
from callwright.schema.cache import cache_by_schema
from callwright.schema.references import iter_subschemas

# The vendors reject these keywords at the root of a tool's schema, even without `strict`.
UNSUPPORTED_ROOT_KEYWORDS = ("anyOf", "oneOf", "allOf", "enum", "not")

# The following constants apply to strict schemas.
_COMMON_KEYWORDS = frozenset(
    {"type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf"}
    | {"$ref", "$defs", "definitions", "$schema", "title", "description", "default"}
    | {"pattern", "format", "minItems"}
)
_NUMERIC_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_OPENAI_KEYWORDS = _COMMON_KEYWORDS | _NUMERIC_KEYWORDS | {"maxItems"}
_MESSAGES_KEYWORDS = _COMMON_KEYWORDS | {"allOf"}
_OPENAI_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
)
_MESSAGES_FORMATS = _OPENAI_FORMATS | {"uri"}
# Every subschema must have one of these keywords.
_TYPE_KEYWORDS = frozenset({"type", "enum", "const", "anyOf", "allOf", "$ref"})
# This matches lookarounds, backreferences and word boundaries.
_UNSUPPORTED_REGEX_SYNTAX = re.compile(r"\(\?<?[=!]|\\[1-9bB]")

_OPENAI_MAX_DEPTH = 10
_OPENAI_MAX_PROPERTIES = 5000
_OPENAI_MAX_ENUM_VALUES = 1000
_OPENAI_MAX_CHARACTERS = 120_000  # The total length of property names, enum values and constants.

# Older drafts do not define `$defs`, so a valid schema can have values of any type in it.
_MALFORMED_SCHEMA_ERRORS = (SchemaError, TypeError, AttributeError)


class MessagesSchemaCost(Struct, frozen=True):
    """What one strict schema counts toward the limits of a Messages request."""

    optional_property_count: int
    union_count: int


def merge_root_alternatives(schema: Schema) -> Schema:
    """Return one object schema that has the properties of every alternative in `schema`.

    A property that differs between the alternatives becomes an `anyOf` of its variants.
    """
    variants_by_name: dict[str, dict[bytes, Any]] = {}
    for branch in reversed(collect_applied_schemas(schema)):
        branch_properties = branch.get("properties")
        if not isinstance(branch_properties, dict):
            continue
        for name, variant in branch_properties.items():
            variants_by_name.setdefault(name, {})[msgspec.json.encode(variant)] = variant

    properties = {}
    for name, unique_variants in variants_by_name.items():
        variants = list(unique_variants.values())
        properties[name] = variants[0] if len(variants) == 1 else {"anyOf": variants}
    root = {key: value for key, value in schema.items() if key not in UNSUPPORTED_ROOT_KEYWORDS}
    return root | {"properties": properties}


def is_openai_strict_schema(schema: Schema) -> bool:
    """Return whether OpenAI accepts the valid `schema` with `strict`."""
    try:
        return _check_openai_subset(msgspec.json.encode(schema))
    except _MALFORMED_SCHEMA_ERRORS:
        return False


def compute_messages_cost(schema: Schema) -> MessagesSchemaCost | None:
    """Return the cost of `schema`, or None if Anthropic rejects it with `strict`."""
    try:
        return _compute_encoded_schema_cost(msgspec.json.encode(schema))
    except _MALFORMED_SCHEMA_ERRORS:
        return None


@cache_by_schema
def _check_openai_subset(encoded_schema: bytes) -> bool:
    root = msgspec.json.decode(encoded_schema)
    if root.get("type") != "object" or "anyOf" in root:
        return False
    property_count = 0
    enum_value_count = 0
    character_count = 0
    for node, depth in _iterate_nodes(root):
        if depth > _OPENAI_MAX_DEPTH or not _is_openai_node(node):
            return False
        property_names = node.get("properties", {})
        enum_values = node.get("enum", ())
        property_count += len(property_names)
        enum_value_count += len(enum_values)
        for value in (*property_names, *enum_values, node.get("const", "")):
            character_count += len(str(value))
    return (
        property_count <= _OPENAI_MAX_PROPERTIES
        and enum_value_count <= _OPENAI_MAX_ENUM_VALUES
        and character_count <= _OPENAI_MAX_CHARACTERS
    )


@cache_by_schema
def _compute_encoded_schema_cost(encoded_schema: bytes) -> MessagesSchemaCost | None:
    root = msgspec.json.decode(encoded_schema)
    validator(root)  # A non-strict response format has not been checked for validity yet.
    optional_property_count = 0
    union_count = 0
    for node, _ in _iterate_nodes(root):
        if not _is_messages_node(node):
            return None
        optional_names = node.get("properties", {}).keys() - set(node.get("required", ()))
        optional_property_count += len(optional_names)
        if "anyOf" in node or isinstance(node.get("type"), list):
            union_count += 1
    is_recursive = math.isinf(check_schema_depth(root))
    return None if is_recursive else MessagesSchemaCost(optional_property_count, union_count)


def _iterate_nodes(node: Schema, depth: int = 1) -> Iterator[tuple[Schema, int]]:
    """Yield `node` and its subschemas, each with its depth in nested `properties`."""
    yield node, depth
    for keyword, child in iter_subschemas(node):
        if keyword != "additionalProperties" and isinstance(child, dict):
            child_depth = depth + 1 if keyword == "properties" else depth
            yield from _iterate_nodes(child, child_depth)


def _is_openai_node(node: Schema) -> bool:
    if not _is_supported_node(node, _OPENAI_KEYWORDS, _OPENAI_FORMATS):
        return False
    requires_all_properties = set(node.get("properties", {})) == set(node.get("required", ()))
    has_reference_siblings = "$ref" in node and len(node) > 1
    return requires_all_properties and not has_reference_siblings


def _is_messages_node(node: Schema) -> bool:
    if not _is_supported_node(node, _MESSAGES_KEYWORDS, _MESSAGES_FORMATS):
        return False
    if node.get("minItems", 0) > 1:
        return False
    if "anyOf" in node and ("type" in node or "properties" in node):
        return False
    if any(isinstance(value, dict | list) for value in node.get("enum", ())):
        return False
    return not any(isinstance(child, dict) and "$ref" in child for child in node.get("allOf", ()))


def _is_supported_node(node: Schema, keywords: frozenset[str], formats: frozenset[str]) -> bool:
    """Check the rules that both vendors have, given one vendor's `keywords` and `formats`."""
    if not keywords.issuperset(node) or _TYPE_KEYWORDS.isdisjoint(node):
        return False
    types = node.get("type", ())
    is_object = "object" in types or "properties" in node
    if is_object and node.get("additionalProperties") is not False:
        return False
    if "array" in types and not isinstance(node.get("items"), dict):
        return False
    if not all(isinstance(child, dict) for child in node.get("properties", {}).values()):
        return False
    if "format" in node and node["format"] not in formats:
        return False
    if "$ref" in node and not node["$ref"].startswith("#"):
        return False
    return not _UNSUPPORTED_REGEX_SYNTAX.search(node.get("pattern", ""))
