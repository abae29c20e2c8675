"""The CPU-time deadline of the validation that the current thread is running."""

import threading
import time


class ValidationDeadline(threading.local):
    """A per-thread deadline, shared with the custom keywords that jsonschema-rs calls.

    A keyword cannot abort a validation, and `not` inverts its failure. It therefore sets
    `is_exceeded`, and the caller discards the validation's result.
    """

    is_exceeded = False
    _end_time = 0.0

    def start_timer(self, timeout_seconds: float) -> None:
        self._end_time = time.thread_time() + timeout_seconds
        self.is_exceeded = False

    def has_time_remaining(self, required_seconds: float = 0.0) -> bool:
        """Return whether `required_seconds` remain. If they do not, set `is_exceeded`."""
        if time.thread_time() + required_seconds > self._end_time:
            self.is_exceeded = True
        return not self.is_exceeded


deadline = ValidationDeadline()
