"""Seeded properties that hold for every format."""

import os
import random

import pytest

from callwright import Call, Format, Parser, Turn, parse
from callwright.events import ArgumentsDelta
from callwright.formats.catalog import FORMATS
from tests.parsing.generators import (
    TEXT_FRAGMENTS,
    TOOLS,
    generate_calls,
    list_markers,
    render_calls,
)
from tests.parsing.helpers import (
    collect_events,
    decode_calls,
    parse_all_chunkings,
    serialize_calls,
    summarize_turn,
)

ROUND_COUNT = int(os.environ.get("PARSER_ROUNDS", "12"))
for_every_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)


@for_every_format
def test_rendering_then_parsing_returns_the_turn(fmt):
    rng = random.Random(fmt.name)
    for _ in range(ROUND_COUNT):
        calls = generate_calls(rng, fmt)
        text = "" if fmt.frame.is_untagged else rng.choice(["", "One moment, 1 < 2."])
        reasoning = rng.choice(["", "Hm [1].\n\nYes."])
        output = render_calls(fmt, calls, text=text, reasoning=reasoning)
        turn = parse_all_chunkings(fmt, TOOLS, output, seed_count=2)
        assert serialize_calls(decode_calls(turn)) == serialize_calls(calls), output
        assert (turn.text, turn.reasoning, turn.unfinished) == (text, reasoning, None), output
        assert not turn.repairs, output
        assert len({call.id for call in turn.calls}) == len(calls)


@for_every_format
def test_truncated_call_is_never_complete(fmt):
    calls = [("write", {"text": "a b", "point": {"x": 1}}), ("write", {"count": 12})]
    output = render_calls(fmt, calls)
    finished_count = 0
    for end in range(len(output) + 1):
        parser = Parser(fmt, TOOLS)
        turn = Turn.from_events(parser.feed(output[:end]) + parser.finish(cut=True))
        assert decode_calls(turn) == calls[: len(turn.calls)], output[:end]
        assert len(turn.calls) >= finished_count and not turn.malformed, output[:end]
        assert "a b" not in turn.text
        finished_count = len(turn.calls)
    assert finished_count >= 1


@for_every_format
def test_corrupted_output_parses_equally_in_any_chunking(fmt):
    rng = random.Random(fmt.name)
    for _ in range(ROUND_COUNT):
        output = render_calls(fmt, generate_calls(rng, fmt), text="Hi.", reasoning="Hm.")
        output = output.replace("Hi.", "") if rng.random() < 0.5 else output
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(output))
            inserted = rng.choice(["", rng.choice(TEXT_FRAGMENTS), rng.choice(list_markers(fmt))])
            output = output[:index] + inserted + output[index + rng.choice([0, 1, 9]) :]
        turn = parse_all_chunkings(fmt, TOOLS, output, seed_count=2)
        assert all(isinstance(arguments, dict) for _, arguments in decode_calls(turn)), output
        assert all(call.raw in output for call in turn.malformed)


@for_every_format
@pytest.mark.parametrize("arguments", [{"text": "word " * 60}, {"grid": [["word " * 60]]}], ids=len)
def test_arguments_stream(fmt, arguments):
    output = render_calls(fmt, [("write", arguments)])
    parser = Parser(fmt, TOOLS)
    events = parser.feed(output[: output.rindex("word")])
    streamed = "".join(event.text for event in events if type(event) is ArgumentsDelta)
    assert streamed.count("word") == 59


@for_every_format
def test_numbers_keep_their_digits(fmt):
    call = Call("abcdefgh0", "write", '{"ratio": 1.10, "point": {"x": 12345678901234567890123}}')
    arguments = parse(fmt, TOOLS, fmt.render([call])).calls[0].arguments
    assert "1.10" in arguments and "12345678901234567890123" in arguments


@for_every_format
def test_markers_mentioned_in_free_text_stay_text(fmt: Format):
    frame = fmt.frame
    start_markup = (frame.section.open or frame.open).split("{")[0]
    end_tag = frame.close.strip()
    start_tag = "".join(start_markup.strip().partition(">")[:2]) or "<x>"
    if not fmt.message_start:
        text = f"Calls go between {start_tag} and {end_tag} tags, as in `{start_tag}`. So <"
        assert parse_all_chunkings(fmt, TOOLS, text).text == text


@for_every_format
def test_first_chunk_fast_path_equals_the_reader(fmt):
    """An empty first chunk disables the fast path, so the reader parses all of the text."""
    rng = random.Random(fmt.name)
    call = render_calls(fmt, [("write", {})])
    fragments = [*TEXT_FRAGMENTS, *list_markers(fmt), call, "So ", "to", "write"]
    for _ in range(ROUND_COUNT * 2):
        two_chunks = ["".join(rng.choices(fragments, k=rng.randint(1, 3))) for _ in range(2)]
        for chunks in (two_chunks[:1], two_chunks):
            actual = Turn.from_events(collect_events(fmt, TOOLS, chunks))
            expected = Turn.from_events(collect_events(fmt, TOOLS, ["", *chunks]))
            assert summarize_turn(actual) == summarize_turn(expected), chunks
