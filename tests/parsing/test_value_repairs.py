"""Repairs inside JSON, Python and Gemma arguments, in every format where they can occur."""
# ruff: noqa: E501

import json

import pytest

from callwright import Call, Format, Parser, Turn
from callwright.events import ArgumentsDelta, CallEnd, MalformedCall, Repair
from callwright.formats.catalog import FORMATS
from callwright.formats.codecs import Envelope, Json
from callwright.parsing.arguments_repair import ArgumentsRepairer
from tests.parsing.helpers import build_tool, decode_calls, iter_chunkings, parse_all_chunkings
from tests.parsing.samples import INTEGER, STRING

POINT = {"type": "object", "properties": {"x": INTEGER, "y": INTEGER, "a": STRING}}
TOOLS = [build_tool("f", a=STRING, b=STRING, n=INTEGER, o=POINT, l={"type": "array"})]
JSON_FORMATS = [name for name, fmt in FORMATS.items() if type(fmt.frame.body) in (Json, Envelope)]

# Each row is invalid JSON, its only reading, and the types of its repairs.
REPAIRABLE_JSON = [
    ("{'a': 'it's', 'l': [True, None]}", {"a": "it's", "l": [True, None]}, {"quotes", "literal"}),
    ('{a: "x", n: 1}', {"a": "x", "n": 1}, {"quotes"}),
    ('{"l": [1, 2,], "o": {"x": 1 , } ,}', {"l": [1, 2], "o": {"x": 1}}, {"separator"}),
    ('{"a": "x"\n"n": 1 "b": "y"}', {"a": "x", "n": 1, "b": "y"}, {"separator"}),
    ('{"l": [{"x": 1} {"x": 2}]}', {"l": [{"x": 1}, {"x": 2}]}, {"separator"}),
    ('{"n" = 1}', {"n": 1}, {"separator"}),
    (r'{"a": "\d+\.log", "b": "1\n2"}', {"a": r"\d+\.log", "b": "1\n2"}, {"escape"}),
    (r'{"a": "C:\users\apps"}', {"a": r"C:\users\apps"}, {"escape"}),
    (r'{"a": "it\'s\n"}', {"a": "it's\n"}, {"escape"}),
    ('{"a": "1\n\t2"}', {"a": "1\n\t2"}, {"escape"}),
    ('{"a": "echo "hi"", "b": "f("x")"}', {"a": 'echo "hi"', "b": 'f("x")'}, {"quotes"}),
    ('{{"o": {{"x": 1}}}}', {"o": {"x": 1}}, {"bracket"}),
    ('{"n": 1}}', {"n": 1}, {"bracket"}),
]
AMBIGUOUS_JSON = [
    r'{"a": "C:\new\dir"}',
    r'{"a": "\d\\d"}',
    r'{"a": "\x1b[0m"}',
    '{"a": "SELECT "x", "b": "y" FROM t"}',
    '{"a": "x," "n": 1}',
    '{"l": ["x" "y"]}',
    '{"l": [1 000]}',
    '{"n": 007}',
    '{"n": +15551234567}',
    '{"n": 1__0}',
    r'{"a": "C:\dir", "b": "C:\temp\new"}',
    r'{"a": "\bword\b", "b": "\d+"}',
    r"""{"a": "print('it\'s')"}""",
    '{"a": "x"+directory+"/y"}',
    '{"l": ["/x";"/y"]}',
    '{"a": "use "mode: 1}',
    '{"a": "if (c == "}") x"}',
    '{"a": "f({"}); y"}',
    '{"a": bare}',
    '{"l": [1,, 2]}',
    '{"o": {"x": 1}, "a": "y"}}',
]


def render_raw_arguments(format_name, arguments):
    output = Format.named(format_name).render([Call("abcdefgh0", "f", '{"n": 12345}')])
    return output.replace('{"n": 12345}', arguments)


def repair_all_chunkings(text):
    """Return the arguments and the other events of ArgumentsRepairer, equal in every chunking."""
    results = []
    for chunks in iter_chunkings(text, seed_count=2):
        repairer = ArgumentsRepairer()
        events = [event for chunk in chunks for event in repairer.feed(chunk)] + repairer.finish()
        arguments = "".join(event.text for event in events if type(event) is ArgumentsDelta)
        results.append(
            (arguments, [event for event in events if type(event) is not ArgumentsDelta])
        )
    assert all(result == results[0] for result in results), text
    return results[0]


@pytest.mark.parametrize("format_name", JSON_FORMATS)
def test_invalid_json_with_one_reading_is_repaired(format_name):
    for text, expected, repair_types in REPAIRABLE_JSON:
        output = render_raw_arguments(format_name, text)
        if text == '{"n": 1}}' and format_name == "mistral_list":
            continue  # The extra brace closes the call's object before its end.
        turn = parse_all_chunkings(format_name, TOOLS, output, seed_count=1)
        assert (decode_calls(turn), turn.text, turn.malformed) == ([("f", expected)], "", []), text
        assert {repair.type for repair in turn.repairs} == repair_types, text


@pytest.mark.parametrize("format_name", JSON_FORMATS)
def test_invalid_json_with_two_readings_is_malformed(format_name):
    for text in AMBIGUOUS_JSON:
        output = render_raw_arguments(format_name, text)
        turn = parse_all_chunkings(format_name, TOOLS, output, seed_count=0)
        assert turn.malformed and not (turn.calls or turn.repairs), text


@pytest.mark.parametrize(("text", "expected", "repair_types"), REPAIRABLE_JSON)
def test_bare_arguments_get_the_same_repairs(text, expected, repair_types):
    arguments, (*repairs, last_event) = repair_all_chunkings(text)
    assert (json.loads(arguments), last_event) == (expected, CallEnd())
    assert {repair.type for repair in repairs} == repair_types


