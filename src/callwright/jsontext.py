"""Inspect untrusted JSON text for size, depth and duplicate keys, and decode it losslessly."""

import collections
import functools
import gc
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import msgspec

# Decoders recurse in C, and the depth at which they raise RecursionError depends on the Python
# version and the thread's stack size. This is below all of those, and above any `limits.depth`.
MAX_DEPTH = 256


class _AnyObject(msgspec.Struct):
    """A struct without fields. Decoding into it checks the syntax and skips every member."""


# Decodes floats as `Raw`, so that encoding them again preserves every digit. It does not check
# the depth, so call `check_text_depth` first.
decode_lossless = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
_skip_object = msgspec.json.Decoder(_AnyObject).decode
_CHUNK_BYTES = 1 << 17
# A round trip allocates every value, which takes too much memory for a longer text.
_MAX_ROUND_TRIP_LENGTH = 1 << 16
# A round trip is faster for a text that starts this many objects within the sample.
_MIN_ROUND_TRIP_OBJECTS = 6
_SAMPLE_LENGTH = 1024
_NOT_VALUE_MARKERS = bytes(set(range(256)) - set(b'",[{'))
_NOT_BRACKETS = bytes(set(range(256)) - set(b'"[]{}'))
_LARGE_EXPONENT = re.compile(rb"e0*+([1-9][0-9]{2,3}+)(?![0-9])")
_LOWERCASE_EXPONENT = bytes.maketrans(b"E", b"e")
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1 as signed bytes.


def decode_object(text: str | bytes) -> dict[str, Any] | None:
    """Decode `text` if it is one JSON object within MAX_DEPTH, and otherwise return None."""
    try:
        check_text_depth(text)
        value = decode_lossless(text)
    except ValueError:
        return None
    return value if type(value) is dict else None


def is_json_object(text: str) -> bool:
    """Return whether `text` is one JSON object within MAX_DEPTH, without allocating values."""
    try:
        check_text_depth(text)
        _skip_object(text)
    except ValueError:
        return False
    return True


def count_values(text: bytes) -> int:
    """Count the members of all arrays and objects without decoding. An empty one counts as 1."""
    return sum(map(len, _iter_structure(text, _NOT_VALUE_MARKERS)))


def exceeds_text_depth(text: str | bytes, max_depth: int) -> bool:
    """Return whether the JSON `text` nests deeper than `max_depth`, without decoding it."""
    if len(text) <= max_depth:
        return False
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if _count_opening_brackets(data) <= max_depth:
        return False
    depth = 0
    for brackets in _iter_structure(data, _NOT_BRACKETS):
        deltas = brackets.translate(_DEPTH_DELTAS)
        depths = itertools.accumulate(memoryview(deltas).cast("b"), initial=depth)
        if max(depths) > max_depth:
            return True
        opening_count = deltas.count(1)
        closing_count = len(deltas) - opening_count
        depth += opening_count - closing_count
    return False


def _count_opening_brackets(data: bytes) -> int:
    if len(data) > _CHUNK_BYTES:
        return data.count(b"[") + data.count(b"{")
    # `replace` copies the text, but searches with memchr, which is much faster than `count`.
    return len(data) - len(data.replace(b"[", b"").replace(b"{", b""))


def check_text_depth(text: str | bytes) -> None:
    """Raise ValueError if `text` nests deeper than MAX_DEPTH. Call it before a decoder."""
    if exceeds_text_depth(text, MAX_DEPTH):
        raise ValueError(f"the JSON nests deeper than the limit of {MAX_DEPTH}")


def sum_exponents(text: str | bytes) -> int:
    """Sum the magnitudes of the 3- and 4-digit exponents of the numbers in `text`.

    The validator expands those to digits. It handles larger ones symbolically.
    """
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if not _LARGE_EXPONENT.search(data.translate(_LOWERCASE_EXPONENT, b"+-")):
        return 0
    outside_strings = b"".join(_iter_structure(data, b"+-")).translate(_LOWERCASE_EXPONENT)
    return sum(int(match[1]) for match in _LARGE_EXPONENT.finditer(outside_strings))


def _iter_structure(text: bytes, ignored_bytes: bytes) -> Iterator[bytes]:
    """Yield the bytes of `text` that are outside strings and not in `ignored_bytes`.

    The text is processed in chunks, so that other threads can acquire the GIL between them.
    """
    in_string = 0  # 1 if the next chunk starts inside a string.
    pending_escape = b""
    for start in range(0, len(text), _CHUNK_BYTES):
        chunk = (pending_escape + text[start : start + _CHUNK_BYTES]).replace(b"\\\\", b"")
        pending_escape = b"\\" if chunk.endswith(b"\\") else b""
        filtered = chunk.replace(b'\\"', b"").translate(None, ignored_bytes)
        # Removing adjacent quotes preserves parity, and leaves few segments to allocate.
        segments = filtered.replace(b'""', b"").split(b'"')
        yield b"".join(segments[in_string::2])
        in_string = (in_string + len(segments) - 1) % 2


