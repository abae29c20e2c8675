"""Resolves a model's name to a local GGUF file, downloading and converting it if necessary."""

import glob
import hashlib
import importlib.util
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from callwright.backends.embedded.cancellation import CancellationToken
from callwright.backends.embedded.checkpoint_files import (
    METADATA_FILES,
    WEIGHTS_PATTERN,
    list_weight_files,
)
from callwright.backends.embedded.gguf_files import (
    DEFAULT_QUANTIZATION,
    check_gguf_magic,
    select_gguf_files,
)
from callwright.errors import SetupError
from callwright.files import expand_user_path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

# Increment these when the rules change, so that cached results are computed again.
_SELECTION_VERSION = 2
_CONVERSION_VERSION = 2

_REPOSITORY_PATTERN = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<quantization>[\w./-]+))?")
_LOCK_POLL_SECONDS = 0.1
_logger = logging.getLogger(__name__)


def prepare(
    model: str | Path = DEFAULT_MODEL,
    *,
    quantization: str | None = None,
    cancellation: CancellationToken | None = None,
) -> Path:
    """Return the GGUF file for a file, a directory or a repository (`owner/name[:quantization]`).

    A model that has been prepared once is found again without network access.
    """
    path = expand_user_path(model)
    cancellation = cancellation or CancellationToken()
    try:
        if path.is_file():
            if quantization:
                raise SetupError(
                    f"`quantization` cannot change the GGUF file {path}; received {quantization!r}."
                )
            return check_gguf_magic(path)
        if path.is_dir():
            return _prepare_directory(path.resolve(), quantization, cancellation)
        match = _REPOSITORY_PATTERN.fullmatch(str(model))
        if not match or match["name"].endswith(".gguf"):
            raise SetupError(
                f"The model {str(model)!r} is not a file, a directory "
                "or the name of a hub repository (owner/name)."
            )
        quantization = match["quantization"] or quantization
        return _prepare_repository(match["name"], quantization, cancellation)
    except OSError as error:
        raise SetupError(f"Cannot prepare {model}: {error}") from error
    except KeyboardInterrupt:
        cancellation.cancel_operations()  # This stops the download thread.
        raise


def require_local_extra() -> None:
    if not all(map(importlib.util.find_spec, ("llama_cpp", "gguf"))):
        raise SetupError(
            "The embedded model needs the `local` extra: pip install 'callwright[local]'."
        )


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "callwright/models"


def _prepare_directory(
    directory: Path, quantization: str | None, cancellation: CancellationToken
) -> Path:
    # On other systems' file systems, macOS writes a hidden `._NAME` file beside each file.
    names = [file.name for file in directory.iterdir() if not file.name.startswith(".")]
    if shards := select_gguf_files(names, quantization, directory):
        return check_gguf_magic(directory / shards[0])
    weight_files = sorted(directory.glob(WEIGHTS_PATTERN))
    if not weight_files:
        raise _build_no_model_error(directory)

    # The name includes a digest of the input files, so that changing one causes a new conversion.
    input_files = [*weight_files, *(directory / name for name in METADATA_FILES)]
    file_versions = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns)
        for file in input_files
        if file.exists()
    ]
    prefix = f"{directory.name}-{_compute_digest(directory)}"
    cache_key = f"{prefix}-{_compute_digest(file_versions)}"
    output_path = _convert_if_needed(lambda: directory, cache_key, quantization, cancellation)

    pattern = _get_output_path(f"{glob.escape(prefix)}-*", quantization).name
    for conversion_path in get_cache_directory().glob(pattern):
        if conversion_path != output_path:
            conversion_path.unlink(missing_ok=True)
            _get_version_marker(conversion_path).unlink(missing_ok=True)
    return output_path


