"""Send valid and invalid traffic on loopback, and fail if memory, a socket or a task leaks.

python -m bench.gateway.soak [SECONDS=600] [REQUESTS_PER_SECOND=15]
"""

import collections
import contextlib
import json
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.background import wait_until
from tests.support.request_bodies import PATHS, REQUIRED_TOOL_CHOICES, SCHEMA, build_request_body
from tests.support.server import ServerClient, run_server_process
from tests.support.upstream import MockUpstream, run_mock_upstream

MAX_GROWTH_MB = 1  # Over the second half of the run.
MEMORY_SAMPLE_COUNT = 10
UPSTREAM_SCRIPTS = [
    {},
    {"reasoning": True, "text": "Looking.", "delta_count": 8, "event_interval": 0.001},
    {"calls": [], "text": "No call."},
    {"calls": [["no_such_tool", "{}"]]},
    {"disconnect": "clean", "delta_count": 8},
    {"disconnect": "abort", "delta_count": 8},
    {"raw": b"data: {garbage\n\n\xff"},
    {"raw": b'{"error": {"message": "Busy."}}', "status": 429},
]
STALLING_SCRIPTS = [{"delay": 30}, {"stall": True}]


def build_random_body(generator, dialect, unique_name, response_ids):
    model = generator.choice(list(PATHS))
    body = build_request_body(dialect, model, turns=generator.choice([0, 0, 0, 2, 30]))
    body |= {
        "stream": generator.random() < 0.6,
        "tool_choice": REQUIRED_TOOL_CHOICES[dialect],
        unique_name: 1,
    }
    # Every request has a new schema, which reveals an unbounded cache. The schemas are large
    # enough to fill the bounded caches within 4,000 requests.
    tool = body["tools"][0].get("function", body["tools"][0])
    schema_field = "input_schema" if dialect == "messages" else "parameters"
    tool |= {"strict": True, schema_field: SCHEMA | {"description": unique_name * 500}}
    if dialect == "responses":
        body |= {"store": True, "previous_response_id": generator.choice([None, *response_ids])}
    return body


def send_random_request(server: ServerClient, upstream: MockUpstream, generator, response_ids):
    """Return the HTTP status, or a label if the client did not wait for a response."""
    dialect = generator.choice(list(PATHS))
    unique_name = f"x{generator.getrandbits(40):x}"
    body = build_random_body(generator, dialect, unique_name, response_ids)
    path = PATHS[dialect]
    random_value = generator.random()
    upstream.set_response(**generator.choice(UPSTREAM_SCRIPTS))
    if random_value < 0.15:
        upstream.set_response(**generator.choice(STALLING_SCRIPTS))
        with server.open_connection(server.serialize_request(path, body)):
            time.sleep(0.01)
        return "disconnected"
    if random_value < 0.2:
        raw_request = server.serialize_request(path, body)
        malformed_requests = [raw_request[:-20], raw_request[:20], generator.randbytes(200)]
        server.open_connection(generator.choice(malformed_requests)).close()
        return "malformed HTTP"
    if random_value < 0.3:
        truncated_json = json.dumps(body)[:-1].encode()
        return server.post(generator.choice([path, f"/{unique_name}"]), truncated_json).status
    response = server.post(path, body)
    if match := re.search(r"resp_\w+", response.text):
        response_ids.append(match[0])
    return response.status


def send_traffic(
    server: ServerClient, upstream: MockUpstream, duration_seconds, requests_per_second
):
    """Return the server's resident memory in MB, sampled at equal intervals."""
    process = psutil.Process(server.process.pid)
    generator = random.Random(0)
    outcomes = collections.Counter()
    response_ids = collections.deque(maxlen=2)
    rss_samples = []
    start_time = time.monotonic()
    for sample_number in range(1, MEMORY_SAMPLE_COUNT + 1):
        sample_seconds = duration_seconds * sample_number / MEMORY_SAMPLE_COUNT
        while (elapsed := time.monotonic() - start_time) < sample_seconds:
            time.sleep(max(0, outcomes.total() / requests_per_second - elapsed))
            outcomes[send_random_request(server, upstream, generator, response_ids)] += 1
        rss_mb = process.memory_info().rss / 2**20
        rss_samples.append(rss_mb)
        print(f"{elapsed:4.0f} s {rss_mb:5.1f} MB {process.num_fds()} descriptors", flush=True)
    print(outcomes.total(), "requests:", dict(outcomes))
    return rss_samples


def assert_no_leaks(server: ServerClient, upstream: MockUpstream, rss_samples):
    process = psutil.Process(server.process.pid)
    wait_until(lambda: len(process.net_connections()) == 1, 15)  # Only the listener remains.
    metrics = server.get("/metrics").text
    in_flight_count = float(re.search(r"^callwright_requests_in_flight (.*)", metrics, re.M)[1])
    assert in_flight_count == 1, "a handler other than that of /metrics is still running"
    assert upstream.active_count == 0, "an upstream request is still open"
    assert not re.search(r'"bug"|Traceback|Task was', server.output()), "the log has an exception"
    growth_mb = rss_samples[-1] - rss_samples[MEMORY_SAMPLE_COUNT // 2 - 1]
    assert growth_mb < MAX_GROWTH_MB, f"memory grew by {growth_mb:.1f} MB in the second half"


def run_benchmark(duration_seconds=600, requests_per_second=15):
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(run_mock_upstream())
        config_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "callwright.toml")
        model_tables = "".join(
            f"[models.{api}]\nupstream = '{upstream.url}'\nupstream_api = '{api}'\n"
            for api in PATHS
        )
        config_path.write_text(f"store.bytes = {8 << 20}\n{model_tables}")
        server = stack.enter_context(run_server_process("--config", config_path))
        rss_samples = send_traffic(server, upstream, duration_seconds, requests_per_second)
        assert_no_leaks(server, upstream, rss_samples)
        print("No socket, handler or upstream request leaked.")


if __name__ == "__main__":
    run_benchmark(*map(float, sys.argv[1:]))
