"""Decodes a call's arguments and serializes its result, without changing any value."""

import itertools
import json
import math
import os
from collections import UserString
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import msgspec

_MIN_INEXACT_INTEGER = 2**53  # From here on, a float cannot represent every integer.
MAX_ITERABLE_ITEMS = 1_000_000  # An iterator or a range may be unbounded.


def _parse_number(text: str) -> int | float:
    """Parses a number that has a fraction or an exponent. 9007199254740993.0 becomes an int."""
    rounded = float(text)
    if math.isinf(rounded):
        raise ValueError(f"the number {text[:40]} is out of range")
    if abs(rounded) < _MIN_INEXACT_INTEGER:
        return rounded
    if abs(rounded) >= 2**64 and "e" in text.lower():
        return rounded  # A magnitude such as 6.022e23, which no decoder accepts as an int.
    exact = Decimal(text)
    return int(exact) if exact == int(exact) else rounded


def _normalize_number(text: str) -> int | msgspec.Raw:
    number = _parse_number(text)
    return number if isinstance(number, int) else msgspec.Raw(text)  # A Decimal needs all digits.


_VALUE_DECODER = msgspec.json.Decoder(dict[str, Any], float_hook=_parse_number)
_NORMALIZING_DECODER = msgspec.json.Decoder(dict[str, Any], float_hook=_normalize_number)


def decode_arguments(arguments: str) -> dict[str, Any]:
    """Returns each argument as a plain JSON value."""
    return _VALUE_DECODER.decode(arguments)


def split_arguments(arguments: str) -> dict[str, bytes]:
    """Returns each argument as JSON text, for the decoder of its parameter's type."""
    values = _NORMALIZING_DECODER.decode(arguments)
    return {name: msgspec.json.encode(value) for name, value in values.items()}


def serialize_result(result: Any) -> str:
    """Returns a string or a path as text, and any other result as JSON."""
    if isinstance(result, os.PathLike):
        result = os.fsdecode(result)
    if not isinstance(result, str):
        result = _encode_json(msgspec.to_builtins(result, enc_hook=_convert_unsupported_type))
    # File names may contain lone surrogates, which UTF-8 cannot encode.
    text: str = result.encode(errors="backslashreplace").decode()
    return text


def collect_items(items: Iterable[Any]) -> list[Any]:
    """Like `list`, but raises ValueError past MAX_ITERABLE_ITEMS."""
    collected = list(itertools.islice(items, MAX_ITERABLE_ITEMS + 1))
    if len(collected) > MAX_ITERABLE_ITEMS:
        raise ValueError(f"the {type(items).__name__} has more than {MAX_ITERABLE_ITEMS:,} items")
    return collected


# msgspec's encoder writes NaN as null and rejects lone surrogates, so results use this one.
_RESULT_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _encode_json(value: Any) -> str:
    try:
        return _RESULT_ENCODER.encode(value)
    except ValueError:
        return _RESULT_ENCODER.encode(_quote_non_finite(value))


def _quote_non_finite(value: Any) -> Any:
    """Replaces non-finite floats by the strings "NaN", "Infinity" and "-Infinity"."""
    if isinstance(value, dict):
        return {_quote_non_finite(key): _quote_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_quote_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def _convert_unsupported_type(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return _restore_non_finite(value.model_dump(mode="json"), value.model_dump())
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, msgspec.Raw):
        return msgspec.json.decode(value)
    if hasattr(value, "tolist"):  # NumPy arrays and scalars.
        return value.tolist()
    if isinstance(value, str | UserString):
        return str(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Mapping):
        return dict(value)
    # Iterating over a table such as a DataFrame yields only its column names.
    if isinstance(value, Iterable) and not hasattr(value, "keys"):
        return collect_items(value)
    raise TypeError(f"the type {type(value).__name__} has no JSON representation")


def _restore_non_finite(dumped: Any, original: Any) -> Any:
    """Restores the NaN and infinities that Pydantic's JSON mode turns into None in `Any` fields."""
    if dumped is None and isinstance(original, float) and not math.isfinite(original):
        return original
    if isinstance(dumped, dict) and isinstance(original, dict):
        return {key: _restore_non_finite(item, original.get(key)) for key, item in dumped.items()}
    is_array = isinstance(dumped, list) and isinstance(original, list | tuple)
    if is_array and len(dumped) == len(original):
        return list(map(_restore_non_finite, dumped, original))
    return dumped
