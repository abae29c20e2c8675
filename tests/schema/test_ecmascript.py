"""Patterns in the syntax that JavaScript accepts without the `u` flag."""

import json

import pytest

from callwright.schema import SchemaError, validator
from callwright.schema.ecmascript import normalize_pattern

# Each case is a pattern, a string for which `new RegExp(pattern).test` is true, and one for which
# it is false.
JAVASCRIPT_CASES = [
    (r"^[\w-.]+$", "a-b.c", "a,b"),
    (r"^[+-\d]+$", "+-1", ","),
    (r"^[\d-a-z]+$", "1-az", "b"),
    (r"^{.*}$", "{a}", "a"),
    (r"^\${.*}$", "${a}", "{a}"),
    (r"^a{,2}$", "a{,2}", "aa"),
    (r"^a{2}]$", "aa]", "a{2}]"),
    (r"^\<a\>$", "<a>", "a"),
    (r"^\a\e\h\_\é$", "aeh_é", "\a\x1b _é"),
    (r"^\xZ\u12$", "xZu12", "\x12"),
    (r"^\cJ\c1[\c1]$", "\n\\c1\x11", "cJc1c"),
    (r"^\101\0\8$", "A\x008", "10108"),
    (r"^(a)\1\2$", "aa\x02", "aaa"),
    (r"^\k<a>$", "k<a>", "a"),
    (r"^(?<a>.)\k<a>$", "bb", "bk<a>"),
    (r"^[[\B]+$", "[B", "]"),
    (r"^(?=a)*b$", "b", "a"),
    (r"^\ud83d\ude00$", "😀", "a"),
    (r"\brm\b(?!x)", "érm", "arm"),
]
OTHER_DIALECT_CASES = [
    (r"^[\p{L}-.]+$", "é-.", "{"),
    (r"^\u{1F600}$", "😀", "u"),
    (r"\Aa\Z", "a", "AaZ"),
]


@pytest.mark.parametrize(
    ("pattern", "matching", "mismatching"), JAVASCRIPT_CASES + OTHER_DIALECT_CASES
)
def test_pattern_matches_expected_strings(pattern, matching, mismatching):
    compiled = validator({"pattern": pattern})
    assert compiled.problem(json.dumps(matching)) is None
    assert json.dumps(pattern, ensure_ascii=False) in compiled.problem(json.dumps(mismatching))
    compiled = validator({"patternProperties": {pattern: {}}, "additionalProperties": False})
    assert compiled.is_valid(json.dumps({matching: 1}))
    assert not compiled.is_valid(json.dumps({mismatching: 1}))
    assert normalize_pattern(normalize_pattern(pattern)) == normalize_pattern(pattern)


@pytest.mark.parametrize("pattern", ["[a", "[a-", "a\\", "[\\", "(a", "a)", "{1}", "[z-a]"])
def test_invalid_pattern_is_rejected(pattern):
    with pytest.raises(SchemaError, match="not a regex"):
        validator({"pattern": pattern})


def test_equivalent_property_patterns_both_apply():
    compiled = validator({"patternProperties": {r"\_": {"minimum": 1}, "_": {"maximum": 1}}})
    assert [compiled.is_valid(json.dumps({"_": value})) for value in range(3)] == [
        False,
        True,
        False,
    ]
