"""Apply the parser's repairs to the bare arguments text that a hosted API returns."""

from callwright.events import ArgumentsDelta, CallEnd, Event, MalformedCall, RepairType
from callwright.limits import DEFAULT_LIMITS, Limits
from callwright.parsing.brace_repair import repair_extra_brace
from callwright.parsing.buffer import CallSyntaxError, EndOfOutput, ParserBuffer, TextReader
from callwright.parsing.json_arguments import CODE_FENCE, JsonArgumentsReader
from callwright.parsing.patterns import MarkupOption, MarkupPattern
from callwright.schema.cursor import create_cursor

_LOOKAHEAD_LENGTH = 256  # A quote that this much whitespace follows closes its string.
_ARGUMENTS_READER = JsonArgumentsReader()
_TRAILING_TOKENS = MarkupPattern(MarkupOption(text, text) for text in ("}", "]", CODE_FENCE))


class ArgumentsRepairer:
    """Converts the arguments text of one call to a JSON object, in any chunking.

    A valid object is returned unchanged, without its surrounding whitespace. Text that ends before
    its last brace is malformed, because it may be truncated.
    """

    def __init__(self, limits: Limits = DEFAULT_LIMITS) -> None:
        self._buffer = ParserBuffer(limits.depth)
        self._buffer.is_streaming = True
        self._buffer.reader = self._read_text()
        self._is_complete = False
        self._malformed_reason = ""
        self._buffer.resume_reader("")

    def feed(self, chunk: str) -> list[Event]:
        """Consume `chunk`, and return an ArgumentsDelta for the text that no repair can change."""
        self._buffer.chunks.append(chunk)
        return self._buffer.handle_chunk(chunk)

    def finish(self) -> list[Event]:
        """Return the last events: deltas, Repair events and CallEnd, or else MalformedCall."""
        buffer = self._buffer
        raw = "".join(buffer.chunks)
        if not raw.strip():
            return [ArgumentsDelta("{}"), CallEnd()]
        events = self.feed(" " * _LOOKAHEAD_LENGTH)  # This ends a final string or `null`.
        buffer.close_reader(is_truncated=False)
        key = buffer.duplicate_key
        if self._malformed_reason or not self._is_complete:
            return [MalformedCall(raw, self._malformed_reason or "the arguments are incomplete")]
        if key is not None:
            return [MalformedCall(raw, f"the arguments have a duplicate key {key[:80]!r}", key)]
        return [*events, *buffer.repairs, CallEnd()]

    def _read_text(self) -> TextReader[None]:
        buffer = self._buffer
        try:
            try:
                yield from self._read_arguments()
            except CallSyntaxError as error:
                self._malformed_reason = str(error)
            while True:
                buffer.position = len(buffer.text)
                yield None
        except EndOfOutput:
            return

    def _read_arguments(self) -> TextReader[None]:
        buffer = self._buffer
        yield from buffer.read_whitespace()
        start = (len(buffer.chunks), len(buffer.text) - buffer.position)
        yield from _ARGUMENTS_READER.read_any_form(buffer)
        has_extra_brace = False
        while True:
            self._is_complete = True
            yield from buffer.read_whitespace()
            self._is_complete = False
            option, _ = yield from buffer.read_markup(_TRAILING_TOKENS, "the end of the arguments")
            if option.value == "]":
                buffer.report_repair(RepairType.BRACKET, "a square bracket ends the call")
            elif option.value == "}" and not has_extra_brace:
                has_extra_brace = True
                any_schema = create_cursor({}, False)
                repair_extra_brace(buffer, start, _ARGUMENTS_READER.literals, any_schema)
