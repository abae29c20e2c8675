"""Validate JSON text and detect duplicate keys in the same pass.

JSON parsers disagree on which value of a duplicate key wins, so such a call is malformed. Readers
record the key in `ParserBuffer.duplicate_key` and continue, so that later calls are unaffected.
"""

from callwright.jsontext import DuplicateKeyError, find_value_end
from callwright.parsing.buffer import CallSyntaxError, ParserBuffer


def check_json_text(buffer: ParserBuffer, json_text: str) -> None:
    """Record a duplicate key of `json_text` in `buffer`. Raise CallSyntaxError if it is invalid."""
    if buffer.placeholders:
        json_text = buffer.placeholders.restore_json(json_text)
    try:
        find_value_end(json_text)
    except DuplicateKeyError as error:
        buffer.duplicate_key = error.args[0]
    except (ValueError, RecursionError) as error:
        raise CallSyntaxError(f"the arguments are not valid JSON: {error}") from None
