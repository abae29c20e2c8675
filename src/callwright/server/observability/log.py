"""The JSON log on standard error. It never contains a prompt, a response or a key."""

import os
import traceback
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec import Struct, json

from callwright.adjustments import Adjustment

MAX_ADJUSTMENT_LENGTH = 200
MAX_ADJUSTMENTS_LENGTH = 3000  # Proxies reject response headers that total over 4 KB.
MAX_FRAME_COUNT = 8
_STDERR_DESCRIPTOR = 2


class RequestRecord(Struct, kw_only=True, omit_defaults=True):
    """The log line of one request. The field names are part of the documented log format."""

    time: datetime
    id: str
    method: str
    path: str
    route: str = "other"
    status: int  # For a stream that fails after its headers are sent, the error's status.
    ms: float = 0
    first_ms: float | None = None  # For a stream, the time to the back end's first event.
    model: str = ""  # The configured name, never text from the client.
    stream: bool = False
    stop: str | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None  # The error's code only, since its message may quote the prompt.
    violation: str | None = None
    retried: Sequence[str] = ()  # The violation or error code of each replaced attempt.
    tolerated: Sequence[str] = ()
    adjusted: Sequence[str] = ()
    bug: list[str] | None = None


def write_entry(entry: object) -> None:
    """Write one line in one system call, so that the lines of several workers do not interleave."""
    try:
        os.write(_STDERR_DESCRIPTOR, json.encode(entry) + b"\n")
    except OSError:  # A full disk must not fail the request.
        return


def log_event(event: str, **fields: object) -> None:
    """Log something that concerns the server itself, not one request."""
    write_entry({"time": datetime.now(UTC), "event": event, **fields})


def summarize_traceback(error: BaseException) -> list[str]:
    """Return the exception's type and last frames. Its message could quote a prompt or a key."""
    frames = traceback.extract_tb(error.__traceback__, -MAX_FRAME_COUNT)
    locations = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
    return [type(error).__name__, *locations]


def format_adjustments(adjustments: Sequence[Adjustment]) -> list[str]:
    """Return `adjustments` as short ASCII strings without semicolons, for a header or the log.

    Escaping is necessary because adjustments quote names that the client chose.
    """
    entries: list[str] = []
    total_length = 0
    for adjustment in adjustments:
        text = str(adjustment)[:MAX_ADJUSTMENT_LENGTH]
        entry = text.encode("unicode_escape").decode().replace(";", r"\x3b")
        total_length += len(entry) + len("; ")
        if total_length > MAX_ADJUSTMENTS_LENGTH:
            return [*entries, f"and {len(adjustments) - len(entries)} more"]
        entries.append(entry)
    return entries
