"""Expands references and combinators into branches, which is disjunctive normal form.

A branch is a list of subschemas, its parts, that all apply to the same value. For example,
`{"allOf": [A, {"anyOf": [B, C]}]}` has the branches `[A, B]` and `[A, C]`. Code that reads a branch
can ignore the references and combinators in its parts.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from callwright.conversation import Schema
from callwright.schema.references import SchemaDocument, as_list, resolve_fragment

type Branch = tuple[int, ...]  # the ids of its parts, which `BranchResolver.get_parts` looks up
type BranchUnion = tuple[Branch, ...]
UNCONSTRAINED: BranchUnion = ((),)

ASSERTION_KEYWORDS = frozenset(
    {
        *("type", "enum", "const", "format", "pattern", "minLength", "maxLength", "multipleOf"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "items", "prefixItems"),
        *("additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems", "contains"),
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
        *("required", "propertyNames", "minProperties", "maxProperties", "dependencies", "not"),
        *("dependentRequired", "dependentSchemas", "if", "oneOf", "$dynamicRef", "$recursiveRef"),
    }
)
# A schema with none of these keywords has one branch, whose only part is the schema itself.
BRANCHING_KEYWORDS = frozenset(
    ("$ref", "$id", "id", "allOf", "anyOf", "oneOf", "if", "not", "nullable")
)
# Intersecting unions takes exponential space, so a union that would exceed this is omitted.
_MAX_PRODUCT_BRANCHES = 32
_MAX_BRANCH_PARTS = 256
_MAX_COST = 500_000
_MAX_DEPTH = 128
# This replaces an omitted union, so that the keys which that union declares remain allowed.
_OPEN_SCHEMA: Schema = {"additionalProperties": True}
_OPEN_UNION: BranchUnion = ((id(_OPEN_SCHEMA),),)
_NULL_SCHEMA: Schema = {"type": "null"}


def collect_applied_schemas(root: Schema) -> list[Schema]:
    """Return `root` and every subschema that can apply to the same value, each once."""
    return BranchResolver(root, strict=False).collect_applied_schemas([root])


class BranchResolver:
    """Computes and caches the branches of the subschemas of `root`."""

    def __init__(self, root: Schema, strict: bool) -> None:
        self.unenforced: set[str] = set()  # the keywords that were omitted from the branches
        self.cost = 0
        self._strict = strict
        self._document = SchemaDocument(root)
        self._has_one_base = True  # every subschema visited so far resolves against the root
        self._schemas = {id(_OPEN_SCHEMA): _OPEN_SCHEMA, id(_NULL_SCHEMA): _NULL_SCHEMA}
        self._unions: dict[int, BranchUnion] = {}

    def get_parts(self, branch: Branch) -> list[Schema]:
        return [self._schemas[part_id] for part_id in branch]

    def intersect_schemas(self, schemas: Sequence[object]) -> BranchUnion:
        """Return the branches of the values that are valid under all of `schemas`."""
        if len(schemas) == 1:
            return self._expand_schema(schemas[0], 0)
        factors = (("allOf", self._expand_schema(schema, 0)) for schema in schemas)
        return self._intersect_unions(factors)

    def collect_applied_schemas(self, schemas: list[Any]) -> list[Schema]:
        """Return `schemas` and every subschema that can apply to the same value, each once."""
        applied: dict[int, Schema] = {}
        pending = list(schemas)
        while pending:
            schema = pending.pop()
            if isinstance(schema, dict) and id(schema) not in applied:
                applied[id(schema)] = schema
                self._track_base(schema)
                pending += [self._resolve_reference(schema), schema.get("then"), schema.get("else")]
                for keyword in ("allOf", "anyOf", "oneOf"):
                    pending += as_list(schema.get(keyword))
        return list(applied.values())

    def _try_add_cost(self, cost: int) -> bool:
        """Add `cost` to the total, and return whether the total is still within the limit."""
        self.cost += cost
        return self.cost <= _MAX_COST

    def _track_base(self, schema: Schema) -> None:
        if ("$id" in schema or "id" in schema) and schema is not self._document.root:
            self._has_one_base = False

    def _resolve_reference(self, schema: Schema) -> Schema | bool | None:
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return None
        # A pointer to a definition of the root, the common case, needs no index of the document.
        if self._has_one_base and reference.startswith("#") and reference.count("/") <= 2:
            target = resolve_fragment(self._document.root, reference[1:])
            if target is not None:
                return target
        self._has_one_base = False  # The target may be inside a subschema that has an $id.
        return self._document.resolve_target(schema)

    def _intersect_unions(self, factors: Iterable[tuple[str, BranchUnion]]) -> BranchUnion:
        """Return the Cartesian product of `factors`, each a union with the keyword it came from."""
        product = UNCONSTRAINED
        for keyword, factor in factors:
            if not product or not factor:
                product = ()
                continue
            if product == UNCONSTRAINED:
                product = factor
                continue
            branch_count = len(product) * len(factor)
            part_count = len(product[0])
            if part_count > _MAX_BRANCH_PARTS or not self._try_add_cost(branch_count * part_count):
                self.unenforced.add(keyword)
                return _OPEN_UNION
            if len(product) > 1 and len(factor) > 1 and branch_count > _MAX_PRODUCT_BRANCHES:
                self.unenforced.add(keyword)
                factor = _OPEN_UNION
            joined = (tuple(dict.fromkeys(left + right)) for left in product for right in factor)
            product = tuple(dict.fromkeys(joined))
        return product

    def _expand_schema(self, schema: object, depth: int) -> BranchUnion:
        if not isinstance(schema, dict):
            return () if schema is False else UNCONSTRAINED
        schema_id = id(schema)
        if schema_id in self._unions:
            return self._unions[schema_id]
        self._schemas[schema_id] = schema
        if BRANCHING_KEYWORDS.isdisjoint(schema):
            union = UNCONSTRAINED if ASSERTION_KEYWORDS.isdisjoint(schema) else ((schema_id,),)
            self._unions[schema_id] = union
            return union
        self._track_base(schema)
        self._unions[schema_id] = UNCONSTRAINED  # A reference cycle reads this placeholder.
        if depth > _MAX_DEPTH:
            self.unenforced.add("$ref")
            return UNCONSTRAINED
        union = self._intersect_unions(self._iterate_factors(schema, depth + 1))
        if schema.get("nullable") is True and not self._strict:
            union += ((id(_NULL_SCHEMA),),)
        self._unions[schema_id] = union
        return union

    def _iterate_factors(self, schema: Schema, depth: int) -> Iterator[tuple[str, BranchUnion]]:
        """Yield each union that a value of `schema` must match, with the keyword it comes from."""
        if "$ref" in schema:
            target = self._resolve_reference(schema)
            if target is None:
                self.unenforced.add("$ref")
            yield "$ref", self._expand_schema(target, depth)
        if not ASSERTION_KEYWORDS.isdisjoint(schema):
            rejects_all_values = schema.get("not") in ({}, True)
            yield "type", () if rejects_all_values else ((id(schema),),)
        for subschema in as_list(schema.get("allOf")):
            yield "allOf", self._expand_schema(subschema, depth)
        alternatives: dict[str, list[Any]] = {
            keyword: as_list(schema[keyword]) for keyword in ("anyOf", "oneOf") if keyword in schema
        }
        if "if" in schema and ("else" in schema or not self._strict):
            alternatives["if"] = [schema.get("then"), schema.get("else")]
        for keyword, subschemas in alternatives.items():
            unions = [self._expand_schema(subschema, depth) for subschema in subschemas]
            if not unions:
                continue
            if self._try_add_cost(sum(map(len, unions))):
                yield keyword, tuple(dict.fromkeys(branch for union in unions for branch in union))
            else:
                self.unenforced.add(keyword)
                yield keyword, _OPEN_UNION
