"""SelfHostedBackend, on an engine that generates a fixed sequence of tokens."""

from contextlib import aclosing, asynccontextmanager
from typing import override

import pytest

from callwright.backends.self_hosted import SelfHostedBackend
from callwright.conversation import ResponseFormat, SamplingParams
from callwright.decoding.generation import GenerationOutput, ModelConfig
from callwright.engines import Engine
from callwright.errors import ContextOverflow, FormatError, SetupError
from callwright.events import Turn, Usage
from tests import reference
from tests.prompt.conversations import build_message, build_request, extract_special_tokens

pytestmark = pytest.mark.download

QUESTION = build_message("user", "How many pens?")
CALL = ["<tool_call>", '\n{"name": "get_stock", "arguments": {"sku": "Q:"}}\n', "</tool_call>"]


class ScriptedEngine(Engine):
    """Each segment of a prompt, and each of `token_strings`, is one token."""

    def __init__(self, token_strings, template_name="Qwen-Qwen3-0.6B"):
        source = reference.read_template(template_name) if template_name else None
        self.special_tokens = extract_special_tokens(source or "")
        self.is_generating = False
        self._template = source
        self._token_strings = token_strings

    @override
    async def start(self):
        return ModelConfig(
            name="scripted",
            template=self._template,
            context=100,
            special_tokens=self.special_tokens,
        )

    @override
    async def close(self):
        pass

    @override
    async def encode_prompt(self, segments):
        return [0] * len(segments)

    @override
    @asynccontextmanager
    async def generate_tokens(self, request):
        self.last_request = request
        self.is_generating = True
        async with aclosing(self._iter_outputs()) as outputs:
            yield outputs
        self.is_generating = False

    async def _iter_outputs(self):
        for text in self._token_strings:
            yield GenerationOutput([self.special_tokens.get(text, text)], 1)
        yield GenerationOutput([], 0, "end", Usage(output_tokens=len(self._token_strings)))


async def generate_turn(engine, turn_request, format_name="hermes", **options):
    """Return the turn and its closed stream."""
    backend = SelfHostedBackend(engine, format=format_name, **options)
    await backend.start()
    async with backend.open_turn(turn_request) as stream:
        events = [event async for batch in stream.events for event in batch]
    return Turn.from_events(events), stream


async def test_stop_string_matches_only_content():
    token_strings = ["<think>", "Q: why?", "</think>", "Because. Q", ": next", "never read"]
    engine = ScriptedEngine(token_strings)
    sampling = SamplingParams(stop=["Q:"])
    turn, stream = await generate_turn(engine, build_request(QUESTION, sampling=sampling))
    assert (turn.reasoning, turn.text) == ("Q: why?", "Because. ")
    assert (turn.finish.reason, turn.finish.stop_sequence) == ("stop_sequence", "Q:")
    assert turn.finish.usage.output_tokens == 5
    assert stream.transcript.output == token_strings[:5]
    assert not engine.is_generating


async def test_stop_string_does_not_match_inside_a_call():
    engine = ScriptedEngine(["See Q", *CALL])
    turn, _ = await generate_turn(
        engine, build_request(QUESTION, sampling=SamplingParams(stop=["Q:"]))
    )
    assert (turn.text, len(turn.calls), turn.finish.reason) == ("See Q", 1, "end")


async def test_stop_string_does_not_truncate_a_json_response():
    sampling = SamplingParams(stop=["."])
    json_request = build_request(QUESTION, response_format=ResponseFormat(), sampling=sampling)
    turn, stream = await generate_turn(ScriptedEngine(['{"pens": "Two."}']), json_request)
    assert (turn.text, turn.finish.reason) == ('{"pens": "Two."}', "end")
    assert "stop: not applied to a response that must be JSON" in map(str, stream.plan.adjustments)


async def test_reasoning_that_the_prompt_opened_is_parsed_and_counted():
    engine = ScriptedEngine(["One", " two", " three", "</think>", "Four", " five"], "Qwen3.5-4B")
    turn, _ = await generate_turn(engine, build_request(QUESTION), "qwen3_coder")
    assert (turn.reasoning, turn.text) == ("One two three", "Four five")
    assert (turn.finish.usage.reasoning_tokens, turn.finish.usage.output_tokens) == (4, 6)


async def test_marker_in_ordinary_tokens_is_text():
    token_strings = ["<tool", "_call>", CALL[1], "</tool", "_call>"]
    turn, _ = await generate_turn(ScriptedEngine(token_strings), build_request(QUESTION))
    assert (turn.text, turn.calls) == ("".join(token_strings), [])


async def test_prefill_continues_inside_the_content_block():
    engine = ScriptedEngine([" nine."], "openai-gpt-oss-120b")
    prefill_request = build_request(
        QUESTION, build_message("assistant", "There are"), tools=[], prefill=True
    )
    turn, _ = await generate_turn(engine, prefill_request, "gpt_oss")
    assert turn.text == " nine."
    expected_ids = {engine.special_tokens["<|call|>"], engine.special_tokens["<|return|>"]}
    assert engine.last_request.end_tokens == expected_ids


@pytest.mark.parametrize("constrain_auto", [False, True])
async def test_constrain_auto_reaches_the_engine_and_the_transcript(constrain_auto):
    engine = ScriptedEngine([])
    _, stream = await generate_turn(engine, build_request(QUESTION), constrain_auto=constrain_auto)
    assert (engine.last_request.constraint is not None) == constrain_auto
    assert stream.transcript.constrain_auto == constrain_auto


@pytest.mark.parametrize("messages", [[QUESTION] * 30, [build_message("user", "word " * 1000)]])
async def test_prompt_longer_than_the_context_is_rejected(messages):
    with pytest.raises(ContextOverflow):
        await generate_turn(ScriptedEngine([]), build_request(*messages))


async def test_count_tokens_counts_past_the_context_up_to_a_limit():
    backend = SelfHostedBackend(ScriptedEngine([]), format="hermes")
    await backend.start()
    counts = [
        await backend.count_tokens(build_request(*[QUESTION] * count)) for count in (1, 2, 200)
    ]
    assert counts[2] == counts[0] + 199 * (counts[1] - counts[0])
    with pytest.raises(ContextOverflow, match="at least"):
        await backend.count_tokens(build_request(build_message("user", "word " * 1_000_000)))


def test_unknown_format_is_rejected_before_start():
    with pytest.raises(FormatError, match="hermes"):
        SelfHostedBackend(ScriptedEngine([]), format="hermez")


@pytest.mark.parametrize("template_name", [None, "hexgrad-Kokoro-82M-tts"])
async def test_error_for_an_unusable_template_names_the_option(template_name):
    with pytest.raises(SetupError, match="--template"):
        await generate_turn(ScriptedEngine([], template_name), build_request(QUESTION))
