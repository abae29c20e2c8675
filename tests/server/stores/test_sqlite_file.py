"""The SQLite store with an invalid path, a lock, a full disk and deleted files."""

import contextlib
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.support.background import wait_until
from tests.support.request_bodies import RESPONSES_PATH
from tests.support.scripts import ResponseScript


@pytest.fixture
def start_store_server(start_server, upstream, store_path):
    upstream.set_response(calls=[], text="ANSWER")
    return lambda **store: start_server(store={"path": str(store_path), **store})


@pytest.fixture
def small_disk(store_path):
    """Mount a 6 MiB file system at the store's directory."""
    store_path.parent.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", store_path.parent]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("requires permission to mount a tmpfs")
    yield store_path.parent
    subprocess.run(["umount", "--lazy", store_path.parent], check=True)


def create_response(server, input="PRIVATE", **fields):
    return server.post(RESPONSES_PATH, {"model": "m", "input": input, **fields})


def read_files(store_path):
    """Read in another process, since closing a file here would release SQLite's POSIX locks."""
    return subprocess.run(["cat", *store_path.parent.iterdir()], capture_output=True).stdout


def get_modes(directory):
    return {stat.S_IMODE(file.stat().st_mode) for file in directory.iterdir()}


def fill_disk(directory):
    with contextlib.suppress(OSError), (directory / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("failure", ["parent_is_file", "path_is_directory", "not_a_database"])
def test_broken_store_is_reported_before_generation(
    start_store_server, upstream, store_path, read_log, failure
):
    if failure == "parent_is_file":
        store_path.parent.touch()
    elif failure == "path_is_directory":
        store_path.mkdir(parents=True)
    else:
        store_path.parent.mkdir()
        store_path.write_text("notes " * 100)
    with start_store_server() as server:
        assert read_log()[0]["event"] == "store_unavailable"
        assert read_log()[0]["path"] == str(store_path)
        for stream in (False, True):
            error = create_response(server, stream=stream).json["error"]
            assert error["code"] == "store_unavailable"
        assert upstream.request_count == 0
        assert create_response(server, store=False).status == 200


def test_corrupt_table_is_reported_before_generation(start_store_server, upstream, store_path):
    with start_store_server() as server:
        create_response(server)
    with contextlib.closing(sqlite3.connect(store_path)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'outputs'").fetchone()
    with store_path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    with start_store_server() as server:
        assert create_response(server).status == 503
        assert upstream.request_count == 1


def test_oversized_input_is_rejected_before_generation(start_store_server, upstream):
    with start_store_server(bytes=1 << 20) as server:
        assert create_response(server, "x" * (1 << 20)).status == 413
        assert upstream.request_count == 0


@pytest.mark.parametrize("stream", [False, True])
def test_sdk_does_not_repeat_generation_after_store_failure(
    start_store_server, upstream, store_path, stream
):
    with (
        start_store_server(lock_seconds=0.05) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="x") as client,
    ):
        create_response(server)
        with contextlib.closing(sqlite3.connect(store_path, check_same_thread=False)) as db:

            def lock_store(_):
                db.execute("BEGIN IMMEDIATE")
                return ResponseScript(calls=(), text="ANSWER", event_interval=0.005)

            upstream.set_response(lock_store)
            event_types = []
            with pytest.raises(openai.APIError, match="locked") as exception_info:
                for event in client.responses.create(model="m", input="x", stream=stream):
                    event_types.append(event.type)
        assert upstream.request_count == 1
        assert not {"response.completed", "response.output_item.done"} & set(event_types)
        assert stream or exception_info.value.response.headers["x-should-retry"] == "false"
        upstream.set_response(calls=[], text="ANSWER")
        assert create_response(server).status == 200


@pytest.mark.parametrize("is_chained", [False, True])
def test_deletion_frees_a_disk_that_the_store_filled(
    start_store_server, upstream, small_disk, is_chained
):
    with start_store_server() as server:
        response_ids = []
        while True:
            previous_id = response_ids[-1] if response_ids and is_chained else None
            response = create_response(server, "x" * 300_000, previous_response_id=previous_id)
            if response.status != 200:
                break
            response_ids.append(response.json["id"])
        assert response.json["error"]["code"] == "store_unavailable"
        assert upstream.request_count == len(response_ids) > 10
        fill_disk(small_disk)
        assert {
            server.send_request("DELETE", f"{RESPONSES_PATH}/{response_id}").status
            for response_id in response_ids
        } == {200}
        assert shutil.disk_usage(small_disk).free > 4_000_000
        assert create_response(server, "x" * 300_000).status == 200


def test_deletion_works_while_another_program_fills_the_disk(
    start_store_server, upstream, small_disk
):
    with start_store_server() as server, start_store_server() as worker:
        response_ids = [
            create_response(server, "x" * size).json["id"] for size in (10, 600_000, 90_000)
        ]
        fill_disk(small_disk)
        for response_id in response_ids:
            assert worker.send_request("DELETE", f"{RESPONSES_PATH}/{response_id}").status == 200
            assert server.get(f"{RESPONSES_PATH}/{response_id}").status == 404
            fill_disk(small_disk)
        assert create_response(server, "x" * 600_000).status == 503
        assert upstream.request_count == 3


def test_sweep_frees_a_full_disk_after_restart(start_store_server, small_disk):
    with start_store_server() as server:
        for _ in range(20):
            assert create_response(server, "x" * 200_000).status == 200
    fill_disk(small_disk)
    with start_store_server(days=1e-9):
        wait_until(lambda: shutil.disk_usage(small_disk).free > 3_900_000)


def test_version_2_is_readable_on_a_full_disk(start_store_server, upstream, store_path, small_disk):
    with contextlib.closing(sqlite3.connect(store_path)) as db:
        db.executescript(Path(__file__).with_name("store_version_2.sql").read_text())
        db.executescript(f"UPDATE responses SET created = {time.time()} WHERE created > 0")
        response_ids = [
            response_id
            for (response_id,) in db.execute("SELECT id FROM responses WHERE body IS NOT NULL")
        ]
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        fill_disk(small_disk)
        with start_store_server() as server:
            response = server.get(f"{RESPONSES_PATH}/{response_ids[-1]}")
            assert response.json["tools"][0]["type"] == "mcp"
            assert "SECRET" not in response.text
            assert (
                create_response(server, previous_response_id=response_ids[1], store=False).status
                == 200
            )
            assert b"question 1" in upstream.last_request.raw
            assert create_response(server).status == 503
            (small_disk / "filler").unlink()
            assert create_response(server, previous_response_id=response_ids[1]).status == 200


def test_deletion_shrinks_the_file(start_store_server, store_path):
    with start_store_server() as server:
        response_ids = [create_response(server, "x" * 500_000).json["id"] for _ in range(2)]
        server.send_request("DELETE", f"{RESPONSES_PATH}/{response_ids[0]}")
        assert 500_000 < store_path.stat().st_size < 600_000


def test_deletion_waits_for_a_reader_of_the_wal(start_store_server, store_path):
    with start_store_server() as server, ThreadPoolExecutor() as pool:
        response_id = create_response(server).json["id"]
        with contextlib.closing(sqlite3.connect(store_path)) as reader:
            reader.executescript("BEGIN; SELECT count(*) FROM responses")
            deletion = pool.submit(server.send_request, "DELETE", f"{RESPONSES_PATH}/{response_id}")
            wait_until(lambda: server.get(f"{RESPONSES_PATH}/{response_id}").status == 404)
            time.sleep(0.05)
            assert not deletion.done()
        assert deletion.result().status == 200
        assert b"PRIVATE" not in read_files(store_path)


def test_wal_is_erased_after_a_long_reader_finishes(start_store_server, store_path):
    with start_store_server(lock_seconds=0.05) as server:
        response_id = create_response(server).json["id"]
        with contextlib.closing(sqlite3.connect(store_path)) as reader:
            reader.executescript("BEGIN; SELECT count(*) FROM responses")
            assert server.send_request("DELETE", f"{RESPONSES_PATH}/{response_id}").status == 200
            assert b"PRIVATE" in read_files(store_path)
        wait_until(lambda: b"PRIVATE" not in read_files(store_path))


def test_existing_files_become_private(start_store_server, store_path):
    store_path.parent.mkdir()
    store_path.touch()
    store_path.chmod(0o644)
    with start_store_server() as server:
        assert create_response(server).status == 200
        assert get_modes(store_path.parent) == {0o600}
        for suffix in ("", "-wal", "-shm"):
            store_path.with_name(store_path.name + suffix).chmod(0o664)
        with start_store_server():
            assert get_modes(store_path.parent) == {0o600}


@pytest.mark.parametrize("suffixes", [None, [""], ["-wal"], ["-shm"], ["-wal", "-shm"]], ids=str)
def test_writes_persist_after_files_are_deleted(start_store_server, store_path, suffixes):
    with start_store_server() as first, start_store_server() as second:
        old_ids = [create_response(server).json["id"] for server in (first, second)]
        if suffixes is None:
            shutil.rmtree(store_path.parent)
        for suffix in suffixes or ():
            store_path.with_name(store_path.name + suffix).unlink()
        new_ids = [create_response(server).json["id"] for server in (first, second, first)]
        assert {
            second.get(f"{RESPONSES_PATH}/{response_id}").status for response_id in new_ids
        } == {200}
    old_status = 404 if suffixes in (None, [""]) else 200
    with start_store_server() as server:
        statuses = [
            server.get(f"{RESPONSES_PATH}/{response_id}").status
            for response_id in old_ids + new_ids
        ]
    assert statuses == [old_status] * 2 + [200] * 3


def test_reserve_covers_many_small_responses(start_store_server, small_disk):
    with start_store_server() as server:
        response_ids = [create_response(server, "x" * 9000).json["id"] for _ in range(60)]
        fill_disk(small_disk)
        assert server.send_request("DELETE", f"{RESPONSES_PATH}/{response_ids[0]}").status == 200
