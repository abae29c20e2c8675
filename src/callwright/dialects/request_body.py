"""Parses the JSON body of a request, in two steps: into raw fields, and then into values."""

import re
from codecs import BOM_UTF8

import msgspec
from msgspec import Raw

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.conversation import Json
from callwright.errors import RequestError
from callwright.jsontext import decode_lossless, exceeds_text_depth, exceeds_value_depth

_FIELDS_DECODER = msgspec.json.Decoder(dict[str, Raw])

_HIGH_SURROGATE = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW_SURROGATE = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(
    rb"%(high)b(?!%(low)b)|%(low)b(?<!%(high)b.{6})"
    % {b"high": _HIGH_SURROGATE, b"low": _LOW_SURROGATE}
)
_MAX_SURROGATE_REPLACEMENTS = 100_000
_SURROGATES_REPLACED = Adjustment(
    "body", AdjustmentAction.REPLACED, "half a surrogate pair replaced by U+FFFD"
)


def split_body(body: bytes, max_depth: int) -> tuple[dict[str, Raw], tuple[Adjustment, ...]]:
    """Return the top-level fields of `body`, still serialized, and the repairs that it needed."""
    body = body.removeprefix(BOM_UTF8)
    try:
        return _split_or_repair(body)
    except (ValueError, RecursionError) as error:
        # Which of these msgspec raises for deep nesting depends on the Python version.
        if exceeds_text_depth(body, max_depth):
            raise _build_depth_error(max_depth) from None
        raise RequestError(f"The request body is not a JSON object: {error}") from None


def decode_fields(fields: dict[str, Raw], max_depth: int, exact_field: str | None) -> Json:
    """Decode each of `fields`. The floats in the field `exact_field` keep all their digits."""
    values: Json = {}
    for name, raw in fields.items():
        decode = decode_lossless if name == exact_field else msgspec.json.decode
        try:
            values[name] = decode(raw)
        except (ValueError, RecursionError) as error:
            if exceeds_text_depth(bytes(raw), max_depth - 1):
                raise _build_depth_error(max_depth) from None
            raise RequestError(f"Invalid JSON: {error}", param=name[:200]) from None
    if exceeds_value_depth(values, max_depth):
        raise _build_depth_error(max_depth)
    return values


def _split_or_repair(body: bytes) -> tuple[dict[str, Raw], tuple[Adjustment, ...]]:
    try:
        return _FIELDS_DECODER.decode(body), ()
    except ValueError:
        repaired_body = _replace_lone_surrogates(body)
        if repaired_body == body:
            raise
    return _FIELDS_DECODER.decode(repaired_body), (_SURROGATES_REPLACED,)


def _replace_lone_surrogates(body: bytes) -> bytes:
    """Replace the lone surrogates that JavaScript clients produce when they truncate a string."""
    if b"\0" in body:  # The body is invalid JSON anyway, and NUL is the placeholder below.
        return body
    # With the escaped backslashes masked, every remaining backslash starts an escape sequence.
    masked_body = body.replace(rb"\\", b"\0")
    masked_body = _LONE_SURROGATE.sub(rb"\\ufffd", masked_body, _MAX_SURROGATE_REPLACEMENTS)
    return masked_body.replace(b"\0", rb"\\")


def _build_depth_error(max_depth: int) -> RequestError:
    message = f"The request's JSON nests deeper than the limit of {max_depth} (limits.depth)."
    return RequestError(message)
