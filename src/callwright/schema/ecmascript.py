"""Rewrite the regex syntax that JavaScript accepts only without the `u` flag (ECMA-262, Annex B).

Zod exports a pattern's source without its flags, so schemas contain this syntax. The validator and
the grammar both read the rewritten pattern, and therefore agree on its meaning.
"""

import re

_SYNTAX_CHARACTERS = frozenset(r"^$\.*+?()[]{}|")
_CLASS_ESCAPE = re.compile(r"\\(?:[dDwWsS]|[pP]\{[a-zA-Z^][\w= -]*\}|[pP][CLMNPSZ])")
_CHARACTER_ESCAPE = re.compile(
    r"\\(?:[bfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[ux]\{[0-9a-fA-F]+\})"
)
_SURROGATE_PAIR = re.compile(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_CONTROL_ESCAPE = re.compile(r"\\c([a-zA-Z])")
_CLASS_CONTROL_ESCAPE = re.compile(r"\\c([a-zA-Z0-9_])")
_OCTAL_ESCAPE = re.compile(r"\\([0-3][0-7]{0,2}|[4-7][0-7]?)")
_NUMBERED_BACKREFERENCE = re.compile(r"\\([1-9][0-9]{0,8})")
_NAMED_BACKREFERENCE = re.compile(r"\\k<[\w$]+>")
_QUANTIFIER = re.compile(r"[*+?]|\{[0-9]+(?:,[0-9]*)?\}")
_GROUP_START = re.compile(r"\((?:\?(?:[:=!>]|<[=!]|P?<[\w$]+>|[a-zA-Z-]+[:)]))?")
_END_ANCHOR = re.compile(r"\\[zZ](?=[|)]|\Z)")
_BACKTRACKING_TOKEN = re.compile(r"^(?:\\[1-9k]|(?:\(\?:)?\(\?<?[=!])")
# The backtracking engine's own word boundaries use Unicode letters, where JavaScript's use ASCII.
_ASCII_WORD_BOUNDARIES = {
    r"\b": r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))",
    r"\B": r"(?:(?<=\w)(?=\w)|(?<!\w)(?!\w))",
}
# Escapes and character classes are matched so that the parentheses inside them are skipped.
_CAPTURING_GROUP = re.compile(
    r"\\.|\[(?:\\.|[^\]\\])*+\]?|(\((?!\?)|\(\?P?<(?![=!]))", flags=re.DOTALL
)


def normalize_pattern(pattern: str) -> str:
    r"""Return an equivalent of `pattern` without Annex B syntax. An invalid one stays invalid.

    `\p{L}` and `\u{41}` keep their meaning under the `u` flag. `\pL`, `\x{41}`, a leading `\A` and
    a trailing `\z` or `\Z` keep their meaning in PCRE: no author intends them as literal letters.
    """
    return _PatternRewriter(pattern).rewrite_pattern()


def _escape_literal(character: str) -> str:
    return "\\" + character if character in _SYNTAX_CHARACTERS else character


class _PatternRewriter:
    """Reads a pattern token by token. Each `_read_*` method returns the rewritten token."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._index = 0
        groups = [group for group in _CAPTURING_GROUP.findall(pattern) if group]
        self._group_count = len(groups)
        self._has_named_groups = any(group != "(" for group in groups)

    def rewrite_pattern(self) -> str:
        tokens: list[str] = []
        open_group_indexes: list[int] = []
        while self._index < len(self._pattern):
            is_branch_start = not tokens or tokens[-1][0] in "(|"
            token = self._read_token(is_branch_start)
            if token[0] == "(" and token[-1] != ")":
                open_group_indexes.append(len(tokens))
            elif token == ")" and open_group_indexes:
                start_index = open_group_indexes.pop()
                is_lookahead = tokens[start_index] in ("(?=", "(?!")
                # Only Annex B allows a quantifier on a lookahead, so wrap it in a group.
                if is_lookahead and _QUANTIFIER.match(self._pattern, self._index):
                    tokens[start_index] = "(?:" + tokens[start_index]
                    token = "))"
            tokens.append(token)
        if any(map(_BACKTRACKING_TOKEN.search, tokens)):
            tokens = [_ASCII_WORD_BOUNDARIES.get(token, token) for token in tokens]
        return "".join(tokens)

    def _consume_match(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        if match := regex.match(self._pattern, self._index):
            self._index = match.end()
        return match

    def _consume_text(self, text: str) -> bool:
        if not self._pattern.startswith(text, self._index):
            return False
        self._index += len(text)
        return True

    def _read_character(self) -> str:
        self._index += 1
        return self._pattern[self._index - 1]

    def _read_token(self, is_branch_start: bool) -> str:
        if self._pattern[self._index] == "\\":
            return self._read_anchor(is_branch_start) or self._read_atom_escape()
        match = self._consume_match(_QUANTIFIER) or self._consume_match(_GROUP_START)
        if match:
            return match[0]
        character = self._read_character()
        if character == "[":
            return self._read_class()
        return "\\" + character if character in "{}]" else character

    def _read_anchor(self, is_branch_start: bool) -> str | None:
        if is_branch_start and self._consume_text(r"\A"):
            return r"\A"
        if self._consume_match(_END_ANCHOR):
            return r"\z"
        return r"\B" if self._consume_text(r"\B") else None

    def _read_atom_escape(self) -> str:
        numbered = _NUMBERED_BACKREFERENCE.match(self._pattern, self._index)
        if numbered and int(numbered[1]) <= self._group_count:
            self._index = numbered.end()
            return numbered[0]
        if self._has_named_groups and (named := self._consume_match(_NAMED_BACKREFERENCE)):
            return named[0]
        return self._read_escape(_CONTROL_ESCAPE)

    def _read_escape(self, control_escape: re.Pattern[str]) -> str:
        if match := self._consume_match(_SURROGATE_PAIR):
            return bytes.fromhex(match[1] + match[2]).decode("utf-16-be")
        match = self._consume_match(_CLASS_ESCAPE) or self._consume_match(_CHARACTER_ESCAPE)
        if match:
            return match[0]
        if match := self._consume_match(control_escape):
            return f"\\x{ord(match[1]) % 32:02x}"
        if match := self._consume_match(_OCTAL_ESCAPE):
            return f"\\x{int(match[1], 8):02x}"
        self._index += 1
        if self._index == len(self._pattern):
            return "\\"
        if self._pattern[self._index] == "c":  # Without a control letter, the backslash is literal.
            return "\\\\"
        character = self._read_character()
        # Unescaped, these could extend a preceding backreference or group prefix.
        if character in "89<=!:-":
            return f"\\x{ord(character):02x}"
        return _escape_literal(character)

    def _read_class(self) -> str:
        tokens = ["[^" if self._consume_text("^") else "["]
        while self._index < len(self._pattern):
            if self._consume_text("]"):
                return "".join(tokens) + "]"
            tokens.append(self._read_class_range())
        return "".join(tokens)

    def _read_class_range(self) -> str:
        first = self._read_class_atom()
        following = self._pattern[self._index : self._index + 2]
        if following in ("-", "-]") or not self._consume_text("-"):
            return first
        last = self._read_class_atom()
        # Next to a class escape such as \w, a hyphen is a literal.
        if _CLASS_ESCAPE.match(first) or _CLASS_ESCAPE.match(last):
            return rf"{first}\x2d{last}"
        return f"{first}-{last}"

    def _read_class_atom(self) -> str:
        if self._pattern[self._index] == "\\":
            return self._read_escape(_CLASS_CONTROL_ESCAPE)
        character = self._read_character()
        return {"-": r"\x2d", "[": r"\["}.get(character, character)
