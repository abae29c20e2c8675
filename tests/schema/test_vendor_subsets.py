"""The strict schemas that OpenAI and Anthropic accept."""

import pytest

from callwright.schema.vendor_subsets import (
    MessagesSchemaCost,
    compute_messages_cost,
    is_openai_strict_schema,
)

STRING = {"type": "string"}


def build_object(property_schema, is_required=True, definitions=None):
    schema = {
        "type": "object",
        "properties": {"a": property_schema},
        "required": ["a"] if is_required else [],
        "additionalProperties": False,
    }
    if definitions:
        schema["$defs"] = definitions
    return schema


@pytest.mark.parametrize(
    ("schema", "is_openai_subset", "expected_cost"),
    [
        (build_object(STRING), True, MessagesSchemaCost(0, 0)),
        (build_object(STRING, is_required=False), False, MessagesSchemaCost(1, 0)),
        (build_object({"type": ["integer", "null"]}), True, MessagesSchemaCost(0, 1)),
        (build_object({"type": "integer", "minimum": 1}), True, None),
        (build_object(STRING | {"format": "uri"}), False, MessagesSchemaCost(0, 0)),
        (build_object({"type": "array", "items": {"$ref": "#"}}), True, None),
        (
            build_object({"$ref": "#/$defs/A"}, definitions={"A": {"enum": [1]}}),
            True,
            MessagesSchemaCost(0, 0),
        ),
        (build_object(STRING | {"pattern": "(?=a)"}), False, None),
        (build_object({"type": "object"}), False, None),
        (build_object({"oneOf": [STRING]}), False, None),
        (build_object({}), False, None),
        (build_object(STRING, definitions={"A": {"type": 5}}), False, None),
    ],
)
def test_strict_schema_support(schema, is_openai_subset, expected_cost):
    assert is_openai_strict_schema(schema) == is_openai_subset
    assert compute_messages_cost(schema) == expected_cost
