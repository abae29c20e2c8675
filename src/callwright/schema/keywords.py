"""The meaning of the keywords of one branch, shared by grammars and the parser.

`parts` are the subschemas of a branch (see branches.py), which all apply to the same value. Every
function here ignores a keyword whose value is invalid.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from callwright.conversation import Schema
from callwright.schema.references import as_list

type Types = frozenset[str]  # JSON Schema type names; a set with "number" also has "integer"

ALL_TYPES: Types = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))
TYPES_BY_NAME: dict[str, Types] = {name: frozenset((name,)) for name in ALL_TYPES}
TYPES_BY_NAME["number"] = frozenset(("number", "integer"))
STRING_TYPE = TYPES_BY_NAME["string"]
CONDITIONAL_KEYWORDS = ("if", "dependencies", "dependentSchemas")

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
# These can evaluate properties that the parts of a branch do not declare.
_EVALUATING_KEYWORDS = frozenset(
    (*CONDITIONAL_KEYWORDS, "anyOf", "oneOf", "$dynamicRef", "$recursiveRef")
)
_KEY_ENCODER = msgspec.json.Encoder(order="sorted", enc_hook=repr)


def collect_keyword(parts: list[Schema], keyword: str, value_type: Any = object) -> list[Any]:
    """Return the values of `keyword` in `parts` that are instances of `value_type`."""
    return [
        part[keyword] for part in parts if keyword in part and isinstance(part[keyword], value_type)
    ]


def get_type_name(value: object) -> str:
    """Return the narrowest JSON Schema type of `value`, or "" if it is not a JSON value."""
    if isinstance(value, str):
        return "string"
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _TYPE_NAMES.get(type(value), "")


def encode_canonical(value: Any) -> bytes:
    """Encode `value` as JSON that is the same for values that JSON Schema considers equal."""
    return _KEY_ENCODER.encode(_normalize_numbers(value))


def _normalize_numbers(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list):
        return [_normalize_numbers(item) for item in value]
    if isinstance(value, dict):
        return {key: _normalize_numbers(item) for key, item in value.items()}
    return value


def resolve_types(parts: list[Schema], strict: bool) -> Types:
    """Return the types that every part allows. A `type` with an unknown name allows all."""
    types = ALL_TYPES
    for part in parts:
        declared = part.get("type")
        if isinstance(declared, str):
            types &= TYPES_BY_NAME.get(declared, ALL_TYPES)
            continue
        names = as_list(declared)
        if names and all(isinstance(name, str) and name in ALL_TYPES for name in names):
            types &= frozenset().union(*map(TYPES_BY_NAME.__getitem__, names))
    if not strict and types == ALL_TYPES:
        if collect_keyword(parts, "properties", dict):
            return TYPES_BY_NAME["object"]
        if collect_keyword(parts, "items", dict):
            return TYPES_BY_NAME["array"]
    return types


def resolve_enum(parts: list[Schema], types: Types, strict: bool) -> list[Any] | None:
    """Return the values of `types` that every `enum` and `const` lists, or None if there is none.

    Outside a strict schema, enums that leave no value are ignored.
    """
    enums = []
    for part in parts:
        if "const" in part:
            enums.append([part["const"]])
        if isinstance(part.get("enum"), list):
            enums.append(part["enum"])
    if not enums:
        return None
    members = [value for value in enums[0] if get_type_name(value) in types]
    for other in enums[1:]:
        other_keys = set(map(_get_equality_key, other))
        members = [value for value in members if _get_equality_key(value) in other_keys]
    return members if members or strict else None


def _get_equality_key(value: Any) -> str | bytes:
    return value if isinstance(value, str) else encode_canonical(value)


def build_container_schema(value: list[Any] | dict[str, Any]) -> Schema:
    """Return a schema that gives each item or property of `value` as a `const`."""
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [{"const": item} for item in value]}
    return {"type": "object", "properties": {key: {"const": item} for key, item in value.items()}}


def is_property_declared(parts: list[Schema], key: str) -> bool:
    for part in parts:
        properties = part.get("properties")
        if isinstance(properties, dict) and key in properties:
            return True
    return False


def collect_property_schemas(parts: list[Schema], key: str, strict: bool) -> list[Any]:
    """Return the schemas that all apply to the value of the declared or required property `key`."""
    schemas = []
    for part in parts:
        properties = part.get("properties")
        if isinstance(properties, dict) and key in properties:
            schemas.append(properties[key])
        elif "patternProperties" not in part and (strict or not properties):
            schemas.append(part.get("additionalProperties"))
    return schemas


def iterate_undeclared_properties(
    parts: list[Schema], strict: bool
) -> Iterator[tuple[str | None, list[Any]]]:
    """Yield each alternative for an undeclared property: its key's pattern, and its schemas.

    The pattern is None for `additionalProperties`.
    """
    for schemas_by_pattern in collect_keyword(parts, "patternProperties", dict):
        for pattern, schema in schemas_by_pattern.items():
            yield pattern, [schema]
    additional = collect_keyword(parts, "additionalProperties")
    unevaluated = collect_keyword(parts, "unevaluatedProperties")
    # The two keywords are equivalent where only this branch can evaluate a property.
    if len(unevaluated) == 1 and all(_EVALUATING_KEYWORDS.isdisjoint(part) for part in parts):
        additional = additional or unevaluated
    if strict:
        yield None, additional
        return
    # A non-strict object that declares properties is closed, unless it explicitly allows others.
    is_open = not any(collect_keyword(parts, "properties", dict))
    allowed = [schema for schema in additional or [is_open] if schema is not False]
    if allowed:
        yield None, allowed


def count_prefix_items(parts: list[Schema]) -> int:
    return max((len(prefix) for prefix, _ in _iterate_item_layouts(parts)), default=0)


def collect_item_schemas(parts: list[Schema], index: int) -> list[Any]:
    """Return the schemas that all apply to the array item at `index`."""
    layouts = _iterate_item_layouts(parts)
    return [prefix[index] if index < len(prefix) else remaining for prefix, remaining in layouts]


def _iterate_item_layouts(parts: list[Schema]) -> Iterator[tuple[list[Any], Any]]:
    """Yield the schemas of the leading items and of the remaining items, in any draft's syntax."""
    for part in parts:
        prefix, items = part.get("prefixItems"), part.get("items")
        if isinstance(items, list):
            yield items, part.get("additionalItems")
            if isinstance(prefix, list):
                yield prefix, None
        else:
            yield as_list(prefix), items
            if isinstance(prefix, list) and "additionalItems" in part:
                yield prefix, part["additionalItems"]
