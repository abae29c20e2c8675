"""The input buffer and the output events that all readers of a turn share.

A reader is a generator that yields when it needs more text, so it is written as if the text were
complete. It may yield a fast path: a function that handles simple chunks without resuming the
generator, and passes the first other chunk to `ParserBuffer.resume_reader`.
"""

import contextlib
import re
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, overload

from callwright.events import ArgumentsDelta, Event, Repair, RepairType
from callwright.parsing.patterns import MarkupMatch, MarkupPattern
from callwright.parsing.special_tokens import TokenPlaceholders

type ChunkHandler = Callable[[str], list[Event]]
type TextReader[T] = Generator[ChunkHandler | None, None, T]

_match_whitespace: Callable[[str, int], Any] = re.compile(r"\s*").match
WINDOW_LENGTH = 512  # The characters that a repair may examine.


class Window(NamedTuple):
    """A fixed length of unread text. A decision that depends on it is independent of chunking."""

    text: str
    is_last: bool  # It extends to the end of an output that was not truncated.


class EndOfOutput(Exception):
    """Thrown into the suspended reader when the output ends, and again whenever it yields."""


class CallSyntaxError(Exception):
    """The current call violates its format. The message becomes `MalformedCall.reason`."""


class ParserBuffer:
    """The unread text is `text[position:]`. Readers append to `events` and `arguments`."""

    reader: TextReader[None]
    _pending_pattern: MarkupPattern[Any]
    _pending_offset: int

    def __init__(
        self, max_depth: int, placeholders: TokenPlaceholders | None = None, text: str = ""
    ) -> None:
        self.max_depth = max_depth  # The nesting limit for argument values.
        self.placeholders = placeholders
        self.text = text
        self.position = 0
        self.events: list[Event] = []  # The events of the current chunk.
        self.arguments: list[str] = []  # JSON text that is not in an event yet.
        self.repairs: list[Repair] = []  # Those of the current call.
        self.is_streaming = False  # True after CallStart, when `arguments` may be emitted.
        self.duplicate_key: str | None = None  # A key that the current call repeats.
        self.may_decode_json = True  # False once decoding has failed in the current text.
        self.has_ended = False
        self.is_truncated = False  # Whether the output ended at a token limit.
        self.chunks: list[str] = []  # All text since the chunk that contains the checkpoint.
        self._checkpoint = 0  # An index into the concatenation of `chunks`.
        self.handle_chunk: ChunkHandler = self.resume_reader

    def resume_reader(self, chunk: str) -> list[Event]:
        """Append `chunk`, run the reader until it needs more text, and return the new events."""
        self.text = self.text[self.position :] + chunk
        self.position = 0
        self.may_decode_json = True
        events: list[Event] = []
        self.events = events
        self.handle_chunk = next(self.reader) or self.resume_reader
        if self.is_streaming and self.arguments:
            self.flush_arguments()
        if self.placeholders:
            self.placeholders.restore_events(events)
        return events

    def close_reader(self, is_truncated: bool) -> list[Event]:
        """Signal the end of the output to the reader, and return the last events."""
        self.events = []
        self.has_ended = True
        self.is_truncated = is_truncated
        while self.reader.gi_suspended:  # type: ignore[attr-defined]
            try:  # noqa: SIM105 (contextlib.suppress adds a tenth to the time of a short parse)
                self.reader.throw(EndOfOutput)
            except StopIteration:
                pass
        # The handler references the buffer. Without that cycle, the buffer is freed immediately.
        del self.handle_chunk
        if self.placeholders:
            self.placeholders.restore_events(self.events)
        return self.events

    def flush_arguments(self) -> None:
        """Emit `arguments` as one event, if the call has started."""
        if self.is_streaming:
            text = "".join(self.arguments)
            if text:
                self.events.append(ArgumentsDelta(text))
            self.arguments.clear()

    def report_repair(self, repair_type: RepairType, detail: str) -> None:
        """Record a repair of the current call. It is emitted once, before the call's CallEnd."""
        if self.placeholders:
            detail = self.placeholders.restore_text(detail)
        repair = Repair(repair_type, detail)
        if repair not in self.repairs:
            self.repairs.append(repair)

    def flush_repairs(self) -> None:
        """Emit the recorded repairs."""
        self.events += self.repairs
        self.repairs.clear()

    def set_checkpoint(self, position: int) -> None:
        """Retain the text from `position` onward, for `get_checkpoint_text` and for rewinding."""
        self.chunks = [self.text]
        self._checkpoint = position

    def get_checkpoint_text(self, position: int | None = None) -> str:
        """Return the text from the checkpoint to `position`, by default to the unread text."""
        retained = "".join(self.chunks)
        end = len(retained) - len(self.text) + (self.position if position is None else position)
        return retained[self._checkpoint : end]

    def get_window(self, position: int, length: int = WINDOW_LENGTH) -> Window | None:
        """Return the window that starts at `position`, or None if it needs more text."""
        is_full = len(self.text) > position + length
        if not is_full and not self.has_ended:
            return None
        return Window(self.text[position : position + length], not (is_full or self.is_truncated))

    def read_window(self, offset: int = 0, length: int = WINDOW_LENGTH) -> TextReader[Window]:
        """Return the window that starts `offset` characters after `position`, consuming nothing."""
        while True:
            window = self.get_window(self.position + offset, length)
            if window:
                return window
            with contextlib.suppress(EndOfOutput):
                yield None

    def rewind_to_checkpoint(self) -> None:
        self.arguments.clear()
        self.repairs.clear()
        self.text = "".join(self.chunks)
        self.position = self._checkpoint

    def read_whitespace(self) -> TextReader[str]:
        """Consume and return whitespace. Afterwards `text[position]` is another character."""
        if self.text[self.position : self.position + 1].strip():
            return ""
        segments = []
        while True:
            start = self.position
            self.position = _match_whitespace(self.text, start).end()
            segments.append(self.text[start : self.position])
            if self.position < len(self.text):
                return "".join(segments)
            yield None

    @overload
    def read_markup[T](self, pattern: MarkupPattern[T]) -> TextReader[MarkupMatch[T] | None]: ...

    @overload
    def read_markup[T](
        self, pattern: MarkupPattern[T], expected: str
    ) -> TextReader[MarkupMatch[T]]: ...

    def read_markup[T](
        self, pattern: MarkupPattern[T], expected: str = ""
    ) -> TextReader[MarkupMatch[T] | None]:
        """Consume the option of `pattern` that matches next.

        If none matches, raise CallSyntaxError with the description `expected`, or return None if
        `expected` is empty.
        """
        while True:
            match = pattern.regex.match(self.text, self.position)
            if match:
                option = pattern.options_by_group[match.lastindex]
                if option:
                    self.position = match.end(option.end_group)
                    return option, match
            elif self.position != len(self.text):
                break
            try:
                yield self.wait_for_match(pattern)
            except EndOfOutput:
                match = pattern.regex.match(self.text, self.position)
                if self.is_truncated or not pattern.final_option or not match:
                    raise
                return pattern.final_option, match
        if expected:
            raise CallSyntaxError(f"expected {expected}")
        return None

    def wait_for_match[T](self, pattern: MarkupPattern[T], offset: int = 0) -> ChunkHandler:
        """Return a fast path that buffers chunks while the unread text partially matches `pattern`.

        The match starts `offset` characters after `position`.
        """
        self._pending_pattern = pattern
        self._pending_offset = offset
        self.text = self.text[self.position :]
        self.position = 0
        return self._extend_partial_match

    def _extend_partial_match(self, chunk: str) -> list[Event]:
        text = self.text + chunk
        pattern = self._pending_pattern
        candidate = text[self._pending_offset :] if self._pending_offset else text
        # The set lookup is repeated here to save a method call for most chunks.
        if candidate not in pattern.cached_prefixes and not pattern.is_partial_match(candidate):
            return self.resume_reader(chunk)
        self.text = text
        return []
