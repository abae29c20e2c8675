"""Token masks and forced tokens for a Lark grammar, computed by llguidance.

This module needs numpy, which the base installation lacks, so the package does not import it.
"""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from callwright.constraints.matcher import create_matcher, get_matcher_error
from callwright.errors import BackendError, RequestError

# In llguidance's byte strings, a special token is this byte followed by the token's id.
_SPECIAL_TOKEN_PREFIX = b"\xff"


class GrammarMatcher:
    """The state of one sequence in `grammar`. It works with any `LLTokenizer`.

    `end_tokens` are allowed wherever the grammar is complete. `relaxed_grammar` is `grammar`
    without enum, const and pattern; with it, `consume_forced_tokens` identifies the tokens that
    those keywords force. A `grammar` that does not compile raises RequestError.
    """

    def __init__(
        self,
        tokenizer: LLTokenizer,
        grammar: str,
        end_tokens: Iterable[int],
        relaxed_grammar: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = list(end_tokens)
        self._matcher = create_matcher(tokenizer, grammar)
        self._relaxed_matcher: LLMatcher | None = None
        if relaxed_grammar is not None:
            # If the relaxed grammar exceeds a limit, only the report of rejections is lost.
            with suppress(RequestError):
                self._relaxed_matcher = create_matcher(tokenizer, relaxed_grammar)

    def copy_state(self) -> Self:
        """Return an independent matcher in the same state."""
        duplicate = copy.copy(self)
        duplicate._matcher = self._matcher.deep_copy()
        duplicate._relaxed_matcher = self.copy_relaxed_matcher()
        return duplicate

    def copy_relaxed_matcher(self) -> LLMatcher | None:
        """Return a copy of the relaxed grammar's state, or None if there is no such grammar."""
        return self._relaxed_matcher.deep_copy() if self._relaxed_matcher else None

    def compute_token_mask(self) -> NDArray[np.bool_]:
        """Return an array, indexed by token id, that is true for each token that may come next."""
        logit_bias = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._raise_on_error()
        mask = logit_bias[: self._tokenizer.vocab_size] > 0
        mask[self._end_tokens] |= self._matcher.is_accepting()
        return mask

    def compute_forced_tokens(self) -> list[int]:
        """Return the tokens that must come next, without consuming them."""
        return self._matcher.compute_ff_tokens()

    def consume_sampled_token(self, token: int) -> bool:
        """Advance past `token`. Return False, with the state unchanged, if it is not allowed."""
        if not self._matcher.try_consume_tokens([token]):
            return False
        self._advance_relaxed_matcher(token)
        return True

    def consume_forced_tokens(self, tokens: list[int]) -> list[int]:
        """Advance past `tokens`. Return the indexes of those forced by enum, const or pattern."""
        self._matcher.consume_tokens(tokens)
        value_indexes = []
        forced_bytes = b""  # The text that the relaxed grammar forces next.
        for index, token in enumerate(tokens):
            if not self._relaxed_matcher:
                break
            is_special = self._tokenizer.is_special_token(token)
            text = _SPECIAL_TOKEN_PREFIX if is_special else self._tokenizer.decode_bytes([token])
            if not forced_bytes.startswith(text):
                forced_bytes = self._relaxed_matcher.compute_ff_bytes()
            is_forced = forced_bytes.startswith(text)
            if not is_forced:
                value_indexes.append(index)
            forced_bytes = forced_bytes[len(text) :] if is_forced and not is_special else b""
            self._advance_relaxed_matcher(token)
        return value_indexes

    def is_terminated(self) -> bool:
        """Whether only an end token may come next, so that no forward pass is needed."""
        self._raise_on_error()
        if not self._matcher.is_accepting():
            return False
        if self._matcher.is_stopped():
            return True
        mask = self.compute_token_mask()
        mask[self._end_tokens] = False
        return not mask.any()

    def has_error(self) -> bool:
        """Whether llguidance has stopped matching, for example because it exceeded a limit."""
        return self._matcher.is_error()

    def _advance_relaxed_matcher(self, token: int) -> None:
        if self._relaxed_matcher and not self._relaxed_matcher.consume_token(token):
            # The relaxed grammar exceeded a parser limit, which does not affect decoding.
            self._relaxed_matcher = None

    def _raise_on_error(self) -> None:
        if self.has_error():
            message = f"The grammar matcher failed: {get_matcher_error(self._matcher)}"
            raise BackendError(message, status=500)
