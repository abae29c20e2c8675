"""The engine's options, its request limit, and cancellation at each stage of a load."""

import asyncio
import subprocess
import sys
import threading
from contextlib import AsyncExitStack

import pytest

pytest.importorskip("llama_cpp")

from callwright.backends.embedded import EmbeddedEngine
from callwright.backends.embedded.cancellation import CancellationToken, LoadCancelled
from callwright.backends.embedded.native import llama
from callwright.backends.embedded.speculative.latency_model import LatencyModel
from callwright.errors import BackendError, ContextOverflow, SetupError
from callwright.limits import Limits
from tests.backends.embedded.inference import (
    build_request,
    collect_outputs,
    run_request,
    start_engine,
)

pytestmark = pytest.mark.llama_cpp

EXIT_DURING_LOAD_PROGRAM = """
import asyncio, sys, threading
from callwright.backends.embedded import EmbeddedEngine
from callwright.backends.embedded.llama_context import LlamaContext
from callwright.backends.embedded.speculative.latency_model import LatencyModel

measurement_started = threading.Event()
measure_context = LatencyModel.measure_context
close_context = LlamaContext.close

def measure_forever(context):
    measurement_started.set()
    while True:
        measure_context(context)

def report_close(context):
    close_context(context)
    print("freed")

async def start_load():
    task = asyncio.create_task(EmbeddedEngine(sys.argv[1], threads=1).start())
    await asyncio.to_thread(measurement_started.wait)

LatencyModel.measure_context = measure_forever
LlamaContext.close = report_close
asyncio.run(start_load())
"""


@pytest.fixture
def model_handles(monkeypatch):
    """The models that llama.cpp has loaded, and those that it has freed."""
    loaded = []
    freed = []
    load_model = llama.llama_model_load_from_file
    free_model = llama.llama_model_free

    def record_load(*arguments):
        if handle := load_model(*arguments):
            loaded.append(handle)
        return handle

    def record_free(handle):
        freed.append(handle)
        free_model(handle)

    monkeypatch.setattr(llama, "llama_model_load_from_file", record_load)
    monkeypatch.setattr(llama, "llama_model_free", record_free)
    return loaded, freed


def block_function(monkeypatch, owner, name):
    """Make `owner.name` set the first returned event, and wait for the second before it runs."""
    reached = threading.Event()
    released = threading.Event()
    function = getattr(owner, name)

    def call_after_release(*arguments):
        reached.set()
        released.wait(30)
        return function(*arguments)

    monkeypatch.setattr(owner, name, call_after_release)
    return reached, released


async def test_invalid_models_and_options_are_rejected(tmp_path, checkpoint_directory, model_paths):
    gguf_path = model_paths["llama"]
    (tmp_path / "html.gguf").write_text("<html>")
    (tmp_path / "truncated.gguf").write_bytes(gguf_path.read_bytes()[:50_000])
    for model, options, message in [
        ("models/missing.gguf", {}, "not a file, a directory"),
        ("~no-such-user/m.gguf", {}, "not a file, a directory"),
        (tmp_path / "html.gguf", {}, "not a GGUF file"),
        (tmp_path / "truncated.gguf", {}, "Cannot load.*corrupted or incomplete"),
        (checkpoint_directory, {"quantization": "Q9"}, "`quantization` must be one of.*'Q9'"),
        (gguf_path, {"quantization": "Q8_0"}, "cannot change"),
        (gguf_path, {"context": 5000}, "`context` must be at most 4096.*received 5000"),
        (gguf_path, {"threads": 0}, "`threads` must be from 1"),
    ]:
        with pytest.raises(SetupError, match=message):
            await EmbeddedEngine(model, **options).start()


async def test_failed_load_is_retried(tmp_path, model_paths):
    engine = EmbeddedEngine(tmp_path / "m.gguf", threads=1)
    with pytest.raises(SetupError, match="not a file"):
        await engine.start()
    (tmp_path / "m.gguf").write_bytes(model_paths["llama"].read_bytes())
    assert (await engine.start()).context == 4096
    await engine.close()


