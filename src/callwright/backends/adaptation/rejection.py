"""Reads an upstream's rejection: the fields, values and numbers that it names, and its wording."""

import re
from collections.abc import Collection
from typing import Any

import msgspec

from callwright.backends.adaptation.fields import BodyField, compute_digest, iter_fields
from callwright.backends.adaptation.rule import Condition
from callwright.conversation import Json
from callwright.dialects.failures import find_error_fields
from callwright.errors import BackendError, ContextOverflow
from callwright.jsontext import iter_objects

TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

_MAX_TEXT_LENGTH = 4000
_WORD = re.compile(r"[a-z0-9_]+")
_QUOTED_PHRASE = re.compile(r"""(?<!\w)(['"`])([^'"`\n]* [^'"`\n]*)\1""")
_ECHO_PREFIX_LENGTH = 24  # An upstream may truncate the string that it repeats.
_URL_OR_DATE = re.compile(r"https?://\S+|\d{4}-\d\d-\d\d")
# Array indexes, HTTP statuses, error counts and error codes.
_NON_BOUND_NUMBER = re.compile(
    r"\[\d+\]|(?<=[a-z])\.\d+|\b4(?:00|22)\b|\d+ validation error|code\W{1,3}\d+"
    r"|(?<=\d) \(\d{4}\)"
)
# Some routers and servers report a missing feature with a status other than 400 or 422.
_WORDING_BY_STATUS = {404: "that support", 500: "--jinja"}
_REQUEST_ID = re.compile(r"(?=[\w-]*\d)[\w-]{8,}")
_WORD_WITH_DIGIT = re.compile(r"\b\w*\d\w*")
_NUMBER = re.compile(r"(?<!\w)(?<!\d\.)(?<![a-z]-)\d{1,15}(?:,\d{3}){0,4}(?:\.\d+)?(?!\w)", re.A)
# Pydantic's errors as text: a list of dicts, or lines that end with the input.
_PRINTED_VALIDATION_ERROR = re.compile(r"'loc': [(\[]([^)\]]{0,500})[)\]], 'msg': (.*?), 'input'")
_PRINTED_INPUT = re.compile(r"\[type=\w+, input_value=.*")
_ARRAY_LOCATION = re.compile(r"\b(messages|input|contents|system|tools)\W{1,3}\d")
_QUOTED_WORD = re.compile(r"""['"`]([^'"`\s]{1,128})['"`]""")
_UNKNOWN_FIELD = re.compile(
    r"extra (?:inputs|fields)|un(?:known|recogni[sz]ed) (?:request )?(?:field|name|param|arg|key)"
)
# The upstream does not have the feature at all.
_UNSUPPORTED = re.compile(
    r"un(?:supported|known|recogni[sz]ed|expected|available|implemented)|\bextra|deprecated"
    r"|(?:\bnot|n't|\bno|no longer) (?:\w+ ){0,2}"
    r"(?:support|recogni[sz]|implement|available|enabled|accept|understood|understand)"
    r"|no such|additional propert|not a (?:valid|known) (?:\w+ )?(?:field|param|arg|key|option)"
    r"|(?:bad|invalid) key|lacks?\b|must be verified|\bno [\w ]{1,30} that supports?\b"
)
# The upstream may accept the field with another value, or in another request.
_DISALLOWED = re.compile(
    r"\b(?:cannot|can't|not|only|never|remove|omit|drop|forbid\w*|disallow\w*|prohibit\w*"
    r"|disabled|incompatible|exclusive|conflict\w*|reject\w*|refus\w*|illegal)\b"
)
_INVALID_TYPE = re.compile(
    r"(?:invalid|unexpected|wrong).type|not of type|cannot unmarshal"
    r"|(?:valid|expected|must be)(?: an?)? (?:string|integer|number|boolean|list|object)\b"
)
_QUALIFIER = re.compile(
    r"\b(?:when|while|unless|without|in \w+ mode|must (?:have|set)|non.?streaming)\b"
    r"|(?:ed|ble|work|together|combination) with(?! (?:this|the|that|your|model)\b)"
)
_ANY_COMBINATION = re.compile(r"\b(?:both|together|mutually|simultaneously|same time)\b")
_TOKEN_LIMIT_ALIASES = (
    "maxtokens",
    "maximumtokens",
    "maxnewtokens",
    "maxoutputtokens",
    "maxcompletiontokens",
    "outputtokens",
    "completiontokens",
)
# Other terms for a field, without separators.
_ALIASES = {
    "tools": ("tooluse", "toolusage", "toolcalling", "toolcalls", "functioncalling", "functions"),
    "tool_choice": ("forcedtool", "forcingtool", "forcedfunction", "functioncallingmode"),
    "parallel_tool_calls": ("paralleltool", "parallelfunction"),
    "response_format": ("jsonschema", "jsonmode", "structuredoutput", "structuredoutputs"),
    "format": ("jsonschema", "responseformat", "structuredoutput", "structuredoutputs"),
    "reasoning_effort": ("effort", "thinkinglevel"),
    "effort": ("reasoningeffort",),
    "summary": ("summaries",),
    "stop": ("stopsequences", "stopsequence"),
    "stop_sequences": ("stop",),
    "stream": ("streaming",),
    "frequency_penalty": ("penalty", "penalties"),
    "presence_penalty": ("penalty", "penalties"),
} | dict.fromkeys(TOKEN_LIMIT_FIELDS, _TOKEN_LIMIT_ALIASES)
_UNCONDITIONAL_FIELDS = ("model", "messages", "input", "type")


