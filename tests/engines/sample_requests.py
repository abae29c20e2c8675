"""The tools and messages that the tests with a real model send."""


def build_object_schema(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SKUS = ["PEN", "NOTEBOOK"]
TOOLS = [
    {"name": name, "description": description, "parameters": parameters, "strict": True}
    for name, description, parameters in [
        ("get_stock", "Count an item.", build_object_schema(sku={"type": "string", "enum": SKUS})),
        (
            "dim",
            "Dim the lamp.",
            build_object_schema(level={"type": "integer", "minimum": 71, "maximum": 73}),
        ),
    ]
]
VALID_ARGUMENTS = {
    "get_stock": [{"sku": sku} for sku in SKUS],
    "dim": [{"level": n} for n in (71, 72, 73)],
}


def build_history(text):
    return [{"role": "user", "content": text}]


STOCK_QUESTION = build_history("How many PEN items are in stock?")
GREETING_REQUEST = build_history("Use no tools. Just say hello.")
