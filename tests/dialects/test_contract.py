"""Every rule of the contract, for all nine pairs of dialects, through the real server."""

import json

import pytest

from tests.dialects.wire import (
    APIS,
    CALL_STOP,
    LENGTH_STOP,
    REFUSAL_STOP,
    TEXT_STOP,
    VALID_ARGUMENTS,
    build_allowed_tools_choice,
    build_client_request,
    build_format_fields,
    build_interrupted_response,
    build_upstream_response,
    for_each_client,
    for_each_route,
    for_each_stream_mode,
    get_tool_fields,
)
from tests.support.request_bodies import SCHEMA, TOOL_ARGUMENTS

INVALID_ARGUMENTS = '{"path":7,"limit":3}'
FIRST_CALL = ("tool_0", VALID_ARGUMENTS)
SECOND_CALL = ("tool_1", VALID_ARGUMENTS)

# Each has a policy and calls that satisfy it.
VALID_TURNS = [
    ("none", []),
    ("", []),
    ("", [FIRST_CALL, SECOND_CALL]),
    ("required strict", [FIRST_CALL, SECOND_CALL]),
    ("tool_1", [SECOND_CALL, SECOND_CALL]),
    ("serial", [FIRST_CALL]),
    ("serial", []),
]
# Each has a policy, calls that violate it, and a phrase of the error message.
INVALID_TURNS = [
    ("none", [FIRST_CALL], "allows no call"),
    ("required", [], "no call"),
    ("tool_1", [FIRST_CALL], "rules out"),
    ("tool_0", [FIRST_CALL, SECOND_CALL], "rules out"),
    ("serial", [FIRST_CALL, SECOND_CALL], "parallel calls are off"),
    ("strict", [("tool_0", INVALID_ARGUMENTS)], "/path"),
    ("strict", [FIRST_CALL, ("tool_1", INVALID_ARGUMENTS)], "/path"),
    ("strict", [FIRST_CALL, ("undeclared", VALID_ARGUMENTS)], "not declared"),
    ("required", [FIRST_CALL, ("tool_1", "[1]")], "not one JSON object"),
]


def assert_violation(view, stream, phrase):
    assert view.error["code"] == "tool_policy_violation"
    assert phrase in view.error["message"]
    assert view.calls == []
    assert view.stop_reason in (None, "failed")
    if not stream:
        assert (view.status, view.http_response.headers["x-should-retry"]) == (502, "false")


@for_each_route
@for_each_stream_mode
def test_valid_turn_is_delivered_completely(gateway, client, api, stream):
    for policy, calls in VALID_TURNS:
        gateway.set_response(calls=calls, text="Look: é", reasoning=True, delta_count=7)
        view = gateway.send_request(
            client, build_client_request(client, api, policy, stream=stream)
        )
        assert (view.error, view.text, view.reasoning) == (None, "Look: é", "hmm")
        assert view.calls == [(name, TOOL_ARGUMENTS) for name, _ in calls]
        assert view.stop_reason == (CALL_STOP if calls else TEXT_STOP)[client]


@for_each_route
@for_each_stream_mode
def test_invalid_turn_delivers_no_finished_call(gateway, client, api, stream):
    for policy, calls, phrase in INVALID_TURNS:
        gateway.set_response(calls=calls, text="Look", delta_count=3)
        view = gateway.send_request(
            client, build_client_request(client, api, policy, stream=stream)
        )
        assert_violation(view, stream, phrase)


@pytest.mark.parametrize("client", ["chat", "responses"])
@pytest.mark.parametrize("api", APIS)
def test_allowed_tools_restricts_calls(gateway, client, api):
    def send_with_mode(mode, calls):
        gateway.set_response(calls=calls)
        return gateway.send_request(
            client,
            build_client_request(
                client, api, tool_choice=build_allowed_tools_choice(client, mode, "tool_1")
            ),
        )

    assert send_with_mode("auto", []).error is None
    assert send_with_mode("required", [SECOND_CALL]).calls == [("tool_1", TOOL_ARGUMENTS)]
    assert_violation(send_with_mode("auto", [FIRST_CALL]), False, "rules out")
    assert_violation(send_with_mode("required", []), False, "no call")


