"""Compare gateways: CPU time per request and per streamed event, startup time and memory.

    python -m bench.gateway.load callwright=messages:chat litellm=messages:chat smg=chat:chat

A route is CLIENT_DIALECT:UPSTREAM_API. The gateways alternate within a round, and each figure is
the median of ROUNDS rounds. The cost of an event is marginal: the cost of a stream of 200 argument
deltas, minus that of a stream of one delta, divided by 199.
"""

import asyncio
import contextlib
import json
import os
import statistics
import sys
import time
from typing import NamedTuple

import aiohttp

from bench.gateway.peers import GatewayProcess, start_gateway
from tests.support.request_bodies import PATHS, SIZES, build_request_body
from tests.support.upstream import MockUpstream, run_mock_upstream

ROUND_COUNT = int(os.environ.get("ROUNDS", "5"))
CASE_SECONDS = float(os.environ.get("CASE_SECONDS", "0.25"))
DELTA_COUNT = 200
LONG_CALL = ["tool_0", json.dumps({"path": "word" * 192 + "END", "limit": 3})]


class LoadCase(NamedTuple):
    request_size: str
    is_streaming: bool
    connection_count: int
    min_request_count: int
    delta_count: int = 1
    delta_interval_seconds: float = 0.0


SMALL_REQUEST = LoadCase("2k", False, 8, 24)
LARGE_REQUEST = LoadCase("100k", False, 8, 16)
SINGLE_DELTA_STREAM = LoadCase("2k", True, 4, 12)
BURST_STREAM = LoadCase("2k", True, 4, 1, DELTA_COUNT)
PACED_STREAM = LoadCase("2k", True, 4, 1, DELTA_COUNT, 0.003)


async def send_requests(gateway: GatewayProcess, dialect, case: LoadCase):
    """Send requests for CASE_SECONDS, and return how many were sent."""
    body = build_request_body(dialect, stream=case.is_streaming, **SIZES[case.request_size])
    data = json.dumps(body).encode()
    min_event_count = case.delta_count if case.is_streaming else 0
    end_time = time.monotonic() + CASE_SECONDS
    request_count = 0

    async def run_connection(session):
        nonlocal request_count
        while request_count < case.min_request_count or time.monotonic() < end_time:
            async with session.post(gateway.url + PATHS[dialect], data=data) as response:
                content = await response.read()
            is_complete = b"tool_0" in content and content.count(b"data:") >= min_event_count
            if response.status != 200 or not is_complete or b'"error":{' in content:
                raise RuntimeError(f"Unexpected response: {response.status} {content[:300]}")
            request_count += 1

    async with aiohttp.ClientSession(headers=gateway.headers) as session, asyncio.timeout(30):
        await asyncio.gather(*(run_connection(session) for _ in range(case.connection_count)))
    return request_count


def wait_until_idle(gateway: GatewayProcess):
    """Wait for work that the gateway defers until after its response, so that it is counted."""
    for _ in range(100):
        start_seconds = gateway.sum_cpu_seconds()
        time.sleep(0.02)
        if gateway.sum_cpu_seconds() - start_seconds < 0.001:
            return


def measure_case(gateway: GatewayProcess, upstream: MockUpstream, dialect, api, case: LoadCase):
    """Return the gateway's CPU time per request, in microseconds."""
    if case.is_streaming:
        upstream.set_response(
            calls=[LONG_CALL],
            delta_count=case.delta_count,
            event_interval=case.delta_interval_seconds,
        )
    else:
        upstream.set_response()
    start_seconds = gateway.sum_cpu_seconds()
    request_count = asyncio.run(send_requests(gateway, dialect, case))
    wait_until_idle(gateway)
    cpu_seconds = gateway.sum_cpu_seconds() - start_seconds
    if upstream.request_count != request_count or upstream.last_request.path != PATHS[api]:
        raise RuntimeError(
            f"The upstream received {upstream.request_count} requests, "
            f"the last at {upstream.last_request.path}; "
            f"expected {request_count} at {PATHS[api]}."
        )
    return cpu_seconds / request_count * 1e6


def measure_round(gateway: GatewayProcess, upstream: MockUpstream, dialect, api):
    """Return the microseconds per small request, large request, paced event and burst event."""
    cases = (SMALL_REQUEST, LARGE_REQUEST, SINGLE_DELTA_STREAM, BURST_STREAM, PACED_STREAM)
    costs = {case: measure_case(gateway, upstream, dialect, api, case) for case in cases}
    event_costs = [
        (costs[case] - costs[SINGLE_DELTA_STREAM]) / (DELTA_COUNT - 1)
        for case in (PACED_STREAM, BURST_STREAM)
    ]
    return [costs[SMALL_REQUEST], costs[LARGE_REQUEST], *event_costs]


def iter_routes(arguments):
    """Yield the gateway name, client dialect and upstream API of each route in `arguments`."""
    for argument in arguments:
        name, _, routes = argument.partition("=")
        for route in routes.split(","):
            dialect, api = route.split(":")
            yield name, dialect, api


def format_microseconds(value):
    return f"{value:,.0f} µs" if value > 100 else f"{value:.1f} µs"


def run_benchmark(arguments):
    gateways = {}
    rounds_by_route = {route: [] for route in iter_routes(arguments)}
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(run_mock_upstream())
        for name, dialect, api in rounds_by_route:
            if (name, api) not in gateways:
                upstream.set_response()
                gateways[name, api] = stack.enter_context(start_gateway(name, upstream.url, api))
            measure_round(gateways[name, api], upstream, dialect, api)  # This is a warm-up round.
        for _ in range(ROUND_COUNT):
            for (name, dialect, api), rounds in rounds_by_route.items():
                rounds.append(measure_round(gateways[name, api], upstream, dialect, api))
    print("| Gateway | Route | 2 KB | 100 KB | Paced event | Burst event | Idle memory | Startup |")
    print("|---" * 8 + "|")
    for (name, dialect, api), rounds in rounds_by_route.items():
        gateway = gateways[name, api]
        medians = map(statistics.median, zip(*rounds, strict=True))
        cells = [format_microseconds(median) for median in medians]
        cells += [f"{gateway.idle_rss_mb:.0f} MB", f"{gateway.startup_seconds:.2f} s"]
        print(f"| {name} | {dialect}:{api} | {' | '.join(cells)} |")


if __name__ == "__main__":
    run_benchmark(sys.argv[1:])
