"""The markup with which a call or a reasoning block starts, in any known format."""

import functools
import re
from collections.abc import Collection

from callwright.formats.catalog import FORMATS
from callwright.formats.codecs import Json
from callwright.formats.description import Block, Format, Frame
from callwright.formats.markup import SLOT_PATTERN

# Llama's format for tools that a system prompt defines. No chat template renders it, but Groq
# returns it in `failed_generation`, often with a misplaced bracket.
_FUNCTION_TAG_FRAMES = (
    Frame("<function={name}>", Json(), "</function>"),
    Frame("<function={name}", Json(), "</function>"),
    Frame("<function={name}", Json(), "></function>"),
    Frame("<function={name}=", Json(), "</function>"),
    Frame("<function={name}(", Json(), ")</function>"),
)
RECOVERABLE_FORMATS = (
    *FORMATS.values(),
    *(Format("function_tag", frame) for frame in _FUNCTION_TAG_FRAMES),
)
# Llama often starts an untagged call with a field that its format does not have.
_TYPED_ENVELOPE_HEADER = ('{"type":"function","name":"', '"')
# The first characters of the markers that are recognized after other text.
MARKER_START = re.compile(r"[<\[\]]")


class MarkupIndex:
    """Finds where markup may start. Only the parser can confirm that it is a call."""

    def __init__(self) -> None:
        markers: set[str] = set()
        blocks: set[Block] = set()
        call_markers: set[str] = set()
        # For calls without a marker: the text before the tool name, and the character after it.
        self._untagged_headers: set[tuple[str, str]] = {_TYPED_ENVELOPE_HEADER}
        for fmt in RECOVERABLE_FORMATS:
            if fmt.message_start:
                markers.add(fmt.message_start)
            else:
                blocks.update(block for block in fmt.reasoning if not block.open[0].isalpha())
            for frame in fmt.frames:
                marker = fmt.get_inline_marker(frame)
                if MARKER_START.match(marker):
                    (markers if fmt.message_start else call_markers).add(marker)
                else:
                    self._add_untagged_header(frame)
        self._header_start_characters = {prefix[:1] for prefix, _ in self._untagged_headers}
        markers |= call_markers
        self.call_markers = tuple(call_markers)  # A message header can also introduce text.
        # The longest start tag is first, because one can be a prefix of another.
        self.reasoning_blocks = sorted(blocks, key=lambda block: -len(block.open))
        self.reasoning_start_characters = frozenset(block.open[0] for block in blocks)
        self.find_marker = re.compile("|".join(map(re.escape, sorted(markers)))).search
        self._max_marker_length = max(map(len, markers))
        self._marker_prefixes = {marker[:end] for marker in markers for end in range(len(marker))}

    def _add_untagged_header(self, frame: Frame) -> None:
        header = _normalize_header(frame.section.open + frame.call_prefix)
        prefix, name_slot, suffix = header.partition("{name}")
        if name_slot and not SLOT_PATTERN.search(prefix) and not prefix.startswith("`"):
            # Python's call syntax is the only one whose name is followed directly by arguments.
            self._untagged_headers.add((prefix, SLOT_PATTERN.sub("", suffix)[:1] or "("))

    def find_partial_marker(self, text: str) -> int:
        """Return the index from which `text` is a prefix of a marker, or else its length."""
        for match in MARKER_START.finditer(text, max(len(text) - self._max_marker_length, 0)):
            if text[match.start() :] in self._marker_prefixes:
                return match.start()
        return len(text)

    def match_untagged_call(self, text: str, tool_names: Collection[str]) -> bool | None:
        """Return whether `text` starts a call that has no marker, or None if it is too short."""
        first_character = text[0]
        if first_character not in self._header_start_characters and not any(
            name.startswith(first_character) for name in tool_names
        ):
            return False  # The fast path, for most free text.
        text = _normalize_header(text)
        result: bool | None = False
        for prefix, delimiter in self._untagged_headers:
            if text.startswith(prefix):
                name, has_delimiter, _ = text[len(prefix) :].partition(delimiter)
                if has_delimiter and name in tool_names:
                    return True
                if not has_delimiter and any(other.startswith(name) for other in tool_names):
                    result = None
            elif prefix.startswith(text):
                result = None
        return result


@functools.cache
def get_markup_index() -> MarkupIndex:
    return MarkupIndex()


def _normalize_header(text: str) -> str:
    return "".join(text.split()).replace("'", '"')
