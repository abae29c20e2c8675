"""Adjustments for the values in which the mask rejected the model's most likely token.

The engine gives character offsets in the raw output. To find an offset's JSON pointer in any
format, we parse the output again with a one-character edit there and see which value changes.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.conversation import Schema
from callwright.decoding.preprocessor import PreprocessedRequest, RequestPreprocessor
from callwright.decoding.relaxation import VALUE_KEYWORDS
from callwright.events import Event, Turn
from callwright.jsontext import format_pointer
from callwright.schema.references import REFERENCE_KEYWORDS, SchemaDocument, as_list

_MAX_ADJUSTMENTS = 8
_MAX_LOCATED_OFFSETS = 32  # Each costs up to two parses of the output.
_EDIT = "7"  # A digit is valid inside both a string and a number.
_LITERAL = re.compile(r'"(?:[^"\\]|\\.)*"|[\w.+-]+')
_WORD_SUFFIX = re.compile(r"[\w.+-]+\Z")
_MAX_WORD_LENGTH = 64

type JsonPath = tuple[str | int, ...]


class _Scalar(NamedTuple):
    """A string, number, boolean or null in the parsed output."""

    tool_name: str | None  # None in a response format.
    call_index: int
    path: JsonPath
    value: object

    @property
    def location(self) -> tuple[str | None, int, JsonPath]:
        return self.tool_name, self.call_index, self.path


def describe_rejections(
    preprocessor: RequestPreprocessor,
    preprocessed: PreprocessedRequest,
    segments: Sequence[str | int],
    offsets: Sequence[int],
) -> list[Adjustment]:
    """Return one adjustment for each enum, const or pattern value that contains an offset."""
    request = preprocessed.plan.request
    schemas: dict[str | None, Any] = {tool.name: tool.parameters for tool in request.tools}
    schemas[None] = request.response_format and request.response_format.schema
    output = _RawOutput(preprocessor, preprocessed, segments)
    adjustments: dict[Adjustment, None] = {}
    value_end = -1
    located_count = 0
    for offset in offsets:
        if offset <= value_end:
            continue
        if located_count == _MAX_LOCATED_OFFSETS or len(adjustments) == _MAX_ADJUSTMENTS:
            break
        located_count += 1
        location = output.locate_offset(offset)
        if not location:
            continue
        scalar, remaining_length = location
        value_end = offset + remaining_length
        if match := _find_keyword(schemas.get(scalar.tool_name) or {}, scalar.path):
            keyword, path = match
            field = "response_format" if scalar.tool_name is None else f"tools.{scalar.tool_name}"
            detail = (
                "the grammar rejected the model's most likely token "
                f"in the {keyword} value at {format_pointer(path) or 'the root'}"
            )
            adjustments[Adjustment(field, AdjustmentAction.TOKEN_REJECTED, detail)] = None
    return list(adjustments)


class _RawOutput:
    """A turn's unparsed text, which can be edited and parsed again."""

    def __init__(
        self,
        preprocessor: RequestPreprocessor,
        preprocessed: PreprocessedRequest,
        segments: Sequence[str | int],
    ) -> None:
        self._preprocessor = preprocessor
        self._preprocessed = preprocessed
        self._special_spans: list[tuple[int, int]] = []
        texts = []
        length = 0
        for segment in segments:
            text = segment if isinstance(segment, str) else preprocessor.token_strings[segment]
            if isinstance(segment, int):
                self._special_spans.append((length, length + len(text)))
            texts.append(text)
            length += len(text)
        self._text = "".join(texts)
        self._scalars = self._parse_scalars(0, 0, "")

    def locate_offset(self, offset: int) -> tuple[_Scalar, int] | None:
        """Return the scalar at `offset` and its length after it; None in a key or in markup."""
        if self._text.endswith("\\", 0, offset):  # Do not split an escape sequence.
            offset = len(self._text[:offset].rstrip("\\"))
        if change := self._find_changed_scalar(offset, offset):
            scalar, edited_value = change
            if not isinstance(scalar.value, str):
                return scalar, 0
            original = scalar.value
            edited = str(edited_value)
            if len(edited) != len(original) + len(_EDIT):
                return None  # The edit was inside the end tag of an unquoted value.
            return scalar, len(original) - _find_first_difference(original, edited)
        # No digit can be inserted in `true`, after `0` or before a quote, so replace the literal.
        prefix = _WORD_SUFFIX.search(self._text, max(0, offset - _MAX_WORD_LENGTH), offset)
        literal = _LITERAL.match(self._text, prefix.start() if prefix else offset)
        if not literal:
            return None
        change = self._find_changed_scalar(*literal.span())
        if not change:
            return None
        scalar, edited_value = change
        return (scalar, 0) if str(edited_value) == _EDIT else None

    def _find_changed_scalar(self, start: int, end: int) -> tuple[_Scalar, object] | None:
        """Return the only scalar that editing this span changes, and its new value."""
        edited_scalars = self._parse_scalars(start, end, _EDIT)
        edited_locations = [scalar.location for scalar in edited_scalars]
        if edited_locations != [scalar.location for scalar in self._scalars]:
            return None
        pairs = zip(self._scalars, edited_scalars, strict=True)
        changes = [(old, new.value) for old, new in pairs if repr(old.value) != repr(new.value)]
        return changes[0] if len(changes) == 1 else None

    def _parse_scalars(self, start: int, end: int, replacement: str) -> list[_Scalar]:
        """Parse the output with the span from `start` to `end` replaced."""
        text = self._text[:start] + replacement + self._text[end:]
        shift = len(text) - len(self._text)
        parser = self._preprocessor.create_parser(self._preprocessed)
        events: list[Event] = []
        position = 0
        for token_start, token_end in self._special_spans:
            if token_start >= end:
                token_start += shift
                token_end += shift
            elif token_end > start:
                return []  # The edit overlaps a special token.
            events += parser.feed(text[position:token_start])
            events += parser.feed_token(text[token_start:token_end])
            position = token_end
        events += parser.feed(text[position:])
        turn = Turn.from_events(events + parser.finish())
        documents: list[tuple[str | None, str]] = [
            (call.name, call.arguments) for call in turn.calls
        ]
        if self._preprocessed.plan.request.response_format and not documents:
            documents = [(None, turn.text)]
        try:
            return [
                _Scalar(tool_name, call_index, path, value)
                for call_index, (tool_name, document) in enumerate(documents)
                for path, value in _iterate_scalars(json.loads(document), ())
            ]
        except (ValueError, RecursionError):
            return []


