"""`callwright parse`: print the parser's result as JSON."""

import sys

import msgspec

from callwright.events import Event, Turn
from callwright.parsing import Parser


def print_turn(parser: Parser, text: str) -> Turn:
    turn = Turn.from_events(parser.feed(text) + parser.finish())
    unfinished = None
    if turn.unfinished:
        unfinished = {"name": turn.unfinished.name, "arguments": turn.unfinished.arguments}
    summary = {
        "text": turn.text,
        "reasoning": turn.reasoning,
        "calls": [
            {"id": call.id, "name": call.name, "arguments": msgspec.Raw(call.arguments)}
            for call in turn.calls
        ],
        "unfinished": unfinished,
        "malformed": turn.malformed,
        "repairs": turn.repairs,
    }
    _print_json(summary, indent=2)
    return turn


def print_chunk_events(parser: Parser, text: str, chunk_size: int) -> Turn:
    """Print one line for each chunk, and a last line with a null chunk for `finish`."""
    all_events: list[Event] = []
    chunks = [text[start : start + chunk_size] for start in range(0, len(text), chunk_size)]
    for chunk in (*chunks, None):
        events = parser.finish() if chunk is None else parser.feed(chunk)
        records = [{"type": type(event).__name__, **msgspec.to_builtins(event)} for event in events]
        _print_json({"chunk": chunk, "events": records}, indent=0)
        all_events += events
    return Turn.from_events(all_events)


def _print_json(value: object, indent: int) -> None:
    encoded = msgspec.json.format(msgspec.json.encode(value), indent=indent)
    sys.stdout.buffer.write(encoded + b"\n")
