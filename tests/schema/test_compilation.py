"""Exact numbers, and the keywords that replace or time those of jsonschema-rs."""

import itertools
import json
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from callwright.limits import Limits
from callwright.schema import validator
from tests.schema.builders import build_object


@pytest.mark.parametrize("padding_count", [0, 1000])
@pytest.mark.parametrize(
    ("items", "is_unique"),
    [
        ("1, 1.0", False),
        ("0, -0.0", False),
        ("1e30, 1" + "0" * 30, False),
        ("1e17, 1" + "0" * 17, False),
        ("1e18, 1" + "0" * 18, False),
        ('{"a": [1.50], "b": 2}, {"b": 2e0, "a": [15e-1]}', False),
        (r'"a", "\u0061"', False),
        ('1, true, "1", [1], 0, false, null, [], {}, 1.5, "1.5"', True),
        ("0.1, 0.10000000000000000001, 1e400, 2e400, 1e-400, 0", True),
    ],
)
def test_unique_items_compares_exact_values(items, is_unique, padding_count):
    text = "[" + "".join(f'"p{index}",' for index in range(padding_count)) + items + "]"
    assert validator({"uniqueItems": True}).is_valid(text) == is_unique
    assert validator({"not": {"uniqueItems": True}}).is_valid(text) != is_unique


def test_unique_items_with_many_hash_collisions():
    # A quadratic comparison of these items takes minutes.
    items = [10**30 + index for index in range(30_000)]
    items += itertools.product([[], [[]]], repeat=12)
    compiled = validator(build_object(e={"uniqueItems": True}))
    assert compiled.problem(json.dumps({"e": items})) is None
    assert compiled.problem(json.dumps({"e": [*items, 1e30]})).endswith("non-unique elements")


@pytest.mark.parametrize("bound", [0.01, 0.3, 7, 1e23, 1.5e-9, 2**53 + 1, 10**30])
def test_numeric_keywords_agree_with_rational_arithmetic(bound):
    generator = random.Random(0)
    exact_bound = Fraction(str(bound))
    for _ in range(100):
        factor = generator.choice([1, -1, generator.randrange(10**25)])
        mantissa = int(exact_bound * 10**40) * factor + generator.choice([0, 0, 1, -1])
        text = f"{mantissa}e{generator.choice([-40, -40, -41, -400, 400, -10_050, 10_050])}"
        value = Fraction(text)
        assert validator({"multipleOf": bound}).is_valid(text) == (value % exact_bound == 0)
        assert validator({"maximum": bound}).is_valid(text) == (value <= exact_bound)
        assert validator({"exclusiveMinimum": bound}).is_valid(text) == (value > exact_bound)
        assert validator({"const": bound}).is_valid(text) == (value == exact_bound)


def test_bound_keeps_more_digits_than_a_float():
    compiled = validator({"maximum": Decimal("0.12345678901234567890123")})
    assert compiled.is_valid("0.12345678901234567890123")
    assert not compiled.is_valid("0.12345678901234567890124")


@pytest.mark.parametrize(
    "item_schema",
    [
        {"enum": [{"k": index} for index in range(100)]},
        {"anyOf": [build_object(k={"maximum": index}) for index in range(100)]},
        {"oneOf": [build_object(k={"const": index}) for index in range(100)]},
    ],
    ids=["enum", "anyOf", "oneOf"],
)
def test_wide_enum_or_union_is_validated_under_the_timeout(item_schema):
    schema = {"items": item_schema}
    text = json.dumps([{"k": 99}] * 100)
    assert validator(schema).problem(text) is None
    assert validator(schema).problem('[{"k": 100}]').startswith("at /0")
    limits = Limits(check_seconds=1e-9)
    assert "check_seconds" in validator(schema, limits).problem(text)
    assert "check_seconds" in validator({"not": schema}, limits).problem(text)
    # The deadline also applies to values that match no alternative.
    exclusion = {"not": {"contains": item_schema}}
    assert validator(exclusion).problem('[{"k": 100}]') is None
    assert "check_seconds" in validator(exclusion, limits).problem('[{"k": 100}]')


@pytest.mark.parametrize("text", ["1e400", "9" * 400, "[1e-400]"], ids=range(3))
def test_wide_union_accepts_numbers_outside_the_float_range(text):
    branches = [{"const": index} for index in range(100)]
    compiled = validator({"anyOf": [*branches, {"type": ["number", "array"]}]})
    assert compiled.problem(text) is None
