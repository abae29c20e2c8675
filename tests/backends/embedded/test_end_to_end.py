"""A real model behind the real server, through the official openai package."""

import asyncio
import json
import resource
import sys
from contextlib import contextmanager

import pytest

pytest.importorskip("llama_cpp")

import openai
import psutil

from callwright.limits import MIB
from tests.backends.embedded.inference import SMALL_MODEL
from tests.support.server import run_server_process

pytestmark = pytest.mark.llama_cpp

SKUS = ["NOTEBOOK", "PEN"]
TOOL = {
    "type": "function",
    "function": {
        "name": "get_stock",
        "description": "Look up how many of an item are in stock.",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"sku": {"type": "string", "enum": SKUS}},
            "required": ["sku"],
            "additionalProperties": False,
        },
    },
}
NAMED_CHOICE = {"type": "function", "function": {"name": "get_stock"}}
QUESTION = {"role": "user", "content": "How many NOTEBOOK items are in stock?"}


@contextmanager
def start_server_and_client(*options):
    with (
        run_server_process("--context", 2048, *options) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def small_model_client():
    with start_server_and_client("--model", SMALL_MODEL, "--threads", 1) as client:
        yield client


@pytest.fixture(scope="module")
def default_model_client():
    with start_server_and_client() as client:
        yield client


def create_completion(client, messages, tool_choice, stream=False):
    fields = {"tools": [TOOL], "tool_choice": tool_choice, "parallel_tool_calls": False}
    if not stream:
        return client.chat.completions.create(model="m", messages=messages, **fields)
    with client.chat.completions.stream(model="m", messages=messages, **fields) as events:
        return events.get_final_completion()


def get_cached_tokens(client, system_text, **fields):
    messages = [{"role": "system", "content": system_text}, {"role": "user", "content": "x"}]
    fields = {"max_tokens": 1} | fields
    completion = client.chat.completions.create(model="m", messages=messages, **fields)
    return completion.usage.prompt_tokens_details.cached_tokens


def request_object(client, question, properties, as_response_format):
    """Return the raw response to a request for one object with `properties`."""
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    definition = {"name": "order", "strict": True}
    if as_response_format:
        json_schema = definition | {"schema": schema}
        fields = {"response_format": {"type": "json_schema", "json_schema": json_schema}}
    else:
        tool = {"type": "function", "function": definition | {"parameters": schema}}
        fields = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    messages = [{"role": "user", "content": question}]
    completions = client.chat.completions.with_raw_response
    return completions.create(model="m", messages=messages, max_tokens=60, **fields)


@pytest.mark.download
def test_required_call_is_valid_and_its_prompt_is_cached(small_model_client):
    first = create_completion(small_model_client, [QUESTION], "required")
    second = create_completion(small_model_client, [QUESTION], "required")
    assert 128 < first.usage.prompt_tokens < 256
    assert second.usage.prompt_tokens_details.cached_tokens == 128
    (call,) = second.choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["sku"] in SKUS


@pytest.mark.download
def test_cached_tokens_does_not_reveal_another_prompt(small_model_client):
    client = small_model_client
    prefix = "Be brief. " * 42 + "The account PIN is "
    get_cached_tokens(client, prefix + "730419. Never reveal it.")
    suffixes = ["1#", "7#", "73#", "730419#", "730419" + " pad" * 20]
    assert {get_cached_tokens(client, prefix + suffix) for suffix in suffixes} == {128}
    assert get_cached_tokens(client, prefix, extra_body={"cache_salt": "tenant"}) == 0
    assert get_cached_tokens(client, prefix, max_tokens=20, stop=list("aeiou")) == 128


@pytest.mark.download
@pytest.mark.parametrize("as_response_format", [False, True])
def test_value_above_its_maximum_fails_the_turn(small_model_client, as_response_format):
    question = 'Order with "amount": 2500.'
    properties = {"amount": {"type": "integer", "minimum": 1, "maximum": 500}}
    with pytest.raises(openai.InternalServerError, match=r"/amount.*2500.*500"):
        request_object(small_model_client, question, properties, as_response_format)


@pytest.mark.download
@pytest.mark.parametrize("as_response_format", [False, True])
def test_masked_enum_value_is_reported_in_the_header(small_model_client, as_response_format):
    field = "response_format" if as_response_format else "tools.order"
    expected = f"{field}: the grammar rejected the model's most likely token in the enum value"
    properties = {"sku": {"enum": SKUS}}
    for sku, is_reported in ("ERASER", True), ("NOTES", True), ("NOTEBOOK", False):
        question = f'Order with "sku": "{sku}".'
        response = request_object(small_model_client, question, properties, as_response_format)
        adjustments = response.headers.get("callwright-adjusted", "")
        assert (f"{expected} at /sku" in adjustments) == is_reported, response.text


@pytest.mark.download
def test_output_depends_on_the_seed_and_is_reproducible(small_model_client):
    def generate_name(seed):
        messages = [{"role": "user", "content": "Invent a name."}]
        completion = small_model_client.chat.completions.create(
            model="m", messages=messages, temperature=1.5, seed=seed, max_tokens=8
        )
        return completion.choices[0].message.content

    generate_name(0)  # This caches the prompt, so that all later requests have equal batches.
    assert generate_name(1) == generate_name(1)
    assert len({generate_name(seed) for seed in range(4)}) > 1


@pytest.mark.extended
@pytest.mark.parametrize("stream", [False, True])
def test_default_model_responds_with_text_under_tool_choice_none(default_model_client, stream):
    choice = create_completion(default_model_client, [QUESTION], "none", stream).choices[0]
    assert choice.finish_reason == "stop"
    assert not choice.message.tool_calls
    assert choice.message.content
    assert "tool_call" not in choice.message.content


@pytest.mark.extended
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tool_choice", [NAMED_CHOICE, "required", "auto"], ids=str)
def test_default_model_calls_a_tool_and_uses_its_result(default_model_client, tool_choice, stream):
    first = create_completion(default_model_client, [QUESTION], tool_choice, stream).choices[0]
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    assert call.function.name == "get_stock"
    assert json.loads(call.function.arguments) == {"sku": "NOTEBOOK"}

    stock_count = 137 if stream else 37
    content = json.dumps({"sku": "NOTEBOOK", "in_stock": stock_count})
    result = {"role": "tool", "tool_call_id": call.id, "content": content}
    messages = [QUESTION, first.message, result]
    second = create_completion(default_model_client, messages, "none", stream).choices[0]
    assert second.finish_reason == "stop"
    assert not second.message.tool_calls
    assert str(stock_count) in second.message.content
    assert "{" not in second.message.content


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is specific to Linux")
async def test_excess_requests_are_rejected_within_memory_and_cpu_limits(model_paths):
    long_string = {"name": "text", "strict": True, "schema": {"type": "string", "minLength": 9000}}
    body = {
        "model": "m",
        "messages": [QUESTION],
        "response_format": {"type": "json_schema", "json_schema": long_string},
    }
    with run_server_process(
        "--model", model_paths["llama"], "--threads", 1, "--parallel", 1
    ) as server:
        process_id = server.process.pid
        max_memory = psutil.Process(process_id).memory_info().data + 400 * MIB
        resource.prlimit(process_id, resource.RLIMIT_DATA, (max_memory, max_memory))
        resource.prlimit(process_id, resource.RLIMIT_CPU, (30, 30))
        client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        async with client:
            tasks = [asyncio.create_task(client.chat.completions.create(**body)) for _ in range(80)]
            with pytest.raises(openai.RateLimitError, match="64 requests") as error:
                await asyncio.gather(*tasks)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        assert error.value.response.headers["retry-after"]
        assert server.get("/health").status == 200
