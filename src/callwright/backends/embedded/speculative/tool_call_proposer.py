"""Drafts the remainder of a turn's tool calls from their schemas and the last message."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, override

from callwright.backends.embedded.prefixes import get_common_prefix_length
from callwright.backends.embedded.speculative.call_layout import (
    KEY_PLACEHOLDER,
    NAME_PLACEHOLDER,
    get_call_layout,
)
from callwright.backends.embedded.speculative.proposer import MARKUP, DraftProposer, DraftSegment
from callwright.backends.embedded.speculative.value_candidates import (
    MentionIndex,
    ValueCandidate,
    extract_stems,
    has_only_unused_mentions,
)
from callwright.conversation import Schema, Tool
from callwright.formats import Format

_MAX_OUTPUT_BYTES = 4096  # Every forward pass parses the calls again from their start.
_MAX_PROPERTIES = 32
_MAX_DESCRIPTION_LENGTH = 400
_MAX_UNPREDICTED_VALUE_BYTES = 24  # NgramProposer drafts the longer ones.
# From most to least likely to come next. A required key counts as markup.
_KEY_CATEGORIES = (MARKUP, "key repeated", "key mentioned", "key unmentioned")


class _Transition(NamedTuple):
    """Markup that may come next. It leads to a key, to a call's name, or to the end of the turn."""

    text: bytes
    category: str
    key: str | None = None
    starts_call: bool = False


class _UnpredictableOutput(Exception):
    """The output does not match any transition, or is inside a value that cannot be predicted."""


class ToolCallProposer(DraftProposer):
    """Drafts markup, tool names, keys, and values that occur in `last_message`."""

    def __init__(self, model_format: Format, tools: Sequence[Tool], last_message: bytes) -> None:
        self.start_tag = get_call_layout(model_format, True).turn_start
        self._model_format = model_format
        self._mentions = MentionIndex(last_message)
        self._output = bytearray()
        scores = {tool.name: self._score_relevance(tool) for tool in tools}
        self._ranked_tools = sorted(tools, key=lambda tool: -scores[tool.name])
        best_score, second_score, *_ = [*sorted(scores.values(), reverse=True), 0]
        is_dominant = best_score >= 1.5 * second_score + 1
        self._tool_category = "tool dominant" if is_dominant else "tool"

    @override
    def append_output(self, text: bytes) -> None:
        self._output += text

    @override
    def propose_segments(self) -> Iterator[DraftSegment]:
        start = self._find_calls_start()
        if start is None or len(self._output) - start > _MAX_OUTPUT_BYTES:
            return
        predictor = _TurnPredictor(self._model_format, self._mentions, bytes(self._output[start:]))
        with suppress(_UnpredictableOutput):
            yield from predictor.predict_turn(self._ranked_tools, self._tool_category)

    def _find_calls_start(self) -> int | None:
        """Return the offset of the complete or partial start tag, or None in normal content."""
        start = self._output.find(self.start_tag)
        if start >= 0:
            return start
        for length in range(len(self.start_tag), 0, -1):
            if self._output.endswith(self.start_tag[:length]):
                return len(self._output) - length
        return None if self._output else 0

    def _score_relevance(self, tool: Tool) -> int:
        """Count the stems that `tool` shares with the message. Those of its name count twice."""
        message_stems = self._mentions.stems
        description = " ".join([tool.description[:_MAX_DESCRIPTION_LENGTH], *_get_properties(tool)])
        name_matches = message_stems & extract_stems(tool.name.encode())
        description_matches = message_stems & extract_stems(description.encode())
        return 2 * len(name_matches) + len(description_matches)


