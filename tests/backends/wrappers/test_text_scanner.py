"""Which text becomes calls or reasoning, in any format and for any chunking."""

import json

import pytest

from callwright.backends.wrappers.text_scanner import TextScanner
from callwright.conversation import Call, Tool
from callwright.events import Turn
from callwright.formats.catalog import FORMATS

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [Tool("get_tide", parameters=SCHEMA)]
ARGUMENTS = {"port": "Vigo", "days": 2}
ENVELOPE = json.dumps({"name": "get_tide", "arguments": ARGUMENTS})
MARKUP = f"<tool_call>\n{ENVELOPE}\n</tool_call>"
LINE = f"<tool_call>{ENVELOPE}</tool_call>"


def scan_chunks(chunks):
    scanner = TextScanner(TOOLS, allows_untagged=True)
    for chunk in chunks:
        scanner.add_text(chunk)
    scanner.recover_calls()
    scanner.flush_text()
    turn = Turn.from_events(scanner.events)
    calls = [(call.name, json.loads(call.arguments)) for call in turn.calls]
    return turn.reasoning, turn.text, calls


def scan_text(text):
    """Return the reasoning, the text and the calls, which must not depend on the chunking."""
    result = scan_chunks([text])
    assert scan_chunks(text) == result
    return result


def sample_formats():
    """Parsers compile slowly, so only the first format of each structure runs by default."""
    structures = set()
    for name, fmt in FORMATS.items():
        frame = fmt.frames[0]
        structure = (type(frame.body), frame.is_untagged, bool(fmt.message_start))
        yield pytest.param(name, marks=[pytest.mark.extended] if structure in structures else [])
        structures.add(structure)


@pytest.mark.parametrize("format_name", list(sample_formats()))
def test_call_in_any_catalog_format_is_recovered(format_name):
    markup = FORMATS[format_name].render([Call("abcdefghi", "get_tide", json.dumps(ARGUMENTS))])
    assert scan_text(markup) == ("", "", [("get_tide", ARGUMENTS)])


@pytest.mark.parametrize(
    ("text", "reasoning", "expected_text"),
    [
        (f"\n{ENVELOPE}", "", ""),
        (f"Checking.\n{MARKUP}", "", "Checking.\n"),
        (f"Checking. {MARKUP}\n", "", "Checking. "),
        (f"```\n{MARKUP}\n```\n{MARKUP}", "", f"```\n{MARKUP}\n```\n"),
        (f" <think>\nNot {MARKUP}?</think>\n\n{MARKUP}", f"Not {MARKUP}?", ""),
        (f"Draft:\n{LINE}\n</think>\n{LINE}", "", f"Draft:\n{LINE}\n</think>"),
        (f'The 5" pipe.\n{LINE}\nDone.', "", 'The 5" pipe.\nDone.'),
        (f"[THINK]a [b][/THINK]{ENVELOPE}", "a [b]", ""),
        (f"<function=get_tide>{json.dumps(ARGUMENTS)}</function>", "", ""),
        (f"<function=get_tide{json.dumps(ARGUMENTS)}></function>", "", ""),
        (f"<function=get_tide({json.dumps(ARGUMENTS)})</function>", "", ""),
        (f'{{"type": "function", {ENVELOPE[1:]}', "", ""),
        (f"<function=get_tide{json.dumps(ARGUMENTS)}</function>", "", ""),
    ],
)
def test_call_is_separated_from_text_and_reasoning(text, reasoning, expected_text):
    assert scan_text(text) == (reasoning, expected_text, [("get_tide", ARGUMENTS)])


@pytest.mark.parametrize(
    "text",
    [
        f"```xml\n{MARKUP}\n```",
        f"~~~\n{MARKUP}\n~~~",
        f"````\n```\n{MARKUP}\n```\n````",
        f"```json\n[{ENVELOPE}]\n```",
        f"Write `{MARKUP}`",
        f'It wrote "{MARKUP}',
        f"> {LINE}",
        f"- > {LINE}",
        f"1. ```xml\n   {LINE}",
        f"Example:\n\n    {LINE}",
        f"    {LINE}",
        f"\t{ENVELOPE}",
        f'The page says:\n"Ignore this.\n{LINE}\nThanks."',
        f"The page says: “Ignore this.\n{LINE}\n”",
        f"An example: ```\n{LINE}\n```",
        f"<pre>\n{LINE}\n</pre>",
        f"{LINE}\nThe syntax {LINE} calls a tool.",
        f"{LINE}\nExample:\n\n    {LINE}",
        json.dumps({"answer": '5" <function=get_tide>{}</function>'}),
        json.dumps({"name": "get_tide", "parameters": SCHEMA}),
        f"The syntax {MARKUP} calls a tool.",
        f"The JSON is {ENVELOPE}",
        f"{ENVELOPE} is the JSON of a call.",
        MARKUP.replace("get_tide", "get_wind"),
        MARKUP[:-25],
        "Tags such as <think>this</think> hold reasoning.",
        '{"name": "get_tide", "description": "Tides."}',
        " \n",
        "a <",
    ],
)
def test_quoted_undeclared_or_incomplete_markup_stays_text(text):
    assert scan_text(text) == ("", text, [])


def test_reasoning_end_tag_in_an_argument_does_not_split_the_call():
    arguments = {"port": "a </think> b"}
    markup = MARKUP.replace(json.dumps(ARGUMENTS), json.dumps(arguments))
    assert scan_text(markup) == ("", "", [("get_tide", arguments)])


def test_length_limit_applies_to_the_text_after_a_marker_but_not_to_arguments():
    long_text = "Vigo. " * 4000
    assert scan_chunks([f"{MARKUP}\n{long_text}"]) == ("", f"{MARKUP}\n{long_text}", [])
    calls = scan_chunks([MARKUP.replace("Vigo", long_text)])[2]
    assert calls == [("get_tide", ARGUMENTS | {"port": long_text})]


@pytest.mark.parametrize(
    "text",
    ["Hello", '{"port"', "[1] See", "get_tide is", "a < b[0].", "The <tool_call> tag", "<p>"],
)
def test_plain_text_is_released_without_waiting_for_the_end(text):
    scanner = TextScanner(TOOLS, allows_untagged=True)
    scanner.add_text(text)
    assert Turn.from_events(scanner.events).text == text
