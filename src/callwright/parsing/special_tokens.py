"""Distinguish a special token from text with the same characters, by using placeholders."""

import functools
import re
from json.encoder import encode_basestring

from msgspec.structs import replace

from callwright.events import (
    ArgumentsDelta,
    Event,
    MalformedCall,
    ReasoningDelta,
    TextDelta,
    UnfinishedCall,
)
from callwright.formats.description import Format
from callwright.formats.markup import PLACEHOLDER_CODE_POINTS


class TokenPlaceholders:
    """Assigns one placeholder character to each of the `tokens` that `fmt` uses.

    The attribute `fmt` is a copy of the format whose markup contains the placeholders.
    """

    def __init__(self, fmt: Format, tokens: frozenset[str]) -> None:
        end_tokens = [token for token in fmt.end_tokens if token in tokens]
        used_tokens = fmt.select_special_tokens(tokens) + end_tokens
        self.by_token = dict(zip(used_tokens, map(chr, PLACEHOLDER_CODE_POINTS), strict=False))
        self._token_regex = re.compile("|".join(map(re.escape, used_tokens)) or "(?!)")
        fmt = replace(fmt, end_tokens=tuple(self.by_token[token] for token in end_tokens))
        self.fmt = fmt.map_markup(self._insert_placeholders)
        self._text_table = {ord(character): token for token, character in self.by_token.items()}
        self._json_table = {
            code_point: encode_basestring(token)[1:-1]
            for code_point, token in self._text_table.items()
        }

    def _insert_placeholders(self, markup: str) -> str:
        return self._token_regex.sub(lambda match: self.by_token[match[0]], markup)

    def restore_text(self, text: str) -> str:
        """Replace the placeholders in `text` with their tokens."""
        return text.translate(self._text_table)

    def restore_json(self, json_text: str) -> str:
        """Replace the placeholders in the strings of `json_text` with their escaped tokens."""
        return json_text.translate(self._json_table)

    def restore_events(self, events: list[Event]) -> None:
        """Replace the placeholders in `events`, which were not markers, with their tokens."""
        for event in events:
            if isinstance(event, ArgumentsDelta):
                event.text = event.text.translate(self._json_table)
            elif isinstance(event, TextDelta | ReasoningDelta):
                event.text = event.text.translate(self._text_table)
            elif isinstance(event, MalformedCall | UnfinishedCall):
                event.raw = event.raw.translate(self._text_table)


@functools.lru_cache(maxsize=32)
def get_token_placeholders(fmt: Format, tokens: frozenset[str]) -> TokenPlaceholders:
    return TokenPlaceholders(fmt, tokens)
