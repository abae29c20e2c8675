"""Check that a schema is valid, and validate JSON text against it, offline and in bounded time."""

import functools
import math
from typing import Any

import jsonschema_rs
import msgspec

from callwright.conversation import Schema
from callwright.errors import RequestError
from callwright.jsontext import (
    MAX_DEPTH,
    check_text_depth,
    decode_lossless,
    exceeds_text_depth,
    find_duplicate_key,
    format_pointer,
    iter_objects,
    sum_exponents,
)
from callwright.limits import DEFAULT_LIMITS, Limits
from callwright.schema.budget import estimate_compiled_bytes
from callwright.schema.cache import cache_by_schema
from callwright.schema.compilation import (
    CompiledSchema,
    add_deadline_checks,
    build_validator_options,
    parse_decimal,
)
from callwright.schema.deadline import deadline
from callwright.schema.explanation import FailureExplainer
from callwright.schema.normalization import normalize_schema
from callwright.schema.patterns import SchemaPatterns, collect_patterns, compile_key_patterns
from callwright.schema.references import (
    DEFINITION_KEYWORDS,
    REFERENCE_KEYWORDS,
    SchemaDocument,
    get_declared_draft,
    iter_subschemas,
)
from callwright.schema.violations import shorten_text

_PATTERN_ERROR_PREFIX = "Failed to instantiate keyword class 'pattern': ValueError: "
_MAX_MESSAGE_LENGTH = 300
# Exact arithmetic expands a number's exponent, at up to 0.3 microseconds a digit.
_EXPONENT_DIGITS_PER_SECOND = 3_000_000
_MIN_EXPONENT_CHECK_LENGTH = 1024
# This is the recursion limit of the JSON parser in jsonschema-rs.
_MAX_INSTANCE_DEPTH = 127
_SCHEMA_DEPTH_REASON = f"its JSON nests deeper than the limit of {MAX_DEPTH}"

_encode_json = msgspec.json.Encoder(decimal_format="number").encode
# As a float, the bound 1e23 would be compared as 99999999999999991611392.
_decode_schema = msgspec.json.Decoder(float_hook=parse_decimal).decode


class SchemaError(RequestError):
    """An invalid schema. The message gives the JSON pointer of the error and its reason."""

    def __init__(self, reason: str, pointer: str = "") -> None:
        super().__init__(f"at #{pointer}: {reason}")


class SchemaValidator:
    """Validates JSON text against one schema. `validator()` builds and caches instances."""

    def __init__(self, encoded_schema: bytes, limits: Limits = DEFAULT_LIMITS) -> None:
        schema = _load_schema(encoded_schema)
        self.has_patterns = b'"pattern' in encoded_schema
        patterns = collect_patterns(schema) if self.has_patterns else SchemaPatterns([], [])
        self.pattern_bytes = estimate_compiled_bytes(
            encoded_schema, patterns.value_patterns + patterns.key_patterns, limits
        )
        # A schema's depth is at most its number of objects, so small schemas skip the traversal.
        if encoded_schema.count(b"{") > limits.depth:
            check_schema_depth(schema, limits)
        self._timeout_seconds = limits.check_seconds
        self._key_patterns = compile_key_patterns(patterns.key_patterns)
        options = build_validator_options(get_declared_draft(schema), self._key_patterns)
        add_deadline_checks(normalize_schema(schema))
        has_unique_items = b'"uniqueItems":true' in encoded_schema
        try:
            self._compiled = CompiledSchema(schema, options, has_unique_items)
        except ValueError as error:
            raise _build_schema_error(error) from None

    def is_valid(self, text: str | bytes) -> bool:
        """Return whether `text` satisfies the schema and has no duplicate key.

        Raises ValueError if `text` is not JSON, or if validating it exceeds a limit.
        """
        return self._matches_schema(text) and find_duplicate_key(text) is None

    def problem(self, text: str) -> str | None:
        """Return the validation error for the JSON `text`, or None if it is valid."""
        try:
            if not self._matches_schema(text):
                return self._explain_failure(text)
            pointer = find_duplicate_key(text)
        except ValueError as error:
            if exceeds_text_depth(text, _MAX_INSTANCE_DEPTH):
                return f"it nests deeper than the validator's limit of {_MAX_INSTANCE_DEPTH}"
            return shorten_text(str(error), _MAX_MESSAGE_LENGTH)
        if pointer is None:
            return None
        return f"at {shorten_text(pointer, _MAX_MESSAGE_LENGTH)}: duplicate key"

    def _matches_schema(self, text: str | bytes) -> bool:
        if len(text) > _MIN_EXPONENT_CHECK_LENGTH:
            self._check_exponents(text)
        deadline.start_timer(self._timeout_seconds)
        if self._key_patterns:
            self._measure_key_matches(text)
        is_valid = not deadline.is_exceeded and self._compiled.is_valid(text)
        if deadline.is_exceeded:
            raise ValueError(
                f"validating it exceeds the limit check_seconds ({self._timeout_seconds:g} s)"
            )
        return is_valid

    def _check_exponents(self, text: str | bytes) -> None:
        if sum_exponents(text) > self._timeout_seconds * _EXPONENT_DIGITS_PER_SECOND:
            raise ValueError("expanding its numbers' exponents exceeds the limit check_seconds")

    def _measure_key_matches(self, text: str | bytes) -> None:
        """Match every key in `text` against every key pattern, under the deadline.

        The library's `patternProperties` has no timeout. If all these matches finish in time, the
        subset that the library repeats is also fast enough.
        """
        check_text_depth(text)
        for json_object in iter_objects(decode_lossless(text)):
            for key in json_object:
                if deadline.is_exceeded:
                    return
                for pattern in self._key_patterns:
                    pattern.find_mismatch(key)

    def _explain_failure(self, text: str) -> str:
        explainer = self._explainer  # Its first use compiles a schema, which is not timed.
        deadline.start_timer(self._timeout_seconds)
        return explainer.explain_text(text) or "it is not valid under the schema"

    @functools.cached_property
    def _explainer(self) -> FailureExplainer:
        path_count = _count_paths(self._compiled.schema, MAX_DEPTH)
        return FailureExplainer(self._compiled, path_count)


