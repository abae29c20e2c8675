"""Servers with different keys that share a file, and the migration from schema version 2."""

import asyncio
import contextlib
import hashlib
import json
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from callwright.config import StoreSettings
from callwright.server.stores.sqlite import SqliteStore
from tests.support.background import wait_until
from tests.support.request_bodies import RESPONSES_PATH

DAY_SECONDS = 86400


@pytest.fixture
def start_keyed_server(start_server, upstream, store_path):
    upstream.set_response(calls=[], text="ANSWER")

    @contextlib.contextmanager
    def start_keyed_server(key, **store):
        with start_server(key=key, store={"path": str(store_path), **store}) as server:
            server.headers |= {"x-api-key": key} if key else {}
            yield server

    return start_keyed_server


@pytest.fixture
def legacy_bodies(store_path):
    """Create the version 2 store, and return its responses by their `metadata.name`."""
    store_path.parent.mkdir()
    execute_script(store_path, Path(__file__).with_name("store_version_2.sql").read_text())
    execute_script(store_path, f"UPDATE responses SET created = {time.time()} WHERE created > 0")
    with contextlib.closing(sqlite3.connect(store_path)) as db:
        rows = db.execute("SELECT body FROM responses WHERE body IS NOT NULL").fetchall()
    bodies = [json.loads(text) for (text,) in rows]
    return {body["metadata"]["name"]: body for body in bodies}


def execute_script(store_path, script):
    with contextlib.closing(sqlite3.connect(store_path)) as db:
        db.executescript(script)


def read_files(store_path):
    return b"".join(file.read_bytes() for file in store_path.parent.iterdir())


def create_response(server, input="PRIVATE", **fields):
    return server.post(RESPONSES_PATH, {"model": "m", "input": input, **fields})


def get_status(server, response):
    return server.get(f"{RESPONSES_PATH}/{response['id']}").status


def run_sweep(store_path, **settings):
    """Run the sweep of a server without a key to completion."""

    async def delete_expired():
        store = SqliteStore(StoreSettings(path=str(store_path), **settings), "")
        await store.delete_expired()
        await store.close()

    asyncio.run(delete_expired())


@pytest.mark.parametrize(("key", "other_key"), [("a", None), (None, "a"), ("a", "b")])
def test_another_key_cannot_access_or_evict_responses(start_keyed_server, upstream, key, other_key):
    with start_keyed_server(key) as server, start_keyed_server(other_key, bytes=1 << 20) as other:
        response = create_response(server, "PRIVATE" * 200_000).json
        assert get_status(other, response) == 404
        assert other.send_request("DELETE", f"{RESPONSES_PATH}/{response['id']}").status == 404
        assert create_response(other, "x", previous_response_id=response["id"]).status == 400
        assert create_response(other, [{"id": response["output"][0]["id"]}]).status == 400
        assert upstream.request_count == 1
        other_responses = [create_response(other, "x" * 400_000).json for _ in range(3)]
        assert [get_status(other, body) for body in other_responses] == [404, 200, 200]
        assert server.get(f"{RESPONSES_PATH}/{response['id']}").json == response


def test_responses_expire_by_their_owners_retention(start_keyed_server, store_path):
    with start_keyed_server("a", days=10) as server:
        response = create_response(server).json
        execute_script(store_path, f"UPDATE responses SET created = created - {9 * DAY_SECONDS}")
        run_sweep(store_path, days=1)
        assert get_status(server, response) == 200
    execute_script(store_path, f"UPDATE responses SET created = created - {2 * DAY_SECONDS}")
    run_sweep(store_path, days=100)
    assert b"PRIVATE" not in read_files(store_path)


@pytest.mark.parametrize(("old_key", "variable"), [("old", "old"), (None, "-")])
def test_key_rotation_transfers_responses(start_keyed_server, monkeypatch, old_key, variable):
    with start_keyed_server(old_key) as old, start_keyed_server("new") as new:
        responses = [create_response(server, "x" * 400_000).json for server in (old, new)]
        with monkeypatch.context() as patch:
            patch.setenv("CALLWRIGHT_PREVIOUS_API_KEY", variable)
            with start_keyed_server("new", bytes=1 << 20) as rotated:
                assert [get_status(rotated, body) for body in responses] == [200, 200]
                assert get_status(old, responses[0]) == 404
                assert create_response(rotated, "x" * 400_000).status == 200
        assert [get_status(new, body) for body in responses] == [404, 200]
        assert get_status(new, create_response(old).json) == 404


