"""Runs a tool's function on the right thread or event loop, within `tool_timeout`."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import Any

from callwright.errors import SetupError
from callwright.loop.outcomes import CallMade
from callwright.loop.serialization import collect_items
from callwright.loop.threads import DaemonThreadPool, EventLoopThread
from callwright.model import retrieve_exception

# How long `close` waits for cancelled async tools, which may block their event loop indefinitely.
_CLOSE_TIMEOUT_SECONDS = 0.25


class ToolTimeoutError(TimeoutError):
    """Distinguishes `tool_timeout` from a TimeoutError that the function raised itself."""


class Invocation:
    """A bound function. It stores its own result, which may arrive after the run has ended."""

    def __init__(self, record: CallMade, function: Callable[[], Any]) -> None:
        self.record = record
        self._function = function

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self._function)

    def call_function(self) -> Awaitable[Any] | None:
        """Returns the awaitable to pass to `await_result`, if the function returned one."""
        try:
            result = self._function()
        except StopIteration as error:  # An asyncio future cannot hold this exception.
            raise RuntimeError("the function raised StopIteration") from error
        if inspect.isawaitable(result):
            return result
        self._store_result(result)
        return None

    async def await_result(self, awaitable: Awaitable[Any]) -> None:
        self._store_result(await awaitable)

    def _store_result(self, result: Any) -> None:
        # A generator's body runs when it is iterated, which must count towards the timeout.
        self.record.result = collect_items(result) if isinstance(result, Iterator) else result


class ToolExecutor:
    """Owns the threads on which tools run.

    Async tools of blocking runs share one event loop, because they may share locks and connections
    that are bound to it. It does not send requests, so a tool that blocks it delays none.
    """

    def __init__(self) -> None:
        self._thread_pool = DaemonThreadPool("callwright-tool")
        self._event_loop = EventLoopThread("callwright-async-tool")

    def run_blocking(self, invocation: Invocation, tool_timeout: float | None) -> None:
        """Without a timeout, a plain function runs on the calling thread."""
        deadline = _Deadline(tool_timeout)
        if tool_timeout is None or invocation.is_async:
            awaitable = invocation.call_function()
        else:
            future = self._thread_pool.submit_function(invocation.call_function)
            awaitable = deadline.wait_blocking(future)
        if awaitable is not None:
            self._run_awaitable(invocation, awaitable, deadline)

    async def run_async(self, invocation: Invocation, tool_timeout: float | None) -> None:
        """A plain function runs on a worker thread, and an async one on this event loop."""
        deadline = _Deadline(tool_timeout)
        if invocation.is_async:
            awaitable = invocation.call_function()
        else:
            future = self._thread_pool.submit_function(invocation.call_function)
            awaitable = await deadline.wait_async(asyncio.wrap_future(future))
        if awaitable is not None:
            await deadline.wait_async(invocation.await_result(awaitable))

    def close(self) -> None:
        """Cancels the async tools of blocking runs. Plain functions cannot be stopped."""
        self._thread_pool.close()
        self._event_loop.close(_CLOSE_TIMEOUT_SECONDS)

    def _run_awaitable(
        self, invocation: Invocation, awaitable: Awaitable[Any], deadline: "_Deadline"
    ) -> None:
        # Either the event loop acquires this lock and starts the tool, or this thread acquires it
        # after a timeout or an interruption, and the tool never starts.
        start_lock = threading.Lock()

        async def start_tool() -> None:
            if start_lock.acquire(blocking=False):
                await invocation.await_result(awaitable)

        try:
            if self._event_loop.is_current_thread:  # Waiting here would deadlock.
                raise SetupError(
                    "Inside an async tool, use `await loop.arun(...)` instead of `loop.run(...)`."
                )
            deadline.wait_blocking(self._event_loop.submit_coroutine(start_tool))
        finally:
            if start_lock.acquire(blocking=False) and inspect.iscoroutine(awaitable):
                awaitable.close()  # Avoids the "never awaited" warning.


class _Deadline:
    """Waits for results until `timeout` seconds from now, or indefinitely if it is None."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._start_time = time.monotonic()

    @property
    def _remaining_seconds(self) -> float | None:
        if self._timeout is None:
            return None
        return max(0, self._start_time + self._timeout - time.monotonic())

    def wait_blocking[T](self, future: Future[T]) -> T:
        """Returns the result of `future`, which is cancelled on a timeout or an interruption."""
        try:
            # Unlike `result`, this does not raise a TimeoutError that came from the function.
            future.exception(self._remaining_seconds)
        except TimeoutError:
            raise self._build_error() from None
        finally:
            future.cancel()
        return future.result()

    async def wait_async[T](self, awaitable: Awaitable[T]) -> T:
        if self._timeout is None:
            return await awaitable
        # asyncio.timeout would keep waiting for a tool that suppresses cancellation.
        task = asyncio.create_task(_catch_system_exit(awaitable))
        task.add_done_callback(retrieve_exception)
        try:
            done, _ = await asyncio.wait([task], timeout=self._remaining_seconds)
        finally:
            task.cancel()
        if not done:
            raise self._build_error()
        result = task.result()
        if isinstance(result, SystemExit):
            raise result
        return result

    def _build_error(self) -> ToolTimeoutError:
        return ToolTimeoutError(f"it did not finish within tool_timeout={self._timeout} seconds")


async def _catch_system_exit[T](awaitable: Awaitable[T]) -> T | SystemExit:
    """In a task of its own, SystemExit would stop the event loop instead of reaching the caller."""
    try:
        return await awaitable
    except SystemExit as error:
        return error
