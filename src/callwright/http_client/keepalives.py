"""Recognition of stream events that keep a connection open without reporting progress."""

from typing import Any

import msgspec
from msgspec import Struct

_KEEPALIVE_TYPES = frozenset({"ping", "keepalive", "response.in_progress"})
# The only larger keep-alive is response.in_progress, which repeats the request's fields.
_MAX_PING_BYTES = 1024


class _Choice(Struct, gc=False):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Event(Struct, gc=False):
    type: str | None = None
    choices: list[_Choice] | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


def is_keepalive(payload: bytes) -> bool:
    """Whether an event's data is a ping of Messages or Responses, or an empty Chat delta."""
    if len(payload) > _MAX_PING_BYTES and b'"response.in_progress"' not in payload:
        return False  # This avoids decoding a large event twice.
    try:
        event = _decode_event(payload)
    except (ValueError, RecursionError):
        return False  # The stream's reader reports the invalid JSON.
    if event.choices:
        choice = event.choices[0]
        return choice.delta == {} and not choice.finish_reason
    return event.type in _KEEPALIVE_TYPES or payload == b"{}"
