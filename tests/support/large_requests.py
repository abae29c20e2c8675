"""Request fields that are expensive to process. At scale 1, each is near a default limit."""

import json
import random

from tests.support.request_bodies import build_filler_text, build_tool_round
from tests.support.scripts import ResponseScript

VALUE_COUNT = 480_000
BYTE_COUNT = 30_000_000
SUBSCHEMA_COUNT = 62_000  # The total over all strict tools.
ECHO_PREFIX = "Call tool_0 with "


def build_scaled_range(count, scale):
    return range(int(count * scale))


def build_tool_fields(schemas, strict=True):
    return {
        "tools": [
            {
                "type": "function",
                "function": {"name": f"tool_{index}", "strict": strict, "parameters": schema},
            }
            for index, schema in enumerate(schemas)
        ]
    }


def build_object_schema(schemas):
    """Return an object schema whose properties p0, p1 and so on have `schemas`."""
    return {
        "type": "object",
        "properties": {f"p{index}": schema for index, schema in enumerate(schemas)},
    }


def build_long_conversation(scale):
    turns = (
        build_tool_round("messages", f"c{index}", build_filler_text(2500))
        for index in build_scaled_range(BYTE_COUNT / 2900, scale)
    )
    messages = [message for turn in turns for message in turn]
    return {"messages": [{"role": "user", "content": "Go."}, *messages]}


def build_long_text(scale):
    return {"messages": [{"role": "user", "content": "1," * int(BYTE_COUNT * scale / 2)}]}


def build_lone_surrogate(scale):
    return {
        "messages": [{"role": "user", "content": "\\" * int(BYTE_COUNT * scale / 2) + "\ud83d"}]
    }


def build_tiny_values(scale):
    """This is far over `limits.json_values`, but within `limits.body_bytes`."""
    return {"made_up": [[]] * int(BYTE_COUNT * scale / 4)}


def build_tiny_messages(scale):
    return {
        "messages": [
            {"role": "user", "content": "a"} for _ in build_scaled_range(VALUE_COUNT / 3, scale)
        ]
    }


def build_tiny_items(scale):
    return {"input": build_tiny_messages(scale)["messages"], "store": True}


def build_tiny_parts(scale):
    parts = [{"type": "text", "text": "a"} for _ in build_scaled_range(VALUE_COUNT / 3, scale)]
    return {"messages": [{"role": "user", "content": parts}]}


def build_large_unknown_field(scale):
    return {"made_up": [[[]]] * int(VALUE_COUNT * scale / 3)}


def build_many_unknown_fields(scale):
    return {f"f{index}": 1 for index in build_scaled_range(VALUE_COUNT, scale)}


def build_history_arguments(scale):
    call, result = build_tool_round("chat", "c", "Done.")
    call["tool_calls"][0]["function"]["arguments"] = json.dumps(build_large_unknown_field(scale))
    return {"messages": [{"role": "user", "content": "Go."}, call, result]}


def build_wide_schema(scale, strict=True):
    count = SUBSCHEMA_COUNT if strict else VALUE_COUNT / 2
    return build_tool_fields(
        [build_object_schema({"type": "string"} for _ in build_scaled_range(count, scale))], strict
    )


def build_many_schemas(scale):
    schemas = (
        build_object_schema(
            {"type": "string", "description": f"{index}"}
            for _ in build_scaled_range(SUBSCHEMA_COUNT / 1024, scale)
        )
        for index in range(1024)
    )
    return build_tool_fields(schemas)


def build_long_enum(scale):
    return build_tool_fields(
        [
            build_object_schema(
                [{"enum": [f"v{index}" for index in build_scaled_range(VALUE_COUNT, scale)]}]
            )
        ]
    )


def build_small_patterns(scale):
    return build_tool_fields(
        [
            build_object_schema(
                {"pattern": f"^a{index}[a-z]+$"} for index in build_scaled_range(3700, scale)
            )
        ]
    )


def build_large_patterns(scale):
    return build_tool_fields(
        [
            build_object_schema(
                {"pattern": rf"^{index}(\p{{L}}{{8}}){{9}}$"}
                for index in build_scaled_range(15, scale)
            )
        ]
    )


def build_bounded_numbers(scale):
    bounds = (
        {"type": "integer", "minimum": -index, "maximum": 10**9 + index}
        for index in build_scaled_range(1200, scale)
    )
    return build_tool_fields([build_object_schema(bounds)])


