"""Builds the regular expression for the decimal numbers in a range.

A range is split by sign, then by integer part, then digit by digit. The integers from 17 to 342
become `1[7-9] | [2-9]\\d | [12]\\d\\d | 3([0-3]\\d | 4[0-2])`. Fractional digits are constrained
only where the integer part equals that of a bound. A number with a bound has no exponent, because
no regular expression can compare one.
"""

import json
import math
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from msgspec.structs import replace

from callwright.constraints.expressions import (
    DIGIT,
    NOTHING,
    CharSet,
    Expr,
    Grammar,
    LarkSource,
    build_charset,
    build_choice,
    build_optional,
    build_repeat,
    build_sequence,
)
from callwright.constraints.lark import is_compilable
from callwright.schema.nodes import NumberNode, NumericBound

_MAX_BOUND_DIGITS = 24  # on either side of the decimal point
_MAX_ENUMERATED_MULTIPLES = 256
_MAX_NATIVE_STEP = 1000  # in units of the last digit of the step
_MAX_NATIVE_DECIMALS = 4
_MAX_NATIVE_MULTIPLIER = 10**10  # llguidance computes with floats

_NONZERO_DIGIT = build_charset("", "19")
_INTEGER = build_sequence(
    build_optional("-"), build_choice("0", build_sequence(_NONZERO_DIGIT, build_repeat(DIGIT)))
)
# No part has a maximum length, because masking a digit would change the value.
_EXPONENT = build_sequence(
    build_charset("eE"), build_optional(build_charset("+-")), build_repeat(DIGIT, 1)
)
_NUMBER = build_sequence(
    _INTEGER, build_optional(build_sequence(".", build_repeat(DIGIT, 1))), build_optional(_EXPONENT)
)


class _Endpoint(NamedTuple):
    """One end of a range. As a lower bound, a greater tuple is the tighter one."""

    value: Fraction
    exclusive: bool = False

    def __neg__(self) -> "_Endpoint":
        return _Endpoint(-self.value, self.exclusive)


class _FractionEndpoint(NamedTuple):
    """The digits of an endpoint after the decimal point, without trailing zeros."""

    digits: str
    exclusive: bool

    def drop_first_digit(self) -> "_FractionEndpoint":
        return _FractionEndpoint(self.digits[1:], self.exclusive)


def build_number(node: NumberNode, grammar: Grammar) -> Expr:
    """Return the expression for the numbers of `node`."""
    if not (node.minimum or node.maximum or node.multiple_of):
        return _INTEGER if node.integer else _NUMBER
    node = _drop_long_bounds(node, grammar)
    step = node.unit
    if not (node.minimum or node.maximum) and step in (None, 1):
        return _INTEGER if step else _NUMBER
    if not step:
        return _build_signed_range(_to_endpoint(node.minimum), _to_endpoint(node.maximum), None)
    first, last = node.multiplier_range
    decimals = len(_get_fraction_digits(step))
    # For a step of 1, 0.1, 0.01 and so on, limiting the number of decimals is enough.
    if step * 10**decimals != 1:
        if first is not None and last is not None and last - first < _MAX_ENUMERATED_MULTIPLES:
            multiples = (_Endpoint(step * multiplier) for multiplier in range(first, last + 1))
            return build_choice(
                *(_build_signed_range(value, value, decimals) for value in multiples)
            )
        if grammar.is_lark and (native := _build_native_multiples(node, step, decimals)):
            return native
        grammar.unenforced.add("multipleOf")
    low = None if first is None else _Endpoint(step * first)
    high = None if last is None else _Endpoint(step * last)
    return _build_signed_range(low, high, decimals)


