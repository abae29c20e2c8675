"""Cancellation of a model's download, conversion and load from another thread."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from callwright.errors import SetupError


class LoadCancelled(SetupError):
    """The engine was closed during a download, a conversion or a load."""

    def __init__(self) -> None:
        super().__init__("The model was closed before it finished loading.")


class CancellationToken:
    """A flag that long operations poll, with callbacks that interrupt those that cannot poll."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._callbacks: list[Callable[[], None]] = []

    def cancel_operations(self) -> None:
        self.is_cancelled = True
        for callback in self._callbacks.copy():
            callback()

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise LoadCancelled

    @contextmanager
    def register_callback(self, callback: Callable[[], None]) -> Iterator[None]:
        """Call `callback` on the cancelling thread if the token is cancelled within the block."""
        self._callbacks.append(callback)
        try:
            self.raise_if_cancelled()
            yield
        finally:
            self._callbacks.remove(callback)

    def run_detached[T](self, function: Callable[[], T]) -> T:
        """Run blocking network I/O on a thread, which is abandoned if the token is cancelled."""
        wakeup = threading.Event()
        with self.register_callback(wakeup.set):
            future = start_thread(function, "callwright-download")
            future.add_done_callback(lambda _: wakeup.set())
            wakeup.wait()
        self.raise_if_cancelled()
        return future.result()


def start_thread[T](function: Callable[[], T], name: str) -> Future[T]:
    """Run `function` on a daemon thread. Cancelling the returned future has no effect."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, name=name, daemon=True).start()
    return future
