"""Tools that hang, block or exit, and runs that are interrupted."""

import asyncio
import contextlib
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import override

import pytest

from callwright import Function, ToolFailed, ToolLoop
from callwright.backends.hosted import HostedBackend
from callwright.errors import SetupError
from tests.loop.mock_responses import ADD_CALL, ANSWER, set_call_then_answer, set_responses
from tests.support.background import wait_until

WAIT_CALL = ("wait", "{}")


class BlockingTool:
    """Tool implementations that block until `released` is set."""

    def __init__(self):
        self.started = threading.Event()
        self.released = threading.Event()
        self.has_finished = False

    def block_thread(self):
        self.started.set()
        self.released.wait(10)
        self.has_finished = True
        return "finished"

    def block_generator(self):
        yield self.block_thread()

    async def block_event_loop(self):
        return self.block_thread()

    async def suppress_cancellation(self):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(10)
        await asyncio.sleep(10)
        self.has_finished = True


@pytest.fixture
def blocking_tool():
    tool = BlockingTool()
    yield tool
    tool.released.set()


def get_result_texts(error):
    return [result.content[0].text for result in error.transcript[-1].parts]


@pytest.mark.parametrize("method", ["block_thread", "block_generator", "suppress_cancellation"])
def test_tool_timeout_ends_run(upstream, run_loop, add, blocking_tool, method):
    set_call_then_answer(upstream, WAIT_CALL, ADD_CALL)
    with pytest.raises(ToolFailed, match=r"'wait' timed out.*tool_timeout=0.05") as raised:
        run_loop([add, Function(getattr(blocking_tool, method), name="wait")], tool_timeout=0.05)
    assert not blocking_tool.has_finished
    assert isinstance(raised.value.calls[0].error, TimeoutError)
    timed_out, skipped = get_result_texts(raised.value)
    assert "may have taken effect" in timed_out
    assert "not run" in skipped


@pytest.mark.parametrize("is_async", [False, True])
def test_timeout_error_raised_by_tool_is_not_reported_as_tool_timeout(upstream, run_loop, is_async):
    def query_database():
        raise TimeoutError("database")

    async def query_database_async():
        query_database()

    set_call_then_answer(upstream, WAIT_CALL)
    tool = Function(query_database_async if is_async else query_database, name="wait")
    with pytest.raises(ToolFailed, match="failed: TimeoutError: database"):
        run_loop([tool], tool_timeout=5)


async def exit_process():
    sys.exit(3)


async def exit_in_child_task():
    await asyncio.gather(exit_process())


@pytest.mark.parametrize("tool_timeout", [None, 5])
@pytest.mark.parametrize("function", [exit_process, exit_in_child_task, lambda: sys.exit(3)])
def test_system_exit_reaches_caller_and_loop_stays_usable(upstream, function, tool_timeout):
    set_call_then_answer(upstream, WAIT_CALL)
    with ToolLoop(
        upstream.url, [Function(function, name="wait")], tool_timeout=tool_timeout
    ) as loop:
        with pytest.raises(SystemExit) as raised:
            loop.run("Go.")
        assert (raised.value.code, raised.value.calls[0].name) == (3, "wait")
        replacement = Function(lambda: asyncio.sleep(0, "ready"), name="wait")
        assert loop.run("Go.", tools=[replacement]).calls[0].result == "ready"


@pytest.mark.parametrize("tool_timeout", [None, 5])
@pytest.mark.parametrize("function", [exit_process, lambda: sys.exit(3)])
async def test_system_exit_reaches_async_caller(upstream, function, tool_timeout):
    set_call_then_answer(upstream, WAIT_CALL)
    async with ToolLoop(upstream.url, [Function(function, name="wait")]) as loop:
        with pytest.raises(SystemExit):
            await loop.arun("Go.", tool_timeout=tool_timeout)


def test_blocking_async_tool_does_not_delay_keyboard_interrupt(upstream, add, blocking_tool):
    async def interrupt_and_block():
        # CPython misses a signal that arrives just as a thread begins to wait for a lock.
        await asyncio.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await blocking_tool.block_event_loop()

    set_call_then_answer(upstream, ADD_CALL, WAIT_CALL)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            pytest.raises(KeyboardInterrupt) as raised,
            ToolLoop(upstream.url, [add, Function(interrupt_and_block, name="wait")]) as loop,
        ):
            loop.run("Go.")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert not blocking_tool.has_finished
    assert [call.result for call in raised.value.calls] == [3, None]
    assert "add, wait" in raised.value.__notes__[0]


