"""Recovery through the server, in each dialect."""

import json
from pathlib import Path

import anthropic
import openai
import pytest

from tests.dialects.wire import (
    APIS,
    CALL_STOP,
    LENGTH_STOP,
    VALID_ARGUMENTS,
    Gateway,
    build_call_chunk,
    build_chunk,
    build_client_request,
    build_interrupted_response,
    build_upstream_response,
    for_each_client,
    for_each_stream_mode,
    get_tool_fields,
)
from tests.support.request_bodies import TOOL_ARGUMENTS
from tests.support.server import run_server_thread

MARKUP = f'<tool_call>\n{{"name": "tool_0", "arguments": {VALID_ARGUMENTS}}}\n</tool_call>'
EXPECTED_CALLS = [("tool_0", TOOL_ARGUMENTS)]
# Streams that reproduce public bug reports. Each declares the tool "get_tide".
REPORT_LINES = Path(__file__).with_name("upstream_reports.jsonl").read_text("utf-8").splitlines()
SEPARATE_READS = {"text_delta_count": 9, "event_interval": 0.0001}
# Each relay, and one conversion to and from each dialect.
for_each_sampled_route = pytest.mark.parametrize(
    ("client", "api"), [*zip(APIS, APIS, strict=True), *zip(APIS, APIS[1:] + APIS[:1], strict=True)]
)


@pytest.fixture(scope="module")
def server(shared_upstream):
    models = {api: {"upstream": shared_upstream.url, "upstream_api": api} for api in APIS}
    with run_server_thread(models=models) as server:
        yield server


@pytest.fixture
def gateway(server, upstream):
    return Gateway(server, upstream)


@pytest.fixture(scope="module")
def run_sdk_turn(server):
    """A function that returns the text and the calls that the client's official SDK assembles."""
    options = {"api_key": "unused", "max_retries": 0}
    openai_client = openai.OpenAI(base_url=f"{server.url}/v1", **options)
    anthropic_client = anthropic.Anthropic(base_url=server.url, **options)

    def run_sdk_turn(client, body):
        if client == "chat":
            with openai_client.chat.completions.stream(**body) as stream:
                message = stream.get_final_completion().choices[0].message
            functions = [call.function for call in message.tool_calls]
            return message.content, [(call.name, json.loads(call.arguments)) for call in functions]
        if client == "responses":
            with openai_client.responses.stream(**body) as stream:
                response = stream.get_final_response()
            items = [item for item in response.output if item.type == "function_call"]
            return response.output_text, [(item.name, json.loads(item.arguments)) for item in items]
        with anthropic_client.messages.stream(**body) as stream:
            blocks = stream.get_final_message().content
        text = "".join(block.text for block in blocks if block.type == "text")
        return text, [(block.name, block.input) for block in blocks if block.type == "tool_use"]

    with openai_client, anthropic_client:
        yield run_sdk_turn


@for_each_sampled_route
@for_each_stream_mode
@pytest.mark.parametrize(
    ("prefix", "reasoning", "text"),
    [
        ("", "hmm", ""),
        ("I will now read the file that you named.\n", "hmm", None),
        ("<think>, ok</think>\nReading.\n", "hmm, ok", "Reading.\n"),
    ],
)
def test_markup_becomes_a_call_and_is_not_sent_as_text(
    gateway, client, api, stream, prefix, reasoning, text
):
    gateway.set_response(calls=(), text=prefix + MARKUP, reasoning=True, **SEPARATE_READS)
    view = gateway.send_request(
        client, build_client_request(client, api, "required", stream=stream)
    )
    assert (view.reasoning, view.text) == (reasoning, prefix if text is None else text)
    assert (view.calls, view.stop_reason) == (EXPECTED_CALLS, CALL_STOP[client])
    assert "tool_call>" not in view.http_response.text


@for_each_sampled_route
def test_sdk_assembles_recovered_calls(gateway, run_sdk_turn, client, api):
    text = "I will now read the file that you named, twice.\n"
    gateway.set_response(calls=(), text=f"{text}{MARKUP}\n{MARKUP}", **SEPARATE_READS)
    assert run_sdk_turn(client, build_client_request(client, api)) == (text, EXPECTED_CALLS * 2)


@for_each_client
@for_each_stream_mode
def test_markup_stays_text_under_none_after_truncation_and_beside_a_call(gateway, client, stream):
    gateway.set_response(calls=(), text=MARKUP)
    view = gateway.send_request(client, build_client_request(client, client, "none", stream=stream))
    assert (view.text, view.calls) == (MARKUP, [])

    body = build_client_request(client, client, stream=stream)
    gateway.set_upstream_json(*build_interrupted_response(client, "length", text=MARKUP))
    view = gateway.send_request(client, body)
    assert (view.text, view.calls, view.stop_reason) == (MARKUP, [], LENGTH_STOP[client])

    gateway.set_response(text=MARKUP, **SEPARATE_READS)
    assert gateway.send_request(client, body).calls == EXPECTED_CALLS


