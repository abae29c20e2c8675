"""Times HTTP requests to callwright and llama-server, with the same GGUF, prompt and grammar.

Results are appended to a file, so an interrupted run can be resumed.
"""

import argparse
import json
import re
import shlex
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean

import psutil

from bench.embedded import bfcl
from bench.embedded.servers import add_result, read_results, run_llama_server
from bench.embedded.workloads import build_workloads
from callwright.backends.embedded.llama_context import LlamaContext
from callwright.backends.embedded.models import DEFAULT_MODEL, prepare
from callwright.decoding.preprocessor import RequestPreprocessor
from callwright.dialects import DIALECTS
from callwright.parsing import parse
from tests.support.server import run_server_process

CONTEXT = 8192
MAX_OTHER_CORES = 0.1  # A trial is discarded if other processes used this much CPU during it.
SERVER_NAMES = ("callwright", "plain", "n-gram")
NGRAM = "--spec-type ngram-mod"  # The fastest option on the tuning questions.


class CallwrightClient:
    def __init__(self, server):
        self.server = server

    def prepare_body(self, body, slot):
        return body

    def send_request(self, body):
        response = self.server.post("/v1/chat/completions", body)
        assert response.status == 200, response.text
        usage = response.json["usage"]
        message = response.json["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        return {
            "input_tokens": usage["prompt_tokens"]
            - usage["prompt_tokens_details"]["cached_tokens"],
            "output_tokens": usage["completion_tokens"],
            "text": (message["content"] or "").strip(),
            "calls": [[call["name"], call["arguments"]] for call in calls],
        }


class LlamaServerClient:
    """Sends callwright's prompt and grammar, which are built before the timing starts."""

    def __init__(self, server, preprocessor):
        self.server = server
        self.preprocessor = preprocessor

    def prepare_body(self, body, slot):
        prepared = self.preprocessor.preprocess_request(
            DIALECTS["chat"].decode_request(json.dumps(body).encode())
        )
        special = self.preprocessor.model_config.special_tokens
        return {
            "prompt": prepared.prompt.text,
            "grammar": prepared.constraint.gbnf(special) if prepared.constraint else "",
            "n_predict": body["max_tokens"],
            "temperature": 0,
            "id_slot": slot,
        }

    def send_request(self, body):
        response = self.server.post("/completion", body)
        assert response.status == 200, response.text
        turn = parse(self.preprocessor.format, [], response.json["content"])
        return {
            "input_tokens": response.json["timings"]["prompt_n"],
            "output_tokens": response.json["tokens_predicted"],
            "text": turn.text.strip(),
            "calls": [[call.name, call.arguments] for call in turn.calls],
        }

    def run_slot_action(self, slot, action):
        response = self.server.post(f"/slots/{slot}?action={action}", {"filename": "slot"})
        assert response.status == 200, response.text


def warm_caches(clients_by_name, bodies):
    """Cache all but the last message. The second llama-server restores the first one's slot."""
    for slot, body in enumerate(bodies):
        messages = [*body["messages"][:-1], {"role": "user", "content": "?"}]
        warm_up_body = body | {"messages": messages, "tool_choice": "auto", "max_tokens": 1}
        for name in SERVER_NAMES[:2]:
            clients_by_name[name].send_request(
                clients_by_name[name].prepare_body(warm_up_body, slot)
            )
        clients_by_name["plain"].run_slot_action(slot, "save")
        clients_by_name["n-gram"].run_slot_action(slot, "restore")


def measure_requests(client, bodies):
    prepared = [client.prepare_body(body, slot) for slot, body in enumerate(bodies)]
    process = psutil.Process(client.server.process.pid)

    def get_other_cpu_seconds():
        machine = psutil.cpu_times()
        return machine.user + machine.nice + machine.system - sum(process.cpu_times()[:2])

    with ThreadPoolExecutor(len(bodies)) as executor:
        initial_cpu_seconds = get_other_cpu_seconds()
        start = time.perf_counter()
        responses = list(executor.map(client.send_request, prepared))
        seconds = time.perf_counter() - start
    peak_kib = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    other_cores = (get_other_cpu_seconds() - initial_cpu_seconds) / seconds
    return {
        "seconds": seconds,
        "responses": responses,
        "peak_memory_kib": int(peak_kib),
        "other_cores": other_cores,
    }


def create_preprocessor(path):
    options = {"context_length": 256, "thread_count": 1, "gpu_layer_count": 0, "slot_count": 1}
    with closing(LlamaContext(path, **options)) as context:
        return RequestPreprocessor(context.get_model_config(path.name))