def format_pointer(path: Iterable[str | int]) -> str:
    """Return the JSON pointer (RFC 6901) for a path of keys and indexes."""
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in path)


def find_duplicate_key(text: str | bytes) -> str | None:
    """Return the JSON pointer of the first repeated key in valid JSON `text`, or None.

    Keys are compared after unescaping. Raises ValueError if `text` nests deeper than MAX_DEPTH.
    """
    source = text if isinstance(text, str) else text.decode()
    colon_count = source.count(":")
    if colon_count < 2:
        return None
    if len(source) > MAX_DEPTH:
        check_text_depth(text)
    if len(source) <= _MAX_ROUND_TRIP_LENGTH:
        try:
            if _has_all_colons(decode_lossless(source), source, colon_count):
                return None
        except ValueError:  # msgspec rejects lone surrogates and very long integers.
            pass
    try:
        _duplicate_detector.decode(source)
    except DuplicateKeyError:
        return _find_duplicate_pointer(source)
    return None


def find_value_end(text: str, start: int = 0) -> int:
    """Return the end of the JSON value at `start`, which other text may follow.

    Raises ValueError if it is invalid, DuplicateKeyError, or RecursionError.
    """
    # Checking each object costs a Python call, and a round trip costs a copy of each string.
    if text.count('{"', start, start + _SAMPLE_LENGTH) >= _MIN_ROUND_TRIP_OBJECTS:
        objects: list[dict[str, object]] = []  # In each, None replaces the nested objects.
        end = _create_decoder(object_hook=objects.append).raw_decode(text, start)[1]
        source = text[start:end]
        colon_count = source.count(":")
        # If no string contains a colon, counting the keys replaces the round trip.
        if sum(map(len, objects)) == colon_count or _has_all_colons(objects, source, colon_count):
            return end
    return _duplicate_detector.raw_decode(text, start)[1]


def _has_all_colons(value: object, text: str, colon_count: int) -> bool:
    """Prove that `text`, decoded as `value`, has no duplicate key. False means that it may.

    Decoding drops a duplicate key with its colon. Only the escape `\\u003a` can add a colon.
    """
    try:
        return "\\u003" not in text and msgspec.json.encode(value).count(b":") == colon_count
    except ValueError:  # A string contains a lone surrogate.
        return False


class DuplicateKeyError(ValueError):
    """Stops the decoder at the first object that has a duplicate key, which is its argument."""


def _check_unique_keys(pairs: list[tuple[str, object]]) -> None:
    if len(pairs) > 1 and len(dict(pairs)) < len(pairs):
        key_counts = collections.Counter(key for key, _ in pairs)
        raise DuplicateKeyError(next(key for key, count in key_counts.items() if count > 1))


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")


# `len` replaces number conversion, which is quadratic in the digit count.
_create_decoder = functools.partial(
    json.JSONDecoder, parse_int=len, parse_float=len, parse_constant=_reject_constant
)
_duplicate_detector = _create_decoder(object_pairs_hook=_check_unique_keys)


def _find_duplicate_pointer(text: str) -> str:
    has_duplicate = False

    def keep_pairs(pairs: list[tuple[str, object]]) -> tuple[object, ...] | None:
        # An object that closes before any duplicate is detected cannot contain one.
        nonlocal has_duplicate
        has_duplicate = has_duplicate or len(dict(pairs)) < len(pairs)
        return tuple(pairs) if has_duplicate else None

    root = json.loads(text, object_pairs_hook=keep_pairs, parse_int=len, parse_float=len)
    return format_pointer(_find_duplicate_path(root))


def _find_duplicate_path(container: Any) -> list[str | int]:
    """Search an array (a list) or an object (a tuple of pairs) in document order."""
    is_array = type(container) is list
    keys: set[str | int] = set()
    for key, member in enumerate(container) if is_array else container:
        if not is_array:
            if key in keys:
                return [key]
            keys.add(key)
        if member and type(member) in (list, tuple):
            path = _find_duplicate_path(member)
            if path:
                return [key, *path]
    return []


def iter_objects(value: object) -> Iterator[dict[str, Any]]:
    """Yield every object in the decoded `value`, in breadth-first order."""
    queue = [value]
    for member in queue:  # The loop appends to the list that it iterates over.
        if isinstance(member, dict):
            yield member
            queue += member.values()
        elif isinstance(member, list):
            queue += member


def exceeds_value_depth(value: object, max_depth: int) -> bool:
    """Return whether the arrays and objects of the decoded `value` exceed the maximum depth."""
    level = [value]
    for _ in range(max_depth):
        # `get_referents` returns the members of every list and dict without a Python loop.
        level = gc.get_referents(*level)
        if not level:
            return False
    return any(type(member) in (list, dict) for member in level)
