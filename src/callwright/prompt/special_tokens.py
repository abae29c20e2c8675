"""Prevent client text from becoming a special token, however a template transforms that text.

Before rendering, client strings are escaped: a sentinel is inserted at every position where a
special token could start or end. The rendered prompt is then split at the special tokens, which can
only come from the template, and the sentinels are removed. The sentinel is a random string of
digits, because no Jinja filter escapes digits, trims them or changes their case.
"""

import itertools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

_SENTINEL = f"{secrets.randbelow(10**12):012}"
_NON_ALPHANUMERIC = re.compile(r"[\W_]+")
# Templates look up these keys in schemas, so they must not contain the sentinel.
_SCHEMA_KEYWORDS = frozenset(
    {"type", "properties", "required", "items", "enum", "description", "default", "title", "format"}
)


def is_markup_token(token: str) -> bool:
    """Return whether an added token is markup. Added words and whitespace are ordinary text."""
    return bool(_list_delimiter_escapes(token))


def compile_token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern whose group 1 matches the longest of `tokens`.

    The pattern is a trie, so the matching time does not grow with the number of tokens.
    """
    trie_pattern = _build_trie_pattern(sorted(tokens))
    return re.compile(f"({trie_pattern or '(?!)'})")


def unescape_text(text: str) -> str:
    return text.replace(_SENTINEL, "")


class SpecialTokens:
    """A vocabulary's markup tokens. Escapes them in client text, and finds them in a prompt."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        self.token_ids = {token: token_ids[token] for token in token_ids if is_markup_token(token)}
        self._pattern = compile_token_pattern(self.token_ids)
        self._delimiter_escapes = sorted(
            {escape for token in self.token_ids for escape in _list_delimiter_escapes(token)}
        )
        self._token_names = set(map(_normalize_name, self.token_ids)) - _SCHEMA_KEYWORDS
        self._max_name_length = 2 * max(map(len, self.token_ids), default=0)

    def escape_text(self, text: str) -> str:
        # A template that renders `<{{ key }}>` would form a token from a key that is its name.
        name = text.strip()
        if 0 < len(name) <= self._max_name_length and _normalize_name(name) in self._token_names:
            text = text.replace(name, name + _SENTINEL)
        for delimiter, escaped_delimiter in self._delimiter_escapes:
            if delimiter in text:
                text = text.replace(delimiter, escaped_delimiter)
        return text

    def escape_json(self, value: Any) -> Any:
        """Return a copy of `value` in which every string and key is escaped."""
        if isinstance(value, str):
            return self.escape_text(value)
        if isinstance(value, dict):
            return {self.escape_json(key): self.escape_json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_json(item) for item in value]
        return value

    def split_prompt(self, prompt: str) -> list[str | int]:
        """Split `prompt` into unescaped text segments and the ids of its special tokens."""
        # `re.split` returns the captured tokens at the odd indexes.
        return [
            self.token_ids[segment] if index % 2 else unescape_text(segment)
            for index, segment in enumerate(self._pattern.split(prompt))
            if segment
        ]


def _list_delimiter_escapes(token: str) -> list[tuple[str, str]]:
    """Return the punctuation that starts and ends `token`, each with its escaped form."""
    text = token.strip(" \t\r\n▁")
    if len(text) < 2:
        return []
    escapes = [(text[0], text[0] + _SENTINEL), (text[-1], _SENTINEL + text[-1])]
    return [(char, escaped) for char, escaped in escapes if not (char.isalnum() or char == "_")]


def _normalize_name(text: str) -> str:
    return _NON_ALPHANUMERIC.sub("", text).casefold()


def _build_trie_pattern(sorted_strings: list[str]) -> str:
    branches = []
    for first_char, group in itertools.groupby(filter(None, sorted_strings), lambda text: text[0]):
        suffixes = [text[1:] for text in group]
        branches.append(re.escape(first_char) + _build_trie_pattern(suffixes))
    if not branches:
        return ""
    alternation = f"(?:{'|'.join(branches)})"
    if "" in sorted_strings:
        return alternation + "?"
    return branches[0] if len(branches) == 1 else alternation
