"""The state machine of a turn: reasoning, text and calls, in any order that the format allows."""

from callwright.events import ReasoningDelta, TextDelta, UnfinishedCall
from callwright.formats.description import Block
from callwright.formats.marker_table import FREE_TEXT_STATES, MarkerRule, MarkerType, ParserState
from callwright.parsing.approximate import INSIDE_SENTENCE
from callwright.parsing.buffer import EndOfOutput, ParserBuffer, TextReader
from callwright.parsing.calls import CallReader
from callwright.parsing.free_text import FreeTextReader
from callwright.parsing.marker_patterns import MarkerPatterns
from callwright.parsing.markers import NotACallError
from callwright.parsing.unparsed_calls import LAST_MARKUP_CHARACTERS, TextSegment
from callwright.tools import ToolDefinitions

_CALL_START = MarkerType.CALL_START  # A global lookup is faster than an enum attribute.
_TEXT_STATES = (ParserState.TEXT, ParserState.WRAPPED_TEXT)


class TurnReader:
    """Reads one turn from `buffer`, starting in `state`.

    Every marker leads to a boundary state. Anything else at a boundary leads to a free text state,
    which lasts until the next marker.
    """

    def __init__(
        self,
        buffer: ParserBuffer,
        patterns: MarkerPatterns,
        tools: ToolDefinitions,
        state: ParserState,
    ) -> None:
        self._buffer = buffer
        self._patterns = patterns
        self._tools = tools
        self._state = state
        self._text_state = ParserState.TEXT  # WRAPPED_TEXT once a content block has started.
        self._reasoning_block: Block | None = None  # None if the prompt opened the block.
        self._boundary_whitespace = ""  # The whitespace that follows the last marker.
        # Until the first marker, leading whitespace belongs to the text.
        self._preserves_whitespace = state is not ParserState.REASONING_OPENED
        # The readers are created on first use, because most turns need only one of them.
        self._text: FreeTextReader | None = None
        self._reasoning: FreeTextReader | None = None
        self._calls: CallReader | None = None
        self._has_resolver = False  # If true, earlier free text may have opened a code block.
        self._segment_parts: list[str] = []  # The text since the last marker, up to the checkpoint.
        self._suspect_segments: list[TextSegment] = []  # They may contain an unparsed call.
        if state is ParserState.TEXT:  # The Parser has emitted the first chunk.
            self._get_free_text_reader().has_started = True

    def read_turn(self) -> TextReader[None]:
        buffer = self._buffer
        get_state_pattern = self._patterns.get_state_pattern
        try:
            while True:
                is_in_free_text = self._state in FREE_TEXT_STATES
                if is_in_free_text:
                    pattern = get_state_pattern(self._state, self._reasoning_block)
                    marker_match = yield from self._get_free_text_reader().read_until_marker(
                        pattern
                    )
                    free_text = buffer.get_checkpoint_text(marker_match[1].start())
                    if self._state in _TEXT_STATES:
                        self._segment_parts.append(free_text)
                else:
                    while buffer.position == len(buffer.text):
                        yield None
                    if buffer.text[buffer.position].isspace():
                        self._boundary_whitespace = yield from buffer.read_whitespace()
                    pattern = get_state_pattern(self._state, None)
                    boundary_match = yield from buffer.read_markup(pattern)
                    if boundary_match is None:
                        self._enter_free_text_state()
                        continue
                    marker_match = boundary_match

                rule = marker_match[0].value
                if rule.frame is not None:  # The marker may start a call.
                    calls = self._calls = self._calls or CallReader(
                        buffer, self._patterns, self._tools
                    )
                    try:
                        if rule.type is _CALL_START and not (
                            is_in_free_text and self._may_be_quoted(free_text)
                        ):
                            buffer.set_checkpoint(marker_match[1].start())
                            has_more = yield from calls.read_section(marker_match, False)
                        else:
                            self._has_resolver = True
                            resolver = calls.resolver
                            header = yield from resolver.resolve_marker(
                                marker_match,
                                is_in_free_text=is_in_free_text,
                                follows_call=calls.has_calls,
                            )
                            if isinstance(header, MarkerRule):
                                self._enter_boundary_state(header)
                                continue
                            has_more = yield from calls.read_section(
                                header, resolver.is_in_sentence
                            )
                    except NotACallError as error:
                        self._rewind_call_to_free_text(rule, error.length)
                        continue
                    if not has_more:
                        break
                self._enter_boundary_state(rule)
        except EndOfOutput:
            if self._state in _TEXT_STATES:
                self._segment_parts.append(buffer.get_checkpoint_text())
            self._emit_unread_text()
        if self._segment_parts:
            self._end_segment(is_last=True)
        if self._suspect_segments and not buffer.is_truncated:
            calls = self._calls or CallReader(buffer, self._patterns, self._tools)
            calls.report_unparsed_call(self._suspect_segments)

    def _end_segment(self, *, is_last: bool = False) -> None:
        text = "".join(self._segment_parts)
        self._segment_parts.clear()
        if text.rstrip()[-1:] in LAST_MARKUP_CHARACTERS and self._patterns.reports_unparsed_calls:
            self._suspect_segments.append(TextSegment(text, is_last))

    def _may_be_quoted(self, free_text: str) -> bool:
        """Return False for most markers in free text, which saves creating a MarkerResolver."""
        return (
            self._has_resolver or "`" in free_text or bool(INSIDE_SENTENCE.search(free_text[-2:]))
        )

    def _enter_boundary_state(self, rule: MarkerRule) -> None:
        if self._segment_parts:
            self._end_segment()
        self._preserves_whitespace = False
        self._boundary_whitespace = ""
        if rule.type is MarkerType.REASONING_START:
            self._state = ParserState.REASONING_OPENED
            self._reasoning_block = rule.block
            return
        self._reasoning_block = None
        if rule.type is MarkerType.CONTENT_START:
            self._text_state = ParserState.WRAPPED_TEXT
        # If the turn is a sequence of messages, the text of earlier messages does not count.
        has_text = self._text and self._text.has_started and not self._patterns.fmt.message_start
        if rule.type is not MarkerType.REASONING_END:
            self._state = ParserState.AFTER_TEXT if has_text else ParserState.BEFORE_TEXT
        elif has_text:
            self._state = ParserState.REASONING_CLOSED_AFTER_TEXT
        else:
            self._state = ParserState.REASONING_CLOSED

    def _enter_free_text_state(self) -> None:
        if self._state in FREE_TEXT_STATES:
            return
        self._buffer.set_checkpoint(
            self._buffer.position
        )  # A marker may need the free text before it.
        if self._state is ParserState.REASONING_OPENED:
            self._state = ParserState.REASONING
        else:
            self._state = self._text_state
        if self._boundary_whitespace:
            self._get_free_text_reader().add_boundary_whitespace(
                self._boundary_whitespace, preserves_all=self._preserves_whitespace
            )

    def _get_free_text_reader(self) -> FreeTextReader:
        """Return the reader for the current free text state."""
        if self._state is ParserState.REASONING:
            if self._reasoning is None:
                self._reasoning = FreeTextReader(self._buffer, ReasoningDelta)
            return self._reasoning
        if self._text is None:
            self._text = FreeTextReader(self._buffer, TextDelta)
        return self._text

    def _rewind_call_to_free_text(self, rule: MarkerRule, length: int) -> None:
        """Rewind to the call's start, and emit `length` characters so that they cannot match."""
        buffer = self._buffer
        buffer.rewind_to_checkpoint()
        if rule.type is MarkerType.POSSIBLE_CALL_START and self._state not in FREE_TEXT_STATES:
            self._enter_free_text_state()  # A marker of the free text state may start here.
            return
        self._enter_free_text_state()
        text = buffer.text[buffer.position : buffer.position + length]
        buffer.position += length
        buffer.events += self._get_free_text_reader().convert_text(text)

    def _emit_unread_text(self) -> None:
        """At the end of the output, resolve the buffered whitespace and any partial marker."""
        buffer = self._buffer
        unread_text = buffer.text[buffer.position :]
        is_in_free_text = self._state in FREE_TEXT_STATES
        if not unread_text:
            if is_in_free_text:
                self._get_free_text_reader().emit_final_text("")
            return
        # Complete free text may end by quoting a call's marker.
        accepts_lone_marker = buffer.is_truncated or not is_in_free_text
        if self._patterns.is_unfinished_call(unread_text, accepts_lone_marker=accepts_lone_marker):
            buffer.events.append(UnfinishedCall(unread_text))
        elif not self._patterns.is_final_marker(unread_text):
            self._enter_free_text_state()
            self._get_free_text_reader().emit_final_text(unread_text)
            if self._state in _TEXT_STATES:
                self._segment_parts.append(unread_text)
