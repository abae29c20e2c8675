"""Builders of tools, schemas and calls, and the sample tools that several tests share."""

import json

from callwright.conversation import Call

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def build_tool(name, parameters, strict=None):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def build_object(required, **properties):
    """Return the schema of an object that allows only `properties`."""
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def build_call(name, **arguments):
    return Call("abcdefgh1", name, json.dumps(arguments, ensure_ascii=False))


SCHEMAS = {
    "write": build_object(
        ["text"], mode={"enum": ["a", "ab"]}, text=STRING, force={"type": "boolean"}
    ),
    "write.all": build_object(
        ["n", "where"],
        n={"type": "integer", "minimum": -3, "maximum": 120},
        code={"type": ["string", "null"], "pattern": "^[A-Z]{2}$"},
        where=build_object(
            ["xs"], xs={"type": "array", "items": {"type": "number"}, "maxItems": 2}, s=STRING
        ),
    ),
    "now": build_object([]),
}
TOOLS = [build_tool(name, schema, strict=name != "write") for name, schema in SCHEMAS.items()]
WRITE_CALL = build_call("write", text=' say "é"\n\t\\ {x} ', force=True, mode="ab")
WRITE_ALL_CALL = build_call("write.all", n=-3, code="NL", where={"xs": [1.5, -2e-07], "s": "x"})
NOW_CALL = build_call("now")
