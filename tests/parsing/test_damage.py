"""Damaged output gives the original calls or a reported failure. PARSER_ROUNDS extends the run."""

import random

import pytest

from callwright import Parser, Turn
from callwright.formats.catalog import FORMATS
from callwright.formats.codecs import Nested, Tagged
from tests.parsing.damage import (
    damage_first_arguments,
    damage_output,
    find_violation,
    generate_plain_calls,
)
from tests.parsing.generators import TOOLS, render_calls
from tests.parsing.helpers import decode_calls
from tests.parsing.test_properties import ROUND_COUNT

BRACKETED_FORMATS = {
    name: fmt for name, fmt in FORMATS.items() if not isinstance(fmt.frame.body, Tagged | Nested)
}


@pytest.mark.parametrize("fmt", BRACKETED_FORMATS.values(), ids=BRACKETED_FORMATS)
def test_damaged_arguments_are_repaired_or_reported(fmt):
    rng = random.Random(fmt.name)
    for _ in range(ROUND_COUNT):
        calls = generate_plain_calls(rng, fmt)
        damaged = damage_first_arguments(rng, fmt, calls)
        assert find_violation(fmt, calls, damaged) is None, damaged


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_damaged_output_is_repaired_or_reported(fmt):
    rng = random.Random(fmt.name)
    for _ in range(ROUND_COUNT):
        calls = generate_plain_calls(rng, fmt)
        damaged = damage_output(rng, render_calls(fmt, calls))
        assert find_violation(fmt, calls, damaged) is None, damaged


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_truncated_output_is_not_repaired(fmt):
    rng = random.Random(fmt.name)
    for _ in range(ROUND_COUNT):
        calls = generate_plain_calls(rng, fmt)
        output = render_calls(fmt, calls)
        prefix = output[: rng.randrange(len(output))]
        parser = Parser(fmt, TOOLS)
        turn = Turn.from_events(parser.feed(prefix) + parser.finish(cut=True))
        assert (decode_calls(turn), turn.repairs) == (calls[: len(turn.calls)], []), prefix