class _TurnPredictor:
    """One traversal of a turn's names, keys and values.

    Each step consumes what `output` already has, and yields a prediction once `output` is
    exhausted. The same code therefore recovers the current state and drafts what follows it.
    """

    def __init__(self, model_format: Format, mentions: MentionIndex, output: bytes) -> None:
        self._model_format = model_format
        self._mentions = mentions
        self._unparsed = output
        self._used_indexes: set[int] = set()  # The mentions that arguments were made from.
        self._properties: dict[str, Schema] = {}  # Of the current call's tool.
        self._required_keys: list[object] = []
        self._arguments: dict[str, ValueCandidate] = {}
        self._previous_arguments: dict[str, ValueCandidate] = {}  # Of the previous call.

    def predict_turn(self, tools: list[Tool], tool_category: str) -> Iterator[DraftSegment]:
        """Yield the remainder of the turn. `tools` is ordered from most to least likely."""
        layout = get_call_layout(self._model_format, True)
        name_markup = NAME_PLACEHOLDER + layout.name_to_key
        start = _Transition(layout.turn_start, "start tag", starts_call=True)
        transition = yield from self._follow_transition([start])
        while transition.starts_call:
            category = tool_category if len(tools) > 1 else MARKUP
            names = [
                _Transition(name_markup.replace(NAME_PLACEHOLDER, tool.name.encode()), category)
                for tool in tools
            ]
            name = yield from self._follow_transition(names)
            called_tool = tools[names.index(name)]
            self._start_call(called_tool)
            transition = yield from self._follow_transition(self._list_key_transitions(b""))
            while transition.key is not None:
                transition = yield from self._predict_argument(transition.key)
            # A further call most likely uses the same tool.
            tools = [called_tool, *(tool for tool in tools if tool is not called_tool)]
            tool_category = "tool repeated"

    def _start_call(self, tool: Tool) -> None:
        required_keys = tool.parameters.get("required")
        self._required_keys = required_keys if isinstance(required_keys, list) else []
        self._properties = _get_properties(tool)
        self._previous_arguments = self._arguments
        self._arguments = {}

    def _predict_argument(self, key: str) -> Generator[DraftSegment, None, _Transition]:
        """Consume or predict the value of `key` and the markup after it, and return that markup."""
        candidates = self._rank_candidates(key)
        self._arguments[key] = ValueCandidate(b"", "")  # This excludes `key` from the next keys.
        terminators = [transition.text for transition in self._list_value_transitions(key)]
        value_end = _find_value_end(self._unparsed, terminators)
        generated = self._unparsed[:value_end]
        self._unparsed = self._unparsed[value_end:]
        is_complete = bool(self._unparsed)

        value = self._select_candidate(key, candidates, generated, is_complete)
        if not value.mention_indexes:
            indexes = self._mentions.find_overlapping_mentions(value.text, self._used_indexes)
            value = value._replace(mention_indexes=indexes)
        self._used_indexes.update(value.mention_indexes)
        self._arguments[key] = value

        value_type = value.category.partition(" ")[0]
        if remaining := value.text[len(generated) :]:
            continuation_category = f"{value_type} continuation"
            category = continuation_category if generated else value.category
            yield DraftSegment(remaining, category, continuation_category)
        transitions = self._list_value_transitions(key)
        if not is_complete:
            # That the value ends here and which transition follows are separate predictions.
            length = _get_common_length(transitions)
            yield DraftSegment(transitions[0].text[:length], f"{value_type} terminator")
            transitions = [item._replace(text=item.text[length:]) for item in transitions]
        return (yield from self._follow_transition(transitions))

    def _rank_candidates(self, key: str) -> list[ValueCandidate]:
        """Return the candidates for `key`, most likely first, given the previous call's value."""
        schema = self._properties[key]
        candidates = self._mentions.rank_candidates(key.encode(), schema, self._used_indexes)
        previous = self._previous_arguments.get(key)
        if previous is None:
            return candidates
        sibling_indexes = self._mentions.find_siblings(previous, self._used_indexes)
        single_siblings = {(index,) for index in sibling_indexes}
        preferred = [
            candidate._replace(category="sibling")
            for candidate in candidates
            if candidate.mention_indexes in single_siblings
        ]
        if not preferred and candidates:
            is_unused = has_only_unused_mentions(candidates[0], self._used_indexes)
            preferred = candidates[:1] if is_unused else []
        return [*preferred, previous._replace(category="repeated"), *candidates]

    def _select_candidate(
        self, key: str, candidates: list[ValueCandidate], generated: bytes, is_complete: bool
    ) -> ValueCandidate:
        """Return the most likely value of `key` that is consistent with the `generated` text."""
        for candidate in candidates:
            comparable_text = candidate.text if is_complete else candidate.text[: len(generated)]
            if comparable_text == generated:
                return candidate
        if is_complete:
            return ValueCandidate(generated, "")
        is_container = self._properties[key].get("type") in ("array", "object")
        if is_container or not 0 < len(generated) <= _MAX_UNPREDICTED_VALUE_BYTES:
            raise _UnpredictableOutput
        # An unpredicted value probably ends where the same word in the message ends.
        match = re.search(re.escape(generated) + rb"(\w*)", self._mentions.text, re.IGNORECASE)
        if match:
            return ValueCandidate(generated + match[1], "word")
        return ValueCandidate(generated, "unknown")

    def _list_value_transitions(self, key: str) -> list[_Transition]:
        """Return the transitions after the value of `key`, most likely first."""
        layout = get_call_layout(self._model_format, _is_string_schema(self._properties[key]))

        def insert_key(markup: bytes) -> bytes:
            return markup.replace(KEY_PLACEHOLDER, key.encode())

        keys = self._list_key_transitions(insert_key(layout.value_to_key))
        end_category = "turn end with unused keys" if keys else "turn end"
        turn_end = _Transition(insert_key(layout.value_to_turn_end), end_category)

        sibling_count = sum(
            bool(self._mentions.find_siblings(value, self._used_indexes))
            for value in self._arguments.values()
        )
        is_call_likely = sibling_count >= min(2, len(self._arguments))
        call_category = "next call likely" if is_call_likely else "next call possible"
        next_call_text = insert_key(layout.value_to_next_name)
        next_call = _Transition(next_call_text, call_category, starts_call=True)

        call_ends = [next_call, turn_end] if sibling_count else [turn_end, next_call]
        likely_count = sum(transition.category != "key unmentioned" for transition in keys)
        return [*keys[:likely_count], *call_ends, *keys[likely_count:]]

    def _list_key_transitions(self, separator: bytes) -> list[_Transition]:
        """Return a transition through `separator` to each unused key, most likely first."""
        transitions = []
        for key, schema in self._properties.items():
            if key not in self._arguments:
                layout = get_call_layout(self._model_format, _is_string_schema(schema))
                text = separator + key.encode() + layout.key_to_value
                transitions.append(_Transition(text, self._classify_key(key, schema), key))
        transitions.sort(key=lambda transition: _KEY_CATEGORIES.index(transition.category))
        return transitions

    def _classify_key(self, key: str, schema: Schema) -> str:
        if key in self._required_keys:
            return MARKUP
        if self._previous_arguments:
            return "key repeated" if key in self._previous_arguments else "key unmentioned"
        if self._mentions.is_argument_mentioned(key.encode(), schema, self._used_indexes):
            return "key mentioned"
        return "key unmentioned"

    def _follow_transition(
        self, transitions: Sequence[_Transition]
    ) -> Generator[DraftSegment, None, _Transition]:
        """Consume the transition that the output took, or predict the first that it can take."""
        generated = self._unparsed
        for transition in transitions:
            if generated.startswith(transition.text):
                self._unparsed = generated[len(transition.text) :]
                return transition
        possible = [item for item in transitions if item.text.startswith(generated)]
        if not possible:
            raise _UnpredictableOutput
        self._unparsed = b""
        predicted = possible[0]
        if len(possible) == 1:
            category = MARKUP if generated else predicted.category
            yield DraftSegment(predicted.text[len(generated) :], category)
        else:
            common_length = _get_common_length(possible)
            yield DraftSegment(predicted.text[len(generated) : common_length], MARKUP)
            yield DraftSegment(predicted.text[common_length:], predicted.category)
        return predicted


