"""Forced tokens and drafts reduce the number of forward passes without changing the output."""

from typing import NamedTuple

import pytest

pytest.importorskip("llama_cpp")

import numpy as np

from callwright.constraints import constrain
from callwright.conversation import SamplingParams
from callwright.decoding.generation import GenerationOutput, GenerationRequest
from callwright.formats import Format
from tests.backends.embedded.hotel_booking import CALLS, MESSAGE, TOOLS
from tests.backends.embedded.inference import decode_with_mock_logits
from tests.backends.embedded.tiny_models import END_TOKEN, START_TOKEN

pytestmark = pytest.mark.llama_cpp


class DecodedTurn(NamedTuple):
    text: str
    pass_count: int
    last_output: GenerationOutput


def decode_turn(runtime, format_name, max_draft_count, *, seed=0, bias=50, max_tokens=600):
    """Sample from random logits in which the next token of CALLS is raised by `bias`."""
    vocabulary = runtime.context.vocabulary
    model_format = Format.named(format_name)
    target_text = model_format.render(CALLS).encode()
    prompt = vocabulary.encode_prompt([MESSAGE, END_TOKEN, START_TOKEN, "assistant"])
    request = GenerationRequest(
        prompt=prompt,
        constraint=constrain(model_format, TOOLS, "required", may_reason=False),
        sampling=SamplingParams(temperature=1, seed=seed, max_tokens=max_tokens),
        end_tokens=frozenset({END_TOKEN}),
    )

    def compute_logits(tokens):
        noise = np.random.default_rng(tokens).normal(size=len(vocabulary.token_bytes))
        logits = noise.astype(np.float32) / 4
        generated = vocabulary.decode_tokens(tokens[len(prompt) :])
        remaining = target_text[len(generated) :].decode(errors="ignore").encode()
        logits[vocabulary.encode_text(remaining)[0] if remaining else END_TOKEN] += bias
        return logits

    outputs: list[GenerationOutput] = []
    state = runtime.prepare_request(request, outputs.append).result()
    pass_count = decode_with_mock_logits(state, compute_logits, max_draft_count)
    if not pass_count:
        state.emit_output()
    text = vocabulary.decode_tokens(state.tokens[len(prompt) :]).decode(errors="replace")
    return DecodedTurn(text, pass_count, outputs[-1])


@pytest.mark.parametrize("format_name", ["json_list", "qwen3_coder", "pythonic"])
def test_seed_gives_the_same_output_with_and_without_drafts(runtime, format_name):
    texts = set()
    for seed in range(4):
        options = {"seed": seed, "bias": 6.5, "max_tokens": 120}
        expected = decode_turn(runtime, format_name, 0, **options)
        for max_draft_count in (3, 32):
            actual = decode_turn(runtime, format_name, max_draft_count, **options)
            assert actual.text == expected.text
            assert actual.pass_count < expected.pass_count
        texts.add(expected.text)
    assert len(texts) > 1


@pytest.mark.parametrize(
    "format_name", ["json_list", "hermes", "qwen3_coder", "deepseek_v3", "gemma4"]
)
def test_drafts_save_most_passes_of_a_predictable_turn(runtime, format_name):
    without_drafts = decode_turn(runtime, format_name, 0)
    with_drafts: DecodedTurn = decode_turn(runtime, format_name, 64)
    assert with_drafts.text == Format.named(format_name).render(CALLS)
    assert with_drafts.last_output.finish_reason == "end"
    assert with_drafts.pass_count <= without_drafts.pass_count / 3


def test_max_tokens_truncates_forced_tokens(runtime):
    turn: DecodedTurn = decode_turn(runtime, "json_list", 8, max_tokens=5)
    assert (turn.text, turn.pass_count) == ("<tool", 0)
    assert turn.last_output.finish_reason == "length"
    assert turn.last_output.usage.output_tokens == 5
