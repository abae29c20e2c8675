"""Helpers that parse a text in several chunkings and assert that the results are equal."""

import json
import random

from callwright import Call, Parser, Turn


def iter_chunkings(text, seed_count):
    """Yield `text` as one chunk, as single characters, and in `seed_count` random chunkings."""
    yield [text]
    yield list(text)
    for seed in range(seed_count):
        rng = random.Random(seed)
        chunks = []
        start = 0
        while start < len(text):
            size = rng.randint(0, 4 + 12 * seed)
            chunks.append(text[start : start + size])
            start += size
        yield chunks


def collect_events(fmt, tools, chunks, in_reasoning=False, **options):
    parser = Parser(fmt, tools, in_reasoning, **options)
    events = []
    for chunk in chunks:
        events += parser.feed(chunk)
    return events + parser.finish()


def summarize_turn(turn):
    """Return the contents of `turn` without its random call ids."""
    parts = [(part.name, part.arguments) if isinstance(part, Call) else part for part in turn.parts]
    unfinished = turn.unfinished and (turn.unfinished.name, turn.unfinished.arguments)
    return parts, turn.malformed, unfinished, turn.repairs


def parse_all_chunkings(fmt, tools, text, in_reasoning=False, seed_count=3, **options):
    """Parse `text` in every chunking, assert that the turns are equal, and return the first."""
    turns = []
    for chunks in iter_chunkings(text, seed_count):
        events = collect_events(fmt, tools, chunks, in_reasoning, **options)
        assert all(event.text for event in events if hasattr(event, "text")), "empty delta"
        turns.append(Turn.from_events(events))
        assert summarize_turn(turns[-1]) == summarize_turn(turns[0]), chunks
    return turns[0]


def decode_calls(turn):
    """Return the name and the decoded arguments of each call in `turn`."""
    return [(call.name, json.loads(call.arguments)) for call in turn.calls]


def serialize_calls(calls):
    """Serialize `calls` for a comparison in which 1, 1.0 and True differ."""
    return json.dumps(calls, sort_keys=True)


def build_tool(name, /, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}
