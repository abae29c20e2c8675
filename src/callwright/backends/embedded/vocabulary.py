"""A GGUF model's tokenizer: encodes prompts, decodes output, and adapts to llguidance."""

import ctypes
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from callwright.backends.embedded.native import llama
from callwright.prompt.special_tokens import is_markup_token

# For many vocabularies llama.cpp matches words recursively, so a long run of whitespace or of other
# characters overflows the stack.
_MAX_RUN_LENGTH = 2000
_LONG_RUN_PATTERN = re.compile(rf"(?<!\S)\S{{{_MAX_RUN_LENGTH},}}|(?<!\s)\s{{{_MAX_RUN_LENGTH},}}")


class Vocabulary:
    """Wraps a `llama_vocab` pointer, which must be configured not to add a leading space.

    With `add_space_prefix`, `encode_prompt` adds SentencePiece's leading space itself.
    """

    def __init__(self, handle: Any, add_space_prefix: bool) -> None:
        self._handle = handle
        self._space_prefix = " " if add_space_prefix else ""
        all_tokens = range(llama.llama_vocab_n_tokens(handle))
        self.token_bytes = [self._read_token_bytes(token) for token in all_tokens]
        self.bos_token: int = llama.llama_vocab_bos(handle)
        self.eos_token: int = llama.llama_vocab_eos(handle)
        self.end_tokens = frozenset(
            token for token in all_tokens if llama.llama_vocab_is_eog(handle, token)
        )
        self.suppressed_tokens = _read_suppressed_tokens(handle, len(all_tokens))
        # The LLAMA_TOKEN_ATTR flags of each special token.
        self.special_attributes: dict[int, int] = {}
        self.special_tokens_by_string: dict[str, int] = {}
        self.tokens_by_byte: dict[int, int] = {}  # The ordinary tokens of a single byte.
        for token, text in enumerate(self.token_bytes):
            attributes = llama.llama_vocab_get_attr(handle, token)
            if self._is_special_token(token, attributes):
                self.special_attributes[token] = attributes
                self.special_tokens_by_string[self.get_token_string(token)] = token
            elif len(text) == 1:
                self.tokens_by_byte[text[0]] = token

    def create_grammar_tokenizer(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(_LLGuidanceAdapter(self)))

    def get_token_string(self, token: int) -> str:
        """Return the text of `token`, or "" for the negative id that means "no such token"."""
        return self.token_bytes[token].decode(errors="replace") if token >= 0 else ""

    def decode_tokens(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.token_bytes.__getitem__, tokens))

    def encode_prompt(self, segments: Sequence[str | int]) -> list[int]:
        """Tokenize text and special token ids. Text never becomes a special token."""
        tokens: list[int] = []
        for segment in segments:
            if isinstance(segment, int):
                tokens.append(segment)
                continue
            previous_attributes = self.special_attributes.get(tokens[-1], 0) if tokens else 0
            text = segment
            if previous_attributes & llama.LLAMA_TOKEN_ATTR_RSTRIP:
                text = text.lstrip()
            if text and (previous_attributes or not tokens):
                text = self._space_prefix + text
            tokens += self.encode_text(text.encode(errors="replace"))
        return tokens

    def encode_text(self, text: bytes) -> list[int]:
        """Tokenize `text` without any special token, even where it contains one's string."""
        tokens: list[int] = []
        for chunk in _split_long_runs(text):
            tokens += self.tokenize_bytes(chunk, parse_special=False)
        if self.special_attributes.keys().isdisjoint(tokens):
            return tokens
        # llama.cpp always matches added tokens that lack the control flag. Tokenizing the first
        # character separately prevents that match.
        ordinary_tokens: list[int] = []
        for token in tokens:
            string = self.get_token_string(token)
            if token in self.special_attributes and len(string) > 1:
                ordinary_tokens += self.encode_text(string[0].encode())
                ordinary_tokens += self.encode_text(string[1:].encode())
            else:
                ordinary_tokens.append(token)
        return ordinary_tokens

    def tokenize_bytes(self, text: bytes, *, parse_special: bool) -> list[int]:
        """Call llama_tokenize directly. `text` must have no run above _MAX_RUN_LENGTH."""
        capacity = 3 * len(text)  # SentencePiece may encode a space as three byte tokens.
        buffer = (ctypes.c_int32 * capacity)()
        token_count = llama.llama_tokenize(
            self._handle, text, len(text), buffer, capacity, False, parse_special
        )
        return buffer[:token_count]

    def _read_token_bytes(self, token: int, capacity: int = 64) -> bytes:
        buffer = ctypes.create_string_buffer(capacity)
        size = llama.llama_token_to_piece(self._handle, token, buffer, capacity, 0, True)
        if size < 0:  # The buffer is too small, and -size is the capacity that is required.
            return self._read_token_bytes(token, -size)
        return buffer.raw[:size]

    def _is_special_token(self, token: int, attributes: int) -> bool:
        """Whether `token` is a control token, or an added token whose string is markup."""
        if attributes & llama.LLAMA_TOKEN_ATTR_CONTROL:
            return True
        is_added = bool(attributes & llama.LLAMA_TOKEN_ATTR_USER_DEFINED)
        return is_added and is_markup_token(self.get_token_string(token))


class _LLGuidanceAdapter:
    """The attributes that llguidance's TokenizerWrapper requires."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = vocabulary.token_bytes
        self.special_token_ids = list(vocabulary.special_attributes)
        self.bos_token_id = None
        self.eos_token_id = vocabulary.eos_token
        self._vocabulary = vocabulary

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.encode_text(text)


def _read_suppressed_tokens(handle: Any, vocabulary_size: int) -> list[int]:
    """Return the ids in `tokenizer.ggml.suppress_tokens`, which must never be sampled."""
    count = ctypes.c_int32()
    tokens = llama.llama_vocab_get_suppress_tokens(handle, ctypes.byref(count))
    return [token for token in tokens[: count.value] if 0 <= token < vocabulary_size]


def _split_long_runs(data: bytes) -> list[bytes]:
    """Split `data` so that no chunk has a run of more than _MAX_RUN_LENGTH characters."""
    if len(data) <= _MAX_RUN_LENGTH:
        return [data]
    text = data.decode(errors="surrogateescape")
    boundaries = [0]
    for run in _LONG_RUN_PATTERN.finditer(text):
        boundaries += range(run.start() + _MAX_RUN_LENGTH, run.end(), _MAX_RUN_LENGTH)
    boundaries.append(len(text))
    return [text[start:end].encode(errors="surrogateescape") for start, end in pairwise(boundaries)]
