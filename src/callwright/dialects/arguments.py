"""Converts a call's arguments between JSON text, JSON objects and a custom tool's plain text.

In the neutral model, the input of a custom tool is the single string argument `CUSTOM_INPUT_KEY`.
"""

import json
import re

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from callwright.conversation import CUSTOM_INPUT_KEY, Json
from callwright.jsontext import decode_object, is_json_object

# The JSON text before and after the escaped input of a custom tool.
CUSTOM_PREFIX = f'{{"{CUSTOM_INPUT_KEY}":"'
CUSTOM_SUFFIX = '"}'

_PREFIX_PATTERN = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT_KEY}"\s*:\s*"')
_SUFFIX_PATTERN = re.compile(r'"\s*+\}\s*+\Z')
_MAX_PREFIX_LENGTH = 64
_HEX = "[0-9a-fA-F]"
_SURROGATE_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_NON_SURROGATE = rf"\\u(?![dD][89a-fA-F]){_HEX}{{4}}"
# The content of a JSON string, up to a quote or to an escape that is incomplete or invalid.
_COMPLETE_CHARACTERS = re.compile(
    rf'(?:[^"\\]++|\\["\\/bfnrt]|{_SURROGATE_PAIR}|{_NON_SURROGATE})*+'
)
_MAX_ESCAPE_LENGTH = 12  # A surrogate pair.
_decode_string = json.JSONDecoder(strict=False).decode


class _RawCall(Struct):
    arguments: Raw = Raw()
    function: "_RawCall | None" = None


_decode_raw_call = Decoder(_RawCall).decode


def extract_arguments(arguments: str | Json | None, raw_call: Raw) -> str:
    """Return an upstream call's `arguments` as text.

    An object is read again from `raw_call`, because decoding it discarded any duplicate keys.
    """
    if not isinstance(arguments, dict):
        return arguments or ""
    call = _decode_raw_call(raw_call)
    raw_arguments = call.function.arguments if call.function else call.arguments
    return format_compact_object(raw_arguments)


def format_compact_object(raw_object: Raw) -> str:
    """Return `raw_object` without whitespace, preserving its digits and duplicate keys."""
    return msgspec.json.format(raw_object or b"{}", indent=-1).decode()


def serialize_arguments(arguments: str | Json | None) -> str:
    """Return `arguments` as JSON text. Some clients and servers send an object instead."""
    if isinstance(arguments, dict):
        return encode(arguments).decode()
    return arguments or ""


def to_messages_input(arguments: str) -> Raw | Json:
    """Return `arguments` as a Messages `input`, which must be an object even for invalid text."""
    return Raw(arguments) if is_json_object(arguments) else {"invalid_arguments": arguments}


def escape_json_string(text: str) -> str:
    """Return `text` as the content of a JSON string, without the quotes."""
    return encode(text)[1:-1].decode()


def wrap_custom_input(text: str) -> str:
    """Return the arguments that represent the custom tool input `text`."""
    return CUSTOM_PREFIX + escape_json_string(text) + CUSTOM_SUFFIX


def unwrap_custom_input(arguments: str, is_finished: bool = True) -> str:
    """Return the custom tool input in `arguments`, which are a prefix unless `is_finished`."""
    decoder = CustomInputDecoder()
    text = decoder.decode_delta(arguments)
    return text + decoder.flush_text() if is_finished else text


class CustomInputDecoder:
    """Extracts a custom tool's input from its arguments as they stream.

    Arguments that have no input string are themselves the input. Text after an invalid escape or
    an unescaped quote is preserved verbatim.
    """

    def __init__(self) -> None:
        self._prefix_deltas: list[str] | None = []  # None once the input string has started.
        self._prefix_length = 0
        self._partial_escape = ""
        self._suffix_deltas: list[str] = []  # From where the string ends or becomes invalid.

    def decode_delta(self, text: str) -> str:
        """Add the next delta of the arguments, and return the input that it completes."""
        if self._prefix_deltas is not None:
            self._prefix_deltas.append(text)
            if self._prefix_length > _MAX_PREFIX_LENGTH:
                return ""
            self._prefix_length += len(text)
            text = "".join(self._prefix_deltas)
            prefix = _PREFIX_PATTERN.match(text, 0, _MAX_PREFIX_LENGTH)
            if prefix is None:
                return ""
            self._prefix_deltas = None
            text = text[prefix.end() :]
        if self._suffix_deltas:
            self._suffix_deltas.append(text)
            return ""
        text = self._partial_escape + text
        content = _COMPLETE_CHARACTERS.match(text)
        assert content is not None
        remainder = text[content.end() :]
        if remainder.startswith('"') or len(remainder) >= _MAX_ESCAPE_LENGTH:
            self._suffix_deltas.append(remainder)
            remainder = ""
        self._partial_escape = remainder
        return str(_decode_string(f'"{content[0]}"'))

    def flush_text(self) -> str:
        """Return the input that remains when the arguments are complete."""
        if self._prefix_deltas is None:
            suffix = self._partial_escape + "".join(self._suffix_deltas)
            if decode_object(CUSTOM_PREFIX + suffix):
                return ""
            return _SUFFIX_PATTERN.sub("", suffix)
        arguments = "".join(self._prefix_deltas)
        text = (decode_object(arguments) or {}).get(CUSTOM_INPUT_KEY)
        return text if type(text) is str else arguments
