"""Candidate argument values in the last message: numbers, names, quotations and enum members."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from callwright.conversation import Schema

# The name of the group that matches is the mention's type.
_MENTION_PATTERN = re.compile(
    rb"""
      (?<!\w) (?P<quote>["'`]) (?P<quotation>[^\n"\\]{1,200}?) (?P=quote) (?!\w)
    | (?P<list> \[ [^\[\]\n]{1,200} \] | \( -?[\d.]+ (?:,\ ?-?[\d.]+)+ \) )
    | (?<![\w./]) (?P<code> [~./]* [A-Za-z][\w-]* (?:[_./:@]+[\w-]{2,})+ | \d+ (?:[-/:]\d+){2} )
    | (?<![\w.^]) (?P<number> -?\d+ (?:,\d{3}(?!\d))* (?:\.\d+)? (?:e-?\d+)? )
    | (?<![.?!]\ ) (?<=[ (]) (?!I\b) (?P<name> CAPITALIZED (?:\ (?:of\ )?CAPITALIZED)* )
    """.replace(b"CAPITALIZED", rb"[A-Z\x80-\xff][\w\x80-\xff&+-]*"),
    re.VERBOSE,
)
_WORD_PATTERN = re.compile(rb"[A-Z]?[a-z]{3,}|[A-Z]{2,}")
_CONJUNCTION_PATTERN = re.compile(rb"[\s,$%'\"]*(?:\w+[\s,]+)?(?:and|or|&|,)[\s$'\"]*")
_CLAUSE_END_PATTERN = re.compile(rb"[,.?] | and ")
_STOP_WORDS = frozenset((b"and", b"the"))
_STEM_LENGTH = 6
_EXPONENTS_BY_UNIT = {b"%": -2, b"k": 3, b"thousand": 3, b"million": 6, b"billion": 9}
_CONTEXT_BYTES = 32  # A word within this distance of a mention may be its label.
_MAX_MENTIONS = 64
_MAX_ENUM_MEMBERS = 256
_MENTIONED_MEMBER = "member mentioned"


class Mention(NamedTuple):
    """A span of the message that could be an argument's value."""

    text: bytes
    type: str
    context_stems: set[bytes]
    preceding_words: bytes  # The two words before it.
    following_word: bytes
    has_conjunction: bool  # Whether one links it to the previous mention, as in "3 and 4".


class ValueCandidate(NamedTuple):
    """A predicted value, as the model would write it, with its draft category."""

    text: bytes
    category: str
    mention_indexes: tuple[int, ...] = ()  # The mentions that the value is made from.


class MentionIndex:
    """The mentions in one message, searchable by the schema and key of an argument.

    In every method, `used_indexes` has the mentions that earlier arguments were made from.
    """

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.stems = extract_stems(text)
        self._mentions = list(_find_mentions(text))
        # Every forward pass ranks the same enums. The key is the id() of the list of members.
        self._enum_candidates: dict[int, list[ValueCandidate]] = {}

    def rank_candidates(
        self, key: bytes, schema: Schema, used_indexes: set[int]
    ) -> list[ValueCandidate]:
        """Return the candidates for the argument `key`, most likely first."""
        members = schema.get("enum")
        if isinstance(members, list):
            return self._rank_enum_members(members)
        if schema.get("type") == "boolean":
            return [ValueCandidate(b"true", "boolean"), ValueCandidate(b"false", "boolean")]
        if schema.get("type") == "array":
            return list(self._iterate_array_candidates(schema.get("items"), used_indexes))
        return self._rank_scalar_candidates(key, schema, used_indexes)

    def is_argument_mentioned(self, key: bytes, schema: Schema, used_indexes: set[int]) -> bool:
        """Whether the message has a word of `key`, or an unused value that matches `schema`."""
        if extract_stems(key) & self.stems:
            return True
        candidates = self.rank_candidates(key, schema, used_indexes)
        if not candidates:
            return False
        best = candidates[0]
        return best.category == _MENTIONED_MEMBER or has_only_unused_mentions(best, used_indexes)

    def find_siblings(self, candidate: ValueCandidate, used_indexes: set[int]) -> list[int]:
        """Return the unused mentions that are phrased like `candidate`'s last one.

        In "3 nights in Rome and 5 nights in Oslo", 5 is a sibling of 3. A sibling suggests that
        another call follows, with the sibling as the same argument.
        """
        if not candidate.mention_indexes:
            return []
        reference_index = candidate.mention_indexes[-1]
        reference = self._mentions[reference_index]
        sibling_indexes = []
        for index, mention in enumerate(self._mentions):
            if index in used_indexes or mention.type != reference.type:
                continue
            is_next_in_list = mention.has_conjunction and index == reference_index + 1
            if is_next_in_list or _has_same_adjacent_words(reference, mention):
                sibling_indexes.append(index)
        return sibling_indexes

    def find_overlapping_mentions(self, value: bytes, used_indexes: set[int]) -> tuple[int, ...]:
        """Return the unused mentions that contain, or are contained in, an unpredicted `value`."""
        indexes_by_text: dict[bytes, int] = {}
        for index, mention in enumerate(self._mentions):
            shorter, longer = sorted([value, mention.text], key=len)
            if index not in used_indexes and len(shorter) > 2 and shorter in longer:
                indexes_by_text.setdefault(mention.text, index)
        return tuple(indexes_by_text.values())

    def _rank_scalar_candidates(
        self, key: bytes, schema: Schema, used_indexes: set[int]
    ) -> list[ValueCandidate]:
        """Rank unused mentions first, then those near a word of `key`, with names last."""
        mention_types = _get_mention_types(schema)
        key_stems = extract_stems(key)
        sort_keys = []
        unused_count = 0
        for index, mention in enumerate(self._mentions):
            if mention.type in mention_types:
                is_used = index in used_indexes
                is_unlabeled = key_stems.isdisjoint(mention.context_stems)
                sort_keys.append((is_used, is_unlabeled, mention.type == "name", index))
                unused_count += not is_used

        candidates = []
        for is_used, is_unlabeled, _, index in sorted(sort_keys):
            mention = self._mentions[index]
            if scaled_text := _scale_number(mention, schema):
                category = "used" if is_used else "scaled"
                candidates.append(ValueCandidate(scaled_text, category, (index,)))
            if is_used:
                evidence = "used"
            elif not is_unlabeled:
                evidence = "labeled"
            elif unused_count > 1:
                evidence = "ambiguous"
            else:
                evidence = "unique"
            candidates.append(ValueCandidate(mention.text, f"{mention.type} {evidence}", (index,)))
        return candidates

    def _rank_enum_members(self, members: list[Any]) -> list[ValueCandidate]:
        """Rank the members that the message mentions first, in the order of their mentions."""
        if id(members) in self._enum_candidates:
            return self._enum_candidates[id(members)]
        normalized_message = _normalize_text(self.text)
        mentioned: list[tuple[int, ValueCandidate]] = []
        unmentioned: list[ValueCandidate] = []
        for member in members[:_MAX_ENUM_MEMBERS]:
            text = (member if isinstance(member, str) else json.dumps(member)).encode()
            offset = normalized_message.find(_normalize_text(text))
            if offset < 0:
                unmentioned.append(ValueCandidate(text, "member"))
            else:
                mentioned.append((offset, ValueCandidate(text, _MENTIONED_MEMBER)))
        mentioned.sort(key=lambda pair: pair[0])
        candidates = [candidate for _, candidate in mentioned] + unmentioned
        self._enum_candidates[id(members)] = candidates
        return candidates

    def _iterate_array_candidates(
        self, item_schema: Any, used_indexes: set[int]
    ) -> Iterator[ValueCandidate]:
        """Yield list literals, then the mentioned enum members, then runs of linked mentions."""
        for index, mention in enumerate(self._mentions):
            if mention.type == "list" and index not in used_indexes:
                items = re.sub(rb", *", b", ", mention.text[1:-1]).replace(b"'", b'"')
                yield ValueCandidate(b"[" + items + b"]", "literal", (index,))
        if not isinstance(item_schema, dict):
            return

        members = item_schema.get("enum")
        if isinstance(members, list):
            candidates = self._rank_enum_members(members)
            texts = [item.text for item in candidates if item.category == _MENTIONED_MEMBER]
            if texts and all(isinstance(member, str) for member in members[:_MAX_ENUM_MEMBERS]):
                yield ValueCandidate(_format_array(texts, quote=b'"'), "list")

        mention_types = _get_mention_types(item_schema)
        quote = b"" if "number" in mention_types else b'"'
        runs = self._group_linked_mentions(mention_types, used_indexes)
        for run in sorted(runs, key=lambda run: len(run) == 1):
            texts = [self._mentions[index].text for index in run]
            yield ValueCandidate(_format_array(texts, quote), "list", tuple(run))

    def _group_linked_mentions(
        self, mention_types: tuple[str, ...], used_indexes: set[int]
    ) -> list[list[int]]:
        """Group the unused mentions of `mention_types` that conjunctions link."""
        runs: list[list[int]] = []
        for index, mention in enumerate(self._mentions):
            if index in used_indexes or mention.type not in mention_types:
                continue
            if mention.has_conjunction and runs and runs[-1][-1] == index - 1:
                runs[-1].append(index)
            else:
                runs.append([index])
        return runs


def extract_stems(text: bytes) -> set[bytes]:
    """Return the words of `text` in lower case, without a plural s and truncated."""
    words = _WORD_PATTERN.findall(text)
    return {word.lower().rstrip(b"s")[:_STEM_LENGTH] for word in words} - _STOP_WORDS


def has_only_unused_mentions(candidate: ValueCandidate, used_indexes: set[int]) -> bool:
    """Whether `candidate` is made from at least one mention, and from none in `used_indexes`."""
    return bool(candidate.mention_indexes) and used_indexes.isdisjoint(candidate.mention_indexes)


def _find_mentions(text: bytes) -> Iterator[Mention]:
    previous_end = 0
    for match in list(_MENTION_PATTERN.finditer(text))[:_MAX_MENTIONS]:
        mention_type = match.lastgroup or ""
        value = match[mention_type]
        if mention_type == "number":
            value = value.replace(b",", b"")
        start, end = match.span()
        text_before = text[max(previous_end, start - _CONTEXT_BYTES) : start]
        clause_after = _CLAUSE_END_PATTERN.split(text[end : end + _CONTEXT_BYTES])[0]
        words_after = clause_after.split()[:2]
        conjunction = previous_end and _CONJUNCTION_PATTERN.fullmatch(text, previous_end, start)
        yield Mention(
            text=value,
            type=mention_type,
            context_stems=extract_stems(b" ".join([text_before, *words_after])),
            preceding_words=b" ".join(text_before.split()[-2:]),
            following_word=words_after[0].rstrip(b".?") if words_after else b"",
            has_conjunction=bool(conjunction),
        )
        previous_end = end


def _has_same_adjacent_words(first: Mention, second: Mention) -> bool:
    if first.preceding_words and first.preceding_words == second.preceding_words:
        return True
    return bool(first.following_word) and first.following_word == second.following_word


def _scale_number(mention: Mention, schema: Schema) -> bytes | None:
    """Apply the unit after a number, as in 0.05 for "5%" or 2000000 for "2 million"."""
    exponent = _EXPONENTS_BY_UNIT.get(mention.following_word.rstrip(b","))
    if mention.type != "number" or not exponent or b"e" in mention.text:
        return None
    if exponent < 0 and schema["type"] != "number":
        return None
    return f"{Decimal(mention.text.decode()).scaleb(exponent):f}".encode()


def _get_mention_types(schema: Schema) -> tuple[str, ...]:
    match schema.get("type"):
        case "integer" | "number":
            return ("number",)
        case "string":
            return ("quotation", "code", "name")
    return ()


def _normalize_text(text: bytes) -> bytes:
    return text.lower().replace(b"_", b" ")


def _format_array(items: list[bytes], quote: bytes) -> bytes:
    return b"[" + b", ".join(quote + item + quote for item in items) + b"]"
