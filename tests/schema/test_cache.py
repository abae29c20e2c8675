"""The cache of objects built from schemas."""

from types import SimpleNamespace

import pytest

from callwright.schema import validator
from callwright.schema.cache import cache_by_schema


def test_mutated_schema_gets_a_new_validator():
    schema = {"type": "string"}
    string_validator = validator(schema)
    assert validator(dict(schema)) is string_validator
    schema["type"] = "integer"
    assert validator(schema).is_valid("1")
    assert not string_validator.is_valid("1")


@pytest.mark.parametrize(
    "schema",
    [
        pytest.param({"description": "x" * 2**20}, id="large text"),
        pytest.param({"examples": [{"pattern": "^(.a){1,400}$"}] * 32}, id="large patterns"),
    ],
)
def test_least_recently_used_entry_is_evicted_by_size(schema):
    schemas = [schema | {"const": index} for index in range(5)]
    validators = [validator(variant) for variant in schemas]
    assert validator(schemas[-1]) is validators[-1]
    assert validator(schemas[0]) is not validators[0]


def test_entry_larger_than_the_capacity_is_cached():
    schema = {"description": "x" * 5 * 2**20}
    assert validator(schema) is validator(schema)


def test_grammar_steps_count_toward_the_entry_size():
    build_result = cache_by_schema(lambda encoded_schema: SimpleNamespace(steps=2**17))
    results = [build_result(b"%d" % index) for index in range(5)]
    assert build_result(b"4") is results[4]
    assert build_result(b"0") is not results[0]