def test_blocking_async_tool_does_not_delay_requests_or_plain_tools(upstream, blocking_tool):
    set_call_then_answer(upstream, WAIT_CALL)
    with ToolLoop(upstream.url) as loop, ThreadPoolExecutor() as pool:
        blocked_run = pool.submit(
            loop.run, "Go.", tools=[Function(blocking_tool.block_event_loop, name="wait")]
        )
        assert blocking_tool.started.wait(5)
        quick_tool = Function(lambda: "ready", name="wait")
        assert loop.run("Go.", tools=[quick_tool]).calls[0].result == "ready"
        assert not blocking_tool.has_finished
        blocking_tool.released.set()
        assert blocked_run.result().calls[0].result == "finished"


def test_async_call_that_times_out_before_starting_never_runs(upstream, blocking_tool, executed):
    async def record_call():
        executed.append("ran")

    set_call_then_answer(upstream, WAIT_CALL)
    with ToolLoop(upstream.url, [Function(record_call, name="wait")]) as loop:
        with pytest.raises(ToolFailed, match="timed out"):
            loop.run(
                "Go.",
                tools=[Function(blocking_tool.block_event_loop, name="wait")],
                tool_timeout=0.2,
            )
        assert blocking_tool.started.wait(5)
        with pytest.raises(ToolFailed, match="timed out"):
            loop.run("Go.", tool_timeout=0.02)
        blocking_tool.released.set()
        loop.run("Go.")
    assert executed == ["ran"]


def test_nested_blocking_run_with_async_tool_fails_instead_of_deadlocking(upstream):
    async def run_subtask():
        return loop.run("Again.")

    set_call_then_answer(upstream, WAIT_CALL)
    with (
        ToolLoop(upstream.url, [Function(run_subtask, name="wait")], tool_timeout=5) as loop,
        pytest.raises(ToolFailed, match=r"await loop\.arun"),
    ):
        loop.run("Go.")


def test_iterator_returned_by_async_tool_is_recorded_as_list(upstream, run_loop):
    async def list_rows():
        return iter([1, 2])

    set_call_then_answer(upstream, ("list_rows", "{}"))
    assert run_loop([list_rows]).calls[0].result == [1, 2]


async def test_cancelled_run_records_calls_and_late_result(upstream, add, blocking_tool):
    set_call_then_answer(upstream, ADD_CALL, WAIT_CALL, ADD_CALL)
    async with ToolLoop(
        upstream.url, [add, Function(blocking_tool.block_thread, name="wait")]
    ) as loop:
        with pytest.raises(TimeoutError) as raised:
            async with asyncio.timeout(None) as timeout:
                watcher = asyncio.create_task(asyncio.to_thread(blocking_tool.started.wait, 5))
                watcher.add_done_callback(lambda _: timeout.reschedule(0))
                await loop.arun("Go.")
        cancellation = raised.value.__cause__
        completed, interrupted, skipped = get_result_texts(cancellation)
        assert completed == "3"
        assert "interrupted" in interrupted
        assert "not run" in skipped
        blocking_tool.released.set()
        assert wait_until(lambda: cancellation.calls[1].result) == "finished"


@pytest.mark.parametrize("on_other_thread", [False, True])
async def test_leaving_one_block_does_not_close_overlapping_block(upstream, on_other_thread):
    async def run_twice():
        async with loop:
            return [(await loop.arun("Go.")).answer for _ in range(2)]

    upstream.set_response(calls=(), text="Three.", delay=0.1)
    loop = ToolLoop(upstream.url, model="mock")
    async with loop:
        coroutine = asyncio.to_thread(asyncio.run, run_twice()) if on_other_thread else run_twice()
        task = asyncio.create_task(coroutine)
        await asyncio.to_thread(wait_until, lambda: upstream.request_count)
    assert await task == ["Three.", "Three."]
    with pytest.raises(SetupError, match="closed"):
        loop.run("Go.")


def test_close_during_request_names_cause(upstream):
    upstream.set_response(delay=30)
    with ThreadPoolExecutor() as pool:
        with ToolLoop(upstream.url, model="mock") as loop:
            future = pool.submit(loop.run, "Go.")
            wait_until(lambda: upstream.active_count)
        with pytest.raises(SetupError, match="closed during the run"):
            future.result()


class SlowStartingBackend(HostedBackend):
    def __init__(self, url):
        super().__init__(url, model="mock")
        self.may_start = threading.Event()
        self.events = []

    @override
    async def start(self):
        self.events.append("start")
        await asyncio.to_thread(self.may_start.wait, 5)

    @override
    async def close(self):
        self.events.append("close")
        self.may_start.set()
        await super().close()


@pytest.mark.parametrize("finishes_starting", [False, True])
async def test_cancelled_runs_share_one_model_load(upstream, finishes_starting):
    set_responses(upstream, ANSWER)
    backend = SlowStartingBackend(upstream.url)
    async with ToolLoop(backend) as loop:
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(loop.arun("Go."), 0.02)
        await asyncio.to_thread(wait_until, lambda: backend.events)
        if finishes_starting:
            backend.may_start.set()
            assert (await loop.arun("Go.")).answer == "Three."
    assert backend.events == ["start", "close"]
