"""Compile a format's marker table into the patterns that the readers match."""

import functools

from callwright.formats.codecs import Tagged
from callwright.formats.description import Block, Format, Frame
from callwright.formats.marker_table import CallPosition, MarkerRule, MarkerTable, ParserState
from callwright.formats.markup import SLOT_PATTERN, get_literal_prefix
from callwright.parsing.argument_readers import create_arguments_reader
from callwright.parsing.header_repair import HeaderRepairer
from callwright.parsing.patterns import MarkupOption, MarkupPattern
from callwright.parsing.unparsed_calls import LAST_MARKUP_CHARACTERS, UnparsedCallDetector


class MarkerPatterns:
    """The patterns and argument readers of one format. Each pattern is compiled on first use."""

    def __init__(
        self, fmt: Format, call_position: CallPosition, repairs_markup: bool, repairs_values: bool
    ) -> None:
        self.repairs_markup = repairs_markup
        self.reports_unparsed_calls = repairs_markup and call_position == "anywhere"
        self.fmt = fmt
        self._table = MarkerTable(fmt, call_position)
        self.get_arguments_reader = functools.cache(
            functools.partial(
                create_arguments_reader,
                table=self._table,
                repairs_markup=repairs_markup and repairs_values,
            )
        )
        self.get_state_pattern = functools.cache(self._compile_state_pattern)
        self.get_section_pattern = functools.cache(self._compile_section_pattern)
        self.get_recovery_pattern = functools.cache(self._compile_recovery_pattern)

    def _compile_state_pattern(
        self, state: ParserState, block: Block | None
    ) -> MarkupPattern[MarkerRule]:
        options = _list_options(self._table.list_rules(state, block))
        if self.repairs_markup:
            options += self.header_repairer.list_triggers(state, options)
        return MarkupPattern(options)

    @functools.cached_property
    def header_repairer(self) -> HeaderRepairer:
        return HeaderRepairer(self._table)

    @functools.cached_property
    def unparsed_call_detector(self) -> UnparsedCallDetector:
        return UnparsedCallDetector(self.fmt)

    def _compile_section_pattern(self, frame: Frame) -> MarkupPattern[MarkerRule] | None:
        rules = self._table.list_rules_after_call(frame)
        return _compile_rules(rules, skips_whitespace=True) if rules else None

    def _compile_recovery_pattern(self, frame: Frame) -> MarkupPattern[MarkerRule]:
        return _compile_rules(self._table.list_recovery_rules(frame))

    def is_plain_text(self, first_chunk: str) -> bool:
        """Return whether `first_chunk` has no surrounding whitespace and no start of a marker."""
        first_characters, text_pattern = self._first_chunk_patterns
        if not first_chunk or first_chunk.startswith(first_characters):
            return False
        if first_chunk[-1] in LAST_MARKUP_CHARACTERS:
            return False
        return first_chunk.strip() == first_chunk and not text_pattern.find_match(first_chunk)

    @functools.cached_property
    def _first_chunk_patterns(self) -> tuple[tuple[str, ...], MarkupPattern[MarkerRule]]:
        boundary_pattern = self.get_state_pattern(ParserState.BEFORE_TEXT, None)
        return boundary_pattern.first_characters, self.get_state_pattern(ParserState.TEXT, None)

    # The remaining methods classify `unread_text`, a partial match at the end of the output.

    def is_unfinished_call(self, unread_text: str, *, accepts_lone_marker: bool) -> bool:
        """Return whether `unread_text` continues past the first line of a call's markup.

        If `accepts_lone_marker` is true, the call's marker alone is sufficient.
        """
        for frame in self._table.frames:
            if frame.marker and unread_text.startswith(frame.marker):
                first_line = get_literal_prefix(frame.start_markup).strip().partition("\n")[0]
                if accepts_lone_marker or not first_line.startswith(unread_text):
                    return True
        return False

    def is_final_marker(self, unread_text: str) -> bool:
        """Return whether `unread_text` is a marker that may end the output, and is not text."""
        fmt = self.fmt
        # A reasoning start tag that ends in a word stays unread until the next character arrives.
        if unread_text.startswith(tuple(block.open for block in fmt.reasoning)):
            return True
        blocks = fmt.content + fmt.reasoning if fmt.message_start else fmt.content
        end_tags = [block.close.strip() for block in blocks]
        marker = unread_text.strip()
        return bool(marker) and marker in (*fmt.stops, *fmt.end_tokens, *end_tags)

    def infer_stop_marker(self, unread_text: str) -> str:
        """Return the stop marker that ends a call without arguments, or the empty string.

        Engines remove that marker from the output, and some frames have no other end tag.
        """
        frame = self.fmt.frame
        message_end_tags = self._table.message_end_tags
        if not isinstance(frame.body, Tagged) or frame.close or not message_end_tags:
            return ""
        header_end = SLOT_PATTERN.split(frame.open)[-1].strip()
        return message_end_tags[-1] if unread_text.rstrip().endswith(header_end) else ""


@functools.lru_cache(maxsize=256)
def get_marker_patterns(
    fmt: Format, call_position: CallPosition, repairs_markup: bool, repairs_values: bool = True
) -> MarkerPatterns:
    return MarkerPatterns(fmt, call_position, repairs_markup, repairs_values)


def _compile_rules(
    rules: list[MarkerRule], *, skips_whitespace: bool = False
) -> MarkupPattern[MarkerRule]:
    return MarkupPattern(_list_options(rules), skips_whitespace=skips_whitespace)


def _list_options(rules: list[MarkerRule]) -> list[MarkupOption[MarkerRule]]:
    return [
        MarkupOption(
            rule, rule.markup, successor, rule.next_character, rule.is_final, rule.is_quotable
        )
        for rule in rules
        for successor in rule.successors or ("",)
    ]
