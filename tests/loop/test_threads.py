"""The background event loop thread."""

import asyncio
import gc
import threading

from callwright.loop.threads import EventLoopThread


def test_close_after_an_interrupted_call_logs_no_exception(caplog):
    """Ctrl-C inside `with ToolLoop` cancels the call, and closes the thread immediately after."""
    is_blocked = threading.Event()
    may_continue = threading.Event()

    async def block_event_loop():
        is_blocked.set()
        may_continue.wait(5)
        await asyncio.Event().wait()

    thread = EventLoopThread("test-loop")
    future = thread.submit_coroutine(block_event_loop)
    assert is_blocked.wait(5)
    [worker] = [each for each in threading.enumerate() if each.name == "test-loop"]
    future.cancel()
    thread.close(timeout=0)
    may_continue.set()
    worker.join(5)
    del future
    gc.collect()
    assert "never retrieved" not in caplog.text
