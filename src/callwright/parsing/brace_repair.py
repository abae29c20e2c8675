"""Decide whether a missing or extra final brace has only one reading.

In `{"a": {"x": 1, "b": 2}`, the missing brace may follow `1` or `2`. In `{"a": {"x": 1}, "b": 2}}`,
the extra one may be the first or the last. The tool's schema must tell which object has the key.
"""

import itertools
import json
from collections.abc import Collection
from typing import Any

from callwright.events import RepairType
from callwright.jsontext import iter_objects
from callwright.parsing.buffer import CallSyntaxError, ParserBuffer
from callwright.parsing.literals import LiteralReader, create_text_buffer
from callwright.schema.cursor import SchemaCursor

# The number of retained chunks, and the number of their characters that were unread.
type SourceOffset = tuple[int, int]


def repair_missing_brace(
    buffer: ParserBuffer,
    start: SourceOffset | None,
    literals: LiteralReader,
    parameters: SchemaCursor,
    outer_keys: Collection[str] = (),
) -> None:
    """Report the repair for the arguments at `start`, or raise CallSyntaxError.

    `outer_keys` are the keys that may follow the arguments in an object around them.
    """
    arguments = _decode_arguments(buffer, start, literals)
    last_key = next(reversed(arguments), "")
    if last_key in outer_keys and not parameters.is_property_declared(last_key):
        raise CallSyntaxError(f"a closing brace is missing, possibly before the key {last_key!r}")
    if _may_close_earlier(arguments, parameters) or _has_bracket_in_string(arguments):
        raise CallSyntaxError("a closing brace is missing, and its position is ambiguous")
    buffer.report_repair(RepairType.BRACKET, "the last closing bracket is missing")


def repair_extra_brace(
    buffer: ParserBuffer,
    start: SourceOffset | None,
    literals: LiteralReader,
    parameters: SchemaCursor,
) -> None:
    """Report the repair for the arguments at `start`, or raise CallSyntaxError."""
    if _may_close_later(_decode_arguments(buffer, start, literals), parameters):
        raise CallSyntaxError("there is an extra closing brace, and its position is ambiguous")
    buffer.report_repair(RepairType.BRACKET, "an extra closing bracket follows the arguments")


def _decode_arguments(
    buffer: ParserBuffer, start: SourceOffset | None, literals: LiteralReader
) -> dict[str, Any]:
    """Read the arguments again, since their JSON was emitted. Return {} unless they are a dict."""
    if start is None:
        return {}
    chunk_count, unread_length = start
    retained = "".join(buffer.chunks)
    start_index = sum(map(len, buffer.chunks[:chunk_count])) - unread_length
    text = retained[start_index : len(retained) - len(buffer.text) + buffer.position]
    if text.startswith("`"):
        text = text[text.find("{") :]
    if not text.startswith(("{", "(")):
        return {}
    source = create_text_buffer(text + ("}" if text[0] == "{" else ")"), buffer.max_depth)
    for _ in literals.read_container(source):
        raise CallSyntaxError("the arguments have unbalanced brackets")
    # `len` replaces integer conversion, which is quadratic in the digit count.
    arguments: dict[str, Any] = json.loads("".join(source.arguments), parse_int=len)
    return arguments


def _is_declared_only_in(key: str, cursor: SchemaCursor, other_cursor: SchemaCursor) -> bool:
    return cursor.is_property_declared(key) and not other_cursor.is_property_declared(key)


def _has_bracket_in_string(arguments: dict[str, Any]) -> bool:
    """Return whether a string ends in an unmatched bracket, which may belong after its quote."""
    return any(
        value.endswith(closing) and value.count(closing) > value.count(opening)
        for member in iter_objects(arguments)
        for value in member.values()
        if isinstance(value, str)
        for opening, closing in ("{}", "()")
    )


def _may_close_earlier(parent: dict[str, Any], cursor: SchemaCursor) -> bool:
    """Return whether the last key of a final nested object could belong to its parent."""
    key, child = next(reversed(parent.items()), ("", None))
    if not isinstance(child, dict):
        return False
    child_cursor = cursor.get_property(key)
    if len(child) > 1:
        last_key = next(reversed(child))
        if last_key not in parent and not _is_declared_only_in(last_key, child_cursor, cursor):
            return True
    return _may_close_earlier(child, child_cursor)


def _may_close_later(parent: dict[str, Any], cursor: SchemaCursor) -> bool:
    """Return whether a key that follows a nested object could belong to that object."""
    for key, next_key in itertools.zip_longest(parent, itertools.islice(parent, 1, None)):
        child = parent[key]
        if not isinstance(child, dict):
            continue
        child_cursor = cursor.get_property(key)
        # A comma cannot follow the opening brace of an empty object.
        may_move = child and next_key is not None and next_key not in child
        if may_move and not _is_declared_only_in(next_key, cursor, child_cursor):
            return True
        if _may_close_later(child, child_cursor):
            return True
    return False
