"""The interface between a call and the reader of its codec."""

from typing import Protocol

from callwright.parsing.buffer import ParserBuffer, TextReader
from callwright.schema.cursor import SchemaCursor


class CallContext(Protocol):
    """The current call, as an ArgumentsReader sees it."""

    buffer: ParserBuffer

    def start_call(self, name: str, generated_id: str = "") -> None:
        """Report the tool name. Only a codec that contains the name calls this."""

    def end_call(self) -> None:
        """End the call early, because another one follows before the end tag."""

    def create_parameters_cursor(self) -> SchemaCursor:
        """Return a cursor for the called tool's schema."""


class ArgumentsReader(Protocol):
    """Reads the calls of one frame. It is shared between turns, so it has no mutable state."""

    def read_arguments(self, call: CallContext) -> TextReader[None]:
        """Append the arguments to `call.buffer.arguments` as JSON, or raise CallSyntaxError."""
