"""Read the text between a call's bracketed arguments and the end of the call."""

import difflib
import re
from enum import Enum, auto

from msgspec.structs import replace

from callwright.events import RepairType
from callwright.formats.codecs import Envelope
from callwright.formats.description import Frame
from callwright.formats.marker_table import MarkerTable
from callwright.formats.markup import get_first_tag, join_markup
from callwright.parsing.arguments import CallContext
from callwright.parsing.brace_repair import SourceOffset, repair_extra_brace
from callwright.parsing.buffer import CallSyntaxError, EndOfOutput, ParserBuffer, TextReader
from callwright.parsing.json_arguments import CODE_FENCE
from callwright.parsing.literals import LiteralReader
from callwright.parsing.patterns import WHITESPACE, MarkupOption, MarkupPattern

_MIN_TAG_SIMILARITY = 0.8
_match_tag = re.compile(rf"{WHITESPACE}(<[^<>\s]{{0,64}}+(?:>|(?P<partial>\Z)))").match


class _Token(Enum):
    END_TAG = auto()
    PARTIAL_END_TAG = auto()  # The end tag consists of several tags, and the first is missing.
    SUCCESSOR = auto()  # Markup that follows a call.
    NEXT_OBJECT = auto()
    MEMBER = auto()  # The arguments continue, so an earlier brace was an extra one.
    STRING_REMAINDER = auto()  # The last brace may be inside a string with unescaped quotes.
    BRACE = auto()
    BRACKET = auto()
    FENCE = auto()


def list_end_tags(frame: Frame, table: MarkerTable) -> list[str]:
    """Return the markup that proves that a call of `frame` has ended, even if a brace is open."""
    tags = table.list_call_end_tags(frame) or [frame.section.close]
    # An end tag that consists only of brackets also occurs inside arguments.
    return [tag for tag in tags if tag.strip().strip("]}")]


