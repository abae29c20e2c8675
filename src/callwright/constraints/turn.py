"""Build the grammar rules of a turn: reasoning, then text or a JSON response, then calls.

The rules do not depend on the tools. They reference three rules that each request defines.
"""

from msgspec import Struct
from msgspec.structs import replace

from callwright.constraints.call_starts import CallStartPatterns
from callwright.constraints.damaged_markup import list_bare_call_patterns
from callwright.constraints.expressions import (
    NOTHING,
    Concatenation,
    Expr,
    Grammar,
    RuleRef,
    build_choice,
    build_optional,
    build_repeat,
    build_sequence,
)
from callwright.constraints.free_text import (
    ANY_LOOKAHEAD,
    OPTIONAL_SHORT_WHITESPACE,
    WHITESPACE_LEXEME,
    WORD_CONTINUATION,
    FreeText,
    TextMarker,
    build_free_text,
)
from callwright.constraints.markup import build_markup_expression, build_markup_pattern
from callwright.conversation import ToolChoiceMode
from callwright.formats.description import Block, Format, Frame
from callwright.formats.marker_table import MarkerTable, MarkerType, ParserState, select_markup

CALL_FROM_NAME = RuleRef("named")  # A call to any tool, from its name through its arguments.
UNTAGGED_CALL = RuleRef("bare")  # The same from the start of the call, for an untagged frame.
JSON_RESPONSE = RuleRef("reply")  # The JSON text that `response_format` requires.

# Maps each marker that ends a run of free text to the expression that follows the marker.
type _Transitions = dict[str, Expr]


class TurnGrammarOptions(Struct, frozen=True):
    """The settings of a request that determine the structure of its turn."""

    mode: ToolChoiceMode
    max_calls: int
    in_reasoning: bool  # The prompt ends inside a reasoning block.
    may_reason: bool
    has_response_format: bool  # The request has a `response_format`.