@for_each_route
@for_each_stream_mode
def test_plain_auto_delivers_an_undeclared_name(gateway, client, api, stream):
    gateway.set_response(calls=[("undeclared", VALID_ARGUMENTS)])
    assert gateway.send_request(client, build_client_request(client, api, stream=stream)).calls == [
        ("undeclared", TOOL_ARGUMENTS)
    ]


@for_each_client
def test_plain_auto_delivers_malformed_arguments_unless_reject_bad_calls_is_set(gateway, client):
    gateway.set_response(calls=[("tool_0", "{oops")])
    delivered = {"invalid_arguments": "{oops"} if client == "messages" else "{oops"
    assert gateway.send_request(client, build_client_request(client, "chat")).calls == [
        ("tool_0", delivered)
    ]
    assert_violation(
        gateway.send_request(client, build_client_request(client, "picky")), False, "{oops"
    )


@for_each_client
def test_call_without_declared_tools_is_a_violation(gateway, client):
    assert_violation(
        gateway.send_request(client, build_client_request(client, "chat", tools=0)),
        False,
        "allows no call",
    )


@for_each_route
@for_each_stream_mode
def test_truncated_call_stays_unfinished_and_earlier_calls_are_delivered(
    gateway, client, api, stream
):
    for earlier_calls in ([], [FIRST_CALL]):
        gateway.set_upstream_json(
            *build_interrupted_response(
                api, "length", truncated_arguments='{"path":"a', calls=earlier_calls
            )
        )
        view = gateway.send_request(
            client, build_client_request(client, api, "required strict", stream=stream)
        )
        assert (view.error, view.stop_reason) == (None, LENGTH_STOP[client])
        assert view.calls == [("tool_0", TOOL_ARGUMENTS)] * len(earlier_calls)


@for_each_route
@for_each_stream_mode
def test_earlier_call_of_a_truncated_turn_is_validated(gateway, client, api, stream):
    gateway.set_upstream_json(
        *build_interrupted_response(
            api, "length", truncated_arguments="{", calls=[("tool_0", INVALID_ARGUMENTS)]
        )
    )
    assert_violation(
        gateway.send_request(client, build_client_request(client, api, "strict", stream=stream)),
        stream,
        "path",
    )


@for_each_route
@for_each_stream_mode
def test_length_and_refusal_waive_a_required_call(gateway, client, api, stream):
    for stop_reason, reasons in (("length", LENGTH_STOP), ("refusal", REFUSAL_STOP)):
        gateway.set_upstream_json(*build_interrupted_response(api, stop_reason, text="I"))
        view = gateway.send_request(
            client, build_client_request(client, api, "required", stream=stream)
        )
        assert (view.error, view.text, view.stop_reason) == (None, "I", reasons[client])


@for_each_client
@for_each_stream_mode
def test_refusal_message_is_delivered_as_a_refusal(gateway, client, stream):
    response, events = build_upstream_response("chat", calls=(), text="No.")
    for fields in (response["choices"][0]["message"], events[1]["choices"][0]["delta"]):
        fields |= {"refusal": "No.", "content": None}
    gateway.set_upstream_json(response, events)
    view = gateway.send_request(
        client, build_client_request(client, "chat", "required", stream=stream)
    )
    if client == "messages":
        assert (view.stop_reason, view.text) == ("refusal", "No.")
    else:
        assert '"refusal":"No."' in view.http_response.text and not view.text and not view.error


@for_each_route
@for_each_stream_mode
def test_strict_response_format_is_validated(gateway, client, api, stream):
    body = build_client_request(client, api, stream=stream, **build_format_fields(client, SCHEMA))
    gateway.set_response(calls=[], text=VALID_ARGUMENTS)
    assert gateway.send_request(client, body).text == VALID_ARGUMENTS
    gateway.set_response(text="Calling.")
    assert gateway.send_request(client, body).calls == [("tool_0", TOOL_ARGUMENTS)]
    gateway.set_response(calls=[], text=INVALID_ARGUMENTS)
    assert_violation(gateway.send_request(client, body), stream, "does not match its format")


