"""Evaluates drafts without timing: replays known outputs and sums the modeled latencies.

The outputs are BFCL's ground truth and synthetic edits. No reported figure uses them.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import json
import time
from collections import Counter

import numpy as np

from bench.embedded import bfcl, edits
from callwright.backends.embedded import EmbeddedEngine
from callwright.backends.embedded.prefixes import get_common_prefix_length
from callwright.backends.embedded.speculative.latency_model import LatencyModel
from callwright.constraints import shown_parameters
from callwright.conversation import Call, SamplingParams
from callwright.decoding.generation import GenerationRequest
from callwright.decoding.preprocessor import RequestPreprocessor
from callwright.dialects import DIALECTS

# Seconds for the default model on two Zen 3 cores. The 135M is loaded only for its vocabulary.
SECONDS_BY_BATCH_SIZE = {1: 0.050, 2: 0.082, 4: 0.114, 5: 0.146, 8: 0.216, 16: 0.355}
LOGITS_ROW_SECONDS = 0.0025
ATTENTION_SECONDS = {False: 1e-5, True: 3e-6}


def select_first_value(options):
    """BFCL lists the acceptable values of each argument, with "" if it may be left out."""
    if isinstance(options, dict):
        return {
            key: select_first_value(values[0])
            for key, values in options.items()
            if values and values[0] != ""
        }
    if isinstance(options, list):
        return [select_first_value(item) for item in options]
    return options


def build_expected_calls(case, tools):
    calls = []
    for expected_call in bfcl.load_ground_truth(case):
        [(name, options)] = expected_call.items()
        values = select_first_value(options)
        tool = next(tool for tool in tools if tool.name == name)
        ordered_keys = shown_parameters(tool)["properties"]
        arguments = {key: values[key] for key in ordered_keys if key in values}
        calls.append(Call("", name, json.dumps(arguments, ensure_ascii=False)))
    return calls


class OracleLogits(dict):
    """Logits by index that make `state` generate `text`. Each row is computed when it is read."""

    def __init__(self, state, vocabulary, text, indexes):
        super().__init__(dict.fromkeys(indexes))
        self._state = state
        self._vocabulary = vocabulary
        self._text = text

    def __getitem__(self, index):
        vocabulary = self._vocabulary
        generated = vocabulary.decode_tokens(self._state.tokens[self._state.prompt_length : index])
        if not self._text.startswith(generated):
            raise LookupError("The grammar does not accept the expected text.")
        remaining = self._text[len(generated) :].decode(errors="ignore").encode()
        logits = np.zeros(len(vocabulary.token_bytes), np.float32)
        logits[vocabulary.encode_text(remaining)[0] if remaining else vocabulary.eos_token] = 1
        return logits


def replay_turn(state, vocabulary, text, latency_model, max_draft_count):
    """Return the passes and seconds for `text`, with everything before the question cached."""
    prompt = state.tokens[: state.prompt_length]
    message_starts = [index for index, token in enumerate(prompt) if token == vocabulary.bos_token]
    cached_length = message_starts[-2] + 3  # The start token, the role and a newline.
    totals = Counter(calls=1)
    while not state.is_finished:
        length = len(state.tokens)
        required_count = state.last_logits_index - cached_length
        start_time = time.process_time()
        draft_tokens = [] if state.stop_reason else state.propose_draft(max_draft_count)
        plan = latency_model.plan_batch(required_count, draft_tokens, 1, cached_length)
        totals["python"] += time.process_time() - start_time

        draft_tokens = draft_tokens[: plan.draft_count]
        draft = [draft_token.token for draft_token in draft_tokens]
        indexes = {*state.unchecked_indexes, state.last_logits_index}
        for index, draft_token in enumerate(draft_tokens, length + 1):
            if draft_token.needs_logits:
                indexes.add(index)
        state.process_logits(OracleLogits(state, vocabulary, text, indexes), draft)

        accepted_count = get_common_prefix_length(draft, state.tokens[length:])
        extra_count = plan.draft_count + plan.padding_count
        batch_size = required_count + extra_count
        seconds = latency_model.estimate_seconds(batch_size, len(indexes), cached_length)
        totals.update(passes=1, seconds=seconds, wasted=extra_count - accepted_count)
        cached_length = min(length + accepted_count, state.next_logits_index - 1)
    return totals + Counter(tokens=len(state.tokens) - state.prompt_length)


def iterate_bfcl_turns(name, choice):
    for case in bfcl.load_tuning_cases(name):
        yield (
            bfcl.build_request(case, tool_choice=choice),
            functools.partial(build_expected_calls, case),
        )


def iterate_edit_turns(pairs):
    for source, content in pairs:
        call = Call("", "save_file", json.dumps({"path": "util.py", "content": content}))
        yield edits.build_request(source), lambda tools, call=call: [call]


async def run_benchmark(count, choice):
    engine = EmbeddedEngine("HuggingFaceTB/SmolLM2-135M-Instruct", threads=1)
    preprocessor = RequestPreprocessor(await engine.start())
    vocabulary = engine.runtime.context.vocabulary
    latency_model = LatencyModel(SECONDS_BY_BATCH_SIZE, LOGITS_ROW_SECONDS)
    latency_model.attention_seconds = ATTENTION_SECONDS
    sets = {name: iterate_bfcl_turns(name, choice) for name in bfcl.SETS[:3]}
    sets |= {name: iterate_edit_turns(pairs) for name, pairs in edits.build_tuning_edits().items()}
    for name, turns in sets.items():
        results = {"forced tokens only": Counter(), "drafts": Counter()}
        for body, build_calls in itertools.islice(turns, count):
            prepared = preprocessor.preprocess_request(
                DIALECTS["chat"].decode_request(json.dumps(body).encode())
            )
            request = GenerationRequest(
                prompt=await engine.encode_prompt(prepared.prompt.segments),
                constraint=prepared.constraint,
                sampling=SamplingParams(max_tokens=1024),
                end_tokens=preprocessor.end_tokens,
            )
            text = preprocessor.format.render(build_calls(prepared.plan.callable_tools)).encode()
            for mode, totals in results.items():
                state = engine.runtime.prepare_request(request, None).result()
                max_draft_count = 64 if mode == "drafts" else 0
                with contextlib.suppress(LookupError):
                    totals += replay_turn(state, vocabulary, text, latency_model, max_draft_count)
        for mode, totals in results.items():
            replayed = totals.pop("calls")
            means = [f"{key} {total / replayed:.3f}" for key, total in sorted(totals.items())]
            print(f"{name}, {replayed} turns, {mode}: {', '.join(means)}")
    await engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="questions from each set")
    parser.add_argument("--choice", default="required", choices=["required", "auto"])
    asyncio.run(run_benchmark(**vars(parser.parse_args())))
