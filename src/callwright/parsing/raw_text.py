"""Read an unquoted, unescaped value that ends at a delimiter."""

import re
from collections.abc import Callable
from json.encoder import encode_basestring

from callwright.events import ArgumentsDelta, Event
from callwright.parsing.buffer import ChunkHandler, EndOfOutput, ParserBuffer, TextReader
from callwright.parsing.patterns import (
    MAX_KEYWORD_OFFSET,
    CompiledOption,
    MarkupMatch,
    MarkupPattern,
)

# Returns the index at which the value ends if the match is its delimiter, or one of the constants.
# It may advance `ParserBuffer.position` to drop text from the value.
type DelimiterFilter[T] = Callable[[CompiledOption[T], re.Match[str]], int]

NOT_A_DELIMITER = -1
NEEDS_WINDOW = -2  # The filter is called again when the window at the match is available.


def read_raw_text[T](
    buffer: ParserBuffer,
    delimiters: MarkupPattern[T],
    find_end: DelimiterFilter[T] | None = None,
    buffers_newline: bool = False,
    output: list[str] | None = None,
) -> TextReader[MarkupMatch[T]]:
    """Read a value and its delimiter, and return the delimiter's match.

    The text is appended to `output`, or streamed as a JSON string if `output` is None. If
    `buffers_newline` is true, `find_end` may exclude one newline before the delimiter.
    """
    arguments = buffer.arguments
    if output is None:
        arguments.append('"')
    fast_path = None  # It is created on first use, since a complete value does not need it.
    final_option = None  # Set when the output has ended, to resolve a partial match.
    search_start = buffer.position
    while True:
        text = buffer.text
        if search_start == buffer.position and len(text) - search_start > MAX_KEYWORD_OFFSET:
            search_start = delimiters.find_search_start(text, search_start)
        match = delimiters.regex.search(text, search_start)
        option = match and (delimiters.options_by_group[match.lastindex] or final_option)
        end = NEEDS_WINDOW
        if match and option:
            end = find_end(option, match) if find_end else match.start()
            if end == NOT_A_DELIMITER:
                if option is final_option:
                    raise EndOfOutput
                search_start = max(match.start() + 1, buffer.position)
                continue

        start = buffer.position
        is_complete = end >= 0
        if not is_complete:
            delimiter_start = end = match.start() if match else len(text)
            if buffers_newline and end > start and text[end - 1] == "\n":
                end -= 1
        if output is not None:
            output.append(text[start:end])
        elif end > start:
            arguments.append(encode_basestring(text[start:end])[1:-1])
        if is_complete and match and option:
            buffer.position = match.end(option.end_group)
            if output is None:
                arguments.append('"')
            return option, match

        buffer.position = end
        try:
            if option:
                yield from buffer.read_window(delimiter_start - end)
            elif match:
                yield buffer.wait_for_match(delimiters, delimiter_start - end)
            elif buffer.is_streaming and end == len(text):
                fast_path = fast_path or _create_fast_path(
                    buffer, delimiters, buffers_newline, output
                )
                yield fast_path
            else:
                yield None
        except EndOfOutput:
            if final_option or buffer.is_truncated or not delimiters.final_option:
                raise
            final_option = delimiters.final_option
        search_start = buffer.position


def _create_fast_path[T](
    buffer: ParserBuffer,
    delimiters: MarkupPattern[T],
    buffers_newline: bool,
    output: list[str] | None,
) -> ChunkHandler:
    """Return a handler for chunks that contain no complete delimiter."""
    first_character, *other_characters = delimiters.first_characters

    def handle_chunk(chunk: str) -> list[Event]:
        if other_characters:
            for character in other_characters:
                if character in chunk:
                    return buffer.resume_reader(chunk)
        if first_character in chunk:
            value_text, separator, suffix = chunk.partition(first_character)
            if not delimiters.is_partial_match(separator + suffix):
                return buffer.resume_reader(chunk)
            # The chunk ends in a partial delimiter, which is buffered with its preceding newline.
            newline_length = 1 if buffers_newline and value_text[-1:] == "\n" else 0
            value_end = len(value_text) - newline_length
            buffer.text = chunk
            buffer.position = value_end
            buffer.handle_chunk = buffer.wait_for_match(delimiters, newline_length)
            chunk = value_text[:value_end]
        elif buffers_newline and chunk[-1:] == "\n":
            buffer.text = "\n"
            buffer.position = 0
            buffer.handle_chunk = handle_chunk_after_newline
            chunk = chunk[:-1]
        if output is not None:
            output.append(chunk)
        elif chunk:
            return [ArgumentsDelta(encode_basestring(chunk)[1:-1])]
        return []

    def handle_chunk_after_newline(chunk: str) -> list[Event]:
        buffer.text = ""
        buffer.handle_chunk = handle_chunk
        return handle_chunk("\n" + chunk)

    return handle_chunk
