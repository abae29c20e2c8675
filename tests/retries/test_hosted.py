"""`retries`, `fallback`, `strict_tools` and `deliver_violations` in front of a hosted API."""

import contextlib
import json

import pytest

from callwright import InvalidCall, ToolLoop
from callwright.config import load_config
from callwright.errors import SetupError
from tests.retries.clients import BOUNDED_SCHEMA, SDK_ERRORS, TurnResult, send_turn
from tests.support.background import wait_until
from tests.support.request_bodies import CHAT_PATH, PATHS
from tests.support.scripts import SIGNATURE, ResponseScript, build_response
from tests.support.server import run_server_thread

DIALECTS = ("chat", "responses", "messages")
INVALID_CALL = ("transfer", '{"amount":2500}')
VALID_CALL = ("transfer", '{"amount":500}')
INVALID = ResponseScript(calls=(INVALID_CALL,), delta_count=3)
VALID = ResponseScript(calls=(VALID_CALL,), delta_count=3)
VALID_CALLS = [("transfer", {"amount": 500})]

each_dialect = pytest.mark.parametrize("dialect", DIALECTS)
each_mode = pytest.mark.parametrize("stream", [False, True])


def set_scripts(upstream, *scripts):
    remaining_scripts = iter(scripts)
    upstream.set_response(lambda _: next(remaining_scripts))


def build_error_script(status):
    return ResponseScript(status=status, raw=b'{"error":{"message":"unavailable"}}')


def build_chat_body(*, strict=True, **fields):
    function = {"name": "transfer", "parameters": BOUNDED_SCHEMA, "strict": strict}
    messages = [{"role": "user", "content": "Hi"}]
    tools = [{"type": "function", "function": function}]
    return {"model": "m", "messages": messages, "tools": tools} | fields


@pytest.fixture(scope="module")
def get_server(shared_upstream):
    """A function that returns a server for the model "m", whose fallback may be "other"."""
    servers = {}
    with contextlib.ExitStack() as stack:

        def get_server(api="chat", **settings):
            key = (api, *settings.items())
            if key not in servers:
                models = {
                    "m": {"upstream": shared_upstream.url, "upstream_api": api} | settings,
                    "other": {"upstream": shared_upstream.url, "model": "other"},
                }
                servers[key] = stack.enter_context(run_server_thread(models=models))
            return servers[key]

        yield get_server


@each_mode
@pytest.mark.parametrize(
    ("api", "dialect"),
    [
        pytest.param(api, dialect, marks=() if api == dialect else pytest.mark.extended)
        for api in DIALECTS
        for dialect in DIALECTS
    ],
)
def test_client_receives_streamed_text_and_only_the_accepted_calls(
    get_server, upstream, api, dialect, stream
):
    set_scripts(
        upstream,
        ResponseScript(reasoning=True, text="One.", calls=(VALID_CALL, INVALID_CALL)),
        ResponseScript(text="Two.", calls=()),
        ResponseScript(reasoning=True, text="Three.", calls=(VALID_CALL,), delta_count=3),
    )
    result = send_turn(get_server(api, retries=2), dialect, stream, required=True)

    expected_text = "One.\n\nTwo.\n\nThree." if stream else "Three."
    assert result == TurnResult(expected_text, VALID_CALLS, (300, 60))
    retry_body = upstream.last_request.raw.decode()
    assert "2500 is greater than the maximum of 500" in retry_body
    assert "You must call a tool." in retry_body
    assert "make no call" not in retry_body
    assert (SIGNATURE in retry_body) == (api != "chat")


@pytest.mark.extended
@each_mode
@each_dialect
@pytest.mark.parametrize("markup_indexes", [(0,), (1,), (0, 1)])
def test_retry_combines_with_recovered_calls(get_server, upstream, markup_indexes, dialect, stream):
    scripts = []
    for index, (text, call) in enumerate([("One.", INVALID_CALL), ("Two.", VALID_CALL)]):
        if index in markup_indexes:
            markup = f'<tool_call>{{"name": "transfer", "arguments": {call[1]}}}</tool_call>'
            scripts.append(ResponseScript(reasoning=True, text=text + markup, calls=()))
        else:
            scripts.append(ResponseScript(reasoning=True, text=text, calls=(call,)))
    set_scripts(upstream, *scripts)
    result = send_turn(get_server(dialect, retries=2), dialect, stream)
    assert result == TurnResult("One.\n\nTwo." if stream else "Two.", VALID_CALLS, (200, 40))


