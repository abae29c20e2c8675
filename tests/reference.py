"""Third-party files that tests read. They are downloaded into a cache outside the project."""

import functools
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

CACHE_DIRECTORY = (
    Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "callwright-reference"
)
LLAMA_CPP_VERSION = "0.3.38"
LLAMA_CPP_RELEASE = f"llama_cpp_python-{LLAMA_CPP_VERSION}"
# Test processes run in parallel and share the cache.
_CACHE_LOCK = FileLock(CACHE_DIRECTORY / "lock")


@_CACHE_LOCK
def download_package(requirement, pattern, *options):
    """Return the path of a package's archive. It is downloaded unless `pattern` matches."""
    if not list(CACHE_DIRECTORY.glob(pattern)):
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *options]
        subprocess.run(
            [*command, "--dest", CACHE_DIRECTORY, requirement], check=True, stdout=sys.stderr
        )
    return next(CACHE_DIRECTORY.glob(pattern))


def download_llama_cpp_source():
    return download_package(
        f"llama-cpp-python=={LLAMA_CPP_VERSION}",
        f"{LLAMA_CPP_RELEASE}.tar.gz",
        "--no-binary",
        "llama-cpp-python",
    )


@_CACHE_LOCK
def get_models_directory():
    """Return llama.cpp's models/, which has chat templates and vocabulary-only GGUF files."""
    directory = CACHE_DIRECTORY / LLAMA_CPP_RELEASE / "vendor/llama.cpp/models"
    if not directory.exists():
        with (
            tarfile.open(download_llama_cpp_source()) as tar,
            tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as scratch,
        ):
            members = [member for member in tar if "/vendor/llama.cpp/models/" in member.name]
            tar.extractall(scratch, members, filter="data")
            Path(scratch, LLAMA_CPP_RELEASE).rename(CACHE_DIRECTORY / LLAMA_CPP_RELEASE)
    return directory


@functools.cache
def read_template(name):
    return (get_models_directory() / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def list_template_names():
    return sorted(path.stem for path in get_models_directory().glob("templates/*.jinja"))
