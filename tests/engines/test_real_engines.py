"""A real llama-server as an engine, and a real llama-server and Ollama as upstreams."""

import asyncio
import contextlib
import json
import urllib.request
from contextlib import ExitStack

import anthropic
import pytest

from callwright.backends.embedded import EmbeddedEngine
from callwright.backends.self_hosted import SelfHostedBackend
from callwright.conversation import SamplingParams, ThinkingConfig, ToolChoice
from callwright.decoding.generation import GenerationRequest
from callwright.engines import RemoteEngine
from callwright.errors import RequestError, SetupError
from callwright.events import Turn
from callwright.model import Model
from callwright.tools import read_tool
from tests import reference
from tests.engines import programs
from tests.engines.mock_engines import SMALL_MODEL
from tests.engines.sample_requests import GREETING_REQUEST, STOCK_QUESTION, TOOLS, VALID_ARGUMENTS
from tests.engines.sdk_clients import CLIENT_CLASSES, SdkRequest
from tests.prompt import conversations
from tests.support.background import wait_until
from tests.support.server import run_server_thread

gguf = pytest.importorskip("gguf")
from tests.backends.embedded import tiny_models  # noqa: E402  # It imports gguf.

pytestmark = [pytest.mark.extended, pytest.mark.llama_cpp]

OLLAMA_TEMPLATE = (
    "{{ if .Tools }}<|im_start|>system\nTools: {{ .Tools }}<|im_end|>\n{{ end }}"
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}{{ range .ToolCalls }}<tool_call>"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}</tool_call>{{ end }}'
    "<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


async def test_tokenization_matches_the_embedded_engine(llama_url):
    remote = RemoteEngine(llama_url)
    embedded = EmbeddedEngine(SMALL_MODEL, threads=1)
    try:
        model_config = await remote.start()
        assert model_config.special_tokens == (await embedded.start()).special_tokens
        segments = ["  青岛 12,345\n", 1, "user\n a<b ", 2, 2, "\n"]
        assert await remote.encode_prompt(segments) == await embedded.encode_prompt(segments)
        assert 2 not in await remote.encode_prompt(["<|im_end|>"])
    finally:
        await remote.close()
        await embedded.close()


async def test_closing_a_stream_frees_its_slot(llama_url):
    def is_busy():
        with urllib.request.urlopen(llama_url + "/slots") as response:
            return json.load(response)[0]["is_processing"]

    engine = RemoteEngine(llama_url)
    await engine.start()
    prompt = await engine.encode_prompt(["1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,"])
    sampling = SamplingParams(max_tokens=2000, temperature=0)
    request = GenerationRequest(
        prompt=prompt, constraint=None, sampling=sampling, end_tokens=frozenset()
    )
    async with engine.generate_tokens(request) as outputs:
        await anext(outputs)
        assert is_busy()
    await asyncio.to_thread(wait_until, lambda: not is_busy(), 3)
    await engine.close()


def write_model_with_markers(path, markers):
    """Copy the small model, with `markers` as the strings of its unused control tokens."""
    reader = gguf.GGUFReader(programs.prepare_small_gguf())
    writer = gguf.GGUFWriter(path, "llama")
    for name, field in reader.fields.items():
        value = field.contents()
        if name == "tokenizer.ggml.tokens":
            value[3 : 3 + len(markers)] = markers
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, value, *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


async def test_markers_that_are_control_tokens_are_kept(tmp_path):
    markers = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    turn_request = conversations.build_request(
        conversations.build_message("user", "How many pens?"),
        tools=[read_tool(tool) for tool in TOOLS],
        tool_choice=ToolChoice("required", ("dim",), is_named=True),
        thinking=ThinkingConfig(enabled=False),
        sampling=SamplingParams(temperature=0),
    )
    with programs.run_llama_server(
        model=write_model_with_markers(tmp_path / "marked.gguf", markers)
    ) as url:
        backend = SelfHostedBackend(
            RemoteEngine(url), template=reference.read_template("Qwen-Qwen3-0.6B")
        )
        await backend.start()
        async with backend.open_turn(turn_request) as stream:
            turn = Turn.from_events([event async for events in stream.events for event in events])
        await backend.close()
    assert (turn.text, [call.name for call in turn.calls]) == ("", ["dim"])
    assert (stream.transcript.output[0], stream.transcript.output[-1]) == tuple(markers[:2])


async def generate_turn(url, request, **options):
    backend = SelfHostedBackend(RemoteEngine(url), **options)
    try:
        await backend.start()
        async with backend.open_turn(request) as stream:
            return Turn.from_events([event async for events in stream.events for event in events])
    finally:
        await backend.close()


def build_request(**fields):
    return conversations.build_request(
        conversations.build_message("user", "Hi"), tools=[], **fields
    )


