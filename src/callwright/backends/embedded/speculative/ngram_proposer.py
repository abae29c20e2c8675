"""Prompt lookup: drafts the text that followed an earlier occurrence of the output's suffix."""

import json
from typing import override

from callwright.backends.embedded.prefixes import get_common_prefix_length
from callwright.backends.embedded.speculative.proposer import DraftProposer, DraftSegment

# All lengths are in bytes. A longer match is more likely to continue, so each is its own category.
_MATCH_LENGTHS = (3, 6, 12, 24, 48, 96, 192, 384)
_RELIABLE_MATCH_LENGTH = 24  # A match of this length is unlikely to be a coincidence.
_MAX_SKIPPED_LENGTH = 200  # How much of the prompt an edit may delete before copying resumes.
_MAX_DRAFT_LENGTH = 320
# A match near the copy position is preferred to one elsewhere up to this many times as long.
_NEARBY_MATCH_WEIGHT = 4


class NgramProposer(DraftProposer):
    """Drafts text that the model is copying from the prompt or from its own output.

    With `include_json_escaped`, the prompt is also searched in the form that it has inside a JSON
    string. Output after `call_start_tag` has separate acceptance rates, because arguments copy
    from the prompt far more often than normal content does.
    """

    def __init__(
        self, prompt: bytes, *, include_json_escaped: bool, call_start_tag: bytes | None = None
    ) -> None:
        self._text = bytearray()  # The prompt, followed by the output.
        if include_json_escaped:
            self._text += json.dumps(prompt.decode(errors="replace"), ensure_ascii=False).encode()
        self._text += prompt
        self._prompt_end = len(self._text)
        self._call_start_tag = call_start_tag
        # The offset in the prompt up to which the last reliable match has been copied.
        self._copy_position: int | None = None
        self._is_copying = False  # Whether the output still matches the prompt at that offset.

    @override
    def append_output(self, text: bytes) -> None:
        self._text += text
        if self._copy_position is not None and self._is_copying:
            expected = self._text[self._copy_position : self._copy_position + len(text)]
            copied_length = get_common_prefix_length(text, expected)
            self._copy_position += copied_length
            self._is_copying = copied_length == len(text)

    @override
    def propose_segments(self) -> list[DraftSegment]:
        match_end, match_length = self._find_latest_match()
        is_resumed = False
        if self._copy_position is not None:
            # After an edit, copying resumes near where it stopped, so a short match locates it.
            nearby_end, nearby_length = self._find_nearby_match(self._copy_position)
            required_length = min(match_length / _NEARBY_MATCH_WEIGHT, _RELIABLE_MATCH_LENGTH)
            if nearby_length and nearby_length >= required_length:
                match_end = nearby_end
                match_length = nearby_length
                is_resumed = True
        if not match_length:
            return []
        if match_length >= _RELIABLE_MATCH_LENGTH and match_end < self._prompt_end:
            self._copy_position = match_end
            self._is_copying = True
        return self._build_segments(match_end, match_length, is_resumed)

    def _build_segments(
        self, match_end: int, match_length: int, is_resumed: bool
    ) -> list[DraftSegment]:
        """Split the text after the match, so that each segment doubles the length matched."""
        region = "call" if self._is_in_call() else "content"
        remaining = bytes(self._text[match_end : match_end + _MAX_DRAFT_LENGTH])
        segments = []
        for length in _MATCH_LENGTHS[_MATCH_LENGTHS.index(match_length) :]:
            segment_length = _MAX_DRAFT_LENGTH if length == _MATCH_LENGTHS[-1] else length
            match_type = "resumed" if is_resumed and length <= _RELIABLE_MATCH_LENGTH else "ngram"
            category = f"{region} {match_type}{length}"
            segments.append(DraftSegment(remaining[:segment_length], category, category))
            remaining = remaining[segment_length:]
        return segments

    def _is_in_call(self) -> bool:
        if self._call_start_tag is None:
            return False
        return self._text.find(self._call_start_tag, self._prompt_end) >= 0

    def _find_latest_match(self) -> tuple[int, int]:
        """Return the end offset and length of the latest, longest match of the text's suffix."""
        text = self._text
        match_end = len(text) - 1
        match_length = 0
        for length in _MATCH_LENGTHS[1:]:
            match_start = text.rfind(text[-length:], 0, match_end)
            if match_start < 0:
                break
            match_end = match_start + length
            match_length = length
        return match_end, match_length

    def _find_nearby_match(self, position: int) -> tuple[int, int]:
        """Return the end offset and length of the first match that ends at or after `position`."""
        text = self._text
        search_end = min(position + _MAX_SKIPPED_LENGTH, self._prompt_end)
        match_end = position
        match_length = 0
        for length in _MATCH_LENGTHS:
            match_start = text.find(text[-length:], max(0, match_end - length), search_end)
            if match_start < 0:
                break
            match_end = match_start + length
            match_length = length
        return match_end, match_length
