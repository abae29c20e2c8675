"""The body that an upstream receives for a request in another dialect."""

import json

import pytest

from callwright.dialects import DIALECTS
from callwright.dialects.request_encoder import UpstreamProfile
from callwright.policy import plan_hosted_request
from tests.dialects.offline import build_upstream_body, decode_request
from tests.dialects.samples import FILE_PARTS, IMAGE_PARTS
from tests.dialects.wire import (
    APIS,
    VALID_ARGUMENTS,
    build_allowed_tools_choice,
    build_client_request,
    build_format_fields,
    for_each_converting_route,
    for_each_route,
    for_each_stream_mode,
    get_history,
    get_tool_fields,
)
from tests.support.request_bodies import SCHEMA, TOOL_ARGUMENTS, build_tool_round


@for_each_route
@pytest.mark.parametrize("policy", ["", "strict", "none", "required serial", "tool_1 serial"])
def test_policy_is_encoded_as_a_native_client_sends_it(gateway, client, api, policy):
    upstream_body, _ = gateway.get_forwarded_request(
        client, build_client_request(client, api, policy)
    )
    native = build_client_request(api, api, policy)
    if api == "responses" and client != api:
        native["tools"] = [{"strict": False} | tool for tool in native["tools"]]
    for field in ("tools", "tool_choice", "parallel_tool_calls"):
        assert upstream_body.get(field) == native.get(field)


@pytest.mark.parametrize("client", ["chat", "responses"])
@pytest.mark.parametrize("api", APIS)
def test_allowed_tools_is_forwarded_or_replaced(gateway, client, api):
    body = build_client_request(
        client, api, tool_choice=build_allowed_tools_choice(client, "required", "tool_0")
    )
    upstream_body, adjustments = gateway.get_forwarded_request(client, body)
    if api == "messages":
        assert [tool["name"] for tool in upstream_body["tools"]] == ["tool_0"]
        assert upstream_body["tool_choice"] == {"type": "any"}
        assert "allowed_tools" in adjustments
    else:
        assert upstream_body["tool_choice"] == build_allowed_tools_choice(api, "required", "tool_0")


@for_each_converting_route
def test_response_format_does_not_make_tools_strict(gateway, client, api):
    upstream_body, _ = gateway.get_forwarded_request(
        client, build_client_request(client, api, **build_format_fields(client, SCHEMA))
    )
    ((field, expected),) = build_format_fields(api, SCHEMA).items()
    assert json.loads(json.dumps(upstream_body[field]).replace('"reply"', '"answer"')) == expected
    assert not any(get_tool_fields(tool).get("strict") for tool in upstream_body["tools"])


def test_unsupported_messages_format_becomes_a_system_instruction(gateway):
    schema = {"type": "object", "minProperties": 1}
    upstream_body, adjustments = gateway.get_forwarded_request(
        "chat", build_client_request("chat", "messages", **build_format_fields("chat", schema))
    )
    assert "output_config" not in upstream_body
    assert "minProperties" in upstream_body["system"][-1]["text"]
    assert "response_format: asked for in the system text and checked" in adjustments


def test_strict_support_is_checked_on_the_converted_schema(gateway):
    body = build_client_request("chat", "messages", "strict")
    function = body["tools"][0]["function"]
    function["parameters"] = {"anyOf": [function["parameters"]]}
    upstream_body, adjustments = gateway.get_forwarded_request("chat", body)
    assert "strict" not in upstream_body["tools"][0]
    assert "only checked on tool_0" in adjustments


def test_messages_upstream_receives_at_most_20_strict_tools(gateway):
    upstream_body, adjustments = gateway.get_forwarded_request(
        "chat", build_client_request("chat", "messages", "strict", tools=21)
    )
    assert [tool.get("strict") for tool in upstream_body["tools"]] == [True] * 20 + [None]
    assert "only checked on tool_20" in adjustments


