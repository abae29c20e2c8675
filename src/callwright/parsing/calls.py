"""Read a section of calls, and end each with CallEnd, MalformedCall or UnfinishedCall."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from callwright.conversation import Tool, generate_call_id
from callwright.events import CallEnd, CallStart, MalformedCall, RepairType, UnfinishedCall
from callwright.formats.description import Frame
from callwright.formats.marker_table import MarkerRule, MarkerType
from callwright.parsing.arguments import ArgumentsReader
from callwright.parsing.buffer import CallSyntaxError, EndOfOutput, ParserBuffer, TextReader
from callwright.parsing.header_repair import RepairedHeader
from callwright.parsing.marker_patterns import MarkerPatterns
from callwright.parsing.markers import Header, MarkerResolver, NotACallError
from callwright.parsing.patterns import MarkupPattern
from callwright.parsing.unparsed_calls import TextSegment
from callwright.schema.cursor import SchemaCursor, create_cursor
from callwright.tools import ToolDefinitions, get_tool_name, iterate_tools, read_tool_entry

type _ToolEntry = Tool | Mapping[str, Any]


class CallReader:
    """Reads all the calls of one turn. It is the CallContext of the argument readers."""

    def __init__(
        self, buffer: ParserBuffer, patterns: MarkerPatterns, tools: ToolDefinitions
    ) -> None:
        self.buffer = buffer
        self._patterns = patterns
        self._tools = tools
        self._unindexed_tools: Iterator[_ToolEntry] | None = None
        self._tools_by_name: dict[str, _ToolEntry] = {}
        self._call_ids: set[str] = set()
        self._tool_name = ""  # The tool name of the current call.
        self._malformed_reason = ""  # Set while a malformed call is being skipped.
        self._is_tentative = False  # The current call is free text unless it names a declared tool.

    @functools.cached_property
    def resolver(self) -> MarkerResolver:
        return MarkerResolver(self.buffer, self._patterns, self._is_declared)

    @property
    def has_calls(self) -> bool:
        return bool(self._call_ids)

    def read_section(self, header: Header, is_in_sentence: bool) -> TextReader[bool]:
        """Read the call that starts with `header`, and the other calls of its section.

        The checkpoint must be at the header. Return False if the output ended inside the section.
        Raise NotACallError for free text.
        """
        buffer = self.buffer
        frame = header.frame if isinstance(header, RepairedHeader) else header[0].value.frame
        assert frame is not None
        section_pattern = self._patterns.get_section_pattern(frame)
        self._is_tentative = is_in_sentence
        try:
            while True:
                is_between_calls = False
                try:
                    yield from self._process_header(header).read_arguments(self)
                    self.end_call()
                except CallSyntaxError as error:
                    if self._is_tentative:
                        raise NotACallError from None
                    is_in_section = yield from self._skip_malformed_call(frame, str(error))
                    if not is_in_section:
                        return True
                if section_pattern is None:
                    return True
                is_between_calls = True
                buffer.set_checkpoint(buffer.position)
                next_header: Header | None = yield from buffer.read_markup(section_pattern)
                if next_header is None and frame.section.close.strip():
                    next_header = yield from self._skip_to_next_call(frame, section_pattern)
                if next_header is None:
                    return True
                header = next_header
                if not isinstance(header, RepairedHeader):
                    if header[0].value.type is MarkerType.SECTION_END:
                        return True
                    buffer.set_checkpoint(header[1].start())
        except EndOfOutput:
            if self._is_tentative:
                buffer.rewind_to_checkpoint()
                raise
            self._end_truncated_call(frame, is_between_calls)
            return False

    def report_unparsed_call(self, segments: list[TextSegment]) -> None:
        """Emit MalformedCall for the first of the text `segments` that has call markup."""
        if self.resolver.has_reported_call:
            return
        detector = self._patterns.unparsed_call_detector
        for segment in segments:
            if detector.has_call_markup(segment, self._is_declared, self.has_calls):
                reason = "the text contains call markup"
                self.buffer.events.append(MalformedCall(segment.text, reason))
                return

    def start_call(self, name: str, generated_id: str = "") -> None:
        """Emit CallStart. `generated_id` is the call id in the model's output, if there is one."""
        if self.buffer.is_streaming:  # Both the header and the envelope contain the name.
            if name != self._tool_name:
                raise CallSyntaxError("the call has two different tool names")
            return
        if self._is_tentative:
            if self._tools and self._find_tool(name) is None:
                raise NotACallError
            if not self._tools and self.buffer.repairs:
                raise NotACallError
            self._is_tentative = False
        if ":" in name or "." in name:
            name = self._repair_name(name)
        self._tool_name = name
        self.buffer.events.append(CallStart(self._assign_call_id(name, generated_id), name))
        self.buffer.is_streaming = True

    def create_parameters_cursor(self) -> SchemaCursor:
        """Return a cursor for the called tool's schema. An undeclared tool has an empty schema."""
        entry = self._find_tool(self._tool_name)
        if entry is None:
            return create_cursor({}, False)
        tool = read_tool_entry(entry)
        return create_cursor(tool.parameters, bool(tool.strict))

    def _is_declared(self, name: str) -> bool:
        return self._find_tool(name) is not None

    def _repair_name(self, name: str) -> str:
        """Remove a prefix that repeats the name, or that is the namespace `functions`."""
        short_name = name.removeprefix("functions.")
        first, _, second = short_name.partition(":")
        if first == second:
            short_name = first
        if short_name == name or self._is_declared(name) or not self._is_declared(short_name):
            return name
        self.buffer.report_repair(RepairType.HEADER, "prefix of the tool name")
        return short_name

    def _process_header(self, header: Header) -> ArgumentsReader:
        """Start the call if `header` contains the tool name, and return its arguments reader."""
        self.buffer.duplicate_key = None
        if isinstance(header, RepairedHeader):
            self._is_tentative = header.is_tentative
            if "name" in header.slots:
                self.start_call(header.slots["name"], header.slots.get("id", ""))
            return self._patterns.get_arguments_reader(header.frame)
        option, match = header
        fmt = self._patterns.fmt
        frame = option.value.frame
        assert frame is not None
        groups = option.slot_groups
        is_malformed = option.value.type is MarkerType.MALFORMED_CALL_START
        if frame.is_untagged or (is_malformed and "name" in groups and not fmt.message_start):
            self._is_tentative = True
        if "name" in groups:
            name = match[groups["name"]]
            generated_id = match[groups["id"]] if "id" in groups else ""
            if "index" in groups and fmt.ids == "name_and_index":
                generated_id = f"functions.{name}:{match[groups['index']]}"
            self.start_call(name, generated_id)
        if is_malformed:
            raise CallSyntaxError("expected a tool name followed by arguments")
        return self._patterns.get_arguments_reader(frame)

    def _find_tool(self, name: str) -> _ToolEntry | None:
        """Index the tools only as far as `name`, because a request may have a thousand."""
        if name in self._tools_by_name:
            return self._tools_by_name[name]
        if self._unindexed_tools is None:
            self._unindexed_tools = iterate_tools(self._tools)
        for entry in self._unindexed_tools:
            entry_name = get_tool_name(entry)
            self._tools_by_name[entry_name] = entry
            if entry_name == name:
                return entry
        return None

    def _assign_call_id(self, name: str, generated_id: str) -> str:
        """Return an id that is unique in the turn, and that the format's chat template accepts."""
        id_style = self._patterns.fmt.ids
        call_id = generated_id
        index = len(self._call_ids)
        while not call_id or call_id in self._call_ids:
            if id_style == "name_and_index":
                call_id = f"functions.{name}:{index}"
                index += 1
            elif id_style == "nine_characters":
                call_id = generate_call_id()[-9:]
            else:
                call_id = generate_call_id()
        self._call_ids.add(call_id)
        return call_id

    def end_call(self) -> None:
        """Emit CallEnd, or MalformedCall if the arguments have a duplicate key."""
        key = self.buffer.duplicate_key
        if key is None:
            self._emit_last_event(CallEnd())
        else:
            reason = f"the arguments have a duplicate key {key[:80]!r}"
            self._emit_last_event(MalformedCall(self.buffer.get_checkpoint_text(), reason, key))

    def _end_truncated_call(self, frame: Frame, is_between_calls: bool) -> None:
        buffer = self.buffer
        buffer.position = len(buffer.text)
        raw = buffer.get_checkpoint_text()
        if self._malformed_reason:
            self._emit_last_event(MalformedCall(raw, self._malformed_reason))
        elif not (is_between_calls and _is_section_end_prefix(frame, raw)):
            self._emit_last_event(UnfinishedCall(raw))
        elif frame.section.close.strip() and not buffer.is_truncated:
            buffer.report_repair(RepairType.MISSING_END_TAG, frame.section.close.strip())
            buffer.flush_repairs()

    def _emit_last_event(self, event: CallEnd | MalformedCall | UnfinishedCall) -> None:
        buffer = self.buffer
        buffer.flush_arguments()
        buffer.arguments.clear()  # They were not flushed if the call had no tool name.
        buffer.is_streaming = False
        if buffer.repairs:
            if type(event) is CallEnd:
                buffer.events += buffer.repairs
            buffer.repairs.clear()
        buffer.events.append(event)

    def _skip_malformed_call(self, frame: Frame, reason: str) -> TextReader[bool]:
        """Emit MalformedCall with all of the call's text. Return whether its section continues."""
        buffer = self.buffer
        pattern = self._patterns.get_recovery_pattern(frame)
        self._malformed_reason = reason
        while True:
            match = pattern.regex.search(buffer.text, buffer.position)
            buffer.position = match.start() if match else len(buffer.text)
            option = pattern.options_by_group[match.lastindex] if match else None
            if match and option:
                break
            yield None
        marker_type = option.value.type
        if marker_type in (MarkerType.CALL_END, MarkerType.SECTION_END):
            buffer.position = match.end()
        self._emit_last_event(MalformedCall(buffer.get_checkpoint_text(), reason))
        self._malformed_reason = ""
        return marker_type is MarkerType.CALL_END

    def _skip_to_next_call(
        self, frame: Frame, section_pattern: MarkupPattern[MarkerRule]
    ) -> TextReader[Header | None]:
        """Repair the text between calls or report it as malformed, until a header follows."""
        while True:
            repaired = yield from self.resolver.read_section_marker(frame)
            if repaired is None:
                reason = "expected a call or the end tag of the section"
                is_in_section = yield from self._skip_malformed_call(frame, reason)
            elif isinstance(repaired, MarkerRule):
                is_in_section = repaired.type is not MarkerType.SECTION_END
            else:
                return repaired
            if not is_in_section:
                return None
            self.buffer.set_checkpoint(self.buffer.position)
            header = yield from self.buffer.read_markup(section_pattern)
            if header:
                return header


def _is_section_end_prefix(frame: Frame, text: str) -> bool:
    """Return whether `text`, which follows the last call, is a prefix of the section's end tag."""
    compact_text = "".join(text.split()).removeprefix(frame.separator.strip())
    compact_end_tag = "".join(frame.section.close.split())
    return compact_end_tag.startswith(compact_text)
