"""Encodes and splits server-sent events, as all three dialects and the engines use them."""

from codecs import BOM_UTF8
from typing import Any

from msgspec.json import encode

from callwright.errors import BackendError


def encode_data_frame(value: Any) -> bytes:
    """Encode `value` as an event that has no name."""
    return b"data: %b\n\n" % encode(value)


def encode_named_frame(event: dict[str, Any]) -> bytes:
    """Encode `event` under the name in its `type` field."""
    # A line break in a relayed type would inject a field into the stream.
    name = str(event.get("type")).partition("\n")[0].partition("\r")[0]
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode(event))


class EventSplitter:
    """Splits a byte stream into the data of its events, each of at most `max_event_bytes`."""

    def __init__(self, max_event_bytes: int) -> None:
        self._max_event_bytes = max_event_bytes
        self._partial_frame = bytearray()
        self._ends_with_return = False  # The last chunk may have ended in the middle of a CRLF.

    def split_chunk(self, chunk: bytes) -> list[bytes]:
        """Add the next `chunk`, and return the data of each event that it completes."""
        if self._ends_with_return or b"\r" in chunk:
            chunk = self._normalize_newlines(chunk)
        partial_frame = self._partial_frame
        if partial_frame:
            search_start = len(partial_frame) - 1
            partial_frame += chunk
            if partial_frame.find(b"\n\n", search_start) < 0:
                self._check_size(len(partial_frame))
                return []
            chunk = bytes(partial_frame)
            partial_frame.clear()
        frames = chunk.split(b"\n\n")
        if len(chunk) > self._max_event_bytes:
            self._check_size(max(map(len, frames)))
        partial_frame += frames.pop()
        return [payload for frame in frames if (payload := _extract_data(frame))]

    def finish_stream(self) -> list[bytes]:
        """Return a last event that no blank line follows, or JSON that replaced the stream."""
        remainder = bytes(self._partial_frame).strip()
        payload = remainder if remainder.startswith(b"{") else _extract_data(remainder)
        return [payload] if payload else []

    def _normalize_newlines(self, chunk: bytes) -> bytes:
        if self._ends_with_return:
            chunk = chunk.removeprefix(b"\n")
        self._ends_with_return = chunk.endswith(b"\r")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _check_size(self, frame_bytes: int) -> None:
        if frame_bytes > self._max_event_bytes:
            limit = f"{self._max_event_bytes} bytes (limits.event_bytes)"
            raise BackendError(f"An upstream event exceeds the limit of {limit}.")


def _extract_data(frame: bytes) -> bytes:
    """Return the joined `data` fields of one event."""
    earlier_lines, _, last_line = frame.rpartition(b"\n")
    if last_line.startswith(b"data: ") and b"data:" not in earlier_lines:
        return last_line[6:]  # The fast path, for a single `data` field.
    lines = frame.removeprefix(BOM_UTF8).split(b"\n")
    return b"\n".join([line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:")])
