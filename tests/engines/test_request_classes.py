"""Our requests to vLLM and SGLang, validated by their request classes and by xgrammar."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from callwright.backends.self_hosted import SelfHostedBackend
from callwright.conversation import ResponseFormat, SamplingParams, ToolChoice
from callwright.engines import RemoteEngine
from tests import reference
from tests.engines.agent_requests import BODIES, TEMPLATE_NAMES, build_agent_request
from tests.engines.mock_engines import MockSglang, MockVllm, ScriptedModel
from tests.prompt.conversations import build_message, build_request

pytestmark = pytest.mark.extended

QUESTION = build_message("user", "How many pens?")
ALL_SAMPLING_PARAMS = SamplingParams(
    max_tokens=9,
    temperature=0.5,
    top_p=0.9,
    top_k=0,
    min_p=0.1,
    presence_penalty=0.2,
    frequency_penalty=-0.2,
    repetition_penalty=1.1,
    seed=-5,
)
REQUESTS = [
    build_request(QUESTION, tools=[], sampling=ALL_SAMPLING_PARAMS),
    build_request(
        QUESTION,
        tool_choice=ToolChoice("none"),
        sampling=SamplingParams(top_p=0, top_k=-1, temperature=2),
    ),
    build_request(QUESTION, tool_choice=ToolChoice("required"), parallel_tool_calls=False),
    build_request(QUESTION, response_format=ResponseFormat()),
    build_request(QUESTION, tools=[], cache_salt="tenant-a"),
    build_request(QUESTION, tools=[], cache_salt="a/b@c" * 40),
]


async def record_requests(engine, template):
    engine.context = 1 << 17
    with engine.run_server():
        backend = SelfHostedBackend(
            RemoteEngine(engine.url), template=reference.read_template(template)
        )
        await backend.start()
        for turn_request in [*REQUESTS, *map(build_agent_request, BODIES)]:
            async with backend.open_turn(turn_request):
                pass
        await backend.close()
    return [(engine.owner, path, body) for path, body in engine.requests]


async def test_each_engine_accepts_our_requests():
    sent_requests = [
        sent_request
        for engine_class in (MockVllm, MockSglang)
        for template in TEMPLATE_NAMES
        for sent_request in await record_requests(engine_class(ScriptedModel([])), template)
    ]
    invalid_requests = [
        ("vllm", MockVllm.path, {"prompt": [1], "guided_json": {}}),
        ("sglang", MockSglang.path, {"input_ids": [1], "sampling_params": {"seed": 1}}),
    ]
    results = validate_in_peers([*sent_requests, *invalid_requests])
    expected = [
        "constrained" if "structural_tag" in json.dumps(body) else "unconstrained"
        for *_, body in sent_requests
    ]
    assert results[:-2] == expected
    assert expected.count("constrained") >= 60
    assert "guided_json" in results[-2]
    assert "seed" in results[-1]


def validate_in_peers(requests):
    command = [
        os.environ["CALLWRIGHT_PEERS_PYTHON"],
        "-B",
        Path(__file__).with_name("peer_check.py"),
    ]
    output = subprocess.check_output(command, input=json.dumps(requests).encode())
    return json.loads(output.splitlines()[-1])