def _build_native_multiples(node: NumberNode, step: Fraction, decimals: int) -> LarkSource | None:
    """Return llguidance's built-in rule for the multiples of `step`, if it supports them."""
    if decimals > _MAX_NATIVE_DECIMALS or step * 10**decimals > _MAX_NATIVE_STEP:
        return None
    schema: dict[str, Any] = {"type": "integer" if node.integer else "number"}
    schema["multipleOf"] = float(step)
    for keyword, multiplier in zip(("minimum", "maximum"), node.multiplier_range, strict=True):
        if multiplier is None:
            continue
        if abs(multiplier) >= _MAX_NATIVE_MULTIPLIER:
            return None
        schema[keyword] = float(step * multiplier)
    schema["x-guidance"] = {"whitespace_flexible": False}
    source = LarkSource("%json " + json.dumps(schema))
    return source if is_compilable(source) else None  # It rejects some steps, such as 0.0007.


def _drop_long_bounds(node: NumberNode, grammar: Grammar) -> NumberNode:
    """Remove the keywords that have too many digits, and report them as unenforced."""
    if node.minimum and _has_too_many_digits(node.minimum.value):
        grammar.unenforced.add("minimum")
        node = replace(node, minimum=None)
    if node.maximum and _has_too_many_digits(node.maximum.value):
        grammar.unenforced.add("maximum")
        node = replace(node, maximum=None)
    if node.multiple_of and _has_too_many_digits(node.multiple_of):
        grammar.unenforced.add("multipleOf")
        node = replace(node, multiple_of=None)
    return node


def _has_too_many_digits(value: Decimal) -> bool:
    integer_digits = value.adjusted() + 1
    fraction_digits = -int(value.as_tuple().exponent)
    return value != 0 and max(integer_digits, fraction_digits) > _MAX_BOUND_DIGITS


def _to_endpoint(bound: NumericBound | None) -> _Endpoint | None:
    return _Endpoint(Fraction(bound.value), bound.exclusive) if bound else None


def _to_fraction_endpoint(endpoint: _Endpoint) -> _FractionEndpoint:
    return _FractionEndpoint(_get_fraction_digits(endpoint.value), endpoint.exclusive)


def _get_fraction_digits(value: Fraction) -> str:
    """Return the digits after the decimal point, such as "05" for 1.05."""
    return str(int(value % 1 * 10**_MAX_BOUND_DIGITS)).zfill(_MAX_BOUND_DIGITS).rstrip("0")


def _build_signed_range(
    low: _Endpoint | None, high: _Endpoint | None, decimals: int | None
) -> Expr:
    """Return the numbers from `low` to `high` with at most `decimals` digits after the point."""
    zero = _Endpoint(Fraction(0))
    non_negative = _build_unsigned_range(max(low or zero, zero), high, decimals)
    # A negative number is "-" and a magnitude above zero, so "-0" is not accepted.
    if decimals is None:
        min_magnitude = _Endpoint(Fraction(0), exclusive=True)
    else:
        min_magnitude = _Endpoint(Fraction(1, 10**decimals))
    if high:
        min_magnitude = max(-high, min_magnitude)
    magnitudes = _build_unsigned_range(min_magnitude, -low if low else None, decimals)
    return build_choice(non_negative, build_sequence("-", magnitudes))


def _build_unsigned_range(low: _Endpoint, high: _Endpoint | None, decimals: int | None) -> Expr:
    """Split the range into the integer part of `low`, that of `high`, and those in between."""
    first = math.floor(low.value)
    low_fraction = _to_fraction_endpoint(low)
    last_between: int | None = None
    with_last_integer: Expr = NOTHING
    if high:
        excludes_endpoint = low.exclusive or high.exclusive
        if high.value < low.value or (high.value == low.value and excludes_endpoint):
            return NOTHING
        last = math.floor(high.value)
        high_fraction = _to_fraction_endpoint(high)
        if first == last:
            return build_sequence(
                str(first), _build_fraction(low_fraction, high_fraction, decimals)
            )
        last_between = last - 1
        with_last_integer = build_sequence(
            str(last), _build_fraction(None, high_fraction, decimals)
        )
    return build_choice(
        build_sequence(str(first), _build_fraction(low_fraction, None, decimals)),
        build_sequence(
            _build_integer_range(first + 1, last_between), _build_fraction(None, None, decimals)
        ),
        with_last_integer,
    )


