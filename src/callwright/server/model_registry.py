"""The configured models: their lifecycle, and which of them a request selects."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping

from callwright.config import Config, EngineSettings, list_fallback_chain
from callwright.errors import BackendError, CallwrightError, EngineUnavailableError, SetupError
from callwright.model import Model
from callwright.server.banner import ModelDescriptions
from callwright.server.errors import HttpError
from callwright.server.fallback import FallbackChain
from callwright.server.observability.log import log_event

ENGINE_START_SECONDS = 5  # The time for which other models, or a request, wait for an engine.
_STILL_STARTING_MESSAGE = "The engine is still starting."


class ModelRegistry:
    """`models` is keyed by configured name, which is "" for a model from the command line.

    An unavailable engine fails only its own requests, each of which tries to start it again.
    """

    def __init__(self, config: Config, models: Mapping[str, Model]) -> None:
        self._models = models
        self._engine_names = [
            name for name, settings in config.models.items() if isinstance(settings, EngineSettings)
        ]
        self.fallback_chains = {
            name: FallbackChain(list_fallback_chain(config.models, name), self.get_model)
            for name, settings in config.models.items()
            if settings.fallback is not None
        }
        self._start_timeout = min(ENGINE_START_SECONDS, config.limits.connect_seconds)
        self._failure_messages: dict[str, str] = {}  # The last one of each unavailable engine.

    @contextlib.asynccontextmanager
    async def run_models(self) -> AsyncIterator[None]:
        """Start every model. On exit close them, even if a start failed or was cancelled."""
        async with contextlib.AsyncExitStack() as stack:
            for model in self._models.values():
                stack.push_async_callback(model.close)
            await self._start_models()
            yield

    def describe_models(self) -> ModelDescriptions:
        descriptions = {}
        for name, model in self._models.items():
            if model.is_started:
                descriptions[name or model.name] = model.get_description()
            else:
                status = f"503 until the engine is available. {self._failure_messages[name]}"
                descriptions[name or model.name] = {"status": status}
        return descriptions

    def resolve_name(self, requested_name: str) -> str:
        """Return the configured name that `requested_name` selects. One model accepts any name."""
        if len(self._models) == 1:
            return next(iter(self._models))
        if requested_name not in self._models:
            message = (
                f"There is no model {requested_name[:80]!r}. Models: {', '.join(self._models)}."
            )
            raise HttpError(404, "model_not_found", message, param="model")
        return requested_name

    async def get_model(self, name: str) -> Model:
        """Return the started model for a configured `name`, or raise a 503."""
        model = self._models[name]
        if not model.is_started:
            error = await _try_start(model, self._start_timeout)
            if not model.is_started:
                message = self._record_failure(name, error)
                raise BackendError(
                    message, status=503, code="upstream_unavailable", retry_after="1"
                )
        if name in self._failure_messages:
            del self._failure_messages[name]
            log_event("model_available", model=name or model.name)
        return model

    async def list_names(self) -> list[str]:
        if "" not in self._models:
            return list(self._models)
        model = await self.get_model("")  # An engine reports its model's name when it starts.
        return await model.list_model_names()

    async def _start_models(self) -> None:
        """Start the engines concurrently with the other models, which start one at a time."""
        # A slow engine delays the server only if there is no other model to serve.
        timeout = self._start_timeout if len(self._models) > 1 else None
        engine_tasks = {
            name: asyncio.create_task(_try_start(self._models[name], None))
            for name in self._engine_names
        }
        try:
            for name, model in self._models.items():
                if name not in engine_tasks:
                    with _add_model_name_to_error(name):
                        await model.start()
            if engine_tasks:
                await asyncio.wait(engine_tasks.values(), timeout=timeout)
            for name, task in engine_tasks.items():
                self._check_engine(name, task.result() if task.done() else None)
        finally:
            for task in engine_tasks.values():
                task.cancel()  # This ends only the wait. `Model` continues the start.

    def _check_engine(self, name: str, error: CallwrightError | None) -> None:
        """Stop the server for a misconfigured engine, and only log an unavailable one."""
        if error and not _is_outage(error):
            with _add_model_name_to_error(name):
                raise error
        if not self._models[name].is_started:
            self._record_failure(name, error)

    def _record_failure(self, name: str, error: CallwrightError | None) -> str:
        """Return why an engine is unavailable, and log the cause if it has changed."""
        previous_message = self._failure_messages.get(name)
        message = error.message if error else previous_message or _STILL_STARTING_MESSAGE
        if message != previous_message:
            self._failure_messages[name] = message
            log_event("model_unavailable", model=name, message=message)
        return message


async def _try_start(model: Model, timeout_seconds: float | None) -> CallwrightError | None:
    """Return the error if the start fails. After a timeout, it continues in the background."""
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(model.start(), timeout_seconds)
    except CallwrightError as error:
        return error
    return None


def _is_outage(error: CallwrightError) -> bool:
    """The grammar probe raises a BackendError if the engine stops during `start`."""
    if isinstance(error, BackendError):
        return error.status in (429, 502, 503, 504)
    return isinstance(error, EngineUnavailableError)


@contextlib.contextmanager
def _add_model_name_to_error(name: str) -> Iterator[None]:
    try:
        yield
    except CallwrightError as error:
        raise SetupError(f"model {name!r}: {error.message}" if name else error.message) from None
