"""Helpers for running an asynchronous server in the background of a synchronous test."""

import asyncio
import contextlib
import socket
import threading
import time

HOST = "127.0.0.1"
RUNNING_LOOPS = set()  # The background event loops that are currently running.


def create_listener():
    """Return a socket that listens on a free loopback port."""
    return socket.create_server((HOST, 0), backlog=2048)


@contextlib.contextmanager
def run_in_background(manager):
    """Enter the async context `manager` on a new thread's event loop, and yield that loop."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run_coroutine(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    try:
        run_coroutine(manager.__aenter__())
        RUNNING_LOOPS.add(loop)
        try:
            yield loop
        finally:
            RUNNING_LOOPS.remove(loop)
            run_coroutine(manager.__aexit__(None, None, None))
    finally:
        run_coroutine(loop.shutdown_asyncgens())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def wait_until(condition, timeout_seconds=5):
    """Poll `condition` and return its first true result. Fail the test on a timeout."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"the condition was still false after {timeout_seconds} s"
        )
        time.sleep(0.005)
    return value
