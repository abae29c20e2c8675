"""Model: the shared start, and validation of streamed and complete turns."""

import asyncio
import contextlib
import gc
from typing import override

import pytest

from callwright.backends.hosted import HostedBackend
from callwright.conversation import Tool, ToolChoice
from callwright.errors import PolicyViolation, SetupError, ViolationType
from callwright.events import CallEnd
from callwright.model import Model, RejectedTurnError
from tests.prompt.conversations import build_message, build_request
from tests.support.background import wait_until

QUESTION = build_message("user", "Read the file.")
TOOLS = [Tool("tool_0", "", {"type": "object"})]


class SlowStartingBackend(HostedBackend):
    """`start` waits for `may_start`, and then raises the next of `errors`, if there is one."""

    def __init__(self, url, errors=()):
        super().__init__(url, model="mock")
        self.start_count = 0
        self.is_starting = asyncio.Event()
        self.may_start = asyncio.Event()
        self._errors = list(errors)

    @override
    async def start(self):
        self.start_count += 1
        self.is_starting.set()
        await self.may_start.wait()
        if self._errors:
            raise self._errors.pop(0)


@pytest.fixture
async def model(upstream):
    model = Model(HostedBackend(upstream.url, model="mock"))
    yield model
    await model.close()


async def cancel_task(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def test_requests_share_a_start_that_survives_cancellation(upstream):
    backend = SlowStartingBackend(upstream.url)
    model = Model(backend)
    first_task = asyncio.create_task(model.generate_turn(build_request(QUESTION, tools=TOOLS)))
    await backend.is_starting.wait()
    await cancel_task(first_task)

    backend.may_start.set()
    await asyncio.gather(model.start(), model.generate_turn(build_request(QUESTION, tools=TOOLS)))
    await model.start()
    await model.close()
    assert backend.start_count == 1


async def test_start_is_retried_after_a_failure(upstream):
    backend = SlowStartingBackend(upstream.url, [SetupError("Not yet.")])
    backend.may_start.set()
    model = Model(backend)
    with pytest.raises(SetupError, match="Not yet"):
        await model.start()
    assert not model.is_started
    await model.start()
    assert model.is_started


async def test_failed_start_without_a_caller_is_not_logged(upstream, caplog):
    backend = SlowStartingBackend(upstream.url, [SetupError("Not yet.")])
    task = asyncio.create_task(Model(backend).start())
    await backend.is_starting.wait()
    await cancel_task(task)
    backend.may_start.set()
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
    del task
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_close_ends_a_start_in_progress_with_an_error(upstream):
    backend = SlowStartingBackend(upstream.url)
    model = Model(backend)
    task = asyncio.create_task(model.start())
    await backend.is_starting.wait()
    await model.close()
    with pytest.raises(SetupError, match="closed while it was starting"):
        await task


async def test_generate_turn_returns_the_validated_turn(upstream, model):
    upstream.set_response(calls=[("tool_0", '{"path":"a"}')], text="Reading.")
    generated = await model.generate_turn(build_request(QUESTION, tools=TOOLS))
    assert generated.turn.text == "Reading."
    assert [call.arguments for call in generated.turn.calls] == ['{"path":"a"}']
    assert generated.plan.callable_tools == TOOLS


async def test_violation_carries_the_rejected_turn(upstream, model):
    upstream.set_response(calls=[], text="No call.")
    with pytest.raises(RejectedTurnError) as raised:
        await model.generate_turn(
            build_request(QUESTION, tools=TOOLS, tool_choice=ToolChoice("required"))
        )
    assert raised.value.violation_type == ViolationType.MISSING_CALL
    assert raised.value.turn.text == "No call."
    assert raised.value.turn.finish.usage.output_tokens == 20


async def test_strict_rejects_a_call_that_plain_auto_tolerates(upstream, model):
    upstream.set_response(calls=[("undeclared", "{}")])
    generated = await model.generate_turn(build_request(QUESTION, tools=TOOLS))
    assert generated.plan.tolerated_violations == [ViolationType.UNKNOWN_TOOL]
    with pytest.raises(RejectedTurnError, match="undeclared"):
        await model.generate_turn(build_request(QUESTION, tools=TOOLS), strict=True)


async def test_stream_finishes_no_call_of_a_rejected_turn(upstream, model):
    upstream.set_response(calls=[("tool_0", "{}")] * 2, event_interval=0.01)
    turn_request = build_request(QUESTION, tools=TOOLS, parallel_tool_calls=False, stream=True)
    events = []
    with pytest.raises(PolicyViolation) as raised:
        async with model.stream_turn(turn_request) as stream:
            async for batch in stream.events:
                events += batch
    assert raised.value.violation_type == ViolationType.PARALLEL_CALLS
    assert not any(type(event) is CallEnd for event in events)


async def test_leaving_the_block_closes_the_upstream_connection(upstream, model):
    upstream.set_response(stall=True, delta_count=8)
    async with model.stream_turn(build_request(QUESTION, tools=TOOLS, stream=True)) as stream:
        await anext(stream.events)
        assert upstream.active_count == 1
    await asyncio.to_thread(wait_until, lambda: upstream.active_count == 0)
