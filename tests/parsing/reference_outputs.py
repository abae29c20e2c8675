"""Reference output in eleven formats: renderers, edge cases and benchmark workloads.

The renderers are independent of callwright, so every parser is scored on the same inputs.
"""

import json
from collections.abc import Callable
from typing import NamedTuple, Self

SampleCall = tuple[str, dict]


def _dump_json(value) -> str:
    return json.dumps(value, ensure_ascii=False)


def _render_raw_value(value) -> str:
    return value if isinstance(value, str) else _dump_json(value)


def _render_hermes(calls: list[SampleCall]) -> str:
    bodies = (_dump_json({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def _render_qwen3_coder(calls: list[SampleCall]) -> str:
    return "\n".join(
        f"<tool_call>\n<function={name}>\n"
        + "".join(
            f"<parameter={key}>\n{_render_raw_value(member)}\n</parameter>\n"
            for key, member in arguments.items()
        )
        + "</function>\n</tool_call>"
        for name, arguments in calls
    )


def _render_glm47(calls: list[SampleCall]) -> str:
    return "".join(
        f"<tool_call>{name}"
        + "".join(
            f"<arg_key>{key}</arg_key><arg_value>{_render_raw_value(member)}</arg_value>"
            for key, member in arguments.items()
        )
        + "</tool_call>"
        for name, arguments in calls
    )


def _render_deepseek_v32(calls: list[SampleCall]) -> str:
    lines = ["<｜DSML｜function_calls>"]
    for name, arguments in calls:
        lines.append(f'<｜DSML｜invoke name="{name}">')
        for key, value in arguments.items():
            attributes = f'name="{key}" string="{_dump_json(isinstance(value, str))}"'
            lines.append(
                f"<｜DSML｜parameter {attributes}>{_render_raw_value(value)}</｜DSML｜parameter>"
            )
        lines.append("</｜DSML｜invoke>")
    return "\n".join([*lines, "</｜DSML｜function_calls>"])


def _render_kimi_k2(calls: list[SampleCall]) -> str:
    body = "".join(
        f"<|tool_call_begin|>functions.{name}:{index}"
        f"<|tool_call_argument_begin|>{_dump_json(arguments)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{body}<|tool_calls_section_end|>"


def _render_mistral(calls: list[SampleCall]) -> str:
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{_dump_json(arguments)}" for name, arguments in calls)


def _render_llama3(calls: list[SampleCall]) -> str:
    objects = [_dump_json({"name": name, "parameters": arguments}) for name, arguments in calls]
    return "<|python_tag|>" + "; ".join(objects)


def _render_pythonic(calls: list[SampleCall]) -> str:
    def render_literal(value) -> str:
        return _dump_json(value) if isinstance(value, str) else repr(value)

    def render_call(name: str, arguments: dict) -> str:
        keywords = [f"{key}={render_literal(member)}" for key, member in arguments.items()]
        return name + "(" + ", ".join(keywords) + ")"

    return "[" + ", ".join(render_call(*call) for call in calls) + "]"


def _render_gemma4(calls: list[SampleCall]) -> str:
    def render_literal(value) -> str:
        if isinstance(value, str):
            return f'<|"|>{value}<|"|>'
        if isinstance(value, dict):
            members = [f"{key}:{render_literal(member)}" for key, member in value.items()]
            return "{" + ",".join(members) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(render_literal, value)) + "]"
        return _dump_json(value)

    return "".join(
        f"<|tool_call>call:{name}{render_literal(arguments)}<tool_call|>"
        for name, arguments in calls
    )


def _render_gpt_oss(calls: list[SampleCall]) -> str:
    return "".join(
        f"<|start|>assistant<|channel|>commentary to=functions.{name} "
        f"<|constrain|>json<|message|>{_dump_json(arguments)}<|call|>"
        for name, arguments in calls
    )


class SampleFormat(NamedTuple):
    render_calls: Callable[[list[SampleCall]], str]
    end_marker: str  # The marker that ends a call, or starts the next one.
    tokens: tuple[str, ...]  # The markers that are single tokens in the model's vocabulary.


_THINK_TOKENS = ("<think>", "</think>")
_QWEN_TOKENS = ("<tool_call>", "</tool_call>", *_THINK_TOKENS)
_GLM_TOKENS = (*_QWEN_TOKENS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_KIMI_TOKENS = tuple(
    f"<|tool_{part}|>"
    for part in (
        "calls_section_begin",
        "calls_section_end",
        "call_begin",
        "call_argument_begin",
        "call_end",
    )
)  # fmt: unsupported_formats
_GEMMA_TOKENS = ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>")
_HARMONY_TOKENS = tuple(
    f"<|{part}|>" for part in ("start", "end", "channel", "message", "constrain", "call", "return")
)

SAMPLE_FORMATS = {
    "hermes": SampleFormat(_render_hermes, "</tool_call>", _QWEN_TOKENS),
    "qwen25": SampleFormat(_render_hermes, "</tool_call>", _QWEN_TOKENS),
    "qwen3_coder": SampleFormat(_render_qwen3_coder, "</tool_call>", _QWEN_TOKENS),
    "glm47": SampleFormat(_render_glm47, "</tool_call>", _GLM_TOKENS),
    "deepseek_v32": SampleFormat(
        _render_deepseek_v32, "</｜DSML｜invoke>", ("｜DSML｜", *_THINK_TOKENS)
    ),
    "kimi_k2": SampleFormat(_render_kimi_k2, "<|tool_call_end|>", (*_KIMI_TOKENS, *_THINK_TOKENS)),
    "mistral": SampleFormat(
        _render_mistral, "[TOOL_CALLS]", ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]")
    ),
    "llama3": SampleFormat(_render_llama3, "}}; {", ("<|python_tag|>",)),
    "pythonic": SampleFormat(_render_pythonic, ")]", ()),
    "gemma4": SampleFormat(_render_gemma4, "<tool_call|>", _GEMMA_TOKENS),
    "gpt-oss": SampleFormat(_render_gpt_oss, "<|call|>", _HARMONY_TOKENS),
}


def _build_tool(name: str, properties: dict, **keywords) -> dict:
    parameters = {"type": "object", "properties": properties, **keywords}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


_STRING = {"type": "string"}
_INTEGER = {"type": "integer"}
_NULL = {"type": "null"}
_POINT = {"type": "object", "properties": {"x": _INTEGER, "label": _STRING}}

TOOLS = [
    _build_tool(
        "get_weather",
        {"city": _STRING, "unit": _STRING, "days": _INTEGER, "hourly": {"type": "boolean"}},
    ),
    _build_tool("write_file", {"path": _STRING, "content": _STRING}),
    _build_tool("ping", {}),
    _build_tool("web-search", {"name": _STRING, "arguments": _STRING}),
    _build_tool(
        "typed",
        {
            "ratio": {"type": "number"},
            "count": _INTEGER,
            "options": {"type": "object"},
            "points": {"type": "array", "items": _POINT},
            "maybe_int": {"anyOf": [_INTEGER, _NULL]},
            "maybe_str": {"anyOf": [_STRING, _NULL]},
            "nullable_str": {"type": ["string", "null"]},
            "point": {"$ref": "#/$defs/Point"},
            "level": {"$ref": "#/$defs/Level"},
            "code": {"$ref": "#/$defs/Code"},
        },
        **{"$defs": {"Point": _POINT, "Level": _INTEGER, "Code": {**_STRING, "enum": ["1", "2"]}}},
    ),
]


class SampleCase(NamedTuple):
    name: str
    calls: list[SampleCall]
    content: str = ""
    truncate_after: str = ""  # The output ends after this text, inside the last call.
    unsupported_formats: tuple[str, ...] = ()  # The formats that cannot represent the case.

    def adapt_to_format(self, fmt: str) -> Self:
        """Replace the word END_MARKER in the arguments with the format's end marker."""
        end_marker = SAMPLE_FORMATS[fmt].end_marker
        calls = [
            (name, json.loads(_dump_json(arguments).replace("END_MARKER", end_marker)))
            for name, arguments in self.calls
        ]
        return self._replace(calls=calls)

    def render_output(self, fmt: str) -> str:
        text = SAMPLE_FORMATS[fmt].render_calls(self.calls) if self.calls else ""
        if fmt != "gpt-oss":
            separator = "\n\n" if fmt == "deepseek_v32" and self.calls else ""
            text = self.content + separator + text
        elif not self.calls:
            text = f"<|channel|>final<|message|>{self.content}"
        elif self.content:
            text = f"<|channel|>commentary<|message|>{self.content}<|end|>{text}"
        else:
            text = f"<|channel|>analysis<|message|>Use it.<|end|>{text}"
        if self.truncate_after:
            text = text[: text.rindex(self.truncate_after) + len(self.truncate_after)]
        return text


def _build_write_calls(content: str) -> list[SampleCall]:
    return [("write_file", {"path": "a.txt", "content": content})]


_WEATHER = ("get_weather", {"city": "Paris", "days": 3, "hourly": True})

CASES = [
    SampleCase("simple", [_WEATHER]),
    SampleCase(
        "text_first", [_WEATHER], "Let me check.", unsupported_formats=("llama3", "pythonic")
    ),
    SampleCase("text_only", [], "If a < b, use x[0] or {y}; else <b>stop</b>."),
    SampleCase("text_ends_like_marker", [], "The less-than sign is <"),
    SampleCase("two_calls", [_WEATHER, *_build_write_calls("hi")]),
    SampleCase("same_tool_twice", [_WEATHER, ("get_weather", {"city": "Rome"})]),
    SampleCase("empty_args", [("ping", {})]),
    SampleCase("empty_args_then_call", [("ping", {}), _WEATHER]),
    SampleCase("empty_string", _build_write_calls("")),
    # In gpt-oss the end marker is a stop token, so nothing can follow it.
    SampleCase(
        "end_marker_in_string",
        _build_write_calls("a END_MARKER b"),
        unsupported_formats=("gpt-oss",),
    ),
    SampleCase("unicode", _build_write_calls("naïve 東京 🙂 עברית")),
    SampleCase("escapes", _build_write_calls('say "hi"\tC:\\new\\table \\u0041 it\'s \\')),
    SampleCase("brackets", _build_write_calls("} ] ) { [ ( , : ;")),
    SampleCase("markup", _build_write_calls("<div>a < b &amp;&amp; c &lt; d</div>")),
    SampleCase("string_123", _build_write_calls("123")),
    SampleCase("string_true", _build_write_calls("true")),
    SampleCase("string_null", _build_write_calls("null")),
    SampleCase("string_json", _build_write_calls('{"a":  1}')),
    SampleCase("string_quoted", _build_write_calls('"quoted"')),
    SampleCase("edge_newlines", _build_write_calls("\nline\n\n")),
    SampleCase("indentation", _build_write_calls("    if x:\n        y()  ")),
    SampleCase("numbers", [("typed", {"ratio": -0.25, "count": 12345678901234567890})]),
    SampleCase("nested", [("typed", {"options": {"a": {"b": [1, "2", None, False]}, "c": {}}})]),
    SampleCase(
        "object_list", [("typed", {"points": [{"x": 1, "label": "7"}, {"x": -2, "label": ""}]})]
    ),
    SampleCase("anyof_int", [("typed", {"maybe_int": 5})]),
    SampleCase("anyof_null", [("typed", {"maybe_int": None})]),
    SampleCase("anyof_string_123", [("typed", {"maybe_str": "123"})]),
    SampleCase("nullable_string_123", [("typed", {"nullable_str": "123"})]),
    SampleCase("ref_object", [("typed", {"point": {"x": 1, "label": "a"}})]),
    SampleCase("ref_int", [("typed", {"level": 2})]),
    SampleCase("ref_string_1", [("typed", {"code": "1"})]),
    SampleCase(
        "envelope_keys_as_names",
        [("web-search", {"name": "n", "arguments": "a"})],
        unsupported_formats=("pythonic",),
    ),
    SampleCase(
        "truncated_in_value",
        _build_write_calls("first half, second half"),
        truncate_after="first half",
    ),
    SampleCase(
        "truncated_in_second_call",
        [_WEATHER, *_build_write_calls("first half, more")],
        truncate_after="first half",
    ),
]

_CODE = '''def load_{0}(path, limit={0}):
    """Read "records" from the path and keep the small ones."""
    with open(path) as f:
        rows = [line.split(",") for line in f]
    return {{row[0]: int(row[1]) for row in rows if len(row) < limit}}

'''
_FREE_TEXT = "The forecast for the weekend is mild, with light rain on Sunday morning. "


def build_workload(name: str) -> SampleCase:
    """Return the workload `name`: "small", "10k", "100k" (a file write) or "text" (2 KB)."""
    if name == "small":
        arguments = {
            "city": "San Francisco, California",
            "unit": "celsius",
            "days": 3,
            "hourly": True,
        }
        return SampleCase(name, [("get_weather", arguments)])
    if name == "text":
        return SampleCase(name, [], (_FREE_TEXT * 30)[:2000].strip())
    size = int(name.removesuffix("k")) * 1000
    code = "".join(_CODE.format(index) for index in range(size // 200 + 1))
    return SampleCase(name, _build_write_calls(code[:size].rstrip()))
