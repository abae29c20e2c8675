"""Schemas that mix the keywords and reference styles of several drafts."""

import copy
import json
from urllib.parse import quote

import pytest

from callwright.schema import SchemaError, validator
from callwright.schema.normalization import normalize_schema

DRAFT_URIS = [
    "http://json-schema.org/draft-04/schema#",
    "http://json-schema.org/draft-06/schema#",
    "http://json-schema.org/draft-07/schema#",
    "https://json-schema.org/draft/2019-09/schema",
    "https://json-schema.org/draft/2020-12/schema",
]
# Each case is a subschema, a valid value and an invalid value.
KEYWORD_CASES = [
    ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
    ({"maximum": 5, "exclusiveMaximum": True}, 4, 5),
    ({"maximum": 5, "exclusiveMaximum": False}, 5, 6),
    ({"exclusiveMaximum": 5}, 4, 5),
    ({"items": [{"const": 1}]}, [1, 2], [2]),
    ({"items": [{}], "additionalItems": False}, [1], [1, 2]),
    ({"items": [], "additionalItems": {"const": 1}}, [1], [2]),
    ({"items": {"const": 1}, "additionalItems": False}, [1, 1], [2]),
    ({"prefixItems": [{}], "additionalItems": False}, [1], [1, 2]),
    ({"prefixItems": [{"minimum": 1}], "items": [{"maximum": 2}]}, [1], [0]),
    ({"prefixItems": [{"minimum": 1}], "items": [{"maximum": 2}]}, [2], [3]),
    ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
    ({"dependencies": {"a": {"maxProperties": 1}}}, {"a": 1}, {"a": 1, "b": 1}),
    ({"dependencies": {"a": ["b"]}, "dependentRequired": {"a": ["c"]}}, {}, {"a": 1, "c": 1}),
    ({"const": "ls"}, "ls", "rm"),
    ({"$schema": DRAFT_URIS[0], "id": "Not a URI", "const": "ls"}, "ls", "rm"),
    ({"$id": "#/properties/other", "examples": "ls", "const": "ls"}, "ls", "rm"),
    ({"$ref": "#/definitions/text", "enum": ["ls", 1]}, "ls", "rm"),
    ({"$ref": "#/definitions/text", "enum": ["ls", 1]}, "ls", 1),
    ({"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 6, 7),
    ({"contains": {"const": 1}, "maxContains": 1}, [1], [1, 1]),
    ({"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
    ({"properties": {"a": {}}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
    ({"const": {"items": [1], "id": "x"}}, {"items": [1], "id": "x"}, {"prefixItems": [1]}),
    ({"properties": {"id": {"const": 1}, "$schema": False}}, {"id": 1}, {"id": 2}),
    ({"properties": {"dependencies": {"items": [False]}}}, {}, {"dependencies": [1]}),
]


@pytest.mark.parametrize("draft_uri", [None, *DRAFT_URIS])
def test_every_keyword_is_enforced_in_a_mixed_schema(draft_uri):
    properties = {str(index): case[0] for index, case in enumerate(KEYWORD_CASES)}
    schema = {"properties": properties, "definitions": {"text": {"type": "string"}}}
    if draft_uri:
        schema["$schema"] = draft_uri
    compiled = validator(schema)
    for index, (_, valid, invalid) in enumerate(KEYWORD_CASES):
        assert compiled.problem(json.dumps({index: valid})) is None
        assert compiled.problem(json.dumps({index: invalid})).startswith(f"at /{index}")


@pytest.mark.parametrize(("subschema", "valid", "invalid"), KEYWORD_CASES)
def test_each_keyword_is_enforced_as_the_only_one(subschema, valid, invalid):
    compiled = validator({"items": subschema, "definitions": {"text": {"type": "string"}}})
    assert compiled.is_valid(json.dumps([valid]))
    assert not compiled.is_valid(json.dumps([invalid]))


@pytest.mark.parametrize(
    ("reference", "keywords"),
    [
        ("#/$defs/a/items/1", {"$defs": {"a": {"items": [{}, {"const": 1}]}}}),
        (
            "#/$defs/a/additionalItems",
            {"$defs": {"a": {"items": [], "additionalItems": {"const": 1}}}},
        ),
        ("#/dependencies/a", {"dependencies": {"a": {"const": 1}}}),
        (r"#/patternProperties/[\w-.]", {"patternProperties": {r"[\w-.]": {"const": 1}}}),
        ("#/components/a", {"components": {"a": {"maximum": 2, "exclusiveMaximum": True}}}),
        ("#a", {"definitions": {"a": {"id": "#a", "const": 1}}}),
        ("a.json#/items/0", {"definitions": {"a": {"id": "a.json", "items": [{"const": 1}]}}}),
        ("a.json", {"$defs": {"a": {"$id": "a.json", "$ref": "#/$defs/b"}, "b": {"const": 1}}}),
    ],
)
def test_references_follow_rewritten_targets(reference, keywords):
    schema = {"$ref": reference, **keywords}
    original = copy.deepcopy(schema)
    assert validator(schema).problem("1") is None
    assert validator(schema).problem("2").startswith("2 is ")
    assert schema == original
    normalize_schema(schema)
    normalized = copy.deepcopy(schema)
    normalize_schema(schema)
    assert schema == normalized


def test_reference_into_a_constant_does_not_change_it():
    constant = {"id": "a", "type": "object"}
    compiled = validator({"const": constant, "$ref": "#/const"})
    assert compiled.is_valid(json.dumps(constant))
    assert not compiled.is_valid('{"type": "object"}')


def test_reference_to_a_properties_map_does_not_remove_a_property():
    compiled = validator({"properties": {"id": {"const": 1}}, "items": {"$ref": "#/properties"}})
    assert compiled.is_valid('{"id": 1}')
    assert not compiled.is_valid('{"id": 2}')


def test_reference_to_a_moved_boolean_schema():
    closed_tuple = {"items": [True], "additionalItems": False}
    references = {"b": {"$ref": "#/$defs/a/items/0"}, "c": {"$ref": "#/$defs/a/additionalItems"}}
    compiled = validator({"$defs": {"a": closed_tuple}, "properties": references})
    assert compiled.problem('{"b":1}') is None
    assert compiled.problem('{"c":1}') == "at /c: 1 is not allowed"


def test_recursive_reference_uses_the_dynamic_scope():
    tree = {"$id": "tree", "$recursiveAnchor": True, "items": {"$recursiveRef": "#"}}
    compiled = validator(
        {
            "$id": "https://example.invalid/root",
            "$recursiveAnchor": True,
            "$defs": {"tree": tree},
            "$ref": "tree",
            "maxItems": 1,
        }
    )
    assert compiled.is_valid("[[1]]")
    assert not compiled.is_valid("[[1, 2]]")


@pytest.mark.parametrize("name", ["R<string>", "A[B]", "A B", "Größe", "100%", "a#b", "%41", 'a"|'])
def test_reference_resolves_with_and_without_percent_encoding(name):
    for key in (name, quote(name)):
        schema = {"$defs": {name: {"maximum": 1}}, "items": {"$ref": f"#/$defs/{key}"}}
        assert validator(schema).problem("[1]") is None
        assert validator(schema).problem("[2]") == "at /0: 2 is greater than the maximum of 1"


def test_content_encoding_is_asserted_in_draft_7():
    compiled = validator({"$schema": DRAFT_URIS[2], "contentEncoding": "base64"})
    assert compiled.problem('"YQ=="') is None
    assert compiled.problem('"%"') == '"%" does not match the contentEncoding "base64"'


@pytest.mark.parametrize(
    "schema",
    [
        {"exclusiveMinimum": True},
        {"$ref": "#/absent"},
        {"$recursiveRef": "#/absent"},
        {"dependencies": {"a": 1}},
        {"items": [1]},
    ],
)
def test_malformed_assertion_is_rejected(schema):
    with pytest.raises(SchemaError):
        validator(schema)
