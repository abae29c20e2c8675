"""The streaming `Parser`, and `parse`, which feeds it a complete output."""

from collections.abc import Collection

from callwright.events import Event, TextDelta, Turn
from callwright.formats.description import Format, resolve_format
from callwright.formats.marker_table import CallPosition, ParserState
from callwright.limits import DEFAULT_LIMITS, Limits
from callwright.parsing.buffer import ParserBuffer
from callwright.parsing.canonical_output import parse_canonical_output
from callwright.parsing.marker_patterns import get_marker_patterns
from callwright.parsing.special_tokens import TokenPlaceholders, get_token_placeholders
from callwright.parsing.turn import TurnReader
from callwright.tools import ToolDefinitions, check_tool_list

_LAST_CHARACTERS_OF_CALLS = (">", "]", "}")


class Parser:
    """Parses the output of one turn into events.

    `tools`: an entry is read only when a call needs it, so `feed` may raise RequestError.
    `in_reasoning`: the prompt ended inside a reasoning block (see `Format.opens_reasoning`).
    `calls`: "first" recognizes calls only before any text; "never" treats their markup as text.
    `tokens`: the strings that are single tokens in the model's vocabulary. They are markers only
    when passed to `feed_token`. When passed to `feed`, they are text.
    `repair`: whether to repair damaged markup. Output that a grammar constrained needs no repair,
    and its text and values may contain anything that the grammar allows.
    `repair_values=False` applies that to tagged values only, and still repairs the start of a call.
    """

    __slots__ = (
        "_buffer",
        "_first_chunk",
        "_in_reasoning",
        "_is_finished",
        "_max_depth",
        "_patterns",
        "_placeholders",
        "_tools",
    )

    def __init__(
        self,
        fmt: Format | str,
        tools: ToolDefinitions | None = None,
        in_reasoning: bool = False,
        *,
        calls: CallPosition = "anywhere",
        tokens: Collection[str] = (),
        limits: Limits = DEFAULT_LIMITS,
        repair: bool = True,
        repair_values: bool = True,
    ) -> None:
        # The two type tests save function calls, which are significant for a short output.
        if type(fmt) is not Format:
            fmt = resolve_format(fmt)
        self._tools = tools if type(tools) is list else check_tool_list(tools)
        self._placeholders: TokenPlaceholders | None = None
        if tokens:
            self._placeholders = get_token_placeholders(fmt, frozenset(tokens))
            fmt = self._placeholders.fmt
        self._patterns = get_marker_patterns(fmt, calls, repair, repair_values)
        self._in_reasoning = in_reasoning
        self._max_depth = limits.depth
        self._is_finished = False
        # A first chunk without markers is emitted directly. The buffer is created after it.
        self._first_chunk = ""
        self._buffer: ParserBuffer | None = None

    def feed(self, chunk: str) -> list[Event]:
        """Consume the next `chunk` of text, and return the events that it completes."""
        buffer = self._buffer
        if buffer is None:
            needs_reader = self._first_chunk or self._in_reasoning or self._is_finished
            if not needs_reader and self._patterns.is_plain_text(chunk):
                self._first_chunk = chunk
                return [TextDelta(chunk)]
            buffer = self._create_buffer()
        buffer.chunks.append(chunk)
        # Calling the attribute directly would compile to a method lookup, which is slower.
        handle_chunk = buffer.handle_chunk
        return handle_chunk(chunk)

    def feed_token(self, spelling: str) -> list[Event]:
        """Consume the special token with the text `spelling`, and return the completed events."""
        if not self._placeholders or spelling not in self._placeholders.by_token:
            return self.feed(spelling)
        placeholder = self._placeholders.by_token[spelling]
        buffer = self._buffer or self._create_buffer()
        buffer.chunks.append(placeholder)
        return buffer.resume_reader(placeholder)

    def finish(self, cut: bool = False) -> list[Event]:
        """Return the events for the buffered text. `cut` means that a token limit was reached."""
        events: list[Event] = []
        buffer = self._buffer
        if buffer:
            unread_text = buffer.text[buffer.position :]
            if unread_text and not (cut or buffer.is_streaming):
                stop_marker = self._patterns.infer_stop_marker(unread_text)
                if stop_marker:
                    events = self.feed(stop_marker)
            events += buffer.close_reader(cut)
        self._buffer = None
        self._is_finished = True
        return events

    def _create_buffer(self) -> ParserBuffer:
        if self._is_finished:
            raise RuntimeError("This Parser has finished. Create a new Parser for each turn.")
        buffer = ParserBuffer(self._max_depth, self._placeholders)
        if self._first_chunk:
            buffer.chunks.append(self._first_chunk)
            state = ParserState.TEXT
        elif self._in_reasoning:
            state = ParserState.REASONING_OPENED
        else:
            state = ParserState.BEFORE_TEXT
        buffer.reader = TurnReader(buffer, self._patterns, self._tools, state).read_turn()
        self._buffer = buffer
        return buffer


def parse(
    fmt: Format | str, tools: ToolDefinitions | None, text: str, in_reasoning: bool = False
) -> Turn:
    """Parse the complete output `text` of one turn. The other parameters are those of Parser."""
    if not in_reasoning and text.endswith(_LAST_CHARACTERS_OF_CALLS):
        tools = check_tool_list(tools)  # An iterator can be read only once.
        turn = parse_canonical_output(resolve_format(fmt), tools, text)
        if turn:
            return turn
    parser = Parser(fmt, tools, in_reasoning)
    return Turn.from_events(parser.feed(text) + parser.finish())
