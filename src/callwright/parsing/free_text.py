"""Read free text (text or reasoning) up to a marker, dropping the whitespace around markers."""

from callwright.events import Event, ReasoningDelta, TextDelta
from callwright.parsing.buffer import ParserBuffer, TextReader
from callwright.parsing.patterns import MarkupMatch, MarkupPattern


class FreeTextReader:
    """Emits all of a turn's text, or all of its reasoning, as events of `delta_type`."""

    __slots__ = ("_buffer", "_delta_type", "_pending_whitespace", "has_started")

    def __init__(self, buffer: ParserBuffer, delta_type: type[TextDelta | ReasoningDelta]) -> None:
        self._buffer = buffer
        self._delta_type = delta_type
        self._pending_whitespace: list[str] = []  # It is emitted only if more free text follows.
        self.has_started = False  # Whether any free text has been emitted.

    def add_boundary_whitespace(self, whitespace: str, *, preserves_all: bool) -> None:
        """Buffer the `whitespace` after a marker, unless the whitespace before it is buffered.

        At the start of the free text only indentation is kept, unless `preserves_all` is true.
        """
        if not self.has_started and not preserves_all:
            _, newline, indentation = whitespace.rpartition("\n")
            whitespace = indentation if newline else ""
        self._pending_whitespace = ["".join(self._pending_whitespace) or whitespace]

    def convert_text(self, text: str) -> list[Event]:
        """Return the events for `text`, and buffer its trailing whitespace."""
        stripped = text.rstrip()
        if not stripped:
            if text:
                self._pending_whitespace.append(text)
            return []
        self.has_started = True
        delta_text = "".join(self._pending_whitespace) + stripped
        self._pending_whitespace = [] if stripped is text else [text[len(stripped) :]]
        return [self._delta_type(delta_text)]

    def emit_final_text(self, unread_text: str) -> None:
        """Emit the buffered whitespace and `unread_text` at the end of the output."""
        text = "".join(self._pending_whitespace) + unread_text
        if text:
            self._buffer.events.append(self._delta_type(text))

    def read_until_marker[T](self, markers: MarkupPattern[T]) -> TextReader[MarkupMatch[T]]:
        """Emit free text up to the next match of `markers`, and consume that match."""
        buffer = self._buffer
        delta_type = self._delta_type
        # Most markers share one first character, which is tested without the cost of a loop.
        # If there are no markers, the arbitrary default only causes an unnecessary resume.
        first_character, *other_characters = markers.first_characters or ("<",)

        def handle_chunk(chunk: str) -> list[Event]:
            if first_character in chunk:
                return buffer.resume_reader(chunk)
            if other_characters:
                for character in other_characters:
                    if character in chunk:
                        return buffer.resume_reader(chunk)
            if self._pending_whitespace or not chunk or chunk[-1].isspace():
                return self.convert_text(chunk)
            return [delta_type(chunk)]

        while True:
            text = buffer.text
            start = buffer.position
            match = markers.find_match(text, start)
            buffer.position = match.start() if match else len(text)
            buffer.events += self.convert_text(text[start : buffer.position])
            if not match:
                yield handle_chunk
                continue
            option = markers.options_by_group[match.lastindex]
            if option:
                buffer.position = match.end(option.end_group)
                return option, match
            yield buffer.wait_for_match(markers)