def _prepare_repository(
    repository: str, quantization: str | None, cancellation: CancellationToken
) -> Path:
    cache_key = repository.replace("/", "--")
    output_path = _get_output_path(cache_key, quantization)
    if _is_current_conversion(output_path):
        return output_path
    # A downloaded GGUF file stays in the hub's cache, and the pointer file contains its path.
    label = (quantization or "default").replace("/", "--")
    pointer_path = get_cache_directory() / f"{cache_key}-{label}.v{_SELECTION_VERSION}.path"
    if pointer_path.exists():
        gguf_path = Path(pointer_path.read_text(encoding="utf-8"))
        if gguf_path.is_file():
            return gguf_path

    from callwright import hub  # huggingface_hub is slow to import.

    def download_files(filenames: Iterable[str]) -> Path:
        """Download those of `filenames` that exist, and return the path of the first."""
        download = partial(hub.download_file, on_progress=cancellation.raise_if_cancelled)
        paths = [
            cancellation.run_detached(partial(download, repository, filename))
            for filename in filenames
            if filename in files
        ]
        return paths[0]

    def download_checkpoint() -> Path:
        from callwright.backends.embedded.conversion import read_checkpoint

        # This rejects an unsupported model before its weights are downloaded.
        read_checkpoint(download_files(METADATA_FILES).parent)
        return download_files(list_weight_files(files)).parent

    try:
        files = cancellation.run_detached(partial(hub.list_files, repository))
    except hub.HubError:
        snapshot = hub.find_cached_snapshot(repository)
        if cached_path := _prepare_offline(snapshot, cache_key, quantization, cancellation):
            return cached_path
        raise
    if shards := select_gguf_files(files, quantization, repository):
        gguf_path = check_gguf_magic(download_files(shards))
        pointer_path.parent.mkdir(parents=True, exist_ok=True)
        pointer_path.write_text(str(gguf_path), encoding="utf-8")
        return gguf_path
    if list_weight_files(files):
        return _convert_if_needed(download_checkpoint, cache_key, quantization, cancellation)
    raise _build_no_model_error(repository)


def _prepare_offline(
    snapshot: Path | None, cache_key: str, quantization: str | None, cancellation: CancellationToken
) -> Path | None:
    """Use the hub cache's `snapshot`, or else an outdated conversion. Return None for neither."""
    outdated_path = _get_output_path(cache_key, quantization)
    try:
        if snapshot and (
            path := _prepare_snapshot(snapshot, cache_key, quantization, cancellation)
        ):
            return path
    except SetupError:  # The snapshot may lack some of the checkpoint's files.
        if cancellation.is_cancelled or not outdated_path.exists():
            raise
    if not outdated_path.exists():
        return None
    _logger.warning(
        "Using %s, which an earlier version converted and which may have the wrong chat template. "
        "It will be converted again when the hub is reachable.",
        outdated_path,
    )
    return outdated_path


def _prepare_snapshot(
    snapshot: Path, cache_key: str, quantization: str | None, cancellation: CancellationToken
) -> Path | None:
    """Prepare the model from the files in the hub's cache, or return None if they lack it."""
    files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
    with suppress(SetupError):
        if shards := select_gguf_files(files, quantization, snapshot, is_partial=True):
            return check_gguf_magic(snapshot / shards[0])
    if list_weight_files(files):
        return _convert_if_needed(lambda: snapshot, cache_key, quantization, cancellation)
    return None


def _convert_if_needed(
    get_checkpoint_directory: Callable[[], Path],
    cache_key: str,
    quantization: str | None,
    cancellation: CancellationToken,
) -> Path:
    """Return the cached conversion, converting the checkpoint first if there is no current one."""
    output_path = _get_output_path(cache_key, quantization)
    if _is_current_conversion(output_path):
        return output_path
    require_local_extra()
    from callwright.backends.embedded.conversion import convert_checkpoint, get_file_type

    file_type = get_file_type(quantization or DEFAULT_QUANTIZATION)
    temporary_directory = output_path.with_suffix(".partial")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with _acquire_lock(output_path.with_suffix(".lock"), cancellation):
        if _is_current_conversion(output_path):  # Another process converted it during the wait.
            return output_path
        try:
            # A process that was killed during a conversion leaves this directory behind.
            shutil.rmtree(temporary_directory, ignore_errors=True)
            temporary_directory.mkdir()
            converted_path = convert_checkpoint(
                get_checkpoint_directory(), temporary_directory, file_type, cancellation
            )
            with converted_path.open("r+b") as file:
                os.fsync(file.fileno())
            converted_path.replace(output_path)
            _get_version_marker(output_path).touch()
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
    return output_path


@contextmanager
def _acquire_lock(path: Path, cancellation: CancellationToken) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(path, timeout=_LOCK_POLL_SECONDS)
    while not lock.is_locked:
        cancellation.raise_if_cancelled()
        with suppress(Timeout):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _get_output_path(cache_key: str, quantization: str | None) -> Path:
    label = (quantization or DEFAULT_QUANTIZATION).upper()
    return get_cache_directory() / f"{cache_key}-{label}.gguf"


def _get_version_marker(output_path: Path) -> Path:
    """The version is not in the GGUF file's name, since users keep the path that `pull` prints."""
    return output_path.with_suffix(f".v{_CONVERSION_VERSION}")


def _is_current_conversion(output_path: Path) -> bool:
    return output_path.exists() and _get_version_marker(output_path).exists()


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _build_no_model_error(source: object) -> SetupError:
    return SetupError(
        f"{source} contains neither a model's GGUF files nor {WEIGHTS_PATTERN}. "
        "Draft, imatrix and mmproj files are not models."
    )