@for_each_converting_route
def test_images_and_files_are_converted(gateway, client, api):
    body = build_client_request(client, api)
    get_history(body)[-1]["content"] = [IMAGE_PARTS[client], FILE_PARTS[client]]
    upstream_body, _ = gateway.get_forwarded_request(client, body)
    assert get_history(upstream_body)[-1]["content"] == [IMAGE_PARTS[api], FILE_PARTS[api]]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_results_with_errors_and_images_precede_user_text(gateway, api):
    body = build_client_request("messages", api, turns=1)
    result = body["messages"][-1]["content"][0]
    result |= {
        "is_error": True,
        "content": [{"type": "text", "text": "no"}, IMAGE_PARTS["messages"]],
    }
    body["messages"][-1]["content"].insert(0, {"type": "text", "text": "Go on."})
    upstream_body, adjustments = gateway.get_forwarded_request("messages", body)
    history = get_history(upstream_body)[3:]
    last_message = history[-1]
    assert "Error: no" in json.dumps(history[0])
    assert "call_h0" in history[0].values()
    assert IMAGE_PARTS[api] in (history[1]["content"] if api == "chat" else history[0]["output"])
    assert last_message["content"] == "Go on."
    assert "is_error" in adjustments


def test_consecutive_items_are_merged_and_results_follow_call_order(gateway):
    first, first_result = build_tool_round("responses", "a", "a")
    second, second_result = build_tool_round("responses", "b", "b")
    body = build_client_request("responses", "chat")
    reasoning = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}
    developer_message = {"role": "developer", "content": "Hurry."}
    assistant_message = {"role": "assistant", "content": "Two."}
    body["input"] += [
        reasoning,
        assistant_message,
        first,
        second,
        developer_message,
        second_result,
        first_result,
    ]
    turn, *later_messages = gateway.get_forwarded_request("responses", body)[0]["messages"][2:]
    assert (turn["reasoning_content"], turn["content"]) == ("hm", "Two.")
    assert [call["id"] for call in turn["tool_calls"]] == ["a", "b"]
    assert [message["content"] for message in later_messages] == ["a", "b", "Hurry."]


def test_unpaired_calls_and_results_are_repaired_and_reported(gateway):
    body = build_client_request("chat", "messages")
    call, result = build_tool_round("chat", "functions.tool_0:0", "ok")
    call["tool_calls"][0]["function"]["arguments"] = '{"truncated'
    body["messages"] += [call, result, call, result | {"tool_call_id": "lost", "content": "stray"}]
    upstream_body, adjustments = gateway.get_forwarded_request("chat", body)
    contents = [message["content"] for message in upstream_body["messages"]]
    _, first, first_result, second, last_message = contents
    assert first[0]["input"] == {"invalid_arguments": '{"truncated'}
    assert (
        first[0]["id"]
        == first_result[0]["tool_use_id"]
        != second[0]["id"]
        == last_message[0]["tool_use_id"]
    )
    assert first[0]["id"].replace("_", "").isalnum()
    assert last_message[-1]["text"] == "stray"
    assert "no result" in adjustments
    assert "no call" in adjustments
    assert "ids replaced" in adjustments


@for_each_stream_mode
def test_long_tool_name_is_replaced_consistently_and_restored(gateway, stream):
    name = "mcp__server__" + "x" * 70
    text = json.dumps(build_client_request("messages", "chat", "tool_0", turns=1))
    body = json.loads(text.replace("tool_0", name))
    upstream_body, _ = gateway.get_forwarded_request("messages", body)
    upstream_name = upstream_body["tools"][0]["function"]["name"]
    assert len(upstream_name) <= 64
    assert json.dumps(upstream_body).count(upstream_name) == 3
    gateway.set_response(calls=[(upstream_name, VALID_ARGUMENTS)])
    assert gateway.send_request("messages", body | {"stream": stream}).calls == [
        (name, TOOL_ARGUMENTS)
    ]


def test_numbers_in_history_keep_their_digits(gateway):
    text = json.dumps(build_client_request("messages", "chat", turns=1)).replace(
        '"limit": 3', '"limit": 1.50e3'
    )
    upstream_body, _ = gateway.get_forwarded_request("messages", text.encode())
    assert "1.50e3" in upstream_body["messages"][2]["tool_calls"][0]["function"]["arguments"]


