"""The requests that the decoders reject or repair, and the fields that they record."""

import itertools
import json

import pytest
from msgspec import Raw, structs

from callwright.dialects import DIALECTS
from callwright.errors import RequestError
from tests.dialects.offline import decode_request
from tests.dialects.wire import (
    build_client_request,
    build_format_fields,
    build_named_choice,
    for_each_client,
    for_each_route,
    get_history,
    get_tool_fields,
)


def test_unknown_fields_are_recorded_at_any_depth_up_to_a_limit():
    body = build_client_request("chat", "m", turns=1)
    body["messages"][1]["name"] = body["messages"][2]["tool_calls"][0]["mark"] = "a"
    body["tools"][0]["function"] |= {f"x{i}": 1 for i in range(99)}
    ignored = decode_request("chat", body).unsupported.ignored
    assert ignored[:3] == ["messages[].name", "messages[].tool_calls[].mark", "tools[].function.x0"]
    assert ignored[64:] == ["further fields"]


@pytest.mark.parametrize(
    ("client", "fields", "param"),
    [
        ("chat", {"n": 2}, "n"),
        ("chat", {"logprobs": True}, "logprobs"),
        ("chat", {"logit_bias": {"1": 5}}, "logit_bias"),
        ("chat", {"modalities": ["audio"]}, "modalities"),
        ("chat", {"functions": [{"name": "f"}]}, "functions"),
        ("chat", {"messages": []}, "messages"),
        ("chat", {"messages": [{"role": "wizard"}]}, "messages[0].role"),
        ("chat", {"messages": [{"role": "tool", "content": ""}]}, "messages[0].tool_call_id"),
        (
            "chat",
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages",
        ),
        ("chat", {"temperature": "hot"}, "temperature"),
        ("chat", {"max_tokens": 0}, "max_tokens"),
        ("chat", {"tool_choice": "any"}, "tool_choice"),
        ("chat", {"tool_choice": {"type": "auto"}}, "tool_choice"),
        ("responses", {"tool_choice": {"type": "any"}}, "tool_choice"),
        ("chat", {"tool_choice": {"type": "function"}}, "tool_choice.function"),
        ("chat", {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ("chat", {"response_format": {"type": "xml"}}, "response_format.type"),
        ("responses", {"background": True}, "background"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"input": [{"type": "function_call"}]}, "input[0].call_id"),
        ("responses", {"input": [{"type": "function_call", "call_id": "a"}]}, "input[0].name"),
        ("responses", build_format_fields("responses", {"type": "dict"}), "text.format"),
        ("messages", {"max_tokens": 0}, "max_tokens"),
        ("messages", {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
    ],
)
def test_unsupported_request_is_rejected_with_its_param(gateway, client, fields, param):
    api = "messages" if client == "chat" else "chat"
    view = gateway.send_request(client, build_client_request(client, api, **fields))
    assert (view.status, view.error["param"], gateway.upstream.request_count) == (400, param, 0)
    assert view.error["type"] == "invalid_request_error"
    assert param in view.error["message"]


@for_each_route
def test_invalid_policy_or_body_is_rejected(gateway, client, api):
    duplicate = build_client_request(client, api)
    duplicate["tools"] *= 2
    invalid = build_client_request(client, api, "strict")
    deep = build_client_request(client, api)
    field = "input_schema" if client == "messages" else "parameters"
    get_tool_fields(invalid["tools"][1])[field] = {"properties": {"a": {"type": "text"}}}
    chain = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(40)}
    get_tool_fields(deep["tools"][0])[field] = {"$ref": "#/$defs/0", "$defs": chain | {"40": {}}}
    for body, expected_phrase in [
        (
            build_client_request(client, api, tool_choice=build_named_choice(client, "nothing")),
            "'nothing'",
        ),
        (build_client_request(client, api, "required", tools=0), "no tools"),
        (duplicate, "twice"),
        (invalid, "'tool_1' has an invalid schema at #/properties/a/type"),
        (deep, "limit of 64"),
        (build_client_request(client, api, tools=1025, about=0), "limit is 1024"),
        (build_client_request(client, api, extra=json.loads("[" * 64 + "]" * 64)), "limit of 64"),
        (b'{"model": ' + b"[" * 100_000, "limit of 64"),
        (b'{"model": ', "JSON"),
        (b"[]", "JSON object"),
    ]:
        view = gateway.send_request(client, body)
        assert view.status == 400
        assert expected_phrase in view.error["message"]
    assert gateway.upstream.request_count == 0


@for_each_client
def test_byte_order_mark_and_lone_surrogate_are_accepted(gateway, client):
    body = build_client_request(client, "chat")
    get_history(body)[-1]["content"] = "😀 \\ud83d \ud83d"
    upstream_body, adjustments = gateway.get_forwarded_request(
        client, b"\xef\xbb\xbf" + json.dumps(body).encode()
    )
    assert upstream_body["messages"][-1]["content"] == "😀 \\ud83d \ufffd"
    assert "surrogate" in adjustments


def test_only_lone_surrogates_are_replaced():
    for fragments in itertools.product(["\ud83d", "\ude00", "\\", "ud83d"], repeat=4):
        text = "".join(fragments)
        body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
        (part,) = DIALECTS["chat"].decode_request(body).messages[0].parts
        assert part.text == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@for_each_client
@pytest.mark.parametrize("depth", [64, 1000, 100_000])
@pytest.mark.parametrize(("start", "end"), [("[", "]"), ('{"a":', "}")])
def test_deep_body_is_rejected_for_its_depth(client, depth, start, end):
    for field in ("messages", "tools", "unknown"):
        body = f'{{"{field}":{start * depth}1{end * depth}}}'.encode()
        with pytest.raises(RequestError, match=r"limits\.depth"):
            DIALECTS[client].decode_request(body)


@for_each_client
def test_body_at_the_depth_limit_is_accepted(client):
    body = build_client_request(client, "m", extra=json.loads("[" * 63 + "]" * 63))
    assert decode_request(client, body).unsupported.ignored == ["extra"]


def test_field_can_be_replaced_between_splitting_and_decoding():
    dialect = DIALECTS["responses"]
    raw = dialect.split_request(rb'{"instructions": "a\ud83d", "input": 7}')
    raw = structs.replace(raw, fields=raw.fields | {"input": Raw(b'"b"')})
    request = dialect.decode_raw_request(raw)
    assert [message.parts[0].text for message in request.messages] == ["a\ufffd", "b"]
    assert [adjustment.field for adjustment in request.adjustments] == ["body"]
