"""Measure the latency of each of the server's features, for small and large requests.

    python -m bench.gateway.features

Requests are sent one at a time on a keep-alive connection, and the upstream is a mock on loopback.
The figures are medians.
"""

import contextlib
import http.client
import json
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.background import HOST
from tests.support.request_bodies import PATHS, SIZES, build_filler_text, build_request_body
from tests.support.server import JSON_HEADERS, run_server_process
from tests.support.upstream import run_mock_upstream

REQUEST_SIZES = {
    "2 KB": SIZES["2k"],
    "100 KB": SIZES["100k"],
    "1 MB": SIZES["100k"] | {"turns": 380},
    "10 MB": SIZES["100k"] | {"turns": 4000},
}
TOKEN_COUNT_PATHS = {
    "responses": "/v1/responses/input_tokens",
    "messages": "/v1/messages/count_tokens",
}
REPORTED_CHAIN_LENGTHS = (10, 100, 1000)


def measure_request(connection, method, path, data=None):
    """Return the latency in milliseconds and the response body."""
    start_time = time.perf_counter()
    connection.request(method, path, data, JSON_HEADERS)
    response = connection.getresponse()
    response_body = response.read()
    assert response.status == 200, response_body
    return (time.perf_counter() - start_time) * 1000, response_body


def measure_median_ms(connection, method, path, body=None):
    data = json.dumps(body).encode() if body else None
    repeat_count = 5 if data and len(data) > 500_000 else 41
    latencies = [measure_request(connection, method, path, data)[0] for _ in range(repeat_count)]
    return statistics.median(latencies)


def iter_features():
    """Yield each feature's label, dialect, URL path and extra request fields."""
    for dialect, path in PATHS.items():
        yield f"{dialect}, non-streaming", dialect, path, {"stream": False}
        yield f"{dialect}, streaming", dialect, path, {"stream": True}
    yield "responses, stored", "responses", PATHS["responses"], {"store": True}
    for dialect, path in TOKEN_COUNT_PATHS.items():
        yield f"{dialect}, token count", dialect, path, {}


def report_latency_by_size(connection):
    print(f"| Request | {' | '.join(REQUEST_SIZES)} |")
    print("|---" * (1 + len(REQUEST_SIZES)) + "|")
    for label, dialect, path, fields in iter_features():
        cells = []
        for size in REQUEST_SIZES.values():
            body = build_request_body(dialect, **size, **fields)
            cells.append(f"{measure_median_ms(connection, 'POST', path, body):.1f} ms")
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def report_response_chain(connection, state_directory):
    """Chain stored responses, where each turn sends a 2.5 KB result for the previous call."""
    body = build_request_body("responses", store=True)
    latencies = []
    for turn_number in range(1, REPORTED_CHAIN_LENGTHS[-1] + 1):
        data = json.dumps(body).encode()
        latency_ms, response_body = measure_request(connection, "POST", PATHS["responses"], data)
        latencies.append(latency_ms)
        response = json.loads(response_body)
        tool_result = {
            "type": "function_call_output",
            "call_id": response["output"][0]["call_id"],
            "output": build_filler_text(2500),
        }
        body |= {"input": [tool_result], "previous_response_id": response["id"]}
        if turn_number in REPORTED_CHAIN_LENGTHS:
            store_files = state_directory.rglob("responses.db*")
            store_mb = sum(path.stat().st_size for path in store_files) / 2**20
            median_ms = statistics.median(latencies[-9:])
            print(f"Turn {turn_number} of a chain: {median_ms:.1f} ms, {store_mb:.1f} MB")
    retrieval_ms = measure_median_ms(connection, "GET", f"/v1/responses/{response['id']}")
    print(f"Retrieving its last response: {retrieval_ms:.1f} ms")


def run_benchmark():
    with (
        run_mock_upstream() as upstream,
        tempfile.TemporaryDirectory() as state_directory,
        run_server_process(
            "--upstream", upstream.url, env={"XDG_STATE_HOME": state_directory}
        ) as server,
        contextlib.closing(http.client.HTTPConnection(HOST, server.port)) as connection,
    ):
        report_response_chain(connection, Path(state_directory))
        report_latency_by_size(connection)
        for path in ("/health", "/metrics"):
            print(f"{path}: {measure_median_ms(connection, 'GET', path):.1f} ms")


if __name__ == "__main__":
    run_benchmark()
