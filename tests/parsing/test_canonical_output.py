"""The fast path of `parse` agrees with the streaming parser."""

import random

import pytest

from callwright import Format, Turn
from callwright.formats.catalog import FORMATS
from callwright.formats.codecs import Tagged
from callwright.parsing.canonical_output import parse_canonical_output
from tests.parsing.damage import damage_output, generate_plain_calls
from tests.parsing.generators import (
    PROPERTIES,
    TEXT_FRAGMENTS,
    TOOLS,
    generate_calls,
    list_markers,
    render_calls,
)
from tests.parsing.helpers import collect_events, summarize_turn
from tests.parsing.test_properties import ROUND_COUNT


@pytest.mark.parametrize("format_name", FORMATS)
def test_fast_path_equals_the_parser(format_name):
    fmt = Format.named(format_name)
    rng = random.Random(format_name)
    accepted_count = 0
    for _ in range(ROUND_COUNT):
        output = render_calls(fmt, rng.choice([generate_calls, generate_plain_calls])(rng, fmt))
        for text in (output, damage_output(rng, output), output.replace("write", "undeclared")):
            actual = parse_canonical_output(fmt, TOOLS, text)
            if actual is None:
                continue
            accepted_count += 1
            expected = Turn.from_events(collect_events(fmt, TOOLS, [text]))
            assert summarize_turn(actual) == summarize_turn(expected), text
            if fmt.ids == "name_and_index":
                assert actual.calls == expected.calls, text
    # These end a call only at a stop marker, put its id last, or repeat its name.
    assert accepted_count or fmt.name in ("beam", "mistral_list", "inkling")


@pytest.mark.parametrize(
    "format_name", [name for name, fmt in FORMATS.items() if type(fmt.frame.body) is Tagged]
)
def test_tagged_scalars_equal_the_streamed_ones(format_name):
    """Any text is the value of a key of any type, including parts of tags and repeated keys."""
    fmt = Format.named(format_name)
    rng = random.Random(format_name)
    tag_parts = [marker.strip("<>") for marker in list_markers(fmt)]
    fragments = [*TEXT_FRAGMENTS, *tag_parts, "", "7", "-0.5", "1_0", "TRUE", "```", "name="]
    accepted_count = 0
    for _ in range(ROUND_COUNT * 2):
        keys = rng.sample([*PROPERTIES, "text", "name", "undeclared"], rng.randint(0, 3))
        arguments = {key: "".join(rng.choices(fragments, k=rng.randint(1, 2))) for key in keys}
        text = render_calls(fmt, [("write", arguments)])
        if rng.random() < 0.2:
            text = text.replace("text", "name")
        actual = parse_canonical_output(fmt, TOOLS, text)
        if actual is not None:
            accepted_count += 1
            expected = Turn.from_events(collect_events(fmt, TOOLS, list(text)))
            assert summarize_turn(actual) == summarize_turn(expected), text
    assert accepted_count or fmt.name == "beam"
