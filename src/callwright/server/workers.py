"""Worker processes that accept on one socket, and the supervisor process that restarts them."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from callwright.errors import CallwrightError, SetupError
from callwright.server.banner import ModelDescriptions, ReadyCallback
from callwright.server.observability.log import log_event
from callwright.server.signals import get_exit_status, get_stop_signals

# The second argument is a file descriptor that becomes readable when the worker must stop.
type WorkerMain = Callable[[ReadyCallback, int], None]

RESTART_DELAY_SECONDS = 1


def supervise_workers(
    worker_main: WorkerMain, worker_count: int, sock: socket.socket, on_ready: ReadyCallback
) -> None:
    """Run `worker_main` in `worker_count` forked processes until a stop signal arrives."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise SetupError("`workers` requires Linux or macOS. Run several servers instead.")
    with tempfile.TemporaryDirectory(prefix="callwright-metrics-") as metrics_directory:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory
        pool = _WorkerPool(worker_main)
        is_serving = False
        try:
            for signal_number in get_stop_signals():
                signal.signal(signal_number, _raise_stop_signal)
            status_pipes = [pool.start_worker() for _ in range(worker_count)]
            descriptions = [_wait_until_ready(pipe) for pipe in status_pipes]
            is_serving = True
            on_ready(descriptions[-1])
            pool.restart_exited_workers()
        except _StopSignal as stop:
            log_event("stopping", signal=signal.Signals(stop.signal_number).name)
            if not is_serving:
                sys.exit(get_exit_status(stop.signal_number))
        finally:
            sock.close()
            pool.stop_workers()


class _StopSignal(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def _raise_stop_signal(signal_number: int, _: object) -> None:
    raise _StopSignal(signal_number)


@contextlib.contextmanager
def _block_stop_signals() -> Iterator[None]:
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, get_stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class _WorkerPool:
    def __init__(self, worker_main: WorkerMain) -> None:
        self._worker_main = worker_main
        self._workers_by_sentinel: dict[int, BaseProcess] = {}
        # Workers stop at the end of file on this pipe. Only the supervisor keeps the write end
        # open, so they stop even if it is killed.
        self._stop_reader, self._stop_writer = os.pipe()

    def start_worker(self) -> Connection:
        """Return a pipe on which the worker sends its model descriptions or an error message."""
        receiver, sender = multiprocessing.Pipe(duplex=False)
        # A stop signal is deferred until the worker is recorded and has reset its handlers.
        with sender, _block_stop_signals():
            fork_context = multiprocessing.get_context("fork")
            worker = fork_context.Process(target=self._run_worker, args=(sender,))
            worker.start()
            self._workers_by_sentinel[worker.sentinel] = worker
        return receiver

    def restart_exited_workers(self) -> None:
        """This never returns. A stop signal interrupts it with an exception."""
        while True:
            for sentinel in wait(self._workers_by_sentinel):
                assert isinstance(sentinel, int)
                _reap_worker(self._workers_by_sentinel.pop(sentinel))
                time.sleep(RESTART_DELAY_SECONDS)
                try:
                    _wait_until_ready(self.start_worker())
                except SetupError as error:
                    log_event("worker_not_started", message=error.message)

    def stop_workers(self) -> None:
        """Wait for the workers to drain. Ctrl-C is forwarded, and aborts their requests."""
        for signal_number in get_stop_signals():
            is_interrupt = signal_number == signal.SIGINT
            signal.signal(
                signal_number, self._forward_interrupt if is_interrupt else signal.SIG_IGN
            )
        os.close(self._stop_writer)
        for worker in self._workers_by_sentinel.values():
            worker.join()

    def _forward_interrupt(self, *_: object) -> None:
        for worker in self._workers_by_sentinel.values():
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, signal.SIGINT)

    def _run_worker(self, status_pipe: Connection) -> None:
        os.close(self._stop_writer)
        # Leave the terminal's process group, or a Ctrl-C would arrive twice.
        os.setpgid(0, 0)
        for signal_number in get_stop_signals():
            signal.signal(signal_number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, get_stop_signals())
        try:
            self._worker_main(status_pipe.send, self._stop_reader)
        except CallwrightError as error:
            status_pipe.send(error.message)
            sys.exit(1)


def _reap_worker(worker: BaseProcess) -> None:
    # prometheus_client reads PROMETHEUS_MULTIPROC_DIR on import, so it is imported late.
    from prometheus_client.multiprocess import mark_process_dead

    worker.join()
    log_event("worker_ended", pid=worker.pid, exit_code=worker.exitcode)
    # The worker's counters stay in the totals, but its requests are no longer in flight.
    mark_process_dead(worker.pid)  # type: ignore[no-untyped-call]
    worker.close()


def _wait_until_ready(status_pipe: Connection) -> ModelDescriptions:
    """Return a worker's model descriptions, or raise a SetupError if it failed to start."""
    with status_pipe:
        try:
            status: ModelDescriptions | str = status_pipe.recv()
        except EOFError:
            status = "A worker exited during startup."
    if isinstance(status, str):
        raise SetupError(status)
    return status
