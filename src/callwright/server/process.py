"""The server process: from a Config to a running event loop, and its response to signals."""

import asyncio
import contextlib
import gc
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from callwright.config import API_KEY_VARIABLE, Config, EmbeddedSettings, build_model, read_key
from callwright.errors import SetupError
from callwright.server.banner import ModelDescriptions, ReadyCallback, format_banner
from callwright.server.listener import open_listener
from callwright.server.observability.log import log_event
from callwright.server.signals import get_exit_status, get_stop_signals

if TYPE_CHECKING:
    from callwright.server.app import App

THREAD_COUNT = 32  # This is large so that a few slow prompts cannot occupy every thread.
# While another thread is busy, the event loop waits this long for the GIL after each system call.
SWITCH_INTERVAL_SECONDS = 0.001
# Reference counting frees a request's thousands of objects, so frequent collections gain nothing.
GC_THRESHOLD = 10_000
ABORT_TIMEOUT_SECONDS = 5  # The time that an interrupted startup has to clean up.
FALLBACK_OPEN_FILE_LIMIT = 65536


def run_server(config: Config) -> None:
    """Serve until SIGTERM, SIGHUP or Ctrl-C."""
    settings = config.server
    api_key = read_key(API_KEY_VARIABLE)
    has_api_key = api_key is not None
    has_embedded = any(isinstance(model, EmbeddedSettings) for model in config.models.values())
    if settings.workers > 1 and has_embedded:
        raise SetupError(
            "`workers` is for engines and upstreams. An embedded model would be loaded once for "
            "each worker, and one copy already uses every core."
        )
    with open_listener(settings.host, settings.port, has_api_key=has_api_key) as sock:
        address = sock.getsockname()[:2]
        _raise_open_file_limit()

        def print_banner(models: ModelDescriptions) -> None:
            print(format_banner(config, address, models, has_api_key=has_api_key), flush=True)

        if settings.workers == 1:
            _run_event_loop(config, sock, api_key, print_banner)
        else:
            from callwright.server.workers import supervise_workers

            worker_main = partial(_run_event_loop, config, sock, api_key)
            supervise_workers(worker_main, settings.workers, sock, print_banner)


def _raise_open_file_limit() -> None:
    """A relayed stream uses two sockets, and the default soft limit is often 1,024."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        is_unlimited = hard_limit == resource.RLIM_INFINITY
        new_limit = max(soft_limit, FALLBACK_OPEN_FILE_LIMIT if is_unlimited else hard_limit)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def _run_event_loop(
    config: Config,
    sock: socket.socket,
    api_key: str | None,
    on_ready: ReadyCallback,
    stop_descriptor: int | None = None,
) -> None:
    """Serve in this process, until a stop signal arrives or `stop_descriptor` is readable."""
    # prometheus_client reads PROMETHEUS_MULTIPROC_DIR on import, so this follows the fork.
    from callwright.server.app import App, create_store

    models = {
        name: build_model(settings, config.limits) for name, settings in config.models.items()
    }
    lifecycle = _Lifecycle(App(config, models, create_store(config, api_key), api_key))
    coroutine = lifecycle.run_app(sock, on_ready, stop_descriptor)
    if sys.platform == "win32":
        asyncio.run(coroutine)
    else:
        import uvloop

        uvloop.run(coroutine)
    if lifecycle.abort_status is not None:
        sys.exit(lifecycle.abort_status)


class _Lifecycle:
    """A stop signal aborts a server that is starting, and drains one that is serving."""

    def __init__(self, app: "App") -> None:
        self.abort_status: int | None = None  # The exit status, if the startup was interrupted.
        self._app = app
        self._stop_event = asyncio.Event()
        self._start_task: asyncio.Task[None] | None = None

    async def run_app(
        self, sock: socket.socket, on_ready: ReadyCallback, stop_descriptor: int | None
    ) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(THREAD_COUNT))
        self._install_handlers(loop, stop_descriptor)
        async with contextlib.AsyncExitStack() as stack:
            startup = stack.enter_async_context(self._app.serve_socket(sock))
            self._start_task = loop.create_task(startup)
            await asyncio.wait([self._start_task])
            if self.abort_status is not None:
                return
            self._start_task.result()
            gc.freeze()  # Objects created at startup are permanent, so collections can skip them.
            gc.set_threshold(GC_THRESHOLD)
            sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
            on_ready(self._app.describe_models())
            await self._stop_event.wait()

    def _install_handlers(
        self, loop: asyncio.AbstractEventLoop, stop_descriptor: int | None
    ) -> None:
        def forward_signal(signal_number: int, _: object) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._handle_signal, signal_number)

        def handle_stop_descriptor(descriptor: int) -> None:
            loop.remove_reader(descriptor)
            self._request_stop(signal.SIGTERM)

        for signal_number in get_stop_signals():
            signal.signal(signal_number, forward_signal)
        if stop_descriptor is not None:
            loop.add_reader(stop_descriptor, handle_stop_descriptor, stop_descriptor)

    def _handle_signal(self, signal_number: int) -> None:
        if not self._stop_event.is_set():
            log_event("stopping", signal=signal.Signals(signal_number).name)
            self._request_stop(signal_number)
        elif signal_number == signal.SIGINT:  # Ctrl-C during a shutdown skips the wait.
            if self.abort_status is not None:
                os._exit(self.abort_status)
            self._app.abort_requests()

    def _request_stop(self, signal_number: int) -> None:
        if self._stop_event.is_set():
            return
        self._stop_event.set()
        assert self._start_task
        is_starting = self._start_task.cancel()  # The cancellation closes every model.
        if is_starting:
            self.abort_status = get_exit_status(signal_number)
            # Unlike sys.exit, os._exit is safe while another thread runs native code.
            timer = threading.Timer(ABORT_TIMEOUT_SECONDS, os._exit, [self.abort_status])
            timer.daemon = True
            timer.start()
