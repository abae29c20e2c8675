"""Fixtures that run the server in front of the mock upstream."""

import json

import pytest

from callwright.server.observability import log
from tests.support.server import run_server_thread


@pytest.fixture
def start_server(upstream):
    """A context manager that serves the model "m". Keywords are tables of callwright.toml."""

    def start_server(api="chat", **tables):
        return run_server_thread(
            models={"m": {"upstream": upstream.url, "upstream_api": api}}, **tables
        )

    return start_server


@pytest.fixture
def server(start_server):
    with start_server() as server:
        yield server


@pytest.fixture
def store_path(tmp_path):
    """A database path whose parent directory does not exist yet."""
    return tmp_path / "state" / "responses.db"


@pytest.fixture
def read_log(capfd, tmp_path_factory):
    """A function that returns all log entries so far, and checks that nothing else was printed.

    The log goes to a file, because `capfd` loses a line that another thread writes during a read.
    """
    log_path = tmp_path_factory.mktemp("log") / "entries.jsonl"

    def read_log():
        assert capfd.readouterr().err == ""
        return [json.loads(line) for line in log_path.read_bytes().splitlines()]

    with log_path.open("ab") as log_file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "_STDERR_DESCRIPTOR", log_file.fileno())
        yield read_log