def build_doubling_references(scale):
    levels = {
        f"d{index}": {"allOf": [{"$ref": f"#/$defs/d{index + 1}"}] * 2} for index in range(28)
    }
    schema = build_object_schema({"$ref": "#/$defs/d0"} for _ in build_scaled_range(100, scale))
    return build_tool_fields([schema | {"$defs": levels | {"d28": {"type": "string"}}}])


def build_custom_tool_fields(syntax, definitions):
    def build_definition(index, definition):
        grammar = {"syntax": syntax, "definition": definition}
        return {"name": f"tool_{index}", "format": {"type": "grammar", "grammar": grammar}}

    return {
        "tools": [
            {"type": "custom", "custom": build_definition(index, text)}
            for index, text in enumerate(definitions)
        ]
    }


def build_custom_grammars(scale):
    patterns = (
        rf"{index}(\p{{L}}{{8}}){{9}}(a|b)*a(a|b){{20}}" for index in build_scaled_range(60, scale)
    )
    return build_custom_tool_fields("regex", patterns)


def build_echo_fields(arguments):
    """Return fields that make the echoing mock upstream call tool_0 with `arguments`."""
    content = ECHO_PREFIX + json.dumps(arguments)
    return {"messages": [{"role": "user", "content": content}], "tool_choice": "required"}


def build_echo_response(recorded_request):
    """Return a mock response that calls tool_0 with the arguments in the request's prompt."""
    if ECHO_PREFIX.encode() not in recorded_request.raw:
        return ResponseScript(calls=(), text="Hello")
    return ResponseScript(
        calls=(
            ("tool_0", recorded_request.body["messages"][0]["content"].removeprefix(ECHO_PREFIX)),
        )
    )


def build_ambiguous_grammar(scale):
    text = "a" * int(1500 * scale)
    return build_custom_tool_fields("lark", ['start: s\ns: s s | "a"']) | build_echo_fields(
        {"input": text}
    )


def build_slow_patterns(scale, on_keys=False):
    patterns = [
        f"^[ab]*a[ab]{{{20 + index % 20}}}c{{0,{index}}}[ab]*$"
        for index in build_scaled_range(300, scale)
    ]
    text = "".join(random.Random(0).choices("ab", k=20_000))
    if on_keys:
        schema = {"patternProperties": {pattern: {"type": "integer"} for pattern in patterns}}
        return build_tool_fields([schema]) | build_echo_fields({text: 1})
    schema = build_object_schema([{"allOf": [{"pattern": pattern} for pattern in patterns]}])
    return build_tool_fields([schema]) | build_echo_fields({"p0": text})


# Each case has the client's dialect, a function from scale to fields, and the relevant back ends.
CASES = {
    "Conversation": ("messages", build_long_conversation, "chat messages engine"),
    "One text": ("chat", build_long_text, "messages"),
    "Half a surrogate pair": ("chat", build_lone_surrogate, "messages"),
    "Too many tiny values": ("chat", build_tiny_values, "chat"),
    "Tiny messages": ("chat", build_tiny_messages, "chat messages responses engine"),
    "Tiny stored items": ("responses", build_tiny_items, "chat responses"),
    "Tiny parts": ("messages", build_tiny_parts, "chat engine"),
    "Unknown field": ("chat", build_large_unknown_field, "chat"),
    "Unknown fields": ("responses", build_many_unknown_fields, "chat responses"),
    "History arguments": ("chat", build_history_arguments, "messages engine"),
    "Wide loose schema": (
        "chat",
        lambda scale: build_wide_schema(scale, strict=False),
        "messages engine",
    ),
    "Wide strict schema": ("chat", build_wide_schema, "messages engine"),
    "1,024 strict tools": ("chat", build_many_schemas, "responses engine"),
    "Long enum": ("chat", build_long_enum, "chat engine"),
    "Small patterns": ("chat", build_small_patterns, "chat engine"),
    "Large patterns": ("chat", build_large_patterns, "chat engine"),
    "Bounded numbers": ("chat", build_bounded_numbers, "engine"),
    "Doubling references": ("chat", build_doubling_references, "messages engine"),
    "Custom grammars": ("chat", build_custom_grammars, "chat engine"),
    "Checking an ambiguous grammar": ("chat", build_ambiguous_grammar, "chat"),
    "Checking slow patterns": ("chat", build_slow_patterns, "chat"),
    "Checking slow key patterns": (
        "chat",
        lambda scale: build_slow_patterns(scale, on_keys=True),
        "chat",
    ),
}
