"""Rewrite a schema that uses any mixture of drafts 4 to 2020-12 as draft 2020-12.

A validator for one draft ignores the keywords of the others, so no choice of draft enforces a
mixed schema. Malformed assertions are left unchanged, for the validator to report.
"""

import copy
import re
from typing import Any, NamedTuple
from urllib.parse import quote

from callwright.conversation import Schema
from callwright.jsontext import format_pointer
from callwright.schema.ecmascript import normalize_pattern
from callwright.schema.references import SchemaDocument

type SchemaPath = tuple[str | int, ...]

_RECURSIVE_ANCHOR = "callwright.recursive"
# Older drafts allow any value under these names, and none of them asserts anything.
_ANNOTATION_TYPES = {
    "$comment": str,
    "contentEncoding": str,
    "contentMediaType": str,
    "deprecated": bool,
    "examples": list,
    "readOnly": bool,
    "writeOnly": bool,
}
# A schema that has none of these keywords, apart from `$schema` at its root, is left unchanged.
_REWRITTEN_KEYWORDS = frozenset(_ANNOTATION_TYPES) | {
    *("$schema", "$vocabulary", "$id", "id", "$anchor", "$dynamicAnchor", "$dynamicRef"),
    *("$recursiveAnchor", "$recursiveRef", "additionalItems", "dependencies", "patternProperties"),
    *("exclusiveMinimum", "exclusiveMaximum"),
}
_URI_SAFE_POINTER = re.compile(r"#(?:/[\w$./-]*)?", flags=re.ASCII)


class _Reference(NamedTuple):
    """The reference `node[keyword]`, with the schema resource and the target that it names."""

    node: Schema
    keyword: str
    resource: Schema | None
    target: Schema | bool | None


def normalize_schema(root: Schema) -> list[Schema]:
    """Rewrite `root` in place as draft 2020-12, in which the siblings of `$ref` always apply.

    Returns the schema objects of `root`, apart from those that the rewrites added.
    """
    document = SchemaDocument(root)
    nodes = document.list_nodes()
    # Indexing the references reads `$schema`, so it is removed after `list_nodes`.
    root.pop("$schema", None)
    if not any(map(_needs_rewrite, nodes)):
        return nodes
    if any("$recursiveRef" in node for node in nodes):
        for node in nodes:
            _rewrite_recursive_reference(node, document)
        nodes = document.list_nodes()
    # The rewrites move targets, so references are resolved first and relocated by identity.
    references = [
        _Reference(node, keyword, *document.resolve_reference(node, keyword))
        for node in nodes
        for keyword in ("$ref", "$dynamicRef")
        if keyword in node
    ]
    if references:
        for node in nodes:
            _copy_constants(node)
    is_dynamic = any("$dynamicRef" in node for node in nodes)
    for node in filter(_needs_rewrite, nodes):
        _rewrite_identifiers(node, is_dynamic)
        _rewrite_exclusive_bounds(node)
        _rewrite_tuple_items(node)
        _rewrite_dependencies(node)
        _rewrite_pattern_properties(node)
        _remove_malformed_annotations(node)
    if references:
        paths = map_object_paths(root)
        for reference in references:
            _update_reference(reference, paths, is_dynamic)
    return nodes


def format_fragment(path: SchemaPath) -> str:
    """Return the percent-encoded URI fragment that points to `path`."""
    return "#" + quote(format_pointer(path), safe="/$")


def map_object_paths(root: Schema) -> dict[int, SchemaPath]:
    """Return the path of every JSON object in `root`, by the object's `id()`."""
    paths: dict[int, SchemaPath] = {}
    pending: list[tuple[Any, SchemaPath]] = [(root, ())]
    while pending:
        container, path = pending.pop()
        if isinstance(container, dict):
            paths[id(container)] = path
        members = container.items() if isinstance(container, dict) else enumerate(container)
        for key, member in members:
            if isinstance(member, (dict, list)):
                pending.append((member, (*path, key)))
    return paths


def _needs_rewrite(node: Schema) -> bool:
    if not _REWRITTEN_KEYWORDS.isdisjoint(node) or isinstance(node.get("items"), list):
        return True
    return "$ref" in node and not _URI_SAFE_POINTER.fullmatch(str(node["$ref"]))


def _copy_constants(node: Schema) -> None:
    """Detach `const` and `enum` values, so that rewriting a `$ref` target in one changes none."""
    for keyword in ("const", "enum"):
        if keyword in node:
            node[keyword] = copy.deepcopy(node[keyword])


