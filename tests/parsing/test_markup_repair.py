"""Repairs of markup: what is reported, what is ambiguous, and what must stay as it is."""

import pytest

from callwright import Format, Parser, Turn
from callwright.events import ArgumentsDelta, CallStart, Repair, RepairType
from callwright.formats.catalog import FORMATS
from callwright.formats.codecs import Tagged
from tests.parsing.generators import TOOLS, render_calls
from tests.parsing.helpers import collect_events, decode_calls, parse_all_chunkings

CALLS = [("write", {"text": "a b", "count": 3}), ("write", {"name": "c"})]
TAGGED_FORMATS = [name for name, fmt in FORMATS.items() if isinstance(fmt.frame.body, Tagged)]
SECTION_FORMATS = [
    name
    for name, fmt in FORMATS.items()
    if fmt.frame.section.open.strip() and fmt.frame.open.startswith(("<", "]"))
]
QWEN_START = "<tool_call>\n<function=write>\n<parameter=text>\n"
QWEN_END = "\n</function>\n</tool_call>"


def assert_repaired(fmt, output, repair_type):
    turn = parse_all_chunkings(fmt, TOOLS, output, seed_count=1)
    assert (decode_calls(turn), turn.text, turn.malformed) == (CALLS, "", []), output
    assert {repair.type for repair in turn.repairs} == {repair_type}, output


@pytest.mark.parametrize("format_name", TAGGED_FORMATS)
def test_damaged_end_tag_of_a_value_is_repaired(format_name):
    fmt = Format.named(format_name)
    output = render_calls(fmt, CALLS)
    end_markup = fmt.frame.body.close
    end_tag = end_markup.strip()
    without_tag = output.replace(end_markup, "\n" if "\n" in end_markup else "", 1)
    assert_repaired(fmt, without_tag, RepairType.MISSING_END_TAG)
    misspelled = output.replace(end_tag, end_tag[:-3] + end_tag[-2:], 1)
    assert_repaired(fmt, misspelled, RepairType.MISSPELLED_TAG)


@pytest.mark.parametrize("format_name", TAGGED_FORMATS)
def test_doubled_end_tag_is_repaired_only_if_the_value_is_not_a_string(format_name):
    fmt = Format.named(format_name)
    end_markup = fmt.frame.body.close
    calls = [("write", {"count": 3, "text": "a b"})]
    output = render_calls(fmt, calls)

    turn = parse_all_chunkings(fmt, TOOLS, output.replace(end_markup, end_markup * 2, 1))
    assert (decode_calls(turn), turn.malformed) == (calls, [])
    assert RepairType.STRAY_TAG in {repair.type for repair in turn.repairs}

    turn = parse_all_chunkings(fmt, TOOLS, output.replace(end_markup, end_markup * 2))
    assert not turn.calls and turn.malformed


@pytest.mark.parametrize("format_name", SECTION_FORMATS)
def test_missing_tag_of_a_section_is_repaired(format_name):
    fmt = Format.named(format_name)
    output = render_calls(fmt, CALLS)
    section = fmt.frame.section
    assert_repaired(fmt, output.replace(section.open, ""), RepairType.MISSING_START_TAG)
    assert_repaired(fmt, output.replace(section.close, ""), RepairType.MISSING_END_TAG)


@pytest.mark.parametrize("end_tag", ["]<]minimax[>[</text>", "]<]minimax[>[</invoke>"])
def test_missing_end_tag_of_an_element_is_repaired(end_tag):
    fmt = Format.named("minimax_m3")
    output = render_calls(fmt, CALLS).replace(end_tag, "", 1)
    assert_repaired(fmt, output, RepairType.MISSING_END_TAG)


@pytest.mark.parametrize(
    "value",
    [
        "Write <parameter=count> for the count.",
        "```\n<parameter=count>\n3\n```",
        "<parameter=count>\n3\n</parameter>\nis an argument.",
        "A call ends with\n</function>\n</tool_call>\nas usual.",
        "<function>\n  x\n</function>",
        "<p>x</p>",
        "a\n<parameter=count>\n3\n</parameter>\n" + "word " * 150,
        "<parameter=undeclared>\nx",
    ],
)
def test_markup_in_a_well_formed_value_is_not_repaired(value):
    output = f"{QWEN_START}{value}\n</parameter>{QWEN_END}"
    turn = parse_all_chunkings("qwen3_coder", TOOLS, output)
    assert (decode_calls(turn), turn.repairs) == ([("write", {"text": value})], [])


@pytest.mark.parametrize(
    "value",
    [
        "x</div>",
        "x\n</parameter>\nand\n<parameter=count>\n3\n</parameter>",
        "x\n</parameter>\n</parameter>",
        "x\n<parameter=name>\n</parameter>",
        "<a>\n  <parameter=name>\n</a>\n</parameter>",
    ],
)
def test_value_with_an_ambiguous_end_is_malformed(value):
    turn = parse_all_chunkings("qwen3_coder", TOOLS, QWEN_START + value + QWEN_END)
    assert (turn.calls, turn.text, len(turn.malformed)) == ([], "", 1)


@pytest.mark.parametrize("format_name", TAGGED_FORMATS)
def test_end_tag_named_after_the_key_is_repaired_in_a_long_value(format_name):
    fmt = Format.named(format_name)
    calls = [("write", {"text": "word " * 200 + "end", "count": 3})]
    end_tag = fmt.frame.body.close.strip()
    output = render_calls(fmt, calls).replace(end_tag, "</text>" + " " * 200, 1)
    assert decode_calls(parse_all_chunkings(fmt, TOOLS, output, seed_count=0)) == calls


