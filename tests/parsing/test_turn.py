"""State transitions between reasoning, text and calls, and the end of the output."""

import pytest

from callwright import Format, Parser, parse
from callwright.formats.catalog import FORMATS
from tests.parsing.helpers import decode_calls, parse_all_chunkings
from tests.parsing.samples import HERMES, ORDER_CALL, ORDER_TOOLS, TOOLS, VALID_CALL


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ("  Plain.\n\n", "  Plain.\n\n"),
        (f"Before.\n\n{VALID_CALL}\nAfter.", "Before.\n\nAfter."),
        (f"\n{VALID_CALL}\n\n{VALID_CALL}\n", ""),
        ("<think>Hm.</think>\n\n    indented", "    indented"),
        ("Use <think> to think.", "Use <think> to think."),
        ("The tag is <tool_call>", "The tag is <tool_call>"),
    ],
)
def test_only_whitespace_around_markers_is_dropped(output, text):
    assert parse_all_chunkings(HERMES, TOOLS, output).text == text


def test_reasoning_start_tag_needs_a_word_boundary():
    turn = parse_all_chunkings(
        Format.named("gemma4"), TOOLS, "<|channel>thoughts first<channel|>Hi."
    )
    assert (turn.reasoning, turn.text) == ("thoughts first", "Hi.")
    assert parse_all_chunkings(Format.named("gemma4"), TOOLS, "<|channel>thought").parts == []


def test_calls_option_restricts_where_calls_are_parsed():
    assert parse_all_chunkings(HERMES, TOOLS, VALID_CALL, calls="never").text == VALID_CALL
    assert (
        parse_all_chunkings(HERMES, TOOLS, f"x{VALID_CALL}", calls="first").text == f"x{VALID_CALL}"
    )
    assert (
        len(
            parse_all_chunkings(
                HERMES, TOOLS, f"<think>Hm.</think>{VALID_CALL}{VALID_CALL}", calls="first"
            ).calls
        )
        == 2
    )


@pytest.mark.parametrize("format_name", FORMATS)
def test_named_format_drops_a_final_end_token(format_name):
    fmt = Format.named(format_name)
    end_tokens = fmt.end_tokens or fmt.stops
    for token in {end_tokens[0], end_tokens[-1]}:
        assert (
            parse_all_chunkings(fmt, ORDER_TOOLS, f"Hello{token}\n", seed_count=0).text == "Hello"
        )
        if fmt.end_tokens:
            assert (
                parse_all_chunkings(fmt, ORDER_TOOLS, f"Use {token} last.", seed_count=0).text
                == f"Use {token} last."
            )
        turn = parse_all_chunkings(fmt, ORDER_TOOLS, fmt.render([ORDER_CALL]) + token, seed_count=0)
        assert (decode_calls(turn), turn.text) == ([("order", {"sku": "42"})], "")


def test_html_end_tag_is_an_end_token_only_where_a_model_uses_it():
    assert parse("hermes", [], "<s>old</s>").text == "<s>old</s>"
    assert parse("mistral", [], "Hello</s>").text == "Hello"


@pytest.mark.parametrize("output", ["Hi.", VALID_CALL])
def test_finished_parser_rejects_more_input(output):
    parser = Parser(HERMES, TOOLS)
    parser.feed(output)
    parser.finish()
    assert parser.finish() == []
    with pytest.raises(RuntimeError, match="finished"):
        parser.feed("more")
