"""The interface of a source of draft text."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

# The category of text that the format determines, given the text before it.
MARKUP = "markup"


class DraftSegment(NamedTuple):
    """Predicted text, with the categories under which its acceptance rate is tracked.

    The first token of `text` has `category`, and the later ones have `continuation_category`.
    If `text` is empty, `category` applies to the next token, in addition to that token's own.
    """

    text: bytes
    category: str
    continuation_category: str = MARKUP


class DraftProposer(Protocol):
    """Predicts one request's output as text. `Drafter` tokenizes it and applies the grammar."""

    def append_output(self, text: bytes) -> None:
        """Record `text`, which the model has generated since the previous call."""

    def propose_segments(self) -> Iterable[DraftSegment]:
        """Return the predicted continuation of the output. The caller may read only a prefix."""
