"""The validator's results, its schema errors and its limits."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from callwright.schema import SchemaError, check_schema_depth, validator
from tests.schema.builders import build_reference_chain


@pytest.mark.parametrize(
    ("schema", "valid_text", "invalid_text", "expected_phrase"),
    [
        ({"properties": {"a/b": {"type": "string"}}}, '{"a/b": ""}', '{"a/b": 1}', "at /a~1b"),
        ({"maximum": 2**53}, str(2**53), str(2**53 + 1), "maximum"),
        ({"multipleOf": 0.01}, "19.99", "19.999", "multiple"),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"', "date"),
        (
            {"$schema": "http://json-schema.org/draft-07/schema", "format": "duration"},
            '"P1D"',
            '"1"',
            "duration",
        ),
        ({"pattern": "^(?!x)"}, '"y"', '"x"', "match"),
        ({"items": [{"type": "string"}]}, '["a", 1]', "[1]", "at /0"),
        ({"$schema": "https://example.invalid/custom", "type": "object"}, "{}", "{", "JSON"),
    ],
    ids=range(8),
)
def test_only_invalid_text_has_an_error(schema, valid_text, invalid_text, expected_phrase):
    assert validator(schema).problem(valid_text) is None
    assert expected_phrase in validator(schema).problem(invalid_text)


@pytest.mark.parametrize(
    ("text", "expected_pointer"),
    [
        ('{"c":"rm","c":"ls"}', "/c"),
        (' \n{"c":"ls","c":"ls"} ', "/c"),
        (r'{"a":[{"c":"rm","\u0063":"ls"}]}', "/a/0/c"),
    ],
)
def test_duplicate_key_is_rejected(text, expected_pointer):
    compiled = validator({"properties": {"c": {"const": "ls"}}})
    assert compiled.problem(text) == f"at {expected_pointer}: duplicate key"
    assert not compiled.is_valid(text)


@pytest.mark.parametrize("keyword", ["type", "pattern", "required"])
def test_schema_error_names_the_pointer(keyword):
    with pytest.raises(SchemaError, match=f"#/properties/a/{keyword}"):
        validator({"properties": {"a": {keyword: "("}}})


def test_schema_that_is_not_an_object_is_rejected():
    with pytest.raises(SchemaError, match=r"must be an object; received \[1\]"):
        validator([1])


def test_external_reference_is_not_fetched(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for uri in (path.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            with pytest.raises(SchemaError, match=r"schema\.json"):
                validator({"$ref": uri})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("check_schema", [check_schema_depth, validator])
def test_schema_depth_follows_references(check_schema):
    check_schema(build_reference_chain(62))
    check_schema({"items": {"$ref": "#"}})
    with pytest.raises(SchemaError, match="limit of 64"):
        check_schema(build_reference_chain(63))


def test_many_large_exponents_exceed_the_time_limit():
    compiled = validator({"items": {"multipleOf": 0.01}})
    assert "check_seconds" in compiled.problem("[" + "3E+9000," * 1000 + "1]")
    assert compiled.problem(json.dumps(["3E+9000"] * 1000)) is None


@pytest.mark.parametrize("keywords", [{}, {"uniqueItems": True}, {"patternProperties": {"a": {}}}])
@pytest.mark.parametrize("depth", [128, 100_000])
def test_deep_value_gets_the_depth_error_in_a_thread(keywords, depth):
    compiled = validator({"items": {"$ref": "#"}, **keywords})
    assert compiled.problem("[" * 127 + "]" * 127) is None
    with ThreadPoolExecutor(1) as executor:
        message = executor.submit(compiled.problem, "[" * depth + "]" * depth).result()
    assert message == "it nests deeper than the validator's limit of 127"


@pytest.mark.parametrize("keyword", ["items", "const"])
@pytest.mark.parametrize("depth", [300, 5000, 100_000])
def test_deep_schema_gets_the_depth_error_in_a_thread(keyword, depth):
    schema = {}
    for _ in range(depth):
        schema = {keyword: schema}
    with ThreadPoolExecutor(1) as executor, pytest.raises(SchemaError, match="limit of 256"):
        executor.submit(validator, schema).result()
