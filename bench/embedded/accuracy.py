"""BFCL accuracy with the default model, and the contract under `required`.

Results are appended to a file, so an interrupted run can be resumed.
"""

import argparse
import asyncio
import json
import time

import openai

from bench.embedded import bfcl
from bench.embedded.servers import add_result, read_results, run_llama_server
from callwright.backends.embedded import EmbeddedEngine
from callwright.backends.embedded.models import prepare
from callwright.backends.self_hosted import SelfHostedBackend
from callwright.dialects import DIALECTS
from callwright.errors import PolicyViolation
from callwright.events import CallStart, Turn
from callwright.model import Model

MAX_TOKENS = 384
# A response is stopped after this many characters if it has not started a call.
MAX_CONTENT_LENGTH = 80
MODES = ("callwright", "no grammar", "llama-server")
# The sets are interleaved, so an interrupted run still covers them evenly.
CASES = [
    case
    for cases in zip(*map(bfcl.load_evaluation_cases, bfcl.SETS), strict=True)
    for case in cases
]
REQUIRED_CASE_IDS = [
    case["id"] for name in bfcl.SETS for case in bfcl.load_evaluation_cases(name)[::2]
]


async def query_callwright(backends, case, mode):
    choice = "required" if mode == "required" else "auto"
    body = json.dumps(bfcl.build_request(case, tool_choice=choice, max_tokens=MAX_TOKENS))
    request = DIALECTS["chat"].decode_request(body.encode())
    model, unconstrained_backend = backends
    stream = (
        unconstrained_backend.open_turn(request)
        if mode == "no grammar"
        else model.stream_turn(request)
    )
    events = []
    stop = "content"
    try:
        async with stream as turn_stream:
            async for batch in turn_stream.events:
                events += batch
                has_call = any(type(event) is CallStart for event in events)
                if not has_call and len(Turn.from_events(events).text) > MAX_CONTENT_LENGTH:
                    break
    except PolicyViolation as violation:
        events, stop = [], f"violation: {violation}"
    turn = Turn.from_events(events)
    return {
        "calls": [(call.name, call.arguments) for call in turn.calls],
        "stop": turn.finish.reason if turn.finish else stop,
        "output": "".join(turn_stream.transcript.output),
    }


async def query_llama_server(client, case, mode):
    body = bfcl.build_request(case, max_tokens=MAX_TOKENS, stream=True)
    text = ""
    calls = {}
    stop = None
    async with await client.chat.completions.create(**body) as stream:
        async for chunk in stream:
            for choice in chunk.choices:
                text += choice.delta.content or ""
                stop = choice.finish_reason
                for delta in choice.delta.tool_calls or ():
                    call = calls.setdefault(delta.index, [delta.function.name, ""])
                    call[1] += delta.function.arguments or ""
            if not calls and len(text) > MAX_CONTENT_LENGTH:
                break
    finished = [] if stop == "length" else list(calls.values())
    return {"calls": finished, "stop": stop or "content", "output": text}


async def run_clients(query, source, tasks, client_count, options):
    tasks = iter(tasks)
    deadline = time.monotonic() + options.seconds

    async def run_client():
        while time.monotonic() < deadline and (task := next(tasks, None)):
            case, mode = task
            add_result(options.results, id=case["id"], mode=mode, **await query(source, case, mode))

    await asyncio.gather(*(run_client() for _ in range(client_count)))


async def run_benchmark(options):
    completed = {(result["id"], result["mode"]) for result in read_results(options.results)}
    modes = MODES[2:] if options.llama_server else (*MODES[:2], "required")
    tasks = [
        (case, mode)
        for case in CASES
        for mode in modes
        if (case["id"], mode) not in completed
        and (mode != "required" or case["id"] in REQUIRED_CASE_IDS)
    ]
    if tasks and options.llama_server:
        flags = "--model", prepare(), "--jinja", "--ctx-size", 4096, "--threads", options.threads
        with run_llama_server(options.llama_server, *flags) as server:
            async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
                await run_clients(query_llama_server, client, tasks, 4, options)
    elif tasks:
        # All modes share one engine, so each prompt is prefilled once.
        engine = EmbeddedEngine(threads=options.threads, context=4096)
        unconstrained_backend = SelfHostedBackend(engine, constrain_auto=False)
        backends = Model(SelfHostedBackend(engine)), unconstrained_backend
        for backend in backends:
            await backend.start()
        await run_clients(query_callwright, backends, tasks, 4, options)
        await engine.close()


def satisfies_contract(case, calls):
    """Check the names and required arguments of `calls`, independently of the validator."""
    required = {f["name"]: set(f["parameters"].get("required", ())) for f in case["function"]}
    return bool(calls) and all(
        name in required and required[name] <= json.loads(arguments).keys()
        for name, arguments in calls
    )


def print_report(path):
    cases = {case["id"]: case for case in CASES}
    results = {(result["id"], result["mode"]): result for result in read_results(path)}.values()
    ids_by_mode = [{result["id"] for result in results if result["mode"] == mode} for mode in MODES]
    compared = [r for r in results if all(r["id"] in ids for ids in ids_by_mode if ids)]
    print("| Set |", " | ".join(MODES), "|\n|---|---|---|---|")
    for name in (*bfcl.SETS, ""):
        cells = []
        for mode in MODES:
            selected = [r for r in compared if r["mode"] == mode and r["id"].startswith(name)]
            correct_count = sum(bfcl.is_correct(cases[r["id"]], r["calls"]) for r in selected)
            cells.append(f"{correct_count} of {len(selected)}")
        print("|", name or "all", "|", " | ".join(cells), "|")
    required_results = [result for result in results if result["mode"] == "required"]
    finished = [result for result in required_results if result["stop"] != "length"]
    valid_count = sum(
        satisfies_contract(cases[result["id"]], result["calls"]) for result in finished
    )
    print(
        f"\nrequired: {len(required_results)} sent, {len(finished)} finished, {valid_count} valid"
    )
    print("violations in all:", sum(result["stop"].startswith("violation") for result in results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="the file to append to")
    parser.add_argument("--llama-server", metavar="PATH", help="query this server instead")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="the time limit")
    arguments = parser.parse_args()
    asyncio.run(run_benchmark(arguments))
    print_report(arguments.results)
