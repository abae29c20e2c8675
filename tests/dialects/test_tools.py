"""Custom, namespaced and deferred tools, and tools that the history adds or removes."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import override

import pytest

from callwright.backends.hosted import HostedBackend
from callwright.model import Model
from tests.dialects.offline import decode_request
from tests.dialects.samples import (
    CUSTOM_INPUT,
    CUSTOM_TOOLS,
    GRAMMAR,
    build_custom_call_response,
    build_function,
)
from tests.dialects.wire import (
    APIS,
    VALID_ARGUMENTS,
    build_allowed_tools_choice,
    build_client_request,
    for_each_stream_mode,
    get_history,
)
from tests.support.request_bodies import SCHEMA


@pytest.mark.parametrize("client", CUSTOM_TOOLS)
@pytest.mark.parametrize("api", APIS)
@for_each_stream_mode
def test_custom_tool_is_forwarded_or_wrapped_and_its_input_is_validated(
    gateway, client, api, stream
):
    body = build_client_request(client, api, "required", stream=stream) | {
        "tools": [CUSTOM_TOOLS[client]]
    }
    gateway.set_upstream_json(*build_custom_call_response(api, CUSTOM_INPUT))
    view = gateway.send_request(client, body)
    assert view.calls == [("patch", CUSTOM_INPUT)]
    assert '"custom' in view.http_response.text
    (upstream_tool,) = gateway.upstream.last_request.body["tools"]
    if api == "messages":
        assert GRAMMAR["definition"] in upstream_tool["description"]
        assert "wrapped" in view.adjusted
    else:
        assert upstream_tool == CUSTOM_TOOLS[api]
    gateway.set_upstream_json(*build_custom_call_response(api, "BEGIN only"))
    view = gateway.send_request(client, body)
    assert view.calls == []
    assert "grammar" in view.error["message"]


def test_custom_call_in_history_is_converted(gateway):
    body = build_client_request("chat", "responses") | {"tools": [CUSTOM_TOOLS["chat"]]}
    body["messages"] += [
        build_custom_call_response("chat", CUSTOM_INPUT)[0]["choices"][0]["message"],
        {"role": "tool", "tool_call_id": "c1", "content": "done"},
    ]
    assert gateway.get_forwarded_request("chat", body)[0]["input"][-2:] == [
        {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": CUSTOM_INPUT},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "done"},
    ]
    upstream_body, _ = gateway.get_forwarded_request("chat", body | {"model": "messages"})
    assert upstream_body["messages"][1]["content"][0]["input"] == {"input": CUSTOM_INPUT}


@pytest.mark.parametrize("api", ["chat", "messages"])
@for_each_stream_mode
def test_namespace_is_flattened_and_restored(gateway, api, stream):
    members = [build_function("read")]
    namespaces = [{"type": "namespace", "name": name, "tools": members} for name in ("fs", "db")]
    body = build_client_request("responses", api, "required", stream=stream) | {"tools": []}
    body["input"].insert(0, {"type": "additional_tools", "role": "developer", "tools": namespaces})
    gateway.set_response(calls=[("db__read", VALID_ARGUMENTS)])
    view = gateway.send_request("responses", body)
    response = view.events[-1]["response"] if stream else view.http_response.json
    (item,) = response["output"]
    assert (item["namespace"], item["name"]) == ("db", "read")
    body["input"] += [
        item,
        {"type": "function_call_output", "call_id": item["call_id"], "output": ""},
    ]
    assert "db__read" in json.dumps(
        get_history(gateway.get_forwarded_request("responses", body)[0])
    )


def test_tools_from_a_client_tool_search_are_callable(gateway):
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    body = build_client_request("responses", "chat", "required") | {"tools": [search]}
    gateway.set_response(calls=[("tool_search", VALID_ARGUMENTS)])
    (item,) = gateway.send_request("responses", body).http_response.json["output"]
    assert (item["type"], item["arguments"]) == ("tool_search_call", json.loads(VALID_ARGUMENTS))
    search_output = {
        "type": "tool_search_output",
        "execution": "client",
        "call_id": item["call_id"],
    }
    body["input"] += [item, search_output | {"tools": [build_function("late", defer_loading=True)]}]
    gateway.set_response(calls=[("late", VALID_ARGUMENTS)])
    assert gateway.send_request("responses", body).calls[0][0] == "late"
    assert "late" in gateway.upstream.last_request.body["messages"][-1]["content"]


def get_tool_visibility(client, body):
    tools = decode_request(client, body).tools
    return {tool.name: not tool.deferred for tool in tools}


def test_responses_history_changes_the_tools():
    def build_update(**tools):
        return {"type": "configuration_update", "tools": tools}

    body = build_client_request("responses", "m")
    body["input"].append(
        build_update(add=[{"definition": build_function("a")}], remove=[{"name": "tool_0"}])
    )
    assert get_tool_visibility("responses", body) == {"tool_1": True, "a": True}
    body["input"].append(
        build_update(replace=[{"reference": {"type": "function", "name": "tool_0"}}])
    )
    assert get_tool_visibility("responses", body) == {"tool_0": True}


def test_messages_history_changes_the_tools():
    body = build_client_request("messages", "m", tools=3, turns=1)
    for tool in body["tools"][1:]:
        tool["defer_loading"] = True
    body["messages"][-1]["content"][0]["content"] = [
        {"type": "tool_reference", "tool_name": "tool_1"}
    ]
    assert get_tool_visibility("messages", body) == {
        "tool_0": True,
        "tool_1": True,
        "tool_2": False,
    }
    added_tool = {"type": "tool_definition", "definition": {"name": "a", "input_schema": SCHEMA}}
    changes = [
        {"type": "tool_addition", "tool": added_tool},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tool_0"}},
    ]
    body["messages"].append({"role": "system", "content": changes})
    body["tools"].append(
        {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    )
    assert get_tool_visibility("messages", body) == {"tool_1": True, "tool_2": True, "a": True}


@pytest.mark.parametrize(
    ("name", "member", "param"),
    [
        ("n" * 257, build_function("f"), "tools[0].name"),
        ("n", {"type": "namespace", "name": "m", "tools": [build_function("f")]}, "tools[0].tools"),
    ],
    ids=["long", "nested"],
)
def test_long_or_nested_namespace_is_rejected(gateway, name, member, param):
    tools = [{"type": "namespace", "name": name, "tools": [member]}]
    view = gateway.send_request(
        "responses", build_client_request("responses", "chat") | {"tools": tools}
    )
    assert (view.status, view.error["param"]) == (400, param)


def test_repeated_name_in_tool_choice_is_resolved_once():
    tools = [{"type": "namespace", "name": name, "tools": [build_function("f")]} for name in "ab"]
    body = build_client_request(
        "responses", "m", tool_choice=build_allowed_tools_choice("responses", "auto", "f", "f")
    )
    request = decode_request("responses", body | {"tools": tools})
    assert request.tool_choice.names == ("a__f", "b__f")


class CountingExecutor(ThreadPoolExecutor):
    submit_count = 0

    @override
    def submit(self, *arguments, **keywords):
        self.submit_count += 1
        return super().submit(*arguments, **keywords)


@pytest.mark.parametrize(("is_strict", "expected_count"), [(False, 0), (True, 2)])
def test_strict_patterns_are_compiled_and_matched_off_the_event_loop(
    upstream, is_strict, expected_count
):
    schema = {"type": "object", "properties": {"a": {"pattern": "a+"}}}
    tool = build_function("tool_0", parameters=schema, strict=is_strict)
    request = decode_request(
        "responses", build_client_request("responses", "m") | {"tools": [tool]}
    )

    async def count_thread_tasks():
        model = Model(HostedBackend(upstream.url, "responses"))
        await model.start()
        executor = CountingExecutor()
        asyncio.get_running_loop().set_default_executor(executor)
        try:
            async with model.stream_turn(request) as stream:
                assert [batch async for batch in stream.events]
            return executor.submit_count
        finally:
            await model.close()

    assert asyncio.run(count_thread_tasks()) == expected_count
