"""Prometheus metrics, and their agreement with the log and the headers."""

import itertools
import json
from contextlib import asynccontextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.hosted import HostedBackend
from tests.support import scripts
from tests.support.request_bodies import CHAT_PATH, MESSAGES_PATH, PATHS, build_request_body
from tests.support.server import run_server_thread


def get_samples(server, name):
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = [
        sample
        for family in families
        for sample in family.samples
        if sample.name == f"callwright_{name}"
    ]
    return {
        tuple(value for _, value in sorted(sample.labels.items())): sample.value
        for sample in samples
    }


def test_metrics_count_requests_tokens_and_violations(server, upstream):
    server.post(MESSAGES_PATH, build_request_body("messages", stream=True, unknown_field=1))
    upstream.set_response(calls=[["no_such_tool", "{}"]])
    server.post(CHAT_PATH, build_request_body("chat"))
    server.post(CHAT_PATH, build_request_body("chat", tool_choice="required"))
    server.get("/unknown/path")
    assert get_samples(server, "requests_total") == {
        ("m", MESSAGES_PATH, "200"): 1,
        ("m", CHAT_PATH, "200"): 1,
        ("m", CHAT_PATH, "502"): 1,
        ("", "other", "404"): 1,
    }
    tokens = get_samples(server, "tokens_total")
    assert tokens == {("input", "m"): 200, ("cached", "m"): 0, ("output", "m"): 40}
    violations = get_samples(server, "violations_total")
    assert sorted(outcome for _, _, outcome in violations) == ["delivered", "rejected"]
    assert get_samples(server, "adjusted_total")[("unknown_field", "m")] == 1
    assert get_samples(server, "request_seconds_count")[("m", CHAT_PATH)] == 2
    assert get_samples(server, "first_event_seconds_count") == {("m", MESSAGES_PATH): 1}
    assert get_samples(server, "requests_in_flight") == {(): 1}


def test_client_field_names_are_escaped_and_bounded(server, read_log):
    fields = {"a\r\nset-cookie: é; 世\x1b[31m": 1}
    names = ["".join(letters) + "." * 60 for letters in itertools.product("abcde", repeat=3)]
    response = server.post(
        MESSAGES_PATH, build_request_body("messages") | fields | dict.fromkeys(names[:60], 1)
    )
    header = response.headers["callwright-adjusted"]
    assert r"a\r\nset-cookie: \xe9\x3b \u4e16\x1b[31m" in header
    assert "set-cookie" not in response.headers
    assert len(header) < 3100
    assert header.endswith(" more")
    assert read_log()[0]["adjusted"] == header.split("; ")
    server.post(MESSAGES_PATH, build_request_body("messages") | dict.fromkeys(names[60:120], 1))
    assert len(get_samples(server, "adjusted_total")) == 101
    server.get("/a%0A%7B%22id%22:1%7D%FF")
    assert len(read_log()) == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", PATHS)
def test_chained_server_keeps_the_violation(start_server, upstream, read_log, api, stream):
    upstream.set_response(calls=[], text="")
    with start_server() as inner:
        models = {"m": {"upstream": f"{inner.url}/v1", "upstream_api": api}}
        with run_server_thread(models=models) as outer:
            response = outer.post(
                CHAT_PATH, build_request_body("chat", tool_choice="required", stream=stream)
            )
            assert get_samples(outer, "violations_total") == {("missing_call", "m", "rejected"): 1}
    is_error_event = stream and response.status == 200
    if not is_error_event:
        assert response.status == 502
        assert response.headers["x-should-retry"] == "false"
    assert [line["violation"] for line in read_log()] == ["missing_call"] * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tool_choice", ["auto", "none"])
def test_adjustment_during_generation_is_reported(
    upstream, tmp_path, read_log, stream, tool_choice
):
    detail = "the grammar rejected the model's most likely token"
    adjustment = Adjustment("tools.order", AdjustmentAction.TOKEN_REJECTED, detail)

    class AdjustingBackend(HostedBackend):
        @asynccontextmanager
        async def open_turn(self, request, on_plan=None):
            async def append_adjustment(plan, batches):
                async for events in batches:
                    if adjustment not in plan.adjustments:
                        plan.adjustments.append(adjustment)
                    yield events

            async with super().open_turn(request, on_plan) as stream:
                stream.events = append_adjustment(stream.plan, stream.events)
                yield stream

    with run_server_thread(
        AdjustingBackend(upstream.url), server={"trace": str(tmp_path)}
    ) as server:
        response = server.post(
            CHAT_PATH, build_request_body("chat", stream=stream, tool_choice=tool_choice)
        )
        assert get_samples(server, "adjusted_total") == {("tools", "upstream"): 1}
    if not stream:  # A stream sends its headers before the adjustment is made.
        assert response.headers["callwright-adjusted"] == f"tools.order: {detail}"
    assert read_log()[0]["adjusted"] == [f"tools.order: {detail}"]
    trace = json.loads(next(tmp_path.iterdir()).read_text())
    assert trace["adjusted"] == [f"tools.order: {detail}"]


def test_out_of_range_usage_does_not_fail_a_turn(server, upstream):
    non_streaming_body, _ = scripts.build_chat_response(scripts.ResponseScript(), "m")
    non_streaming_body["usage"] = {"prompt_tokens": 10**400, "completion_tokens": -1}
    upstream.set_response(raw=json.dumps(non_streaming_body).encode())
    assert server.post(CHAT_PATH, build_request_body("chat")).status == 200
