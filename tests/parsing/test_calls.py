"""Malformed, unfinished and quoted calls, and call ids."""

import pytest

from callwright import Call, Format, RequestError, parse
from tests.parsing.helpers import decode_calls, parse_all_chunkings
from tests.parsing.samples import HERMES, TOOLS, VALID_CALL, build_glm_call


@pytest.mark.parametrize(
    ("format_name", "output"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"n": }}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"n": NaN}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": "ls \\\n-l"}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": [1]}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {}, "n": 1}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"arguments": {"n": 1}}\n</tool_call>'),
        ("hermes", "<tool_call>\n{name: f}\n</tool_call>"),
        ("hermes", "<tool_call>\nf(n=1)\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=f>\nn is 1\n</function>\n</tool_call>"),
        ("mistral", "[TOOL_CALLS]f[ARGS][1]"),
        ("json_list", '<tool_call>[{"name": "f", "arguments": {"n" 1}}]</tool_call>'),
        ("pythonic", "[f(n=__import__('os'))]"),
        ("pythonic", "[f(n=" + "[" * 5000 + "]" * 5000 + ")]"),
        ("gemma4", "<|tool_call>call:f{a:bare words}<tool_call|>"),
        ("gpt_oss", "<|channel|>analysis to=python code<|message|>print(1)"),
        ("pythonic", "[f(n=(1))]"),
        (
            "minimax_m3",
            '<tool_call><invoke name="f"><o></p></invoke>'.replace("<", "]<]minimax[>[<"),
        ),
    ],
    ids=lambda value: value[:70],
)
def test_malformed_call_is_reported_with_its_text(format_name, output):
    turn = parse_all_chunkings(Format.named(format_name), TOOLS, output, seed_count=1)
    assert (turn.calls, turn.text, turn.unfinished) == ([], "", None)
    assert [call.raw for call in turn.malformed] == [output]


def test_section_continues_after_a_malformed_header():
    fmt = Format.named("kimi_k2")
    output = fmt.render([Call("", name, "{}") for name in "fgf"]).replace("g:1<|", "g:1<")
    turn = parse_all_chunkings(fmt, TOOLS, output)
    assert (len(turn.malformed), decode_calls(turn), turn.text) == (1, [("f", {})] * 2, "")


def test_calls_and_text_after_a_malformed_call_are_parsed():
    turn = parse_all_chunkings(HERMES, TOOLS, f"<tool_call>{{oops</tool_call>\n{VALID_CALL}\nDone.")
    assert (len(turn.malformed), decode_calls(turn), turn.text) == (1, [("f", {"n": 1})], "Done.")


@pytest.mark.parametrize("output", ["<tool_call>", 'Sure.\n<tool_call>\n{"na', VALID_CALL[:-3]])
def test_output_that_ends_inside_markup_is_an_unfinished_call(output):
    turn = parse_all_chunkings(HERMES, TOOLS, output)
    assert turn.unfinished is not None and not turn.calls and "<" not in turn.text


@pytest.mark.parametrize(
    ("format_name", "output"),
    [
        ("llama3_json", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("llama3_json", '{"parameters": {"n": 1}, "count": 2}'),
        ("llama3_json", '{"name": "f"}'),
        ("llama3_json", 'Send {"name": "f", "parameters": {}} to call it.'),
        ("pythonic", "[max(a=1) for a in b]"),
        ("xlam", "[{}, 1]"),
    ],
)
def test_untagged_frame_requires_a_declared_tool(format_name, output):
    turn = parse_all_chunkings(Format.named(format_name), TOOLS, output)
    assert (turn.text, turn.calls, turn.malformed) == (output, [], [])


def test_rewinding_discards_buffered_arguments():
    output = '{"parameters": {"n": 1}, "count": 2} <|python_tag|>{"name": "f", "parameters": {}}'
    assert decode_calls(parse_all_chunkings(Format.named("llama3_json"), TOOLS, output)) == [
        ("f", {})
    ]


@pytest.mark.parametrize(
    ("format_name", "free_text"),
    [
        ("hermes", "Write <tool_call>{...}</tool_call> to call."),
        ("hermes", 'Try `<tool_call>{"name": "a_tool", "arguments": {}}</tool_call>` next.'),
        ("glm47", "Use <tool_call>name</tool_call> tags."),
        ("gpt_oss", "Messages end in `<|end|>`, or <|call|> for a call."),
        ("cohere_command", "It ends at <|END_RESPONSE|>, as ever."),
    ],
)
def test_markup_inside_a_sentence_stays_free_text(format_name, free_text):
    fmt = Format.named(format_name)
    turn = parse_all_chunkings(fmt, TOOLS, fmt.render(text=free_text, reasoning=free_text))
    assert (turn.text, turn.reasoning, turn.calls, turn.malformed) == (free_text, free_text, [], [])


def test_call_to_a_declared_tool_is_parsed_inside_a_sentence():
    assert decode_calls(parse_all_chunkings(HERMES, TOOLS, f"I will call {VALID_CALL}")) == [
        ("f", {"n": 1})
    ]


def test_call_ids_have_the_style_of_the_format():
    call = "[TOOL_CALLS]f[CALL_ID]abcdefgh1[ARGS]{}"
    first, second = parse(Format.named("mistral"), TOOLS, call * 2).calls
    assert first.id == "abcdefgh1" != second.id and len(second.id) == 9 and second.id.isalnum()
    kimi = Format.named("kimi_k2")
    assert (
        parse(kimi, TOOLS, kimi.render([first]).replace(":0", ":7")).calls[0].id == "functions.f:7"
    )


def test_provider_tool_is_skipped():
    turn = parse(Format.named("glm47"), [{"type": "web_search"}, *TOOLS], build_glm_call(a=1, n=1))
    assert decode_calls(turn) == [("f", {"a": "1", "n": 1})]


def test_tools_are_read_only_if_the_format_needs_the_schema():
    tools = [{"name": "f", "parameters": "not a schema"}]
    assert decode_calls(parse("hermes", tools, VALID_CALL)) == [("f", {"n": 1})]
    with pytest.raises(RequestError, match="parameters"):
        parse("glm47", tools, build_glm_call(n=1))
