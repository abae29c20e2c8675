"""Fuzz the parser: it must not raise or depend on chunking, and arguments must be JSON objects.

The same holds for its repairs, and for the repair of a bare arguments text.

pip install atheris && python -m fuzz.parser -max_total_time=60
"""

import json
import sys

import atheris

with atheris.instrument_imports(include=["callwright"]):
    from callwright import Turn, parse
    from callwright.events import ArgumentsDelta, CallEnd
    from callwright.formats.catalog import FORMATS
    from callwright.parsing import ArgumentsRepairer
    from tests.parsing.helpers import collect_events, summarize_turn

from tests.parsing.generators import TEXT_FRAGMENTS, TOOLS, list_markers, render_calls

_CALLS = [("write", {"text": "a\n", "maybe": None, "points": [{"x": 1}]}), ("write", {})]
# Fragments that lead to the repair paths.
_REPAIR_FRAGMENTS = [
    *("```json\n", "\n```", "{{", "}}", ",}", "True", "'", '"""', "\\d", "\\x41", "\\'", "\\u00"),
    *(",text:", "text=", ', "count": 1', '"args"', '"function": {', " " * 100, "r'", "0x1F"),
]
_FRAGMENTS = TEXT_FRAGMENTS + _REPAIR_FRAGMENTS
# Each seed is a format, a valid output, and the fragments that mutations insert into it.
SEEDS = [
    (fmt, render_calls(fmt, _CALLS, text=text, reasoning="Hm."), _FRAGMENTS + list_markers(fmt))
    for fmt in FORMATS.values()
    for text in ("", "Hi.")
]


def mutate_text(provider: atheris.FuzzedDataProvider, text: str, fragments: list[str]) -> str:
    start = provider.ConsumeIntInRange(0, len(text))
    removed_length = provider.ConsumeIntInRange(0, 15)
    if removed_length % 2 == 0:  # Half of the mutations only insert text.
        removed_length = 0
    inserted = provider.PickValueInList([*fragments, "", provider.ConsumeUnicodeNoSurrogates(2)])
    return text[:start] + inserted + text[start + removed_length :]


def split_text(text: str, chunk_size: int) -> list[str]:
    return [text[start : start + chunk_size] for start in range(0, len(text), chunk_size)]


def repair_arguments(chunks: list[str]) -> tuple[str, list[object]]:
    """Return the repaired text, and the events other than deltas."""
    repairer = ArgumentsRepairer()
    events = [event for chunk in chunks for event in repairer.feed(chunk)] + repairer.finish()
    text = "".join(event.text for event in events if type(event) is ArgumentsDelta)
    return text, [event for event in events if type(event) is not ArgumentsDelta]


def check_bare_arguments(provider: atheris.FuzzedDataProvider) -> None:
    text = json.dumps(_CALLS[0][1])
    chunk_size = provider.ConsumeIntInRange(1, 9)
    while provider.remaining_bytes() > 3:
        text = mutate_text(provider, text, _FRAGMENTS)
    arguments, events = repair_arguments([text])
    assert repair_arguments(split_text(text, chunk_size)) == (arguments, events), (text, chunk_size)
    if events[-1] == CallEnd():
        assert isinstance(json.loads(arguments), dict), text
        is_repaired = len(events) > 1
        assert is_repaired or text.strip() in (arguments, ""), text


def check_input(data: bytes) -> None:
    provider = atheris.FuzzedDataProvider(data)
    if provider.ConsumeIntInRange(0, 3) == 0:
        check_bare_arguments(provider)
    else:
        check_output(provider)


def check_output(provider: atheris.FuzzedDataProvider) -> None:
    fmt, text, fragments = provider.PickValueInList(SEEDS)
    in_reasoning = provider.ConsumeBool()
    chunk_size = provider.ConsumeIntInRange(1, 9)
    while provider.remaining_bytes() > 3:
        text = mutate_text(provider, text, fragments)
    chunks = split_text(text, chunk_size)
    expected = Turn.from_events(collect_events(fmt, TOOLS, [text], in_reasoning))
    streamed = Turn.from_events(collect_events(fmt, TOOLS, chunks, in_reasoning))
    context = (fmt.name, text, chunk_size, in_reasoning)
    assert summarize_turn(streamed) == summarize_turn(expected), context
    assert streamed.repairs == expected.repairs, context
    assert summarize_turn(parse(fmt, TOOLS, text, in_reasoning)) == summarize_turn(expected), (
        context
    )
    assert all(isinstance(json.loads(call.arguments), dict) for call in expected.calls), context


atheris.Setup(sys.argv, check_input)
atheris.Fuzz()
