"""Chunks and token ids for the reference outputs, as a server would deliver them.

The tokenizers implement `encode`, `decode` and `get_vocab` of the Transformers interface.
"""

import itertools
import re
from collections.abc import Iterator

from tests.parsing.reference_outputs import SAMPLE_FORMATS

# The markers that are single tokens in the vocabulary of each format's models.
MARKER_TOKENS = {name: sample.tokens for name, sample in SAMPLE_FORMATS.items()}
MARKER_TOKENS |= {
    "glm45": MARKER_TOKENS["glm47"],
    "deepseek_v4": MARKER_TOKENS["deepseek_v32"],
    "minimax_m3": ("]<]minimax[>[", "<tool_call>", "</tool_call>", "<mm:think>", "</mm:think>"),
}


def split_at_tokens(fmt: str, text: str) -> list[str]:
    """Split text so that each single-token marker is a separate segment."""
    tokens = MARKER_TOKENS[fmt]
    if not tokens:
        return [text] if text else []
    pattern = "(" + "|".join(map(re.escape, tokens)) + ")"
    return [segment for segment in re.split(pattern, text) if segment]


def split_into_chunks(fmt: str, text: str, sizes: Iterator[int]) -> list[str]:
    """Split `text` into chunks of `sizes` characters, never inside a single-token marker."""
    chunks = []
    for segment in split_at_tokens(fmt, text):
        start = 0
        while start < len(segment):
            size = len(segment) if segment in MARKER_TOKENS[fmt] else next(sizes)
            chunks.append(segment[start : start + size])
            start += size
    return chunks


class SegmentTokenizer:
    """Assigns an id to each marker and to each distinct run of text between them.

    Decoding is a list lookup. That is cheaper than a real tokenizer, so it can only favor vLLM.
    """

    def __init__(self, fmt: str) -> None:
        self.all_special_tokens = ["<|eos|>"]
        self.all_special_ids = [0]
        self.fmt = fmt
        self.segments = [*self.all_special_tokens, *MARKER_TOKENS[fmt]]
        self.vocab = {segment: index for index, segment in enumerate(self.segments)}
        self.ids = dict(self.vocab)

    def get_vocab(self) -> dict[str, int]:
        return self.vocab

    def encode(self, text: str, **_) -> list[int]:
        segments = split_at_tokens(self.fmt, text)
        for segment in segments:
            if segment not in self.ids:
                self.ids[segment] = len(self.segments)
                self.segments.append(segment)
        return [self.ids[segment] for segment in segments]

    def decode(self, ids: list[int], **_) -> str:
        return "".join(self.segments[token_id] for token_id in ids)

    def attach_token_ids(self, chunks: list[str]) -> list[tuple[str, list[int]]]:
        """Return each chunk with its token ids. If a chunk splits a marker, all ids are omitted."""
        ids = [self.encode(text) for text in chunks]
        marker_count = sum(map(self._count_markers, ids))
        if marker_count != self._count_markers(self.encode("".join(chunks))):
            return [(text, []) for text in [*chunks, ""]]
        return [*zip(chunks, ids, strict=True), ("", self.all_special_ids)]

    def _count_markers(self, ids: list[int]) -> int:
        return sum(token_id < len(self.vocab) for token_id in ids)


class HarmonyTokenizer:
    """The real gpt-oss vocabulary, which ships inside the oss-harmony wheel."""

    def __init__(self) -> None:
        from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

        self.encoding = get_encoding()
        self.vocab = {token: self.encode(token)[0] for token in MARKER_TOKENS["gpt-oss"]}

    def get_vocab(self) -> dict[str, int]:
        return self.vocab

    def encode(self, text: str, **_) -> list[int]:
        return self.encoding.encode(text, allowed_special="all")

    def decode(self, ids: list[int], **_) -> str:
        return self.encoding.decode(ids)

    def attach_token_ids(self, chunks: list[str]) -> list[tuple[str, list[int]]]:
        """Tokenize the complete text, then distribute the ids evenly over `chunks`."""
        ids = self.encode("".join(chunks))
        boundaries = [len(ids) * index // len(chunks) for index in range(len(chunks) + 1)]
        chunk_ids = [ids[start:end] for start, end in itertools.pairwise(boundaries)]
        return [*zip(chunks, chunk_ids, strict=True), ("", [])]
