"""`callwright serve` as a process: options, the banner, signals and workers."""

import concurrent.futures
import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from callwright.cli import app
from callwright.errors import SetupError
from callwright.server.listener import open_listener
from tests.support.background import HOST, create_listener, wait_until
from tests.support.request_bodies import CHAT_PATH, RESPONSES_PATH, build_request_body
from tests.support.server import CALLWRIGHT_COMMAND, build_environment, run_server_process

# `callwright serve` with a back end whose start never finishes.
SLOW_SERVER = """
import asyncio, os
from callwright.backends.hosted import HostedBackend
from callwright.cli import main

async def start(self):
    os.write(1, b"starting\\n")
    await asyncio.Event().wait()

async def close(self):
    await asyncio.sleep(float(os.environ["CLOSE_SECONDS"]))
    os.write(1, b"closed\\n")

HostedBackend.start, HostedBackend.close = start, close
main()
"""


@pytest.fixture
def default_sighup_handler():
    """Under `nohup`, a subprocess would otherwise inherit SIGHUP as ignored."""
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous_handler)


def is_port_closed(server):
    with socket.socket() as sock:
        return sock.connect_ex((HOST, server.port)) != 0


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def start_slow_server(directory, worker_count=1, close_seconds=0.01):
    with socket.create_server((HOST, 0)) as sock:
        port = sock.getsockname()[1]
    options = f"serve --upstream http://{HOST}:{port} --port {port} --workers {worker_count}"
    command = [sys.executable, "-c", SLOW_SERVER, *options.split()]
    env = build_environment(directory, {"CLOSE_SECONDS": str(close_seconds)})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        try:
            for _ in range(worker_count):
                assert process.stdout.readline() == "starting\n"
            yield process, port
        finally:
            process.kill()


def test_banner_curl_command_works(upstream):
    upstream.set_response(calls=[["get_weather", '{"city":"Oslo"}']])
    keys = {"CALLWRIGHT_API_KEY": "client-key", "CALLWRIGHT_UPSTREAM_KEY": "upstream-key"}
    with run_server_process("--upstream", upstream.url, "--model", "it's mine", env=keys) as server:
        banner = server.output()
        command = ["sh", "-c", banner.partition("Try it:")[2]]
        response = subprocess.run(command, env=os.environ | keys, capture_output=True, check=True)
        mapped_paths = {
            mapping.path for mapping in psutil.Process(server.process.pid).memory_maps()
        }
    call = json.loads(response.stdout)["choices"][0]["message"]["tool_calls"][0]
    assert call["function"] == {"name": "get_weather", "arguments": '{"city":"Oslo"}'}
    assert upstream.last_request.headers["authorization"] == "Bearer upstream-key"
    assert upstream.last_request.body["model"] == "it's mine"
    assert "-key" not in banner
    assert not [path for path in mapped_paths if "/numpy" in path or "/llama_cpp" in path]


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("--host 0.0.0.0", "Set CALLWRIGHT_API_KEY"),
        ("--port 70000", "`port`: Expected `int` <= 65535"),
        ("--workers 2", "`workers` is for engines and upstreams"),
        ("--upstream nowhere", "`upstream` must be a URL"),
        ("--upstream http://127.0.0.1:1 --threads 2", "`threads` does not apply"),
        ("--upstream http://127.0.0.1:1 --trace /dev/null/x --port 0", "Cannot write traces"),
        (
            "--engine http://127.0.0.1:1 --template absent.jinja --port 0",
            "Cannot read absent.jinja",
        ),
        ("--config absent.toml", "Cannot read absent.toml"),
        ("--config absent.toml --no-constrain-auto", "`constrain_auto` belongs in the file"),
    ],
)
def test_invalid_options_are_rejected(options, expected_text, monkeypatch):
    monkeypatch.delenv("CALLWRIGHT_API_KEY", raising=False)
    error = CliRunner().invoke(app, ["serve", *options.split()]).exception
    assert isinstance(error, SetupError)
    assert expected_text in error.message


def test_port_in_use_is_reported():
    with create_listener() as occupied_socket, pytest.raises(SetupError, match="already in use"):
        open_listener(HOST, occupied_socket.getsockname()[1], has_api_key=False)


