"""Incremental matching of stop strings, in content only: never in reasoning or in a call."""

from collections.abc import Sequence

from callwright.errors import RequestError
from callwright.events import Event, TextDelta

_MAX_STOP_STRINGS = 64
_MAX_STOP_STRING_LENGTH = 1024


class StopStringFilter:
    """Passes on the text before the first stop string, however the text is chunked."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        max_length = max(map(len, stop_strings), default=0)
        if len(stop_strings) > _MAX_STOP_STRINGS or max_length > _MAX_STOP_STRING_LENGTH:
            raise RequestError(
                f"`stop` may have up to {_MAX_STOP_STRINGS} stop strings of up to "
                f"{_MAX_STOP_STRING_LENGTH} characters; received {len(stop_strings)}, of which "
                f"the longest has {max_length}.",
                param="stop",
            )
        self.matched_string: str | None = None
        self._stop_strings = [stop for stop in stop_strings if stop]
        self._buffer = ""  # A suffix of the text that is a prefix of a stop string.

    def filter_events(self, events: list[Event], is_last: bool) -> list[Event]:
        """Return the events before any stop string. `is_last` flushes the buffered text."""
        filtered_events: list[Event] = []
        for event in events:
            if type(event) is TextDelta:
                text = self.filter_text(event.text)
                if text:
                    filtered_events.append(TextDelta(text))
                if self.matched_string:
                    return filtered_events
            else:
                if self._buffer:
                    filtered_events.append(TextDelta(self.flush_buffer()))
                filtered_events.append(event)
        if is_last and self._buffer:
            filtered_events.append(TextDelta(self.flush_buffer()))
        return filtered_events

    def filter_text(self, delta: str) -> str:
        """Return the text that is now known to precede any stop string."""
        text = self._buffer + delta
        matches = []
        for stop in self._stop_strings:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            # The match that ends first wins, as it would if each delta were one character.
            _, start, self.matched_string = min(matches)
            self._buffer = ""
            return text[:start]
        buffer_start = self._find_partial_match(text)
        self._buffer = text[buffer_start:]
        return text[:buffer_start]

    def flush_buffer(self) -> str:
        """Return the buffered text, when no more text can complete a stop string."""
        text = self._buffer
        self._buffer = ""
        return text

    def _find_partial_match(self, text: str) -> int:
        """Return the start of the longest suffix that begins a stop string, or `len(text)`."""
        match_start = len(text)
        for stop in self._stop_strings:
            index = text.find(stop[0], max(0, len(text) - len(stop)), match_start)
            while index >= 0 and not stop.startswith(text[index:]):
                index = text.find(stop[0], index + 1, match_start)
            if index >= 0:
                match_start = index
        return match_start
