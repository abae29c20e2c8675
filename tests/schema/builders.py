"""Schema builders that the validation tests share."""


def build_object(**properties):
    """Return the schema of an object that has exactly `properties`."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def build_reference_chain(length, wrap_reference=lambda reference: reference):
    """Return a schema that reaches the type integer through `length` chained definitions."""
    definitions = {
        f"d{index}": wrap_reference({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)
    }
    definitions[f"d{length}"] = {"type": "integer"}
    return {"$defs": definitions, "$ref": "#/$defs/d0"}