async def test_cancelled_starts_share_one_load(model_paths, model_handles, monkeypatch):
    _, released = block_function(monkeypatch, LatencyModel, "measure_context")
    engine = EmbeddedEngine(model_paths["llama"], threads=1)
    for _ in range(3):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.start(), 0.01)
    released.set()
    await asyncio.gather(engine.start(), engine.start())
    await engine.close()
    loaded, freed = model_handles
    assert len(loaded) == 1
    assert freed == loaded


@pytest.mark.parametrize(
    ("owner", "name", "expected_load_count"),
    [(llama, "llama_model_load_from_file", 0), (LatencyModel, "measure_context", 1)],
)
async def test_close_aborts_native_work(
    model_paths, model_handles, monkeypatch, owner, name, expected_load_count
):
    reached, released = block_function(monkeypatch, owner, name)
    cancel_operations = CancellationToken.cancel_operations

    def cancel_and_release(token):
        cancel_operations(token)
        released.set()

    monkeypatch.setattr(CancellationToken, "cancel_operations", cancel_and_release)
    engine = EmbeddedEngine(model_paths["llama"], threads=1)
    start_task = asyncio.create_task(engine.start())
    assert await asyncio.to_thread(reached.wait, 30)
    await engine.close()
    loaded, freed = model_handles
    assert len(loaded) == expected_load_count
    assert freed == loaded
    with pytest.raises(LoadCancelled):
        await start_task
    assert (await engine.start()).context == 4096
    await engine.close()


async def test_close_does_not_wait_for_a_stalled_hub(mock_hub):
    mock_hub.stalls_listing = True
    engine = EmbeddedEngine("o/m")
    start_task = asyncio.create_task(engine.start())
    assert await asyncio.to_thread(mock_hub.stall_started.wait, 30)
    await engine.close()
    with pytest.raises(SetupError, match="closed before it finished loading"):
        await start_task


def test_interpreter_exit_aborts_a_load_and_frees_the_model(model_paths):
    command = [sys.executable, "-c", EXIT_DURING_LOAD_PROGRAM, model_paths["llama"]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "freed\n"), result.stderr


async def test_close_fails_running_requests(model_paths):
    async with (
        start_engine(model_paths["llama"], context=4096) as engine,
        engine.generate_tokens(build_request([5], 4000, temperature=1)) as outputs,
    ):
        await engine.close()
        with pytest.raises(BackendError, match="shutting down"):
            async for _ in outputs:
                pass


async def test_waiting_requests_are_limited_and_cancellation_frees_capacity(
    model_paths, batch_sizes
):
    long_request = build_request([5], 4000, temperature=1)
    options = {"context": 4096, "parallel": 1, "limits": Limits(waiting_requests=2)}
    async with start_engine(model_paths["llama"], **options) as engine:
        async with AsyncExitStack() as stack:
            for _ in range(3):
                await stack.enter_async_context(engine.generate_tokens(long_request))
            with pytest.raises(BackendError, match="2 requests are already waiting") as error:
                await collect_outputs(engine, long_request)
        assert error.value.status == 429
        assert error.value.retry_after
        outputs = await collect_outputs(engine, build_request([6], 2))
    assert outputs[-1].finish_reason == "length"
    assert len(batch_sizes) < 4000


async def test_prompt_that_fills_the_context_is_rejected(model_paths):
    async with start_engine(model_paths["llama"], context=512) as engine:
        with pytest.raises(ContextOverflow):
            await collect_outputs(engine, build_request([5] * 512, 1))


async def test_unread_stream_does_not_block_other_requests(model_paths):
    engine: EmbeddedEngine
    async with (
        start_engine(model_paths["llama"], parallel=1) as engine,
        engine.generate_tokens(build_request([5], 100)) as unread_outputs,
    ):
        await run_request(engine, [6], 5)
        assert sum([output.token_count async for output in unread_outputs]) == 100