def _get_properties(tool: Tool) -> dict[str, Schema]:
    """Return the tool's first properties. A schema that is not an object becomes `{}`."""
    properties: Any = tool.parameters.get("properties")
    if not isinstance(properties, dict):
        return {}
    items = list(properties.items())[:_MAX_PROPERTIES]
    return {key: schema if isinstance(schema, dict) else {} for key, schema in items}


def _is_string_schema(schema: Schema) -> bool:
    declared_type = schema.get("type", "string" if "enum" in schema else None)
    if isinstance(declared_type, list):
        return "string" in declared_type
    return bool(declared_type == "string")


def _get_common_length(transitions: Sequence[_Transition]) -> int:
    """Return the length of the prefix that all of the transitions' texts share."""
    texts = [transition.text for transition in transitions]
    return get_common_prefix_length(min(texts), max(texts))


def _find_value_end(text: bytes, terminators: list[bytes]) -> int:
    """Return the offset of the first terminator, even if `text` ends partway through it."""
    offsets = [offset for offset in map(text.find, terminators) if offset >= 0]
    if offsets:
        return min(offsets)
    max_length = max(map(len, terminators))
    for offset in range(max(0, len(text) - max_length), len(text)):
        is_escaped = text[offset - 1 : offset] == b"\\"
        is_in_array = text.count(b"[", 0, offset) > text.count(b"]", 0, offset)
        if is_escaped or is_in_array:
            continue
        if any(terminator.startswith(text[offset:]) for terminator in terminators):
            return offset
    return len(text)
