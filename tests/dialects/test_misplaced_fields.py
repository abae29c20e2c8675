"""A request field that asks for a constraint is applied, forwarded or rejected by name."""

import pytest

from callwright.dialects import DIALECTS
from callwright.dialects.request_encoder import UpstreamProfile
from callwright.errors import RequestError
from callwright.policy import plan_self_hosted_request
from tests.dialects.offline import decode_request
from tests.dialects.wire import (
    APIS,
    build_client_request,
    build_format_fields,
    build_named_choice,
    for_each_client,
    for_each_route,
    for_each_stream_mode,
    get_tool_fields,
)
from tests.support.request_bodies import SCHEMA

ENGINE_FIELDS = {
    "guided_json": SCHEMA,
    "guided_choice": ["a"],
    "guided_regex": "a+",
    "guided_grammar": 'root ::= "a"',
    "structured_outputs": {"choice": ["a"]},
    "grammar": 'root ::= "a"',
    "json_schema": {},
    "regex": "a+",
    "ebnf": 'root ::= "a"',
    "structural_tag": "{}",
}
INVALID_ARGUMENTS = '{"path":7,"limit":3}'


def build_chat_tool(entry=(), **function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}, **dict(entry)}]}


@for_each_route
def test_engine_constraint_is_relayed_or_rejected(gateway, client, api):
    body = build_client_request(client, api, guided_json=SCHEMA)
    view = gateway.send_request(client, body)
    if client == api:
        assert gateway.upstream.last_request.body["guided_json"] == SCHEMA
        assert view.adjusted == "guided_json: forwarded to the upstream, but not validated"
    else:
        assert (view.status, view.error["param"], gateway.upstream.request_count) == (
            400,
            "guided_json",
            0,
        )


@for_each_client
def test_engine_constraint_is_rejected_for_a_self_hosted_model(client):
    for name, value in ENGINE_FIELDS.items():
        for fields in ({name: value}, {"extra_body": {name: value}}):
            with pytest.raises(RequestError, match=name):
                plan_self_hosted_request(
                    decode_request(client, build_client_request(client, "m", **fields))
                )


@for_each_client
def test_field_that_asks_for_no_constraint_is_accepted(client):
    fields = dict.fromkeys(ENGINE_FIELDS) | {"grammar": "", "strict": False}
    fields |= {"response_format": {"type": "text"}, "parallel_tool_calls": True}
    plan = plan_self_hosted_request(
        decode_request(client, build_client_request(client, "m", **fields))
    )
    assert plan.policy.allows_parallel_calls


@pytest.mark.parametrize(
    ("client", "fields", "param"),
    [
        ("responses", build_format_fields("chat", SCHEMA), "response_format"),
        ("messages", build_format_fields("chat", SCHEMA), "response_format"),
        ("chat", build_format_fields("responses", SCHEMA), "text.format"),
        ("responses", build_format_fields("messages", SCHEMA), "output_config.format"),
        ("messages", {"parallel_tool_calls": False}, "parallel_tool_calls"),
        ("chat", {"disable_parallel_tool_use": True}, "disable_parallel_tool_use"),
        ("chat", {"toolChoice": "required"}, "toolChoice"),
        ("responses", {"functions": [{"name": "f"}]}, "functions"),
        ("chat", {"strict": True}, "strict"),
        (
            "messages",
            {"tool_choice": {"type": "auto", "parallel_tool_calls": False}},
            "tool_choice.parallel_tool_calls",
        ),
        (
            "chat",
            {"tool_choice": build_named_choice("chat", "tool_0") | {"parallel_tool_calls": False}},
            "tool_choice.parallel_tool_calls",
        ),
        ("messages", {"tool_choice": {"type": "any", "name": "tool_0"}}, "tool_choice.name"),
        ("chat", build_chat_tool(inputSchema=SCHEMA), "tools[0].function.inputSchema"),
        ("chat", build_chat_tool(input_schema=SCHEMA), "tools[0].function.input_schema"),
        ("chat", build_chat_tool({"parameters": SCHEMA}), "tools[0].parameters"),
        ("chat", build_chat_tool({"strict": True}, strict=False), "tools[0].strict"),
        ("chat", build_chat_tool({"strict": "true"}), "tools[0].strict"),
        ("responses", {"tools": [{"name": "f", "inputSchema": SCHEMA}]}, "tools[0].inputSchema"),
        ("responses", {"tools": [{"name": "f", "format": {"a": 1}}]}, "tools[0].format"),
        (
            "responses",
            {"tools": [{"type": "custom", "name": "f", "input_schema": SCHEMA}]},
            "tools[0].input_schema",
        ),
        (
            "responses",
            {"tools": [{"type": "namespace", "name": "n", "tools": [], "strict": True}]},
            "tools[0].strict",
        ),
        ("messages", {"tools": [{"name": "f", "parameters": SCHEMA}]}, "tools[0].parameters"),
        ("messages", build_chat_tool(parameters=SCHEMA), "tools[0].type"),
        (
            "chat",
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
            "response_format.json_schema.properties",
        ),
        (
            "responses",
            {"text": {"format": build_format_fields("chat", SCHEMA)["response_format"]}},
            "text.format.json_schema",
        ),
        ("responses", {"text": {"type": "json_schema", "schema": SCHEMA}}, "text.schema"),
        ("messages", {"output_config": {"schema": SCHEMA}}, "output_config.schema"),
    ],
)
def test_misplaced_constraint_is_rejected_on_every_route(gateway, client, fields, param):
    for api in APIS:
        view = gateway.send_request(client, build_client_request(client, api) | fields)
        assert (view.status, view.error["param"], gateway.upstream.request_count) == (400, param, 0)
        assert param in view.error["message"]


