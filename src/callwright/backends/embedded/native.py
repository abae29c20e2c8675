"""Initializes llama.cpp's C library, and routes its log to `logging`."""

import ctypes
import logging
import os
from collections import deque
from typing import Any

import llama_cpp

# The bindings are ctypes functions, whose annotations do not describe the pointers they return.
llama: Any = llama_cpp

_GGML_LOG_LEVEL_ERROR = 4
_logger = logging.getLogger("callwright.llama")
_recent_errors: deque[str] = deque(maxlen=3)


class AbortFlag:
    """Aborts a context's forward passes from any thread.

    llama.cpp polls its abort callback at every graph node, where a Python callback would wait for
    the GIL. The callback is therefore C's strlen, on a string that is empty until the flag is set.
    """

    def __init__(self) -> None:
        c_library = ctypes.CDLL("msvcrt" if os.name == "nt" else None)
        self._string = ctypes.create_string_buffer(2)
        self.callback = ctypes.cast(c_library.strlen, llama.ggml_abort_callback)
        self.callback_data = ctypes.addressof(self._string)

    def set_flag(self) -> None:
        self._string[0] = b"1"

    def is_set(self) -> bool:
        return bool(self._string.value)


def pop_logged_errors() -> str:
    """Return the last errors that llama.cpp has logged since the previous call."""
    text = "; ".join(_recent_errors)
    _recent_errors.clear()
    return text or "llama.cpp logged no error"


def _handle_log_line(level: int, text: bytes, _user_data: object) -> None:
    line = text.decode(errors="replace").strip()
    _logger.debug("%s", line)
    if level == _GGML_LOG_LEVEL_ERROR:
        _recent_errors.append(line)


# llama.cpp stores only a pointer to the callback, so this reference keeps it alive.
_log_callback = llama.llama_log_callback(_handle_log_line)
llama.llama_log_set(_log_callback, ctypes.c_void_p())
llama.llama_backend_init()
