"""No call looks finished before its turn ends, and output that breaks clients is normalized."""

import pytest

from callwright.conversation import Call, Text
from callwright.events import ArgumentsDelta, CallEnd, CallStart, Finish, TextDelta, Turn, Usage
from callwright.validation.tool_call_buffer import ToolCallBuffer

CALL_START = CallStart("c", "f")
FINISH = Finish("end", Usage())


def collect_turn(*events):
    return Turn.from_events(ToolCallBuffer([]).process_events([*events, FINISH]))


def test_end_of_a_call_is_withheld_until_the_turn_finishes():
    arguments = '{"a": {"b": "} "} } \n'
    buffer = ToolCallBuffer([])
    buffer.process_events([CALL_START])
    streamed_text = ""
    for character in arguments:
        for event in buffer.process_events([ArgumentsDelta(character)]):
            streamed_text += event.text
        assert not streamed_text.rstrip().endswith("}")
    assert streamed_text == '{"a": {"b": "} "'
    assert buffer.process_events([CallEnd(), TextDelta("after")]) == []
    events = [CALL_START, ArgumentsDelta(streamed_text), *buffer.process_events([FINISH])]
    assert Turn.from_events(events).parts == [Call("c", "f", arguments), Text("after")]


@pytest.mark.parametrize("arguments", ["", " \n", "\u00a0"])
def test_blank_arguments_become_an_empty_object(arguments):
    turn = collect_turn(CALL_START, ArgumentsDelta(arguments), CallEnd())
    assert turn.calls == [Call("c", "f", "{}")]


def test_whitespace_is_dropped_only_if_it_is_all_the_text_next_to_a_call():
    newline = TextDelta("\n")
    assert collect_turn(newline).text == "\n"
    assert (
        collect_turn(TextDelta(" "), TextDelta("a"), newline, CALL_START, CallEnd()).text == " a\n"
    )
    assert collect_turn(newline, CALL_START, CallEnd(), newline).text == ""
