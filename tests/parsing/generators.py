"""Seeded generators of calls and model output, for the property tests and the fuzzer."""

import json

from callwright import Call, Format
from callwright.formats.markup import SLOT_PATTERN
from tests.parsing.helpers import build_tool
from tests.parsing.samples import INTEGER, STRING

POINT = {"type": "object", "properties": {"x": INTEGER, "label": STRING}}
PROPERTIES = {
    "text": STRING,
    "name": STRING,
    "count": INTEGER,
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [INTEGER, {"type": "null"}]},
    "point": POINT,
    "points": {"type": "array", "items": POINT},
    "grid": {"type": "array", "items": {"type": "array", "items": STRING}},
}
TOOLS = [build_tool("write", **PROPERTIES), build_tool("fs.read-file", **PROPERTIES)]
TEXT_FRAGMENTS = [
    *"\n\n\t \"'\\{}[](),:;<>&=/", "é", "青", "🦉", "a", "word", "007", "true", "null", "None",
    "\\n", "\\u0041", "&amp;", "\r\n", "\x07", "\u2028",
]  # fmt: skip


def list_markers(fmt: Format):
    """Return the individual markers. A value may contain one unless a successor follows it."""
    segments = {
        segment.strip()
        for markup in fmt.list_markup()
        for segment in SLOT_PATTERN.split(markup)[::2]
    }
    return sorted(segment for segment in segments if len(segment) > 3)


def generate_value(rng, schema, quotable_markers):
    match schema.get("type"):
        case "string":
            fragments = rng.choices(TEXT_FRAGMENTS, k=rng.randint(0, 6))
            if rng.random() < 0.3:
                fragments.insert(
                    rng.randint(0, len(fragments)), f"{rng.choice(quotable_markers)} is quoted"
                )
            return "".join(fragments)
        case "integer":
            return rng.choice([0, -7, 42, 12345678901234567890123])
        case "number":
            return rng.choice([-0.25, 1e-07, 3, 6.02e23])
        case "boolean":
            return rng.random() < 0.5
        case "array":
            return [
                generate_value(rng, schema["items"], quotable_markers)
                for _ in range(rng.randint(0, 2))
            ]
        case "object":
            properties = schema["properties"]
            keys = rng.sample(sorted(properties), rng.randint(0, min(3, len(properties))))
            return {key: generate_value(rng, properties[key], quotable_markers) for key in keys}
    return rng.choice([None, 5])


def generate_calls(rng, fmt):
    parameters = TOOLS[0]["function"]["parameters"]
    # An end tag of `minimax_m3` is a complete delimiter, so a value cannot contain one.
    quotable_markers = [
        marker for marker in list_markers(fmt) if fmt.name != "minimax_m3" or "</" not in marker
    ]
    return [
        (rng.choice(["write", "fs.read-file"]), generate_value(rng, parameters, quotable_markers))
        for _ in range(rng.randint(1, 3))
    ]


def render_calls(fmt, calls, **free_text):
    call_objects = [
        Call(f"abcdefgh{index}", name, json.dumps(arguments, ensure_ascii=False))
        for index, (name, arguments) in enumerate(calls)
    ]
    return fmt.render(call_objects, **free_text)
