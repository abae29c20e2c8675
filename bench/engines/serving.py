"""Run a `callwright serve` process in front of a mock engine, and time its first token."""

import contextlib
import json
import re
import tempfile
import time
from pathlib import Path

from tests import reference
from tests.engines.mock_engines import MockEngine, ScriptedModel, write_model_directory
from tests.prompt.conversations import extract_special_tokens
from tests.support.request_bodies import PATHS, build_request_body
from tests.support.server import ServerClient, run_server_process


@contextlib.contextmanager
def start_callwright(engine_class: type[MockEngine], template_name="Qwen-Qwen3-0.6B"):
    """Yield a mock engine of `engine_class`, and the server in front of it."""
    template = reference.read_template(template_name)
    added_tokens = [token for token in extract_special_tokens(template) if "|im_" not in token]
    with tempfile.TemporaryDirectory() as directory:
        model_directory = write_model_directory(Path(directory), template, added_tokens)
        engine: MockEngine = engine_class(ScriptedModel(["Hello"]), model_directory)
        engine.context = 1 << 20
        with engine.run_server(), run_server_process("--engine", engine.url) as server:
            yield engine, server


def build_unique_body(dialect, size, unique_text):
    """Build a request of `size` with `unique_text` in its messages and tools, to miss caches."""
    text = json.dumps(build_request_body(dialect, **size))
    return json.loads(re.sub("Read the|Path of", rf"\g<0> {unique_text}", text))


def measure_first_token_ms(engine: MockEngine, server: ServerClient, dialect, body):
    """Return the time from sending `body` to the first token, minus the time inside `engine`."""
    raw_request = server.serialize_request(PATHS[dialect], body | {"stream": True})
    engine.processing_seconds = 0
    start_time = time.perf_counter()
    with server.open_connection(raw_request) as connection:
        received = b""
        while b"Hello" not in received:
            chunk = connection.recv(1 << 16)
            received += chunk
            assert chunk and b" 200 " in received, received
        elapsed_seconds = time.perf_counter() - start_time - engine.processing_seconds
    engine.requests.clear()  # The recorded requests would otherwise accumulate in memory.
    return elapsed_seconds * 1e3
