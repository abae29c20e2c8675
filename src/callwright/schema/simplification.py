"""Simplify tool schemas for chat templates that traverse a schema and support only a subset."""

from typing import Any

from callwright.conversation import Schema
from callwright.schema.references import DEFINITION_KEYWORDS, SchemaDocument

# The values of these keywords are instances, so a `$ref` inside them is not a reference.
_INSTANCE_KEYWORDS = ("const", "default", "enum", "examples")
# Inlining can grow a schema exponentially, so it stops at these limits.
_MAX_INLINED_NODES = 4096
_MAX_INLINED_DEPTH = 8


def add_object_defaults(schema: Schema) -> Schema:
    """Add `type` and `properties` if they are missing, since parameters are always an object."""
    result = dict(schema)
    result.setdefault("type", "object")
    result.setdefault("properties", {})
    return result


def inline_references(root: Schema) -> Schema:
    """Replace each `$ref` with its target. A recursive reference is expanded once."""
    document = SchemaDocument(root)
    inlined_count = 0

    def inline_keyword(keyword: str, value: Any, target_ids: tuple[int, ...]) -> Any:
        if keyword == "properties" and isinstance(value, dict):
            return {name: inline_node(child, target_ids) for name, child in value.items()}
        if keyword in _INSTANCE_KEYWORDS:
            return value
        return inline_node(value, target_ids)

    def inline_node(node: Any, target_ids: tuple[int, ...]) -> Any:
        """`target_ids` identifies the reference targets that enclose `node`."""
        nonlocal inlined_count
        if target_ids:
            inlined_count += 1
        if isinstance(node, list):
            return [inline_node(child, target_ids) for child in node]
        if not isinstance(node, dict):
            return node
        siblings = {
            keyword: inline_keyword(keyword, value, target_ids)
            for keyword, value in node.items()
            if keyword != "$ref" and keyword not in DEFINITION_KEYWORDS
        }
        target = document.resolve_target(node) if isinstance(node.get("$ref"), str) else None
        if not isinstance(target, dict):
            return siblings
        is_at_limit = len(target_ids) >= _MAX_INLINED_DEPTH or inlined_count > _MAX_INLINED_NODES
        if is_at_limit or id(target) in target_ids:
            return {"type": target.get("type", "object")} | siblings
        return inline_node(target, (*target_ids, id(target))) | siblings

    result: Schema = inline_node(root, ())
    return result


def simplify_schema(node: Any, default_type: str = "string") -> Schema:
    """Keep what every template supports: one type, a description, an enum, properties and items."""
    schema = _merge_first_branches(node if isinstance(node, dict) else {})
    type_name = _select_type(schema, default_type)
    result: Schema = {"type": type_name, "description": str(schema.get("description") or "")}
    enum = schema.get("enum")
    if isinstance(enum, list) and all(isinstance(value, str) for value in enum):
        result["enum"] = enum
    if type_name == "array":
        result["items"] = simplify_schema(schema.get("items"))
    if type_name == "object":
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        required = _get_list(schema, "required")
        result["properties"] = {name: simplify_schema(child) for name, child in properties.items()}
        result["required"] = [name for name in properties if name in required]
    return result


def _merge_first_branches(schema: Schema) -> Schema:
    """Merge the first non-null branch of each combinator into `schema`."""
    for keyword in ("anyOf", "oneOf", "allOf"):
        for branch in _get_list(schema, keyword):
            if isinstance(branch, dict) and branch.get("type") != "null":
                schema = branch | schema
                break
    return schema


def _select_type(schema: Schema, default_type: str) -> str:
    """Return the first declared non-null type, or else the type that the keywords imply."""
    for type_name in _get_list(schema, "type") or [schema.get("type")]:
        if isinstance(type_name, str) and type_name != "null":
            return type_name
    if "properties" in schema:
        return "object"
    if "items" in schema:
        return "array"
    return default_type


def _get_list(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
