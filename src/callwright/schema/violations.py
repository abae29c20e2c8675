"""Build the message for a value that violates a schema keyword, with its pointer and bound."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec
from msgspec import Raw

from callwright.conversation import Schema
from callwright.jsontext import format_pointer

MAX_VALUE_LENGTH = 80
_MAX_POINTER_LENGTH = 200
_MAX_ALTERNATIVE_COUNT = 3
_MAX_LISTED_KEY_COUNT = 10

# The message of each keyword that has no subschema and can be evaluated in isolation.
MESSAGE_TEMPLATES = {
    "type": "{value} is not of type {bound}",
    "const": "{value} is not the constant {bound}",
    "enum": "{value} is not one of {bound}",
    "minimum": "{value} is less than the minimum of {bound}",
    "maximum": "{value} is greater than the maximum of {bound}",
    "exclusiveMinimum": "{value} is less than or equal to the minimum of {bound}",
    "exclusiveMaximum": "{value} is greater than or equal to the maximum of {bound}",
    "multipleOf": "{value} is not a multiple of {bound}",
    "pattern": "{value} does not match {bound}",
    "format": "{value} is not a {bound}",
    "contentEncoding": "{value} does not match the contentEncoding {bound}",
    "contentMediaType": "{value} does not match the contentMediaType {bound}",
    "uniqueItems": "{value} has non-unique elements",
}
_SIZE_KEYWORDS = {
    "string": ("minLength", "maxLength", "characters"),
    "array": ("minItems", "maxItems", "items"),
    "object": ("minProperties", "maxProperties", "properties"),
}
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


class SchemaViolation(NamedTuple):
    """A failed `keyword`. `path` has the keys and indexes that lead to the invalid value."""

    keyword: str
    reason: str
    path: tuple[str | int, ...] = ()

    def prepend_key(self, key: str | int) -> Self:
        return self._replace(path=(key, *self.path))

    def format_message(self) -> str:
        pointer = shorten_text(format_pointer(self.path), _MAX_POINTER_LENGTH)
        return f"at {pointer}: {self.reason}" if pointer else self.reason


def shorten_text(text: str, max_length: int) -> str:
    """Replace the middle of `text` with an ellipsis if it is longer than `max_length`."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-(max_length // 2) :]}"


def format_json_text(value: Raw | bytes) -> str:
    """Return the JSON text `value` shortened and on one line, without decoding all of it."""
    view = memoryview(value)
    edge_bytes = 4 * MAX_VALUE_LENGTH  # A character has at most 4 bytes.
    if len(view) > 2 * edge_bytes:
        view = memoryview(b"".join((view[:edge_bytes], view[-edge_bytes:])))
    lines = str(view, "utf-8", "ignore").splitlines()
    return shorten_text(" ".join(line.strip() for line in lines), MAX_VALUE_LENGTH)


def build_keyword_violation(schema: Schema, keyword: str, value: Raw) -> SchemaViolation:
    """Build the violation of `schema[keyword]`, where `keyword` is in MESSAGE_TEMPLATES."""
    bound = shorten_text(_encode_json(schema[keyword]).decode(), 2 * MAX_VALUE_LENGTH)
    reason = MESSAGE_TEMPLATES[keyword].format(value=format_json_text(value), bound=bound)
    is_constant = keyword == "enum" and len(schema[keyword]) == 1
    return SchemaViolation("const" if is_constant else keyword, reason)


def build_extra_keys_violation(keys: Sequence[str]) -> SchemaViolation:
    """Build the violation of `additionalProperties: false` by `keys`."""
    names = ", ".join(f"'{key}'" for key in keys[:_MAX_LISTED_KEY_COUNT])
    names = shorten_text(names, MAX_VALUE_LENGTH)
    verb = "was" if len(keys) == 1 else "were"
    reason = f"Additional properties are not allowed ({names} {verb} unexpected)"
    return SchemaViolation("additionalProperties", reason)


def find_size_violation(
    schema: Schema, json_type: str, size: int, value: Raw
) -> SchemaViolation | None:
    """Compare `size`, the length of the string, array or object `value`, with its bounds."""
    min_keyword, max_keyword, unit = _SIZE_KEYWORDS[json_type]
    if size < schema.get(min_keyword, 0):
        keyword = min_keyword
        comparison = "fewer"
    elif size > schema.get(max_keyword, size):
        keyword = max_keyword
        comparison = "more"
    else:
        return None
    reason = f"has {size} {unit}, {comparison} than the {keyword} of {schema[keyword]}"
    return SchemaViolation(keyword, f"{format_json_text(value)} {reason}")


def find_missing_key(schema: Schema, members: dict[str, Raw]) -> SchemaViolation | None:
    """Evaluate `required` and `dependentRequired` on an object's `members`."""
    required_keys = list(schema.get("required", ()))
    for key, dependent_keys in schema.get("dependentRequired", {}).items():
        if key in members:
            required_keys += dependent_keys
    for key in required_keys:
        if key not in members:
            name = format_json_text(_encode_json(key))
            return SchemaViolation("required", f"{name} is a required property")
    return None


def rank_violation(violation: SchemaViolation) -> int:
    """Return a higher rank the closer the value is to the union branch with this `violation`."""
    match len(violation.path), violation.keyword:
        case 0, "type" | "false":
            return 0
        case (0 | 1, "const") | (0, "enum"):  # This is usually a discriminator.
            return 1
        case 1, "enum":
            return 2
        case 0, "required" | "additionalProperties":
            return 3
        case 1, "type":
            return 4
    return 5


def merge_branch_violations(violations: list[SchemaViolation]) -> SchemaViolation:
    """Return one violation for a union, which joins the reasons of the highest-ranked branches."""
    closest = max(violations, key=rank_violation)
    reasons = dict.fromkeys(
        violation.reason
        for violation in violations
        if violation.path == closest.path and rank_violation(violation) == rank_violation(closest)
    )
    alternatives = list(reasons)[:_MAX_ALTERNATIVE_COUNT]
    if len(reasons) > _MAX_ALTERNATIVE_COUNT:
        alternatives.append(f"{len(reasons) - _MAX_ALTERNATIVE_COUNT} more alternatives fail")
    return closest._replace(reason=shorten_text(", and ".join(alternatives), 6 * MAX_VALUE_LENGTH))
