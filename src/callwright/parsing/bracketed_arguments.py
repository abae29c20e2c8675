"""Read a call whose arguments are JSON or literals, from the end of its header to its end."""

from callwright.events import RepairType
from callwright.formats.codecs import Envelope, Marked, Python
from callwright.formats.description import Frame
from callwright.formats.marker_table import MarkerTable
from callwright.parsing.arguments import ArgumentsReader, CallContext
from callwright.parsing.brace_repair import repair_missing_brace
from callwright.parsing.buffer import CallSyntaxError, EndOfOutput, ParserBuffer, TextReader
from callwright.parsing.call_ends import CallEndReader, list_end_tags
from callwright.parsing.envelopes import EnvelopeReader
from callwright.parsing.json_arguments import JsonArgumentsReader
from callwright.parsing.json_values import copy_complete_json
from callwright.parsing.literals import LiteralReader
from callwright.parsing.quoted_strings import Syntax, check_call_escapes


def create_bracketed_reader(frame: Frame, table: MarkerTable) -> ArgumentsReader:
    if isinstance(frame.body, Envelope):
        return EnvelopeReader(frame, frame.body, table)
    return BracketedReader(frame, table)


class BracketedReader:
    """Reads arguments that are one bracketed literal, for the codecs Json, Python and Marked."""

    def __init__(self, frame: Frame, table: MarkerTable) -> None:
        codec = frame.body
        end_tags = list_end_tags(frame, table)
        self._opening_bracket = "(" if isinstance(codec, Python) else "{"
        self._is_fence_end_tag = frame.close.strip().startswith("`")
        self._json = None
        if isinstance(codec, Python):
            self._literals = LiteralReader(Syntax.PYTHON, end_tags=end_tags)
        elif isinstance(codec, Marked):
            self._literals = LiteralReader(Syntax.MARKED, codec.quote, end_tags)
        else:
            self._json = JsonArgumentsReader(end_tags)
            self._literals = self._json.literals
        # Only a separator or the end of the section can follow a Python call without an end tag.
        has_call_end = frame.close.strip() or not isinstance(codec, Python)
        self._call_end = CallEndReader(frame, table, self._literals) if has_call_end else None

    def read_arguments(self, call: CallContext) -> TextReader[None]:
        buffer = call.buffer
        start = (len(buffer.chunks), len(buffer.text) - buffer.position)
        character = buffer.text[buffer.position]
        is_closed = True
        if character == "{" and self._json:
            is_closed = copy_complete_json(buffer) or (yield from self._json.stream_object(buffer))
        elif character == "`" and self._json and not self._is_fence_end_tag:
            is_closed = yield from self._json.read_any_form(buffer)
        elif character in "{(" and not self._json:
            if character != self._opening_bracket:
                buffer.report_repair(RepairType.BRACKET, "the arguments have other brackets")
            is_closed = yield from self._literals.read_container(buffer)
            if buffer.repairs and self._opening_bracket == "(":
                check_call_escapes(buffer, Syntax.PYTHON)
        else:  # The end tag directly follows the header.
            buffer.arguments.append("{}")
        if not is_closed:
            repair_missing_brace(buffer, start, self._literals, call.create_parameters_cursor())
        is_fenced = character == "`"
        if self._call_end is None:
            yield from _check_no_quote_follows(buffer)
        elif is_fenced or not self._call_end.skip_end_tag(buffer):
            yield from self._call_end.read_call_end(call, start, is_fenced)


def _check_no_quote_follows(buffer: ParserBuffer) -> TextReader[None]:
    """In `f(a="split(")")`, the first `)` is part of a string with unescaped quotes."""
    try:
        while buffer.position == len(buffer.text):
            yield None
    except EndOfOutput:
        return
    if buffer.text[buffer.position] in "\"'":
        raise CallSyntaxError("the last string may continue after the arguments")
