"""Retries where a grammar constrains the model, which is the default there."""

import json

import pytest

from tests.engines.mock_engines import MockVllm, ScriptedModel
from tests.retries.clients import BOUNDED_SCHEMA, send_turn
from tests.support.background import HOST, create_listener
from tests.support.request_bodies import CHAT_PATH
from tests.support.server import run_server_thread

NOTE_SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}
STREAM_BODY = {
    "model": "m",
    "stream": True,
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [
        {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
        for name, schema in (("transfer", BOUNDED_SCHEMA), ("note", NOTE_SCHEMA))
    ],
}


def build_call(name, **arguments):
    return [
        "<tool_call>",
        f"\n{json.dumps({'name': name, 'arguments': arguments})}\n",
        "</tool_call>",
    ]


INVALID_CALL = build_call("transfer", amount=2500)
VALID_CALL = build_call("transfer", amount=500)
NOTE_CALL = build_call("note", text="a")


def collect_calls(response):
    """Return the name and the argument text of each call in a Chat Completions stream."""
    calls = {}
    for event in response.events:
        for choice in event.get("choices", ()):
            for call in choice["delta"].get("tool_calls", ()):
                function = call["function"]
                name, text = calls.get(call["index"], (function.get("name"), ""))
                calls[call["index"]] = (name, text + function["arguments"])
    return [(name, text.replace(" ", "")) for name, text in calls.values()]


@pytest.fixture(scope="module")
def engine():
    with MockVllm(ScriptedModel(["Hello"])).run_server() as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with run_server_thread(models={"m": {"engine": engine.url, "format": "hermes"}}) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_exceeded_bound_is_retried_by_default(engine, server, dialect, stream):
    engine.model = ScriptedModel(["One.", *INVALID_CALL], ["The limit is 500."])
    result = send_turn(server, dialect, stream)
    streamed_text = "One.\n\n" if stream else ""
    assert (result.text, result.calls) == (f"{streamed_text}The limit is 500.", [])


def test_streamed_call_is_finished_by_the_accepted_turn(engine, server):
    engine.model = ScriptedModel([*NOTE_CALL, *INVALID_CALL], [*VALID_CALL, *NOTE_CALL])
    response = server.post(CHAT_PATH, STREAM_BODY)
    assert collect_calls(response) == [("note", '{"text":"a"}'), ("transfer", '{"amount":500}')]


def test_streamed_call_stays_unfinished_if_the_accepted_turn_lacks_it(engine, server):
    engine.model = ScriptedModel([*NOTE_CALL, *INVALID_CALL], VALID_CALL)
    response = server.post(CHAT_PATH, STREAM_BODY)
    assert collect_calls(response) == [("note", '{"text":"a"')]
    assert response.events[-1]["error"]["violation"] == "invalid_arguments"


def test_strict_tools_applies_the_schema(engine):
    engine.model = ScriptedModel(INVALID_CALL, VALID_CALL)
    models = {"m": {"engine": engine.url, "format": "hermes", "strict_tools": True}}
    with run_server_thread(models=models) as server:
        result = send_turn(server, "chat", False, strict=False)
    assert result.calls == [("transfer", {"amount": 500})]


def test_fallback_serves_the_turn_while_an_engine_is_down(upstream):
    upstream.set_response(calls=[("transfer", '{"amount":5}')])
    with create_listener() as sock:
        closed_url = f"http://{HOST}:{sock.getsockname()[1]}"
    models = {"m": {"engine": closed_url, "fallback": "other"}, "other": {"upstream": upstream.url}}
    with run_server_thread(models=models) as server:
        assert send_turn(server, "chat", True).calls == [("transfer", {"amount": 5})]
