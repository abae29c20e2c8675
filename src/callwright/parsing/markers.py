"""Decide whether a call's marker is quoted, damaged or stray, before its call is read."""

import re

from callwright.events import MalformedCall, Repair
from callwright.formats.description import Frame
from callwright.formats.marker_table import MarkerRule, MarkerType
from callwright.parsing.approximate import INSIDE_SENTENCE, MAX_FAILED_TRIGGERS
from callwright.parsing.buffer import ParserBuffer, TextReader
from callwright.parsing.header_repair import RepairedHeader, RepairedMarker, ToolPredicate
from callwright.parsing.marker_patterns import MarkerPatterns
from callwright.parsing.patterns import MarkupMatch

_FENCE = re.compile(r"^[ \t]*(`{3,})[^`\n]*$", re.MULTILINE)
_QUOTED_CALL_LENGTH = 2048  # The longest call that is recognized as quoted.
_SKIPPED_MARKUP = MarkerRule(MarkerType.CALL_END, "")

type Header = MarkupMatch[MarkerRule] | RepairedHeader


class NotACallError(Exception):
    """The text since the buffer's checkpoint resembles a call but is free text."""

    def __init__(self, length: int = 1) -> None:
        self.length = length  # The number of characters in which no marker may start.


class MarkerResolver:
    """Resolves the markers of one turn, other than an exact call header at a boundary."""

    def __init__(
        self, buffer: ParserBuffer, patterns: MarkerPatterns, is_tool: ToolPredicate
    ) -> None:
        self._buffer = buffer
        self._fmt = patterns.fmt
        self._repairer = patterns.header_repairer
        self._is_tool = is_tool
        self._open_fence = ""  # The fence of the code block that the free text is in.
        self._preceding_text = ""  # The end of the free text before the last marker.
        self._repairs_markup = patterns.repairs_markup
        self._failed_trigger_count = 0
        self.has_reported_call = False  # Whether it has emitted MalformedCall.
        self.is_in_sentence = False  # Whether the last marker is inside a sentence.

    def resolve_marker(
        self, marker: MarkupMatch[MarkerRule], *, is_in_free_text: bool, follows_call: bool
    ) -> TextReader[Header | MarkerRule]:
        """Return the header of the call at `marker`, or the rule of other markup that was consumed.

        Set the checkpoint to the marker. Raise NotACallError if the marker is free text.
        """
        buffer = self._buffer
        option, match = marker
        marker_type = option.value.type
        self._scan_free_text(buffer.get_checkpoint_text(match.start()) if is_in_free_text else "")
        buffer.set_checkpoint(match.start())
        has_budget = self._failed_trigger_count < MAX_FAILED_TRIGGERS
        is_in_sentence = bool(INSIDE_SENTENCE.search(self._preceding_text))
        is_in_code = self._repairs_markup and bool(
            self._open_fence or self._preceding_text.endswith("`")
        )
        is_quoted = is_in_sentence or is_in_code
        if is_quoted and marker_type is MarkerType.POSSIBLE_CALL_START:
            raise NotACallError
        self.is_in_sentence = is_in_sentence and has_budget

        marker_length = buffer.position - match.start()
        buffer.position = match.start()
        if is_in_code:
            yield from self._check_quoted_call()
        if is_quoted:
            self._failed_trigger_count += 1  # The call may be parsed twice.
        elif has_budget and self._repairs_markup and marker_type is not MarkerType.CALL_START:
            window = yield from buffer.read_window()
            is_announced = marker_type is MarkerType.MALFORMED_CALL_START
            resolved = self._repair_marker(window.text, is_in_free_text, follows_call, is_announced)
            if resolved:
                return resolved
            length = self._repairer.measure_unreadable_header(window.text, self._is_tool)
            if length and not is_announced:
                return self._report_malformed(length)
            self._failed_trigger_count += 1
        if marker_type is MarkerType.POSSIBLE_CALL_START:
            raise NotACallError
        buffer.position += marker_length
        return marker

    def read_section_marker(self, frame: Frame) -> TextReader[Header | MarkerRule | None]:
        """Consume damaged markup after a call of `frame`. Return None if there is no repair."""
        if self._failed_trigger_count >= MAX_FAILED_TRIGGERS or not self._repairs_markup:
            return None
        yield from self._buffer.read_whitespace()
        text = (yield from self._buffer.read_window()).text
        repairer = self._repairer
        stray_tag = repairer.match_end_tag(text)
        if stray_tag and stray_tag.rule.markup not in frame.section.close:
            return self._consume_marker(stray_tag)
        header = repairer.repair_next_header(frame, text, self._is_tool)
        if header and not (frame.marker and text.startswith(frame.marker)):
            return self._consume_header(header)
        section_end = repairer.repair_section_end(frame, text)
        if section_end:
            return self._consume_marker(section_end)
        self._failed_trigger_count += 1
        return None

    def _scan_free_text(self, text: str) -> None:
        """Update the quoting state with `text`, the free text since the last marker."""
        self._preceding_text = text[-64:]
        if not text:
            self._open_fence = ""
        elif "```" in text:
            for fence in _FENCE.findall(text):
                if not self._open_fence:
                    self._open_fence = fence
                elif len(fence) >= len(self._open_fence):
                    self._open_fence = ""

    def _check_quoted_call(self) -> TextReader[None]:
        """Raise NotACallError if the call ends inside the code span or the code block."""
        window = yield from self._buffer.read_window(length=_QUOTED_CALL_LENGTH)
        last_tag = re.escape(self._repairer.last_tag)
        closing_quote = r"\s*```" if self._open_fence else "`"
        quote_end = re.search(f"{last_tag}(?={closing_quote})", window.text)
        if quote_end:
            raise NotACallError(quote_end.end())

    def _repair_marker(
        self, text: str, is_in_free_text: bool, follows_call: bool, is_announced: bool
    ) -> Header | MarkerRule | None:
        repairer = self._repairer
        if self._fmt.message_start:
            repaired = repairer.repair_message_header(text, self._is_tool)
            if isinstance(repaired, RepairedMarker):
                return self._consume_marker(repaired)
            return repaired and self._consume_header(repaired)

        end_tag = repairer.match_end_tag(text)
        if end_tag and follows_call and not is_in_free_text:
            return self._consume_marker(end_tag)
        if end_tag and repairer.ends_with_arguments(self._preceding_text):
            is_quoted = re.match(r" ?[\w`'\".,;:!?)]", text[end_tag.end :])
            return None if is_quoted else self._report_malformed(end_tag.end)
        if end_tag:
            return None
        header = repairer.repair_first_header(text, self._is_tool)
        if header:
            return self._consume_header(header)
        # Both outer tags of a call, starting on a line of their own, are not free text.
        marker = self._fmt.frame.marker
        starts_block = self._preceding_text.endswith("\n") and text.startswith(marker + "\n")
        body, last_tag, _ = text.partition(repairer.last_tag)
        if starts_block and last_tag and not is_announced:
            return self._report_malformed(len(body + last_tag))
        return None

    def _report_malformed(self, length: int) -> MarkerRule:
        buffer = self._buffer
        buffer.position += length
        self.has_reported_call = True
        reason = "the call has no readable header"
        buffer.events.append(MalformedCall(buffer.get_checkpoint_text(), reason))
        return _SKIPPED_MARKUP

    def _consume_header(self, header: RepairedHeader) -> RepairedHeader:
        self._consume_text(header.end, header.repairs)
        return header

    def _consume_marker(self, marker: RepairedMarker) -> MarkerRule:
        self._consume_text(marker.end, marker.repairs)
        self._buffer.flush_repairs()
        return marker.rule

    def _consume_text(self, length: int, repairs: tuple[Repair, ...]) -> None:
        self._buffer.position += length
        for repair in repairs:
            self._buffer.report_repair(repair.type, repair.detail)
