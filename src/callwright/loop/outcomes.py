"""The result of a run, and the errors that end one."""

from dataclasses import dataclass, field
from typing import Any

from callwright.conversation import Message
from callwright.errors import CallwrightError
from callwright.events import Turn, Usage


@dataclass
class CallMade:
    """A tool call that was started."""

    id: str
    name: str
    arguments: dict[str, Any]  # Plain JSON values, before conversion to the annotated types.
    result: Any = None  # The function's return value.
    error: BaseException | None = None  # What it raised, or the timeout or interruption.


@dataclass
class Outcome:
    """A completed run. `repr` omits the transcript, because it contains reasoning."""

    answer: str = ""
    calls: list[CallMade] = field(default_factory=list)
    rounds: int = 0
    usage: Usage = field(default_factory=Usage)
    adjusted: list[str] = field(default_factory=list)  # What the back end dropped or replaced.
    transcript: list[Message] = field(default_factory=list, repr=False)


class LoopError(CallwrightError):
    """A failed run. Every call in `transcript` has a result, so another run can resume from it."""

    transcript: list[Message]
    calls: list[CallMade]
    turn: Turn | None = None  # The rejected turn, which is not in the transcript.


class RequestFailed(LoopError):
    """The endpoint is unreachable or rejected the request, with this `status` and `code`."""


class ToolFailed(LoopError):
    """A function raised, timed out or returned an unserializable value. See `__cause__`."""


class BadTurn(LoopError):
    """The model's turn was rejected, and none of its calls ran."""


class Refused(BadTurn):
    """The model returned a refusal, or its provider's content filter stopped it."""


class CutOff(BadTurn):
    """The turn was truncated, usually at the token limit."""


class MissingCall(BadTurn):
    """A call was required, and the turn has none."""


class ForbiddenCall(BadTurn):
    """A call to an undeclared tool, or one that `tool_choice` does not allow."""


class TooManyCalls(BadTurn):
    """The calls exceed `max_calls`, or there are several with `parallel_tool_calls=False`."""


class InvalidCall(BadTurn):
    """A call's id or arguments are invalid."""