def test_worker_startup_failure_prints_one_line(tmp_path):
    config = tmp_path / "callwright.toml"
    config.write_text("[models.a]\nupstream = 'http://127.0.0.1:1'\nkey_env = 'ABSENT_KEY'")
    command = [*CALLWRIGHT_COMMAND, "serve", "--config", config, "--port", "0", "--workers", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stdout == ""
    assert result.stderr == "callwright: `key_env` names ABSENT_KEY, which is not set.\n"


@pytest.mark.usefixtures("default_sighup_handler")
@pytest.mark.parametrize(("stop_signal", "workers"), [(signal.SIGHUP, 1), (signal.SIGTERM, 2)])
def test_stop_signal_drains_and_sigint_aborts_requests(upstream, stop_signal, workers):
    with (
        run_server_process("--upstream", upstream.url, "--workers", workers) as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        upstream.set_response(stall=True, delta_count=10)
        stalled_request = pool.submit(
            server.post, CHAT_PATH, build_request_body("chat", stream=True)
        )
        wait_until(lambda: upstream.request_count)
        upstream.set_response(event_interval=0.03, delta_count=10)
        finishing_request = pool.submit(
            server.post, CHAT_PATH, build_request_body("chat", stream=True)
        )
        wait_until(lambda: upstream.request_count)
        server.process.send_signal(stop_signal)
        wait_until(lambda: is_port_closed(server))
        assert finishing_request.result().events[-1]["choices"][0]["finish_reason"] == "tool_calls"
        assert not stalled_request.done()
        server.process.send_signal(signal.SIGINT)
        assert stalled_request.result().events[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(10) == 0
        assert "Traceback" not in server.output()
        assert server.output().count(f'"event":"stopping","signal":"{stop_signal.name}"') == 1


def test_drain_timeout_aborts_requests(start_server, upstream):
    upstream.set_response(delay=30)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with start_server() as server:
            pending_request = pool.submit(server.post, CHAT_PATH, build_request_body("chat"))
            wait_until(lambda: upstream.request_count)
        assert pending_request.result().status == 503
        assert pending_request.result().headers["retry-after"] == "1"


def test_workers_share_the_store_and_the_metrics(upstream, tmp_path):
    with run_server_process(
        "--upstream", upstream.url, "--workers", 2, env={"TMPDIR": str(tmp_path)}
    ) as server:
        supervisor = psutil.Process(server.process.pid)
        first, second = supervisor.children()
        second.suspend()  # The first worker then handles the next request.
        wait_until(lambda: second.status() == psutil.STATUS_STOPPED)
        response_id = server.post(RESPONSES_PATH, build_request_body("responses", store=True)).json[
            "id"
        ]
        first.kill()
        wait_until(lambda: has_exited(first))
        second.resume()
        body = build_request_body(
            "responses", store=True, input="Go on.", previous_response_id=response_id
        )
        assert server.post(RESPONSES_PATH, body).status == 200
        wait_until(lambda: {child.pid for child in supervisor.children()} - {first.pid, second.pid})
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            responses = list(pool.map(server.post, [RESPONSES_PATH] * 40, [body] * 40))
        assert {response.status for response in responses} == {200}
        counter_pattern = r'requests_total{[^}]*route="/v1/responses",status="200"} (\S+)'
        assert re.findall(counter_pattern, server.get("/metrics").text) == ["42.0"]
        orphans = supervisor.children()
        supervisor.kill()
        wait_until(lambda: all(map(has_exited, orphans)), 30)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_full_disk_fails_only_stored_requests(upstream, tmp_path):
    with run_server_process("--upstream", upstream.url, "--trace", tmp_path) as server:
        body = build_request_body("responses", store=True)
        response_id = server.post(RESPONSES_PATH, body).json["id"]
        unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100, unlimited[1]))
        assert server.post(RESPONSES_PATH, body).json["error"]["code"] == "store_unavailable"
        # The log line and the trace are lost, but the request succeeds.
        assert server.post(CHAT_PATH, build_request_body("chat")).status == 200
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
        assert server.post(RESPONSES_PATH, body).status == 200
        assert server.get(f"{RESPONSES_PATH}/{response_id}").status == 200
    assert [path.suffix for path in tmp_path.iterdir()] == [".json", ".json"]


@pytest.mark.usefixtures("default_sighup_handler")
@pytest.mark.parametrize(
    ("stop_signal", "worker_count"), [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGHUP, 2)]
)
def test_starting_server_reserves_port_and_closes_on_signal(tmp_path, stop_signal, worker_count):
    with start_slow_server(tmp_path, worker_count) as (process, port):
        with pytest.raises(SetupError, match="already in use"):
            open_listener(HOST, port, has_api_key=False)
        process.send_signal(stop_signal)
        output, errors = process.communicate(timeout=30)
    assert process.returncode == 128 + stop_signal
    assert output == "closed\n" * worker_count
    assert json.loads(errors)["signal"] == stop_signal.name


def test_second_interrupt_does_not_wait_for_close(tmp_path):
    with start_slow_server(tmp_path, close_seconds=60) as (process, _):
        process.send_signal(signal.SIGINT)
        assert "stopping" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(4) == 130
