"""Read a JSON object that contains the tool name and the arguments, in any key order."""

import json
from enum import Enum, auto
from json.encoder import encode_basestring

from msgspec import Struct

from callwright.events import Repair, RepairType
from callwright.formats.codecs import Envelope
from callwright.formats.description import Frame
from callwright.formats.marker_table import MarkerTable
from callwright.formats.markup import fill_slots
from callwright.parsing.arguments import CallContext
from callwright.parsing.brace_repair import SourceOffset, repair_missing_brace
from callwright.parsing.buffer import CallSyntaxError, ParserBuffer, TextReader
from callwright.parsing.call_ends import CallEndReader, list_end_tags
from callwright.parsing.json_arguments import JsonArgumentsReader, read_opening_fence
from callwright.parsing.json_values import copy_complete_json
from callwright.parsing.literals import repair_missing_comma
from callwright.parsing.patterns import MarkupMatch, MarkupOption, MarkupPattern

# The keys that other formats and APIs use. They count only after a marker that announces a call.
_OTHER_NAME_KEYS = ("tool_name", "tool", "function", "function_name")
_OTHER_ARGUMENT_KEYS = ("args", "input", "params")
_OBJECT_END = "the end of the call's object"
_TWO_MISSING_BRACES = "two closing braces are missing"
_OTHER_KEYS = Repair(RepairType.ENVELOPE, "the call's object has other keys than the format's")
_KEY_QUOTES = Repair(RepairType.QUOTES, "a key has other quotes than the format's, or none")
_MISSING_COMMA = Repair(RepairType.SEPARATOR, "a comma is missing")
_TRAILING_COMMA = Repair(RepairType.SEPARATOR, "a comma precedes a closing bracket")
_DOUBLED_BRACES = Repair(RepairType.BRACKET, "an object has doubled braces")


class _TokenType(Enum):
    CANONICAL = auto()  # All of `Envelope.open`, which contains the name.
    NAME = auto()  # The name in the syntax of a tag's attribute: `"function=NAME"`.
    KEY = auto()
    END = auto()
    MISSING_END = auto()


class _Token(Struct, frozen=True):
    type: _TokenType
    repair: Repair | None = None


_CANONICAL = _Token(_TokenType.CANONICAL)
_END = _Token(_TokenType.END)


class _CallFields(Struct):
    """The part of one call's object that has been read."""

    object_start: SourceOffset | None
    name: str | None = None
    arguments_start: SourceOffset | None = None
    generated_id: str = ""
    metadata_keys: set[str] = set()
    flattened_keys: set[str] = set()  # Arguments that are members of the call's object itself.


def _list_key_options(prefix: str, repair: Repair | None = None) -> list[MarkupOption[_Token]]:
    other_quotes = _Token(_TokenType.KEY, repair or _KEY_QUOTES)
    return [
        MarkupOption(_Token(_TokenType.KEY, repair), prefix + ' "{key}":'),
        MarkupOption(other_quotes, prefix + " '{key}' :"),
        MarkupOption(other_quotes, prefix + " {keyword} :"),
    ]


