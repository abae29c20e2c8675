"""The `[limits]` table, mostly on a server whose memory and CPU time are limited."""

import json
import random
import resource
import socket
import sys

import pytest

from callwright import jsontext
from callwright.limits import MIB
from tests.support import large_requests
from tests.support.background import HOST
from tests.support.request_bodies import CHAT_PATH, PATHS, build_request_body
from tests.support.server import run_server_process, run_server_thread

RESOURCE_LIMITS = {resource.RLIMIT_DATA: 400 * MIB, resource.RLIMIT_CPU: 20}


@pytest.fixture(scope="module")
def limited_server(shared_upstream):
    """A server with the default limits, and half the memory needed to decode 10 million values."""
    if sys.platform != "linux":
        pytest.skip("requires prlimit")
    with run_server_process("--upstream", shared_upstream.url) as server:
        for resource_type, maximum in RESOURCE_LIMITS.items():
            resource.prlimit(server.process.pid, resource_type, (maximum, maximum))
        yield server


def build_body_with_field(dialect, text):
    return b'{"made_up":%b,%b' % (text, json.dumps(build_request_body(dialect)).encode()[1:])


def build_reference_chain(depth):
    levels = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(depth)}
    levels[f"d{depth}"] = {}
    return large_requests.build_object_schema([{"$ref": "#/$defs/d0"}]) | {"$defs": levels}


@pytest.mark.parametrize("dialect", PATHS)
def test_too_many_values_are_rejected_before_decoding(limited_server, dialect):
    response = limited_server.post(
        PATHS[dialect], build_body_with_field(dialect, b"[%b0]" % (b"[]," * 10_000_000))
    )
    assert response.status == 413
    assert "limits.json_values" in response.text


@pytest.mark.parametrize(
    ("body", "status", "expected_text"),
    [
        (lambda: b" " * (32 * MIB + 1), 413, "limits.body_bytes"),
        (
            lambda: build_body_with_field("chat", b"[" * 200_000 + b"]" * 200_000),
            400,
            "limit of 64",
        ),
        (lambda: large_requests.build_history_arguments(1.1), 413, "call arguments"),
        (lambda: large_requests.build_tool_fields([{}] * 1025), 400, "1024"),
        (
            lambda: large_requests.build_tool_fields([build_reference_chain(1000)]),
            400,
            "limit of 64",
        ),
        (lambda: large_requests.build_small_patterns(2), 400, "pattern_bytes"),
    ],
    ids=["body", "depth", "history", "tools", "references", "patterns"],
)
def test_request_over_a_limit_is_rejected(limited_server, upstream, body, status, expected_text):
    content = body()
    response = limited_server.post(
        CHAT_PATH, build_request_body("chat") | content if type(content) is dict else content
    )
    assert response.status == status
    assert upstream.request_count == 0
    assert expected_text in response.json["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        lambda: large_requests.build_long_text(0.1),
        lambda: large_requests.build_large_unknown_field(1),
    ],
)
def test_request_within_the_limits_is_served(limited_server, upstream, fields):
    """Commas inside a string do not count as values."""
    assert limited_server.post(CHAT_PATH, build_request_body("chat") | fields()).status == 200


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        (lambda: {"calls": [["tool_0", "{}"]] * 129}, 128),
        (
            lambda: {
                "calls": [["tool_0", f'{{"a":"{"x" * 9000}"}}']],
                "delta_count": 8,
                "flood_bytes": 1 << 30,
            },
            8 * MIB,
        ),
        (lambda: {"raw": b"data: " + b"x" * 33 * MIB}, 32 * MIB),
    ],
    ids=["calls", "arguments", "event"],
)
def test_response_over_a_limit_fails(limited_server, upstream, script, limit):
    upstream.set_response(**script())
    response = limited_server.post(CHAT_PATH, build_request_body("chat", stream=True))
    error = (response.events[-1] if response.status == 200 else response.json)["error"]
    assert f"limit of {limit} " in error["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="a full backlog leaves a connection waiting")
def test_connect_timeout_is_503():
    with socket.create_server((HOST, 0), backlog=0) as sock:
        models = {"m": {"upstream": f"http://{HOST}:{sock.getsockname()[1]}/v1"}}
        with (
            socket.create_connection(sock.getsockname()),
            run_server_thread(models=models, limits={"connect_seconds": 0.05}) as server,
        ):
            response = server.post(CHAT_PATH, build_request_body("chat"))
    assert response.status == 503
    assert "limits.connect_seconds" in response.text


def test_validation_timeout_is_502(start_server, upstream):
    upstream.set_response(large_requests.build_echo_response)
    with start_server(limits={"check_seconds": 0.02}) as server:
        response = server.post(CHAT_PATH, large_requests.build_ambiguous_grammar(1))
    assert response.status == 502
    assert "check_seconds" in response.text


def test_external_schema_references_are_not_fetched(limited_server, upstream, tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    for target in (path.as_uri(), f"{upstream.url}/models"):
        response = limited_server.post(
            CHAT_PATH,
            build_request_body("chat")
            | large_requests.build_tool_fields(
                [large_requests.build_object_schema([{"$ref": target}])]
            ),
        )
        assert response.status == 400
        assert "tool_0" in response.text
    assert upstream.get_request_count == 0


def test_value_count_is_independent_of_chunk_size(monkeypatch):
    rng = random.Random(0)

    def generate_text():
        return "".join(rng.choices('\\",[{}]é\n', k=rng.randrange(6)))

    def generate_value(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice([generate_text(), 1.5, None])
        members = {generate_text(): generate_value(depth - 1) for _ in range(rng.randrange(4))}
        return rng.choice([members, list(members.values())])

    def count_members(value):
        members = list(value.values()) if type(value) is dict else value
        return (
            max(len(members), 1) + sum(map(count_members, members)) if type(members) is list else 0
        )

    for _ in range(500):
        monkeypatch.setattr(jsontext, "_CHUNK_BYTES", rng.randrange(1, 12))
        sample = generate_value(4)
        assert jsontext.count_values(json.dumps(sample).encode()) == count_members(sample), sample