def is_rejection(error: BackendError) -> bool:
    """Return whether the upstream rejected the request itself, before it generated anything."""
    wording = _WORDING_BY_STATUS.get(error.status)
    return (
        (error.status in (400, 422) or (wording is not None and wording in error.message))
        and error.code not in (ContextOverflow.code, "tool_use_failed")
        and error.upstream_violation is None
        and "failed_generation" not in error.upstream_body
    )


class Rejection:
    """The upstream's `error` for the request `body`, which is in `dialect`."""

    def __init__(self, error: BackendError, body: Json, dialect: str) -> None:
        self.body = body
        self.dialect = dialect
        self.text = _read_text(error, body)  # In lower case.
        self._word_indexes = _index_words(self.text)
        self._param_name = (_WORD.findall(error.param or "") or [""])[-1]
        location = _ARRAY_LOCATION.search(self.text)
        self.array_name = location[1] if location else None  # The array whose item is rejected.
        is_well_typed = not _INVALID_TYPE.search(self.text)
        self.is_unsupported = is_well_typed and bool(_UNSUPPORTED.search(self.text))
        has_negation = is_well_typed and bool(_DISALLOWED.search(self.text))
        self.is_disallowed = self.is_unsupported or has_negation
        self.fields = self._find_named_fields()  # The most likely cause is first.

    def has_wording(self, pattern: str) -> bool:
        return re.search(pattern, self.text) is not None

    def has_word(self, word: str) -> bool:
        return _normalize_name(word) in self._word_indexes

    def has_same_text(self, other: "Rejection") -> bool:
        return _REQUEST_ID.sub("", self.text) == _REQUEST_ID.sub("", other.text)

    def has_same_words(self, other: "Rejection") -> bool:
        """Return whether the texts differ at most in numbers and ids."""
        return _WORD_WITH_DIGIT.sub("", self.text) == _WORD_WITH_DIGIT.sub("", other.text)

    def names_field(self, name: str) -> bool:
        return self._find_name_index(name) is not None

    def names_value(self, field: BodyField) -> bool:
        """Return whether the rejection concerns the value of `field`, and not its presence."""
        if _UNKNOWN_FIELD.search(self.text):
            return False
        if self.has_wording(r"\bvalues?\b|one of|should be"):
            return True
        value = field.value.get("type") if type(field.value) is dict else field.value
        values = value if type(value) is list else [value]
        return any(self._has_scalar(member) for member in values)

    def quotes_content(self, value: Any, ignored_words: Collection[str]) -> bool:
        """Return whether the text quotes a key or a string inside `value`."""
        serialized_value = msgspec.json.encode(value).decode().lower()
        words = set(_QUOTED_WORD.findall(self.text)).difference(ignored_words)
        return any(f'"{word}"' in serialized_value for word in words)

    def may_echo_name(self, name: str) -> bool:
        """Return whether the text may name a field only because it repeats the client's string."""
        terms = _list_terms(name)
        joined_text = _join_words(self.text)
        strings = _list_strings(self.body)
        strings.remove(name)  # The field's own key.
        for string in set(strings) - {"json_schema"}:  # That is the API's term for a format.
            text = string[:_MAX_TEXT_LENGTH].lower()
            is_echoed = _join_words(text)[:_ECHO_PREFIX_LENGTH] in joined_text
            if is_echoed and not _index_words(text).keys().isdisjoint(terms):
                return True
        return False

    def list_numbers(self) -> list[float]:
        """Return the numbers in the text that can be bounds."""
        text = _NON_BOUND_NUMBER.sub("", self.text)
        return [float(number.replace(",", "")) for number in _NUMBER.findall(text)]

    def build_conditions(self, field: BodyField) -> tuple[Condition, ...]:
        """Return the other fields that the rejection names, which may be part of its cause."""
        is_any_value = bool(_ANY_COMBINATION.search(self.text))
        conditions = []
        for other in self.fields:
            is_related = other.path[0] == field.path[0]
            if is_related or other.is_in_array or other.name in _UNCONDITIONAL_FIELDS:
                continue
            if other.name == "tools" or is_any_value:
                condition = Condition(other.pattern)
            else:
                condition = Condition(other.pattern, compute_digest(other.value))
            if condition.matches_body(self.body):
                conditions.append(condition)
        return tuple(conditions)

    def has_unknown_condition(self, field: BodyField) -> bool:
        """Return whether the text states a condition that names no field of the request."""
        return bool(_QUALIFIER.search(self.text)) and not self.build_conditions(field)

    def _has_scalar(self, value: Any) -> bool:
        if type(value) is dict or type(value) is list or value is None:
            return False
        text = value if type(value) is str else msgspec.json.encode(value).decode()
        if not text.strip() or text.lower() not in self.text:
            return False
        return self.has_wording(rf"(?<!\w){re.escape(text.lower())}(?!\w)")

    def _find_name_index(self, name: str) -> int | None:
        terms = _list_terms(name)
        indexes = [self._word_indexes[term] for term in terms if term in self._word_indexes]
        return min(indexes, default=None)

    def _find_named_fields(self) -> list[BodyField]:
        """Return one field for each pattern: the one whose path best matches the text."""
        ranked_fields = []
        for field in iter_fields(self.body):
            word_index = self._find_name_index(field.name)
            if word_index is not None:
                named_count = sum(map(self.has_word, field.path[:-1]))
                unnamed_count = len(field.path) - 1 - named_count
                rank = (field.name != self._param_name, -named_count, unnamed_count, word_index)
                ranked_fields.append((rank, field))
        ranked_fields.sort(key=lambda entry: entry[0])
        fields_by_pattern: dict[tuple[str, ...], BodyField] = {}
        for _, field in ranked_fields:
            fields_by_pattern.setdefault(field.pattern, field)
        return list(fields_by_pattern.values())


