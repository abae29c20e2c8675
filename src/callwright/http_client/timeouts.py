"""Timeouts that rarely expire, without the cost of creating and cancelling a timer for each."""

import asyncio

import aiohttp

_MAX_READ_BYTES = 64 * 1024  # A stream yields to other requests after this many bytes.
_MIN_DELAY_SECONDS = 0.001  # uvloop rounds a shorter delay to zero.
_STALL_RESOLUTION = 0.002  # The fraction of `stall_seconds` by which a stall is detected late.


class SharedTimeout:
    """Acts as `asyncio.timeout(seconds)` in a `with` statement, with one timer for all tasks.

    An instance belongs to one event loop, and a task must not nest it.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadlines: dict[asyncio.Task[object], float] = {}  # In ascending order.
        self._cancel_counts: dict[asyncio.Task[object], int] = {}  # Before each task's expiry.
        self._timer_loop: asyncio.AbstractEventLoop | None = None  # Set while a timer is pending.

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        loop = task.get_loop()
        self._deadlines[task] = loop.time() + self._seconds
        if self._timer_loop is not loop:
            self._timer_loop = loop
            loop.call_later(self._seconds, self._cancel_expired_tasks, loop)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        task = asyncio.current_task()
        if task is None or error_type is GeneratorExit:  # The coroutine is being finalized.
            return
        if self._deadlines.pop(task, None) is not None:
            return
        is_only_cancellation = task.uncancel() <= self._cancel_counts.pop(task)
        if is_only_cancellation and error_type is asyncio.CancelledError:
            raise TimeoutError

    def _cancel_expired_tasks(self, loop: asyncio.AbstractEventLoop) -> None:
        for task, deadline in list(self._deadlines.items()):
            delay = deadline - loop.time()
            if delay > _MIN_DELAY_SECONDS:
                loop.call_later(delay, self._cancel_expired_tasks, loop)
                return
            del self._deadlines[task]
            self._cancel_counts[task] = task.cancelling()
            task.cancel()
        self._timer_loop = None


class BodyReader:
    """Reads a response body, and raises TimeoutError after `stall_seconds` without progress."""

    def __init__(self, response: aiohttp.ClientResponse, stall_seconds: float) -> None:
        if response.connection and response.connection.protocol:
            # aiohttp's sock_read timeout would create a timer for every network read.
            response.connection.protocol.read_timeout = None
        self._content = response.content
        self._stall_seconds = stall_seconds
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._is_reading = False
        self._should_yield = False
        self.record_progress()

    def is_progress_stale(self) -> bool:
        """Whether to inspect a chunk for progress. If not, the deadline already allows for it."""
        return self._loop.time() > self._progress_expiry_time

    def record_progress(self) -> None:
        self._progress_expiry_time = self._loop.time() + self._stall_seconds * _STALL_RESOLUTION

    async def read_chunk(self) -> bytes:
        self._is_reading = True
        if self._should_yield:
            await asyncio.sleep(0)
        if self._timer is None:
            self._timer = self._loop.call_later(self._get_remaining_seconds(), self._handle_timer)
        data = await self._content.read(_MAX_READ_BYTES)
        self._is_reading = False
        # After a full chunk more is buffered, so the next read would not suspend.
        self._should_yield = len(data) == _MAX_READ_BYTES
        return data

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _get_remaining_seconds(self) -> float:
        remaining_seconds = self._progress_expiry_time + self._stall_seconds - self._loop.time()
        return max(remaining_seconds, _MIN_DELAY_SECONDS)

    def _handle_timer(self) -> None:
        self._timer = None
        if not self._is_reading:  # The consumer is slow. Its next read starts a new timer.
            return
        remaining_seconds = self._get_remaining_seconds()
        if remaining_seconds > _MIN_DELAY_SECONDS:
            self._timer = self._loop.call_later(remaining_seconds, self._handle_timer)
        else:
            self._content.set_exception(TimeoutError())
