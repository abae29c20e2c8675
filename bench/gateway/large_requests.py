"""Measure the cost of one large request, and how it delays concurrent small requests and a stream.

    python -m bench.gateway.large_requests [FILTER ...]

Each case runs on a new server. Filters select the cases whose name or route contains one of them.
SCALE=0.1 sends a tenth of each body, and SCALE=20 exceeds the limits. Linux only.
"""

import concurrent.futures
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from bench.process_stats import get_peak_rss_mb
from tests.engines.mock_engines import MockVllm, ScriptedModel
from tests.support import large_requests
from tests.support.request_bodies import PATHS, build_request_body
from tests.support.server import ServerClient, run_server_process
from tests.support.upstream import run_mock_upstream

SCALE = float(os.environ.get("SCALE", "1"))
INTERVAL_SECONDS = 0.005  # Between small requests, and between the events of the stream.
LIMIT_NAME = re.compile(r"json_values|schema_steps|pattern_bytes|\w+_seconds|context")
COLUMNS = (
    "Body",
    "Route",
    "Size",
    "Status",
    "Time",
    "Small request, median",
    "Small request, maximum",
    "Longest stream stall",
    "Peak memory",
)


def run_mock_backends(pipe):
    """Serve a mock upstream and a mock engine until `pipe` receives a message."""
    engine = MockVllm(ScriptedModel(["Hello"]))
    engine.context = 1 << 17
    with run_mock_upstream() as upstream, engine.run_server():
        upstream.set_response(large_requests.build_echo_response)
        pipe.send((upstream.url, engine.url))
        pipe.recv()


@contextlib.contextmanager
def start_mock_backends():
    """Yield the model settings for callwright.toml, by backend name.

    The backends run in a child process, so that parsing a large body does not delay the timers.
    """
    parent_pipe, child_pipe = multiprocessing.Pipe()
    process = multiprocessing.Process(target=run_mock_backends, args=(child_pipe,))
    process.start()
    try:
        upstream_url, engine_url = parent_pipe.recv()
        settings = {api: f"upstream = '{upstream_url}'\nupstream_api = '{api}'" for api in PATHS}
        yield settings | {"engine": f"engine = '{engine_url}'"}
    finally:
        parent_pipe.send(None)
        process.join()


def measure_small_requests(server: ServerClient, large_request):
    """Return the latencies of small requests sent until the future `large_request` is done."""
    latencies = []
    while not large_request.done():
        response, seconds = measure_post(server, PATHS["chat"], build_request_body("chat", "small"))
        assert response.status == 200
        latencies.append(seconds)
        time.sleep(INTERVAL_SECONDS)
    return latencies or [0]


def measure_longest_stall(stream_socket, large_request):
    """Return the longest interval between reads until the future `large_request` is done."""
    read_times = [time.monotonic()]
    while not large_request.done():
        assert stream_socket.recv(1 << 16)
        read_times.append(time.monotonic())
    return max((end - start for start, end in itertools.pairwise(read_times)), default=0)


def measure_post(server: ServerClient, path, body):
    start_time = time.monotonic()
    response = server.post(path, body)
    return response, time.monotonic() - start_time


def format_status(response):
    """Return the HTTP status, followed by the name of the exceeded limit for an error."""
    match = LIMIT_NAME.search(response.text)
    if response.status == 200 or match is None:
        return str(response.status)
    return f"{response.status} {match[0]}"


def measure_case(server: ServerClient, dialect, data):
    """Send the large body `data`, and return the table cells from "Size" onward."""
    # The first request warms the server up.
    server.post(PATHS[dialect], build_request_body(dialect, "large"))
    stream_request = server.serialize_request(
        PATHS["chat"], build_request_body("chat", "small", stream=True)
    )
    with (
        server.open_connection(stream_request) as stream_socket,
        concurrent.futures.ThreadPoolExecutor() as executor,
    ):
        stream_socket.recv(1 << 16)
        large_request = executor.submit(measure_post, server, PATHS[dialect], data)
        longest_stall = executor.submit(measure_longest_stall, stream_socket, large_request)
        latencies = measure_small_requests(server, large_request)
        response, large_seconds = large_request.result()
        stall_seconds = longest_stall.result()
    durations = (large_seconds, statistics.median(latencies), max(latencies), stall_seconds)
    return [
        f"{len(data) / 2**20:.1f} MB",
        format_status(response),
        *(f"{seconds * 1000:,.0f} ms" for seconds in durations),
        f"{get_peak_rss_mb(server.process.pid):.0f} MB",
    ]


def run_benchmark(filters):
    print(f"| {' | '.join(COLUMNS)} |")
    print("|---" * len(COLUMNS) + "|")
    with (
        start_mock_backends() as backend_settings,
        run_mock_upstream() as small_upstream,
        tempfile.TemporaryDirectory() as config_directory,
    ):
        long_call = ["tool_0", json.dumps({"a": "x" * 10_000})]
        small_upstream.set_response(
            delta_count=10_000, event_interval=INTERVAL_SECONDS, calls=[long_call]
        )
        config_path = Path(config_directory, "callwright.toml")
        config_prefix = f"[models.small]\nupstream = '{small_upstream.url}'\n[models.large]\n"
        for name, (dialect, build_fields, backend_names) in large_requests.CASES.items():
            for backend_name in backend_names.split():
                label = f"{name} | {dialect}:{backend_name}"
                if filters and not any(substring in label for substring in filters):
                    continue
                data = json.dumps(
                    build_request_body(dialect, "large") | build_fields(SCALE)
                ).encode()
                config_path.write_text(config_prefix + backend_settings[backend_name])
                with run_server_process("--config", config_path) as server:
                    cells = measure_case(server, dialect, data)
                print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    run_benchmark(sys.argv[1:])