def test_cache_breakpoints_are_converted_or_dropped(gateway):
    def build_cached_message(**cache_fields):
        return {"role": "user", "content": [{"type": "text", "text": "x", **cache_fields}]}

    anthropic = build_cached_message(cache_control={"type": "ephemeral", "ttl": "1h"})
    openai = build_cached_message(prompt_cache_breakpoint={"mode": "explicit"})
    upstream_body, _ = gateway.get_forwarded_request(
        "chat", build_client_request("chat", "messages", messages=[openai] * 4 + [anthropic])
    )
    cache_controls = [
        block.get("cache_control") for block in upstream_body["messages"][0]["content"]
    ]
    assert cache_controls == [
        None,
        *[{"type": "ephemeral"}] * 3,
        {"type": "ephemeral", "ttl": "1h"},
    ]
    upstream_body, _ = gateway.get_forwarded_request(
        "chat", build_client_request("chat", "responses", messages=[openai])
    )
    assert upstream_body["input"][0]["content"][0]["prompt_cache_breakpoint"] == {
        "mode": "explicit"
    }
    upstream_body, adjustments = gateway.get_forwarded_request(
        "messages", build_client_request("messages", "chat", messages=[anthropic])
    )
    assert upstream_body["messages"][-1]["content"] == "x"
    assert "cache_control: dropped" in adjustments


def test_thinking_config_is_converted(gateway):
    budget = {"type": "enabled", "budget_tokens": 2000}
    upstream_body, adjustments = gateway.get_forwarded_request(
        "messages", build_client_request("messages", "responses", thinking=budget)
    )
    assert upstream_body["reasoning"]["effort"] == "low"
    assert "budget" in adjustments
    body = build_client_request("chat", "messages", reasoning_effort="high", temperature=0.2)
    upstream_body, adjustments = gateway.get_forwarded_request("chat", body)
    assert (upstream_body["thinking"], upstream_body["output_config"]) == (
        {"type": "adaptive", "display": "summarized"},
        {"effort": "high"},
    )
    assert "temperature" not in upstream_body
    assert "temperature: dropped" in adjustments
    upstream_body, adjustments = gateway.get_forwarded_request(
        "chat", body | {"tool_choice": "required"}
    )
    assert "thinking" not in upstream_body
    assert "forced call" in adjustments


@for_each_converting_route
def test_every_dropped_field_is_reported(gateway, client, api):
    body = build_client_request(client, api, novelty=1)
    get_history(body)[-1]["mood"] = "calm"
    get_tool_fields(body["tools"][0])["colour"] = "red"
    body["tools"].append({"type": "web_search"})
    upstream_body, adjustments = gateway.get_forwarded_request(client, body)
    for field in ("novelty", "mood", "colour", "web_search"):
        assert field in adjustments
        assert field not in json.dumps(upstream_body)


def test_openai_receives_no_extension_fields():
    body = build_client_request("chat", "m", turns=1, top_k=5, max_tokens=9)
    body["messages"][2]["reasoning_content"] = "hm"
    branches = [{"properties": {key: {"type": "string"}}} for key in "ab"]
    body["tools"][0]["function"]["parameters"] = {"anyOf": branches}
    request = decode_request("chat", body)
    plan = plan_hosted_request(request, "messages")
    vendor = UpstreamProfile("chat", "m", is_vendor=True)
    upstream_body = DIALECTS["chat"].encode_request(plan.request, vendor, plan.adjustments)
    assert upstream_body.keys() == {"model", "messages", "tools", "max_completion_tokens"}
    assert "reasoning_content" not in upstream_body["messages"][2]
    assert len(plan.adjustments) == 3
    assert upstream_body["tools"][0]["function"]["parameters"]["properties"].keys() == {"a", "b"}


def test_merging_root_alternatives_keeps_every_property():
    definitions = {key: {"properties": {"kind": {"const": key}, key: {}}} for key in "ab"}
    schema = {"oneOf": [{"$ref": f"#/$defs/{key}"} for key in definitions], "$defs": definitions}
    body = build_client_request("chat", "m")
    body["tools"][0]["function"]["parameters"] = schema
    upstream_body = json.loads(build_upstream_body("chat", "messages", json.dumps(body).encode()))
    merged = {"anyOf": [{"const": "a"}, {"const": "b"}]}
    assert upstream_body["tools"][0]["input_schema"]["properties"] == {
        "kind": merged,
        "a": {},
        "b": {},
    }


def test_root_reference_is_inlined_and_stays_strict(gateway):
    body = build_client_request("chat", "responses", "strict")
    definitions = {"$defs": {"A": SCHEMA}}
    body["tools"][0]["function"]["parameters"] = {"$ref": "#/$defs/A", **definitions}
    tool = gateway.get_forwarded_request("chat", body)[0]["tools"][0]
    assert (tool["parameters"], tool["strict"]) == (SCHEMA | definitions, True)


