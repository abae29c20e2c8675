"""Tokenizes prompts with a remote engine's tokenizer, in at most one request each.

A tokenizer restarts at each special token. A prompt is therefore split into spans, each a special
token and the text after it, which are cached separately. An agent's next turn has few new spans.
"""

import itertools
import re
from array import array
from collections.abc import Awaitable, Callable, Mapping, Sequence

import cachetools

from callwright.errors import RequestError
from callwright.prompt.special_tokens import compile_token_pattern

_CACHE_CAPACITY_TOKENS = 4 << 20
_ENTRY_OVERHEAD_TOKENS = 32  # The fixed cost of a cache entry, measured in tokens.

# A special token's id and the text after it. Only a prompt's first span can lack the token.
type _Span = tuple[int | None, str]


class RemoteTokenizer:
    """Keeps text from becoming special tokens, although `tokenize_text` parses them everywhere."""

    def __init__(
        self,
        tokenize_text: Callable[[str], Awaitable[list[int]]],
        special_tokens: Mapping[str, int],
    ) -> None:
        self._tokenize_text = tokenize_text
        self._token_strings = {token_id: text for text, token_id in special_tokens.items()}
        self._special_token_pattern = compile_token_pattern(special_tokens)
        self._separator_id = min(self._token_strings, default=None)  # Any special token works.
        self._cache: cachetools.LRUCache[_Span, array[int]] = cachetools.LRUCache(
            _CACHE_CAPACITY_TOKENS, lambda token_ids: len(token_ids) + _ENTRY_OVERHEAD_TOKENS
        )

    async def has_matching_special_tokens(self) -> bool:
        """Whether the engine encodes each string in `special_tokens` as its id."""
        token_ids = await self._tokenize_text("".join(self._token_strings.values()))
        special_ids = [token_id for token_id in token_ids if token_id in self._token_strings]
        return special_ids == list(self._token_strings)

    async def encode_prompt(self, segments: Sequence[str | int]) -> list[int]:
        """See `Engine.encode_prompt`."""
        spans = _group_into_spans(segments)
        encodings = {span: self._cache.get(span) for span in spans}
        new_spans = [span for span, token_ids in encodings.items() if token_ids is None]
        if new_spans:
            new_encodings = await self._encode_spans(new_spans)
            for span, token_ids in zip(new_spans, new_encodings, strict=True):
                encodings[span] = token_ids
                if len(token_ids) < _CACHE_CAPACITY_TOKENS // 2:
                    self._cache[span] = token_ids
        prompt = array("I")
        for span in spans:
            prompt.extend(encodings[span] or ())
        return prompt.tolist()

    async def _encode_spans(self, spans: list[_Span]) -> list[array[int]]:
        """Text that contains a special token's string is sent as separate fragments.

        Each fragment after the first follows a separator token and a newline, whose ids are then
        removed. The newline is needed because some tokenizers add a space after a special token.
        """
        fragment_lists = [self._split_span(span) for span in spans]
        unique_fragments = dict.fromkeys(itertools.chain.from_iterable(fragment_lists))
        prefix: _Span = (self._separator_id, "\n")
        if any(len(fragments) > 1 for fragments in fragment_lists):
            unique_fragments[prefix] = None
        encodings = await self._tokenize_spans(list(unique_fragments))

        span_encodings = []
        for first_fragment, *later_fragments in fragment_lists:
            token_ids = array("I", encodings[first_fragment])
            for fragment in later_fragments:
                token_ids.extend(_remove_prefix(encodings[fragment], encodings[prefix]))
            span_encodings.append(token_ids)
        return span_encodings

    def _split_span(self, span: _Span) -> list[_Span]:
        token_id, text = span
        first_text, *later_texts = _split_inside_matches(text, self._special_token_pattern)
        later_spans = [(self._separator_id, "\n" + later_text) for later_text in later_texts]
        return [(token_id, first_text), *later_spans]

    async def _tokenize_spans(self, spans: list[_Span]) -> dict[_Span, list[int]]:
        """Tokenize the concatenated spans, and split the result at its special tokens."""
        token_strings = self._token_strings
        texts = [text if id_ is None else token_strings[id_] + text for id_, text in spans]
        token_ids = await self._tokenize_text("".join(texts))

        # This is much faster than a comprehension over a long prompt.
        is_special = map(token_strings.__contains__, token_ids)
        starts = list(itertools.compress(itertools.count(), is_special))
        expected_ids = [token_id for token_id, _ in spans if token_id is not None]
        if [token_ids[start] for start in starts] != expected_ids:
            raise RequestError(
                "The engine's tokenizer encodes part of a message's text as a special token.",
                param="messages",
            )
        if spans[0][0] is not None:
            del starts[0]  # The first span begins at 0, with or without a special token.
        bounds = itertools.pairwise([0, *starts, len(token_ids)])
        return {span: token_ids[slice(*bound)] for span, bound in zip(spans, bounds, strict=True)}


def _group_into_spans(segments: Sequence[str | int]) -> list[_Span]:
    spans: list[_Span] = []
    for segment in segments:
        if isinstance(segment, int):
            spans.append((segment, ""))
        else:
            token_id, text = spans.pop() if spans else (None, "")
            spans.append((token_id, text + segment))
    return spans


def _split_inside_matches(text: str, pattern: re.Pattern[str]) -> list[str]:
    """Split after the first non-whitespace character of each match, so no fragment matches."""
    offsets = [0]
    while match := pattern.search(text, offsets[-1]):
        offsets.append(match.end() - len(match[0].lstrip()) + 1)
    return [text[start:end] for start, end in itertools.pairwise([*offsets, len(text)])]


def _remove_prefix(token_ids: list[int], prefix_ids: list[int]) -> list[int]:
    """If the newline merged with the text after it, only the separator token can be removed."""
    has_prefix = token_ids[: len(prefix_ids)] == prefix_ids
    return token_ids[len(prefix_ids) :] if has_prefix else token_ids[1:]
