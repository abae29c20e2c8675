"""Compare rendered markup without splitting a tag."""

import re

from callwright.formats.markup import CLOSING_BRACKETS, OPENING_BRACKETS

_DELIMITER_PAIRS = ("(( ))", "{{ }}", "{% %}", "@@ @@", "%% %%", "## ##", "$$ $$", "~~ ~~", "§ §")
_TAG_PATTERNS = (
    rf"[{OPENING_BRACKETS}]+[^{OPENING_BRACKETS}{CLOSING_BRACKETS}\n]*"
    rf"(?:[{CLOSING_BRACKETS}]+|\Z)",  # <tag>
    r"\[\[[^\[\]\n]*(?:\]\]|\Z)",  # [[tag]]
    r"\[/?[A-Za-z_|][^\[\]\s(]*\]",  # [TAG]
    *(r"[\w/|:▁-]+".join(map(re.escape, pair.split())) for pair in _DELIMITER_PAIRS),  # @@tag@@
)
TAG = re.compile("|".join(_TAG_PATTERNS))
# A lexeme is a tag, a slot, a word or one character. A prefix like `]<]name[>[` is part of its tag.
_LEXEME = re.compile(rf"(?:\]<\]\w+\[>\[)?(?:{TAG.pattern})|\{{\w+\}}|\w+|.", re.DOTALL)


def find_common_prefix(left: str, right: str) -> str:
    return "".join(_find_common_lexemes(_LEXEME.findall(left), _LEXEME.findall(right)))


def find_common_suffix(left: str, right: str) -> str:
    lexemes = _find_common_lexemes(_LEXEME.findall(left)[::-1], _LEXEME.findall(right)[::-1])
    return "".join(reversed(lexemes))


def _find_common_lexemes(left: list[str], right: list[str]) -> list[str]:
    """Return the longest common prefix of two lists of lexemes."""
    for index, (left_lexeme, right_lexeme) in enumerate(zip(left, right, strict=False)):
        if left_lexeme == right_lexeme:
            continue
        # A tag and its label are one unit, as in `<|channel|>final` and `think<|sep|>`.
        is_label = left_lexeme.isidentifier() and right_lexeme.isidentifier()
        if is_label and index > 0 and TAG.fullmatch(left[index - 1]):
            return left[: index - 1]
        return left[:index]
    return left[: len(right)]


def remove_whitespace(text: str) -> str:
    return "".join(text.split())


def get_suffix_from_last_tag(text: str) -> str:
    """Return the last tag in `text` and what follows it, or "" if there is no tag."""
    tags = list(TAG.finditer(text))
    return text[tags[-1].start() :] if tags else ""
