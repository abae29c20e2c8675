"""Read another process's CPU time and peak memory. Linux only."""

import re
import time
from pathlib import Path


def get_cpu_seconds(pid):
    """Read the process's CPU clock, which has a finer resolution than psutil's ticks."""
    clock_id = (~pid << 3) | 2  # This is what `clock_getcpuclockid(pid)` returns.
    return time.clock_gettime(clock_id)


def get_peak_rss_mb(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
