"""Splits an upstream's text into leading reasoning, plain text and possible call markup."""

import re
from collections.abc import Callable, Sequence

from callwright.backends.wrappers.markup_index import (
    MARKER_START,
    RECOVERABLE_FORMATS,
    get_markup_index,
)
from callwright.backends.wrappers.quotations import QuotationTracker
from callwright.conversation import Call, Reasoning, Text, Tool, generate_call_id
from callwright.events import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Event,
    MalformedCall,
    ReasoningDelta,
    Repair,
    RepairType,
    TextDelta,
    Turn,
)
from callwright.jsontext import decode_object

_MAX_HEADER_LENGTH = 400  # The text within which an untagged call must name its tool.
_MAX_QUOTED_MARKERS = 64  # Each one rescans its line, so this limit keeps the total cost linear.
_SENTENCE_CONTINUATION = re.compile(r""" [a-z]|[,.;)'"`]""")
_CONTINUATION_LENGTH = 2
_MAX_TEXT_AFTER_MARKER = 16384  # With more text than this outside its calls, markup stays text.
_WHITESPACE = re.compile(r"\s*")


class TextScanner:
    """Releases text as soon as it cannot be markup, and buffers everything after a call's start.

    Only calls to `tools` are recognized. With `allows_untagged`, a call at the start of the text
    needs no marker.
    """

    def __init__(self, tools: Sequence[Tool], *, allows_untagged: bool) -> None:
        self.events: list[Event] = []  # The output, which the caller consumes.
        self.has_recovered = False  # The output is no longer just the input text.
        self.markup: list[str] = []  # The text since the possible start of a call.
        self._tools = tools
        self._allows_untagged = allows_untagged and bool(tools)
        self._index = get_markup_index()
        self._quotations = QuotationTracker()
        self._quoted_marker_count = 0
        self._is_markup_inline = False  # Other text precedes `markup` on its line.
        self._undecided = ""  # Text whose meaning depends on the next chunk.
        self._leading_whitespace: list[str] = []
        self._reasoning_end_tag = ""  # Set inside the reasoning block.
        self._has_reasoning_text = False
        self._scan_chunk: Callable[[str], None] = self._scan_start

    @property
    def is_buffering(self) -> bool:
        return bool(self._undecided or self.markup or self._leading_whitespace)

    def add_text(self, text: str) -> None:
        text = self._undecided + text
        self._undecided = ""
        self._scan_chunk(text)

    def flush_text(self) -> None:
        """Release all buffered text unchanged."""
        text = "".join([*self._leading_whitespace, *self.markup, self._undecided])
        if text:
            self.events.append(ReasoningDelta(text) if self._reasoning_end_tag else TextDelta(text))
        self._clear_buffers()

    def start_next_text(self) -> None:
        """Release the buffered text, and scan what follows as the start of another text."""
        self.flush_text()
        self._quotations.chunks.append("\n")
        self._reasoning_end_tag = ""
        self._scan_chunk = self._scan_start

    def recover_calls(self, *, reports_malformed: bool = False) -> None:
        """Replace `markup`, which is complete, by its calls. Do nothing if it is not calls.

        With `reports_malformed`, an evident call that cannot be parsed becomes a MalformedCall.
        """
        # The parser is imported on first use, because most upstreams never need it.
        from callwright.backends.wrappers.format_search import find_matching_formats

        text = "".join(self.markup)
        matches = find_matching_formats(
            text, self._tools, formats=RECOVERABLE_FORMATS, max_text_length=_MAX_TEXT_AFTER_MARKER
        )
        if not matches:
            if reports_malformed and self._is_evident_call(text):
                reason = "its syntax or one of its tools is unknown"
                self._replace_markup([MalformedCall(text, reason)])
            return
        turn = matches[0].turn
        if reasoning_length := self._measure_unopened_reasoning(text, turn):
            self.markup = [text[:reasoning_length]]
            self.start_next_text()
            self.add_text(text[reasoning_length:])
            self.recover_calls(reports_malformed=reports_malformed)
        elif not self._is_quotation(text, turn) and not any(map(self._is_definition, turn.calls)):
            self._replace_markup(_convert_turn(turn, matches[0].fmt.name))

    def _replace_markup(self, events: list[Event]) -> None:
        self.events += events
        self.has_recovered = True
        self._clear_buffers()

    def _clear_buffers(self) -> None:
        self._leading_whitespace = []
        self.markup = []
        self._undecided = ""

    def _is_evident_call(self, text: str) -> bool:
        if self._is_markup_inline or not text.startswith(self._index.call_markers):
            return False
        marker = self._index.find_marker(text)
        if marker and _SENTENCE_CONTINUATION.match(text, marker.end()):
            return False
        return any(tool.name in text for tool in self._tools)

    def _measure_unopened_reasoning(self, markup: str, turn: Turn) -> int:
        """Return the length of `markup` through a reasoning end tag that has no start tag, or 0.

        Many templates put the start tag in the prompt. A call before the end tag is then a draft.
        """
        for block in self._index.reasoning_blocks:
            reasoning, end_tag, answer = markup.rpartition(block.close)
            is_unopened = end_tag and answer.strip() and block.open not in reasoning
            if is_unopened and not any(end_tag in call.arguments for call in turn.calls):
                return len(markup) - len(answer)
        return 0

    def _is_quotation(self, markup: str, turn: Turn) -> bool:
        """Return whether a sentence or a quotation encloses a call that `markup` was parsed to."""
        suffix = turn.text
        if suffix.strip() and self._is_markup_inline:
            return True
        quotations = self._quotations
        markup_index = 0
        for part in turn.parts:
            if type(part) is Call and (quotations.is_quoted() or quotations.is_closed_by(suffix)):
                return True
            if type(part) is Text and (text := part.text.strip()):
                if text[0].islower() or text[0] in ",.)":
                    return True
                suffix = suffix[len(part.text) :]
                # The parser drops the whitespace before a call, which can be an indentation.
                markup_index = markup.find(text, markup_index) + len(text)
                whitespace = _WHITESPACE.match(markup, markup_index)
                quotations.chunks += ("\n", text, whitespace[0] if whitespace else "")
        return False

    def _is_definition(self, call: Call) -> bool:
        """Return whether `call` repeats its tool's definition, which resembles a Llama call."""
        arguments = decode_object(call.arguments) or {}
        if arguments.get("type") != "object" or "properties" not in arguments:
            return False
        schema = next(tool.parameters for tool in self._tools if tool.name == call.name)
        declared_properties = schema.get("properties")
        return type(declared_properties) is dict and "properties" not in declared_properties

    def _scan_start(self, text: str) -> None:
        """Scan the start of the text, or what follows the reasoning block."""
        stripped = text.lstrip()
        if len(stripped) < len(text):
            whitespace = text[: len(text) - len(stripped)]
            self._quotations.chunks.append(whitespace)
            if not self.has_recovered:
                self._leading_whitespace.append(whitespace)
        if not stripped or self._match_reasoning_start(stripped):
            return
        is_call: bool | None = False
        if self._allows_untagged:
            is_call = self._index.match_untagged_call(
                stripped[:_MAX_HEADER_LENGTH], {tool.name for tool in self._tools}
            )
        if is_call is None and len(stripped) < _MAX_HEADER_LENGTH:
            self._undecided = stripped
            return
        if is_call and not self._quotations.is_quoted():
            self._is_markup_inline = False
            self._scan_chunk = self.markup.append
        else:
            self._scan_chunk = self._scan_text if self._tools else self._emit_text
        self._scan_chunk(stripped)

    def _match_reasoning_start(self, text: str) -> bool:
        """Consume `text` and return True if it starts, or may start, a reasoning block."""
        if self.has_recovered or text[0] not in self._index.reasoning_start_characters:
            return False
        for block in self._index.reasoning_blocks:
            if text.startswith(block.open):
                self.has_recovered = True
                self.events.append(
                    Repair(RepairType.STRAY_TAG, f"{block.open.strip()} in the text")
                )
                self._leading_whitespace = []
                self._quotations = QuotationTracker()
                self._reasoning_end_tag = block.close
                self._scan_chunk = self._scan_reasoning
                self._scan_reasoning(text[len(block.open) :])
                return True
            if block.open.startswith(text):
                self._undecided = text
                return True
        return False

    def _scan_reasoning(self, text: str) -> None:
        reasoning, end_tag, suffix = text.partition(self._reasoning_end_tag)
        if not end_tag:
            tag_index = text.rfind(self._reasoning_end_tag[0])
            if tag_index >= 0 and self._reasoning_end_tag.startswith(text[tag_index:]):
                reasoning, self._undecided = text[:tag_index], text[tag_index:]
        if not self._has_reasoning_text:
            reasoning = reasoning.lstrip()
        if reasoning:
            self._has_reasoning_text = True
            self.events.append(ReasoningDelta(reasoning))
        if end_tag:
            self._reasoning_end_tag = ""
            self._scan_chunk = self._scan_start
            self._scan_start(suffix)

    def _scan_text(self, text: str) -> None:
        if not MARKER_START.search(text):  # The fast path, for most chunks.
            self._emit_text(text)
            return
        while self._quoted_marker_count < _MAX_QUOTED_MARKERS:
            marker = self._index.find_marker(text)
            start = marker.start() if marker else self._index.find_partial_marker(text)
            self._emit_text(text[:start])
            if not marker or len(text) < marker.end() + _CONTINUATION_LENGTH:
                self._undecided = text[start:]
                return
            self._is_markup_inline = not self._quotations.is_at_line_start()
            is_mention = self._is_markup_inline and _SENTENCE_CONTINUATION.match(text, marker.end())
            if not is_mention and not self._quotations.is_quoted():
                self._scan_chunk = self.markup.append
                self.markup.append(text[start:])
                return
            self._quoted_marker_count += 1
            self._emit_text(marker[0])
            text = text[marker.end() :]
        self._emit_text(text)

    def _emit_text(self, text: str) -> None:
        if not text:
            return
        self._quotations.chunks.append(text)
        if self._leading_whitespace:
            text = "".join(self._leading_whitespace) + text
            self._leading_whitespace = []
        self.events.append(TextDelta(text))


def _convert_turn(turn: Turn, format_name: str) -> list[Event]:
    events: list[Event] = [Repair(RepairType.OTHER_FORMAT, f"a {format_name} call in the text")]
    events += turn.repairs
    for part in turn.parts:
        if type(part) is Call:
            # The id is replaced, because a format's own may be invalid in the client's dialect.
            start = CallStart(generate_call_id(), part.name)
            events += (start, ArgumentsDelta(part.arguments), CallEnd())
        elif type(part) is Reasoning:
            events.append(ReasoningDelta(part.text))
        elif type(part) is Text:
            events.append(TextDelta(part.text))
    return events
