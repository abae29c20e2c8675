"""Read a call whose arguments are nested elements."""

import re
from collections.abc import Callable
from enum import Enum, auto
from json.encoder import encode_basestring

from callwright.events import RepairType
from callwright.formats.codecs import Nested
from callwright.formats.description import Frame
from callwright.formats.markup import get_literal_prefix
from callwright.parsing.approximate import is_quoting
from callwright.parsing.arguments import CallContext
from callwright.parsing.buffer import CallSyntaxError, ParserBuffer, TextReader
from callwright.parsing.literals import (
    check_depth,
)
from callwright.parsing.patterns import CompiledOption, MarkupOption, MarkupPattern
from callwright.parsing.raw_text import NOT_A_DELIMITER
from callwright.parsing.typed_values import read_typed_value
from callwright.schema.cursor import SchemaCursor


class _Tag(Enum):
    START = auto()
    END = auto()
    EMPTY = auto()  # A namespace without a tag.
    MISSING_END = auto()  # Markup that follows the missing end tag. It is not consumed.


class NestedReader:
    """Reads elements that are named after their keys."""

    def __init__(
        self, frame: Frame, codec: Nested, successors: tuple[str, ...], repairs_markup: bool
    ) -> None:
        self._repairs_markup = repairs_markup
        self._codec = codec
        self._call_end_tag = frame.close
        # Without a namespace, a start tag in a value may be ordinary text.
        self._namespace = get_literal_prefix(codec.open).removesuffix("<")
        start_tag = MarkupOption(_Tag.START, codec.open)
        call_successors = [markup for markup in (frame.open, frame.section.close) if markup.strip()]
        self._top_level_tags = MarkupPattern(
            [
                MarkupOption(_Tag.END, frame.close),
                *(MarkupOption(_Tag.MISSING_END, "", markup) for markup in call_successors),
                start_tag,
            ],
            skips_whitespace=True,
        )
        self._nested_tags = MarkupPattern(
            [MarkupOption(_Tag.END, codec.close), start_tag], skips_whitespace=True
        )
        empty_tag = MarkupOption(_Tag.EMPTY, self._namespace, self._namespace)
        self._delimiters = MarkupPattern(
            [
                *([empty_tag] if self._namespace else []),
                *(MarkupOption(_Tag.MISSING_END, frame.close, tag) for tag in call_successors),
                *(MarkupOption(_Tag.END, codec.close, markup) for markup in successors),
                start_tag,
            ]
        )

    def read_arguments(self, call: CallContext) -> TextReader[None]:
        cursor = call.create_parameters_cursor()
        yield from self._read_children(call.buffer, cursor, 0, is_list=False)

    def _read_children(
        self, buffer: ParserBuffer, cursor: SchemaCursor, depth: int, *, is_list: bool
    ) -> TextReader[str]:
        """Read elements through the end tag of their parent, and return the name in that tag."""
        check_depth(buffer, depth)
        tags = self._nested_tags if depth else self._top_level_tags
        buffer.arguments.append("[" if is_list else "{")
        keys: set[str] = set()
        child_count = 0

        def is_sibling(name: str) -> bool:
            if is_list:
                return name == self._codec.item
            return name not in keys and cursor.is_property_declared(name)

        while True:
            expected = "an element or the end tag of its parent"
            option, match = yield from buffer.read_markup(tags, expected)
            key = match[option.slot_groups["key"]] if "key" in option.slot_groups else ""
            if option.value is not _Tag.START:
                if option.value is _Tag.MISSING_END:
                    buffer.report_repair(RepairType.MISSING_END_TAG, self._call_end_tag)
                buffer.arguments.append("]" if is_list else "}")
                return key
            has_markup = "<" in key or key.startswith("/")
            if has_markup and self._repairs_markup and not cursor.is_property_declared(key):
                raise CallSyntaxError("the name of an element contains markup")
            if child_count:
                buffer.arguments.append(", ")
            end_name: str | None = key
            if is_list:
                child = cursor.get_item(child_count)
            else:
                buffer.arguments.append(encode_basestring(key) + ": ")
                if key in keys:
                    buffer.duplicate_key = key
                keys.add(key)
                child = cursor.get_property(key)
                # A grammar cannot repeat an undeclared key in the end tag, so any name is accepted.
                if not cursor.is_property_declared(key):
                    end_name = None
            yield from self._read_element(buffer, child, end_name, depth + 1, is_sibling)
            child_count += 1

    def _read_element(
        self,
        buffer: ParserBuffer,
        cursor: SchemaCursor,
        end_name: str | None,
        depth: int,
        is_sibling: Callable[[str], bool],
    ) -> TextReader[None]:
        """Read an element's content and its end tag, which must be named `end_name` if given."""
        types = cursor.types
        first_tag = None
        if "array" in types or "object" in types:
            first_tag = yield from buffer.read_markup(self._nested_tags)
        if first_tag:
            option, match = first_tag
            buffer.position = match.start()  # The tag is read again below.
            has_children = option.value is _Tag.START
            # An empty element is the empty string if the schema allows a string.
            if has_children or "string" not in types:
                has_items = not has_children or match[option.slot_groups["key"]] == self._codec.item
                is_list = "array" in types and (has_items or "object" not in types)
                name = yield from self._read_children(buffer, cursor, depth, is_list=is_list)
                if end_name not in (None, name):
                    raise CallSyntaxError(f"the element {end_name!r} has the end tag {name!r}")
                return
        yield from self._read_text(buffer, cursor, end_name, is_sibling)

    def _read_text(
        self,
        buffer: ParserBuffer,
        cursor: SchemaCursor,
        end_name: str | None,
        is_sibling: Callable[[str], bool],
    ) -> TextReader[None]:
        """Read an element without children. A sibling or the call's end may replace its end tag."""
        contains_tag = False

        def find_end(option: CompiledOption[_Tag], match: re.Match[str]) -> int:
            nonlocal contains_tag
            if option.value is not _Tag.END and not self._repairs_markup:
                return NOT_A_DELIMITER
            if option.value is _Tag.MISSING_END:
                return match.start()
            if option.value is _Tag.EMPTY:
                if not contains_tag:
                    _check_quoted_tag(buffer, match)
                contains_tag = True
                return NOT_A_DELIMITER
            name = match[option.slot_groups["key"]]
            if option.value is _Tag.END:
                is_delimiter = end_name in (None, name)
            else:
                is_delimiter = is_sibling(name) and bool(self._namespace) and not contains_tag
                if is_delimiter:
                    is_delimiter = not is_quoting(buffer.get_checkpoint_text(match.start()))
            is_damaged = "<" in name if option.value is _Tag.END else name == end_name
            if is_damaged and self._namespace and self._repairs_markup and not contains_tag:
                _check_quoted_tag(buffer, match)
            contains_tag = contains_tag or not is_delimiter
            return match.start() if is_delimiter else NOT_A_DELIMITER

        types = cursor.types
        option, match = yield from read_typed_value(
            buffer, cursor, types, self._delimiters, find_end
        )
        if option.value is _Tag.END:
            if contains_tag and "string" not in types:
                raise CallSyntaxError("a value that cannot be a string contains markup")
            return
        buffer.position = match.start()
        # An end tag without its namespace may be either markup or text.
        if contains_tag or buffer.get_checkpoint_text().endswith(f"</{end_name}>"):
            raise CallSyntaxError("the end of a value is ambiguous")
        buffer.report_repair(RepairType.MISSING_END_TAG, self._codec.close)


def _check_quoted_tag(buffer: ParserBuffer, match: re.Match[str]) -> None:
    """Raise CallSyntaxError unless the value quotes the tag at `match`."""
    if not is_quoting(buffer.get_checkpoint_text(match.start())):
        raise CallSyntaxError("the end of a value is ambiguous")
