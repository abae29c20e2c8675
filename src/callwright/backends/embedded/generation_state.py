"""The decoding state of one request: its tokens, sampler, grammar matcher and drafter."""

import codecs
from collections.abc import Callable, Mapping
from typing import Literal

from callwright.backends.embedded.llama_context import Logits
from callwright.backends.embedded.rejection_filter import RejectionFilter
from callwright.backends.embedded.sampling import Sampler
from callwright.backends.embedded.speculative.drafter import Drafter, DraftToken
from callwright.backends.embedded.vocabulary import Vocabulary
from callwright.decoding.generation import GenerationOutput, GenerationRequest
from callwright.decoding.grammar_matcher import GrammarMatcher
from callwright.errors import BackendError
from callwright.events import Usage

type OutputCallback = Callable[[GenerationOutput | Exception], None]


class GenerationState:
    """Turns logits into tokens for one request. It does not run the model.

    "The logits for index n" always means those from which `tokens[n]` is sampled, which a forward
    pass computes at `tokens[n - 1]`.
    """

    def __init__(
        self,
        request: GenerationRequest,
        *,
        matcher: GrammarMatcher | None,
        drafter: Drafter,
        vocabulary: Vocabulary,
        context_length: int,
        salt_digest: bytes,
        output_callback: OutputCallback,
    ) -> None:
        self.tokens = list(request.prompt)  # The prompt, followed by the output.
        self.prompt_length = len(request.prompt)
        self.salt_digest = salt_digest
        # Forced tokens in enum and pattern values that are not yet compared with the logits.
        self.unchecked_indexes: list[int] = []
        self.cached_token_count: int | None = None  # Set when the request is first scheduled.
        self.stop_reason: Literal["end", "length"] | None = None
        self.is_cancelled = False
        max_output_length = request.sampling.max_tokens or context_length
        self._max_length = min(context_length, self.prompt_length + max_output_length)
        self._end_tokens = request.end_tokens
        self._matcher = matcher
        self._drafter = drafter
        self._vocabulary = vocabulary
        self._output_callback = output_callback
        self._sampler = Sampler(request.sampling, request.prompt)
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._emitted_length = self.prompt_length
        self._rejection_filter = None
        if matcher and (relaxed_matcher := matcher.copy_relaxed_matcher()):
            self._rejection_filter = RejectionFilter(
                relaxed_matcher, vocabulary, self.prompt_length
            )
        self._append_forced_tokens()

    @property
    def is_finished(self) -> bool:
        return self.stop_reason is not None and not self.unchecked_indexes

    @property
    def next_logits_index(self) -> int:
        """The first index whose logits are still needed."""
        return self.unchecked_indexes[0] if self.unchecked_indexes else len(self.tokens)

    @property
    def last_logits_index(self) -> int:
        """The last index whose logits are known to be needed."""
        if self.stop_reason and self.unchecked_indexes:
            return self.unchecked_indexes[-1]
        return len(self.tokens)

    def propose_draft(self, max_count: int) -> list[DraftToken]:
        # One token of the limit is reserved for the token that is sampled after the draft.
        remaining_count = self._max_length - len(self.tokens) - 1
        return self._drafter.propose_tokens(self._matcher, min(max_count, remaining_count))

    def process_logits(self, logits_by_index: Mapping[int, Logits], draft: list[int]) -> None:
        """Sample tokens until one differs from `draft`, or its logits are missing.

        `logits_by_index` was computed for `tokens + draft`. Each token is sampled exactly as it
        would be without a draft, which only determines whether the next logits are available.
        """
        draft_start = len(self.tokens)

        def get_valid_logits(index: int) -> Logits | None:
            new_tokens = self.tokens[draft_start:index]
            if index in logits_by_index and new_tokens == draft[: len(new_tokens)]:
                return logits_by_index[index]
            return None

        while not self.is_finished:
            logits = get_valid_logits(self.next_logits_index)
            if logits is None:
                return
            if self.unchecked_indexes:
                self._check_forced_token(self.unchecked_indexes.pop(0), logits)
            else:
                self._sample_token(logits)

    def emit_output(self) -> None:
        """Pass what has been generated since the previous call to the output callback."""
        new_tokens = self.tokens[self._emitted_length :]
        self._emitted_length = len(self.tokens)
        output = GenerationOutput(self._decode_segments(new_tokens), len(new_tokens))
        output.cached_tokens = self.cached_token_count or 0
        if self._rejection_filter:
            is_complete = self.stop_reason is not None
            output.rejection_offsets = self._rejection_filter.pop_offsets(self.tokens, is_complete)
        if self.is_finished:
            output.finish_reason = self.stop_reason
            output.usage = Usage(
                input_tokens=self.prompt_length,
                output_tokens=len(self.tokens) - self.prompt_length,
                cached_tokens=output.cached_tokens,
            )
        if new_tokens or output.finish_reason or output.rejection_offsets:
            self._output_callback(output)

    def report_error(self, error: Exception) -> None:
        """Pass `error` to the output callback, and mark the request for removal."""
        self.is_cancelled = True
        self._output_callback(error)

    def _decode_segments(self, tokens: list[int]) -> list[str | int]:
        """Return special tokens as ids, and the text between them as complete characters."""
        segments: list[str | int] = []
        text = ""
        for token in tokens:
            if token in self._vocabulary.special_attributes:
                text += self._utf8_decoder.decode(b"", final=True)
                segments += [text, token]
                text = ""
            else:
                text += self._utf8_decoder.decode(self._vocabulary.token_bytes[token])
        return [segment for segment in (*segments, text) if segment != ""]

    def _check_forced_token(self, index: int, logits: Logits) -> None:
        top_token = int(logits.argmax())
        if self._rejection_filter and top_token != self.tokens[index]:
            self._rejection_filter.add_candidate(index, top_token)

    def _sample_token(self, logits: Logits) -> None:
        mask = self._matcher.compute_token_mask() if self._matcher else None
        if self._rejection_filter and mask is not None:
            top_token = int(logits.argmax())
            if not mask[top_token]:
                self._rejection_filter.add_candidate(len(self.tokens), top_token)
        token = self._sampler.sample_token(logits, mask)
        self._drafter.record_sampled_token(token)
        if token in self._end_tokens:
            self.stop_reason = "end"
            return
        if self._matcher and not self._matcher.consume_sampled_token(token):
            message = f"The grammar rejected token {token}, which its mask allowed."
            raise BackendError(message, status=500)
        self._append_tokens([token])
        self._append_forced_tokens()

    def _append_forced_tokens(self) -> None:
        """Append the tokens that the grammar forces, and set `stop_reason` if the turn ends."""
        matcher = self._matcher
        while matcher and not self.stop_reason and len(self.tokens) < self._max_length:
            forced_tokens = matcher.compute_forced_tokens()[: self._max_length - len(self.tokens)]
            if not forced_tokens:
                break
            for index, token in enumerate(forced_tokens):
                if token in self._end_tokens:
                    forced_tokens = forced_tokens[:index]
                    self.stop_reason = "end"
                    break
            value_indexes = matcher.consume_forced_tokens(forced_tokens)
            self.unchecked_indexes += [len(self.tokens) + index for index in value_indexes]
            self._append_tokens(forced_tokens)
        if matcher and matcher.is_terminated():
            self.stop_reason = "end"
        elif not self.stop_reason and len(self.tokens) >= self._max_length:
            self.stop_reason = "length"

    def _append_tokens(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self._sampler.append_tokens(tokens)
        self._drafter.append_tokens(tokens)