def _find_first_difference(original: str, edited: str) -> int:
    for index, character in enumerate(original):
        if character != edited[index]:
            return index
    return len(original)


def _iterate_scalars(value: object, path: JsonPath) -> Iterator[tuple[JsonPath, object]]:
    if isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        for key, member in members:
            yield from _iterate_scalars(member, (*path, key))
    else:
        yield path, value


def _find_keyword(root: Schema, path: JsonPath) -> tuple[str, JsonPath] | None:
    """Return the innermost of VALUE_KEYWORDS along `path`, and the path of its value.

    A key that the schema does not declare is the model's text, so it is replaced with `*`.
    """
    document = SchemaDocument(root)
    branches = _expand_branches([root], document)
    redacted_path: JsonPath = ()
    match = None
    for step in (*path, None):
        for keyword in VALUE_KEYWORDS:
            if any(keyword in branch for branch in branches):
                match = keyword, redacted_path
                break
        if step is None:
            break
        is_declared = any(step in _get_mapping(branch, "properties") for branch in branches)
        redacted_path += (step if is_declared or isinstance(step, int) else "*",)
        children = [child for branch in branches for child in _get_children(branch, step)]
        branches = _expand_branches(children, document)
    return match


def _get_children(schema: Schema, step: str | int) -> list[object]:
    """Return the subschemas that may apply to the item or property `step`."""
    if isinstance(step, int):
        prefix_items = as_list(schema.get("prefixItems") or schema.get("items"))
        if step < len(prefix_items):
            return [prefix_items[step]]
        return [schema.get(key) for key in ("items", "additionalItems", "unevaluatedItems")]
    properties = _get_mapping(schema, "properties")
    if step in properties:
        return [properties[step]]
    fallbacks = [schema.get("additionalProperties"), schema.get("unevaluatedProperties")]
    return [*_get_mapping(schema, "patternProperties").values(), *fallbacks]


def _get_mapping(schema: Schema, keyword: str) -> dict[Any, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def _expand_branches(schemas: list[object], document: SchemaDocument) -> list[Schema]:
    """Return `schemas` and every schema that they apply to the same value."""
    branches: dict[int, Schema] = {}
    pending = list(schemas)
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in branches:
            branches[id(schema)] = schema
            pending += [document.resolve_target(schema, keyword) for keyword in REFERENCE_KEYWORDS]
            pending += [schema.get("then"), schema.get("else")]
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += as_list(schema.get(keyword))
    return list(branches.values())
