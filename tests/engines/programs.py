"""Runs real engines on loopback, with the small model. .ci/llama-server installs them."""

import contextlib
import os
import subprocess
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from tests.engines.mock_engines import CONTEXT_LENGTH, SMALL_MODEL
from tests.support.background import HOST, create_listener, wait_until


def prepare_small_gguf():
    from callwright.backends.embedded.models import prepare

    return prepare(SMALL_MODEL, quantization="Q8_0")  # conda-forge's builds are slow at Q4_0.


def find_free_port():
    with create_listener() as listening_socket:
        return listening_socket.getsockname()[1]


@contextlib.contextmanager
def _run_program(command, ready_url, env=None):
    def is_ready():
        assert process.poll() is None, Path(log.name).read_text(errors="replace")
        try:
            with urllib.request.urlopen(ready_url, timeout=5):
                return True
        except urllib.error.HTTPError as error:  # It responds with 503 while loading.
            error.close()
        except OSError:
            pass
        return False

    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), env=env, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(is_ready, 60)
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def run_llama_server(*options, port=None, model=None):
    port = port or find_free_port()
    command = [os.environ["CALLWRIGHT_LLAMA_SERVER"], "--model", model or prepare_small_gguf()]
    command += ["--host", HOST, "--port", port, "--ctx-size", CONTEXT_LENGTH, "--parallel", 1]
    url = f"http://{HOST}:{port}"
    with _run_program([*command, "--threads", 1, *options], url + "/health"):
        yield url


@contextlib.contextmanager
def run_ollama(template):
    """Serve the small model as "small", from an empty home directory and with no download."""
    program = os.environ["CALLWRIGHT_OLLAMA"]
    address = f"{HOST}:{find_free_port()}"
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "PATH": os.defpath}
        modelfile = Path(home, "Modelfile")
        gguf_path = prepare_small_gguf()
        modelfile.write_text(f'FROM {gguf_path}\nPARAMETER num_thread 1\nTEMPLATE """{template}"""')
        with _run_program([program, "serve"], f"http://{address}/api/version", env):
            command = [program, "create", "small", "--file", modelfile]
            subprocess.run(command, env=env, check=True, capture_output=True)
            yield f"http://{address}"
