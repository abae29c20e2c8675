"""Batching, chunked prefill, preemption and error isolation."""

import asyncio

import pytest

pytest.importorskip("llama_cpp")

from callwright.backends.embedded import EmbeddedEngine
from callwright.backends.embedded.generation_state import GenerationState
from callwright.errors import BackendError
from tests.backends.embedded.inference import (
    assert_greedy,
    build_request,
    collect_outputs,
    generate_random_tokens,
    run_request,
    start_engine,
)

pytestmark = [pytest.mark.llama_cpp, pytest.mark.usefixtures("batch_sizes")]


async def test_concurrent_requests_share_passes_and_an_uncached_prefix(model_paths, batch_sizes):
    prefix = generate_random_tokens(0, 200)
    async with start_engine(model_paths["llama"], context=2048) as engine:
        requests = [
            run_request(engine, prefix + [10 + seed] * 5, 200, temperature=1, seed=seed)
            for seed in range(1, 5)
        ]
        states = await asyncio.gather(*requests)
    assert len(batch_sizes) < 400
    assert sorted(state.cached_token_count for state in states) == [0, 200, 200, 200]


async def test_long_prompt_is_prefilled_in_chunks_beside_a_stream(model_paths, batch_sizes):
    async with (
        start_engine(model_paths["llama"], context=4096) as engine,
        engine.generate_tokens(build_request([5], 3000, temperature=1)) as outputs,
    ):
        await anext(outputs)
        await run_request(engine, generate_random_tokens(1, 1000), 1)
    prefill_batches = [span_sizes for span_sizes in batch_sizes if max(span_sizes) > 100]
    assert len(prefill_batches) > 1
    assert all(len(span_sizes) == 2 for span_sizes in prefill_batches)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
async def test_requests_that_together_exceed_the_cache_all_finish(model_paths, architecture):
    prompts = [generate_random_tokens(seed, 40) for seed in range(4)]
    async with start_engine(model_paths[architecture], context=256) as engine:
        states = await asyncio.gather(*(run_request(engine, prompt, 999) for prompt in prompts))
    assert [len(state.tokens) for state in states] == [256] * 4
    assert_greedy(model_paths[architecture], states)


async def test_exception_in_drafting_fails_only_its_own_request(model_paths, monkeypatch):
    def propose_draft(state, _max_count):
        if state.tokens[0] == 6:
            raise ValueError("drafting failed")
        return []

    monkeypatch.setattr(GenerationState, "propose_draft", propose_draft)
    engine: EmbeddedEngine
    async with (
        start_engine(model_paths["llama"], context=4096) as engine,
        engine.generate_tokens(build_request([5], 1000, temperature=1)) as outputs,
    ):
        with pytest.raises(ValueError, match="drafting failed"):
            await collect_outputs(engine, build_request([6], 5))
        assert sum([output.token_count async for output in outputs]) == 1000


async def test_scheduler_recovers_from_a_failed_forward_pass(model_paths, monkeypatch):
    async with start_engine(model_paths["llama"]) as engine:
        with monkeypatch.context() as patch, pytest.raises(BackendError, match="status -3"):
            patch.setattr("llama_cpp.llama_decode", lambda *_: -3)
            await collect_outputs(engine, build_request([5], 5))
        state = await run_request(engine, [5, 6], 5)
    assert_greedy(model_paths["llama"], [state])
