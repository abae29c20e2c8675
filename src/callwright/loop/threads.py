"""Background threads: one that runs an event loop, and a pool that runs plain functions."""

import asyncio
import contextlib
import contextvars
import os
import queue
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, override

from callwright.errors import SetupError
from callwright.model import retrieve_exception

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop


class EventLoopThread:
    """Starts on first use. On close, it cancels its tasks and then awaits `on_close`."""

    def __init__(self, name: str, on_close: Callable[[], Awaitable[None]] | None = None) -> None:
        self._name = name
        self._on_close = on_close
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def submit_coroutine[T](
        self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: Any
    ) -> Future[T]:
        """Schedules `function(*arguments)`. Cancelling the future cancels the task."""
        with self._lock:
            if self._is_closed:
                raise SetupError("This ToolLoop is closed. Create a new one.")
            if self._thread is None:
                self._start_thread()
            elif self._process_id != os.getpid():
                raise SetupError(
                    "This ToolLoop was first used in another process. Create a new one."
                )
            coroutine = self._run_task(function, arguments)
            return asyncio.run_coroutine_threadsafe(coroutine, self._event_loop)

    def close(self, timeout: float | None = None) -> None:
        """Waits up to `timeout` seconds for the thread to exit."""
        with self._lock:
            was_closed = self._is_closed
            self._is_closed = True
        if was_closed or self._thread is None or self._process_id != os.getpid():
            return
        self._event_loop.call_soon_threadsafe(self._stop_requested.set)
        if not self.is_current_thread:  # A finalizer can run on any thread.
            self._thread.join(timeout)

    def _start_thread(self) -> None:
        self._process_id = os.getpid()
        self._event_loop = new_event_loop()
        self._stop_requested = asyncio.Event()
        self._thread = threading.Thread(target=self._run_event_loop, name=self._name, daemon=True)
        self._thread.start()

    def _run_event_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._event_loop) as runner:
            main_task = runner.get_loop().create_task(self._wait_for_close())
            while not main_task.done():
                # asyncio stops the event loop when a task raises one of these. The task's
                # awaiter receives the exception too, so it is enough to resume.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self._event_loop.run_until_complete(main_task)

    async def _run_task[T](
        self, function: Callable[..., Coroutine[Any, Any, T]], arguments: tuple[Any, ...]
    ) -> T:
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        task.add_done_callback(retrieve_exception)  # An interrupted caller never reads it.
        try:
            return await function(*arguments)
        except asyncio.CancelledError:
            if self._stop_requested.is_set():
                raise SetupError("This ToolLoop was closed during the run.") from None
            raise
        finally:
            self._tasks.discard(task)

    async def _wait_for_close(self) -> None:
        await self._stop_requested.wait()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._on_close:
            await self._on_close()


class DaemonThreadPool:
    """An unbounded pool of daemon threads.

    A ThreadPoolExecutor joins its threads at exit, so a function that hangs would prevent the
    process from exiting.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._is_closed = False
        self._idle_workers: list[_WorkerThread] = []

    def submit_function[T](self, function: Callable[[], T]) -> Future[T]:
        """Runs `function` on an idle or a new thread, with the caller's context variables."""
        worker = self._acquire_worker()
        future: Future[T] = Future()
        context = contextvars.copy_context()

        def run_function() -> None:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(context.run(function))
            except BaseException as error:
                future.set_exception(error)
            self._release_worker(worker)

        worker.callbacks.put(run_function)
        return future

    def close(self) -> None:
        """Stops idle threads now, and each busy thread when its function returns."""
        with self._lock:
            self._is_closed = True
            while self._idle_workers:
                self._idle_workers.pop().callbacks.put(None)

    def _acquire_worker(self) -> "_WorkerThread":
        with self._lock:
            worker = self._idle_workers.pop() if self._idle_workers else None
        if worker is None or not worker.is_alive():  # Threads do not survive a fork.
            worker = _WorkerThread(self._name)
            worker.start()
        return worker

    def _release_worker(self, worker: "_WorkerThread") -> None:
        with self._lock:
            if self._is_closed:
                worker.callbacks.put(None)
            else:
                self._idle_workers.append(worker)


class _WorkerThread(threading.Thread):
    """Runs each function in `callbacks`, until it receives None."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.callbacks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    @override
    def run(self) -> None:
        while callback := self.callbacks.get():
            callback()
            del callback  # An idle thread must not keep the tool and its ToolLoop alive.