class CallEndReader:
    """Reads through the end tag of `frame`. Without one, it reads only extra brackets."""

    def __init__(self, frame: Frame, table: MarkerTable, literals: LiteralReader) -> None:
        self._literals = literals
        self._canonical_end_tag = frame.close.rstrip()
        self._end_tag = frame.close.strip()
        self._is_distinctive = bool(self._end_tag.strip("]}"))
        # After an end tag that is only a bracket, extra brackets may still follow.
        self._after_bracket = None
        if self._end_tag and not self._is_distinctive:
            self._after_bracket = CallEndReader(replace(frame, close=""), table, literals)
        options = []
        if self._end_tag:
            options.append(MarkupOption(_Token.END_TAG, self._end_tag))
        if self._is_distinctive:
            options += self._list_end_tag_repairs(frame, table)
        if not self._end_tag:
            options.append(MarkupOption(_Token.MEMBER, ', "{key}":'))
            options += [MarkupOption(_Token.STRING_REMAINDER, text) for text in "\"')"]
        options.append(MarkupOption(_Token.BRACE, "}"))
        if not frame.section.close.strip().startswith("]"):
            options.append(MarkupOption(_Token.BRACKET, "]"))
        self._tokens = MarkupPattern(options, skips_whitespace=True)
        self._closing_fence = MarkupPattern([MarkupOption(None, CODE_FENCE)], skips_whitespace=True)

    def _list_end_tag_repairs(self, frame: Frame, table: MarkerTable) -> list[MarkupOption[_Token]]:
        fmt = table.fmt
        next_call = join_markup(frame.open, table.list_call_successors(frame)[0])
        successors = [next_call, frame.section.close, *fmt.stops, *fmt.end_tokens]
        options = [
            MarkupOption(_Token.SUCCESSOR, markup) for markup in successors if markup.strip()
        ]
        first_tag = CODE_FENCE if self._end_tag.startswith("`") else get_first_tag(self._end_tag)
        if suffix := self._end_tag.removeprefix(first_tag):
            options.append(MarkupOption(_Token.PARTIAL_END_TAG, suffix))
        options.append(MarkupOption(_Token.FENCE, CODE_FENCE))
        if isinstance(frame.body, Envelope):
            options += [MarkupOption(_Token.NEXT_OBJECT, text, "{") for text in ",;"]
            options.append(MarkupOption(_Token.NEXT_OBJECT, "", "{"))
        return options

    def skip_end_tag(self, buffer: ParserBuffer) -> bool:
        """Return True if the call ends next without a repair, and consume its end tag."""
        if self._after_bracket:
            return False
        if self._canonical_end_tag:
            if not buffer.text.startswith(self._canonical_end_tag, buffer.position):
                return False
            buffer.position += len(self._canonical_end_tag)
            return True
        return not self._tokens.regex.match(buffer.text, buffer.position)

    def read_call_end(
        self, call: CallContext, start: SourceOffset | None, is_fenced: bool
    ) -> TextReader[bool]:
        """Read to the end of the call whose arguments are at `start`.

        Return True if the object of another call follows inside the same tags.
        """
        buffer = call.buffer
        has_extra_brace = False
        try:
            if buffer.position == len(buffer.text):
                yield None  # The output usually ends here, and this is cheaper than `read_markup`.
            while found := (yield from buffer.read_markup(self._tokens)):
                match found[0].value:
                    case _Token.END_TAG if self._after_bracket:
                        return (yield from self._after_bracket.read_call_end(call, start, False))
                    case _Token.END_TAG:
                        return False
                    case _Token.NEXT_OBJECT:
                        return True
                    case _Token.MEMBER:
                        raise CallSyntaxError("a key follows the closing brace of the arguments")
                    case _Token.STRING_REMAINDER if "\n" in found[1][0]:  # It starts free text.
                        buffer.position = found[1].start()
                        break
                    case _Token.STRING_REMAINDER:
                        raise CallSyntaxError("the last string may continue after the arguments")
                    case _Token.SUCCESSOR | _Token.PARTIAL_END_TAG as token:
                        if token is _Token.SUCCESSOR:
                            buffer.position = found[1].start()
                        self._report_missing_end_tag(buffer)
                        return False
                    case _Token.BRACE if not has_extra_brace:
                        has_extra_brace = True
                        parameters = call.create_parameters_cursor()
                        repair_extra_brace(buffer, start, self._literals, parameters)
                    case _Token.BRACKET:
                        buffer.report_repair(RepairType.BRACKET, "a square bracket ends the call")
                    case _Token.FENCE:
                        buffer.report_repair(RepairType.CODE_FENCE, "the JSON is in a code fence")
            if self._end_tag:
                yield from self._read_misspelled_end_tag(buffer)
            elif is_fenced:
                yield from buffer.read_markup(self._closing_fence)
        except EndOfOutput:
            if not self._end_tag:
                return False
            is_blank = not buffer.text[buffer.position :].strip()
            if buffer.is_truncated or not is_blank or not self._is_distinctive:
                raise
            self._report_missing_end_tag(buffer)
        return False

    def _report_missing_end_tag(self, buffer: ParserBuffer) -> None:
        buffer.report_repair(RepairType.MISSING_END_TAG, f"the call lacks {self._end_tag}")

    def _read_misspelled_end_tag(self, buffer: ParserBuffer) -> TextReader[None]:
        match = _match_tag(buffer.text, buffer.position)
        while match and match["partial"] is not None:
            yield None
            match = _match_tag(buffer.text, buffer.position)
        tag = match[1] if match else ""
        if (
            not match
            or difflib.SequenceMatcher(None, tag, self._end_tag).ratio() < _MIN_TAG_SIMILARITY
        ):
            raise CallSyntaxError("expected the end tag of the call")
        buffer.position = match.end()
        buffer.report_repair(RepairType.MISSPELLED_TAG, f"a variant of {self._end_tag}")
