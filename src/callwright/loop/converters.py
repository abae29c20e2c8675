"""Converts a type annotation to a JSON Schema and to a decoder for values of that type."""

import itertools
import json
from collections.abc import Callable
from decimal import Decimal
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self, override

import msgspec

from callwright.conversation import Schema
from callwright.loop.annotations import contains_decimal, is_pydantic_type, select_library
from callwright.schema.references import iter_subschemas

if TYPE_CHECKING:
    from pydantic import TypeAdapter

type Decoder = Callable[[bytes], Any]

# References use this form until SchemaDefinitions has assigned their final names.
_PENDING_PREFIX = "#/$pending/"

# Maps Pydantic's name for a bound to the JSON Schema keyword.
_BOUND_KEYWORDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}


class SchemaDefinitions:
    """The `$defs` of one tool, merged from the schemas of its parameters."""

    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}

    def merge_schema(self, schema: Schema) -> Schema:
        """Moves the `$defs` of `schema` here, and returns it with its references updated."""
        definitions = schema.pop("$defs", {})
        for definition in (schema, *definitions.values()):
            # Decoders discard unknown keys, so the schema must reject them.
            if "properties" in definition:
                definition.setdefault("additionalProperties", False)

        names = {name: name for name in definitions}
        resolved = _resolve_references(definitions, names)
        shared_names = definitions.keys() & self.schemas.keys()
        if any(resolved[name] != self.schemas[name] for name in shared_names):
            # Rename the equal ones too, because they may refer to one that differs.
            for name in sorted(shared_names):
                names[name] = _find_unused_name(name, {*self.schemas, *names.values()})
            resolved = _resolve_references(definitions, names)

        for name, definition in resolved.items():
            self.schemas[names[name]] = definition
        result: Schema = _resolve_references(schema, names)
        return result

    def inline_enum(self, schema: Schema) -> Schema:
        """Replaces a reference to an enum by its values, which models then follow more often."""
        name = schema.get("$ref", "").rpartition("/")[2]
        definition = self.schemas.get(name, {})
        if "enum" not in definition:
            return schema
        siblings = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
        return {"enum": definition["enum"]} | siblings


def convert_annotation(annotation: Any, definitions: SchemaDefinitions) -> tuple[Schema, Decoder]:
    """Returns the schema and the decoder. Named types are added to `definitions`."""
    if select_library(annotation) == "pydantic":
        adapter = _create_adapter(annotation)
        schema = _build_pydantic_schema(adapter, definitions)
        return schema, _build_pydantic_decoder(adapter, annotation)
    return _convert_with_msgspec(annotation, definitions)


def _convert_with_msgspec(
    annotation: Any, definitions: SchemaDefinitions
) -> tuple[Schema, Decoder]:
    """Pydantic types and paths within `annotation` are converted by msgspec's hooks."""
    pydantic_decoders: dict[type, Decoder] = {}

    def build_custom_schema(cls: type) -> Schema:
        if is_pydantic_type(cls):
            adapter = _create_adapter(cls)
            pydantic_decoders[cls] = _build_pydantic_decoder(adapter, cls)
            return _build_pydantic_schema(adapter, definitions)
        if isinstance(cls, type) and issubclass(cls, PurePath):
            return {"type": "string"}
        raise TypeError(f"the type {cls.__name__} has no JSON representation")

    def decode_custom_type(cls: type, value: Any) -> Any:
        if cls in pydantic_decoders:
            encoded = msgspec.json.encode(value, enc_hook=lambda number: msgspec.Raw(str(number)))
            return pydantic_decoders[cls](encoded)
        return cls(value)

    # Lax mode accepts 3.0 as an integer, as JSON Schema does. The schema is validated first.
    decoder = msgspec.json.Decoder(
        annotation,
        strict=False,
        dec_hook=decode_custom_type,
        float_hook=_parse_float if contains_decimal(annotation) else None,
    )
    (schema,), components = msgspec.json.schema_components(
        [annotation], schema_hook=build_custom_schema, ref_template=_PENDING_PREFIX + "{name}"
    )
    return definitions.merge_schema(schema | {"$defs": components}), decoder.decode


def _create_adapter(annotation: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter  # Optional: imported only for annotations that require it.

    return TypeAdapter(annotation)


class _RoundedFloat(float):
    """A float whose `str` is its JSON text, from which Pydantic builds an exact `Decimal`."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    @override
    def __str__(self) -> str:
        return self._text


def _parse_float(text: str) -> float:
    """Returns a _RoundedFloat if `text` has more digits than a float can store."""
    number = float(text)
    return number if Decimal(repr(number)) == Decimal(text) else _RoundedFloat(text)


def _build_pydantic_decoder(adapter: "TypeAdapter[Any]", annotation: Any) -> Decoder:
    if not contains_decimal(annotation):
        return adapter.validate_json

    def decode_exactly(encoded: bytes) -> Any:
        # `validate_json` parses a number as a float before it converts it to a Decimal.
        value = json.loads(encoded, parse_float=_parse_float)
        if _contains_rounded_float(value):
            return adapter.validate_python(value)
        return adapter.validate_json(encoded)

    return decode_exactly


def _contains_rounded_float(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_contains_rounded_float, value))
    return isinstance(value, _RoundedFloat)


def _build_pydantic_schema(adapter: "TypeAdapter[Any]", definitions: SchemaDefinitions) -> Schema:
    schema = adapter.json_schema(ref_template=_PENDING_PREFIX + "{model}")
    _rename_bound_keywords(schema)
    return definitions.merge_schema(schema)


def _rename_bound_keywords(schema: Schema) -> None:
    """Pydantic emits its own name for a bound on a union, a Literal or a validator's result."""
    for pydantic_name, keyword in _BOUND_KEYWORDS.items():
        if type(schema.get(pydantic_name)) in (int, float) and keyword not in schema:
            schema[keyword] = schema.pop(pydantic_name)
    for _, subschema in iter_subschemas(schema):
        _rename_bound_keywords(subschema)


def _find_unused_name(name: str, used_names: set[str]) -> str:
    candidates = (f"{name}_{number}" for number in itertools.count(2))
    return next(candidate for candidate in candidates if candidate not in used_names)


def _resolve_references(value: Any, names: dict[str, str]) -> Any:
    """Copies `value`, pointing each pending reference at its entry in `names`."""
    if isinstance(value, dict):
        return {key: _resolve_references(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_references(item, names) for item in value]
    if isinstance(value, str) and value.startswith(_PENDING_PREFIX):
        return "#/$defs/" + names[value.removeprefix(_PENDING_PREFIX)]
    return value
