"""Loads the runtime on a background thread, and owns it until `close` or interpreter exit."""

import atexit
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from callwright.backends.embedded.cancellation import CancellationToken, start_thread

if TYPE_CHECKING:
    from callwright.backends.embedded.runtime import InferenceRuntime


class RuntimeLoader:
    """Starts `load_runtime` immediately. `future` resolves to its result."""

    def __init__(self, load_runtime: Callable[[CancellationToken], "InferenceRuntime"]) -> None:
        self._cancellation = CancellationToken()
        self._process_id = os.getpid()
        self._close_lock = threading.Lock()  # The exit hook may run during another thread's close.
        self.future = start_thread(partial(load_runtime, self._cancellation), "callwright-load")
        # The process segfaults if llama.cpp is still running when its libraries are finalized.
        atexit.register(self.close)

    def has_failed(self) -> bool:
        return self.future.done() and self.future.exception() is not None

    def close(self) -> None:
        """Abort the load or the forward pass in progress, wait for it, and free the model."""
        if os.getpid() != self._process_id:  # A forked child inherits the hook but not the threads.
            return
        self._cancellation.cancel_operations()
        with self._close_lock:
            if self.future.exception() is None:
                self.future.result().close()
        atexit.unregister(self.close)
