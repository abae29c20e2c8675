"""Prefix caching reuses tokens without changing the output, for each type of model memory."""

import asyncio
import random

import pytest

pytest.importorskip("llama_cpp")

from tests.backends.embedded.inference import (
    assert_greedy,
    generate_random_tokens,
    run_request,
    start_engine,
)

pytestmark = [pytest.mark.llama_cpp, pytest.mark.usefixtures("batch_sizes")]

RECURRENT_ARCHITECTURES = ["mamba", "lfm2"]
ARCHITECTURES = ["llama", "gemma3", *RECURRENT_ARCHITECTURES]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_branching_conversations_in_a_full_cache(model_paths, architecture):
    generator = random.Random(2)
    states = []

    async def run_conversation(engine, conversation_index):
        tokens = generate_random_tokens(conversation_index % 2, 60)
        for turn in range(5):
            seed = f"{conversation_index} {turn}"
            tokens = tokens + generate_random_tokens(seed, generator.randint(1, 20))
            state = await run_request(engine, tokens, generator.randint(5, 40))
            states.append(state)
            tokens = state.tokens[: -generator.choice([1, 1, 3, 30, 60])]

    async with start_engine(model_paths[architecture], parallel=4) as engine:
        is_recurrent = architecture in RECURRENT_ARCHITECTURES
        assert engine.runtime.context.supports_rollback != is_recurrent
        await asyncio.gather(*(run_conversation(engine, index) for index in range(8)))
    assert sum(state.cached_token_count > 30 for state in states) >= 5
    assert_greedy(model_paths[architecture], states)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_next_turn_prefills_only_its_new_tokens(model_paths, architecture):
    second_turns = []
    async with start_engine(model_paths[architecture]) as engine:
        prompts = [generate_random_tokens(seed, 80) for seed in range(3)]
        first_turns = [await run_request(engine, prompt, 10) for prompt in prompts]
        for state in first_turns:
            prompt = state.tokens + generate_random_tokens(9, 10)
            second_turns.append(await run_request(engine, prompt, 5))
        # This client has rewritten the assistant's last turn.
        prompt = second_turns[0].tokens[:98] + generate_random_tokens(8, 10)
        rewritten_turn = await run_request(engine, prompt, 5)
    assert all(state.cached_token_count >= 89 for state in second_turns)
    if architecture != "gemma3":  # Its sliding window may no longer contain the prefix.
        expected_count = 92 if architecture in RECURRENT_ARCHITECTURES else 98
        assert rewritten_turn.cached_token_count == expected_count
    assert_greedy(model_paths[architecture], [*second_turns, rewritten_turn])


async def test_rewritten_responses_do_not_evict_another_conversation(model_paths):
    async with start_engine(model_paths["llama"], context=4096) as engine:
        idle_state = await run_request(engine, generate_random_tokens(0, 80), 10)
        prompt = generate_random_tokens(1, 40)
        for turn in range(2, 40):
            prompt = prompt + generate_random_tokens(turn, 12)
            await run_request(engine, prompt, 5)
        state = await run_request(engine, idle_state.tokens + generate_random_tokens(9, 10), 1)
    assert state.cached_token_count >= 89


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
async def test_only_requests_with_equal_cache_salts_share_a_prefix(model_paths, architecture):
    prompt = generate_random_tokens(0, 100)
    salts = [None, "a", "b"]
    async with start_engine(model_paths[architecture], context=2048) as engine:
        concurrent = await asyncio.gather(
            *(run_request(engine, prompt, 20, salt) for salt in salts)
        )
        repeated = [await run_request(engine, prompt, 2, salt) for salt in salts]
        with_new_salt = await run_request(engine, prompt, 2, "c")
    assert [state.cached_token_count for state in concurrent] == [0, 0, 0]
    assert all(state.cached_token_count >= 90 for state in repeated)
    assert with_new_salt.cached_token_count == 0
    assert_greedy(model_paths[architecture], concurrent)
