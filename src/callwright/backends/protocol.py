"""The interface that every back end implements."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from msgspec import Struct

from callwright.conversation import Request
from callwright.events import Event
from callwright.policy import RequestPlan

type PlanCallback = Callable[[RequestPlan], None]


class Transcript(Struct, kw_only=True):
    """The prompt of a self-hosted model, and the raw output that it has generated so far."""

    format: str
    template: str
    prompt: str
    in_reasoning: bool
    output: list[str]
    constrain_auto: bool = True  # `explain` needs this setting to rebuild the grammar.


class TurnStream(Struct):
    """A turn in progress. It is valid only inside the block that opened it."""

    plan: RequestPlan  # Generation can append to its adjustments, up to the last event.
    events: AsyncIterator[list[Event]]  # One list per network read. The last ends with Finish.
    transcript: Transcript | None = None


class Backend(Protocol):
    """A source of turns. Its events are not validated; `callwright.model.Model` does that."""

    name: str  # The model's name. A self-hosted back end sets it in `start`.

    async def start(self) -> None:
        """Prepare to serve requests, or raise a SetupError. It may be called again after one."""

    async def close(self) -> None:
        """Release connections and memory. It may be called before or without `start`."""

    def get_description(self) -> dict[str, str]:
        """Return settings to display at startup, such as the format and the context length."""

    async def list_model_names(self) -> list[str]:
        """Return the names of the models that a request can select."""

    def open_turn(
        self, request: Request, on_plan: PlanCallback | None = None
    ) -> AbstractAsyncContextManager[TurnStream]:
        """Plan the turn and begin it. Leaving the block stops generation.

        A rejected request raises on entry, so that a server can still respond with its status.
        `on_plan` receives the plan before the request is sent, which can be slow or fail.
        """

    async def count_tokens(self, request: Request) -> int:
        """Return the number of input tokens in the request's prompt."""
