"""Compile a schema's regular expressions, and match them within the validation deadline.

A match cannot be interrupted and holds the GIL. Even the linear-time engine takes seconds on a
long text if the pattern has many states. A match therefore starts only after a slightly cheaper
one, on a shorter prefix or with a lower backtrack limit, has finished quickly enough.
"""

import contextlib
import json
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import jsonschema_rs

from callwright.conversation import Schema
from callwright.jsontext import iter_objects
from callwright.limits import MIB
from callwright.schema.deadline import deadline
from callwright.schema.ecmascript import normalize_pattern

MAX_BACKTRACK_LIMIT = 1 << 22
_INITIAL_BACKTRACK_LIMIT = 1 << 16
_BACKTRACK_GROWTH_FACTOR = 4
_SIZE_LIMITS = (MIB // 64, MIB // 16, MIB // 4, MIB, 4 * MIB)
# The size of the DFA that each pattern may build and retain while it matches.
_DFA_CACHE_BYTES = 1 << 17
_MIN_PREFIX_STEP = 256
_MAX_PREFIX_COUNT = 16

_is_regex = jsonschema_rs.validator_for({"format": "regex"}, validate_formats=True).is_valid


class SchemaPatterns(NamedTuple):
    """The regular expressions of a schema, with repetitions."""

    value_patterns: list[str]  # From `pattern`.
    key_patterns: list[str]  # From `patternProperties`.


def collect_patterns(schema: Schema) -> SchemaPatterns:
    """Search every object in `schema`, because a reference can use any of them as a subschema."""
    patterns = SchemaPatterns([], [])
    for node in iter_objects(schema):
        if isinstance(node.get("pattern"), str):
            patterns.value_patterns.append(node["pattern"])
        if isinstance(node.get("patternProperties"), dict):
            patterns.key_patterns.extend(node["patternProperties"])
    return patterns


def measure_compiled_size(pattern: str) -> int:
    """Return the smallest size limit, in bytes, under which `pattern` compiles.

    Compilation time is proportional to the compiled size, which the library does not report.
    """
    schema = {"pattern": normalize_pattern(pattern)}
    for size_limit in _SIZE_LIMITS:
        with contextlib.suppress(ValueError):
            options = jsonschema_rs.FancyRegexOptions(size_limit=size_limit)
            jsonschema_rs.validator_for(schema, pattern_options=options)
            return size_limit
    # A syntax error costs little. Either it is in an example, or compiling the schema reports it.
    return _SIZE_LIMITS[-1] if _is_regex(schema["pattern"]) else _SIZE_LIMITS[0]


def build_regex_options(
    backtrack_limit: int,
) -> jsonschema_rs.RegexOptions | jsonschema_rs.FancyRegexOptions:
    """A `backtrack_limit` of 0 selects the linear engine, without lookaround or backreferences."""
    if backtrack_limit:
        return jsonschema_rs.FancyRegexOptions(backtrack_limit, _SIZE_LIMITS[-1], _DFA_CACHE_BYTES)
    return jsonschema_rs.RegexOptions(_SIZE_LIMITS[-1], _DFA_CACHE_BYTES)


class TimedPattern:
    """The keyword `pattern` under the deadline, as a custom keyword class of jsonschema-rs."""

    def __init__(self, parent_schema: object, pattern: str, schema_path: object) -> None:
        self._pattern = normalize_pattern(pattern)
        self._validators_by_backtrack_limit: dict[int, jsonschema_rs.Validator] = {}
        self.uses_backtracking = not self._can_compile(0)
        if self.uses_backtracking and not self._can_compile(_INITIAL_BACKTRACK_LIMIT):
            raise ValueError(f'{json.dumps(pattern)} is not a "regex"')

    def validate(self, instance: Any) -> None:
        if type(instance) is str and (message := self.find_mismatch(instance)):
            raise ValueError(message)

    def find_mismatch(self, text: str) -> str | None:
        """Return the error message, or None if `text` matches or the deadline is exceeded."""
        backtrack_limit = self._choose_backtrack_limit(len(text))
        expected_seconds = 0.0
        step = max(_MIN_PREFIX_STEP, len(text) // _MAX_PREFIX_COUNT)
        for prefix_length in range(step, len(text), step):
            if not deadline.has_time_remaining(expected_seconds):
                return None
            expected_seconds, _ = self._measure_match(text[:prefix_length], backtrack_limit)
        while deadline.has_time_remaining(expected_seconds):
            elapsed_seconds, error = self._measure_match(text, backtrack_limit)
            if error is None:
                return None
            if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Pattern):
                return error.message
            # The engine reached its limit. Reporting a mismatch would let `not` accept the text.
            backtrack_limit *= _BACKTRACK_GROWTH_FACTOR
            expected_seconds = elapsed_seconds * _BACKTRACK_GROWTH_FACTOR
            if not 0 < backtrack_limit <= MAX_BACKTRACK_LIMIT:
                deadline.is_exceeded = True
        return None

    def _choose_backtrack_limit(self, text_length: int) -> int:
        if not self.uses_backtracking:
            return 0
        # One backtrack can scan the entire text, so a longer text starts with a lower limit.
        exponent = max(15 - text_length.bit_length() // 2, 1)
        limit_for_length: int = _BACKTRACK_GROWTH_FACTOR**exponent
        return min(_INITIAL_BACKTRACK_LIMIT, limit_for_length)

    def _measure_match(
        self, text: str, backtrack_limit: int
    ) -> tuple[float, jsonschema_rs.ValidationError | None]:
        """Return the CPU seconds that matching `text` took, and the error if there was one."""
        validator = self._get_validator(backtrack_limit)
        start_time = time.thread_time()
        error = next(validator.iter_errors(text), None)
        return time.thread_time() - start_time, error

    def _can_compile(self, backtrack_limit: int) -> bool:
        try:
            self._get_validator(backtrack_limit)
        except jsonschema_rs.ValidationError:
            return False
        return True

    def _get_validator(self, backtrack_limit: int) -> jsonschema_rs.Validator:
        validators = self._validators_by_backtrack_limit
        if backtrack_limit not in validators:
            validators[backtrack_limit] = jsonschema_rs.validator_for(
                {"pattern": self._pattern}, pattern_options=build_regex_options(backtrack_limit)
            )
        return validators[backtrack_limit]


def compile_key_patterns(patterns: Iterable[str]) -> list[TimedPattern]:
    """Compile the keys of `patternProperties`, for which the validator uses a single engine."""
    compiled_patterns = []
    for pattern in dict.fromkeys(patterns):
        # An invalid pattern is either in an example, or reported when the schema is compiled.
        with contextlib.suppress(ValueError):
            compiled_patterns.append(TimedPattern({}, pattern, ()))
    if any(compiled.uses_backtracking for compiled in compiled_patterns):
        for compiled in compiled_patterns:
            compiled.uses_backtracking = True
    return compiled_patterns
