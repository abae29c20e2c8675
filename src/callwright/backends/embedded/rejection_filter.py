"""Identifies the most likely tokens that the mask rejected because of enum, const or pattern."""

import codecs
from collections import deque

from llguidance import LLMatcher

from callwright.backends.embedded.prefixes import get_common_prefix_length
from callwright.backends.embedded.vocabulary import Vocabulary

_LOOKAHEAD_TOKENS = 64  # The number of output tokens that a rejected token is compared with.


class RejectionFilter:
    """Confirms the rejections whose first differing byte the relaxed grammar accepts.

    The relaxed grammar has no enum, const or pattern. `relaxed_matcher` starts at
    `tokens[start_index]` and advances only as far as the last candidate, so it costs nothing in a
    turn without rejections.
    """

    def __init__(
        self, relaxed_matcher: LLMatcher, vocabulary: Vocabulary, start_index: int
    ) -> None:
        self._matcher = relaxed_matcher
        self._vocabulary = vocabulary
        self._candidates: deque[tuple[int, int]] = deque()
        self._token_index = start_index
        self._character_offset = 0
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add_candidate(self, index: int, rejected_token: int) -> None:
        """Record that the model preferred `rejected_token` at `index`. Indexes must increase."""
        self._candidates.append((index, rejected_token))

    def pop_offsets(self, tokens: list[int], is_complete: bool) -> list[int]:
        """Return the output's character offsets at which candidates are now confirmed."""
        offsets = []
        while self._candidates:
            index, rejected_token = self._candidates[0]
            rejected = self._vocabulary.token_bytes[rejected_token]
            generated = self._vocabulary.decode_tokens(tokens[index : index + _LOOKAHEAD_TOKENS])
            is_equivalent = _is_equivalent(rejected, generated)
            can_grow = not is_complete and len(tokens) < index + _LOOKAHEAD_TOKENS
            is_prefix = _remove_whitespace(rejected).startswith(_remove_whitespace(generated))
            if can_grow and is_prefix and not is_equivalent:
                break  # Later tokens may still complete the rejected token's text.
            self._candidates.popleft()
            if is_equivalent:
                continue
            self._advance_matcher(tokens, index)
            common_length = get_common_prefix_length(rejected, generated)
            if self._is_accepted(rejected_token, common_length + 1):
                partial_character = self._utf8_decoder.getstate()[0]
                common_text = (partial_character + rejected[:common_length]).decode(errors="ignore")
                offsets.append(self._character_offset + len(common_text))
        return offsets

    def _advance_matcher(self, tokens: list[int], index: int) -> None:
        skipped_tokens = tokens[self._token_index : index]
        self._matcher.consume_tokens(skipped_tokens)
        skipped_text = self._utf8_decoder.decode(self._vocabulary.decode_tokens(skipped_tokens))
        self._character_offset += len(skipped_text)
        self._token_index = index

    def _is_accepted(self, token: int, byte_count: int) -> bool:
        """Whether the relaxed grammar accepts the first `byte_count` bytes of `token`."""
        tokens_by_byte = self._vocabulary.tokens_by_byte
        prefix = self._vocabulary.token_bytes[token][:byte_count]
        is_special = token in self._vocabulary.special_attributes
        if is_special or any(byte not in tokens_by_byte for byte in prefix):
            tokens = [token]  # The token cannot be split, so all of it is tested.
        else:
            tokens = [tokens_by_byte[byte] for byte in prefix]
        return self._matcher.validate_tokens(tokens) == len(tokens)


def _is_equivalent(rejected: bytes, generated: bytes) -> bool:
    """Whether `generated` starts with `rejected`, apart from tokenization and whitespace."""
    if rejected.isspace() and b"\n" in rejected:  # In some formats, a newline ends the value.
        return generated[:1].isspace()
    return _remove_whitespace(generated).startswith(_remove_whitespace(rejected))


def _remove_whitespace(text: bytes) -> bytes:
    return b"".join(text.split())