def test_blank_user_message_ends_the_assistant_turn(gateway):
    body = build_client_request("chat", "messages")
    body["messages"] += [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": " "}]
    upstream_body, adjustments = gateway.get_forwarded_request("chat", body)
    assert upstream_body["messages"][-1]["role"] == "user"
    assert "empty message" in adjustments


def test_message_without_content_is_still_a_user_turn(gateway):
    body = build_client_request("messages", "chat")
    body["messages"] += [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": []}]
    assert gateway.get_forwarded_request("messages", body)[0]["messages"][-1] == {
        "role": "user",
        "content": "",
    }
    body = build_client_request("chat", "messages", messages=[{"role": "system", "content": ""}])
    assert (
        gateway.get_forwarded_request("chat", body)[0]["messages"][0]["content"][0]["text"]
        == "[No text]"
    )


def test_unrequested_prefill_is_reported_for_messages(gateway):
    body = build_client_request("chat", "messages")
    body["messages"].append({"role": "assistant", "content": "Once"})
    assert "the assistant's last turn" in gateway.get_forwarded_request("chat", body)[1]
    body["continue_final_message"] = True
    assert "last turn" not in gateway.get_forwarded_request("chat", body)[1]


@pytest.mark.parametrize(("top_k", "expected"), [(-1, None), (0, None), (1, 1)])
def test_disabled_top_k_is_omitted_for_messages(gateway, top_k, expected):
    assert (
        gateway.get_forwarded_request(
            "chat", build_client_request("chat", "messages", top_k=top_k)
        )[0].get("top_k")
        == expected
    )


def test_percent_encoded_image_is_converted_to_base64(gateway):
    image = {"type": "image_url", "image_url": {"url": "data:image/png,%89PNG"}}
    body = build_client_request("chat", "messages", messages=[{"role": "user", "content": [image]}])
    source = gateway.get_forwarded_request("chat", body)[0]["messages"][0]["content"][0]["source"]
    assert source == {"type": "base64", "media_type": "image/png", "data": "iVBORw=="}


def test_object_schema_gets_empty_properties(gateway):
    body = build_client_request("messages", "responses")
    body["tools"][0]["input_schema"] = {"type": "object"}
    upstream_body, adjustments = gateway.get_forwarded_request("messages", body)
    assert upstream_body["tools"][0]["parameters"] == {"type": "object", "properties": {}}
    assert not adjustments


def test_cache_breakpoint_on_a_message_with_only_calls_is_forwarded(gateway):
    body = build_client_request("chat", "messages", turns=1)
    cache_fields = {"type": "ephemeral"}
    body["messages"][2]["cache_control"] = cache_fields
    (call,) = gateway.get_forwarded_request("chat", body)[0]["messages"][1]["content"]
    assert call["cache_control"] == cache_fields


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_unsupported_prefill_is_reported(gateway, api):
    body = build_client_request("messages", api)
    body["messages"].append({"role": "assistant", "content": "Once"})
    assert "the assistant's last turn" in gateway.get_forwarded_request("messages", body)[1]


def test_text_file_is_sent_to_messages_as_text(gateway):
    body = build_client_request("chat", "messages")
    file = {"file_data": "data:text/csv;base64,77u/w6k="}
    body["messages"][-1]["content"] = [{"type": "file", "file": file}]
    source = gateway.get_forwarded_request("chat", body)[0]["messages"][0]["content"][0]["source"]
    assert source == {"type": "text", "media_type": "text/plain", "data": "é"}
    file["file_data"] = "data:text/csv;base64,/w=="
    assert "UTF-8" in gateway.send_request("chat", body).error["message"]


BILLING_LINE = "x-anthropic-billing-header: cch=1f;"


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ([{"type": "text", "text": text} for text in (BILLING_LINE, "Be brief.")], ["Be brief."]),
        (f"{BILLING_LINE}\n\nBe brief.", ["Be brief."]),
        (BILLING_LINE, []),
    ],
)
def test_billing_line_is_removed_unless_relayed(system, expected):
    body = json.dumps(build_client_request("messages", "chat") | {"system": system}).encode()
    upstream_body = json.loads(build_upstream_body("messages", "chat", body))["messages"]
    assert [
        message["content"] for message in upstream_body if message["role"] == "system"
    ] == expected
    assert json.loads(build_upstream_body("messages", "messages", body))["system"] == system
