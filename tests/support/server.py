"""The real server on a free loopback port, in a subprocess or on a thread, and a client for it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from callwright.config import Config, build_model, parse_model_settings
from callwright.model import Model
from callwright.server.app import App, create_store
from tests.support.background import HOST, create_listener, run_in_background, wait_until

CALLWRIGHT_COMMAND = [sys.executable, "-c", "from callwright.cli import main; main()"]
JSON_HEADERS = {"content-type": "application/json"}


class BufferedResponse(msgspec.Struct):
    """A complete HTTP response."""

    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        """The decoded data of each server-sent event."""
        data_lines = [line for line in self.text.split("\n") if line.startswith("data: ")]
        payloads = [line.removeprefix("data: ") for line in data_lines]
        return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


class ServerClient:
    """A client of a running server. OpenAI's SDK needs `url + "/v1"`, and Anthropic's `url`."""

    def __init__(self, port, headers=None):
        self.port = port
        self.url = f"http://{HOST}:{port}"
        self.headers = JSON_HEADERS | (headers or {})
        # These are set only for a server that runs as a subprocess.
        self.process = None
        self.output = None  # A function that returns the text that the process has printed.

    def send_request(self, method, path, body=None, headers=None):
        """`body` is a JSON value, bytes, or an iterator of chunks."""
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection = http.client.HTTPConnection(HOST, self.port, timeout=300)
        with contextlib.closing(connection):
            connection.request(method, path, data, self.headers | (headers or {}))
            response = connection.getresponse()
            return BufferedResponse(response.status, response.headers, response.read().decode())

    def get(self, path, headers=None):
        return self.send_request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.send_request("POST", path, body, headers)

    def serialize_request(self, path, body):
        """Return the bytes of a POST request."""
        data = json.dumps(body).encode()
        headers = {"host": HOST, **self.headers, "content-length": len(data)}
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {path} HTTP/1.1\r\n{header_lines}\r\n".encode() + data

    def open_connection(self, data):
        """Connect and send `data`. The caller reads from the returned socket and closes it."""
        sock = socket.create_connection((HOST, self.port), timeout=30)
        sock.sendall(data)
        return sock


def build_environment(state_directory, overrides=None):
    """Return this process's environment, without its API keys or its stored responses."""
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_KEY")}
    return inherited | {"XDG_STATE_HOME": str(state_directory)} | (overrides or {})


@contextlib.contextmanager
def run_server_process(*options, env=None, timeout_seconds=600):
    """Run `callwright serve OPTIONS`, and yield a client once it has printed its banner.

    The client also has the `process`, and a function that returns its output so far.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        Path(directory, "output").open("wb") as output_file,
    ):
        command = [*CALLWRIGHT_COMMAND, "serve", "--port", "0", *map(str, options)]
        process = subprocess.Popen(
            command, env=build_environment(directory, env), stdout=output_file, stderr=output_file
        )

        def read_output():
            return Path(output_file.name).read_text(encoding="utf-8")

        def find_port():
            assert process.poll() is None, read_output()
            match = re.search(r"serving on http://\S+:(\d+)\s", read_output())
            return match and int(match[1])

        try:
            server = ServerClient(wait_until(find_port, timeout_seconds))
            server.process = process
            server.output = read_output
            yield server
        finally:
            process.terminate()
            try:
                process.wait(10)
            finally:
                process.kill()


@contextlib.contextmanager
def run_server_thread(backend=None, *, key=None, models=None, **tables):
    """Run the server on a thread, which starts faster than a subprocess, and yield a client.

    Pass either a `backend` that is not yet started, or `models`. `models` and `tables` are the
    tables of callwright.toml. The client also has the server's event `loop`.
    """
    with tempfile.TemporaryDirectory() as directory, create_listener() as sock:
        tables["store"] = {"path": f"{directory}/responses.db"} | tables.get("store", {})
        tables["server"] = {"drain_seconds": 0.05} | tables.get("server", {})
        config = msgspec.convert(tables, Config)
        named_models = {}
        for name, table in (models or {}).items():
            config.models[name] = parse_model_settings(table, name)
            named_models[name] = build_model(config.models[name], config.limits)
        app = App(config, named_models or {"": Model(backend)}, create_store(config, key), key)
        server = ServerClient(sock.getsockname()[1])
        with run_in_background(app.serve_socket(sock)) as server.loop:
            yield server
