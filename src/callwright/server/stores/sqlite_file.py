"""The connection to an SQLite file, and the management of its WAL, index and reserve files."""

import contextlib
import os
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from callwright.limits import MIB
from callwright.server.observability.log import log_event
from callwright.server.stores.sqlite_schema import (
    ROW_OVERHEAD_BYTES,
    SCHEMA_VERSION,
    create_version_2_views,
    migrate_schema,
    read_version,
)

RESERVE_BLOCK_BYTES = 256 * 1024
# The reserve has a margin of at least one block, so it is recomputed only after this much growth.
MAX_UNRESERVED_BYTES = 64 * 1024

_SELECT_SIZES = """
    SELECT page_count * page_size, (SELECT max(max_row_bytes) FROM owners)
    FROM pragma_page_count, pragma_page_size"""


class DatabaseFile:
    """One process's access to the database files. It must be used from a single thread."""

    def __init__(self, path: Path) -> None:
        # SQLite creates its auxiliary files in the directory of a symlink's target.
        self.path = Path(os.path.realpath(path))
        self._wal_path = Path(f"{self.path}-wal")
        self._shm_path = Path(f"{self.path}-shm")
        self._reserve_path = Path(f"{self.path}-reserve")
        self._paths = (self.path, self._wal_path, self._shm_path)
        self._path_names = tuple(map(str, self._paths))  # `stat` is faster on a string.
        self._open_inodes: list[int | None] = []
        self._unreserved_bytes = MAX_UNRESERVED_BYTES
        self.connection: sqlite3.Connection | None = None

    def is_present(self) -> bool:
        return _get_inode(self.path) is not None

    def check_creatable(self) -> None:
        """Raise OSError if the database could not be created. Leave nothing on disk."""
        tempfile.TemporaryFile(dir=self._find_existing_parent()).close()

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self._find_existing_parent()).free

    def open_connection(self) -> sqlite3.Connection:
        """Open the database, creating or migrating it if necessary."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with _lock_directory(self.path.parent):
            self._create_file()
            db = sqlite3.connect(self.path, timeout=0, isolation_level=None)
            try:
                # Read the version first, so that another program's database is not modified.
                version = read_version(db)
                self._restrict_modes()
                _configure_connection(db, is_new=version is None)
                read_version(db)  # This opens a new database's WAL under the directory lock.
                self._open_inodes = self._get_inodes()
            except BaseException:
                db.close()
                raise
        try:
            if version != SCHEMA_VERSION:
                migrate_schema(db)
        except BaseException:
            db.close()
            raise
        self._unreserved_bytes = MAX_UNRESERVED_BYTES
        self.connection = db
        return db

    @contextlib.contextmanager
    def connect_unmigrated(self) -> Iterator[sqlite3.Connection | None]:
        """Yield a connection for reading if the schema version is still 2, and otherwise None."""
        with contextlib.closing(sqlite3.connect(self.path, timeout=0)) as db:
            create_version_2_views(db)
            db.execute("BEGIN")  # Read from a snapshot, in case another process migrates.
            yield db if read_version(db) == 2 else None

    def is_unlinked(self) -> bool:
        """Return whether a file that the connection has open was deleted or replaced."""
        return self._get_inodes() != self._open_inodes

    def close_connection(self) -> None:
        db = self.connection
        if db is None:
            return
        self.connection = None
        with contextlib.closing(db), contextlib.suppress(OSError, sqlite3.Error):
            if self.is_unlinked():
                self._detach_unlinked_files(db)

    def compact_files(self) -> bool:
        """Truncate the WAL and resize the reserve. Return False if a reader blocked the former."""
        assert self.connection
        is_truncated = _truncate_wal(self.connection)
        with contextlib.suppress(OSError):  # The next insert fails if the reserve is incomplete.
            self.allocate_reserve(may_shrink=True)
        return is_truncated

    def reclaim_space(self) -> None:
        """Free the reserve and the WAL after a write has failed for lack of disk space."""
        self._reserve_path.unlink(missing_ok=True)
        self._unreserved_bytes = MAX_UNRESERVED_BYTES
        if self.connection:
            with contextlib.suppress(sqlite3.OperationalError):  # The retry reports the failure.
                _truncate_wal(self.connection)

    def extend_reserve(self, row_bytes: int) -> None:
        """Account for an inserted row of `row_bytes`, and allocate more space if necessary."""
        self._unreserved_bytes += row_bytes + ROW_OVERHEAD_BYTES
        if self._unreserved_bytes >= MAX_UNRESERVED_BYTES:
            self.allocate_reserve()

    def allocate_reserve(self, *, may_shrink: bool = False) -> None:
        """Reserve the disk space that a deletion needs, so that a full disk can be freed.

        A deletion writes its zeroed and relocated pages to the WAL, and the checkpoint that frees
        the space first appends the pages that are only in the WAL to the database.
        """
        assert self.connection
        database_bytes, max_row_bytes = self.connection.execute(_SELECT_SIZES).fetchone()
        pending_bytes = max(0, database_bytes - self.path.stat().st_size)
        block_count = (pending_bytes + 2 * max_row_bytes) // RESERVE_BLOCK_BYTES + 2
        required_bytes = block_count * RESERVE_BLOCK_BYTES
        with open(self._reserve_path, "ab", buffering=0, opener=_open_private) as reserve:
            if may_shrink and reserve.tell() > required_bytes:
                reserve.truncate(required_bytes)
            while reserve.tell() < required_bytes:
                reserve.write(os.urandom(RESERVE_BLOCK_BYTES))  # Zeros could be compressed.
        self._unreserved_bytes = 0

    def enable_auto_vacuum(self) -> None:
        """Rebuild a migrated database, whose file would otherwise never shrink."""
        assert self.connection
        is_enabled = self.connection.execute("PRAGMA auto_vacuum").fetchone()[0]
        if not is_enabled and self.get_free_bytes() > 3 * self.path.stat().st_size:
            self.connection.executescript("PRAGMA auto_vacuum = FULL; VACUUM")

    def _find_existing_parent(self) -> Path:
        return next(parent for parent in self.path.parents if _get_inode(parent) is not None)

    def _get_inodes(self) -> list[int | None]:
        return [_get_inode(path) for path in self._path_names]

    def _create_file(self) -> None:
        """Another process may have a deleted file's WAL or index open, so neither is reused."""
        if not self.is_present():
            self._wal_path.unlink(missing_ok=True)
            with contextlib.suppress(FileExistsError):
                self.path.touch(0o600, exist_ok=False)  # The WAL and index inherit this mode.
        if not self._wal_path.exists():
            self._shm_path.unlink(missing_ok=True)

    def _restrict_modes(self) -> None:
        if sys.platform == "win32":
            return
        for path in self._paths:
            try:
                if path.stat().st_mode & 0o077:
                    path.chmod(0o600)
            except FileNotFoundError:
                continue
            except PermissionError:  # Another user owns the file and has granted access to it.
                log_event("store_mode_unchanged", path=str(path))

    def _detach_unlinked_files(self, db: sqlite3.Connection) -> None:
        """Save an unlinked WAL's transactions, unless another process has opened a new WAL."""
        # Closing must not checkpoint a stale WAL, or delete its replacement by name.
        db.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        with _lock_directory(self.path.parent):
            inode_pairs = zip(self._get_inodes(), self._open_inodes, strict=True)
            is_replaced = any(inode not in (None, open_inode) for inode, open_inode in inode_pairs)
            if is_replaced or not self.is_present():
                return
            db.execute("PRAGMA busy_timeout = 1000")
            if _truncate_wal(db):
                self._wal_path.unlink(missing_ok=True)


def _truncate_wal(db: sqlite3.Connection) -> bool:
    """Checkpoint and empty the WAL. Return False if another connection prevented it."""
    is_busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    return not is_busy


def _configure_connection(db: sqlite3.Connection, *, is_new: bool) -> None:
    if is_new:
        db.execute("PRAGMA auto_vacuum = FULL")  # This has an effect only before the first write.
    db.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;"
        f"PRAGMA secure_delete = ON; PRAGMA journal_size_limit = {8 * MIB};"
    )


def _get_inode(path: Path | str) -> int | None:
    try:
        return os.stat(path).st_ino  # noqa: PTH116
    except FileNotFoundError:
        return None


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Serialize the replacement of unlinked files between processes."""
    if sys.platform == "win32":  # Windows does not allow an open file to be unlinked.
        yield
    else:
        import fcntl

        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