def test_streamed_retry_is_reported_after_the_headers(get_server, upstream):
    set_scripts(upstream, ResponseScript(text="One.", calls=(INVALID_CALL,)), VALID)
    response = get_server(retries=2).post(CHAT_PATH, build_chat_body(stream=True))
    assert "retries: 1" in response.events[-1]["callwright_adjusted"]


@each_dialect
def test_relayed_retry_keeps_unknown_fields(get_server, upstream, dialect):
    set_scripts(upstream, INVALID, ResponseScript(text="The limit is 500.", calls=()))
    result = send_turn(get_server(dialect, retries=2), dialect, True, provider={"zdr": True})

    assert result == TurnResult("The limit is 500.", [], (200, 40))
    assert upstream.last_request.body["provider"] == {"zdr": True}
    assert b"make no call and tell the user why" in upstream.last_request.raw


@each_dialect
def test_empty_turn_is_retried_on_a_relay(get_server, upstream, dialect):
    set_scripts(upstream, ResponseScript(calls=()), VALID)
    result = send_turn(get_server(dialect, retries=2), dialect, False, required=True)
    assert result.calls == VALID_CALLS
    assert b"You must call a tool." in upstream.last_request.raw


@each_mode
def test_retry_count_is_reported(get_server, upstream, stream):
    set_scripts(upstream, INVALID, VALID)
    response = get_server(retries=2).post(CHAT_PATH, build_chat_body(stream=stream))
    assert response.headers["callwright-adjusted"] == (
        "retries: 1; output: invalid arguments were retried, so a value may have changed"
    )
    assert "2500" not in response.text


@each_mode
@pytest.mark.parametrize(
    "scripts", [(INVALID, INVALID, INVALID), (INVALID, build_error_script(400))]
)
def test_client_receives_the_violation_if_no_retry_succeeds(get_server, upstream, scripts, stream):
    set_scripts(upstream, *scripts)
    response = get_server(retries=2).post(CHAT_PATH, build_chat_body(stream=stream))
    assert '"invalid_arguments"' in response.text
    assert upstream.request_count == len(scripts)


@each_mode
@pytest.mark.parametrize("api", ["responses", "chat"])
def test_stored_response_omits_the_rejected_calls(get_server, upstream, api, stream):
    rejected = ResponseScript(reasoning=True, text="Sent.", calls=(VALID_CALL, INVALID_CALL))
    set_scripts(upstream, rejected, VALID, VALID)
    server = get_server(api, retries=2)
    tool = {"type": "function", "name": "transfer", "parameters": BOUNDED_SCHEMA, "strict": True}
    body = {"model": "m", "input": "Hi", "tools": [tool]}
    response = server.post(PATHS["responses"], body | {"stream": stream})
    result = response.events[-1]["response"] if stream else response.json

    output = server.get(f"/v1/responses/{result['id']}").json["output"]
    assert output == result["output"]
    streamed_types = ["reasoning", "message"] if stream else []
    assert [item["type"] for item in output] == [*streamed_types, "function_call"]

    tool_result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "ok"}
    body |= {"input": [tool_result], "previous_response_id": result["id"]}
    assert server.post(PATHS["responses"], body).status == 200
    assert upstream.last_request.raw.count(b'"arguments"') == 1
    assert b"2500" not in upstream.last_request.raw
    assert (b"Sent." in upstream.last_request.raw) == stream


@each_mode
def test_disconnect_stops_a_retry(get_server, upstream, stream):
    set_scripts(upstream, INVALID, ResponseScript(delay=60), VALID)
    server = get_server(retries=1, fallback="other")
    request = server.serialize_request(CHAT_PATH, build_chat_body(stream=stream))
    with server.open_connection(request):
        wait_until(lambda: upstream.request_count == 2)
    wait_until(lambda: upstream.disconnect_count == 1)
    assert server.get("/health").status == 200
    assert upstream.request_count == 2