def _read_text(error: BackendError, body: Json) -> str:
    """Return the error's description, without the client's own text that it quotes."""
    text = _format_validation_error(error) or _PRINTED_INPUT.sub("", error.message)
    text = f"{text[:_MAX_TEXT_LENGTH]} {error.param or ''}"
    serialized_body = msgspec.json.encode(body).decode()
    text = _QUOTED_PHRASE.sub(lambda match: "" if match[2] in serialized_body else match[0], text)
    model = str(body.get("model"))
    if model in text:
        text = re.sub(rf"(?<![\w']){re.escape(model)}(?!\w)", "model", text)
    return _URL_OR_DATE.sub("", text).lower()


def _format_validation_error(error: BackendError) -> str | None:
    """Format one entry of a list of Pydantic errors, without the input that it repeats."""
    fields = find_error_fields(error.upstream_body.encode(errors="replace"))
    entries = [entry for entry in iter_objects(fields) if type(entry.get("loc")) is list]
    if not entries:
        match = _PRINTED_VALIDATION_ERROR.search(error.message)
        return f"{match[1].replace(', ', '.')}: {match[2]}" if match else None
    # A union reports an error for each of its members, and an unknown field is the specific one.
    unknown_fields = (entry for entry in entries if "extra" in str(entry.get("type")))
    entry = next(unknown_fields, entries[0])
    return f"{'.'.join(map(str, entry['loc']))}: {entry.get('msg')}"


def _list_strings(body: Json) -> list[str]:
    """Return every key and every string value in `body`."""
    strings: list[str] = []
    for parent in iter_objects(body):
        for key, value in parent.items():
            members = value if type(value) is list else [value]
            strings += [key, *(member for member in members if type(member) is str)]
    return strings


def _list_terms(name: str) -> tuple[str, ...]:
    return (_normalize_name(name), *_ALIASES.get(name, ()))


def _join_words(text: str) -> str:
    return _normalize_name("".join(_WORD.findall(text)))


def _index_words(text: str) -> dict[str, int]:
    """Map each run of up to three words, without separators, to the index of its first word."""
    words = [_normalize_name(word) for word in _WORD.findall(text)]
    indexes: dict[str, int] = {}
    for index in range(len(words)):
        for length in (1, 2, 3):
            indexes.setdefault("".join(words[index : index + length]), index)
    return indexes


def _normalize_name(name: str) -> str:
    """Make `top_k`, `topK` and `top-k` equal."""
    return name.lower().replace("_", "").replace("-", "")
