"""Handles servers that restate a call's arguments: in every chunk, or once more at the end."""

from collections.abc import Sequence

from callwright.jsontext import decode_object, is_json_object


def may_restate_arguments(text: str, received_deltas: Sequence[str]) -> bool:
    """Return whether the delta `text` starts with all of `received_deltas`."""
    index = 0
    for delta in received_deltas:
        if not text.startswith(delta, index):
            return False
        index += len(delta)
    return True


class RestatedArguments:
    """The deltas of a call, from the first that may restate the `received` arguments.

    Only the end of the call decides, because a nested object can start like the outer one.
    """

    def __init__(self, received: str) -> None:
        self._received = received
        self._deltas: list[str] = []

    def add_delta(self, text: str) -> int:
        """Buffer `text`, and return the increase in buffered characters."""
        deltas = self._deltas
        # Keeping every cumulative delta would take quadratic memory. Equal deltas are kept,
        # because they can be the levels of a nested object.
        is_cumulative = len(deltas) >= 2 and _extends(deltas[-1], deltas[0])
        replaced = deltas.pop() if is_cumulative and _extends(text, deltas[-1]) else ""
        deltas.append(text)
        return len(text) - len(replaced)

    def resolve_suffix(self, may_be_truncated: bool) -> str:
        """Return the text that follows the received arguments."""
        concatenation = "".join(self._deltas)
        if is_json_object(self._received + concatenation):
            return concatenation
        # Where a value is expected, the deltas may be a nested object in a truncated outer one.
        if may_be_truncated and self._received.rstrip().endswith((":", "[", ",")):
            return concatenation
        last_delta = self._deltas[-1]
        if last_delta.startswith(self._received):
            return last_delta[len(self._received) :]
        value = decode_object(self._received)
        is_repetition = value is not None and value == decode_object(concatenation)
        return "" if is_repetition else concatenation


def _extends(text: str, prefix: str) -> bool:
    return len(text) > len(prefix) and text.startswith(prefix)
