"""The loop against the mock upstream, over real sockets."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import override

import msgspec
import pytest

import callwright
from callwright import Function, ToolError, ToolLoop
from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.hosted import HostedBackend
from callwright.errors import SetupError
from callwright.limits import Limits
from tests.loop.mock_responses import (
    ADD_CALL,
    ANSWER,
    build_calls,
    build_chat_response,
    set_call_then_answer,
    set_responses,
)
from tests.support.background import create_listener, wait_until
from tests.support.request_bodies import PATHS
from tests.support.scripts import SIGNATURE, ResponseScript, build_responses_response
from tests.support.server import run_server_thread


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", PATHS)
def test_next_request_contains_complete_turn_and_result(
    upstream, run_loop, add, api, stream, capfd
):
    set_responses(upstream, build_calls(ADD_CALL, text="Adding now.", reasoning=True), ANSWER)
    outcome = run_loop([add], api=api, stream=stream, system="Be brief.")
    assert (outcome.answer, outcome.rounds, outcome.usage.input_tokens) == ("Three.", 2, 200)
    assert [(call.name, call.arguments, call.result) for call in outcome.calls] == [
        ("add", {"a": 1, "b": 2}, 3)
    ]
    replayed = upstream.last_request.raw.decode()
    assert upstream.last_request.path == PATHS[api]
    assert all(part in replayed for part in ("Be brief.", "Adding now.", "hmm", '"3"'))
    assert replayed.count(outcome.calls[0].id) == 2
    assert api == "chat" or SIGNATURE in replayed
    assert "hmm" not in repr(outcome) + "".join(capfd.readouterr())


@pytest.mark.parametrize("limit", [{"max_rounds": 4}, {"max_calls": 3}])
def test_last_round_uses_tool_choice_none(upstream, run_loop, add, executed, limit):
    set_responses(upstream, build_calls(ADD_CALL))
    with pytest.raises(callwright.ForbiddenCall) as raised:
        run_loop([add], tool_choice=add, **limit)
    named = {"type": "function", "function": {"name": "add"}}
    assert [request.body["tool_choice"] for request in upstream.requests] == [
        named,
        "auto",
        "auto",
        "none",
    ]
    assert len(executed) == len({call.id for call in raised.value.calls}) == 3
    assert [message.role for message in raised.value.transcript] == [
        "user",
        *["assistant", "tool"] * 3,
    ]
    assert raised.value.turn.calls[0].name == "add"


def test_allowed_tools_apply_to_every_round(upstream, run_loop, add):
    set_responses(upstream, build_calls(ADD_CALL), build_calls(("other", "{}")))
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "add"}}]}
    with pytest.raises(callwright.ForbiddenCall, match="other"):
        run_loop(
            [add, Function(lambda: 1, name="other")],
            tool_choice={"type": "allowed_tools", "allowed_tools": allowed},
        )
    assert upstream.last_request.body["tool_choice"]["allowed_tools"]["mode"] == "auto"


INVALID_TURNS = [
    (ANSWER, {"tool_choice": "required"}, "MissingCall"),
    (build_calls(ADD_CALL), {"tool_choice": "none"}, "ForbiddenCall"),
    (build_calls(ADD_CALL, ("exec", "{}")), {}, "ForbiddenCall"),
    (build_calls(ADD_CALL, ADD_CALL), {"parallel_tool_calls": False}, "TooManyCalls"),
    (build_calls(ADD_CALL, ADD_CALL, ADD_CALL), {"max_calls": 2}, "TooManyCalls"),
    (build_calls(ADD_CALL, ("add", '{"a": 1}')), {}, "InvalidCall"),
    (build_calls(ADD_CALL, ("add", '{"a": "1", "b": 2}')), {}, "InvalidCall"),
    (build_calls(ADD_CALL, ("add", '{"a": 1, "b": 2, "c": 3}')), {}, "InvalidCall"),
    (build_calls(ADD_CALL, ("add", '{"a": 1,')), {}, "InvalidCall"),
    (build_calls(ADD_CALL), {"limits": Limits(argument_bytes=8)}, "InvalidCall"),
    (build_chat_response("tool_calls", ("x", ADD_CALL), ("x", ADD_CALL)), {}, "InvalidCall"),
    (build_chat_response("tool_calls", ("", ADD_CALL)), {}, "InvalidCall"),
    (build_chat_response("length", ("x", ADD_CALL)), {}, "CutOff"),
    (build_chat_response("length", content="Thr"), {}, "CutOff"),
    (build_chat_response("stop", refusal="No."), {"tool_choice": "required"}, "Refused"),
    (build_chat_response("content_filter", ("x", ADD_CALL)), {}, "Refused"),
    (ResponseScript(raw=b'{"error": "busy"}', status=429), {}, "RequestFailed"),
    (build_calls(ADD_CALL, disconnect="clean"), {"stream": True}, "RequestFailed"),
]


@pytest.mark.parametrize(("script", "options", "error"), INVALID_TURNS)
def test_invalid_turn_runs_no_call_and_is_not_retried(
    upstream, run_loop, add, executed, script, options, error
):
    set_responses(upstream, script)
    with pytest.raises(getattr(callwright, error)) as raised:
        run_loop([add], **options)
    assert (executed, upstream.request_count, raised.value.calls) == ([], 1, [])
    assert [message.role for message in raised.value.transcript] == ["user"]


def test_explicit_schema_is_validated_without_strict(upstream, run_loop, executed):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}}
    tool = Function(lambda n: executed.append(n), name="take", parameters=schema)
    set_responses(upstream, build_calls(("take", '{"n": 5}')), build_calls(("take", '{"n": 6}')))
    with pytest.raises(callwright.InvalidCall, match="maximum"):
        run_loop([tool])
    assert executed == [5]
    with pytest.raises(callwright.ForbiddenCall):  # A server would deliver it under `auto`.
        set_responses(upstream, build_calls(("exec", "{}")))
        run_loop([tool])


def test_tool_error_is_sent_to_model(upstream, run_loop):
    def find_order():
        raise ToolError("No such order.")

    set_responses(upstream, build_calls(("find_order", "{}")), ANSWER)
    assert isinstance(run_loop([find_order]).calls[0].error, ToolError)
    assert "No such order." in upstream.last_request.body["messages"][-1]["content"]


@pytest.mark.parametrize("body", [lambda: {}["secret"], lambda: next(iter(())), lambda: object()])
def test_tool_exception_leaves_resumable_transcript(upstream, run_loop, add, executed, body):
    set_responses(upstream, build_calls(ADD_CALL, ("fail", "{}"), ADD_CALL), ANSWER)
    with pytest.raises(callwright.ToolFailed, match="'fail'") as raised:
        run_loop([add, Function(body, name="fail")])
    assert (executed, upstream.request_count) == ([(1, 2)], 1)
    assert run_loop([add], [*raised.value.transcript, {"role": "user", "content": "Go on."}]).answer
    first, failed, skipped, _ = (
        message["content"] for message in upstream.last_request.body["messages"][2:]
    )
    assert first == "3"
    assert "failed" in failed
    assert "not run" in skipped
    assert executed == [(1, 2)]
    assert b"secret" not in upstream.last_request.raw


def test_async_tool_inherits_context_variables(upstream, run_loop):
    user = contextvars.ContextVar("user")

    async def get_user():
        await asyncio.sleep(0)
        return user.get()

    user.set("ada")
    set_responses(upstream, build_calls(("get_user", "{}")), ANSWER)
    assert run_loop([get_user]).calls[0].result == "ada"


async def test_run_inside_event_loop_calls_plain_tool_on_calling_thread(upstream):
    async def get_status():
        return await asyncio.sleep(0, "ready")

    get_thread_id = Function(lambda: threading.get_ident(), name="get_thread_id")
    set_responses(upstream, build_calls(("get_thread_id", "{}"), ("get_status", "{}")), ANSWER)
    async with ToolLoop(upstream.url, [get_thread_id, get_status]) as loop:
        assert [call.result for call in loop.run("Go.").calls] == [threading.get_ident(), "ready"]


def test_one_loop_serves_many_threads_and_event_loops(upstream, add):
    set_call_then_answer(upstream, ADD_CALL)
    with ToolLoop(upstream.url, [add]) as loop, ThreadPoolExecutor(4) as pool:
        entry_points = [
            lambda: loop.run("Go."),
            lambda: asyncio.run(loop.arun("Go.", temperature=0)),
        ] * 4
        futures = [pool.submit(entry_point) for entry_point in entry_points]
        assert [len(future.result().calls) for future in futures] == [1] * 8
    assert upstream.last_request.body["model"] == "mock"  # The first listed model.
    with pytest.raises(SetupError, match="closed"):
        loop.run("Go.")


@pytest.mark.parametrize("use_async_block", [False, True])
async def test_task_cancellation_closes_upstream_connection(upstream, use_async_block):
    upstream.set_response(delay=30)
    loop = ToolLoop(upstream.url, model="mock")
    async with contextlib.AsyncExitStack() as stack:
        if use_async_block:
            await stack.enter_async_context(loop)
        else:
            stack.enter_context(loop)
        task = asyncio.create_task(loop.arun("Go."))
        await asyncio.to_thread(wait_until, lambda: upstream.active_count)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: upstream.disconnect_count)


async def test_async_block_sends_requests_from_callers_event_loop(upstream):
    set_responses(upstream, ANSWER)
    initial_threads = set(threading.enumerate())
    async with ToolLoop(upstream.url) as loop:
        assert (await loop.arun("Go.")).answer == "Three."
        new_threads = set(threading.enumerate()) - initial_threads
        assert "callwright-loop" not in {thread.name for thread in new_threads}
        assert (await asyncio.to_thread(asyncio.run, loop.arun("Go."))).answer == "Three."
    with pytest.raises(SetupError, match="closed"):
        await loop.arun("Go.")


def test_garbage_collection_stops_background_threads(upstream, add):
    async def get_time():
        return 12

    def have_threads_exited():
        gc.collect()
        return set(threading.enumerate()) <= initial_threads

    set_call_then_answer(upstream, ADD_CALL, ("get_time", "{}"))
    initial_threads = set(threading.enumerate())
    ToolLoop(upstream.url, [add, get_time], tool_timeout=5).run("Go.")
    wait_until(have_threads_exited)


@pytest.mark.parametrize("api", PATHS)
def test_relay_violation_keeps_error_type(upstream, add, executed, api):
    with (
        run_server_thread(models={"mock": {"upstream": upstream.url}}) as server,
        ToolLoop(server.url, [add], api=api) as loop,
    ):
        for script, options, error in INVALID_TURNS[:9]:
            for stream in (False, True):
                set_responses(upstream, script)
                with pytest.raises(getattr(callwright, error)):
                    loop.run("Go.", stream=stream, **options)
    assert executed == []


@pytest.mark.parametrize("stream", [False, True])
def test_message_phase_is_replayed(upstream, run_loop, add, stream):
    def build_with_phase(script, phase, leading_items=()):
        body, events = build_responses_response(script, "mock")
        body["output"][:0] = leading_items
        raw = b"".join(events) if stream else json.dumps(body, separators=(",", ":")).encode()
        return ResponseScript(
            raw=raw.replace(b'"id":"msg_1",', b'"id":"msg_1","phase":"%b",' % phase)
        )

    commentary = {"type": "message", "phase": "commentary", "content": [{"text": "Nearly there."}]}
    first = build_with_phase(build_calls(ADD_CALL, text="Adding."), b"commentary")
    set_responses(upstream, first, build_with_phase(ANSWER, b"final_answer", [commentary]))
    outcome = run_loop([add], api="responses", stream=stream)
    assert outcome.answer == "Three."
    run_loop(
        [add],
        [*outcome.transcript, {"role": "user", "content": "Thanks."}],
        api="responses",
        stream=stream,
    )
    items = upstream.last_request.body["input"]
    phases = [(item["content"], item["phase"]) for item in items if "phase" in item]
    expected_commentary = [] if stream else [("Nearly there.", "commentary")]
    assert phases == [("Adding.", "commentary"), *expected_commentary, ("Three.", "final_answer")]


@pytest.mark.parametrize("extra", ['"user": "eve"', '"admin": true', '"other": 1'])
def test_open_schema_cannot_set_hidden_parameters(upstream, run_loop, executed, extra):
    def find_orders(user, query, limit=5, admin=False):
        executed.append((user, query, limit, admin))

    schema = {"type": "object", "properties": {"query": {}, "limit": {}}}
    tool = Function(functools.partial(find_orders, user="ada"), parameters=schema)
    valid_call = ("find_orders", '{"query": "q", "limit": 1}')
    set_responses(
        upstream,
        build_calls(valid_call),
        build_calls(valid_call, ("find_orders", f'{{"query": "q", {extra}}}')),
    )
    with pytest.raises(callwright.InvalidCall, match=extra.split('"')[1]):
        run_loop([tool])
    assert executed == [("ada", "q", 1, False)]


def test_unreachable_endpoint_raises_request_failed():
    with create_listener() as sock:
        url = f"http://127.0.0.1:{sock.getsockname()[1]}"
    with ToolLoop(url) as loop, pytest.raises(callwright.RequestFailed, match="Cannot connect"):
        loop.run("Go.")


def test_adjustments_made_during_generation_reach_outcome(upstream):
    class AdjustingBackend(HostedBackend):
        @override
        @contextlib.asynccontextmanager
        async def open_turn(self, request, on_plan=None):
            async def iter_events(stream):
                async for events in stream.events:
                    yield events
                stream.plan.adjustments.append(
                    Adjustment("tools", AdjustmentAction.MASKED, "masked")
                )

            async with super().open_turn(request, on_plan) as stream:
                yield msgspec.structs.replace(stream, events=iter_events(stream))

    set_responses(upstream, ANSWER)
    with ToolLoop(AdjustingBackend(upstream.url)) as loop:
        assert loop.run("Go.").adjusted == ["tools: masked"]


def test_exception_in_post_init_rejects_turn(upstream, run_loop, add, executed):
    @dataclasses.dataclass
    class Order:
        sku: str

        def __post_init__(self):
            raise KeyError(self.sku)

    def place_order(order: Order): ...

    set_responses(upstream, build_calls(ADD_CALL, ("place_order", '{"order": {"sku": "x"}}')))
    with pytest.raises(callwright.InvalidCall, match="/order: KeyError") as raised:
        run_loop([add, place_order])
    assert (executed, len(raised.value.transcript)) == ([], 1)


def test_unserializable_result_is_recorded_as_having_run(upstream, run_loop):
    result = object()
    set_responses(upstream, build_calls(("get_handle", "{}")))
    with pytest.raises(callwright.ToolFailed, match="ran, but") as raised:
        run_loop([Function(lambda: result, name="get_handle")])
    assert raised.value.calls[0].result is result
    assert "ran" in raised.value.transcript[-1].parts[0].content[0].text