@for_each_client
@for_each_stream_mode
def test_reasoning_block_before_a_call_with_control_tokens_in_its_name(gateway, client, stream):
    calls = [("functions.tool_0<|channel|>commentary", VALID_ARGUMENTS)]
    gateway.set_response(calls=calls, text="<think>Read it.</think>\n\n", **SEPARATE_READS)
    view = gateway.send_request(client, build_client_request(client, client, stream=stream))
    assert (view.reasoning, view.text, view.calls) == ("Read it.", "", EXPECTED_CALLS)


def build_groq_error(generation):
    message = "Failed to call a function. Please adjust your prompt."
    return {
        "error": {"message": message, "code": "tool_use_failed", "failed_generation": generation}
    }


@for_each_client
@for_each_stream_mode
def test_failed_generation_is_recovered_only_for_a_declared_tool(gateway, client, stream):
    body = build_client_request(client, "chat", stream=stream)
    error = json.dumps(build_groq_error(f"<function=tool_0>{VALID_ARGUMENTS}</function>"))
    gateway.set_response(raw=error.encode(), status=400)
    assert gateway.send_request(client, body).calls == EXPECTED_CALLS

    gateway.set_response(raw=error.replace("tool_0", "other").encode(), status=400)
    view = gateway.send_request(client, body)
    assert (view.status, view.error["code"]) == (400, "tool_use_failed")


@for_each_client
@pytest.mark.parametrize(
    ("streamed_text", "generation"),
    [("", f"Sure.\n{MARKUP}"), ("Sure.\n<tool_", f"Sure.\n{MARKUP}"), ("Sure.\n", MARKUP)],
    ids=["unsent", "repeated", "omitted"],
)
def test_failed_generation_inside_a_stream_is_recovered(gateway, client, streamed_text, generation):
    chunk = build_chunk(role="assistant", content=streamed_text)
    gateway.set_upstream_json({}, [chunk, build_groq_error(generation)])
    view = gateway.send_request(client, build_client_request(client, "chat", stream=True))
    assert view.text == "Sure.\n"
    assert (view.calls, view.stop_reason) == (EXPECTED_CALLS, CALL_STOP[client])


def test_upstream_key_in_a_failed_generation_is_redacted(upstream, monkeypatch):
    key = "sk-0123456789abcdef"
    monkeypatch.setenv("UPSTREAM_KEY", key)
    settings = {"upstream": upstream.url, "upstream_api": "chat", "key_env": "UPSTREAM_KEY"}
    error = build_groq_error(f"The key is {key}.\n{MARKUP}")
    with run_server_thread(models={"chat": settings}) as server:
        gateway = Gateway(server, upstream)
        gateway.set_upstream_json(error, [error])
        for stream in (False, True):
            view = gateway.send_request("chat", build_client_request("chat", "chat", stream=stream))
            assert view.calls == EXPECTED_CALLS
            assert key not in view.http_response.text


@pytest.mark.parametrize("client", ["chat", "messages"])  # A relay and a conversion.
@pytest.mark.parametrize("report", list(map(json.loads, REPORT_LINES)), ids=lambda case: case["id"])
def test_reported_upstream_stream(gateway, client, report):
    body = build_client_request(client, "chat", stream=True)
    get_tool_fields(body["tools"][0])["name"] = "get_tide"
    gateway.set_upstream_json(None, report["events"])
    view = gateway.send_request(client, body)
    calls = [{"name": name, "arguments": arguments} for name, arguments in view.calls]
    actual = {"text": view.text, "reasoning": view.reasoning, "calls": calls}
    assert view.error is None
    assert actual == {"text": "", "reasoning": "", "calls": []} | report["expect"]


@pytest.mark.parametrize(
    "deltas",
    [
        ['{"a":', '{"a":', '{"a":1}', "}", "}"],
        ["{", '{"a":', '{"a":{', '{"a":{"a":', '{"a":{"a":{"a"', '{"a":{"a":{"a":1}}}'],
        ['{"a":{"a":', '{"a":1}}}', '{"a": {"a": {"a": 1}}}'],
    ],
    ids=["nested", "cumulative", "repeated"],
)
def test_restated_arguments_are_distinguished_from_a_nested_object(gateway, deltas):
    chunks = [build_call_chunk(0, "call_a", name="tool_0", arguments=delta) for delta in deltas]
    gateway.set_upstream_json(None, [*chunks, build_chunk("tool_calls"), "[DONE]"])
    view = gateway.send_request("chat", build_client_request("chat", "chat", stream=True))
    assert view.calls == [("tool_0", {"a": {"a": {"a": 1}}})]