def _update_reference(
    reference: _Reference, paths: dict[int, SchemaPath], is_dynamic: bool
) -> None:
    """Point `reference` at the path that its target has after the rewrites."""
    node, keyword, resource, target = reference
    if isinstance(target, bool):
        # A boolean has no identity by which to find its path, so it is inlined.
        del node[keyword]
        append_all_of(node, target)
    elif id(target) not in paths:
        return  # The validator resolves the reference as written, or reports it.
    elif not is_dynamic:
        node[keyword] = format_fragment(paths[id(target)])
    elif "#/" in node[keyword]:
        resource_uri = node[keyword].partition("#")[0]
        relative_path = paths[id(target)][len(paths[id(resource)]) :]
        node[keyword] = resource_uri + format_fragment(relative_path)


def append_all_of(node: Schema, member: Schema | bool) -> None:
    """Append `member` to the `allOf` of `node`, unless that is malformed."""
    members = node.setdefault("allOf", [])
    if isinstance(members, list):
        members.append(member)


def _add_keywords(node: Schema, keywords: Schema) -> None:
    """Add `keywords` to `node`, under `allOf` if it already has one of them."""
    if node.keys().isdisjoint(keywords):
        node.update(keywords)
    else:
        append_all_of(node, keywords)


def _rewrite_recursive_reference(node: Schema, document: SchemaDocument) -> None:
    if "$recursiveRef" not in node:
        return
    target = document.resolve_target(node, "$recursiveRef")
    reference = node.pop("$recursiveRef")
    if isinstance(target, dict) and target.get("$recursiveAnchor") is True:
        _add_keywords(node, {"$dynamicRef": f"#{_RECURSIVE_ANCHOR}"})
    else:
        _add_keywords(node, {"$ref": reference})


def _rewrite_identifiers(node: Schema, is_dynamic: bool) -> None:
    """Remove ids and anchors, as references become root pointers, unless `is_dynamic`."""
    for keyword in ("$schema", "$vocabulary"):
        node.pop(keyword, None)
    # An `id` that is not a string is a property's schema, if a reference targets `properties`.
    draft_4_identifier = node.pop("id") if isinstance(node.get("id"), str) else None
    identifier = node.pop("$id", draft_4_identifier)
    is_recursive_anchor = node.pop("$recursiveAnchor", None) is True
    if not is_dynamic:
        node.pop("$anchor", None)
        node.pop("$dynamicAnchor", None)
        return
    if is_recursive_anchor:
        node.setdefault("$dynamicAnchor", _RECURSIVE_ANCHOR)
    if isinstance(identifier, str):
        uri, _, anchor = identifier.partition("#")
        if uri:
            node["$id"] = uri
        if anchor and not anchor.startswith("/"):
            node.setdefault("$anchor", anchor)


def _rewrite_exclusive_bounds(node: Schema) -> None:
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if node.get(exclusive) is False:
            del node[exclusive]
        elif node.get(exclusive) is True and bound in node:
            node[exclusive] = node.pop(bound)


def _rewrite_tuple_items(node: Schema) -> None:
    if isinstance(node.get("items"), list):
        prefix_items = node.pop("items")
        keywords = {"prefixItems": prefix_items} if prefix_items else {}
        if "additionalItems" in node:
            keywords["items"] = node.pop("additionalItems")
        if "prefixItems" in node:
            append_all_of(node, keywords)
        else:
            node.update(keywords)
    elif "additionalItems" in node and isinstance(node.get("prefixItems"), list):
        additional_items = node.pop("additionalItems")
        if "items" in node:
            additional_items = {"allOf": [node["items"], additional_items]}
        node["items"] = additional_items


def _rewrite_dependencies(node: Schema) -> None:
    if not isinstance(node.get("dependencies"), dict):
        return
    keywords: Schema = {}
    for name, dependency in node.pop("dependencies").items():
        keyword = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
        keywords.setdefault(keyword, {})[name] = dependency
    _add_keywords(node, keywords)


def _rewrite_pattern_properties(node: Schema) -> None:
    if not isinstance(node.get("patternProperties"), dict):
        return
    members: Schema = {}
    for pattern, member in node["patternProperties"].items():
        normalized = normalize_pattern(pattern)
        if normalized in members:
            append_all_of(node, {"patternProperties": {normalized: member}})
        else:
            members[normalized] = member
    node["patternProperties"] = members


def _remove_malformed_annotations(node: Schema) -> None:
    for keyword in _ANNOTATION_TYPES.keys() & node.keys():
        if not isinstance(node[keyword], _ANNOTATION_TYPES[keyword]):
            del node[keyword]
