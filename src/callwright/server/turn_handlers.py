"""The handlers that generate a turn and count its tokens, for every dialect and back end."""

from aiohttp import web

from callwright.config import Config
from callwright.conversation import RawRequest, Request
from callwright.errors import RequestError
from callwright.events import Event, Finish
from callwright.http_client.timeouts import SharedTimeout
from callwright.model import Model
from callwright.server.event_stream import EventStream
from callwright.server.fallback import FallbackChain
from callwright.server.model_registry import ModelRegistry
from callwright.server.observability.log import RequestRecord
from callwright.server.request_body import decode_request, read_body, run_by_size, split_body
from callwright.server.request_context import RequestContext
from callwright.server.stored_responses import StoredTurn
from callwright.server.stores.protocol import ResponseStore


class TurnHandlers:
    """The handlers of the POST routes."""

    def __init__(self, config: Config, models: ModelRegistry, store: ResponseStore) -> None:
        self._limits = config.limits
        self._keepalive_seconds = config.server.keepalive_seconds
        self._stall_timeout = SharedTimeout(config.limits.stall_seconds)
        self._models = models
        self._store = store

    async def count_tokens(self, context: RequestContext) -> web.Response:
        request, _ = await self._read_request(context)
        _, model = await self._select_model(context, request)
        token_count = await model.count_tokens(request)
        return context.build_response(context.dialect.encode_token_count(token_count))

    async def generate_turn(self, context: RequestContext) -> web.StreamResponse:
        request, stored_turn = await self._read_request(context)
        model: Model | FallbackChain
        if chain := self._models.fallback_chains.get(request.model):
            model_name, model = request.model, chain  # The chain starts the model that it uses.
            context.record.model = model_name
        else:
            model_name, model = await self._select_model(context, request)
        if stored_turn:
            await stored_turn.check_storable()

        context.request = request
        context.record.stream = request.stream
        writer = context.dialect.create_response_writer(request, model_name)
        stream = None
        if request.stream:
            stream = EventStream(
                context.http_request, context.build_headers, writer, self._keepalive_seconds
            )
            context.stream = stream
        try:
            final_events = await _forward_events(context, model, request)
        finally:
            if stream:
                stream.stop_keepalives()

        data = writer.write_events(final_events) if stream else writer.write_body(final_events)
        # The response is stored before its end is sent, so a client can always continue from it.
        if stored_turn and writer.body:
            context.is_generated = True
            await stored_turn.store_response(writer.body)
        if stream:
            return await stream.finish_response(data)
        return context.build_response(data)

    async def _read_request(self, context: RequestContext) -> tuple[Request, StoredTurn | None]:
        """Return the request with any stored history, and for Responses its use of the store."""
        body = await read_body(context.http_request, self._limits, self._stall_timeout)
        headers = context.http_request.headers
        raw_request = await run_by_size(
            len(body), split_body, body, headers, context.dialect, self._limits
        )
        if context.dialect.name != "responses":
            return await self._decode_request(context, raw_request), None

        stored_turn = StoredTurn(raw_request, self._store)
        expanded_request = await stored_turn.expand_request(self._limits)
        try:
            return await self._decode_request(context, expanded_request or raw_request), stored_turn
        except RequestError:
            if expanded_request:
                # Prefer an error whose `input` index does not count the history's items.
                await self._decode_request(context, raw_request)
            raise

    async def _decode_request(self, context: RequestContext, raw_request: RawRequest) -> Request:
        byte_count = sum(map(len, raw_request.fields.values()))
        return await run_by_size(
            byte_count, decode_request, raw_request, byte_count, context.dialect, self._limits
        )

    async def _select_model(self, context: RequestContext, request: Request) -> tuple[str, Model]:
        """Return the model name for the response, and the started model."""
        configured_name = self._models.resolve_name(request.model)
        context.record.model = configured_name  # This is logged if the model is unavailable.
        model = await self._models.get_model(configured_name)
        name = configured_name or model.name
        context.record.model = name or "upstream"
        return name or request.model, model


async def _forward_events(
    context: RequestContext, model: Model | FallbackChain, request: Request
) -> list[Event]:
    """Run the turn, and return the events that have not been sent.

    For a stream, those are the last batch, which ends with Finish. Otherwise they are all events.
    """
    record = context.record
    stream = context.stream
    unsent_events: list[Event] = []
    async with model.stream_turn(request, context.set_plan, context.add_failed_attempt) as turn:
        context.set_plan(turn.plan)
        context.turn = turn
        async for events in turn.events:
            if stream and record.first_ms is None:
                record.first_ms = context.get_elapsed_ms()
            last_event = events[-1]
            if type(last_event) is Finish:
                _record_finish(record, last_event)
                unsent_events += events
            elif stream is None:
                unsent_events += events
            elif data := stream.writer.write_events(events):
                await stream.send_data(data)
    return unsent_events


def _record_finish(record: RequestRecord, finish: Finish) -> None:
    record.stop = finish.reason
    record.input_tokens = finish.usage.input_tokens
    record.cached_tokens = finish.usage.cached_tokens
    record.output_tokens = finish.usage.output_tokens
