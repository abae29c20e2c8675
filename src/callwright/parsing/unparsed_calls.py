"""Find call markup in text that the parser has emitted, so that no call is lost silently.

The marker patterns need the start of a call to be almost intact. This check runs once, at the end
of the turn, and recognizes the remainder of a call.
"""

import difflib
import re
from typing import NamedTuple

from callwright.formats.codecs import Python, Tagged
from callwright.formats.description import Format
from callwright.formats.markup import (
    PLACEHOLDER_CODE_POINTS,
    get_literal_prefix,
    is_tag,
    split_tags,
)
from callwright.parsing.approximate import INSIDE_SENTENCE
from callwright.parsing.header_repair import ToolPredicate

_CODE = re.compile(r"(`{3,}).*?(?:\1|\Z)|`[^`\n]*`", re.DOTALL)
_SENTENCE_CONTINUATION = re.compile(r" [^\W\d]+[ .,]|[`'\".,;:!?)]")
_TOOL_NAME = re.compile(r"\w[\w-]*")
_QUALIFIED_TOOL_NAME = re.compile(r"\w[\w./-]*")
# The start of the text, and what remains there of a marker or a separator, but not a word.
_DAMAGED_MARKER = r"\A\s*+(?!\w+[:.,]?\s)\S{0,48}?[\s\[{]{0,16}"
_JSON_CALL = re.compile(
    _DAMAGED_MARKER + r"\W{0,2}name\W{1,6}(\w[\w./-]*+)\W{1,6}(?:arguments|parameters|args)\b"
)
_PYTHON_CALL = re.compile(
    r"\A\s*+(?P<tag><[^<>\s]{1,48}>)?[\s,]{0,16}(?P<list>[\[(]+)?(?P<name>\w[\w.-]*+)"
    # Outside a list, only keyword arguments indicate a call.
    r"(?(list)(?:[(\[{=]|\)\w)|\((?:\w+=|\)))"
)
# The tool name and the first keyword are joined, as in `[writetext="x")]`.
_CALL_WITHOUT_PARENTHESIS = re.compile(r"\A\s*+\[(\w{1,128})=")
# A call, even a damaged one, ends in one of these. Most text does not.
LAST_MARKUP_CHARACTERS = frozenset((*"<>[]{})|｜;", *map(chr, PLACEHOLDER_CODE_POINTS)))
_BRACKETS = "<>[]{}"
_MAX_FRAGMENT_LENGTH = 80
_MIN_SIMILARITY = 0.8


class TextSegment(NamedTuple):
    """The text from one marker to the next, or to the end of the output if `is_last` is true."""

    text: str
    is_last: bool


class UnparsedCallDetector:
    """Classifies the text segments of one format."""

    def __init__(self, fmt: Format) -> None:
        self._has_python_calls = isinstance(fmt.frame.body, Python)
        markups = [
            markup
            for frame in fmt.frames
            for markup in (frame.start_markup, frame.close, frame.separator, frame.section.close)
        ]
        if isinstance(body := fmt.frame.body, Tagged):
            markups += (body.open, body.close)
        self._markup = "\n".join(markups)
        tags = [part for markup in markups for part in split_tags(markup) if is_tag(part)]
        self._section_start = fmt.frame.section.open.strip()
        self._tags = tuple(dict.fromkeys(map(get_literal_prefix, tags)))

    def has_call_markup(
        self, segment: TextSegment, is_tool: ToolPredicate, turn_has_calls: bool
    ) -> bool:
        """Return whether `segment` has a damaged call, or is a fragment of another call."""
        if turn_has_calls and self._is_fragment(segment):
            return True
        text = _CODE.sub("`", segment.text)
        if self._starts_with_call(text, is_tool):
            return True
        tag_count = sum(_has_unquoted_tag(text, tag) for tag in self._tags)
        if tag_count != 1:
            return tag_count > 1
        names = {*_TOOL_NAME.findall(text), *_QUALIFIED_TOOL_NAME.findall(text)}
        return any(map(is_tool, names))

    def _is_fragment(self, segment: TextSegment) -> bool:
        """Return whether `segment` is only brackets, is part of the markup, or resembles a tag."""
        text = segment.text.strip()
        if len(text) > _MAX_FRAGMENT_LENGTH:
            return False
        if text in self._markup or not text.strip(_BRACKETS):
            return True
        if segment.is_last:
            return False  # An end token that the format does not list may resemble its tags.
        candidates = (*self._tags, self._section_start)
        is_similar = difflib.get_close_matches(text, candidates, n=1, cutoff=_MIN_SIMILARITY)
        is_reordered = sorted(text) in map(sorted, self._tags)
        return bool(is_similar) or is_reordered

    def _starts_with_call(self, text: str, is_tool: ToolPredicate) -> bool:
        if match := _JSON_CALL.match(text):
            return is_tool(match[1])
        if self._has_python_calls and (match := _CALL_WITHOUT_PARENTHESIS.match(text)):
            return any(is_tool(match[1][:length]) for length in range(1, len(match[1]) + 1))
        if match := _PYTHON_CALL.match(text):
            return (self._has_python_calls or match["tag"] in self._tags) and is_tool(match["name"])
        return False


def _has_unquoted_tag(text: str, tag: str) -> bool:
    """Return whether `tag` occurs in `text` outside a sentence."""
    for match in re.finditer(re.escape(tag), text):
        preceding_text = text[max(match.start() - 2, 0) : match.start()]
        if not (
            INSIDE_SENTENCE.search(preceding_text)
            or _SENTENCE_CONTINUATION.match(text, match.end())
        ):
            return True
    return False
