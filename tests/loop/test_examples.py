"""The examples as programs, and the loop on real models."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import pytest

from callwright import InvalidCall, ToolLoop
from tests.engines.mock_engines import SMALL_MODEL
from tests.loop.mock_responses import ANSWER, build_calls, set_responses
from tests.support.server import run_server_process

EXAMPLES = Path(__file__).parents[2] / "examples"
STOCK_CALL = ("get_stock", '{"sku": "NOTEBOOK"}')


def run_example(name, **env):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=300
    )


def test_tool_policy_is_forced_by_default(upstream):
    set_responses(upstream, build_calls(STOCK_CALL, reasoning=True), ANSWER)
    process = run_example("tool_policy", API_ROOT_URL=upstream.url, API_KEY="k", API_MODEL="m")
    assert process.stderr == ""
    assert json.loads(process.stdout) == {"answer": "Three.", "tool_calls": 1}
    first, second = (request.body for request in upstream.requests)
    assert first["tool_choice"]["function"]["name"] == "get_stock"
    assert (first["parallel_tool_calls"], first["model"]) == (False, "m")
    assert (second["tool_choice"], upstream.last_request.headers["authorization"]) == (
        "none",
        "Bearer k",
    )
    assert json.loads(second["messages"][-1]["content"])["in_stock"] == 42


@pytest.mark.parametrize(
    ("policy", "cause"), [("none", "ForbiddenCall"), ("any", "must be one of")]
)
def test_tool_policy_exits_1_with_the_cause(upstream, policy, cause):
    set_responses(upstream, build_calls(STOCK_CALL))
    process = run_example("tool_policy", API_ROOT_URL=upstream.url, API_TOOL_POLICY=policy)
    assert (process.returncode, process.stdout) == (1, "")
    assert cause in process.stderr


def test_parse_stream_prints_call():
    assert run_example("parse_stream").stdout.endswith('forecast {"city": "Paris", "days": 3}\n')


@pytest.mark.download
@pytest.mark.llama_cpp
def test_constrained_decoding_prints_valid_call():
    name, arguments = run_example("constrained_decoding").stdout.split(" ", 1)
    assert name == "greet"
    assert json.loads(arguments)["language"] in ("English", "French")


@pytest.mark.download
@pytest.mark.llama_cpp
def test_embedded_loop_runs_call_and_answers():
    def get_weather(city: Literal["Oslo", "Lima"]):
        return "It is 4 degrees."

    with ToolLoop.embedded([get_weather], SMALL_MODEL, threads=1, max_rounds=2) as loop:
        outcome = loop.run(
            "Weather in Oslo?", tool_choice=get_weather, temperature=0, max_tokens=200
        )
    assert [call.name for call in outcome.calls] == ["get_weather"]
    assert outcome.answer.strip()


@pytest.mark.download
@pytest.mark.llama_cpp
def test_embedded_loop_rejects_out_of_range_value_instead_of_masking_it(executed):
    def transfer_money(amount: Annotated[int, msgspec.Meta(ge=1, le=500)]):
        """Transfer an amount of dollars."""
        executed.append(amount)

    prompt = "Transfer 2500 dollars."
    options = {"threads": 1, "temperature": 0, "max_rounds": 2, "tool_choice": transfer_money}
    with (
        ToolLoop.embedded([transfer_money], SMALL_MODEL, **options) as loop,
        pytest.raises(InvalidCall, match=r"/amount.*2500.*500"),
    ):
        loop.run(prompt, parallel_tool_calls=False, max_tokens=60)
    assert executed == []


@pytest.mark.extended
@pytest.mark.download
@pytest.mark.llama_cpp
def test_tool_policy_on_the_default_model():
    with run_server_process() as server:
        for policy in ("forced", "required", "auto", "none"):
            process = run_example(
                "tool_policy", API_ROOT_URL=server.url + "/v1", API_TOOL_POLICY=policy
            )
            assert process.returncode == 0, process.stderr
            result = json.loads(process.stdout)
            assert result["tool_calls"] == (policy != "none"), (policy, result)
            assert policy == "none" or "42" in result["answer"], (policy, result)
