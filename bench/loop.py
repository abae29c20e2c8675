"""Measures the tool loop's overhead per round: python -m bench.loop

A run is two rounds, a call and then an answer, against the mock upstream in another process.
The baseline posts the same bodies with http.client, and reads the responses as bytes.
"""

import asyncio
import http.client
import multiprocessing
import statistics
import time

import agents
import openai

from callwright import Function, ToolLoop
from tests.support.request_bodies import PATHS, SIZES, build_filler_text, build_tool_round
from tests.support.scripts import ResponseScript
from tests.support.upstream import run_mock_upstream

BATCH_COUNT = 5
BATCH_SIZE = 30
AGENTS_BATCH_SIZE = 6
ROUNDS_PER_RUN = 2
RESULT = "the file's first lines"
CALL = ResponseScript()
ANSWER = ResponseScript(calls=(), text="Done.")


def read_file(path: str, limit: int) -> str:
    return RESULT


def serve_upstream(pipe):
    with run_mock_upstream() as upstream:
        upstream.set_response(lambda request: ANSWER if RESULT.encode() in request.raw else CALL)
        pipe.send(upstream.port)
        while pipe.recv():
            pipe.send([request.raw for request in upstream.requests][-2:])


def build_baseline(port, path, bodies):
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def post_bodies():
        for body in bodies:
            connection.request("POST", path, body)
            connection.getresponse().read()

    return post_bodies


def build_agents_sdk_run(url, api, descriptions, system, build_history):
    model_class = (
        agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    )
    tools = [
        agents.function_tool(read_file, name_override=name, description_override=description)
        for name, description in descriptions.items()
    ]
    model = model_class("mock", openai.AsyncOpenAI(base_url=url, api_key="none"))
    agent = agents.Agent("bench", instructions=system, tools=tools, model=model)
    return lambda: agents.Runner.run(agent, build_history("responses"))


async def measure_medians(variants):
    """Returns milliseconds per round. Variants are interleaved, so noise affects them equally."""
    durations = {name: [] for name in variants}
    for _ in range(BATCH_COUNT):
        for name, variant in variants.items():
            batch_size = AGENTS_BATCH_SIZE if name == "agents" else BATCH_SIZE
            for _ in range(batch_size):
                start_time = time.perf_counter()
                result = variant()
                if asyncio.iscoroutine(result):
                    await result
                durations[name].append((time.perf_counter() - start_time) * 1000 / ROUNDS_PER_RUN)
    return {name: statistics.median(samples) for name, samples in durations.items()}


async def measure_variants(pipe, port, api, size):
    url = f"http://127.0.0.1:{port}/v1"
    system = build_filler_text(size["system"])
    descriptions = {f"tool_{i}": build_filler_text(size["about"]) for i in range(size["tools"])}

    def build_history(dialect):
        turns = (
            build_tool_round(dialect, f"h{i}", build_filler_text(2250))
            for i in range(size["turns"])
        )
        return [
            {"role": "user", "content": build_filler_text(120)},
            *(message for turn in turns for message in turn),
        ]

    tools = [
        Function(read_file, name=name, description=description)
        for name, description in descriptions.items()
    ]
    loop = ToolLoop(url, tools, api=api, model="mock", system=system)
    loop_without_block = ToolLoop(url, tools, api=api, model="mock", system=system)
    async with loop:
        prompt = build_history("chat")
        assert len(loop.run(prompt).calls) == 1
        pipe.send(True)
        variants = {"baseline": build_baseline(port, PATHS[api], pipe.recv())}
        variants |= {"run": lambda: loop.run(prompt), "arun": lambda: loop.arun(prompt)}
        variants["arun outside"] = lambda: loop_without_block.arun(prompt)
        if api != "messages":
            variants["agents"] = build_agents_sdk_run(url, api, descriptions, system, build_history)
        return await measure_medians(variants)


async def main(pipe):
    agents.set_tracing_disabled(True)
    port = pipe.recv()
    print("ms per round: the baseline, and each variant's overhead")
    for label, size in SIZES.items():
        for api in PATHS:
            durations = await measure_variants(pipe, port, api, size)
            baseline_ms = durations.pop("baseline")
            overheads = "".join(
                f"  {name} +{ms - baseline_ms:.2f}" for name, ms in durations.items()
            )
            print(f"{label:5}{api:10} baseline {baseline_ms:.2f}{overheads}")


if __name__ == "__main__":
    parent_pipe, child_pipe = multiprocessing.Pipe()
    multiprocessing.Process(target=serve_upstream, args=(child_pipe,), daemon=True).start()
    asyncio.run(main(parent_pipe))
