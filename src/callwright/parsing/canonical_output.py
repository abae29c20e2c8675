"""A fast path of `parse` for the most common output: only calls, in their canonical markup.

It runs the same argument readers as the Parser, without the states of a turn and without events.
Only tagged scalars that contain no markup bypass their reader, since no repair applies to them.
"""

import functools
import re
from json.encoder import encode_basestring

from callwright.conversation import Call, Part
from callwright.events import CallStart, Turn
from callwright.formats.codecs import Envelope, Tagged
from callwright.formats.description import Format, Frame
from callwright.formats.marker_table import MarkerTable
from callwright.formats.markup import SLOT_PATTERN
from callwright.limits import DEFAULT_LIMITS
from callwright.parsing.buffer import CallSyntaxError, ParserBuffer
from callwright.parsing.calls import CallReader
from callwright.parsing.marker_patterns import get_marker_patterns
from callwright.parsing.scalars import convert_scalar
from callwright.schema.keywords import STRING_TYPE
from callwright.tools import ToolDefinitions, get_tool_name, iterate_tools

# It follows the output, so that no reader waits for the character after a call.
_TERMINATOR = "\0"
_SLOT_REGEXES = {"name": r"\w[\w-]{0,63}", "id": r"\w{1,64}", "key": r"[\w-]{1,64}"}
_NUMBER_REGEX = r"[0-9]{1,9}"
_MAX_SCALAR_LENGTH = 256  # The reader of the codec scans a longer value faster.


def parse_canonical_output(fmt: Format, tools: ToolDefinitions, text: str) -> Turn | None:
    """Return the turn of `text`, or None unless it is only canonical and valid calls."""
    for reader in _list_frame_readers(fmt):
        header = reader.match_first_header(text)
        if header:
            return reader.read_turn(tools, text, header)
    return None


class _FrameReader:
    def __init__(self, fmt: Format, frame: Frame) -> None:
        self._patterns = get_marker_patterns(fmt, "anywhere", True)
        self._read_arguments = self._patterns.get_arguments_reader(frame).read_arguments
        self._scalars = None
        codec = frame.body
        if isinstance(codec, Tagged) and "{type}" not in codec.open and frame.close.strip():
            self._scalars = _TaggedScalarReader(frame, codec)
        self._is_untagged = frame.is_untagged
        self._has_indexed_ids = fmt.ids == "name_and_index" and "{index}" in frame.open
        arguments_start = MarkerTable(fmt).list_call_successors(frame)[0].lstrip()[:1]
        header = _compile_markup(frame.open) + f"(?={re.escape(arguments_start)})"
        self.match_first_header = re.compile(_compile_markup(frame.section.open) + header).match
        self._match_next = re.compile(_compile_markup(frame.separator) + header).match
        self._section_end = frame.section.close + _TERMINATOR
        # Testing the last characters first avoids parsing most other outputs twice.
        self._suffix = frame.call_suffix + frame.section.close or "}"

    def read_turn(
        self, tools: ToolDefinitions, text: str, header: re.Match[str] | None
    ) -> Turn | None:
        if not text.endswith(self._suffix):
            return None
        text += _TERMINATOR
        buffer = ParserBuffer(DEFAULT_LIMITS.depth, None, text)
        buffer.has_ended = True
        context = CallReader(buffer, self._patterns, tools)
        calls: list[Part] = []
        while header:
            buffer.set_checkpoint(header.start())
            buffer.position = header.end()
            if slots := header.groupdict():
                generated_id = slots.get("id", "")
                if self._has_indexed_ids:
                    generated_id = f"functions.{slots['name']}:{slots['index']}"
                context.start_call(slots["name"], generated_id)
            if not (self._scalars and self._scalars.copy_arguments(context)):
                try:
                    for _ in self._read_arguments(context):
                        return None
                except CallSyntaxError:
                    return None
            if buffer.repairs or buffer.duplicate_key is not None or len(buffer.events) != 1:
                return None
            start = buffer.events.pop()
            assert type(start) is CallStart
            if self._is_untagged and not _is_declared(tools, start.name):
                return None
            calls.append(Call(start.id, start.name, "".join(buffer.arguments)))
            if text.startswith(self._section_end, buffer.position):
                is_complete = buffer.position + len(self._section_end) == len(text)
                return Turn(calls) if is_complete else None
            buffer.arguments.clear()
            buffer.is_streaming = False
            header = self._match_next(text, buffer.position)
        return None


class _TaggedScalarReader:
    """Reads tagged arguments whose values are scalars of a known type and contain no tag."""

    def __init__(self, frame: Frame, codec: Tagged) -> None:
        tag_starts = "".join(tag.lstrip()[:1] for tag in (codec.open, codec.close, frame.close))
        value = f"(?P<value>[^<>{re.escape(tag_starts)}]{{0,{_MAX_SCALAR_LENGTH}}})"
        argument = _compile_markup(codec.open) + value + re.escape(codec.close)
        self._match_argument = re.compile(argument).match
        self._end_tag = frame.close

    def copy_arguments(self, call: CallReader) -> bool:
        """Consume all arguments and the end tag and return True, or else consume nothing."""
        buffer = call.buffer
        text = buffer.text
        position = buffer.position
        parameters = call.create_parameters_cursor()
        if len(parameters.branches) > 1:  # A discriminator may select the types.
            return False
        members: dict[str, str] = {}
        while match := self._match_argument(text, position):
            key, raw_value = match.groups()
            types = parameters.get_property(key).types
            value = None
            if types == STRING_TYPE:
                value = encode_basestring(raw_value)
            elif "string" not in types:
                value = convert_scalar(raw_value)
            if value is None or key in members:
                return False
            members[key] = f'"{key}": {value}'
            position = match.end()
        if not text.startswith(self._end_tag, position):
            return False
        buffer.arguments.append("{" + ", ".join(members.values()) + "}")
        buffer.position = position + len(self._end_tag)
        return True


@functools.lru_cache(maxsize=256)
def _list_frame_readers(fmt: Format) -> list[_FrameReader]:
    """Return readers for the canonical frame, and for an optional marker before untagged calls."""
    frames = [fmt.frame]
    if fmt.frame.is_untagged:
        frames += [frame for frame in fmt.alternate_frames if not frame.is_untagged]
    return [_FrameReader(fmt, frame) for frame in frames if _has_name_once(frame)]


def _has_name_once(frame: Frame) -> bool:
    return not (isinstance(frame.body, Envelope) and "{name}" in frame.open)


def _is_declared(tools: ToolDefinitions, name: str) -> bool:
    return not tools or name in map(get_tool_name, iterate_tools(tools))


def _compile_markup(markup: str) -> str:
    """Return the regex for exactly `markup`, with a named group for each slot."""
    parts = SLOT_PATTERN.split(markup)  # Literal text alternates with slot names.
    regex = re.escape(parts[0])
    for index in range(1, len(parts), 2):
        slot = parts[index]
        if slot in parts[1:index:2]:
            regex += f"(?P={slot})"
        else:
            regex += f"(?P<{slot}>{_SLOT_REGEXES.get(slot, _NUMBER_REGEX)})"
        regex += re.escape(parts[index + 1])
    return regex