@pytest.mark.parametrize(
    ("options", "cause"), [((), "ChatML fallback"), (("--chat-template", "llama3"), "'llama3'")]
)
async def test_missing_template_must_be_supplied(tmp_path, options, cause):
    request = build_request(sampling=SamplingParams(max_tokens=1))
    model = tiny_models.write_gguf_model(tmp_path / "model.gguf", "gemma3")
    with programs.run_llama_server(*options, model=model) as url:
        with pytest.raises(SetupError, match=f"No chat template.*{cause}.*--template"):
            await generate_turn(url, request)
        turn = await generate_turn(url, request, template=tiny_models.TEMPLATE)
    assert turn.finish.usage.output_tokens == 1


async def test_built_in_chatml_template_serves_a_model_with_chatml_tokens():
    with programs.run_llama_server("--chat-template", "chatml") as url:
        model = Model(SelfHostedBackend(RemoteEngine(url)))
        generated = await model.generate_turn(build_request(sampling=SamplingParams(max_tokens=2)))
        await model.close()
    assert generated.turn.text
    assert "ChatML" in model.get_description()["template"]


async def test_invalid_utf8_becomes_replacement_characters(tmp_path):
    request = build_request(sampling=SamplingParams(max_tokens=64, temperature=2, seed=1))
    with programs.run_llama_server(
        model=tiny_models.write_gguf_model(tmp_path / "model.gguf", "gemma3")
    ) as url:
        turn = await generate_turn(url, request, template=tiny_models.TEMPLATE)
    assert "\N{REPLACEMENT CHARACTER}" in turn.text


async def test_cache_salt_is_rejected(llama_url):
    with pytest.raises(RequestError, match="shares its prompt cache") as raised:
        await generate_turn(llama_url, build_request(cache_salt="tenant-a"))
    assert raised.value.param == "cache_salt"


async def test_prefill_reports_progress_before_the_first_token():
    with programs.run_llama_server("--batch-size", 32) as url:
        engine = RemoteEngine(url)
        await engine.start()
        prompt = await engine.encode_prompt(["Hi there " * 50])
        sampling = SamplingParams(max_tokens=1)
        request = GenerationRequest(
            prompt=prompt, constraint=None, sampling=sampling, end_tokens=frozenset()
        )
        async with engine.generate_tokens(request) as stream:
            outputs = [output async for output in stream]
        await engine.close()
    assert (outputs[0].token_count, outputs[0].segments, outputs[0].finish_reason) == (0, [], None)
    assert sum(output.token_count for output in outputs) == 1


def test_requests_get_a_503_only_during_a_restart():
    port = programs.find_free_port()
    body = {"model": "any", "messages": GREETING_REQUEST, "max_tokens": 2}
    options = ["--api-key", "engine-secret"]
    with contextlib.ExitStack() as first_run:
        url = first_run.enter_context(programs.run_llama_server(*options, port=port))
        with run_server_thread(SelfHostedBackend(RemoteEngine(url, key="engine-secret"))) as server:
            first_run.close()
            response = server.post("/v1/chat/completions", body)
            assert (response.status, response.headers["retry-after"]) == (503, "1")
            with programs.run_llama_server(*options, port=port):
                assert server.post("/v1/chat/completions", body).status == 200


def check_relay(url, api, model):
    """Text is delivered in every dialect, and a turn that violates `required` is an error."""
    upstream = {"upstream": url + "/v1", "upstream_api": api, "model": model}
    with run_server_thread(models={"any": upstream}) as server, ExitStack() as stack:
        for client_class in CLIENT_CLASSES.values():
            client = client_class(server.url)
            stack.enter_context(client.sdk)
            for stream in False, True:
                response = client.send_request(
                    SdkRequest(history=GREETING_REQUEST, tools=TOOLS, mode="none", max_tokens=4),
                    stream,
                )
                assert response.text
                assert response.input_tokens > 0
        try:
            response = client.send_request(
                SdkRequest(history=STOCK_QUESTION, tools=TOOLS, mode="required"), stream=False
            )
        except anthropic.APIStatusError as error:
            assert (error.status_code, "made no call" in str(error)) == (502, True)
        else:
            assert response.calls or response.stop_reason == "length"
            assert all(arguments in VALID_ARGUMENTS[name] for _, name, arguments in response.calls)


@pytest.mark.parametrize("api", CLIENT_CLASSES)
def test_llama_server_works_as_an_upstream(llama_url, api):
    check_relay(llama_url, api, "small")


def test_ollama_is_rejected_as_an_engine_and_works_as_an_upstream():
    async def start_engine(engine):
        try:
            await engine.start()
        finally:
            await engine.close()

    with programs.run_ollama(OLLAMA_TEMPLATE) as url:
        with pytest.raises(SetupError, match=r"Ollama.*--upstream"):
            asyncio.run(start_engine(RemoteEngine(url)))
        check_relay(url, "chat", "small")
