"""Chooses the number of CPU threads for a forward pass."""

import math
import os
from pathlib import Path

_WINDOW_SECONDS = 0.5  # CPU utilization is averaged over this much forward-pass time.
_MAX_BACKOFF_WINDOWS = 16
_MAX_IDLE_CORES = 0.4  # A window with more unused CPU than this counts as contended.


class ThreadCountController:
    """Lowers `thread_count` while other processes use the cores, with exponential backoff.

    llama.cpp's threads spin at a barrier until the slowest arrives, so a thread without a core of
    its own slows a pass far more than omitting that thread would.
    """

    def __init__(self, max_thread_count: int) -> None:
        self.max_thread_count = max_thread_count
        self.thread_count = max_thread_count
        self._wall_seconds = 0.0
        self._cpu_seconds = 0.0
        self._contended_window_count = 0  # Consecutive ones. A single one is ignored as noise.
        self._backoff_window_count = 0  # The windows that remain until all threads are retried.

    def record_pass(self, wall_seconds: float, cpu_seconds: float) -> None:
        self._wall_seconds += wall_seconds
        self._cpu_seconds += cpu_seconds
        if self._wall_seconds >= _WINDOW_SECONDS:
            self._update_thread_count(self._cpu_seconds / self._wall_seconds)
            self._wall_seconds = 0.0
            self._cpu_seconds = 0.0

    def _update_thread_count(self, utilized_cores: float) -> None:
        if self.thread_count < self.max_thread_count:
            self._backoff_window_count -= 1
            if not self._backoff_window_count:
                self.thread_count = self.max_thread_count
        elif utilized_cores < self.max_thread_count - _MAX_IDLE_CORES:
            self._contended_window_count += 1
            if self._contended_window_count > 1:
                self.thread_count = max(1, int(utilized_cores))
                backoff = 2 ** (self._contended_window_count - 1)
                self._backoff_window_count = min(backoff, _MAX_BACKOFF_WINDOWS)
        else:
            self._contended_window_count = 0


def count_physical_cores(sysfs_directory: Path = Path("/sys")) -> int:
    """Count the physical cores within this process's CPU affinity and cgroup quota.

    More threads than that only wait for each other.
    """
    if not hasattr(os, "sched_getaffinity"):
        return max(1, (os.cpu_count() or 2) // 2)

    def read_sysfs_file(name: str, default: str) -> str:
        path = sysfs_directory / name
        return path.read_text() if path.exists() else default

    # The hardware threads of one core report the same siblings.
    sibling_masks = {
        read_sysfs_file(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings", str(cpu))
        for cpu in os.sched_getaffinity(0)
    }
    quota, period = read_sysfs_file("fs/cgroup/cpu.max", "max 1").split()
    if quota == "max":
        return len(sibling_masks)
    return min(len(sibling_masks), math.ceil(int(quota) / int(period)))