def run_benchmark(options):
    completed = {(result["workload"], result["trial"]) for result in read_results(options.results)}
    trials_by_workload = build_workloads(
        bfcl.load_tuning_cases if options.tuning else bfcl.load_evaluation_cases
    )
    trials = [
        (workload, trial, bodies)
        for workload in options.work or trials_by_workload
        for trial, bodies in enumerate(trials_by_workload[workload])
        if (workload, trial) not in completed
    ]
    if not trials:
        return
    deadline = time.monotonic() + options.seconds
    model = prepare(options.model)
    preprocessor = create_preprocessor(model)
    with ExitStack() as stack:
        slot_directory = stack.enter_context(tempfile.TemporaryDirectory())
        shared = "--model", model, "--threads", options.threads
        flags = *shared, "--ctx-size", CONTEXT, "--cache-ram", 0, "--slot-save-path", slot_directory
        clients_by_name = {
            "callwright": CallwrightClient(
                stack.enter_context(run_server_process(*shared, "--context", CONTEXT))
            )
        }
        for name, extra_flags in ("plain", []), ("n-gram", shlex.split(options.ngram)):
            server = stack.enter_context(
                run_llama_server(options.llama_server, *flags, *extra_flags)
            )
            clients_by_name[name] = LlamaServerClient(server, preprocessor)
        for workload, trial, bodies in trials:
            if time.monotonic() > deadline:
                break
            if workload not in ("cold", "chat"):
                warm_caches(clients_by_name, bodies)
            else:  # A unique first message prevents any cache hit.
                first = {"role": "system", "content": f"{workload} {trial}."}
                bodies = [body | {"messages": [first, *body["messages"]]} for body in bodies]
            order = SERVER_NAMES[trial % 3 :] + SERVER_NAMES[: trial % 3]
            results = {name: measure_requests(clients_by_name[name], bodies) for name in order}
            add_result(options.results, workload=workload, trial=trial, **results)


def count_output_tokens(result):
    return sum(response["output_tokens"] for response in result["responses"])


def is_comparable_trial(trial):
    results = [trial[name] for name in SERVER_NAMES]
    must_call = trial["workload"] in ("auto", "parallel")
    if must_call and not all(result["responses"][0]["calls"] for result in results):
        return False
    # Rounding can make the servers' responses diverge, and then their times are not comparable.
    token_counts = [count_output_tokens(result) for result in results]
    return max(token_counts) <= 1.15 * min(token_counts)


def has_cpu_contention(trial):
    return any(trial[name]["other_cores"] >= MAX_OTHER_CORES for name in SERVER_NAMES)


def format_table_row(workload, trials):
    def list_responses(name):
        return [response for trial in trials for response in trial[name]["responses"]]

    responses = list_responses("callwright")
    identical_count = sum(
        (first["text"], first["calls"]) == (second["text"], second["calls"])
        for first, second in zip(responses, list_responses("plain"), strict=True)
    )
    input_tokens = fmean(response["input_tokens"] for response in responses)
    output_tokens = fmean(response["output_tokens"] for response in responses)
    seconds = {name: fmean(trial[name]["seconds"] for trial in trials) for name in SERVER_NAMES}
    cells = [
        workload,
        str(len(trials)),
        f"{identical_count} of {len(responses)}",
        f"{input_tokens:.0f}, {output_tokens:.0f}",
        f"{seconds['callwright']:.2f} s",
    ]
    for name in SERVER_NAMES[1:]:
        cells.append(f"{seconds[name]:.2f} s ({seconds[name] / seconds['callwright']:.2f})")
    return f"| {' | '.join(cells)} |"


def print_report(path):
    all_trials = read_results(path)
    trials = [trial for trial in all_trials if not has_cpu_contention(trial)]
    print(f"{len(all_trials) - len(trials)} of {len(all_trials)} trials had CPU contention.")
    print("| Workload | Trials | Identical | Tokens in, out | callwright | Plain | N-gram |")
    print("|---|---|---|---|---|---|---|")
    trials_by_workload = defaultdict(list)
    for trial in filter(is_comparable_trial, trials):
        trials_by_workload[trial["workload"]].append(trial)
    for workload, workload_trials in trials_by_workload.items():
        print(format_table_row(workload, workload_trials))
    for name in SERVER_NAMES:
        peak_kib = max(trial[name]["peak_memory_kib"] for trial in all_trials)
        print(f"peak memory, {name}: {peak_kib >> 10} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="the file to append to")
    parser.add_argument("--llama-server", metavar="PATH", required=True, help="built natively")
    parser.add_argument("--ngram", default=NGRAM, help="its options for n-gram speculation")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--work", action="append", help="only this workload; may be repeated")
    parser.add_argument("--tuning", action="store_true", help="use the questions kept for tuning")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="the time limit")
    arguments = parser.parse_args()
    run_benchmark(arguments)
    print_report(arguments.results)