@pytest.mark.parametrize("text", [*AMBIGUOUS_JSON, '{"n": 1', '{"a": "x', "{}{}", '{"n":1,"n":1}'])
def test_ambiguous_or_incomplete_bare_arguments_are_malformed(text):
    _, (event,) = repair_all_chunkings(text)
    assert (type(event), event.raw) == (MalformedCall, text)


@pytest.mark.parametrize("text", ['```json\n{"n": 1}\n```', r'"{\"n\": 1}"'])
def test_wrapped_bare_arguments_are_unwrapped(text):
    arguments, events = repair_all_chunkings(text)
    assert (arguments, [type(event) for event in events]) == ('{"n": 1}', [Repair, CallEnd])


@pytest.mark.parametrize("padding", ["", " ", "\n" * 100, " " * 700])
def test_valid_json_is_unchanged(padding):
    text = r'{_"a"_:_"\u00e9\"\\\/"_,_"l":[_-0.5e+3_,_true,null,0,{_},[_]_]_}'.replace("_", padding)
    assert repair_all_chunkings(text) == (text, [CallEnd()])


def test_only_text_that_a_repair_can_change_is_withheld():
    repairer = ArgumentsRepairer()
    chunks = ['{"l": [1', "2, ", "3", '], "a": "x\\', 'n"', "}"]
    deltas = ["".join(event.text for event in repairer.feed(chunk)) for chunk in chunks]
    assert deltas == ['{"l": [1', "2", ", 3", '], "a": "x', "\\n", '"}']


@pytest.mark.parametrize(
    ("format_name", "output", "expected"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"o": {"x": 1, "y": 2}}</tool_call>', [{"o": {"x": 1, "y": 2}}]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"o": {"x": 1, "n": 2}}</tool_call>', None),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"o": {"x": 1}, "n": 2}}}</tool_call>', [{"o": {"x": 1}, "n": 2}]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "x}"}</tool_call>', None),
        ("hermes", '<tool_call>{name: "f", args: {"n": 1},}</tool_call>', [{"n": 1}]),
        ("hermes", '<tool_call>{"type": "function", "function": {"name": "f", "arguments": "{\\"n\\": 1}"}}</tool_call>', [{"n": 1}]),
        ("hermes", '<tool_call>{"name": "f", "n": 1, "a": "x"}</tool_call>', [{"n": 1, "a": "x"}]),
        ("hermes", '<tool_call>{"name": "f", "n": 1, "undeclared": 2}</tool_call>', None),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1}}, {"name": "f", "arguments": {}}</tool_call>', [{"n": 1}, {}]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1}}\n<tool_call>{"name": "f", "arguments": {}}', [{"n": 1}, {}]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1}}</toolcall>', [{"n": 1}]),
        ("gpt_oss", ' to=functions.f<|message|>{"a": "x"<|call|>', [{"a": "x"}]),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"o": {"x": 1}}, "n": 2}', None),
        ("lfm2", '<|tool_call_start|>[f(a="x" n=1, "b"="y"]<|tool_call_end|>', [{"a": "x", "n": 1, "b": "y"}]),
        ("pythonic", r'[f(a="x\n\d+")]', [{"a": "x\n\\d+"}]),
        ("pythonic", r'[f(a="C:\Users\bob")]', None),
        ("pythonic", r'[f(a="C:\dir\2024")]', None),
        ("pythonic", r'[f(a="\\host\dir")]', None),
        ("pythonic", '[f(a="split(")")]', None),
        ("pythonic", "[f(n=+007)]", None),
        ("olmo3", '<function_calls>f(a="x"\nf(a="y")</function_calls>', None),
        ("gemma4", "<|tool_call>call:f{a='u:v',n=1,b:Qx, yQl:[]<tool_call|>", [{"a": "u:v", "n": 1, "b": "x, y", "l": []}]),
        ("gemma4", "<|tool_call>call:f{a:Qx,b:Qy,z:Q}<tool_call|>", [{"a": "x", "b": "y,z:"}]),
        ("gemma4", "<|tool_call>call:f{a:x, yQ}<tool_call|>", [{"a": "x, y"}]),
        ("gemma4", "<|tool_call>call:f{a:Qx,n:1,b:QyQ}<tool_call|>", None),
        ("gemma4", "<|tool_call>call:f{l:[Qx,QyQ]}<tool_call|>", None),
        ("gemma4", "<|tool_call>call:f{n1,a:QxQ}<tool_call|>", None),
        ("glm47", "<tool_call>f<arg_key>o</arg_key><arg_value>{x: 1 y: 2,}</arg_value></tool_call>", [{"o": {"x": 1, "y": 2}}]),
    ],
)  # fmt: skip
def test_call_is_repaired_only_if_it_has_one_reading(format_name, output, expected):
    turn = parse_all_chunkings(format_name, TOOLS, output.replace("Q", '<|"|>'))
    assert decode_calls(turn) == [("f", arguments) for arguments in expected or []]
    assert (bool(turn.repairs), bool(turn.malformed)) == (bool(expected), not expected)


def test_free_text_after_a_call_may_start_with_a_quote():
    turn = parse_all_chunkings("mistral", TOOLS, '[TOOL_CALLS]f[ARGS]{"n": 1}\n"Done"')
    assert (decode_calls(turn), turn.text.strip()) == ([("f", {"n": 1})], '"Done"')


def test_truncated_call_is_not_repaired():
    parser = Parser("hermes", TOOLS)
    events = parser.feed('<tool_call>{"name": "f", "arguments": {"n": 1,}}')
    turn = Turn.from_events(events + parser.finish(cut=True))
    assert turn.unfinished and not (turn.calls or turn.repairs)
