"""The embedded model's implementation of `Engine`. Blocking work runs off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, override

from callwright.backends.embedded.cancellation import CancellationToken, LoadCancelled, start_thread
from callwright.backends.embedded.loader import RuntimeLoader
from callwright.backends.embedded.models import DEFAULT_MODEL, prepare, require_local_extra
from callwright.decoding.generation import GenerationOutput, GenerationRequest, ModelConfig
from callwright.engines.protocol import Engine
from callwright.errors import BackendError, SetupError
from callwright.files import expand_user_path
from callwright.limits import DEFAULT_LIMITS, Limits

if TYPE_CHECKING:
    from callwright.backends.embedded.runtime import InferenceRuntime

_DEFAULT_PARALLEL = 8
_MIN_SLOT_COUNT = 8
_ALL_GPU_LAYERS = -1  # llama.cpp's value for offloading every layer.


class EmbeddedEngine(Engine):
    """Runs `model`, which is a GGUF file, a directory or a hub repository, on llama.cpp.

    `context` is the size of the KV cache in tokens, and `parallel` is the number of requests that
    are decoded at once. An option that is None takes its default.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        context: int | None = None,
        threads: int | None = None,
        quantization: str | None = None,
        gpu_layers: int | None = None,
        parallel: int | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        _check_option_range("context", context, 32, 1 << 24)
        _check_option_range("threads", threads, 1, 512)
        _check_option_range("parallel", parallel, 1, 32)
        self._model = model or DEFAULT_MODEL
        path = expand_user_path(self._model).absolute()
        self._model_name = path.name.removesuffix(".gguf") if path.exists() else str(self._model)
        self._context_length = context
        self._thread_count = threads
        self._quantization = quantization
        self._gpu_layer_count = _ALL_GPU_LAYERS if gpu_layers is None else gpu_layers
        self._max_running_count = parallel or _DEFAULT_PARALLEL
        self._max_waiting_count = limits.waiting_requests
        self._request_count = 0  # Running and waiting requests.
        self._loader: RuntimeLoader | None = None
        self._runtime: InferenceRuntime | None = None

    @property
    def runtime(self) -> "InferenceRuntime":
        if not self._runtime:
            raise BackendError("The model is not running.", status=503, retry_after="1")
        return self._runtime

    @override
    async def start(self) -> ModelConfig:
        """Load the model. If this is cancelled, the load continues for the next call or `close`."""
        if self._loader and self._loader.has_failed():
            self._loader.close()
            self._loader = None
        if self._loader is None:
            self._loader = RuntimeLoader(self._load_runtime)
        loader = self._loader
        runtime = await asyncio.wrap_future(loader.future)
        if self._loader is not loader:  # `close` was called during the wait.
            raise LoadCancelled
        self._runtime = runtime
        return runtime.context.get_model_config(self._model_name)

    @override
    async def close(self) -> None:
        """Abort any load or forward pass in progress, and free the model."""
        loader = self._loader
        self._loader = None
        self._runtime = None
        if loader:
            # Unlike an executor's queued work, a thread still runs if the caller is cancelled.
            await asyncio.wrap_future(start_thread(loader.close, "callwright-close"))

    @override
    async def encode_prompt(self, segments: Sequence[str | int]) -> list[int]:
        return await asyncio.wrap_future(self.runtime.encode_prompt(segments))

    @override
    @asynccontextmanager
    async def generate_tokens(
        self, request: GenerationRequest
    ) -> AsyncGenerator[AsyncIterator[GenerationOutput]]:
        self._check_queue_capacity()
        event_loop = asyncio.get_running_loop()
        # The context length bounds the output, so the queue needs no backpressure.
        output_queue: asyncio.Queue[GenerationOutput | Exception] = asyncio.Queue()

        def enqueue_output(output: GenerationOutput | Exception) -> None:
            with suppress(RuntimeError):  # The event loop has been closed.
                event_loop.call_soon_threadsafe(output_queue.put_nowait, output)

        self._request_count += 1
        state = None
        try:
            state = await asyncio.wrap_future(self.runtime.prepare_request(request, enqueue_output))
            self.runtime.start_generation(state)
            async with aclosing(_read_outputs(output_queue)) as outputs:
                yield outputs
        finally:
            self._request_count -= 1
            if state:
                state.is_cancelled = True

    def _check_queue_capacity(self) -> None:
        if self._request_count >= self._max_running_count + self._max_waiting_count:
            raise BackendError(
                f"The model is busy, and {self._max_waiting_count} requests are already waiting "
                "for it (the limit `waiting_requests`).",
                status=429,
                code="rate_limit_exceeded",
                retry_after="5",
            )

    def _load_runtime(self, cancellation: CancellationToken) -> "InferenceRuntime":
        require_local_extra()
        from callwright.backends.embedded.llama_context import LlamaContext
        from callwright.backends.embedded.runtime import InferenceRuntime

        try:
            context = LlamaContext(
                prepare(self._model, quantization=self._quantization, cancellation=cancellation),
                context_length=self._context_length,
                thread_count=self._thread_count,
                gpu_layer_count=self._gpu_layer_count,
                # The slots beyond those of running requests keep idle conversations' prefixes.
                slot_count=max(_MIN_SLOT_COUNT, 2 * self._max_running_count),
                cancellation=cancellation,
            )
            try:
                # The runtime's constructor runs forward passes to measure their latency.
                with cancellation.register_callback(context.abort_flag.set_flag):
                    return InferenceRuntime(context, self._max_running_count)
            except BaseException:
                context.close()
                raise
        except (BackendError, SetupError):
            cancellation.raise_if_cancelled()  # llama.cpp reports an abort as a failure.
            raise


def _check_option_range(name: str, value: int | None, minimum: int, maximum: int) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise SetupError(f"`{name}` must be from {minimum} to {maximum}; received {value}.")


async def _read_outputs(
    output_queue: asyncio.Queue[GenerationOutput | Exception],
) -> AsyncGenerator[GenerationOutput]:
    while True:
        output = await output_queue.get()
        if isinstance(output, Exception):
            raise output
        yield output
        if output.finish_reason:
            return
