"""Detection of item ids that another client could guess.

Knowing an id is the only authorization for an `item_reference`, and a relayed item keeps the id
that its upstream chose.
"""

import re

# Ids that differ only in this many final characters are treated as values of one counter.
COUNTER_LENGTH = 4

_TOKEN = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}|[0-9A-Za-z]{16,}")
_PADDING = re.compile(r"(.)\1{7}")
_MAX_TIMESTAMP_DIGITS = 23


def is_predictable(item_id: str) -> bool:
    """Return whether `item_id` lacks a UUID or a random token of at least 16 characters."""
    tokens = _TOKEN.findall(item_id)
    return all(_PADDING.search(token) or _is_timestamp(token) for token in tokens)


def _is_timestamp(token: str) -> bool:
    return token.isdigit() and len(token) <= _MAX_TIMESTAMP_DIGITS
