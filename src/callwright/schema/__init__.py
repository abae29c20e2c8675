"""JSON Schema: the values that a schema allows, and the validation of JSON text against it."""

from callwright.schema.budget import SchemaBudget
from callwright.schema.custom_grammars import check_custom_grammar, find_custom_input_error
from callwright.schema.validation import SchemaError, SchemaValidator, check_schema_depth, validator

__all__ = [
    "SchemaBudget",
    "SchemaError",
    "SchemaValidator",
    "check_custom_grammar",
    "check_schema_depth",
    "find_custom_input_error",
    "validator",
]
