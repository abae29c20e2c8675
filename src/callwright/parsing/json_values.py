"""Copy a valid JSON object to the arguments, and pass any other one to a reader that repairs it."""

import re
from collections.abc import Callable
from typing import Any

from callwright.events import ArgumentsDelta, Event
from callwright.jsontext import find_value_end
from callwright.parsing.buffer import CallSyntaxError, ParserBuffer, TextReader
from callwright.parsing.duplicates import check_json_text
from callwright.parsing.json_states import CONTAINERS, REJECTED
from callwright.parsing.quoted_strings import Syntax, check_call_escapes

# Less unread text than this is probably a streamed chunk, for which decoding would fail.
_MIN_DECODE_LENGTH = 24
# In a longer chunk, a regex skips string content faster than the automaton.
_MAX_FAST_PATH_LENGTH = 24
_match_string_content: Callable[[str, int], Any] = re.compile(
    r"""(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"""
).match


def copy_complete_json(
    buffer: ParserBuffer, is_acceptable: Callable[[str], bool] | None = None
) -> bool:
    """Consume the next value in one step and return True, if it is complete and valid."""
    text = buffer.text
    start = buffer.position
    if not buffer.may_decode_json or len(text) - start < _MIN_DECODE_LENGTH:
        return False
    if buffer.placeholders and not text.isascii():  # Keys are compared without placeholders.
        return False
    try:
        end = find_value_end(text, start)
    except (ValueError, RecursionError):
        buffer.may_decode_json = False
        return False
    value = text[start:end]
    if is_acceptable and not is_acceptable(value):
        return False
    buffer.arguments.append(value)
    buffer.position = end
    return True


def stream_json(
    buffer: ParserBuffer, read_with_repairs: Callable[[ParserBuffer], TextReader[bool]]
) -> TextReader[bool]:
    """Copy the object at the buffer's position while it arrives.

    At the first invalid character, read it again with `read_with_repairs` and return that result.
    For a valid object, return True.
    """
    segments = ["{"]  # The copied text.
    containers = [CONTAINERS["{"]]
    state = containers[0].start
    buffer.arguments.append("{")
    buffer.position += 1

    def handle_chunk(chunk: str) -> list[Event]:
        nonlocal state
        if state.is_in_string and '"' not in chunk and "\\" not in chunk and chunk.isprintable():
            segments.append(chunk)
            return [ArgumentsDelta(chunk)] if chunk else []
        if len(chunk) > _MAX_FAST_PATH_LENGTH:
            return buffer.resume_reader(chunk)
        next_state = state
        for character in chunk:
            next_state = next_state.transitions.get(character, next_state.default)
        if next_state is REJECTED:
            return buffer.resume_reader(chunk)
        if pending_length := next_state.pending_length:
            text = buffer.text + chunk
            chunk = text[:-pending_length]
            buffer.text = text[-pending_length:]
        elif state.pending_length:
            chunk = buffer.text + chunk
            buffer.text = ""
        state = next_state
        segments.append(chunk)
        return [ArgumentsDelta(chunk)] if chunk else []

    while True:
        text = buffer.text
        start = buffer.position
        index = start + state.pending_length  # The pending text is unread, but it was scanned.
        while containers:
            if state.is_in_string:
                index = _match_string_content(text, index).end()
            character = text[index : index + 1]
            if not character:
                break
            next_state = state.transitions.get(character, state.default)
            if next_state is not REJECTED:
                state = next_state
            elif character not in state.brackets:
                break
            elif character in CONTAINERS:
                containers.append(CONTAINERS[character])
                state = containers[-1].start
            else:
                closed = containers.pop()
                state = (containers[-1] if containers else closed).after_value
            index += 1

        buffer.position = index - state.pending_length
        segment = text[start : buffer.position]
        segments.append(segment)
        buffer.arguments.append(segment)
        if not containers:
            check_json_text(buffer, "".join(segments))
            return True
        if index < len(text):
            is_closed = yield from _reread_json(buffer, "".join(segments), read_with_repairs)
            check_call_escapes(buffer, Syntax.JSON)
            return is_closed
        buffer.text = text[buffer.position :]
        buffer.position = 0
        yield handle_chunk if buffer.is_streaming else None


def _reread_json(
    buffer: ParserBuffer,
    copied_text: str,
    read_with_repairs: Callable[[ParserBuffer], TextReader[bool]],
) -> TextReader[bool]:
    """Rewind by `copied_text` and run `read_with_repairs`, without emitting that text again."""
    if len(copied_text) <= buffer.position:
        buffer.position -= len(copied_text)
    else:
        buffer.text = copied_text + buffer.text[buffer.position :]
        buffer.position = 0
    reader = read_with_repairs(buffer)
    arguments = buffer.arguments
    while copied_text:
        start_index = len(arguments)
        is_closed = None
        try:
            handler = next(reader)
        except StopIteration as stop:
            is_closed = bool(stop.value)
        finally:
            repaired_text = "".join(arguments[start_index:])
            arguments[start_index:] = [repaired_text[len(copied_text) :]]
        if not repaired_text.startswith(copied_text[: len(repaired_text)]):
            arguments.pop()
            raise CallSyntaxError("the arguments are not valid JSON")
        if is_closed is not None:
            return is_closed
        copied_text = copied_text[len(repaired_text) :]
        yield None if copied_text else handler
    return (yield from reader)
