"""Pattern matching under `limits.check_seconds`."""

import json
import random

import pytest

from callwright.limits import Limits
from callwright.schema import SchemaError, validator

WIDE_PATTERN = "a[ab]{5000}c"
RANDOM_TEXT = "".join(random.Random(0).choices("ab", k=50_000))
EXPONENTIAL_PATTERN = r"^(?=a)(a+)+\1$"
EXPONENTIAL_TEXT = "a" * 60 + "b"
LOOKBEHIND_PATTERN = r"(?<![\w-])rm -rf"


@pytest.mark.parametrize("pattern", ["a{9}", "(?=a)"])
def test_timeout_fails_the_value_even_under_not(pattern):
    schema = {"items": {"pattern": pattern}}
    text = json.dumps(["a" * 9, 1] * 50)
    assert validator(schema).problem(text) is None
    assert 'at /0: "b" does not match' in validator(schema).problem('["b"]')
    limits = Limits(check_seconds=1e-9)
    assert "check_seconds" in validator(schema, limits).problem(text)
    assert "check_seconds" in validator({"not": schema}, limits).problem(text)


def test_linear_engine_matches_nested_quantifiers():
    message = validator({"pattern": "^(a+)+$"}).problem(json.dumps("a" * 10_000 + "b"))
    assert "does not match" in message


def test_values_are_validated_under_many_key_patterns():
    key_patterns = {f"^a{index}": {"type": "string"} for index in range(100)}
    compiled = validator({"patternProperties": key_patterns})
    assert compiled.problem(json.dumps({"a1": "x" * 30_000})) is None
    assert "at /a1" in compiled.problem('{"a1": 1}')


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": WIDE_PATTERN}, RANDOM_TEXT),
        ({"patternProperties": {WIDE_PATTERN: {}}}, {RANDOM_TEXT: 1}),
        ({"pattern": EXPONENTIAL_PATTERN}, EXPONENTIAL_TEXT),
        ({"not": {"pattern": EXPONENTIAL_PATTERN}}, EXPONENTIAL_TEXT),
        ({"patternProperties": {EXPONENTIAL_PATTERN: False}}, {EXPONENTIAL_TEXT: 1}),
    ],
    ids=range(5),
)
def test_expensive_match_is_reported_as_a_timeout_not_a_mismatch(schema, value):
    compiled = validator(schema, Limits(check_seconds=0.01))
    assert "check_seconds" in compiled.problem(json.dumps(value))


def test_exponential_pattern_matches_a_short_text():
    assert validator({"pattern": EXPONENTIAL_PATTERN}).is_valid('"aa"')


@pytest.mark.parametrize(
    ("schema", "is_key"),
    [
        ({"not": {"pattern": LOOKBEHIND_PATTERN}}, False),
        ({"pattern": "^((?!rm -rf).)*$"}, False),
        ({"patternProperties": {LOOKBEHIND_PATTERN: False}}, True),
    ],
)
def test_backtracking_pattern_gives_the_correct_result_on_a_long_text(schema, is_key):
    for suffix, is_valid in [("", True), ("rm -rf x", False)]:
        text = "echo hi; " * 3400 + suffix
        value = {text: 1} if is_key else text
        assert validator(schema).is_valid(json.dumps(value)) == is_valid


def test_invalid_pattern_error_names_its_pointer():
    expected_message = r'^at #/items/pattern: "\(" is not a regex, or is too large$'
    with pytest.raises(SchemaError, match=expected_message):
        validator({"items": {"pattern": "("}})
