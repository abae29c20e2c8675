"""Runs llama-server on a loopback port, and stores results so that a run can be resumed."""

import contextlib
import http.client
import json
import subprocess
import time
from pathlib import Path

from tests.support.background import HOST, create_listener
from tests.support.server import ServerClient


@contextlib.contextmanager
def run_llama_server(program, *options):
    with create_listener() as sock:
        server = ServerClient(sock.getsockname()[1])
    command = [program, "--host", HOST, "--port", server.port, *options]
    output = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as server.process:
        try:
            while not _is_ready(server):
                assert server.process.poll() is None, f"{command} failed"
                time.sleep(0.1)
            yield server
        finally:
            server.process.kill()


def _is_ready(server):
    with contextlib.suppress(OSError, http.client.HTTPException):
        return server.get("/health").status == 200
    return False


def read_results(path):
    lines = Path(path).read_text(encoding="utf-8").splitlines() if Path(path).exists() else []
    return list(map(json.loads, lines))


def add_result(path, **result):
    with Path(path).open("a", encoding="utf-8") as file:
        file.write(json.dumps(result) + "\n")
