"""The SQLite schema and its migration."""

import os
import sqlite3
import time

from callwright.dialects.credentials import redact_body
from callwright.server.stores.protocol import redact_items

SCHEMA_VERSION = 3
# Version 2 did not record which server stored a response. Such rows belong to this owner.
LEGACY_OWNER_ID = 0
ROW_OVERHEAD_BYTES = 2560  # An upper estimate of a row's page padding and index entries.

_VERSION_2_STATEMENTS = (
    # A deleted response with successors is a tombstone: it keeps its items, and `created` is NULL.
    "CREATE TABLE responses (id TEXT NOT NULL UNIQUE, previous TEXT, created REAL,"
    " items BLOB NOT NULL, body BLOB)",
    "CREATE INDEX responses_by_age ON responses (created)",
    "CREATE INDEX responses_by_previous ON responses (previous)",
    "CREATE TABLE outputs (id TEXT NOT NULL,"
    " response TEXT NOT NULL REFERENCES responses (id) ON DELETE CASCADE,"
    " PRIMARY KEY (id, response))",
    "CREATE INDEX outputs_by_response ON outputs (response)",
)


def _build_size_expression(row: str) -> str:
    """Return SQL for the disk usage of `row`, including page padding and index entries."""
    length = f"length({row}.items) + ifnull(length({row}.body), 0)"
    return f"(({length} + 2047) / 2048 * 2048 + 512)"


_OLD_SIZE = _build_size_expression("old")
_NEW_SIZE = _build_size_expression("new")
_ROW_SIZE = _build_size_expression("responses")
# No statement rewrites a response, so the migration needs little disk space.
_VERSION_3_STATEMENTS = (
    "CREATE TABLE metadata (salt BLOB NOT NULL, migrated REAL NOT NULL)",
    # After a key rotation, several owners have the same `key_hash`.
    "CREATE TABLE owners (id INTEGER PRIMARY KEY, key_hash BLOB, days REAL,"
    " used_bytes INTEGER NOT NULL DEFAULT 0, max_row_bytes INTEGER NOT NULL DEFAULT 0)",
    f"INSERT INTO owners SELECT {LEGACY_OWNER_ID}, NULL, NULL,"
    f" ifnull(sum({_ROW_SIZE}), 0), ifnull(max({_ROW_SIZE}), 0) FROM responses",
    f"ALTER TABLE responses ADD COLUMN owner INTEGER NOT NULL DEFAULT {LEGACY_OWNER_ID}",
    "DROP INDEX responses_by_age",
    "CREATE INDEX responses_by_owner ON responses (owner, created)",
    # With a partial index, inserting the first turn of a conversation writes one page less.
    "DROP INDEX responses_by_previous",
    "CREATE INDEX responses_by_previous ON responses (previous) WHERE previous IS NOT NULL",
    "CREATE TRIGGER count_insert AFTER INSERT ON responses BEGIN UPDATE owners SET"
    f" used_bytes = used_bytes + {_NEW_SIZE}, max_row_bytes = max(max_row_bytes, {_NEW_SIZE})"
    " WHERE id = new.owner; END",
    "CREATE TRIGGER count_update AFTER UPDATE OF items, body ON responses BEGIN UPDATE owners SET"
    f" used_bytes = used_bytes + {_NEW_SIZE} - {_OLD_SIZE} WHERE id = new.owner; END",
    "CREATE TRIGGER count_delete AFTER DELETE ON responses BEGIN UPDATE owners SET"
    f" used_bytes = used_bytes - {_OLD_SIZE},"
    f" max_row_bytes = min(max_row_bytes, used_bytes - {_OLD_SIZE}) WHERE id = old.owner; END",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)


def read_version(db: sqlite3.Connection) -> int | None:
    """Return the schema version, or None for an empty database. Reject any other database."""
    query = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
    version, object_count = db.execute(query).fetchone()
    if not object_count:
        return None
    if version not in (2, SCHEMA_VERSION):
        raise sqlite3.DatabaseError(
            f"its schema version is {version}, not {SCHEMA_VERSION}, so move it or set store.path"
        )
    return int(version)


def migrate_schema(db: sqlite3.Connection) -> None:
    """Create or upgrade the schema in one transaction."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        version = read_version(db)  # Another process may have migrated it before the lock.
        if version == SCHEMA_VERSION:
            return
        if version is None:
            for statement in _VERSION_2_STATEMENTS:
                db.execute(statement)
        _remove_stored_credentials(db)
        for statement in _VERSION_3_STATEMENTS:
            db.execute(statement)
        db.execute("INSERT INTO metadata VALUES (?, ?)", (os.urandom(16), time.time()))


def create_version_2_views(db: sqlite3.Connection) -> None:
    """Let this connection read a version 2 database as if it were migrated, without writing."""
    db.create_function("redact_items", 1, redact_items)
    db.create_function("redact_body", 1, lambda body: body and redact_body(body))
    db.executescript(f"""
        PRAGMA temp_store = MEMORY;
        CREATE TEMP TABLE owners (id, key_hash);
        CREATE TEMP VIEW responses AS SELECT id, previous, created, redact_items(items) AS items,
            redact_body(body) AS body, {LEGACY_OWNER_ID} AS owner FROM main.responses""")


def _remove_stored_credentials(db: sqlite3.Connection) -> None:
    """Version 2 stored the credentials of MCP tools."""
    for (rowid,) in db.execute("SELECT rowid FROM responses").fetchall():
        query = "SELECT items, body FROM responses WHERE rowid = ?"
        items, body = db.execute(query, (rowid,)).fetchone()
        try:
            redacted_items = redact_items(items)
            redacted_body = body and redact_body(body)  # A tombstone has no body.
        except ValueError:  # One corrupt row must not make the others unreadable.
            continue
        if redacted_items != items or redacted_body != body:
            query = "UPDATE responses SET items = ?, body = ? WHERE rowid = ?"
            db.execute(query, (redacted_items, redacted_body, rowid))