def _build_fraction(
    low: _FractionEndpoint | None,
    high: _FractionEndpoint | None,
    decimals: int | None,
    point: str = ".",
) -> Expr:
    """Return `point` and the fractional digits from `low` to `high`. It is optional if 0 is valid.

    A first digit strictly between those of the endpoints can be followed by any digits. One that
    equals an endpoint's first digit recurses on that endpoint's remaining digits.
    """
    if low and not low.digits and not low.exclusive:
        low = None  # Every fraction is at least zero.
    if high and not high.digits:  # Only zeros can follow.
        if low or high.exclusive:
            return NOTHING
        return build_optional(build_sequence(point, build_repeat("0", 1, decimals)))
    if not high and not low:
        return build_optional(build_sequence(point, build_repeat(DIGIT, 1, decimals)))
    if not high and low and not low.digits:  # Any fraction above zero is valid.
        return build_sequence(point, build_repeat("0"), _NONZERO_DIGIT, build_repeat(DIGIT))
    low_digit = int(low.digits[:1] or 0) if low else -1
    high_digit = int(high.digits[0]) if high else 10
    next_low = low.drop_first_digit() if low else None
    next_high = high.drop_first_digit() if high else None
    remaining = decimals - 1 if decimals else decimals
    if low_digit == high_digit:
        return build_sequence(
            point, str(low_digit), _build_fraction(next_low, next_high, remaining, "")
        )
    digits = build_choice(
        build_sequence(str(low_digit), _build_fraction(next_low, None, remaining, ""))
        if low
        else NOTHING,
        build_sequence(
            _build_digits_between(low_digit, high_digit), build_repeat(DIGIT, 0, remaining)
        ),
        build_sequence(str(high_digit), _build_fraction(None, next_high, remaining, ""))
        if high
        else NOTHING,
    )
    return build_sequence(point, digits) if low else build_optional(build_sequence(point, digits))


def _build_digits_between(low: int, high: int) -> Expr:
    """Return one digit that is greater than `low` and less than `high`."""
    if high - low <= 1:
        return NOTHING
    return CharSet(((ord("0") + low + 1, ord("0") + high - 1),))


def _build_integer_range(low: int, high: int | None) -> Expr:
    """Return the positive integers from `low` to `high` inclusive, split by their length."""
    low_digits = str(low)
    shortest = _build_fixed_length_range(low_digits, "9" * len(low_digits))
    if high is None:
        return build_choice(
            shortest, build_sequence(_NONZERO_DIGIT, build_repeat(DIGIT, len(low_digits)))
        )
    if high < low:
        return NOTHING
    high_digits = str(high)
    if len(low_digits) == len(high_digits):
        return _build_fixed_length_range(low_digits, high_digits)
    intermediate = build_sequence(
        _NONZERO_DIGIT, build_repeat(DIGIT, len(low_digits), len(high_digits) - 2)
    )
    longest = _build_fixed_length_range("1".ljust(len(high_digits), "0"), high_digits)
    return build_choice(shortest, intermediate, longest)


def _build_fixed_length_range(low: str, high: str) -> Expr:
    """Return the digit strings from `low` to `high` inclusive, which have the same length."""
    if not low.strip("0") and not high.strip("9"):
        return build_repeat(DIGIT, len(low), len(low))
    if low[0] == high[0]:
        return build_sequence(low[0], _build_fixed_length_range(low[1:], high[1:]))
    remaining = len(low) - 1
    return build_choice(
        build_sequence(low[0], _build_fixed_length_range(low[1:], "9" * remaining)),
        build_sequence(
            _build_digits_between(int(low[0]), int(high[0])),
            build_repeat(DIGIT, remaining, remaining),
        ),
        build_sequence(high[0], _build_fixed_length_range("0" * remaining, high[1:])),
    )
