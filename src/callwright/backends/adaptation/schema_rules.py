"""Rules that rewrite valid tool schemas for an upstream that implements less of JSON Schema.

A rewritten schema accepts every value that the original does, and the validator uses the original.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.adaptation.fields import list_objects
from callwright.backends.adaptation.rejection import Rejection
from callwright.backends.adaptation.rule import Rule
from callwright.conversation import Json, Schema

_ARRAY_WORDING = r"\bitems\b|is not of type .object., .boolean."
_UNKNOWN_KEYWORD_WORDING = r"unknown (?:name|field|keyword)|unrecogni[sz]ed|extra inputs"
_OPTIONAL_KEYWORDS = (
    "$schema",
    "additionalProperties",
    "propertyNames",
    "patternProperties",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "uniqueItems",
    "examples",
)
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def propose_schema_rules(rejection: Rejection) -> Iterator[Rule]:
    if rejection.has_wording(_ARRAY_WORDING):
        yield _build_rule(partial(_normalize_array_items), "each array given one schema in items")
    if rejection.has_wording(_UNKNOWN_KEYWORD_WORDING):
        for keyword in _OPTIONAL_KEYWORDS:
            if keyword.lower() in rejection.text:
                edit = partial(_drop_keyword, keyword=keyword)
                yield _build_rule(edit, f"{keyword} removed from schemas")


def _build_rule(edit: partial[bool], change: str) -> Rule:
    adjustment = Adjustment("tools", AdjustmentAction.REPLACED, f"{change} for the upstream")
    return Rule(adjustment=adjustment, edit=edit)


def _iter_schemas(body: Json) -> Iterator[Schema]:
    """Yield every tool's schema and its subschemas. The caller may modify each."""
    pending: list[Any] = []
    for tool in list_objects(body, "tools"):
        for entry in (tool, tool.get("function"), *list_objects(tool, "tools")):
            if type(entry) is dict:
                pending.append(entry.get("parameters") or entry.get("input_schema"))
    while pending:
        node = pending.pop()
        if type(node) is list:
            pending += node
        elif type(node) is dict:
            yield node
            pending += [node[keyword] for keyword in _SUBSCHEMA_KEYWORDS if keyword in node]
            for keyword in _SCHEMA_MAP_KEYWORDS:
                if type(node.get(keyword)) is dict:
                    pending += node[keyword].values()


def _normalize_array_items(body: Json) -> bool:
    is_changed = False
    for schema in _iter_schemas(body):
        types = schema.get("type")
        is_array = types == "array" or (type(types) is list and "array" in types)
        items = schema.get("items")
        if type(items) is list:
            schema["items"] = {"anyOf": items} if items else {}
            is_changed = True
        elif is_array and items is None:
            schema["items"] = {}
            is_changed = True
    return is_changed


def _drop_keyword(body: Json, keyword: str) -> bool:
    schemas = [schema for schema in _iter_schemas(body) if keyword in schema]
    for schema in schemas:
        del schema[keyword]
    return bool(schemas)
