"""Requests to the Hugging Face hub, each with a timeout that the HTTP client accepts."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, override

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx, tqdm  # type: ignore[attr-defined]  # Lazy exports.

from callwright.errors import SetupError

# httpcore2 raises OverflowError for a timeout above 2**31 milliseconds, about 24 days.
MAX_TIMEOUT_SECONDS = 86_400


class HubError(SetupError):
    """A request to the hub failed. The message names the repository and the cause."""


def list_files(repository: str) -> list[str]:
    """Return the path of every file in `repository`, waiting at most HF_HUB_ETAG_TIMEOUT."""
    with _wrap_hub_request(repository):
        # list_repo_files takes no timeout.
        info = huggingface_hub.model_info(repository, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return [sibling.rfilename for sibling in info.siblings or ()]


def download_file(
    repository: str, filename: str, on_progress: Callable[[], None] = lambda: None
) -> Path:
    """Return the file's path in the hub cache. An exception from `on_progress` aborts it."""

    class ProgressBar(tqdm):
        @override
        def update(self, n: float | None = 1) -> Any:
            on_progress()
            return super().update(n)

    with _wrap_hub_request(repository):
        return Path(huggingface_hub.hf_hub_download(repository, filename, tqdm_class=ProgressBar))


def download_snapshot(repository: str, filenames: Collection[str]) -> Path:
    """Download those of `filenames` that exist, and return the snapshot's directory.

    If the listing fails, return the cached snapshot.
    """
    try:
        available = [name for name in list_files(repository) if name in filenames]
    except HubError:
        if snapshot := find_cached_snapshot(repository):
            return snapshot
        raise
    if not available:
        raise HubError(f"{repository} has none of these files: {', '.join(filenames)}.")
    paths = [download_file(repository, name) for name in available]
    return paths[0].parents[available[0].count("/")]


def find_cached_snapshot(repository: str) -> Path | None:
    """Return the cached directory of the main revision, which may lack any of its files."""
    # snapshot_download(local_files_only=True) rejects a snapshot that it knows to be partial.
    directory = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    reference = directory / "refs/main"
    if not reference.is_file():
        return None
    snapshot = directory / "snapshots" / reference.read_text(encoding="utf-8").strip()
    return snapshot if snapshot.is_dir() else None


@contextmanager
def _wrap_hub_request(repository: str) -> Iterator[None]:
    """Cap the client's timeouts, and convert its exceptions to HubError."""
    # These constants store the environment variables, which override timeout arguments.
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), MAX_TIMEOUT_SECONDS))
    prefix = f"Cannot fetch {repository} from the hub"
    try:
        yield
    except errors.GatedRepoError as error:
        raise HubError(
            f"{prefix}: the repository is gated. Accept its licence at "
            f"{constants.ENDPOINT}/{repository}, and set HF_TOKEN to a token of that account."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise HubError(
            f"{prefix}: no such repository was found, and no local file or directory has that "
            "name. A private repository needs HF_TOKEN."
        ) from error
    except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError) as error:
        raise HubError(
            f"{prefix}: the response from {constants.ENDPOINT} is not the hub's JSON. "
            "A proxy or a login page may have responded instead."
        ) from error
    except httpx.TimeoutException as error:
        raise HubError(
            f"{prefix}: the request to {constants.ENDPOINT} timed out "
            f"(HF_HUB_ETAG_TIMEOUT={constants.HF_HUB_ETAG_TIMEOUT}, "
            f"HF_HUB_DOWNLOAD_TIMEOUT={constants.HF_HUB_DOWNLOAD_TIMEOUT}, in seconds)."
        ) from error
    except (httpx.HTTPError, ConnectionError, errors.LocalEntryNotFoundError) as error:
        cause = " ".join(str(error).split())
        raise HubError(f"{prefix}: {cause}") from error