@for_each_route
@for_each_stream_mode
def test_misplaced_tool_strict_is_enforced(gateway, client, api, stream):
    body = build_client_request(client, api, tools=1, stream=stream)
    if client == "chat":
        body["tools"][0]["strict"] = True
    else:
        key = "input_schema" if client == "messages" else "parameters"
        get_tool_fields(body["tools"][0])[key] = SCHEMA | {"strict": True}
    gateway.set_response(calls=[("tool_0", INVALID_ARGUMENTS)])
    view = gateway.send_request(client, body)
    assert view.error["violation"] == "invalid_arguments"
    assert "strict: misplaced" in view.adjusted
    assert "strict: dropped" not in view.adjusted


@pytest.mark.parametrize("api", APIS)
def test_misplaced_format_strict_is_enforced(gateway, api):
    gateway.set_response(calls=[], text=INVALID_ARGUMENTS)
    chat_format = build_format_fields("chat", SCHEMA, strict=None)["response_format"]
    text_config = build_format_fields("responses", SCHEMA, strict=None)["text"]
    for client, fields in [
        ("chat", {"response_format": chat_format | {"strict": True}}),
        ("chat", {"response_format": {"type": "json_object", "schema": SCHEMA, "strict": True}}),
        ("responses", {"text": text_config | {"strict": True}}),
    ]:
        view = gateway.send_request(client, build_client_request(client, api, **fields))
        assert view.error["violation"] == "invalid_reply"


def test_strict_in_a_schema_does_not_override_the_tool():
    for fields in (
        build_chat_tool(parameters={"strict": True}, strict=False),
        build_chat_tool(parameters={"strict": {"type": "boolean"}}),
    ):
        assert (
            not decode_request("chat", build_client_request("chat", "m") | fields).tools[0].strict
        )


@for_each_route
def test_cache_salt_is_forwarded(gateway, client, api):
    forwarded, adjustments = gateway.get_forwarded_request(
        client, build_client_request(client, api, cache_salt="tenant-a")
    )
    assert forwarded["cache_salt"] == "tenant-a"
    assert "cache_salt" not in adjustments


@for_each_client
def test_cache_salt_must_be_a_non_empty_string(client):
    assert (
        decode_request(client, build_client_request(client, "m", cache_salt="a")).cache_salt == "a"
    )
    for value in ("", 7, ["a"]):
        with pytest.raises(RequestError, match="cache_salt"):
            decode_request(client, build_client_request(client, "m", cache_salt=value))


def test_cache_salt_is_reported_as_dropped_for_a_vendor():
    request = decode_request("messages", build_client_request("messages", "m", cache_salt="a"))
    adjustments = []
    body = DIALECTS["chat"].encode_request(
        request, UpstreamProfile("chat", "m", is_vendor=True), adjustments
    )
    assert "cache_salt" not in body
    assert [(entry.field, entry.action) for entry in adjustments] == [("cache_salt", "dropped")]
