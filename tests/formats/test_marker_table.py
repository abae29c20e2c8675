"""The marker table describes what the parser accepts, for built-in and custom formats."""

import pytest

from callwright import Format, parse
from callwright.formats.catalog import FORMATS
from callwright.formats.marker_table import MarkerTable, MarkerType, ParserState, select_markup
from callwright.formats.markup import fill_slots

CALL_TYPES = (MarkerType.CALL_START, MarkerType.MALFORMED_CALL_START)


def list_markup(format_name, state, *marker_types, call_position="anywhere"):
    table = MarkerTable(Format.named(format_name), call_position)
    return select_markup(table.list_rules(state), *marker_types)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (ParserState.BEFORE_TEXT, ["<think>", "</think>"]),
        (ParserState.REASONING, ["</think>"]),
        (ParserState.REASONING_CLOSED, []),
        (ParserState.TEXT, []),
    ],
)
def test_reasoning_tags_depend_on_the_state(state, expected):
    marker_types = (MarkerType.REASONING_START, MarkerType.REASONING_END)
    assert list_markup("hermes", state, *marker_types) == expected


def test_untagged_frame_applies_only_before_text():
    assert len(list_markup("pythonic", ParserState.BEFORE_TEXT, MarkerType.CALL_START)) == 2
    (inline_markup,) = list_markup("pythonic", ParserState.TEXT, MarkerType.CALL_START)
    assert inline_markup.startswith("<|python_start|>")


def test_call_position_removes_call_rules():
    for state in ParserState:
        assert not list_markup("hermes", state, *CALL_TYPES, call_position="never")
    assert list_markup("hermes", ParserState.BEFORE_TEXT, *CALL_TYPES, call_position="first")
    assert not list_markup("hermes", ParserState.TEXT, *CALL_TYPES, call_position="first")


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_every_call_rule_and_successor_starts_a_call(fmt):
    rules = MarkerTable(fmt).list_rules(ParserState.BEFORE_TEXT)
    call_rules = [rule for rule in rules if rule.type is MarkerType.CALL_START]
    assert call_rules
    slots = {"name": "f", "id": "abcdefgh1", "index": 0, "ordinal": 1, "any": "tool"}
    slots |= {"key": "a", "keyword": "a", "type": "string"}
    for rule in call_rules:
        for successor in rule.successors:
            output = fill_slots(rule.markup + successor, **slots)
            if rule.frame.is_untagged and successor == "{":  # An untagged call needs its name too.
                output += '"name": "f", "arguments": {'
            turn = parse(fmt, [], output)
            assert turn.calls or turn.unfinished, output
            assert (turn.text, turn.malformed) == ("", []), output