def test_unlisted_end_token_after_a_call_is_text():
    output = render_calls(Format.named("apertus"), CALLS) + "<|tools_end|>"
    turn = parse_all_chunkings("apertus", TOOLS, output)
    assert (decode_calls(turn), turn.text, turn.malformed) == (CALLS, "<|tools_end|>", [])


def test_list_of_tool_names_is_text():
    turn = parse_all_chunkings("pythonic", TOOLS, "[write, read]")
    assert (turn.text, turn.malformed) == ("[write, read]", [])


def test_truncated_call_is_not_repaired():
    parser = Parser("qwen3_coder", TOOLS)
    turn = Turn.from_events(parser.feed(f"{QWEN_START}x{QWEN_END}") + parser.finish(cut=True))
    assert (turn.calls, turn.repairs) == ([], []) and turn.unfinished


@pytest.mark.parametrize("template", ["Write `{}` to call it.", "Write:\n```xml\n{}\n```\nDone."])
@pytest.mark.parametrize("format_name", ["hermes", "qwen3_coder", "deepseek_v4", "mistral"])
def test_quoted_call_to_a_declared_tool_stays_text(format_name, template):
    text = template.format(render_calls(Format.named(format_name), CALLS[:1]).strip())
    turn = parse_all_chunkings(format_name, TOOLS, text, seed_count=1)
    assert (turn.text, turn.calls, turn.malformed) == (text, [], [])


def test_call_after_a_closed_code_block_is_parsed():
    output = render_calls(Format.named("hermes"), CALLS, text="```\nx\n```") + "\n```\ny\n```"
    assert decode_calls(parse_all_chunkings("hermes", TOOLS, output)) == CALLS


def test_arguments_stream_after_a_repaired_header():
    events = Parser("qwen3_coder", TOOLS).feed(
        "Hm.\n" + QWEN_START.removeprefix("<tool_call>") + "word " * 200
    )
    streamed = "".join(event.text for event in events if type(event) is ArgumentsDelta)
    assert streamed.count("word") == 200


def test_repair_can_be_disabled():
    output = f"{QWEN_START}x\n<parameter=count>\n3\n</parameter>{QWEN_END}"
    turn = parse_all_chunkings("qwen3_coder", TOOLS, output, repair=False)
    assert decode_calls(turn) == [("write", {"text": "x\n<parameter=count>\n3"})]


def test_repair_names_a_special_token():
    parser = Parser("glm47", TOOLS, tokens=["<arg_key>", "</arg_value>"])
    events = parser.feed("<tool_call>write") + parser.feed_token("<arg_key>")
    events += parser.feed("text</arg_key><arg_value>x") + parser.feed_token("<arg_key>")
    events += parser.feed("count</arg_key><arg_value>3") + parser.feed_token("</arg_value>")
    turn = Turn.from_events(events + parser.feed("</tool_call>") + parser.finish())
    assert decode_calls(turn) == [("write", {"text": "x", "count": 3})]
    assert turn.repairs == [Repair(RepairType.MISSING_END_TAG, "</arg_value>")]


def test_name_in_both_header_and_envelope_starts_one_call():
    fmt = Format.named("inkling")
    events = collect_events(fmt, TOOLS, [render_calls(fmt, CALLS[:1])])
    assert [event.name for event in events if type(event) is CallStart] == ["write"]


@pytest.mark.parametrize("format_name", ["hermes", "granite", "json_list", "mistral_list"])
def test_json_call_without_its_marker_is_repaired(format_name):
    fmt = Format.named(format_name)
    output = render_calls(fmt, CALLS).replace(fmt.frame.marker, "", 1)
    assert_repaired(fmt, output, RepairType.MISSING_START_TAG)


@pytest.mark.parametrize(
    ("format_name", "output"),
    [
        ("mistral", 'write[ARGS]{"text": "x"}'),
        ("gpt_oss", '<|channel|>commentary to=functions.write <|constrain|>json{"count": 1}'),
        ("hermes", 'Sure.\n{"name": "write", "arguments": {}}\n</tool_call>'),
        ("hermes", "Sure.\n<tool_call>\nwrite(count=1)\n</tool_call>"),
    ],
)
def test_call_with_an_unreadable_header_is_malformed(format_name, output):
    turn = parse_all_chunkings(format_name, TOOLS, output)
    assert (turn.calls, len(turn.malformed)) == ([], 1)


@pytest.mark.parametrize(
    ("format_name", "output"),
    [
        ("hermes", '</tool_call>\n{"name": "write", "arguments": {}}\n<tool_call>'),
        ("granite_20b", '{"name": "write", "arguments": {}}'),
        ("llama3_json", '<|python_tag|>write(text="x")'),
        ("pythonic", "[writecount=7)]"),
        ("inkling", 'write{"name":"write","args":{}}<|end_message|>'),
    ],
)
def test_call_that_was_emitted_as_text_is_reported(format_name, output):
    assert len(parse_all_chunkings(format_name, TOOLS, output).malformed) == 1
    assert not parse_all_chunkings(format_name, TOOLS, output, repair=False).malformed


@pytest.mark.parametrize(
    "text",
    [
        'Example: {"name": "write", "arguments": {}}',
        '{"name": "undeclared", "arguments": {}}',
        "A call to write ends in </tool_call> (or in a stop token)",
        "For write:\n```\n</tool_call>\n```\n(see above)",
        "write(text='x')",
    ],
)
def test_text_about_calls_is_not_reported(text):
    turn = parse_all_chunkings("qwen3_coder", TOOLS, text)
    assert (turn.text, turn.malformed) == (text, [])
