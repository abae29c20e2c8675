"""The base class of a back end that changes how another back end generates turns."""

from contextlib import AbstractAsyncContextManager
from typing import override

from callwright.backends.protocol import Backend, PlanCallback, TurnStream
from callwright.conversation import Request


class BackendWrapper(Backend):
    """Delegates every member to `backend`. A subclass overrides `open_turn`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.name = backend.name

    @override
    async def start(self) -> None:
        await self._backend.start()
        self.name = self._backend.name

    @override
    async def close(self) -> None:
        await self._backend.close()

    @override
    def get_description(self) -> dict[str, str]:
        return self._backend.get_description()

    @override
    async def list_model_names(self) -> list[str]:
        return await self._backend.list_model_names()

    @override
    def open_turn(
        self, request: Request, on_plan: PlanCallback | None = None
    ) -> AbstractAsyncContextManager[TurnStream]:
        return self._backend.open_turn(request, on_plan)

    @override
    async def count_tokens(self, request: Request) -> int:
        return await self._backend.count_tokens(request)
