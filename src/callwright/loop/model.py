"""Sends the loop's requests to a `Model` from any thread or event loop."""

import asyncio
from collections import Counter
from collections.abc import Callable

from callwright.conversation import Request
from callwright.loop.threads import EventLoopThread
from callwright.model import GeneratedTurn, Model


class ModelClient:
    """Makes a model usable from any thread or event loop.

    Requests go through a background thread. An event loop that has called `acquire_connection`
    sends them itself, on a separate model from `create_model`, which saves a thread switch.
    """

    def __init__(self, model: Model, create_model: Callable[[], Model] | None) -> None:
        self._create_model = create_model
        self._shared_model = model
        self._thread = EventLoopThread("callwright-loop", self._shared_model.close)
        self._direct_models: dict[asyncio.AbstractEventLoop, Model] = {}
        self._reference_counts: Counter[asyncio.AbstractEventLoop] = Counter()

    def generate_blocking(self, request: Request) -> GeneratedTurn:
        future = self._thread.submit_coroutine(_generate_strictly, self._shared_model, request)
        try:
            return future.result()
        finally:
            future.cancel()  # Stops generation after a KeyboardInterrupt.

    async def generate_turn(self, request: Request) -> GeneratedTurn:
        direct_model = self._direct_models.get(asyncio.get_running_loop())
        if direct_model is None:
            future = self._thread.submit_coroutine(_generate_strictly, self._shared_model, request)
            return await asyncio.wrap_future(future)
        self.acquire_connection()  # The request may outlive the block that opened the connection.
        try:
            return await _generate_strictly(direct_model, request)
        finally:
            await self.release_connection()

    def acquire_connection(self) -> None:
        event_loop = asyncio.get_running_loop()
        if self._create_model and event_loop not in self._direct_models:
            self._direct_models[event_loop] = self._create_model()
        self._reference_counts[event_loop] += 1

    async def release_connection(self) -> None:
        event_loop = asyncio.get_running_loop()
        self._reference_counts[event_loop] -= 1
        if self._reference_counts[event_loop] > 0:
            return
        del self._reference_counts[event_loop]
        if direct_model := self._direct_models.pop(event_loop, None):
            await direct_model.close()

    def close(self) -> None:
        self._thread.close()


async def _generate_strictly(model: Model, request: Request) -> GeneratedTurn:
    """The loop runs every call that it receives, so no invalid call is tolerated."""
    return await model.generate_turn(request, strict=True)
