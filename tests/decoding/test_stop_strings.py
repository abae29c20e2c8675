"""Stop string matching."""

import random

import pytest

from callwright.decoding.stop_strings import StopStringFilter
from callwright.errors import RequestError
from callwright.events import ReasoningDelta, TextDelta


def generate_text(rng, max_length):
    return "".join(rng.choices("ab", k=rng.randint(1, max_length)))


def truncate_at_stop_string(text, stop_strings):
    for length in range(len(text) + 1):
        prefix = text[:length]
        if prefix.endswith(tuple(stop_strings)):
            return min((prefix.removesuffix(stop) for stop in stop_strings), key=len)
    return text


def test_result_does_not_depend_on_chunking():
    rng = random.Random(1)
    for _ in range(500):
        stop_strings = [generate_text(rng, 7), generate_text(rng, 7)]
        text = generate_text(rng, 14)
        expected = truncate_at_stop_string(text, stop_strings)
        for chunks in ([text], list(text)):
            deltas = [TextDelta(chunk) for chunk in chunks]
            events = StopStringFilter(stop_strings).filter_events(deltas, is_last=True)
            assert "".join(event.text for event in events) == expected


def test_other_event_flushes_a_partial_match():
    events = [TextDelta("a"), ReasoningDelta("ab"), TextDelta("b")]
    assert StopStringFilter(["ab"]).filter_events(events, is_last=False) == events


@pytest.mark.parametrize(
    ("stop_strings", "message"), [(["x"] * 65, "received 65"), (["x" * 1025], "has 1025")]
)
def test_stop_strings_over_the_limits_are_rejected(stop_strings, message):
    with pytest.raises(RequestError, match=f"64 stop strings.*{message}"):
        StopStringFilter(stop_strings)
