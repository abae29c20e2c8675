"""Helpers that load a model and generate tokens with it."""

import asyncio
import random
from contextlib import asynccontextmanager, closing

from callwright.backends.embedded import EmbeddedEngine
from callwright.backends.embedded.llama_context import BatchSpan, LlamaContext
from callwright.conversation import SamplingParams
from callwright.decoding.generation import GenerationOutput, GenerationRequest

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOGIT_TOLERANCE = 0.15  # Rounding makes logits vary with the batch and the weights' precision.


def load_context(path, context_length=512, slot_count=1):
    """Return a context manager for a single-threaded LlamaContext."""
    context = LlamaContext(
        path,
        context_length=context_length,
        thread_count=1,
        gpu_layer_count=0,
        slot_count=slot_count,
    )
    return closing(context)


def compute_last_logits(context, tokens, position=0):
    """Append `tokens` to slot 0 at `position`, and return the logits after the last one."""
    last_offset = len(tokens) - 1
    (logits_by_offset,) = context.run_forward_pass([BatchSpan(0, position, tokens, [last_offset])])
    return logits_by_offset[last_offset]


@asynccontextmanager
async def start_engine(path, context=512, **options):
    engine = EmbeddedEngine(path, threads=1, context=context, **options)
    await engine.start()
    try:
        yield engine
    finally:
        await engine.close()


def generate_random_tokens(seed, length):
    """Return byte tokens of the tiny models' vocabulary."""
    return random.Random(seed).choices(range(3, 259), k=length)


def build_request(prompt, max_tokens, cache_salt=None, **sampling):
    """Return an unconstrained request without end tokens, which stops only at its length limit."""
    return GenerationRequest(
        prompt=prompt,
        constraint=None,
        sampling=SamplingParams(max_tokens=max_tokens, **sampling),
        end_tokens=frozenset(),
        cache_salt=cache_salt,
    )


async def run_request(engine, *arguments, **keywords):
    """Run `build_request(...)` and return its final state, which has the generated token ids."""
    event_loop = asyncio.get_running_loop()
    outputs = asyncio.Queue()

    def enqueue_output(output):
        event_loop.call_soon_threadsafe(outputs.put_nowait, output)

    request = build_request(*arguments, **keywords)
    state = engine.runtime.prepare_request(request, enqueue_output).result()
    engine.runtime.start_generation(state)
    while True:
        output: GenerationOutput = await outputs.get()
        if output.finish_reason:
            return state


async def collect_outputs(engine: EmbeddedEngine, request) -> list[GenerationOutput]:
    async with engine.generate_tokens(request) as outputs:
        return [output async for output in outputs]


def decode_with_mock_logits(state, compute_logits, max_draft_count):
    """Finish `state` with `compute_logits(tokens)` as the model, and return the pass count."""
    pass_count = 0
    while not state.is_finished:
        draft_tokens = [] if state.stop_reason else state.propose_draft(max_draft_count)
        draft = [draft_token.token for draft_token in draft_tokens]
        indexes = [*state.unchecked_indexes, len(state.tokens)]
        for index, draft_token in enumerate(draft_tokens, len(state.tokens) + 1):
            if draft_token.needs_logits:
                indexes.append(index)
        tokens = state.tokens + draft
        state.process_logits({index: compute_logits(tokens[:index]) for index in indexes}, draft)
        state.emit_output()
        pass_count += 1
    return pass_count


def assert_greedy(path, states):
    """Assert that each output token is the most likely one when computed without any batching."""
    with load_context(path) as context:
        for state in states:
            tokens = state.tokens
            context.truncate_slot(0, 0)
            context.run_forward_pass([BatchSpan(0, 0, tokens[: state.prompt_length - 1])])
            for index in range(state.prompt_length, len(tokens)):
                logits = compute_last_logits(context, [tokens[index - 1]], index - 1)
                assert logits.max() - logits[tokens[index]] < LOGIT_TOLERANCE