def test_hosted_model_is_not_retried_by_default(get_server, upstream):
    set_scripts(upstream, INVALID, VALID)
    assert get_server().post(CHAT_PATH, build_chat_body()).status == 502


def test_exceeded_limit_is_not_retried(upstream):
    set_scripts(upstream, ResponseScript(calls=(VALID_CALL, VALID_CALL)), VALID)
    models = {"m": {"upstream": upstream.url, "retries": 1}}
    with run_server_thread(models=models, limits={"calls": 1}) as server:
        assert '"too_many_calls"' in server.post(CHAT_PATH, build_chat_body()).text
    assert upstream.request_count == 1


@pytest.mark.parametrize("finish_reason", ["length", "content_filter"])
def test_truncated_or_refused_turn_is_not_retried(get_server, upstream, finish_reason):
    body, _ = build_response("chat", ResponseScript(calls=(INVALID_CALL, VALID_CALL)))
    body["choices"][0]["finish_reason"] = finish_reason
    set_scripts(upstream, ResponseScript(raw=json.dumps(body).encode()), VALID)
    get_server(retries=2).post(CHAT_PATH, build_chat_body())
    assert upstream.request_count == 1


@each_mode
@pytest.mark.parametrize("api", ["chat", "messages"])
def test_strict_json_response_is_delivered_once(get_server, upstream, api, stream):
    texts = (INVALID_CALL[1], VALID_CALL[1])
    set_scripts(upstream, *(ResponseScript(text=text, calls=()) for text in texts))
    json_schema = {"name": "reply", "schema": BOUNDED_SCHEMA, "strict": True}
    response_format = {"type": "json_schema", "json_schema": json_schema}
    result = send_turn(get_server(api, retries=2), "chat", stream, response_format=response_format)
    assert result == TurnResult(VALID_CALL[1], [], (200, 40))


def test_tool_loop_retries(upstream):
    def transfer(amount: int) -> str:
        return f"sent {amount}"

    invalid = ResponseScript(calls=(("transfer", '{"amount":"x"}'),))
    set_scripts(upstream, invalid, VALID, ResponseScript(text="Done.", calls=()), invalid, invalid)
    with ToolLoop(upstream.url, [transfer], model="m", retries=1) as loop:
        outcome = loop.run("Hi")
        with pytest.raises(InvalidCall, match="retries: 1") as raised:
            loop.run("Hi")
        assert raised.value.calls == []
        set_scripts(upstream, invalid, build_error_script(503))
        with pytest.raises(InvalidCall, match=r"retries: 1; the last failed: .*unavailable"):
            loop.run("Hi")
    assert [call.result for call in outcome.calls] == ["sent 500"]
    assert "retries: 1" in outcome.adjusted
    assert outcome.usage.output_tokens == 60


@each_mode
@each_dialect
@pytest.mark.parametrize(
    "failure",
    [
        pytest.param(build_error_script(429), marks=pytest.mark.extended),
        build_error_script(503),
        INVALID,
    ],
)
def test_fallback_serves_the_turn(get_server, upstream, failure, dialect, stream):
    set_scripts(upstream, failure, VALID)
    result = send_turn(get_server(dialect, fallback="other"), dialect, stream)
    assert result == TurnResult("", VALID_CALLS, (100, 20))
    assert upstream.last_request.body["model"] == "other"


def test_fallback_follows_the_last_retry_without_its_corrections(get_server, upstream):
    set_scripts(upstream, INVALID, INVALID, VALID)
    body = build_chat_body(stream=True)
    response = get_server(retries=1, fallback="other").post(CHAT_PATH, body)
    assert response.headers["callwright-adjusted"] == "fallback: other"
    assert upstream.last_request.body["messages"] == body["messages"]


def test_fallback_is_not_used_for_a_rejected_request(get_server, upstream):
    set_scripts(upstream, build_error_script(400), VALID)
    assert get_server(fallback="other").post(CHAT_PATH, build_chat_body()).status == 400


