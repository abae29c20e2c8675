"""The events that every backend yields for a model's turn, and `Turn`, which collects them.

Calls never interleave: arguments belong to the last `CallStart`, and only a `CallEnd` finishes
that call.
"""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Literal, Self

from msgspec import Struct

from callwright.conversation import Call, Part, ProviderData, Reasoning, Text

StopReason = Literal["end", "stop_sequence", "length", "refusal", "pause"]


class TextDelta(Struct, gc=False):
    """The next chunk of the model's text."""

    text: str


class TextEnd(Struct, gc=False):
    """Ends a block of text. Only providers that label their text blocks produce it."""

    phase: str | None  # "commentary", "final_answer", or None if the block has no label.


class ReasoningDelta(Struct, gc=False):
    """The next chunk of the model's reasoning."""

    text: str


class ReasoningEnd(Struct):
    """Ends a block of reasoning that its provider signed or encrypted."""

    signature: ProviderData


class CallStart(Struct, gc=False):
    """Starts a call to the tool `name`."""

    id: str
    name: str
    # The upstream's JSON for the call, if the response is relayed.
    upstream_json: bytes | None = None


class ArgumentsDelta(Struct, gc=False):
    """The next chunk of the JSON text of the open call's arguments."""

    text: str


class CallEnd(Struct, gc=False):
    """Finishes the open call."""


class MalformedCall(Struct, gc=False):
    """Call markup that cannot be parsed. It discards the open call, if there is one."""

    raw: str
    reason: str
    duplicate_key: str | None = None  # The repeated argument name, if that is the cause.


class UnfinishedCall(Struct, gc=False):
    """The output stopped inside a call, possibly before its name."""

    raw: str


class RepairType(StrEnum):
    """The type of error that the parser corrected in a model's output."""

    MISSING_START_TAG = auto()
    MISSING_END_TAG = auto()
    MISSPELLED_TAG = auto()
    STRAY_TAG = auto()  # A repeated or misplaced tag.
    HEADER = auto()  # The tool name or the message header is in a variant form.
    OTHER_FORMAT = auto()  # The call is in the syntax of another format.
    CODE_FENCE = auto()
    QUOTES = auto()  # A string or a key has the wrong quotes, or none.
    ESCAPE = auto()  # An invalid escape sequence, or an unescaped control character.
    SEPARATOR = auto()  # A missing, extra or wrong comma or colon.
    BRACKET = auto()  # A missing, extra or wrong bracket.
    LITERAL = auto()  # A constant or a value in another language's syntax.
    ENVELOPE = auto()  # The object around the arguments has other keys, or encodes them as text.


class Repair(Struct, frozen=True, gc=False):
    """The parser corrected an error. The repairs of a call directly precede its `CallEnd`."""

    type: RepairType
    detail: str  # It quotes only the format's markers, never the model's text.


class Relayed(Struct, gc=False):
    """An upstream's stream event or non-streaming response, for a client of the same dialect.

    The client receives `data` instead of the text and reasoning events that follow it. Calls and
    the end of the turn are always encoded from their own events, so that the validator decides
    when the client receives them.
    """

    data: bytes


class BuiltinCall(Struct, gc=False):
    """A call to a tool that the provider defines. It precedes the events that deliver the call."""

    name: str
    is_client_executed: bool  # Also True for an unknown type, which a client may execute.
    is_declared: bool = True
    is_allowed: bool = True  # False if `tool_choice` names only other tools.
    # True for an unknown type that a declared, equally unknown provider tool could have produced.
    may_be_provider_call: bool = False


class Usage(Struct, kw_only=True):
    """The token counts of one turn."""

    input_tokens: int = 0  # Includes `cached_tokens` and `cache_write_tokens`.
    output_tokens: int = 0  # Includes `reasoning_tokens`.
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


class Finish(Struct):
    """The last event of a turn. A turn that ends with calls has the reason "end"."""

    reason: StopReason
    usage: Usage
    stop_sequence: str | None = None
    refusal: str = ""  # The model's refusal message, if its API separates that from the text.


Event = (
    TextDelta
    | TextEnd
    | ReasoningDelta
    | ReasoningEnd
    | CallStart
    | ArgumentsDelta
    | CallEnd
    | MalformedCall
    | UnfinishedCall
    | Repair
    | Relayed
    | BuiltinCall
    | Finish
)


class Turn(Struct):
    """A model's turn, collected from its events."""

    parts: list[Part] = []
    unfinished: Call | None = None  # The call inside which the output stopped.
    malformed: list[MalformedCall] = []
    finish: Finish | None = None
    repairs: list[Repair] = []

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Text])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Reasoning])

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if type(part) is Call]

    @classmethod
    def from_events(cls, events: Iterable[Event]) -> Self:
        """Collect `events` into a turn. Consecutive deltas of one type become one part."""
        turn = cls()
        open_part: Text | Reasoning | None = None
        text_deltas: list[str] = []  # Those of `open_part`.
        deltas_by_part: list[tuple[Text | Reasoning, list[str]]] = []
        argument_deltas: list[str] = []
        for event in events:
            if type(event) is ArgumentsDelta:
                argument_deltas.append(event.text)
            elif type(event) is TextDelta and type(open_part) is Text:  # noqa: SIM114
                text_deltas.append(event.text)
            elif type(event) is ReasoningDelta and type(open_part) is Reasoning:
                text_deltas.append(event.text)
            elif type(event) is TextDelta or type(event) is ReasoningDelta:
                open_part = Text("") if type(event) is TextDelta else Reasoning("")
                text_deltas = [event.text]
                turn.parts.append(open_part)
                deltas_by_part.append((open_part, text_deltas))
            elif type(event) is Repair:
                turn.repairs.append(event)
            elif type(event) is not Relayed:
                turn._apply_boundary_event(event, open_part, argument_deltas)
                open_part = None
        for part, deltas in deltas_by_part:
            part.text = "".join(deltas)
        if turn.unfinished:
            turn.unfinished.arguments = "".join(argument_deltas)
        return turn

    def _apply_boundary_event(
        self, event: Event, open_part: Text | Reasoning | None, argument_deltas: list[str]
    ) -> None:
        """Apply an event that starts or ends a part, or ends the turn."""
        if type(event) is CallStart:
            self.unfinished = Call(event.id, event.name, "")
            argument_deltas.clear()
        elif type(event) is CallEnd and self.unfinished:
            self.unfinished.arguments = "".join(argument_deltas)
            self.parts.append(self.unfinished)
            self.unfinished = None
        elif type(event) is Finish:
            self.finish = event
        elif type(event) is TextEnd and type(open_part) is Text:
            open_part.phase = event.phase
        elif type(event) is ReasoningEnd and type(open_part) is Reasoning:
            open_part.signature = event.signature
        elif type(event) is ReasoningEnd:
            self.parts.append(Reasoning("", event.signature))
        elif type(event) is MalformedCall:
            self.malformed.append(event)
            self.unfinished = None
        elif type(event) is UnfinishedCall and not self.unfinished:
            self.unfinished = Call("", "", "")
            argument_deltas.clear()
