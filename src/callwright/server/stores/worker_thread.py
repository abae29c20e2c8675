"""One thread for blocking calls, at a fraction of the CPU cost of `run_in_executor`."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

type _Job = tuple[Callable[[], Any], asyncio.Future[Any]]


class WorkerThread:
    """Runs functions in the order of their submission. The first one starts the thread."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_jobs, name=name, daemon=True)
        self._is_stopped = False

    def submit_call[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Cancelling the returned future skips `function` if it has not started."""
        if self._is_stopped:
            raise RuntimeError(f"The thread {self._thread.name!r} has stopped.")
        if self._thread.ident is None:
            self._thread.start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((function, future))
        return future

    def stop_thread(self) -> None:
        """Block until the submitted functions have run."""
        self._is_stopped = True
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            _run_job(*job)
            del job  # Free a large row before waiting for the next job.


def _run_job(function: Callable[[], Any], future: asyncio.Future[Any]) -> None:
    if future.cancelled():
        return
    try:
        result = function()
    except BaseException as error:
        _schedule_completion(future, future.set_exception, error)
    else:
        _schedule_completion(future, future.set_result, result)


def _schedule_completion(
    future: asyncio.Future[Any], complete: Callable[[Any], None], outcome: object
) -> None:
    def complete_future() -> None:
        if not future.cancelled():
            complete(outcome)

    with contextlib.suppress(RuntimeError):  # The event loop has closed.
        future.get_loop().call_soon_threadsafe(complete_future)