def test_fallback_is_not_used_after_output(get_server, upstream):
    set_scripts(upstream, ResponseScript(text="One.", calls=(INVALID_CALL,)), VALID)
    with pytest.raises(SDK_ERRORS, match="maximum of 500"):
        send_turn(get_server(fallback="other"), "chat", True)
    assert upstream.request_count == 1


@each_dialect
def test_strict_tools_validates_without_changing_a_relayed_request(get_server, upstream, dialect):
    set_scripts(upstream, INVALID)
    with pytest.raises(SDK_ERRORS, match="maximum of 500"):
        send_turn(get_server(dialect, strict_tools=True), dialect, False, strict=False)
    assert b'"strict":true' not in upstream.last_request.raw


def test_strict_tools_rejects_an_invalid_schema(get_server, upstream):
    body = build_chat_body(strict=False)
    body["tools"][0]["function"]["parameters"] = {"properties": {"amount": {"type": "money"}}}
    response = get_server(strict_tools=True).post(CHAT_PATH, body)
    assert response.status == 400
    assert "strict_tools" in response.json["error"]["message"]


@each_mode
@each_dialect
def test_deliver_violations_delivers_the_call(get_server, upstream, dialect, stream):
    set_scripts(upstream, INVALID)
    result = send_turn(get_server(deliver_violations=True), dialect, stream)
    assert result.calls == [("transfer", {"amount": 2500})]


@each_mode
@pytest.mark.parametrize("arguments", ['{"amount":25', '{"a":{"b":1}', '{"a":"}'])
def test_deliver_violations_rejects_truncated_arguments(get_server, upstream, arguments, stream):
    set_scripts(upstream, ResponseScript(calls=(("transfer", arguments),)))
    with pytest.raises(SDK_ERRORS, match="not one JSON object"):
        send_turn(get_server(deliver_violations=True), "messages", stream)


def test_plain_auto_delivers_truncated_arguments_only_if_they_stay_invalid(get_server, upstream):
    upstream.set_response(calls=[("transfer", '{"amount":25')])
    result = send_turn(get_server(), "messages", False, strict=False)
    assert result.calls == [("transfer", {"invalid_arguments": '{"amount":25'})]
    with pytest.raises(SDK_ERRORS, match="not one JSON object"):
        send_turn(get_server(), "messages", True, strict=False)

    upstream.set_response(calls=[("shell", '{"input":"rm -r /tm')])
    body = {"model": "m", "input": "Hi", "tools": [{"type": "custom", "name": "shell"}]}
    response = get_server(upstream_basic=True).post(PATHS["responses"], body)
    assert response.json["error"]["violation"] == "malformed_arguments"


@pytest.mark.parametrize(
    ("script", "fields", "violation"),
    [
        (ResponseScript(calls=(("transfer", '{"amount" ?}'),)), {}, "malformed_arguments"),
        (INVALID, {}, "invalid_arguments"),
        (VALID, {"tool_choice": "none"}, "call_under_none"),
        (ResponseScript(text="No.", calls=()), {"tool_choice": "required"}, "missing_call"),
    ],
)
def test_delivered_violation_is_reported(get_server, upstream, script, fields, violation):
    set_scripts(upstream, script)
    server = get_server(deliver_violations=True)
    response = server.post(CHAT_PATH, build_chat_body(**fields))
    assert response.headers["callwright-adjusted"] == f"output: delivered despite {violation}"
    assert f'kind="{violation}",model="m",outcome="delivered"' in server.get("/metrics").text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('fallback = "c"', "must be one of a, b; received 'c'"),
        ('fallback = "a"', "cycle: a -> b -> a"),
        ("retries = -1", "`retries`"),
        ("retries = 1\ndeliver_violations = true", "conflicts with `retries`"),
        ("reject_bad_calls = true\ndeliver_violations = true", "conflicts with `reject_bad_calls`"),
    ],
)
def test_invalid_settings_are_rejected(tmp_path, upstream, settings, message):
    path = tmp_path / "callwright.toml"
    url = f'upstream = "{upstream.url}"'
    path.write_text(f'[models.a]\n{url}\nfallback = "b"\n[models.b]\n{url}\n{settings}')
    with pytest.raises(SetupError, match=message):
        load_config(path)
