"""Fixtures for the embedded backend. Those that need the `local` extra import it when they run."""

import pytest

from callwright.backends.embedded import models
from tests.backends.embedded.mock_hub import run_mock_hub


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache of converted models."""
    monkeypatch.setattr(models, "get_cache_directory", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def checkpoint_directory(tmp_path, cache_directory):
    """A tiny Llama checkpoint that has not been converted."""
    from tests.backends.embedded.tiny_models import write_llama_checkpoint

    write_llama_checkpoint(tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


@pytest.fixture
def mock_hub(tmp_path, cache_directory):
    with run_mock_hub(tmp_path / "hub") as server:
        yield server


@pytest.fixture(scope="session")
def model_paths(tmp_path_factory):
    """The GGUF file of a tiny model, by architecture."""
    from tests.backends.embedded.tiny_models import write_gguf_model, write_llama_checkpoint

    directory = tmp_path_factory.mktemp("models")
    write_llama_checkpoint(directory / "llama")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "get_cache_directory", lambda: directory)
        paths = {"llama": models.prepare(directory / "llama", quantization="F16")}
    for architecture in ("mamba", "gemma3", "lfm2"):
        paths[architecture] = write_gguf_model(directory / architecture, architecture)
    return paths


@pytest.fixture
def batch_sizes(monkeypatch):
    """The length of each span of each forward pass.

    Latency is reported as independent of batch size, so that every draft is tried on any machine.
    """
    from callwright.backends.embedded.llama_context import LlamaContext
    from callwright.backends.embedded.speculative.latency_model import LatencyModel

    sizes = []
    run_forward_pass = LlamaContext.run_forward_pass

    def record_forward_pass(context, spans):
        sizes.append([len(span.tokens) for span in spans])
        return run_forward_pass(context, spans)

    constant_seconds = dict.fromkeys((1, 2, 4, 5, 8, 16), 0.2)
    monkeypatch.setattr(
        LatencyModel, "measure_context", lambda _: LatencyModel(constant_seconds, 0)
    )
    monkeypatch.setattr(LlamaContext, "run_forward_pass", record_forward_pass)
    return sizes


@pytest.fixture(scope="module")
def runtime(model_paths):
    """The tiny Llama's runtime, for tests that supply the logits themselves."""
    from callwright.backends.embedded.runtime import InferenceRuntime
    from tests.backends.embedded.inference import load_context

    with load_context(model_paths["llama"], context_length=4096) as context:
        runtime = InferenceRuntime(context, max_running_count=1)
        yield runtime
        runtime.close()