_get_cached_validator = cache_by_schema(SchemaValidator)


def validator(schema: Schema, limits: Limits = DEFAULT_LIMITS) -> SchemaValidator:
    """Return the cached validator for `schema`. Raises SchemaError if `schema` is not valid."""
    return _get_cached_validator(serialize_schema(schema), limits)


def encode_schema(schema: Schema) -> bytes:
    """Return `schema` as JSON, which serves as a cache key and as an immutable copy.

    Raises SchemaError if `schema` is not JSON or nests too deeply to be decoded again.
    """
    encoded_schema = serialize_schema(schema)
    _check_json_depth(encoded_schema)
    return encoded_schema


def check_schema_depth(root: Schema, limits: Limits = DEFAULT_LIMITS) -> float:
    """Raise SchemaError if the subschemas of `root` nest deeper than `limits.depth`.

    References are followed, and a recursive reference counts once. Returns the number of paths
    from `root` to its subschemas, which is infinite for a recursive schema.
    """
    return _count_paths(root, limits.depth)


def _count_paths(root: Schema, max_depth: int) -> float:
    document = SchemaDocument(root)
    # The height and the path count of each visited subschema, by its `id()`.
    measurements: dict[int, tuple[int, float]] = {}

    def measure_node(node: Schema, depth: int) -> tuple[int, float]:
        height = 1
        path_count = 1.0
        if id(node) in measurements:
            height, path_count = measurements[id(node)]
        elif depth <= max_depth:
            measurements[id(node)] = (0, math.inf)  # Only a recursive reference reads this entry.
            for child in _list_applied_subschemas(node, document):
                child_height, child_path_count = measure_node(child, depth + 1)
                height = max(height, child_height + 1)
                path_count += child_path_count
            measurements[id(node)] = (height, path_count)
        if depth + height - 1 > max_depth:
            raise SchemaError(f"nests deeper than the limit of {max_depth}, references followed")
        return height, path_count

    return measure_node(root, 1)[1]


def _list_applied_subschemas(node: Schema, document: SchemaDocument) -> list[Schema]:
    """Return the reference targets of `node` and its subschemas, excluding definitions."""
    children = [
        child for keyword, child in iter_subschemas(node) if keyword not in DEFINITION_KEYWORDS
    ]
    for keyword in REFERENCE_KEYWORDS:
        if keyword in node and isinstance(target := document.resolve_target(node, keyword), dict):
            children.append(target)
    return children


def serialize_schema(schema: Schema) -> bytes:
    """Return `schema` as JSON, without the depth check of `encode_schema`."""
    try:
        return _encode_json(schema)
    except RecursionError:
        raise SchemaError(_SCHEMA_DEPTH_REASON) from None
    except (TypeError, UnicodeError) as error:
        raise SchemaError(f"the schema is not JSON ({error})") from None


def _check_json_depth(encoded_schema: bytes) -> None:
    if exceeds_text_depth(encoded_schema, MAX_DEPTH):
        raise SchemaError(_SCHEMA_DEPTH_REASON)


def _load_schema(encoded_schema: bytes) -> Schema:
    _check_json_depth(encoded_schema)
    try:
        schema: Any = _decode_schema(encoded_schema)
    except ValueError as error:
        raise SchemaError(str(error)) from None
    if not isinstance(schema, dict):
        received = shorten_text(encoded_schema.decode(), 80)
        raise SchemaError(f"the schema must be an object; received {received}")
    return schema


def _build_schema_error(error: ValueError) -> SchemaError:
    reason = str(error)
    pointer = ""
    if isinstance(error, jsonschema_rs.ValidationError):
        reason = error.message
        pointer = format_pointer(error.instance_path)
    reason = reason.removeprefix(_PATTERN_ERROR_PREFIX)
    reason = reason.replace('is not a "regex"', "is not a regex, or is too large")
    return SchemaError(shorten_text(reason, _MAX_MESSAGE_LENGTH), pointer)
