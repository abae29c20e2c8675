"""Compile a normalized schema with jsonschema-rs, replacing its slow or untimed keywords."""

import decimal
import functools
import json
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import jsonschema_rs
import msgspec

from callwright.conversation import Schema
from callwright.schema.deadline import deadline
from callwright.schema.normalization import append_all_of
from callwright.schema.patterns import MAX_BACKTRACK_LIMIT, TimedPattern, build_regex_options

CONTENT_KEYWORDS = ("contentEncoding", "contentMediaType")
# The library's `uniqueItems` is quadratic in the number of items with equal hashes, such as large
# integers or nested empty arrays. Up to this text length, that costs a few milliseconds.
_MAX_NATIVE_UNIQUE_LENGTH = 2048
# The library compares a value with the branches of a union, or the arrays and objects of an enum,
# one at a time. With more alternatives than this, the deadline is checked for every value.
_MAX_UNTIMED_ALTERNATIVES = 64
_DEADLINE_KEYWORD = "callwright.deadline"
_MAX_INT_DIGITS = 18
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_EXACT_CONTEXT = decimal.Context(
    prec=decimal.MAX_PREC,
    Emax=decimal.MAX_EMAX,
    Emin=decimal.MIN_EMIN,
    traps=[decimal.InvalidOperation, decimal.Inexact],
)
_encode_canonical = msgspec.json.Encoder(order="sorted", decimal_format="number").encode
_check_syntax = jsonschema_rs.JsonTextValidator(True).is_valid


class CompiledSchema:
    """A compiled `schema`. `options` are keyword arguments for jsonschema-rs.

    The constructor raises ValueError if `schema` is invalid.
    """

    def __init__(self, schema: Schema, options: dict[str, Any], has_unique_items: bool) -> None:
        self.schema = schema
        self.options = options
        self.has_unique_items = has_unique_items
        self.text_validator = jsonschema_rs.JsonTextValidator(schema, **options)

    def is_valid(self, text: str | bytes) -> bool:
        """Return whether `text` satisfies the schema. Raises ValueError if it is not JSON."""
        if not self.has_unique_items or len(text) <= _MAX_NATIVE_UNIQUE_LENGTH:
            return self.text_validator.is_valid(text)
        _check_syntax(text)
        return self._value_validator.is_valid(decode_canonical(text))

    @functools.cached_property
    def _value_validator(self) -> jsonschema_rs.Validator:
        # A text validator would round the numbers that it passes to a custom keyword.
        keywords = self.options["keywords"] | {"uniqueItems": _UniqueItemsKeyword}
        options = self.options | {"keywords": keywords}
        return jsonschema_rs.validator_for(self.schema, **options)


def build_validator_options(draft: int | None, key_patterns: list[TimedPattern]) -> dict[str, Any]:
    """Return the jsonschema-rs options for a schema with this declared draft and key patterns."""
    keywords: dict[str, type] = {"pattern": TimedPattern, _DEADLINE_KEYWORD: _DeadlineKeyword}
    if draft in (6, 7):
        keywords |= dict.fromkeys(CONTENT_KEYWORDS, _ContentKeyword)
    uses_backtracking = any(pattern.uses_backtracking for pattern in key_patterns)
    return {
        "validate_formats": True,
        "offline": True,
        "pattern_options": build_regex_options(MAX_BACKTRACK_LIMIT if uses_backtracking else 0),
        "keywords": keywords,
    }


def add_deadline_checks(nodes: Iterable[Schema]) -> None:
    """Check the deadline before each wide union or enum in `nodes` is evaluated.

    The library stops at the first failure, and evaluates `enum`, then `allOf`, then the unions.
    The check therefore goes in `allOf`, and a wide `enum` moves there too, after the check.
    """
    for node in nodes:
        for keyword in ("anyOf", "oneOf", "enum"):
            if keyword in node and _is_wide(node[keyword]):
                append_all_of(node, {_DEADLINE_KEYWORD: True})
                if keyword == "enum":
                    append_all_of(node, {"enum": node.pop("enum")})


def _is_wide(alternatives: object) -> bool:
    if not isinstance(alternatives, list) or len(alternatives) <= _MAX_UNTIMED_ALTERNATIVES:
        return False
    return any(isinstance(alternative, dict | list) for alternative in alternatives)


def parse_decimal(literal: str) -> Decimal:
    """Return the exact value of a JSON number. Raises ValueError if it is out of range."""
    try:
        return _EXACT_CONTEXT.create_decimal(literal)
    except decimal.DecimalException:
        raise ValueError(f"the exponent of the number {literal[:40]} is out of range") from None


def _parse_canonical_number(literal: str) -> int | Decimal:
    """Return the exact value of a JSON number, with one representation for equal numbers."""
    number = parse_decimal(literal).normalize(_EXACT_CONTEXT)
    if number.adjusted() < _MAX_INT_DIGITS and number == int(number):
        return int(number)
    return number


def decode_canonical(text: str | bytes) -> object:
    """Decode the JSON `text` so that equal numbers, such as 1 and 1.0, are encoded identically."""
    data = text.encode() if isinstance(text, str) else text
    has_long_number = b"0" * (_MAX_INT_DIGITS + 1) in data.translate(_DIGITS_TO_ZERO)
    if has_long_number:
        return json.loads(
            data, parse_int=_parse_canonical_integer, parse_float=_parse_canonical_number
        )
    # Every integer is already canonical, so the faster decoder without an integer hook applies.
    return msgspec.json.Decoder(float_hook=_parse_canonical_number).decode(data)


def _parse_canonical_integer(literal: str) -> int | Decimal:
    return int(literal) if len(literal) <= _MAX_INT_DIGITS else _parse_canonical_number(literal)


# jsonschema-rs constructs a custom keyword with its schema, value and path, then calls `validate`
# with each instance. An exception from `validate` means that the instance is invalid.


class _DeadlineKeyword:
    """Rejects every instance once the deadline is exceeded, which ends the validation early."""

    def __init__(self, parent_schema: object, value: object, schema_path: object) -> None:
        pass

    def validate(self, instance: Any) -> None:
        if not deadline.has_time_remaining():
            raise ValueError("exceeds the limit check_seconds")


class _UniqueItemsKeyword:
    """The keyword `uniqueItems` in linear time, for values from `decode_canonical`."""

    def __init__(self, parent_schema: object, is_enabled: bool, schema_path: object) -> None:
        self._is_enabled = is_enabled is True

    def validate(self, instance: Any) -> None:
        if not self._is_enabled or type(instance) is not list:
            return
        encoded_items: set[bytes] = set()
        for encoded in map(_encode_canonical, instance):
            if encoded in encoded_items:
                raise ValueError("has non-unique elements")
            encoded_items.add(encoded)


class _ContentKeyword:
    """`contentEncoding` or `contentMediaType`, which are assertions only in drafts 6 and 7."""

    def __init__(self, parent_schema: Schema, value: object, schema_path: object) -> None:
        keywords = {name: parent_schema[name] for name in CONTENT_KEYWORDS if name in parent_schema}
        self._validator = jsonschema_rs.Draft7Validator(keywords)

    def validate(self, instance: Any) -> None:
        if type(instance) is str and not self._validator.is_valid(instance):
            raise ValueError("does not match its contentEncoding or contentMediaType")
