"""Treats every function tool as strict, for clients that never send `strict`."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import override

from msgspec import structs

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.protocol import PlanCallback, TurnStream
from callwright.backends.wrappers.base import BackendWrapper
from callwright.conversation import Request
from callwright.errors import RequestError

_STRICT_ADDED = Adjustment("strict", AdjustmentAction.REPLACED, "set on every tool by strict_tools")


class StrictToolsBackend(BackendWrapper):
    """Sets `strict` before planning.

    A relay still sends the client's own tools, and a conversion sends `strict` only with a schema
    that the vendor accepts. The validator checks the arguments in both cases.
    """

    @override
    @asynccontextmanager
    async def open_turn(
        self, request: Request, on_plan: PlanCallback | None = None
    ) -> AsyncGenerator[TurnStream]:
        strict_request = _make_tools_strict(request)
        async with AsyncExitStack() as stack:
            try:
                turn = self._backend.open_turn(strict_request, on_plan)
                stream = await stack.enter_async_context(turn)
            except RequestError as error:
                if strict_request is request or error.param != "tools":
                    raise
                message = f"{error.message} (This model has strict_tools, so every tool is strict.)"
                raise RequestError(message, param="tools") from None
            yield stream

    @override
    async def count_tokens(self, request: Request) -> int:
        return await self._backend.count_tokens(_make_tools_strict(request))


def _make_tools_strict(request: Request) -> Request:
    if all(tool.strict or tool.custom for tool in request.tools):
        return request
    tools = [tool if tool.custom else structs.replace(tool, strict=True) for tool in request.tools]
    # `copy_with` would prevent the relay of the raw request.
    return structs.replace(request, tools=tools, adjustments=(*request.adjustments, _STRICT_ADDED))
