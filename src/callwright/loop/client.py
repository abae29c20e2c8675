"""ToolLoop, the entry point for sync and async callers."""

import asyncio
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self

from callwright.backends.hosted import HostedBackend
from callwright.backends.protocol import Backend
from callwright.backends.wrappers.composition import wrap_hosted_backend
from callwright.config import (
    MODEL_KEYS,
    BackendSettings,
    build_model,
    parse_model_settings,
    parse_settings,
    wrap_backend,
)
from callwright.conversation import Request
from callwright.errors import SetupError
from callwright.http_client.urls import parse_api_url
from callwright.limits import DEFAULT_LIMITS, Limits
from callwright.loop.execution import Invocation, ToolExecutor
from callwright.loop.functions import check_optional_type
from callwright.loop.model import ModelClient
from callwright.loop.options import Prompt, RunOptions, Tools, parse_limits, parse_prompt
from callwright.loop.outcomes import Outcome
from callwright.loop.runner import Runner
from callwright.model import GeneratedTurn, Model


class ToolLoop:
    """Sends a prompt to a model, runs the functions that it calls, and returns its answer.

    `url` is an endpoint that implements `api`: "chat" (the default), "responses" or "messages".
    `model` defaults to the first model that it lists. A rejected turn is generated again at most
    `retries` times (default 0, and 1 for an embedded model). `options` are defaults that each run
    can override: `system`, `max_rounds` (8), `max_calls` (16), `tool_timeout` (seconds per call),
    and Chat Completions fields such as `tool_choice`, `max_tokens`, `temperature` and `cache_salt`.

    `with` and `async with` blocks may overlap. The last one to exit closes the loop.
    """

    def __init__(
        self,
        url: str | Backend | Model,
        tools: Tools = (),
        *,
        api: str | None = None,
        model: str | None = None,
        key: str | None = None,
        retries: int | None = None,
        limits: Limits | Mapping[str, Any] = DEFAULT_LIMITS,
        **options: Any,
    ) -> None:
        if not isinstance(url, str) and not hasattr(url, "count_tokens"):
            raise SetupError(
                f"`url` must be a str; received {type(url).__name__}. "
                "For a model in this process, use ToolLoop.embedded(tools, model)."
            )
        check_optional_type("api", api, str)
        check_optional_type("model", model, str)
        check_optional_type("key", key, str)
        parsed_limits = parse_limits(limits)
        settings = parse_settings({"retries": retries}, BackendSettings, "ToolLoop")
        self._default_options = RunOptions(tools, **options)
        self._default_keywords: dict[str, Any] = options | {
            "tools": self._default_options.functions.values()
        }

        if isinstance(url, str):
            root_url, implied_api = parse_api_url(url)
            dialect = api or implied_api or "chat"

            def create_model() -> Model:
                backend = HostedBackend(
                    root_url,
                    dialect,
                    model=model,
                    key=key,
                    use_first_model=True,
                    limits=parsed_limits,
                )
                return wrap_backend(wrap_hosted_backend(backend), settings)

            self._client = ModelClient(create_model(), create_model)
        elif isinstance(url, Model):
            if retries is not None:
                raise SetupError("`retries` does not apply to a Model, which has its own setting.")
            self._client = ModelClient(url, None)
        else:
            self._client = ModelClient(wrap_backend(url, settings), None)
        self._executor = ToolExecutor()
        self._block_count = 0
        self._block_lock = threading.Lock()
        weakref.finalize(self, self._client.close)
        weakref.finalize(self, self._executor.close)

    @classmethod
    def embedded(
        cls,
        tools: Tools = (),
        model: str | os.PathLike[str] | None = None,
        *,
        limits: Limits | Mapping[str, Any] = DEFAULT_LIMITS,
        **options: Any,
    ) -> Self:
        """Creates a loop on a model in this process. The first run loads the model.

        `options` may also hold the server's model settings, such as `threads` and `mask_bounds`.
        """
        settings: dict[str, Any] = {}
        run_options: dict[str, Any] = {}
        for name, value in (options | {"model": model}).items():
            if name in MODEL_KEYS:
                settings[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
            else:
                run_options[name] = value
        model_settings = parse_model_settings(settings, "ToolLoop.embedded")
        if model_settings.fallback or model_settings.deliver_violations:
            raise SetupError("`fallback` and `deliver_violations` apply only to the server.")
        return cls(build_model(model_settings, parse_limits(limits)), tools, **run_options)

    def run(self, prompt: Prompt, **options: Any) -> Outcome:
        """Blocks, even inside a running event loop.

        Plain functions run on this thread, unless `tool_timeout` is set.
        """

        async def generate_turn(request: Request) -> GeneratedTurn:
            return self._client.generate_blocking(request)

        async def run_tool(invocation: Invocation, tool_timeout: float | None) -> None:
            self._executor.run_blocking(invocation, tool_timeout)

        runner = Runner(self._merge_options(options), parse_prompt(prompt), generate_turn, run_tool)
        try:
            # Neither callback suspends, so the coroutine completes in its first step.
            runner.run_rounds().send(None)
        except StopIteration as stop:
            outcome: Outcome = stop.value
        return outcome

    async def arun(self, prompt: Prompt, **options: Any) -> Outcome:
        """Async functions run on the caller's event loop, and plain functions on a thread."""
        runner = Runner(
            self._merge_options(options),
            parse_prompt(prompt),
            self._client.generate_turn,
            self._executor.run_async,
        )
        return await runner.run_rounds()

    def close(self) -> None:
        """Closes the connections or unloads the model. It does not wait for running tools."""
        self._executor.close()
        self._client.close()

    def __enter__(self) -> Self:
        self._update_block_count(+1)
        return self

    def __exit__(self, *_: object) -> None:
        if self._update_block_count(-1) == 0:
            self.close()

    async def __aenter__(self) -> Self:
        # Connections on the caller's event loop must be closed on it, which requires a block.
        self._client.acquire_connection()
        self._update_block_count(+1)
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._client.release_connection()
        finally:
            if self._update_block_count(-1) == 0:
                await asyncio.to_thread(self.close)

    def _update_block_count(self, change: int) -> int:
        with self._block_lock:
            self._block_count += change
            return self._block_count

    def _merge_options(self, overrides: dict[str, Any]) -> RunOptions:
        if not overrides:
            return self._default_options
        return RunOptions(**(self._default_keywords | overrides))
