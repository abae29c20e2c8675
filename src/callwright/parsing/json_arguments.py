"""Read JSON arguments: an object, or as a repair a fenced object, a string or null."""

import json
from collections.abc import Sequence

from callwright.events import RepairType
from callwright.parsing.buffer import CallSyntaxError, ParserBuffer, TextReader
from callwright.parsing.duplicates import check_json_text
from callwright.parsing.json_values import copy_complete_json, stream_json
from callwright.parsing.literals import LiteralReader, convert_literal, get_literal_reader
from callwright.parsing.patterns import MarkupOption, MarkupPattern
from callwright.parsing.quoted_strings import Syntax

CODE_FENCE = "```"
_OPENING_FENCE = MarkupPattern(MarkupOption(None, CODE_FENCE + "{any}", start) for start in "{[")


class JsonArgumentsReader:
    """`end_tags` are those of LiteralReader."""

    def __init__(self, end_tags: Sequence[str] = ()) -> None:
        self.literals = LiteralReader(Syntax.JSON, end_tags=end_tags)

    def read_any_form(self, buffer: ParserBuffer) -> TextReader[bool]:
        """Read the arguments that start next. Return False if an end tag replaces their brace."""
        if buffer.text[buffer.position] == "`":
            yield from read_opening_fence(buffer)
        if buffer.text[buffer.position] != "{":
            yield from self._read_encoded_arguments(buffer)
            return True
        if copy_complete_json(buffer):
            return True
        return (yield from self.stream_object(buffer))

    def stream_object(self, buffer: ParserBuffer) -> TextReader[bool]:
        """Read the object that starts next, with the result of `read_any_form`."""
        return stream_json(buffer, self.literals.read_container)

    def _read_encoded_arguments(self, buffer: ParserBuffer) -> TextReader[None]:
        """Some models imitate the OpenAI API, in which the arguments are a string with JSON."""
        value = yield from self.read_decoded_value(buffer)
        arguments = None
        if value in (None, ""):
            arguments = "{}"
        elif isinstance(value, str) and value.lstrip().startswith("{"):
            arguments = convert_literal(value.strip(), get_literal_reader(Syntax.JSON), buffer)
        if arguments is None:
            raise CallSyntaxError("the arguments are not a JSON object")
        check_json_text(buffer, arguments)
        buffer.report_repair(RepairType.ENVELOPE, "the arguments are a string or null")
        buffer.arguments.append(arguments)

    def read_decoded_value(self, buffer: ParserBuffer) -> TextReader[object]:
        """Read and return a value without adding it to the arguments."""
        buffer.flush_arguments()
        was_streaming = buffer.is_streaming
        duplicate_key = buffer.duplicate_key
        start_index = len(buffer.arguments)
        buffer.is_streaming = False
        try:
            yield from self.literals.read_value(buffer, depth=1)
            # `int` raises ValueError for a very long number.
            return json.loads("".join(buffer.arguments[start_index:]), parse_int=float)
        finally:
            buffer.is_streaming = was_streaming
            buffer.duplicate_key = duplicate_key
            del buffer.arguments[start_index:]


def read_opening_fence(buffer: ParserBuffer) -> TextReader[None]:
    yield from buffer.read_markup(_OPENING_FENCE, "JSON after the code fence")
    buffer.report_repair(RepairType.CODE_FENCE, "the JSON is in a code fence")
