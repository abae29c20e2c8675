"""The SQLite store's durability, eviction, expiry and locking."""

import concurrent.futures
import contextlib
import sqlite3
import stat
import time

import pytest

from callwright.server.stores import sqlite
from tests.support.background import wait_until
from tests.support.request_bodies import RESPONSES_PATH, build_request_body
from tests.support.server import run_server_process


@pytest.fixture
def server(start_server, store_path):
    settings = {"path": str(store_path), "bytes": 1 << 20, "lock_seconds": 0.1}
    with start_server(store=settings) as server:
        yield server


def build_stored_request(**fields):
    return build_request_body("responses", store=True, **fields)


def test_deleted_response_is_erased_from_all_files(server, store_path):
    response_id = server.post(RESPONSES_PATH, build_stored_request(input="PRIVATE")).json["id"]
    assert any(b"PRIVATE" in file.read_bytes() for file in store_path.parent.iterdir())
    server.send_request("DELETE", f"{RESPONSES_PATH}/{response_id}")
    assert not any(b"PRIVATE" in file.read_bytes() for file in store_path.parent.iterdir())


def test_nothing_is_written_until_a_response_is_stored(server, upstream, store_path):
    response_id = server.post(RESPONSES_PATH, build_request_body("responses", store=False)).json[
        "id"
    ]
    assert server.get(f"{RESPONSES_PATH}/{response_id}").status == 404
    assert server.send_request("DELETE", f"{RESPONSES_PATH}/{response_id}").status == 404
    assert server.post(RESPONSES_PATH, build_request_body("responses", store="no")).status == 400
    assert server.post(RESPONSES_PATH, build_stored_request(previous_response_id=1)).status == 400
    assert server.post(f"{RESPONSES_PATH}/input_tokens", build_stored_request()).status != 500
    upstream.set_response(calls=[], text="no call")
    assert server.post(RESPONSES_PATH, build_stored_request(tool_choice="required")).status == 502
    assert not store_path.parent.exists()
    assert server.post(RESPONSES_PATH, build_stored_request()).status == 200
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in store_path.parent.iterdir()}
    assert modes == {store_path.name + suffix: 0o600 for suffix in ("", "-wal", "-shm", "-reserve")}
    assert stat.S_IMODE(store_path.parent.stat().st_mode) == 0o700


def test_oldest_responses_are_evicted_except_for_an_oversized_one(server, store_path):
    response_ids = [
        server.post(RESPONSES_PATH, build_stored_request(input="x" * 300_000)).json["id"]
        for _ in range(5)
    ]
    oversized = server.post(RESPONSES_PATH, build_stored_request(input="x" * (1 << 20)))
    assert "store.bytes" in oversized.text
    paths = [f"{RESPONSES_PATH}/{response_id}" for response_id in response_ids]
    assert [server.get(path).status for path in paths] == [404, 404, 200, 200, 200]


def test_responses_expire_and_are_erased(start_server, store_path):
    settings = {"path": str(store_path), "days": 0.05 / 86400}
    with start_server(store=settings) as server:
        response_id = server.post(RESPONSES_PATH, build_stored_request(input="PRIVATE")).json["id"]
        time.sleep(0.06)
        assert server.get(f"{RESPONSES_PATH}/{response_id}").status == 404
    assert b"PRIVATE" in store_path.read_bytes()
    with start_server(store=settings):  # A server sweeps the store when it starts.
        wait_until(lambda: b"PRIVATE" not in store_path.read_bytes())


def test_acknowledged_response_survives_sigkill(upstream, tmp_path):
    options = ("--upstream", upstream.url)
    env = {"XDG_STATE_HOME": str(tmp_path)}
    with run_server_process(*options, env=env) as server:
        non_streaming_body = server.post(RESPONSES_PATH, build_stored_request()).json
        events = server.post(RESPONSES_PATH, build_stored_request(stream=True)).events
        server.process.kill()
    assert (tmp_path / "callwright/responses.db").exists()
    with run_server_process(*options, env=env) as server:
        for response in (non_streaming_body, events[-1]["response"]):
            assert server.get(f"{RESPONSES_PATH}/{response['id']}").json == response


def test_locked_store_fails_only_writes(server, upstream, store_path):
    response_id = server.post(RESPONSES_PATH, build_stored_request()).json["id"]
    with contextlib.closing(sqlite3.connect(store_path)) as db:
        db.execute("BEGIN IMMEDIATE")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for response in pool.map(
                server.post, [RESPONSES_PATH] * 4, [build_stored_request()] * 4
            ):
                assert response.status == 503
                assert response.headers["retry-after"] == "1"
                assert "locked" in response.text
        assert server.post(RESPONSES_PATH, build_stored_request(stream=True)).status == 503
        assert upstream.request_count == 1
        assert server.post(RESPONSES_PATH, build_request_body("responses")).status == 200
        assert server.get(f"{RESPONSES_PATH}/{response_id}").status == 200
    assert server.post(RESPONSES_PATH, build_stored_request()).status == 200


@pytest.mark.parametrize(
    ("statements", "expected_text"),
    [
        ("CREATE TABLE t (x); PRAGMA user_version = 9", "schema version is 9"),
        ("CREATE TABLE t (x)", "schema version is 0"),
        (None, "not a database"),
    ],
)
def test_foreign_database_is_not_modified(start_server, store_path, statements, expected_text):
    store_path.parent.mkdir()
    if statements:
        with contextlib.closing(sqlite3.connect(store_path)) as db:
            db.executescript(statements)
    else:
        store_path.write_text("notes " * 100)
    before = store_path.read_bytes()
    with start_server(store={"path": str(store_path)}) as server:
        response = server.post(RESPONSES_PATH, build_stored_request())
    assert response.status == 503
    assert expected_text in response.text
    assert store_path.read_bytes() == before


def test_failed_insert_invalidates_the_cached_write_check(
    server, upstream, store_path, monkeypatch
):
    monkeypatch.setattr(sqlite, "CHECK_TTL_SECONDS", 600)
    for _ in range(2):  # The first request creates the file, and the second caches a check.
        assert server.post(RESPONSES_PATH, build_stored_request()).status == 200
    with contextlib.closing(sqlite3.connect(store_path)) as db:
        db.execute("BEGIN IMMEDIATE")
        after_generation = server.post(RESPONSES_PATH, build_stored_request())
        before_generation = server.post(RESPONSES_PATH, build_stored_request())
    assert after_generation.headers["x-should-retry"] == "false"
    assert before_generation.headers["retry-after"] == "1"
    assert upstream.request_count == 3
