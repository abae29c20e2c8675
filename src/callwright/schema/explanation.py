"""Locate one violation in JSON text that has already failed validation.

jsonschema-rs builds an error, with a copy of the value, for every item in every branch of a union,
which takes gigabytes for a large value. This search requests only boolean results from it, and
stops at the first violation in each branch. It never decides whether a document is valid.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jsonschema_rs
import msgspec
from msgspec import Raw

from callwright.conversation import Schema
from callwright.schema.compilation import CONTENT_KEYWORDS, CompiledSchema, decode_canonical
from callwright.schema.deadline import deadline
from callwright.schema.normalization import format_fragment, map_object_paths
from callwright.schema.patterns import TimedPattern
from callwright.schema.references import SchemaDocument, as_list
from callwright.schema.violations import (
    MAX_VALUE_LENGTH,
    MESSAGE_TEMPLATES,
    SchemaViolation,
    build_extra_keys_violation,
    build_keyword_violation,
    find_missing_key,
    find_size_violation,
    format_json_text,
    merge_branch_violations,
    rank_violation,
    shorten_text,
)

_ROOT_URI = "urn:callwright:schema"
_BATCH_SIZE = 512
# A larger value is not validated before it is searched, which would parse it at every level.
_MAX_PREVALIDATED_BYTES = 1 << 14
# The cost of the library's error is the schema's path count times the value's size in bytes.
_MAX_LIBRARY_ERROR_COST = 1 << 17

_CONTAINER_KEYWORDS = ("const", "enum", "uniqueItems")
# The search does not descend into these keywords, so the library reports their violations.
_DELEGATED_KEYWORDS = ("contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef")
_TYPES_BY_FIRST_BYTE = {ord('"'): "string", ord("["): "array", ord("{"): "object"}
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "string": msgspec.json.Decoder(str),
    "array": msgspec.json.Decoder(list[Raw]),
    "object": msgspec.json.Decoder(dict[str, Raw]),
}
_encode_json = msgspec.json.Encoder(decimal_format="number").encode

# One result for each keyword, computed lazily. None means that the keyword is satisfied.
type _KeywordResults = Iterator[SchemaViolation | None]


class FailureExplainer:
    """Explains failures of the schema `compiled`, which has `path_count` paths to subschemas."""

    def __init__(self, compiled: CompiledSchema, path_count: float) -> None:
        self.document = SchemaDocument(compiled.schema)
        self._options = compiled.options
        self._path_count = path_count
        paths = map_object_paths(compiled.schema)
        # One validator serves every subschema: the instance {"ID": [VALUE, ...]} validates each
        # value against the subschema whose `id()` is ID.
        selectors = {
            str(id(node)): {"items": {"$ref": _ROOT_URI + format_fragment(paths[id(node)])}}
            for node in self.document.list_nodes()
        }
        registry = jsonschema_rs.Registry([(_ROOT_URI, compiled.schema)])
        options = compiled.options | {"registry": registry}
        self._subschemas = CompiledSchema(
            {"properties": selectors}, options, compiled.has_unique_items
        )

    def explain_text(self, text: str | bytes) -> str | None:
        """Return the message for one violation, or None if none is found before the deadline."""
        value = msgspec.json.decode(text, type=Raw)
        try:
            violation = _ViolationSearch(self).find_violation(self.document.root, value)
        except (TimeoutError, RecursionError, ValueError):  # The time or depth limit is exceeded.
            return None
        if violation is None or deadline.is_exceeded:
            return None
        return violation.format_message()

    def are_valid(self, schema: Schema | bool, values: Sequence[Raw]) -> bool:
        """Return whether all `values` satisfy `schema`, which is a node of the document."""
        _check_deadline()
        if isinstance(schema, bool):
            return schema
        return self._subschemas.is_valid(_encode_json({str(id(schema)): values}))

    def matches_keyword(self, schema: Schema, keyword: str, value: Raw) -> bool:
        """Return whether `value` satisfies `schema[keyword]`, ignoring the other keywords."""
        keywords = CONTENT_KEYWORDS if keyword == "contentMediaType" else (keyword,)
        isolated_schema = {name: schema[name] for name in keywords if name in schema}
        compiled = CompiledSchema(isolated_schema, self._options, keyword == "uniqueItems")
        return compiled.is_valid(bytes(value))

    def find_library_error(
        self, schema: Schema, value: Raw
    ) -> jsonschema_rs.ValidationError | None:
        """Return the error that jsonschema-rs reports, or None if it could be expensive."""
        if self._path_count * len(value) > _MAX_LIBRARY_ERROR_COST:
            return None
        try:
            self._subschemas.text_validator.validate(_encode_json({str(id(schema)): [value]}))
        except jsonschema_rs.ValidationError as error:
            return error
        return None


class _Instance:
    """A JSON value whose members are decoded on demand, one level at a time."""

    def __init__(self, raw: Raw) -> None:
        self.raw = raw
        self.json_type = _TYPES_BY_FIRST_BYTE.get(memoryview(raw)[0], "scalar")
        self.violations_by_schema_id: dict[int, SchemaViolation | None] = {}

    @functools.cached_property
    def members(self) -> Any:
        """The characters of a string, or the undecoded members of an array or an object."""
        return _DECODERS[self.json_type].decode(self.raw)


class _ViolationSearch:
    """A depth-first search of one JSON text that visits each schema and value pair once."""

    def __init__(self, explainer: FailureExplainer) -> None:
        self._explainer = explainer
        self._instances_by_value_id: dict[int, _Instance] = {}

    def find_violation(self, schema: Schema | bool | None, value: Raw) -> SchemaViolation | None:
        if schema is False:
            return SchemaViolation("false", f"{format_json_text(value)} is not allowed")
        if not isinstance(schema, dict):
            return None
        instance = self._instances_by_value_id.setdefault(id(value), _Instance(value))
        violations = instance.violations_by_schema_id
        if id(schema) not in violations:
            violations[id(schema)] = None  # This entry ends a cycle of references.
            violations[id(schema)] = self._search_schema(schema, instance)
        return violations[id(schema)]

    def _is_valid(self, schema: Schema | bool, value: Raw) -> bool:
        return self._explainer.are_valid(schema, [value])

    def _search_schema(self, schema: Schema, instance: _Instance) -> SchemaViolation | None:
        _check_deadline()
        is_prevalidated = len(instance.raw) <= _MAX_PREVALIDATED_BYTES
        if is_prevalidated and self._is_valid(schema, instance.raw):
            return None
        for violation in self._evaluate_keywords(schema, instance):
            if violation:
                return violation
        has_delegated_keyword = not schema.keys().isdisjoint(_DELEGATED_KEYWORDS)
        if is_prevalidated or (has_delegated_keyword and not self._is_valid(schema, instance.raw)):
            return self._explain_delegated_keywords(schema, instance)
        return None

    def _evaluate_keywords(self, schema: Schema, instance: _Instance) -> _KeywordResults:
        """Evaluate first the keywords that identify the branch of a union."""
        value = instance.raw
        if "type" in schema and not self._matches_type(schema, instance):
            yield build_keyword_violation(schema, "type", value)
        if instance.json_type != "scalar":
            yield find_size_violation(schema, instance.json_type, len(instance.members), value)
        if instance.json_type == "object":
            yield from self._evaluate_object_keywords(schema, instance)
        elif instance.json_type == "array":
            yield from self._evaluate_array_keywords(schema, instance.members)
        is_container = instance.json_type in ("object", "array")
        for keyword in _CONTAINER_KEYWORDS if is_container else MESSAGE_TEMPLATES:
            if keyword in schema and not self._explainer.matches_keyword(schema, keyword, value):
                yield build_keyword_violation(schema, keyword, value)
        yield from self._evaluate_applicators(schema, value)

    def _matches_type(self, schema: Schema, instance: _Instance) -> bool:
        if instance.json_type == "scalar":
            return self._explainer.matches_keyword(schema, "type", instance.raw)
        return instance.json_type in (as_list(schema["type"]) or [schema["type"]])

    def _evaluate_applicators(self, schema: Schema, value: Raw) -> _KeywordResults:
        """Evaluate the keywords that apply a subschema to `value` itself."""
        yield self.find_violation(self._explainer.document.resolve_target(schema), value)
        for subschema in schema.get("allOf", ()):
            yield self.find_violation(subschema, value)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                yield self._search_union(keyword, schema[keyword], value)
        if "if" in schema:
            branch = "then" if self._is_valid(schema["if"], value) else "else"
            yield self.find_violation(schema.get(branch), value)
        if "not" in schema and self._is_valid(schema["not"], value):
            excluded = format_json_text(_encode_json(schema["not"]))
            yield SchemaViolation("not", f"{excluded} is not allowed for {format_json_text(value)}")

    def _evaluate_array_keywords(self, schema: Schema, items: list[Raw]) -> _KeywordResults:
        prefix_schemas = schema.get("prefixItems", ())
        for index, (item_schema, item) in enumerate(zip(prefix_schemas, items, strict=False)):
            yield self._search_members(item_schema, [index], [item])
        indexes = range(len(prefix_schemas), len(items))
        yield self._search_members(schema.get("items", True), indexes, items[indexes.start :])

    def _evaluate_object_keywords(self, schema: Schema, instance: _Instance) -> _KeywordResults:
        members: dict[str, Raw] = instance.members
        property_violations = []
        for key, subschema in schema.get("properties", {}).items():
            if key in members and (violation := self.find_violation(subschema, members[key])):
                property_violations.append(violation.prepend_key(key))
        # A mismatched discriminator shows that the value belongs to another branch of a union.
        lowest = min(property_violations, key=rank_violation, default=None)
        if lowest and lowest.keyword in ("const", "enum") and len(lowest.path) == 1:
            yield lowest
        yield find_missing_key(schema, members)
        yield from self._evaluate_undeclared_properties(schema, members)
        yield from property_violations
        if "propertyNames" in schema:
            names = _DECODERS["array"].decode(_encode_json(list(members)))
            if violation := self._search_members(schema["propertyNames"], list(members), names):
                yield SchemaViolation("propertyNames", f"property name {violation.reason}")
        for key, subschema in schema.get("dependentSchemas", {}).items():
            if key in members:
                yield self.find_violation(subschema, instance.raw)

    def _evaluate_undeclared_properties(
        self, schema: Schema, members: dict[str, Raw]
    ) -> _KeywordResults:
        """Evaluate `patternProperties` and `additionalProperties`."""
        evaluated_keys = set(schema.get("properties", ()))
        for pattern, subschema in schema.get("patternProperties", {}).items():
            matcher = TimedPattern(schema, pattern, ())
            keys = [key for key in members if matcher.find_mismatch(key) is None]
            evaluated_keys.update(keys)
            yield self._search_members(subschema, keys, [members[key] for key in keys])
        additional_schema = schema.get("additionalProperties", True)
        keys = [key for key in members if key not in evaluated_keys]
        if additional_schema is False and keys:
            yield build_extra_keys_violation(keys)
        yield self._search_members(additional_schema, keys, [members[key] for key in keys])

    def _search_union(
        self, keyword: str, branches: list[Any], value: Raw
    ) -> SchemaViolation | None:
        violations = []
        for branch in branches:
            if violation := self.find_violation(branch, value):
                violations.append(violation)
            elif keyword == "anyOf":
                return None
        valid_branch_count = len(branches) - len(violations)
        if valid_branch_count == 0:
            return merge_branch_violations(violations)
        if valid_branch_count == 1:
            return None
        reason = "is valid under more than one of the schemas listed in the 'oneOf' keyword"
        return SchemaViolation(keyword, f"{format_json_text(value)} {reason}")

    def _search_members(
        self, schema: Schema | bool, keys: Sequence[str | int], values: Sequence[Raw]
    ) -> SchemaViolation | None:
        """Return the first violation among `values`, whose object keys or indexes are `keys`."""
        if schema is True:
            return None
        for batch_start in range(0, len(values), _BATCH_SIZE):
            batch = values[batch_start : batch_start + _BATCH_SIZE]
            if len(batch) > 1 and self._explainer.are_valid(schema, batch):
                continue
            for index, value in enumerate(batch, batch_start):
                if violation := self.find_violation(schema, value):
                    return violation.prepend_key(keys[index])
        return None

    def _explain_delegated_keywords(self, schema: Schema, instance: _Instance) -> SchemaViolation:
        error = self._explainer.find_library_error(schema, instance.raw)
        if error is None:
            keywords = " or ".join(name for name in _DELEGATED_KEYWORDS if name in schema)
            reason = f"is not valid under {keywords or 'the schema'}"
            return SchemaViolation(keywords, f"{format_json_text(instance.raw)} {reason}")
        keyword = error.kind.name
        path = tuple(error.instance_path[2:])  # The first two keys are the selector and index 0.
        is_unevaluated = keyword in ("unevaluatedItems", "unevaluatedProperties")
        if is_unevaluated and not path and isinstance(schema.get(keyword), dict):
            # The library lists the invalid keys or items, but not the keyword that they violate.
            keys = error.kind.as_dict()["unexpected"]
            if instance.json_type == "array":
                # Evaluated items come first, so the last equal item is an unevaluated one.
                keys = _find_equal_items(instance.members, keys[0])[-1:]
            values = [instance.members[key] for key in keys]
            if violation := self._search_members(schema[keyword], keys, values):
                return violation
        return SchemaViolation(keyword, shorten_text(error.message, 3 * MAX_VALUE_LENGTH), path)


def _check_deadline() -> None:
    if not deadline.has_time_remaining():
        raise TimeoutError


def _find_equal_items(items: list[Raw], item_text: str) -> list[int]:
    """Return the indexes of the `items` whose value equals that of the JSON `item_text`."""
    expected = decode_canonical(item_text)
    return [index for index, item in enumerate(items) if decode_canonical(bytes(item)) == expected]
