"""The cost of a schema toward `limits.pattern_bytes`."""

import pytest

from callwright.errors import RequestError
from callwright.limits import Limits
from callwright.schema import validator

SMALL_PATTERN_BYTES = 16 * 1024


@pytest.mark.parametrize(
    ("schema", "expected_small_pattern_count"),
    [
        ({"properties": {"pattern": {"type": "string"}}}, 0),
        ({"patternProperties": {"^a+$": {}, "b": {}}}, 2),
        ({"$ref": "#/x/0", "x": [{"pattern": "^(.a){1,400}$"}]}, 64),
        ({"pattern": "^(.a){1,400}}"}, 64),  # This compiles only after it is normalized.
        ({"examples": [{"pattern": "*.py"}]}, 1),
    ],
)
def test_patterns_are_counted_by_compiled_size(schema, expected_small_pattern_count):
    assert validator(schema).pattern_bytes // SMALL_PATTERN_BYTES == expected_small_pattern_count


@pytest.mark.parametrize("subschema", [{}, True])
def test_subschemas_are_counted(subschema):
    schema = {"properties": {f"k{index}": subschema for index in range(100)}}
    with pytest.raises(RequestError, match="pattern_bytes"):
        validator(schema, Limits(pattern_bytes=100 * 1024))


def test_very_long_pattern_is_rejected():
    with pytest.raises(RequestError, match="pattern_bytes"):
        validator({"patternProperties": {"(" * 2**20: {}}})
