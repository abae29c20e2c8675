"""The package as a user gets it: installed into a new environment, and run outside the checkout."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import ServerClient

pytestmark = pytest.mark.extended

ROOT = Path(__file__).parent.parent
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = {"type": "object", "properties": {"limit": {"enum": [3]}}, "required": ["limit"]}
REQUEST = {
    "model": "any",
    "messages": [{"role": "user", "content": "Read three lines."}],
    "tools": [{"type": "function", "function": {"name": "tool_0", "parameters": PARAMETERS}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}


@contextlib.contextmanager
def run_installed_server(directory, *options):
    command = [directory / "venv/bin/callwright", "serve", "--port", "0", *options]
    environment = os.environ | {"PYTHONPATH": "", "XDG_STATE_HOME": str(directory)}
    with subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            matches = (re.search(r"127\.0\.0\.1:(\d+)", line) for line in process.stdout)
            address = next(match for match in matches if match)
            yield ServerClient(int(address[1]))
        finally:
            process.terminate()


def request_limit_argument(server):
    response = server.post("/v1/chat/completions", REQUEST).json
    (call,) = response["choices"][0]["message"]["tool_calls"]
    return json.loads(call["function"]["arguments"])["limit"]


@pytest.mark.parametrize("version", ["3.12", "3.15"])
def test_installed_package_serves_a_call(version, tmp_path, upstream):
    python = sys.executable if version == "3.15" else os.environ["CALLWRIGHT_PEERS_PYTHON"]
    subprocess.run([python, "-m", "venv", tmp_path / "venv"], check=True)
    assert (tmp_path / f"venv/lib/python{version}").exists()

    def run_pip(*arguments):
        command = [tmp_path / "venv/bin/python", "-m", "pip", "--quiet", *arguments]
        subprocess.run(command, cwd=tmp_path, check=True)

    run_pip("wheel", "--no-deps", ROOT)
    sources = [next(tmp_path.glob("callwright-*.whl")).as_uri(), f"git+file://localhost{ROOT}"]
    for extra in ("", "[local]"):
        for source in sources:
            wheels = os.environ["CALLWRIGHT_WHEELS"]
            run_pip(
                "install", "--no-compile", "--find-links", wheels, f"callwright{extra} @ {source}"
            )
            assert any(tmp_path.glob("venv/lib/*/site-packages/numpy")) == bool(extra)
            backend = ["--model", SMALL_MODEL] if extra else ["--upstream", upstream.url]
            with run_installed_server(tmp_path, *backend) as server:
                assert request_limit_argument(server) == 3
            run_pip("uninstall", "--yes", "callwright")