class TurnGrammarBuilder:
    """Adds the rules for a turn of format `fmt` under `policy` to `grammar`."""

    def __init__(self, fmt: Format, policy: TurnGrammarOptions, grammar: Grammar) -> None:
        self._fmt = fmt
        self._policy = policy
        self._grammar = grammar
        self._table = MarkerTable(fmt)
        self._call_starts = CallStartPatterns(self._table, grammar.tokens)
        self._has_messages = bool(fmt.message_start)
        self._allows_text = policy.mode != "required" and not policy.has_response_format
        self._message_start = self._build_markup(fmt.message_start)
        # An engine that does not treat the stop markers as end tokens must be able to emit them.
        self._turn_end = build_optional(build_choice(*map(self._build_markup, fmt.stops)))
        self._call_transitions: _Transitions = {}
        call_alternatives = []
        for frame in _list_generated_frames(fmt):
            from_start, after_marker = self._build_calls(frame)
            call_alternatives.append(from_start)
            self._call_transitions[self._call_starts.get_marker(frame)] = after_marker
        self._calls = build_choice(*call_alternatives)

    def build_start_rule(self) -> Expr:
        """Add the turn's rules to the grammar, and return the body of its start rule."""
        fmt = self._fmt
        policy = self._policy
        answer = self._grammar.extract_rule(self._build_answer(), "answer")
        if self._has_messages:
            after_reasoning = build_sequence(self._message_start, answer)
        else:
            after_reasoning = build_sequence(
                "" if self._allows_text else OPTIONAL_SHORT_WHITESPACE, answer
            )
        leading_whitespace: Expr = ""
        if (self._allows_text or policy.in_reasoning) and not self._has_messages:
            leading_whitespace = build_optional(WHITESPACE_LEXEME)
        with_reasoning = []
        if policy.may_reason or policy.in_reasoning:
            for block in fmt.reasoning:
                start_tag = self._build_start_tag(block)
                reasoning = self._build_reasoning((block,), after_reasoning)
                with_reasoning.append(build_sequence(leading_whitespace, start_tag, reasoning))
        if policy.in_reasoning and fmt.reasoning:
            # Some models repeat the start tag that the prompt ends with.
            return build_choice(
                self._build_reasoning(fmt.reasoning, after_reasoning), *with_reasoning
            )
        return build_sequence(
            build_optional(self._message_start), build_choice(answer, *with_reasoning)
        )

    def _build_markup(self, markup: str) -> Expr:
        # The call marker is a separate lexeme, so it must be one in all markup that starts with it.
        frame = self._fmt.frame
        marker = self._call_starts.get_marker(frame)
        if not marker and not frame.is_untagged:
            marker = frame.section.open + _get_markup_before_name(frame)
        prefix = marker if markup.startswith(marker) else ""
        tokens = self._grammar.tokens
        return build_sequence(
            build_markup_expression(prefix, tokens),
            build_markup_expression(markup.removeprefix(prefix), tokens),
        )

    def _build_start_tag(self, block: Block) -> Expr:
        return self._build_markup(block.open if self._has_messages else block.open.strip())

    def _build_calls(self, frame: Frame) -> tuple[Expr, Expr]:
        """Return the turn's calls from their start, and from after a marker inside free text."""
        if self._policy.mode == "none":
            return NOTHING, NOTHING
        tokens = self._grammar.tokens
        continuation = self._build_call_continuation(frame)
        if frame.is_untagged:
            return build_sequence(UNTAGGED_CALL, continuation), NOTHING
        start_markup = frame.section.open + _get_markup_before_name(frame)
        marker = self._call_starts.get_marker(frame)
        if not marker:
            return build_sequence(
                build_markup_expression(start_markup, tokens), CALL_FROM_NAME, continuation
            ), NOTHING

        indent, _, suffix = start_markup.partition(marker)
        stripped_suffix = suffix.lstrip()
        whitespace = suffix.removesuffix(stripped_suffix)
        calls = self._grammar.extract_rule(
            build_sequence(
                build_markup_expression(stripped_suffix, tokens), CALL_FROM_NAME, continuation
            ),
            "calls",
        )
        if self._allows_text and not self._has_messages:
            indent = ""  # The preceding text includes it.
        from_start = build_sequence(
            build_optional(indent), build_markup_expression(marker, tokens), whitespace, calls
        )
        # No token is forced inside free text, so accepting non-canonical whitespace there is free.
        if whitespace or suffix.startswith(("[", "{", "<")):
            return from_start, build_sequence(build_optional(WHITESPACE_LEXEME), calls)
        return from_start, calls

    def _build_call_continuation(self, frame: Frame) -> Expr:
        """Return everything that follows the arguments of the first call."""
        grammar = self._grammar
        tokens = grammar.tokens
        max_calls = self._policy.max_calls
        before_name = _get_markup_before_name(frame)
        call_suffix = build_markup_expression(frame.call_suffix, tokens)
        next_call_prefix = build_markup_expression(frame.separator + before_name, tokens)
        turn_end = self._turn_end
        if frame.separator.isspace() and not frame.section.close and max_calls > 1:
            # A line break after a call must not force another call, nor its absence prevent one.
            next_call_prefix = build_choice(
                next_call_prefix, build_markup_expression(before_name, tokens)
            )
            turn_end = build_choice(turn_end, frame.separator)
        next_call = grammar.extract_rule(
            build_sequence(next_call_prefix, CALL_FROM_NAME, call_suffix), "another"
        )
        content_end: Expr = ""
        if not self._has_messages:
            content_end = build_optional(
                build_choice(*map(self._build_markup, self._table.content_end_tags))
            )
        more_calls = build_repeat(next_call, 0, max_calls - 1)
        section_end = build_sequence(
            build_markup_expression(frame.section.close, tokens), content_end, turn_end
        )
        return grammar.extract_rule(build_sequence(call_suffix, more_calls, section_end), "rest")

    def _build_inline_markers(self, transitions: _Transitions) -> tuple[TextMarker, ...]:
        """Return the markers inside free text. Those without a transition are forbidden."""
        allows_calls = self._policy.mode != "none"
        call_transitions = {} if self._has_messages else self._call_transitions
        call_successors = self._call_starts.map_successors(forbids_tags=not allows_calls)
        markers = {}
        for tag, successors in call_successors.items():
            markers[tag] = TextMarker(tag, call_transitions.get(tag, NOTHING), successors)
        text_rules = self._table.list_rules(ParserState.TEXT)
        end_types = (MarkerType.STOP, MarkerType.MESSAGE_START, MarkerType.CONTENT_END)
        for tag in select_markup(text_rules, *end_types):
            markers[tag] = TextMarker(tag)
        for tag, continuation in transitions.items():
            markers[tag.strip()] = TextMarker(tag.strip(), continuation)
        if allows_calls:
            for token in self._call_starts.list_quotable_tokens():
                markers.setdefault(token, TextMarker(token, NOTHING, ()))
        return tuple(markers.values())

    def _list_boundary_tags(self, transitions: _Transitions) -> list[str]:
        """Return the block tags that apply only at a boundary and are not in `transitions`."""
        rules = self._table.list_rules(ParserState.BEFORE_TEXT)
        tags = []
        for block in (*self._fmt.reasoning, *self._fmt.content):
            tags += [rule.markup for rule in rules if rule.block == block]
        return [tag.strip() for tag in tags if tag and tag not in transitions]

    def _build_reasoning(self, blocks: tuple[Block, ...], continuation: Expr) -> Expr:
        """Return reasoning that ends with the end tag of one of `blocks`, then `continuation`."""
        transitions = {
            block.close: self._grammar.extract_rule(continuation, "answer") for block in blocks
        }
        forbidden_starts = [
            build_markup_pattern(" " + tag) for tag in self._list_boundary_tags(transitions)
        ]
        markers = self._build_inline_markers(transitions)
        return build_free_text(self._grammar, FreeText(markers, False, tuple(forbidden_starts)))

    def _build_text(self, transitions: _Transitions) -> Expr:
        """Return text that ends at the end of the turn, at a call, or at one of `transitions`."""
        markers = self._build_inline_markers(dict.fromkeys(self._fmt.stops, "") | transitions)
        # The parser repairs a call's start only in text, and not in reasoning.
        call_marker = self._call_starts.get_marker(self._fmt.frame)
        variants = list_bare_call_patterns(self._table)
        markers = tuple(
            replace(marker, variants=variants) if marker.text == call_marker else marker
            for marker in markers
        )
        boundary_tags = self._list_boundary_tags(transitions)
        forbidden_starts = [build_markup_pattern(" " + tag) for tag in boundary_tags]
        forbidden_starts += self._call_starts.iter_leading_patterns()
        alternatives = []
        for marker in markers:
            is_call_marker = marker.lookaheads not in (ANY_LOOKAHEAD, ())
            if is_call_marker:
                forbidden_starts.append(build_markup_pattern(" " + marker.text))
                alternatives.append(self._build_leading_marker(marker, markers, boundary_tags))
        text = build_free_text(self._grammar, FreeText(markers, True, tuple(forbidden_starts)))
        return build_choice(text, *alternatives)

    def _build_leading_marker(
        self, marker: TextMarker, markers: tuple[TextMarker, ...], boundary_tags: list[str]
    ) -> Expr:
        """Return text that starts with the call marker `marker`.

        In that position the parser treats it as a quotation only before a space or punctuation.
        """
        start = self._build_markup(marker.text)
        continuation = marker.continuation
        if not self._has_messages and not isinstance(start, Concatenation):
            # The quotation must not complete a block tag that starts with the same characters.
            tag_suffixes = [
                build_markup_pattern(" " + tag.removeprefix(marker.text))
                for tag in boundary_tags
                if tag.startswith(marker.text)
            ]
            forbidden_starts = (*marker.lookaheads, *tag_suffixes, WORD_CONTINUATION)
            quotation = FreeText(markers, True, forbidden_starts, after_marker=True)
            continuation = build_choice(continuation, build_free_text(self._grammar, quotation))
        return build_sequence(build_optional(WHITESPACE_LEXEME), start, continuation)

    def _build_answer(self) -> Expr:
        """Return everything that follows the reasoning."""
        fmt = self._fmt
        calls = self._calls
        if not self._allows_text:
            return build_choice(calls, *self._list_answers_without_text())
        if self._has_messages:
            whitespace: Expr = ""
            alternatives = [calls]
            after_block = build_choice(self._turn_end, build_sequence(self._message_start, calls))
        else:
            whitespace = build_optional(WHITESPACE_LEXEME)
            alternatives = [self._build_text({})]
            if fmt.frame.is_untagged:
                alternatives.append(build_sequence(whitespace, calls))
            after_block = build_choice(
                self._turn_end, build_sequence(OPTIONAL_SHORT_WHITESPACE, calls)
            )
        for block in fmt.content:
            text = self._build_text(self._build_content_transitions(block, after_block))
            alternatives.append(build_sequence(whitespace, self._build_start_tag(block), text))
        return build_choice(*alternatives)

    def _build_content_transitions(self, block: Block, after_block: Expr) -> _Transitions:
        if not self._has_messages:
            # The parser accepts the end tag of any content block, regardless of the start tag.
            return dict.fromkeys(self._table.content_end_tags, after_block)
        if block.close:
            return {block.close: after_block}
        if block is self._fmt.content[-1]:
            return {self._fmt.message_start: self._calls}
        return {}

    def _list_answers_without_text(self) -> list[Expr]:
        """Return the alternatives for a JSON response, and for calls in or after an empty block."""
        fmt = self._fmt
        allows_response = self._policy.has_response_format and self._policy.mode != "required"
        response = JSON_RESPONSE if allows_response else NOTHING
        alternatives = [] if self._has_messages else [build_sequence(response, self._turn_end)]
        for block in fmt.content:
            start_tag = self._build_markup(block.open)
            end_tag = self._build_markup(block.close)
            if not self._has_messages or block.close == fmt.content[0].close:
                alternatives.append(build_sequence(start_tag, response, end_tag, self._turn_end))
            if not self._has_messages:
                alternatives.append(build_sequence(start_tag, build_optional(end_tag), self._calls))
        return alternatives


def _get_markup_before_name(frame: Frame) -> str:
    return frame.call_prefix.partition("{name}")[0]


def _list_generated_frames(fmt: Format) -> list[Frame]:
    """Return the format's frame and, if it is untagged, its tagged variants.

    A model whose calls need no marker often generates one, and the grammar must then continue.
    """
    frames = [fmt.frame]
    for frame in fmt.alternate_frames:
        has_section_tag = bool(frame.section.open) and not frame.is_untagged
        if (
            has_section_tag
            and replace(frame, section=fmt.frame.section, is_untagged=True) == fmt.frame
        ):
            frames.append(frame)
    return frames
