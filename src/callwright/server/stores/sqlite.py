"""A response store in an SQLite file that several servers can share.

Each response belongs to the API key of the server that stored it. Rows from schema version 2 have
no known owner: every server can read and delete them by id, and none evicts them.
"""

import asyncio
import contextlib
import errno
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import override

import platformdirs

from callwright.config import StoreSettings
from callwright.limits import MIB
from callwright.server.stores import sqlite_queries as queries
from callwright.server.stores.protocol import (
    ResponseStore,
    StoreCapacityError,
    StoredResponse,
    StoreUnavailableError,
)
from callwright.server.stores.sqlite_file import DatabaseFile
from callwright.server.stores.worker_thread import WorkerThread

type _Operation[T] = Callable[[sqlite3.Connection], T]

OUTPUT_ALLOWANCE_BYTES = 64 * 1024  # The assumed size of output that is not yet generated.
# A passed write check is reused for this long, since it costs about as much as an insert.
CHECK_TTL_SECONDS = 1.0
LOCK_RETRY_SECONDS = 0.002
WAL_RETRY_SECONDS = 0.05
MAX_SPACE_RETRIES = 2


class SqliteStore(ResponseStore):
    """The first `insert_response` creates the file. All access is on one background thread.

    `api_key` is empty for a server without a key. The responses of `previous_api_key` are
    transferred to `api_key` when the database is opened.
    """

    def __init__(
        self, settings: StoreSettings, api_key: str, previous_api_key: str | None = None
    ) -> None:
        default_path = platformdirs.user_state_path("callwright") / "responses.db"
        self._path = Path(settings.path) if settings.path else default_path
        self._settings = settings
        self._api_key = api_key
        self._previous_api_key = previous_api_key
        self._file = DatabaseFile(self._path)
        self._worker = WorkerThread("store")
        # The key is hashed once for each connection. Until then, the owner matches no key.
        self._owner = queries.StoreOwner(b"unregistered", settings)
        self._is_owner_registered = False
        self._check_expiry_time = 0.0
        self._has_insert_failed = False
        self._wal_retry_task: asyncio.Task[None] | None = None

    @property
    @override
    def location(self) -> str:
        return os.fsencode(self._path).decode(errors="replace")

    @override
    async def open(self) -> None:
        """Migrate an existing database, or check that a new one could be created."""
        if await self._run_in_thread(self._file.is_present):
            await self._run_operation(lambda _: self._file.enable_auto_vacuum())
            await self.check_writable(0)
        else:
            await self._run_in_thread(self._file.check_creatable)

    @override
    async def close(self) -> None:
        if self._wal_retry_task:
            self._wal_retry_task.cancel()
        await self._worker.submit_call(self._file.close_connection)
        self._worker.stop_thread()

    @override
    async def check_writable(self, request_bytes: int) -> None:
        if request_bytes > self._settings.bytes:
            raise StoreCapacityError(self._settings.bytes)
        is_check_cached = time.monotonic() < self._check_expiry_time and not self._has_insert_failed
        if is_check_cached and request_bytes < MIB:
            return
        row_bytes = request_bytes + OUTPUT_ALLOWANCE_BYTES
        await self._run_in_thread(partial(self._probe_database, row_bytes, self._get_deadline()))

    @override
    async def insert_response(self, response: StoredResponse) -> None:
        def insert_row(db: sqlite3.Connection) -> None:
            with queries.begin_transaction(db):
                queries.insert_response(db, self._owner, response)
                self._file.extend_reserve(len(response.items) + len(response.body))

        try:
            await self._run_operation(insert_row, create=True)
        except StoreUnavailableError:
            self._has_insert_failed = True
            raise

    @override
    async def get_body(self, response_id: str) -> bytes | None:
        return await self._run_query(lambda db: queries.select_body(db, self._owner, response_id))

    @override
    async def get_history(self, response_id: str) -> bytes | None:
        return await self._run_query(
            lambda db: queries.select_history(db, self._owner, response_id)
        )

    @override
    async def find_bodies(self, item_ids: Sequence[str]) -> list[bytes]:
        if not item_ids:
            return []
        bodies = await self._run_query(
            lambda db: queries.select_bodies_by_item(db, self._owner, set(item_ids))
        )
        return bodies or []

    @override
    async def delete_response(self, response_id: str) -> bool:
        if await self.get_body(response_id) is None:
            return False
        await self._run_in_thread(partial(self._delete_rows, [response_id]))
        await self._erase_wal()
        return True

    @override
    async def delete_expired(self) -> None:
        """Each owner's `store.days` applies to its rows, so a retired key's rows also expire."""
        while response_ids := await self._run_operation(queries.select_expired):
            await self._run_in_thread(partial(self._delete_rows, response_ids))
        await self._erase_wal()

    async def _erase_wal(self) -> None:
        """Truncate the WAL, which has copies of deleted text.

        A reader in another connection prevents truncation. In that case, wait up to
        `store.lock_seconds`, and then keep trying in the background.
        """
        if not await self._is_compaction_blocked():
            return
        if self._wal_retry_task is None or self._wal_retry_task.done():
            self._wal_retry_task = asyncio.create_task(self._retry_compaction())
        await asyncio.wait([self._wal_retry_task], timeout=self._settings.lock_seconds)

    async def _retry_compaction(self) -> None:
        """Poll, because the reader is in another process."""
        with contextlib.suppress(StoreUnavailableError):  # The next sweep tries again.
            while await self._is_compaction_blocked():  # noqa: ASYNC110
                await asyncio.sleep(WAL_RETRY_SECONDS)

    async def _is_compaction_blocked(self) -> bool:
        """Try to compact the files, and return whether a reader prevented it."""
        is_compacted = await self._run_operation(lambda _: self._file.compact_files())
        return is_compacted is False  # None means that there is no database.

    def _get_deadline(self) -> float:
        """The time in the worker's queue counts, so that waits for one lock do not add up."""
        return time.monotonic() + self._settings.lock_seconds

    async def _run_operation[T](self, operation: _Operation[T], create: bool = False) -> T | None:
        deadline = self._get_deadline()
        return await self._run_in_thread(
            partial(self._execute_operation, operation, deadline, create)
        )

    async def _run_query[T](self, query: _Operation[T]) -> T | None:
        return await self._run_in_thread(partial(self._execute_query, query, self._get_deadline()))

    async def _run_in_thread[T](self, function: Callable[[], T]) -> T:
        try:
            return await self._worker.submit_call(function)
        except sqlite3.Error as error:
            raise StoreUnavailableError(str(error)) from None
        except OSError as error:
            raise StoreUnavailableError(str(error.strerror)) from None

    # The remaining methods block, and run on the store's thread.

    def _probe_database(self, row_bytes: int, deadline: float) -> None:
        """Raise if a row of `row_bytes` cannot be written. Write one only if that is in doubt."""
        self._check_expiry_time = 0
        is_disk_low = self._file.get_free_bytes() < 4 * row_bytes + 8 * MIB
        if is_disk_low or self._has_insert_failed:
            probe = _build_probe(row_bytes)
            self._execute_operation(partial(self._commit_probe, probe=probe), deadline, create=True)
            self._delete_rows([probe.id])
            self._has_insert_failed = False
        elif self._file.is_present():
            self._execute_operation(_try_insert, deadline)
            self._check_expiry_time = time.monotonic() + CHECK_TTL_SECONDS
        else:
            self._file.check_creatable()

    def _commit_probe(self, db: sqlite3.Connection, probe: StoredResponse) -> None:
        with queries.begin_transaction(db):
            queries.insert_tombstone(db, probe)
            self._file.allocate_reserve()

    def _delete_rows(self, response_ids: list[str]) -> None:
        """Use one transaction for each row, so that each fits in the reserved disk space."""

        def delete_row(db: sqlite3.Connection, response_id: str) -> str | None:
            with queries.begin_transaction(db):
                return queries.delete_row(db, response_id)

        pending_ids = list(response_ids)
        while pending_ids:
            operation = partial(delete_row, response_id=pending_ids.pop())
            tombstone_id = self._execute_operation(operation, self._get_deadline())
            if tombstone_id:
                pending_ids.append(tombstone_id)

    def _execute_query[T](self, query: _Operation[T], deadline: float) -> T | None:
        """A version 2 database stays readable while the disk is too full to migrate it."""
        try:
            return self._execute_operation(query, deadline)
        except sqlite3.OperationalError as error:
            if self._file.connection or not _is_space_error(error):
                raise
            with self._file.connect_unmigrated() as db:
                if db is None:
                    raise
                return query(db)

    def _execute_operation[T](
        self, operation: _Operation[T], deadline: float, create: bool = False
    ) -> T | None:
        """Run `operation`, retrying on a lock until `deadline`, and on a full disk.

        If the file does not exist and `create` is false, return None without running it.
        """
        space_retry_count = 0
        try:
            while True:
                try:
                    db = self._get_connection(create)
                    return operation(db) if db else None
                except (sqlite3.OperationalError, OSError) as error:
                    if _is_lock_error(error) and time.monotonic() < deadline:
                        time.sleep(LOCK_RETRY_SECONDS)
                    elif _is_space_error(error) and space_retry_count < MAX_SPACE_RETRIES:
                        space_retry_count += 1
                        self._file.reclaim_space()
                    else:
                        raise
        finally:
            if space_retry_count and self._file.connection:
                with contextlib.suppress(sqlite3.Error):
                    self._file.compact_files()  # This also restores the reserve.

    def _get_connection(self, create: bool) -> sqlite3.Connection | None:
        if self._file.connection and self._file.is_unlinked():
            self._file.close_connection()
        db = self._file.connection
        if db is None:
            if not create and not self._file.is_present():
                return None
            self._is_owner_registered = False
            db = self._file.open_connection()
        if not self._is_owner_registered:
            self._owner = queries.register_owner(
                db, self._settings, self._api_key, self._previous_api_key
            )
            self._is_owner_registered = True
        return db


def _is_lock_error(error: sqlite3.OperationalError | OSError) -> bool:
    return not isinstance(error, OSError) and error.sqlite_errorname.startswith("SQLITE_BUSY")


def _is_space_error(error: sqlite3.OperationalError | OSError) -> bool:
    """SQLite reports an exceeded quota, and a WAL index that cannot grow, as I/O errors."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR"))


def _build_probe(row_bytes: int) -> StoredResponse:
    """Return a row of random bytes, which a file system cannot compress."""
    probe_id = f"probe_{os.urandom(12).hex()}"
    return StoredResponse(probe_id, b"", os.urandom(row_bytes), [probe_id], None, b"")


def _try_insert(db: sqlite3.Connection) -> None:
    """Insert and roll back, to detect a locked, read-only or corrupt database without a write."""
    with queries.begin_transaction(db):
        queries.insert_tombstone(db, _build_probe(1))
        db.rollback()
