"""Requests to the Hugging Face hub, against a mock server."""

import pytest
from huggingface_hub import constants

from callwright import hub
from tests.backends.embedded.mock_hub import run_mock_hub


@pytest.fixture
def mock_hub(tmp_path):
    with run_mock_hub(tmp_path) as server:
        yield server


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((200, {}, b"<html>Log in</html>"), "not the hub's JSON"),
        ((200, {}, b"{}"), "not the hub's JSON"),
        ((403, {"x-error-code": "GatedRepo"}, b""), "gated. Accept its licence at http.*/o/m"),
        ((404, {"x-error-code": "RepoNotFound"}, b""), "no such repository.*HF_TOKEN"),
    ],
)
def test_error_names_its_cause(mock_hub, response, message):
    mock_hub.fixed_response = response
    with pytest.raises(hub.HubError, match=message):
        hub.list_files("o/m")


def test_listing_times_out(mock_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    mock_hub.stalls_listing = True
    with pytest.raises(hub.HubError, match=r"timed out \(HF_HUB_ETAG_TIMEOUT=0\.05"):
        hub.list_files("o/m")


def test_timeouts_that_overflow_the_http_client_are_capped(mock_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1_500_000_000)
    mock_hub.files = {"config.json": b"{}"}
    snapshot = hub.download_snapshot("o/m", ["config.json"])
    assert (snapshot / "config.json").read_bytes() == b"{}"


@pytest.mark.parametrize("status", [401, 500])
def test_cached_snapshot_is_used_when_the_listing_fails(mock_hub, status):
    mock_hub.files = {"a/tool_use.jinja": b"template", "config.json": b"{}", "other": b""}
    filenames = ["a/tool_use.jinja", "config.json", "absent.json"]
    snapshot = hub.download_snapshot("o/m", filenames)
    assert {path.name for path in snapshot.iterdir()} == {"a", "config.json"}
    mock_hub.fixed_response = status, {}, b""
    assert hub.download_snapshot("o/m", filenames) == snapshot


def test_exception_from_the_progress_callback_aborts_a_download(mock_hub):
    def abort_download():
        raise RuntimeError("aborted")

    mock_hub.files = {"m.gguf": b"GGUF"}
    with pytest.raises(RuntimeError, match="aborted"):
        hub.download_file("o/m", "m.gguf", abort_download)
    assert not list(hub.find_cached_snapshot("o/m").iterdir())
