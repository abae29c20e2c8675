"""Seeded generators of JSON schemas, and of values that are valid or nearly valid under them."""

KEYS = ["a", "b", "c", "ab", "item"]
# Strings that look like another type are the edge cases of formats with raw values.
STRINGS = ["", "a", "ab", "abcde", "é\n", " a ", "\na", 'q"\\', "12", "true", "None", "[1]", "{}"]
NUMBERS = [0, 1, 2, 3, 12, -7, 2500, 0.5, -1.25]
SCALARS = [*STRINGS, *NUMBERS, True, False, None]
CONSTANTS = [*SCALARS, [], [1, "2"], {}, {"a": "1"}]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
PATTERNS = ["^a", "b$", "^[a-c]*$", r"^\d+$", "^.{2,4}$", "^(true|a)$", "^(?!b)", r"^[\w-.]+$"]
FORMATS = {"date": "2024-02-29", "ipv4": "10.0.0.1", "email": "a@b.org"}


def generate_parameters(rng):
    """Return the schema of a tool's arguments, with a definition that it may reference."""
    if rng.random() < 0.25:
        options = [generate_object(rng, 1) for _ in range(2)]
        schema = {rng.choice(["anyOf", "allOf", "oneOf"]): options}
    else:
        schema = generate_object(rng, 2)
    definition = generate_scalar(rng) if rng.random() < 0.6 else generate_object(rng, 1)
    return schema | {"$defs": {"shared": definition}}


def generate_schema(rng, depth):
    category = rng.choices(
        ["scalar", "reference", "boolean", "array", "object", "combinator", "conditional"],
        [10, 1.5, 0.5, 3, 3, 5, 0.7] if depth else [10, 1.5, 0.5, 0, 0, 0, 0],
    )[0]
    if category == "scalar":
        return generate_scalar(rng)
    if category == "reference":
        return {"$ref": "#/$defs/shared"} | sample_keywords(rng, 0.15, maximum=5, const="a")
    if category == "boolean":
        return rng.choice([True, False, {}])
    if category == "array":
        return generate_array(rng, depth - 1)
    if category == "object":
        return generate_object(rng, depth - 1)
    options = [generate_schema(rng, depth - 1) for _ in range(2)]
    if category == "conditional":
        schema = {"if": generate_scalar(rng), "then": options[0]}
        return schema | sample_keywords(rng, 0.7, **{"else": options[1]})
    return {rng.choice(["anyOf", "anyOf", "anyOf", "oneOf", "allOf"]): options}


def sample_keywords(rng, probability, **keywords):
    """Return a subset that contains each of `keywords` with `probability`."""
    return {keyword: value for keyword, value in keywords.items() if rng.random() < probability}


def generate_scalar(rng):
    types = rng.sample(TYPES, rng.choice([1, 1, 2]))
    if rng.random() < 0.4:
        types = list(dict.fromkeys(["string", *types[1:]]))
    schema = {"type": types[0] if len(types) == 1 else types}
    if rng.random() < 0.25:
        members = rng.sample(CONSTANTS, 4)
        enumeration = rng.choice([{"const": members[0]}, {"enum": members}])
        schema = enumeration | sample_keywords(rng, 0.2, **schema)
    if "string" in types:
        schema |= sample_keywords(
            rng, 0.15, minLength=rng.randint(1, 3), maxLength=rng.randint(0, 4)
        )
        schema |= sample_keywords(rng, 0.15, pattern=rng.choice(PATTERNS))
        schema |= sample_keywords(rng, 0.05, format=rng.choice(list(FORMATS)))
    if {"integer", "number"} & set(types):
        schema |= sample_keywords(rng, 0.25, minimum=rng.choice(NUMBERS), maximum=12)
        schema |= sample_keywords(
            rng, 0.1, exclusiveMaximum=rng.choice(NUMBERS), multipleOf=rng.choice([1, 3, 0.5, 0.1])
        )
        if "minimum" in schema:
            schema |= sample_keywords(rng, 0.2, exclusiveMinimum=True)
    return schema | sample_keywords(rng, 0.04, nullable=True, **{"not": {"const": "a"}})


def generate_array(rng, depth):
    schema = sample_keywords(rng, 0.9, type="array", items=generate_schema(rng, depth))
    schema |= sample_keywords(rng, 0.2, prefixItems=[generate_schema(rng, depth)])
    if "prefixItems" in schema and "items" in schema and rng.random() < 0.3:
        schema["additionalItems"] = schema["items"]
        if rng.random() < 0.7:
            schema["items"] = schema.pop("prefixItems")
        else:
            del schema["items"]
    return schema | sample_keywords(
        rng, 0.2, minItems=rng.randint(1, 2), maxItems=rng.randint(0, 2), uniqueItems=True
    )


def generate_object(rng, depth):
    keys = rng.sample(KEYS[: rng.choice([2, 4, 5])], rng.choice([0, 1, 1, 2, 2]))
    schema = {
        "type": "object",
        "properties": {key: generate_schema(rng, depth) for key in keys},
        "required": [key for key in keys if rng.random() < 0.6],
    }
    schema |= rng.choices(
        [{"additionalProperties": False}, {}, {"additionalProperties": generate_scalar(rng)}],
        [6, 2, 2],
    )[0]
    return schema | sample_keywords(
        rng,
        0.05,
        minProperties=rng.randint(1, 2),
        maxProperties=rng.randint(0, 2),
        propertyNames=rng.choice([{"maxLength": 1}, {"pattern": "^a"}, {"enum": ["a", "c"]}]),
        patternProperties={"^a": generate_scalar(rng)},
    )


def generate_value(rng, schema, root, depth=0):
    """Return a value that has the structure of `schema`, but may violate any of its keywords."""
    if not isinstance(schema, dict) or depth > 6 or (depth and rng.random() < 0.1):
        return rng.choice(CONSTANTS)
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
    options += [schema[keyword] for keyword in ("then", "else") if keyword in schema]
    if "$ref" in schema:
        options.append(root["$defs"]["shared"])
    if options:
        return generate_value(rng, rng.choice(options), root, depth + 1 if depth else 0)
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    declared = schema.get("type", "array")
    type_name = rng.choice(declared) if isinstance(declared, list) else declared
    if type_name == "array":
        prefix, remaining = schema.get("prefixItems", []), schema.get("items")
        if isinstance(remaining, list):
            prefix, remaining = remaining, schema["additionalItems"]
        items = [*prefix, remaining, remaining, remaining][: rng.randint(0, 3)]
        return [generate_value(rng, item, root, depth + 1) for item in items]
    if type_name == "object":
        properties = {
            key: subschema
            for key, subschema in schema.get("properties", {}).items()
            if key in schema["required"] or rng.random() < 0.6
        }
        if rng.random() < 0.25:
            properties.setdefault(rng.choice(KEYS[:4]), schema.get("additionalProperties"))
        return {
            key: generate_value(rng, child, root, depth + 1) for key, child in properties.items()
        }
    if type_name == "string":
        return FORMATS.get(schema.get("format")) or rng.choice(STRINGS)
    return rng.choice({"boolean": [True, False], "null": [None]}.get(type_name, NUMBERS))
