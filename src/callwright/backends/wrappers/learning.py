"""Adjusts and resends a request that a hosted API rejects, and remembers what succeeded."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, override

import msgspec

from callwright.backends.adaptation.contract_rules import require_json_response
from callwright.backends.adaptation.history_rules import UNSIGNED_REASONING_RULE
from callwright.backends.adaptation.memory import RuleMemory
from callwright.backends.adaptation.rejection import is_rejection
from callwright.backends.adaptation.rule import Rule
from callwright.backends.adaptation.search import RuleSearch
from callwright.backends.adaptation.tool_emulation import build_prompted_request
from callwright.backends.hosted import EncodingOptions, HostedBackend, PreparedRequest
from callwright.backends.protocol import PlanCallback, TurnStream
from callwright.backends.wrappers.base import BackendWrapper
from callwright.conversation import Request
from callwright.errors import BackendError
from callwright.events import Event, Finish, ReasoningDelta, ReasoningEnd
from callwright.jsontext import decode_lossless
from callwright.limits import LARGE_REQUEST_BYTES

type _EnteredTurn = tuple[AbstractAsyncContextManager[TurnStream], TurnStream]


class LearningBackend(BackendWrapper):
    """Sends each request with the rules that its model needed before, and learns further ones."""

    def __init__(self, backend: HostedBackend) -> None:
        super().__init__(backend)
        self._hosted = backend
        self._memory = RuleMemory()

    @override
    def open_turn(
        self, request: Request, on_plan: PlanCallback | None = None
    ) -> AbstractAsyncContextManager[TurnStream]:
        return _DeferredTurn(self._enter_turn(request, on_plan))

    @override
    async def count_tokens(self, request: Request) -> int:
        """Count the request that a turn would send. A rejection of the count teaches no rule."""
        prepared = await self._hosted.prepare_request(request)
        if rules := self._memory.get_rules(self._get_scope(request)):
            prepared = await self._apply_rules(request, prepared, rules)
        return await self._hosted.count_prepared_tokens(prepared)

    async def _enter_turn(self, request: Request, on_plan: PlanCallback | None) -> _EnteredTurn:
        rules = () if self._memory.is_empty else self._memory.get_rules(self._get_scope(request))
        search: RuleSearch | None = None
        while True:
            prepared = await self._hosted.prepare_request(request)
            if rules:
                prepared = await self._apply_rules(request, prepared, rules)
            if on_plan:
                on_plan(prepared.plan)
            turn = self._hosted.open_prepared_turn(prepared)
            try:
                stream = await turn.__aenter__()
            except BackendError as error:
                if not is_rejection(error):
                    raise
                search = search or RuleSearch(rules, prepared.upstream.dialect, request)
                rules = await asyncio.to_thread(search.select_next_rules, error, prepared.body)
            else:
                if search:
                    self._memory.add_rules(self._get_scope(request), search.list_proven_rules())
                if _may_omit_signatures(prepared):
                    stream.events = self._detect_unsigned_reasoning(stream.events, request)
                return turn, stream

    async def _detect_unsigned_reasoning(
        self, batches: AsyncIterator[list[Event]], request: Request
    ) -> AsyncGenerator[list[Event]]:
        """A server that does not sign its reasoning may accept a history that lacks it."""
        event_types: set[type] = set()
        async for batch in batches:
            event_types.update(map(type, batch))
            if ReasoningDelta in event_types and ReasoningEnd not in event_types:
                last_event = batch[-1] if batch else None
                if type(last_event) is Finish and last_event.reason == "end":
                    self._memory.add_rules(self._get_scope(request), [UNSIGNED_REASONING_RULE])
            yield batch

    def _get_scope(self, request: Request) -> int:
        """A relayed header can enable a field, so rules are separate for each set of headers."""
        headers = request.raw.headers if request.raw else {}
        # A hash, because the client chooses the length of these strings.
        return hash((self.name or request.model, *headers.items()))

    async def _apply_rules(
        self, request: Request, prepared: PreparedRequest, rules: tuple[Rule, ...]
    ) -> PreparedRequest:
        if encoding_rules := [rule for rule in rules if rule.edit is None]:
            prepared = await self._apply_encoding_rules(request, prepared, encoding_rules)
        if len(prepared.body) > LARGE_REQUEST_BYTES:
            return await asyncio.to_thread(_apply_body_rules, prepared, rules)
        return _apply_body_rules(prepared, rules)

    async def _apply_encoding_rules(
        self, request: Request, prepared: PreparedRequest, rules: list[Rule]
    ) -> PreparedRequest:
        body = decode_lossless(prepared.body)
        rules = [rule for rule in rules if rule.matches_body(body)]
        if not rules:
            return prepared
        emulates_tools = any(rule.emulates_tools for rule in rules)
        options = EncodingOptions(
            rewrite=build_prompted_request if emulates_tools else None,
            sends_unsigned_reasoning=any(rule.sends_unsigned_reasoning for rule in rules),
        )
        adjusted = await self._hosted.prepare_request(request, options)
        if adjusted.body != prepared.body:
            adjusted.plan.adjustments += [rule.adjustment for rule in rules]
        return adjusted


def _may_omit_signatures(prepared: PreparedRequest) -> bool:
    upstream = prepared.upstream
    is_known = upstream.is_vendor or upstream.needs_unsigned_reasoning
    return upstream.dialect == "messages" and not is_known


def _apply_body_rules(prepared: PreparedRequest, rules: tuple[Rule, ...]) -> PreparedRequest:
    body = decode_lossless(prepared.body)
    adjustments = prepared.plan.adjustments
    for rule in rules:
        is_changed = rule.edit and rule.matches_body(body) and rule.edit(body)
        if is_changed and rule.adjustment not in adjustments:
            adjustments.append(rule.adjustment)
        if is_changed and rule.emulates_format:
            require_json_response(prepared.plan)
    return prepared._replace(body=msgspec.json.encode(body))


class _DeferredTurn:
    """Delegates to the turn that `entry` enters. It costs less than `asynccontextmanager`."""

    def __init__(self, entry: Coroutine[Any, Any, _EnteredTurn]) -> None:
        self._entry = entry

    async def __aenter__(self) -> TurnStream:
        self._turn, stream = await self._entry
        return stream

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return await self._turn.__aexit__(error_type, error, traceback)
