"""List a schema's subschemas and resolve its references, without opening any URL or file."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from callwright.conversation import Schema

REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
DEFINITION_KEYWORDS = ("$defs", "definitions")
# The value of each of these keywords maps names to subschemas.
_MAPPING_KEYWORDS = frozenset(
    (*DEFINITION_KEYWORDS, "properties", "patternProperties", "dependentSchemas", "dependencies")
)
# The value of each of the additional keywords is one subschema or a list of subschemas.
_SUBSCHEMA_KEYWORDS = _MAPPING_KEYWORDS | {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames", "contains"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties"),
}
_DRAFT_NUMBERS = {"draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 19, "2020-12": 20}
# `urljoin` needs an absolute base URI to resolve relative identifiers. It is never fetched.
_DEFAULT_BASE_URI = "https://schema.invalid/"


def as_list(value: object) -> list[Any]:
    """Return `value` if it is a list, and otherwise an empty list."""
    return value if isinstance(value, list) else []


def iter_subschemas(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Yield the keyword and the subschema for each direct, non-boolean subschema of `schema`."""
    for keyword, value in schema.items():
        if keyword not in _SUBSCHEMA_KEYWORDS:
            continue
        if keyword in _MAPPING_KEYWORDS:
            members = list(value.values()) if isinstance(value, dict) else []
        else:
            members = value if isinstance(value, list) else [value]
        for member in members:
            if isinstance(member, dict):
                yield keyword, member


def get_declared_draft(schema: Schema) -> int | None:
    """Return 4, 6, 7, 19 or 20 if `$schema` names a known draft, and otherwise None."""
    draft_uri = str(schema.get("$schema"))
    for name, draft in _DRAFT_NUMBERS.items():
        if name in draft_uri:
            return draft
    return None


def resolve_fragment(root: Any, fragment: str) -> Schema | bool | None:
    """Return the schema at the JSON pointer `fragment`, whether or not it is percent-encoded."""
    target = _follow_pointer(root, unquote(fragment))
    return _follow_pointer(root, fragment) if target is None else target


def _follow_pointer(root: Any, pointer: str) -> Schema | bool | None:
    prefix, *tokens = pointer.split("/")
    if prefix:  # A JSON pointer is empty or starts with a slash.
        return None
    value = root
    try:
        for token in tokens:
            key = token.replace("~1", "/").replace("~0", "~")
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return value if isinstance(value, dict | bool) else None


class _IdentifierIndex(NamedTuple):
    base_uris: dict[int, str]  # By the `id()` of each subschema.
    schemas_by_uri: dict[str, Schema]


class SchemaDocument:
    """A root schema, whose `$id`s and anchors are indexed on first use."""

    def __init__(self, root: Schema) -> None:
        self.root = root

    def resolve_target(self, schema: Schema, keyword: str = "$ref") -> Schema | bool | None:
        """Return the target of the reference `schema[keyword]`, or None if it does not resolve."""
        return self.resolve_reference(schema, keyword)[1]

    def resolve_reference(
        self, schema: Schema, keyword: str
    ) -> tuple[Schema | None, Schema | bool | None]:
        """Return the schema resource that `schema[keyword]` names, and the target inside it."""
        reference = schema.get(keyword)
        if not isinstance(reference, str):
            return None, None
        base_uris, schemas_by_uri = self._index
        root_base_uri = base_uris[id(self.root)]
        # Schema generators that give every subschema an id still write pointers from the root.
        for base_uri in (base_uris.get(id(schema), root_base_uri), root_base_uri):
            target_uri = _join_uri(base_uri, reference)
            resource_uri, _, fragment = target_uri.partition("#")
            resource = schemas_by_uri.get(resource_uri)
            if target_uri in schemas_by_uri:
                return resource, schemas_by_uri[target_uri]
            target = resolve_fragment(resource, fragment)
            if target is not None:
                return resource, target
        return None, None

    def list_nodes(self) -> list[Schema]:
        """Return every schema object once, including reference targets under unknown keywords."""
        nodes: dict[int, Schema] = {}
        pending: list[object] = [self.root]
        while pending:
            node = pending.pop()
            if not isinstance(node, dict) or id(node) in nodes:
                continue
            nodes[id(node)] = node
            if not _SUBSCHEMA_KEYWORDS.isdisjoint(node):  # Most nodes are leaves.
                pending += [member for _, member in iter_subschemas(node)]
            for keyword in REFERENCE_KEYWORDS:
                if keyword in node:
                    pending.append(self.resolve_target(node, keyword))
        return list(nodes.values())

    @cached_property
    def _index(self) -> _IdentifierIndex:
        base_uris: dict[int, str] = {}
        schemas_by_uri = {_DEFAULT_BASE_URI: self.root}
        draft = get_declared_draft(self.root)
        pending = [(self.root, _DEFAULT_BASE_URI)]
        while pending:
            schema, base_uri = pending.pop()
            if id(schema) in base_uris:
                continue
            identifier = self._get_identifier(schema, draft)
            if isinstance(identifier, str):
                uri = _join_uri(base_uri, identifier)
                # An id such as "#/properties/a" must not shadow the pointer that it resembles.
                if "#/" not in uri:
                    schemas_by_uri.setdefault(uri.removesuffix("#"), schema)
                if "$id" in schema or draft in (None, 4):
                    base_uri = uri.partition("#")[0]
                    schemas_by_uri.setdefault(base_uri, schema)
            for keyword in ("$anchor", "$dynamicAnchor"):
                if keyword in schema:
                    schemas_by_uri.setdefault(f"{base_uri}#{schema[keyword]}", schema)
            base_uris[id(schema)] = base_uri
            if not _SUBSCHEMA_KEYWORDS.isdisjoint(schema):  # Most nodes are leaves.
                pending += [(member, base_uri) for _, member in iter_subschemas(schema)]
        return _IdentifierIndex(base_uris, schemas_by_uri)

    def _get_identifier(self, schema: Schema, draft: int | None) -> object:
        if "$ref" in schema and draft in (4, 6, 7) and schema is not self.root:
            return None  # In these drafts, an id does not change the base URI of a sibling `$ref`.
        return schema.get("$id", schema.get("id"))


def _join_uri(base_uri: str, reference: str) -> str:
    if reference.startswith("#"):  # `urljoin` would drop a base URI such as "urn:x".
        return base_uri + reference
    try:
        return urljoin(base_uri, reference)
    except ValueError:
        return reference