@pytest.mark.parametrize(
    ("deltas", "finish_reason", "expected_calls"),
    [
        (['{"a":'] * 4 + ["1}}}}"], "tool_calls", [("tool_0", {"a": {"a": {"a": {"a": 1}}}})]),
        (['{"a":', '{"a":1}'], "length", []),
    ],
    ids=["equal_deltas", "truncated"],
)
def test_nested_object_keeps_every_level(gateway, deltas, finish_reason, expected_calls):
    chunks = [build_call_chunk(0, "call_a", arguments=delta) for delta in deltas]
    start = build_call_chunk(0, "call_a", name="tool_0")
    gateway.set_upstream_json(None, [start, *chunks, build_chunk(finish_reason), "[DONE]"])
    view = gateway.send_request("chat", build_client_request("chat", "chat", stream=True))
    assert view.calls == expected_calls


def test_index_after_a_tool_name_is_removed(gateway):
    gateway.set_response(calls=[("functions.tool_0:0", VALID_ARGUMENTS)])
    view = gateway.send_request("chat", build_client_request("chat", "chat"))
    assert view.calls == EXPECTED_CALLS


@pytest.mark.parametrize(
    ("client", "api"), [("chat", "chat"), ("responses", "responses"), ("messages", "chat")]
)
@for_each_stream_mode
def test_malformed_arguments_are_repaired_and_reported(gateway, client, api, stream):
    calls = [("tool_0", "{'path': 'a.txt', limit: 3,}")] * 2
    gateway.set_response(calls=calls, delta_count=7, event_interval=0.0001)
    view = gateway.send_request(client, build_client_request(client, api, "strict", stream=stream))
    assert view.calls == EXPECTED_CALLS * 2
    assert "output: repaired quotes" in (view.http_response.text if stream else view.adjusted)


@for_each_client
@for_each_stream_mode
def test_delivered_bad_call_is_reported(gateway, client, stream):
    gateway.set_response(calls=[("tool_0", '{"path" ?}')], delta_count=3, event_interval=0.0001)
    view = gateway.send_request(client, build_client_request(client, "chat", stream=stream))
    assert view.stop_reason == CALL_STOP[client]
    assert "malformed_arguments" in (view.http_response.text if stream else view.adjusted)


@for_each_stream_mode
def test_arguments_that_fail_after_a_repair_are_delivered_unchanged(gateway, stream):
    arguments = "{'path': 'a.txt', 'limit': 3 4}"
    gateway.set_response(calls=[("tool_0", arguments)], delta_count=5, event_interval=0.001)
    view = gateway.send_request("chat", build_client_request("chat", "chat", stream=stream))
    assert view.calls == [("tool_0", arguments)]


@for_each_stream_mode
def test_unreadable_markup_is_a_violation_except_under_plain_auto(gateway, stream):
    markup = MARKUP.replace(VALID_ARGUMENTS, "?")
    gateway.set_response(calls=(), text=markup)
    view = gateway.send_request("chat", build_client_request("chat", "chat", stream=stream))
    assert (view.text, view.calls) == (markup, [])
    body = build_client_request("chat", "chat", "strict", stream=stream)
    assert gateway.send_request("chat", body).error["violation"] == "malformed_call"


def test_reasoning_outside_the_completion_tokens_is_counted(gateway):
    body, _ = build_upstream_response("chat")
    body["usage"] |= {"total_tokens": 150, "completion_tokens_details": {"reasoning_tokens": 30}}
    gateway.set_upstream_json(body)
    view = gateway.send_request("messages", build_client_request("messages", "chat"))
    assert view.http_response.json["usage"]["output_tokens"] == 50


def test_reasoning_details_are_replayed_whole(gateway):
    detail = {"type": "reasoning.text", "index": 0}
    encrypted = {"type": "reasoning.encrypted", "index": 1, "data": "x"}
    fragments = [detail | {"text": "a"}, detail | {"text": "b"}, detail | {"signature": "s"}]
    chunks = [build_chunk(reasoning_details=[entry]) for entry in (*fragments, encrypted)]
    gateway.set_upstream_json(None, [*chunks, build_chunk("stop", content="Hi"), "[DONE]"])
    body = build_client_request("responses", "chat", stream=True)
    output = gateway.send_request("responses", body).events[-1]["response"]["output"]
    body["input"] += [*output, {"role": "user", "content": "Go on."}]
    forwarded, _ = gateway.get_forwarded_request("responses", body)
    expected = [detail | {"text": "ab", "signature": "s"}, encrypted]
    assert forwarded["messages"][-2]["reasoning_details"] == expected
