"""Quantizes a GGUF file in a child process, because llama_model_quantize has no abort callback."""

import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path

from callwright.backends.embedded.cancellation import CancellationToken
from callwright.errors import SetupError

_PROGRESS_LINE = re.compile(r"\[ *(\d+)/ *\d+\]")
_CHILD_PROGRAM = """
import os, signal, sys
import llama_cpp

if os.name == "posix":  # Exit at the next log line if the parent has been killed.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
llama_cpp.llama_log_set(llama_cpp.llama_log_callback(), None)  # A null callback logs to stderr.
llama_cpp.llama_backend_init()
params = llama_cpp.llama_model_quantize_default_params()
params.ftype = int(sys.argv[3])
sys.exit(llama_cpp.llama_model_quantize(*map(os.fsencode, sys.argv[1:3]), params))
"""


def quantize_file(
    source: Path,
    target: Path,
    file_type: int,
    on_progress: Callable[[int], None],
    cancellation: CancellationToken,
) -> None:
    """Write `source` to `target` as `file_type`. `on_progress` receives the tensor count so far."""
    last_lines: deque[str] = deque(maxlen=2)
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD_PROGRAM, source, target, str(file_type)],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,  # Only this process handles the terminal's Ctrl-C.
    ) as process:
        try:
            with cancellation.register_callback(process.kill):
                for line in process.stderr or ():
                    last_lines.append(line.strip())
                    if match := _PROGRESS_LINE.match(line):
                        on_progress(int(match[1]))
                process.wait()
        finally:
            process.kill()
            process.wait()
    cancellation.raise_if_cancelled()
    if process.returncode:
        raise SetupError(
            f"Cannot quantize the model (exit status {process.returncode}): {'; '.join(last_lines)}"
        )