def test_key_hash_is_salted(start_keyed_server, store_path):
    key = "correct-horse"
    key_hashes = set()
    for _ in range(2):
        with start_keyed_server(key) as server:
            create_response(server)
        assert key.encode() not in read_files(store_path)
        assert hashlib.sha256(key.encode()).digest() not in read_files(store_path)
        with contextlib.closing(sqlite3.connect(store_path)) as db:
            key_hashes |= set(db.execute("SELECT key_hash FROM owners WHERE key_hash NOT NULL"))
        store_path.unlink()
    assert len(key_hashes) == 2


def test_version_2_is_served_with_and_without_key(start_keyed_server, legacy_bodies, upstream):
    second = legacy_bodies["second"]
    third = legacy_bodies["third"]
    history = ["question 1: Grüße, 世界", "answer 1", "question 2", "answer 2", "question 3"]
    with start_keyed_server("a") as keyed, start_keyed_server(None) as keyless:
        for server, other in ((keyed, keyless), (keyless, keyed)):
            assert server.get(f"{RESPONSES_PATH}/{third['id']}").json == third
            successor = create_response(server, "next", previous_response_id=third["id"]).json
            sent = [message["content"] for message in upstream.last_request.body["messages"]]
            assert sent == [*history, "answer 3", "next"]
            assert get_status(other, successor) == 404
            items = [{"id": second["output"][0]["id"]}, {"role": "user", "content": "x"}]
            assert create_response(server, items).status == 200
            assert "answer 2" in upstream.last_request.raw.decode()
        assert keyed.send_request("DELETE", f"{RESPONSES_PATH}/{third['id']}").status == 200
        assert get_status(keyed, third) == 404
        create_response(keyless, "last", previous_response_id=successor["id"])
        assert "answer 3" in upstream.last_request.raw.decode()


def test_version_2_rows_are_not_evicted_or_expired_early(
    start_keyed_server, legacy_bodies, store_path
):
    execute_script(store_path, f"UPDATE responses SET created = created - {5 * DAY_SECONDS}")
    run_sweep(store_path, days=1)
    with (
        start_keyed_server(None, bytes=1 << 20, days=1) as small,
        start_keyed_server("a", days=6) as server,
    ):
        for _ in range(3):
            assert create_response(small, "x" * 400_000).status == 200
        execute_script(store_path, f"UPDATE metadata SET migrated = migrated - {2 * DAY_SECONDS}")
        run_sweep(store_path, days=1)
        assert {get_status(server, body) for body in legacy_bodies.values()} == {200}
    execute_script(store_path, f"UPDATE responses SET created = created - {2 * DAY_SECONDS}")
    run_sweep(store_path, days=1)
    assert b"question" not in read_files(store_path)


def test_migration_erases_mcp_credentials(start_keyed_server, legacy_bodies, store_path):
    assert b"SECRET" in read_files(store_path)
    expected = legacy_bodies["mcp"]
    del expected["tools"][0]["authorization"], expected["tools"][0]["headers"]
    with start_keyed_server(None) as server:
        assert server.get(f"{RESPONSES_PATH}/{expected['id']}").json == expected
        assert create_response(server, "x", previous_response_id=expected["id"]).status == 200
        wait_until(lambda: b"SECRET" not in read_files(store_path))


def test_concurrent_migrations(legacy_bodies, store_path):
    barrier = threading.Barrier(6)
    expected = legacy_bodies["third"]

    async def read_response(key):
        store = SqliteStore(StoreSettings(path=str(store_path)), key)
        barrier.wait()
        await store.open()
        body = await store.get_body(expected["id"])
        await store.close()
        return json.loads(body)

    with ThreadPoolExecutor(6) as pool:
        bodies = list(pool.map(lambda key: asyncio.run(read_response(key)), ["", "", "a"] * 2))
    assert bodies == [expected] * 6
    with contextlib.closing(sqlite3.connect(store_path)) as db:
        assert db.execute("SELECT count(*) FROM metadata").fetchone() == (1,)
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        assert db.execute("PRAGMA auto_vacuum").fetchone() == (1,)


def test_key_is_hashed_once_and_not_for_each_request(start_keyed_server, monkeypatch):
    scrypt = mock.Mock(wraps=hashlib.scrypt)
    monkeypatch.setattr(hashlib, "scrypt", scrypt)
    with start_keyed_server("a") as server:
        for _ in range(3):
            assert get_status(server, create_response(server).json) == 200
    assert scrypt.call_count == 1
