"""Converts proposed text to draft tokens that the grammar accepts, each with its probability."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from callwright.backends.embedded.speculative.acceptance_rates import AcceptanceRates, Categories
from callwright.backends.embedded.speculative.ngram_proposer import NgramProposer
from callwright.backends.embedded.speculative.proposer import MARKUP, DraftProposer, DraftSegment
from callwright.backends.embedded.speculative.tool_call_proposer import ToolCallProposer
from callwright.backends.embedded.vocabulary import Vocabulary
from callwright.decoding.generation import GenerationRequest
from callwright.decoding.grammar_matcher import GrammarMatcher

_MIN_PROBABILITY = 0.1  # A draft ends once its cumulative probability falls to this.
_CONFIDENT_PROBABILITY = 0.5  # With a first token this likely, no further proposer is tried.
_LOOKAHEAD_BYTES = 32  # Enough text to determine the next token.
_MAX_MESSAGE_TOKENS = 512


class DraftToken(Struct):
    token: int
    probability: float  # That the model generates this token and all draft tokens before it.
    needs_logits: bool = False  # Whether the next token is sampled, or checked against the logits.
    next_acceptance_rate: float = 1.0  # That the next token is predicted too, given this one.


class _Draft(NamedTuple):
    first_probability: float
    tokens: list[DraftToken]
    predictions: deque[tuple[int, Categories]]  # The tokens that the grammar does not force.


class Drafter:
    """Drafts tokens for one request, and updates `acceptance_rates` from what the model samples."""

    def __init__(
        self,
        proposers: Sequence[DraftProposer],
        vocabulary: Vocabulary,
        acceptance_rates: AcceptanceRates,
    ) -> None:
        self._proposers = proposers
        self._vocabulary = vocabulary
        self._acceptance_rates = acceptance_rates
        self._unverified_predictions: deque[tuple[int, Categories]] = deque()

    def append_tokens(self, tokens: list[int]) -> None:
        text = self._vocabulary.decode_tokens(tokens)
        for proposer in self._proposers:
            proposer.append_output(text)

    def record_sampled_token(self, token: int) -> None:
        """Compare `token` with the last draft, whether or not that draft was in the batch."""
        if not self._unverified_predictions:
            return
        predicted_token, categories = self._unverified_predictions.popleft()
        self._acceptance_rates.record_outcome(categories, predicted_token == token)
        if predicted_token != token:
            self._unverified_predictions.clear()

    def propose_tokens(self, matcher: GrammarMatcher | None, max_count: int) -> list[DraftToken]:
        """Return the most likely draft, without changing `matcher`.

        The next token must be one that the model samples, not one that the grammar forces.
        """
        drafts = []
        for proposer in self._proposers:
            matcher_copy = matcher.copy_state() if matcher else None
            draft = self._tokenize_segments(proposer.propose_segments(), matcher_copy, max_count)
            drafts.append(draft)
            if draft.first_probability >= _CONFIDENT_PROBABILITY:
                break
        best_draft = max(drafts, key=lambda draft: draft.first_probability)
        self._unverified_predictions = best_draft.predictions
        return best_draft.tokens

    def _tokenize_segments(
        self, segments: Iterable[DraftSegment], matcher: GrammarMatcher | None, max_count: int
    ) -> _Draft:
        """Alternate between one predicted token and the tokens that it makes the grammar force."""
        vocabulary = self._vocabulary
        reader = _SegmentReader(segments)
        draft_tokens: list[DraftToken] = []
        predictions: deque[tuple[int, Categories]] = deque()
        probability = 1.0
        useful_count = (
            0  # If the draft ends the turn, later tokens provide no logits that are read.
        )
        while len(draft_tokens) <= max_count and probability > _MIN_PROBABILITY:
            text = reader.peek_text(_LOOKAHEAD_BYTES)
            next_tokens = vocabulary.tokenize_bytes(text, parse_special=True) if text else []
            if not next_tokens or next_tokens[0] in vocabulary.end_tokens:
                break
            token = next_tokens[0]
            if matcher and not matcher.consume_sampled_token(token):
                break
            categories = reader.consume_text(vocabulary.token_bytes[token])
            predictions.append((token, categories))
            acceptance_rate = self._acceptance_rates.get_rate(categories)
            probability *= acceptance_rate
            if draft_tokens:
                draft_tokens[-1].next_acceptance_rate = acceptance_rate
            token_index = useful_count = len(draft_tokens)
            draft_tokens.append(DraftToken(token, probability))

            if matcher and (forced_tokens := matcher.compute_forced_tokens()):
                draft_tokens += [DraftToken(forced, probability) for forced in forced_tokens]
                reader.consume_text(vocabulary.decode_tokens(forced_tokens))
                for value_index in matcher.consume_forced_tokens(forced_tokens):
                    # A forced token is checked against the logits of the token before it.
                    draft_tokens[token_index + value_index].needs_logits = True
                    useful_count = token_index + value_index + 1
            draft_tokens[-1].needs_logits = True
            draft_tokens[-1].next_acceptance_rate = acceptance_rate if reader.peek_text(1) else 0

        first_probability = draft_tokens[0].probability if draft_tokens else 0.0
        if matcher and (matcher.has_error() or matcher.is_terminated()):
            del draft_tokens[useful_count:]
        return _Draft(first_probability, draft_tokens[:max_count], predictions)


def create_proposers(request: GenerationRequest, vocabulary: Vocabulary) -> list[DraftProposer]:
    """Return the proposers for `request`, in the order in which `Drafter` tries them."""
    prompt = vocabulary.decode_tokens(request.prompt)
    constraint = request.constraint
    if constraint is None:
        return [NgramProposer(prompt, include_json_escaped=False)]
    allowed_names = constraint.choice.names
    tools = [tool for tool in constraint.tools if not allowed_names or tool.name in allowed_names]
    if constraint.choice.mode == "none" or not tools:
        return [NgramProposer(prompt, include_json_escaped=True)]
    last_message = _extract_last_message(request.prompt, vocabulary)
    call_proposer = ToolCallProposer(constraint.fmt, tools, last_message)
    start_tag = call_proposer.start_tag
    ngram_proposer = NgramProposer(prompt, include_json_escaped=True, call_start_tag=start_tag)
    return [call_proposer, ngram_proposer]


class _SegmentReader:
    """Reads segments lazily, as one stream of bytes."""

    def __init__(self, segments: Iterable[DraftSegment]) -> None:
        self._unread_segments: Iterator[DraftSegment] = iter(segments)
        self._buffered_segments: deque[DraftSegment] = deque()
        self._buffer = b""  # The concatenated text of the buffered segments.

    def peek_text(self, max_length: int) -> bytes:
        while len(self._buffer) < max_length and (segment := next(self._unread_segments, None)):
            self._buffered_segments.append(segment)
            self._buffer += segment.text
        # llama.cpp's tokenizer requires complete UTF-8 characters.
        return self._buffer[:max_length].decode(errors="ignore").encode()

    def consume_text(self, text: bytes) -> Categories:
        """Advance past `text` and return its categories. A mismatch ends the stream."""
        self.peek_text(len(text))
        if not text or not self._buffer.startswith(text):
            self._buffer = b""
            self._unread_segments = iter(())
            return ("mismatch",)
        self._buffer = self._buffer[len(text) :]
        remaining_length = len(text)
        categories: set[str] = set()
        while remaining_length > 0:
            segment_text, category, continuation = self._buffered_segments.popleft()
            # A continuation of the same category does not lower the acceptance probability.
            if not categories or category != continuation:
                categories.add(category)
            if suffix := segment_text[remaining_length:]:
                self._buffered_segments.appendleft(DraftSegment(suffix, continuation, continuation))
            remaining_length -= len(segment_text)
        return tuple(sorted(categories - {MARKUP})) or (MARKUP,)


def _extract_last_message(prompt: list[int], vocabulary: Vocabulary) -> bytes:
    """Return the last text between special tokens that has several words, unlike a role name."""
    reversed_tokens: list[int] = []
    for token in reversed(prompt[-_MAX_MESSAGE_TOKENS:]):
        if token not in vocabulary.special_attributes:
            reversed_tokens.append(token)
        elif len(vocabulary.decode_tokens(reversed_tokens).split()) > 1:
            break
        else:
            reversed_tokens.clear()
    return vocabulary.decode_tokens(reversed(reversed_tokens))