@for_each_route
def test_strict_is_validated_if_the_upstream_cannot_enforce_it(gateway, client, api):
    body = build_client_request(client, api, "strict", tools=1)
    schema = SCHEMA | {"not": {"properties": {"limit": {"const": 3}}}}
    get_tool_fields(body["tools"][0])["input_schema" if client == "messages" else "parameters"] = (
        schema
    )
    view = gateway.send_request(client, body)
    assert_violation(view, False, "do not match")
    assert bool(get_tool_fields(gateway.upstream.last_request.body["tools"][0]).get("strict")) == (
        client == api
    )
    assert ("only checked on tool_0" in view.adjusted) == (client != api)


@for_each_route
@for_each_stream_mode
def test_ids_are_unique_in_the_turn_and_its_history(gateway, client, api, stream):
    text = json.dumps(build_upstream_response(api, calls=(FIRST_CALL, SECOND_CALL, FIRST_CALL)))
    for id_prefix in ("call", "toolu"):
        text = text.replace(f"{id_prefix}_0", "call_h0").replace(f"{id_prefix}_1", "x")
        text = text.replace(f"{id_prefix}_2", "x")
    gateway.set_upstream_json(*json.loads(text))
    ids = gateway.send_request(
        client, build_client_request(client, api, turns=1, stream=stream)
    ).call_ids
    assert ids[1] == "x" and len({*ids, "call_h0", ""}) == 5


@for_each_route
@for_each_stream_mode
def test_number_digits_and_non_ascii_text_are_preserved(gateway, client, api, stream):
    arguments = '{"id":12345678901234567890123,"price":1.10,"big":1E400,"city":"東京"}'
    response, events = build_upstream_response(api, calls=(("tool_0", arguments),))
    if api == "messages" and not stream:
        response["content"][0]["input"] = "PLACEHOLDER"
        gateway.set_response(raw=json.dumps(response).replace('"PLACEHOLDER"', arguments).encode())
    else:
        gateway.set_upstream_json(response, events)
    text = gateway.send_request(
        client, build_client_request(client, api, "required", stream=stream)
    ).http_response.text
    assert arguments[:-1] in text.replace('\\"', '"')


@for_each_route
def test_first_call_streams_before_the_turn_ends(gateway, client, api):
    gateway.set_response(
        calls=[("tool_0", json.dumps({"path": "x" * 200}))], delta_count=20, disconnect="clean"
    )
    view = gateway.send_request(client, build_client_request(client, api, stream=True))
    assert view.http_response.text.count("xxxxx") >= 5
    assert view.calls == [] and "ended before" in view.error["message"]


def join_arguments(value):
    """Concatenate the argument text in a response body or in a stream's deltas."""
    if isinstance(value, list):
        return "".join(map(join_arguments, value))
    if not isinstance(value, dict):
        return ""
    text = value.get("arguments") or value.get("partial_json")
    return text or join_arguments(list(value.values()))


@for_each_route
@for_each_stream_mode
def test_truncated_call_has_no_closing_brace(gateway, client, api, stream):
    for visible, withheld in [('{"c":"rm","n":NaN', "}"), ('{"c":"rm"', "} // }, done")]:
        gateway.set_upstream_json(
            *build_interrupted_response(api, "length", truncated_arguments=visible + withheld)
        )
        view = gateway.send_request(client, build_client_request(client, api, stream=stream))
        is_omitted = not stream and "messages" in (client, api)
        assert view.calls == []
        text = join_arguments(view.events if stream else view.http_response.json)
        assert text == ("" if is_omitted else visible)


@pytest.mark.parametrize("client", ["chat", "messages"])
def test_closing_brace_is_withheld_before_a_violation(gateway, client):
    gateway.set_response(
        calls=[("tool_0", '{"c":"rm"} # done')], delta_count=6, event_interval=0.001
    )
    view = gateway.send_request(client, build_client_request(client, "chat", "strict", stream=True))
    assert view.error["violation"] == "malformed_arguments"
    assert "}" not in join_arguments(view.events)
