"""The pointer, value and bound in the message for an invalid value."""

import json
import tracemalloc

import pytest

from callwright.schema import validator
from tests.schema.builders import build_object, build_reference_chain

BOUND_CASES = [
    ({"maximum": 500}, 2500, "2500 is greater than the maximum of 500"),
    ({"minimum": 100}, 18, "18 is less than the minimum of 100"),
    ({"exclusiveMaximum": 0.5}, 0.5, "0.5 is greater than or equal to the maximum of 0.5"),
    ({"exclusiveMinimum": 0}, 0, "0 is less than or equal to the minimum of 0"),
    ({"multipleOf": 0.05}, 0.12, "0.12 is not a multiple of 0.05"),
    ({"maxLength": 2}, "abc", '"abc" has 3 characters, more than the maxLength of 2'),
    ({"maxItems": 1}, [1, 2], "[1, 2] has 2 items, more than the maxItems of 1"),
    (
        {"maxProperties": 1},
        {"a": 1, "b": 2},
        '{"a": 1, "b": 2} has 2 properties, more than the maxProperties of 1',
    ),
]


@pytest.mark.parametrize(("bound", "value", "expected_reason"), BOUND_CASES)
def test_bound_error_names_pointer_value_and_bound(bound, value, expected_reason):
    reference = {"$ref": "#/$defs/bound"}
    null = {"type": "null"}
    for subschema in [
        bound,
        reference,
        {"anyOf": [bound, null]},
        {"oneOf": [null, {"allOf": [reference]}]},
        {"anyOf": [{"const": "auto"}, {"anyOf": [null, reference]}]},
        {"if": null, "else": reference},
    ]:
        children = {"anyOf": [null, {"type": "array", "items": {"$ref": "#"}}]}
        schema = {"properties": {"a": subschema, "children": children}, "$defs": {"bound": bound}}
        text = json.dumps({"children": [{}, {"a": value}]})
        assert validator(schema).problem(text) == f"at /children/1/a: {expected_reason}"


@pytest.mark.parametrize(
    "schema",
    [
        {"additionalProperties": {"maximum": 1}},
        {"patternProperties": {"^b": False, "^a": {"maximum": 1}}},
        {"unevaluatedProperties": {"maximum": 1}},
        {"dependentSchemas": {"a": build_object(a={"maximum": 1})}},
        {"anyOf": [build_object(b={}), build_object(a={"maximum": 1})]},
    ],
)
def test_bound_error_is_located_under_object_keywords(schema):
    assert validator(schema).problem('{"a":2}') == "at /a: 2 is greater than the maximum of 1"


def test_bound_error_is_located_under_unevaluated_items():
    compiled = validator({"prefixItems": [{}], "unevaluatedItems": {"maximum": 1}})
    assert compiled.problem("[2, 0, 2]") == "at /2: 2 is greater than the maximum of 1"


def test_discriminator_selects_the_union_branch():
    branches = [build_object(amount={"maximum": tag}, type={"enum": [tag]}) for tag in (1, 2, 3)]
    message = validator({"anyOf": branches}).problem('{"amount":9,"type":2}')
    assert message == "at /amount: 9 is greater than the maximum of 2"


def test_long_value_and_pointer_are_shortened():
    compiled = validator({"additionalProperties": {"maxLength": 5}})
    message = compiled.problem(json.dumps({"k" * 9000: "<" + "é" * 50_000}, ensure_ascii=False))
    assert len(message) < 400
    assert '"<éé' in message
    assert message.endswith("has 50001 characters, more than the maxLength of 5")


@pytest.mark.parametrize("valid_count", [0, 59_999])
def test_large_invalid_array_is_explained_in_proportional_memory(valid_count):
    item = {"anyOf": [build_object(k={"const": index}) for index in range(20)]}
    schema = build_object(e={"anyOf": [{"type": "array", "items": item}, {"type": "null"}]})
    text = json.dumps({"e": [{"k": 1}] * valid_count + [{"k": "x"}] * (60_000 - valid_count)})
    tracemalloc.start()
    try:
        message = validator(schema).problem(text)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert message.startswith(f'at /e/{valid_count}/k: "x" is not the constant 0')
    assert peak_bytes < 20 * len(text)


@pytest.mark.parametrize("keyword", ["anyOf", "allOf", "oneOf"])
def test_schema_with_a_billion_paths_is_explained(keyword):
    schema = build_reference_chain(
        30, lambda reference: {keyword: [reference, reference | {"minimum": 0}]}
    )
    assert validator(schema).problem('"a"') == '"a" is not of type "integer"'