class EnvelopeReader:
    """Reads the calls between the tags of one frame. A well-formed frame contains one."""

    def __init__(self, frame: Frame, codec: Envelope, table: MarkerTable) -> None:
        sample = json.loads(
            fill_slots(codec.open + "{}" + codec.close, name="?", index=0, ordinal=0)
        )
        self._own_keys = set(sample)
        self._name_keys = {"name", *(key for key, value in sample.items() if value == "?")}
        self._argument_keys = codec.argument_keys
        self._metadata_keys = {*sample, "type", "id", "index"}
        # Without a marker, an object that has other keys is an ordinary JSON answer.
        self._is_untagged = frame.is_untagged
        end_tags = list_end_tags(frame, table)
        self._json = JsonArgumentsReader(end_tags)
        self._call_end = CallEndReader(frame, table, self._json.literals)

        first_options = _list_key_options("{") + _list_key_options("{ {", _DOUBLED_BRACES)
        self._first_key = MarkupPattern(_list_key_options("{"))
        if not frame.is_untagged:
            name_token = _Token(_TokenType.NAME, _OTHER_KEYS)
            for key in ("name", *_OTHER_NAME_KEYS):
                first_options.append(MarkupOption(name_token, '{ "' + key + '={name}"', ","))
        if "{name}" in codec.open:
            first_options.insert(0, MarkupOption(_CANONICAL, codec.open, "{"))
        self._first_token = MarkupPattern(first_options)
        if not frame.close.strip() and frame.section.close.strip():
            end_tags = [frame.section.close, frame.separator + " {"]
        next_options = [
            MarkupOption(_END, "}"),
            MarkupOption(_Token(_TokenType.END, _TRAILING_COMMA), ", }"),
            *_list_key_options(","),
            *(MarkupOption(_Token(_TokenType.MISSING_END), tag) for tag in end_tags),
            *_list_key_options("", _MISSING_COMMA)[:2],
        ]
        self._next_token = MarkupPattern(next_options, skips_whitespace=True)

    def read_arguments(self, call: CallContext) -> TextReader[None]:
        buffer = call.buffer
        is_fenced = buffer.text[buffer.position] == "`"
        if buffer.text[buffer.position] != "{":
            yield from _read_wrappers(buffer)
        while True:
            start: SourceOffset | None = (len(buffer.chunks), len(buffer.text) - buffer.position)
            first = yield from buffer.read_markup(self._first_token, "an object with a tool name")
            option, match = first
            if option.value is not _CANONICAL:
                start = yield from self._read_members(call, _CallFields(start), first)
            else:
                name = match[option.slot_groups["name"]]
                start = (len(buffer.chunks), len(buffer.text) - buffer.position)
                call.start_call(name)
                if not copy_complete_json(buffer) and not (
                    yield from self._json.stream_object(buffer)
                ):
                    raise CallSyntaxError(_TWO_MISSING_BRACES)
                if buffer.text.startswith("}", buffer.position):
                    buffer.position += 1
                else:
                    token = yield from buffer.read_markup(self._next_token, _OBJECT_END)
                    if token[0].value is not _END:
                        yield from self._read_members(call, _CallFields(None, name, start), token)
            if not is_fenced and self._call_end.skip_end_tag(buffer):
                return
            if not (yield from self._call_end.read_call_end(call, start, is_fenced)):
                return
            call.end_call()
            buffer.set_checkpoint(buffer.position)
            buffer.duplicate_key = None
            buffer.report_repair(RepairType.ENVELOPE, "several calls are in the tags of one")

    def _read_members(
        self, call: CallContext, fields: _CallFields, token_match: MarkupMatch[_Token]
    ) -> TextReader[SourceOffset | None]:
        """Read from `token_match` to the object's end. Return the start of the arguments."""
        buffer = call.buffer
        option, match = token_match
        is_nested = (
            False  # The name and the arguments are in an inner object, as in the OpenAI API.
        )
        while True:
            token = option.value
            if token.repair is _MISSING_COMMA:
                buffer.position = match.start()
                repair_missing_comma(buffer)
                buffer.position = match.end()
            elif token.repair:
                buffer.report_repair(token.repair.type, token.repair.detail)

            if token.type is _TokenType.KEY:
                groups = option.slot_groups
                key = match[groups["key"] if "key" in groups else groups["keyword"]]
                yield from buffer.read_whitespace()
                if key == "function" and buffer.text[buffer.position] == "{" and not is_nested:
                    is_nested = True
                    buffer.report_repair(_OTHER_KEYS.type, _OTHER_KEYS.detail)
                    option, match = yield from buffer.read_markup(self._first_key, "a tool name")
                    continue
                yield from self._read_member(call, fields, key)
            elif token.type is _TokenType.NAME:
                fields.name = match[option.slot_groups["name"]]
            elif token.type is _TokenType.END and is_nested:
                is_nested = False
            else:
                break
            next_token = yield from buffer.read_markup(self._next_token)
            if next_token is None:
                if self._is_untagged and fields.name and not fields.arguments_start:
                    # Invalid JSON that names a declared tool is a malformed call, not an answer.
                    buffer.report_repair(_OTHER_KEYS.type, _OTHER_KEYS.detail)
                    call.start_call(fields.name)
                raise CallSyntaxError(f"expected {_OBJECT_END}")
            option, match = next_token

        start = self._finish_arguments(call, fields)
        if token.type is _TokenType.MISSING_END:
            buffer.position = match.start()
            parameters = call.create_parameters_cursor()
            repair_missing_brace(
                buffer, start, self._json.literals, parameters, self._metadata_keys
            )
        return start

    def _finish_arguments(self, call: CallContext, fields: _CallFields) -> SourceOffset | None:
        """Complete the arguments if no object contained them, and return where they start."""
        buffer = call.buffer
        if fields.name is None or (self._is_untagged and fields.arguments_start is None):
            raise CallSyntaxError("the call has no tool name")
        if fields.arguments_start:
            return fields.arguments_start
        if not fields.flattened_keys:
            call.start_call(fields.name, fields.generated_id)
            buffer.report_repair(RepairType.ENVELOPE, "the call has no key for its arguments")
        if any(
            call.create_parameters_cursor().is_property_declared(key)
            for key in fields.metadata_keys
        ):
            raise CallSyntaxError("a key of the call may be an argument or metadata")
        buffer.arguments.append("}" if fields.flattened_keys else "{}")
        return fields.object_start if fields.flattened_keys else None

    def _read_arguments_value(self, call: CallContext) -> TextReader[None]:
        if not (yield from self._json.read_any_form(call.buffer)):
            raise CallSyntaxError(_TWO_MISSING_BRACES)

    def _read_member(self, call: CallContext, fields: _CallFields, key: str) -> TextReader[None]:
        """Read the value of `key` in the call's object."""
        buffer = call.buffer
        has_arguments = fields.arguments_start is not None
        is_name = key in self._name_keys or (key in _OTHER_NAME_KEYS and not self._is_untagged)
        is_other_arguments = key in _OTHER_ARGUMENT_KEYS and not self._is_untagged

        if fields.flattened_keys:
            yield from self._read_flattened_argument(call, fields, key)
        elif is_name and fields.name is None:
            name = yield from self._json.read_decoded_value(buffer)
            if not isinstance(name, str) or not name:
                raise CallSyntaxError("the tool name is not a non-empty string")
            fields.name = name
            if has_arguments:
                call.start_call(name, fields.generated_id)
        elif (key in self._argument_keys or is_other_arguments) and not has_arguments:
            if fields.name is not None:
                call.start_call(fields.name, fields.generated_id)
            if key not in self._argument_keys and (
                fields.name is None or call.create_parameters_cursor().is_property_declared(key)
            ):
                raise CallSyntaxError(f"the key {key!r} may name one argument or all of them")
            fields.arguments_start = (len(buffer.chunks), len(buffer.text) - buffer.position)
            yield from self._read_arguments_value(call)
        elif key in self._name_keys or key in self._argument_keys:
            raise CallSyntaxError(f"the call repeats the key {key!r}")
        elif key in self._metadata_keys:
            fields.metadata_keys.add(key)
            value = yield from self._json.read_decoded_value(buffer)
            if key == "id" and isinstance(value, str):
                fields.generated_id = value
        elif fields.name is None or has_arguments or self._is_untagged:
            raise CallSyntaxError(f"the call has the unknown key {key!r}")
        else:
            call.start_call(fields.name, fields.generated_id)
            yield from self._read_flattened_argument(call, fields, key)
        if key not in self._own_keys and key not in self._metadata_keys:
            buffer.report_repair(_OTHER_KEYS.type, _OTHER_KEYS.detail)

    def _read_flattened_argument(
        self, call: CallContext, fields: _CallFields, key: str
    ) -> TextReader[None]:
        """Read a declared argument that is beside the tool name, outside an arguments object."""
        buffer = call.buffer
        if not call.create_parameters_cursor().is_property_declared(key):
            raise CallSyntaxError(f"the call has the unknown key {key!r}")
        if key in fields.flattened_keys:
            buffer.duplicate_key = key
        buffer.arguments.append(", " if fields.flattened_keys else "{")
        buffer.arguments.append(f"{encode_basestring(key)}: ")
        fields.flattened_keys.add(key)
        yield from self._json.literals.read_value(buffer, depth=1)


def _read_wrappers(buffer: ParserBuffer) -> TextReader[None]:
    """Read the code fence and the list bracket that may precede the first object."""
    if buffer.text[buffer.position] == "`":
        yield from read_opening_fence(buffer)
    if buffer.text[buffer.position] == "[":
        buffer.position += 1
        buffer.report_repair(RepairType.ENVELOPE, "a list of calls is in the tags of one")
        yield from buffer.read_whitespace()
