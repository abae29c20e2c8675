"""`prepare`: downloads, the cache of conversions, offline use and cancellation."""

import subprocess
import threading

import pytest

pytest.importorskip("llama_cpp")

from filelock import FileLock
from huggingface_hub import constants

from callwright import hub
from callwright.backends.embedded import conversion, quantization
from callwright.backends.embedded.cancellation import CancellationToken, LoadCancelled
from callwright.backends.embedded.llama_context import read_prompt_config
from callwright.backends.embedded.models import prepare
from callwright.errors import SetupError
from tests.backends.embedded.inference import SMALL_MODEL
from tests.backends.embedded.tiny_models import write_llama_checkpoint
from tests.support.server import CALLWRIGHT_COMMAND

pytestmark = pytest.mark.llama_cpp


@pytest.fixture
def outdated_conversion(mock_hub, checkpoint_directory, cache_directory):
    """The path of an earlier version's conversion of the checkpoint that `mock_hub` serves."""
    mock_hub.files = {path.name: path.read_bytes() for path in checkpoint_directory.iterdir()}
    mock_hub.files |= {"chat_template.jinja": b"corrected", "imatrix.gguf": b"GGUF"}
    cache_directory.mkdir()
    path = cache_directory / "o--m-Q4_0.gguf"
    path.write_bytes(b"GGUF outdated")
    return path


def test_only_the_requested_quantization_is_downloaded_and_only_once(mock_hub):
    mock_hub.files = {"m-Q8_0.gguf": b"GGUF8", "m-Q4_0.gguf": b"GGUF4"}
    path = prepare("o/m:q8_0")
    assert path.read_bytes() == b"GGUF8"
    assert not any("Q4_0" in request_path for request_path in mock_hub.requested_paths)
    mock_hub.requested_paths.clear()
    assert prepare("o/m", quantization="q8_0") == path
    assert not mock_hub.requested_paths


def test_draft_model_selected_by_an_earlier_version_is_replaced(
    mock_hub, cache_directory, monkeypatch
):
    mock_hub.files = {"m-draft-Q4_0.gguf": b"GGUF draft", "m-Q4_K_M.gguf": b"GGUF model"}
    draft_path = hub.download_file("o/m", "m-draft-Q4_0.gguf")
    cache_directory.mkdir()
    (cache_directory / "o--m-default.path").write_text(str(draft_path))
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="offline"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        prepare("o/m")
    assert prepare("o/m").read_bytes() == b"GGUF model"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare("o/m:Q4_K_M").read_bytes() == b"GGUF model"


@pytest.mark.parametrize("name", ["MTP-Q4_0", "m-MTP-Q4_0.gguf"])
def test_possible_draft_model_can_be_selected_by_name_offline(mock_hub, monkeypatch, name):
    mock_hub.files = {"m-MTP-Q4_0.gguf": b"GGUF"}
    path = hub.download_file("o/m", "m-MTP-Q4_0.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare(f"o/m:{name}") == path


def test_outdated_conversion_is_replaced(outdated_conversion):
    assert prepare("o/m") == outdated_conversion
    assert read_prompt_config(outdated_conversion, 256).template == "corrected"


@pytest.mark.parametrize("cached_files", [[], ["config.json", "model.safetensors"]])
def test_outdated_conversion_is_used_offline_without_a_complete_checkpoint(
    outdated_conversion, monkeypatch, caplog, cached_files
):
    for filename in cached_files:
        hub.download_file("o/m", filename)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare("o/m").read_bytes() == b"GGUF outdated"
    assert "may have the wrong chat template" in caplog.text


def test_interrupted_conversion_leaves_no_gguf_file(
    checkpoint_directory, cache_directory, monkeypatch
):
    def interrupt_conversion(_directory, output_directory, *_):
        (output_directory / "quantized").write_bytes(b"GGUF")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(conversion, "convert_checkpoint", interrupt_conversion)
        prepare(checkpoint_directory)
    assert {path.suffix for path in cache_directory.iterdir()} <= {".lock"}
    path = prepare(checkpoint_directory)
    # The completed conversion is cached, so this replacement is never called.
    monkeypatch.setattr(conversion, "convert_checkpoint", interrupt_conversion)
    assert prepare(checkpoint_directory) == path


def test_modified_checkpoint_is_converted_again(checkpoint_directory, cache_directory):
    first_path = prepare(checkpoint_directory)
    write_llama_checkpoint(checkpoint_directory, rope_theta=5000)
    second_path = prepare(checkpoint_directory)
    assert second_path != first_path
    assert list(cache_directory.glob("*.gguf")) == [second_path]


def test_cancellation_kills_the_quantization_process(
    checkpoint_directory, cache_directory, monkeypatch
):
    def cancel_on_progress(source, target, file_type, _on_progress, token):
        quantization.quantize_file(
            source, target, file_type, lambda _count: token.cancel_operations(), token
        )

    program = "import sys, time; print('[1/2]', file=sys.stderr, flush=True); time.sleep(600)"
    monkeypatch.setattr(quantization, "_CHILD_PROGRAM", program)
    monkeypatch.setattr(conversion, "quantize_file", cancel_on_progress)
    with pytest.raises(LoadCancelled):
        prepare(checkpoint_directory, cancellation=CancellationToken())
    assert {path.suffix for path in cache_directory.iterdir()} <= {".lock"}


def test_cancellation_ends_the_wait_for_another_conversion(outdated_conversion):
    cancellation = CancellationToken()
    threading.Timer(0.2, cancellation.cancel_operations).start()
    with FileLock(outdated_conversion.with_suffix(".lock")), pytest.raises(LoadCancelled):
        prepare("o/m", cancellation=cancellation)


@pytest.mark.download
def test_pull_prints_the_path_of_a_prepared_model_offline(monkeypatch):
    path = prepare(SMALL_MODEL)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = subprocess.run(
        [*CALLWRIGHT_COMMAND, "pull", SMALL_MODEL], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert result.stdout.splitlines()[-1] == str(path)


def test_pull_reports_an_unavailable_model_without_a_traceback(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = subprocess.run(
        [*CALLWRIGHT_COMMAND, "pull", "owner/absent"], capture_output=True, text=True
    )
    assert result.returncode != 0
    assert "Cannot fetch owner/absent" in result.stderr
    assert "Traceback" not in result.stderr
