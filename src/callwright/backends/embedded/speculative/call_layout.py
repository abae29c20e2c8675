"""The markup between a call's name, keys and values, derived by rendering two sample calls."""

import functools
import json

from msgspec import Struct

from callwright.conversation import Call
from callwright.formats import Format

# Some formats repeat a key after its value. This stands for that key in the markup after a value.
KEY_PLACEHOLDER = b"KEYA"
# Some formats write a call's name twice. This stands for the second one in `name_to_key`.
NAME_PLACEHOLDER = b"NAMEA"
_SECOND_KEY = b"KEYB"
_SECOND_NAME = b"NAMEB"
_SAMPLE_VALUE = b"7391"  # Valid as a string and as a number, and absent from every format's markup.


class CallLayout(Struct, frozen=True):
    turn_start: bytes  # From the start of the turn to the first call's name.
    name_to_key: bytes
    key_to_value: bytes
    value_to_key: bytes
    value_to_next_name: bytes
    value_to_turn_end: bytes


@functools.lru_cache(64)
def get_call_layout(model_format: Format, is_string: bool) -> CallLayout:
    """Return the markup around a string value if `is_string`, or else around any other value."""
    value = _SAMPLE_VALUE.decode() if is_string else int(_SAMPLE_VALUE)
    first_key = KEY_PLACEHOLDER.decode()
    second_key = _SECOND_KEY.decode()
    first_arguments = json.dumps({first_key: value, second_key: value})
    sample_calls = [
        Call("call00001", NAME_PLACEHOLDER.decode(), first_arguments),
        Call("call00002", _SECOND_NAME.decode(), json.dumps({second_key: value})),
    ]
    remaining = model_format.render(sample_calls).encode()

    def read_until(placeholder: bytes) -> bytes:
        nonlocal remaining
        markup, _, remaining = remaining.partition(placeholder)
        return markup

    turn_start = read_until(NAME_PLACEHOLDER)
    name_to_key = read_until(KEY_PLACEHOLDER)
    key_to_value = read_until(_SAMPLE_VALUE)
    value_to_key = read_until(_SECOND_KEY)
    read_until(_SAMPLE_VALUE)
    value_to_next_name = read_until(_SECOND_NAME)
    read_until(_SAMPLE_VALUE)
    return CallLayout(
        turn_start=turn_start,
        name_to_key=name_to_key,
        key_to_value=key_to_value,
        value_to_key=value_to_key,
        value_to_next_name=value_to_next_name.replace(_SECOND_KEY, KEY_PLACEHOLDER),
        value_to_turn_end=remaining.replace(_SECOND_KEY, KEY_PLACEHOLDER),
    )
