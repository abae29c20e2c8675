"""The application in one process: its components, and the order in which they start and stop."""

import asyncio
import contextlib
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping
from functools import partial
from pathlib import Path

from aiohttp import web

from callwright.config import Config, read_backend_key, read_previous_api_key
from callwright.model import Model
from callwright.server.authentication import Authenticator
from callwright.server.banner import ModelDescriptions
from callwright.server.connection import ClientConnection
from callwright.server.draining import RequestDrainer
from callwright.server.errors import convert_store_error, handle_errors
from callwright.server.handlers import build_routes
from callwright.server.listener import LISTEN_BACKLOG
from callwright.server.model_registry import ModelRegistry
from callwright.server.observability.log import log_event
from callwright.server.observability.metrics import Metrics
from callwright.server.observability.observer import RequestObserver
from callwright.server.observability.traces import TraceWriter
from callwright.server.request_context import RequestContext, RequestHandler
from callwright.server.routing import Router
from callwright.server.stores.protocol import ResponseStore, StoreError
from callwright.server.stores.sqlite import SqliteStore

SWEEP_INTERVAL_SECONDS = 3600


def create_store(config: Config, api_key: str | None) -> ResponseStore:
    """Return the store that `config` selects, for the responses that belong to `api_key`."""
    return SqliteStore(config.store, api_key or "", read_previous_api_key())


class App:
    """Serves `models`, by configured name. It starts and closes both them and `store`."""

    def __init__(
        self, config: Config, models: Mapping[str, Model], store: ResponseStore, api_key: str | None
    ) -> None:
        self._config = config
        self._models = ModelRegistry(config, models)
        self._store = store
        metrics = Metrics()
        self._observer = RequestObserver(metrics, _create_trace_writer(config, api_key))
        self._drainer = RequestDrainer()
        self._router = Router(build_routes(config, self._models, store, metrics))
        middlewares = [  # The first is the outermost.
            self._observer.observe_request,
            self._drainer.track_request,
            handle_errors,
            Authenticator(api_key).authenticate_request,
        ]
        self._handler: RequestHandler = self._router.dispatch_request
        for middleware in reversed(middlewares):
            self._handler = partial(middleware, handler=self._handler)

    @contextlib.asynccontextmanager
    async def serve_socket(self, sock: socket.socket) -> AsyncIterator[None]:
        """Start the models and accept connections. On exit, drain the requests in flight."""
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._store.close)
            with self._log_store_error():  # This is not fatal, as most requests need no store.
                await self._store.open()
            await stack.enter_async_context(self._models.run_models())
            sweep_task = asyncio.create_task(self._sweep_store())
            stack.callback(sweep_task.cancel)
            await stack.enter_async_context(self._accept_connections(sock))
            yield

    def describe_models(self) -> ModelDescriptions:
        return self._models.describe_models()

    def abort_requests(self) -> None:
        """End every request in flight with an error, instead of draining."""
        self._drainer.abort_requests()

    @contextlib.asynccontextmanager
    async def _accept_connections(self, sock: socket.socket) -> AsyncIterator[None]:
        stall_seconds = self._config.limits.stall_seconds
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that stops reading.
            stall_milliseconds = math.ceil(stall_seconds * 1000)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall_milliseconds)
        server = web.Server(self._handle_request, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        create_connection = partial(
            ClientConnection, server, self._observer.reject_request, stall_seconds
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(runner.cleanup)
            drain_seconds = self._config.server.drain_seconds
            stack.push_async_callback(self._drainer.drain_requests, drain_seconds)
            listener = await asyncio.get_running_loop().create_server(
                create_connection, sock=sock, backlog=LISTEN_BACKLOG
            )
            stack.callback(listener.close)
            yield

    def _handle_request(self, request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        context = RequestContext(request)
        context.record.route = self._router.find_route(request.path)
        return self._handler(context)

    async def _sweep_store(self) -> None:
        while True:
            with self._log_store_error():
                await self._store.delete_expired()
            await asyncio.sleep(SWEEP_INTERVAL_SECONDS)

    @contextlib.contextmanager
    def _log_store_error(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            http_error = convert_store_error(error)
            log_event(http_error.code, path=self._store.location, message=http_error.message)


def _create_trace_writer(config: Config, api_key: str | None) -> TraceWriter | None:
    if not config.server.trace:
        return None
    backend_keys = [read_backend_key(settings) for settings in config.models.values()]
    return TraceWriter(Path(config.server.trace), [api_key, read_previous_api_key(), *backend_keys])
