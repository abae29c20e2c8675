"""Helpers for markup: the fixed text around a model's calls, with slots for the variable parts.

Frames use the slots `{name}`, `{id}`, `{index}` (from 0) and `{ordinal}` (from 1). Codecs use
`{key}`, `{keyword}` and `{type}`. Frames that are parsed but never generated may use `{any}`, which
matches an optional word.
"""

import re

SLOT_PATTERN = re.compile(r"\{(name|id|index|ordinal|key|keyword|type|any)\}")
# The tool names that every format can represent.
TOOL_NAME_REGEX = r"\w[\w.:/@+-]{0,255}"
# Brackets that enclose tags. Characters at the same index form a pair.
OPENING_BRACKETS = "<＜⟦⟨⟪«‹【《〈〔〖「『⦃❮◁◀⌈"
CLOSING_BRACKETS = ">＞⟧⟩⟫»›】》〉〕〗」』⦄❯▷▶⌉"
# To distinguish a special token from text with the same characters, the parser replaces the token
# with a placeholder. Placeholders are lone surrogates, which decoded text never contains.
PLACEHOLDER_CODE_POINTS = range(0xD800, 0xE000)
PLACEHOLDER_RANGE = f"{chr(PLACEHOLDER_CODE_POINTS[0])}-{chr(PLACEHOLDER_CODE_POINTS[-1])}"
# Matches the positions in markup at which the parser accepts any whitespace.
OPTIONAL_WHITESPACE = re.compile(
    r"\s+"  # Existing whitespace.
    rf"|(?<=[>{PLACEHOLDER_RANGE}\[{{])"  # After a tag, a special token or an opening bracket.
    rf"|(?=[<{PLACEHOLDER_RANGE}\]}}])"  # Before a tag, a special token or a closing bracket.
    r'|(?<=")(?=[:,])'  # After a JSON string.
    r"|(?<=\])(?=\[)"  # Between a tag in square brackets and a list.
)
_FIRST_TAG = re.compile(
    rf".*?(?:[\w|｜](?:[{CLOSING_BRACKETS}]|\]+)|[{PLACEHOLDER_RANGE}])", re.DOTALL
)
# A tag with the namespace that may precede it, or a special token.
_TAG = re.compile(rf"((?:\]<\]\w+\[>\[)?<[^<>]+>|\[/?[A-Z_]+\]|[{PLACEHOLDER_RANGE}])")


def fill_slots(markup: str, **slots: object) -> str:
    """Substitute the values in `slots`. Slots without a value stay in the result."""
    return SLOT_PATTERN.sub(lambda slot: str(slots.get(slot[1], slot[0])), markup)


def get_literal_prefix(markup: str) -> str:
    """Return the part of `markup` that precedes its first slot."""
    return SLOT_PATTERN.split(markup)[0]


def get_first_tag(markup: str) -> str:
    """Return `markup` through its first closing bracket or special token, or else all of it."""
    match = _FIRST_TAG.match(markup)
    return match[0] if match else markup


def split_tags(markup: str) -> list[str]:
    """Split `markup` into its tags and the lines of text between them, without whitespace."""
    lines = [line.strip() for part in _TAG.split(markup) for line in part.split("\n")]
    return [line for line in lines if line]


def is_tag(part: str) -> bool:
    """Return whether `part`, an item of `split_tags`, is a tag."""
    return _TAG.fullmatch(part) is not None


def join_markup(left: str, right: str) -> str:
    """Concatenate `left` and `right` so that the parser accepts any whitespace between them."""
    if left[-1:].isspace():
        return left + right
    if OPTIONAL_WHITESPACE.match(left[-1:] + right[:1], 1) and not SLOT_PATTERN.match(right):
        return left + right
    return f"{left} {right}"
