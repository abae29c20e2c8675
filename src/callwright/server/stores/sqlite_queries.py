"""The SQL statements that read and write stored responses.

A deleted response that has a successor becomes a tombstone: `created` and `body` are NULL, and
`items` remains as part of the successor's history.
"""

import hashlib
import sqlite3
import time

from msgspec import Struct

from callwright.config import StoreSettings
from callwright.server.stores.item_ids import COUNTER_LENGTH, is_predictable
from callwright.server.stores.protocol import (
    StoreCapacityError,
    StoredResponse,
    UnsafeItemIdError,
    join_items,
)
from callwright.server.stores.sqlite_schema import LEGACY_OWNER_ID, ROW_OVERHEAD_BYTES

DAY_SECONDS = 86400
SWEEP_BATCH_SIZE = 100  # Requests can use the store between batches.

_IS_OWNED = "owner IN (SELECT id FROM owners WHERE key_hash = :key_hash)"
_IS_ACCESSIBLE = f"(owner = {LEGACY_OWNER_ID} OR {_IS_OWNED})"
_IS_READABLE = f"created > :cutoff AND {_IS_ACCESSIBLE}"
_HAS_NO_SUCCESSOR = "NOT EXISTS (SELECT 1 FROM responses later WHERE later.previous = responses.id)"

_SELECT_BODY = f"SELECT body FROM responses WHERE id = :id AND {_IS_READABLE}"
_SELECT_HISTORY = f"""
    WITH RECURSIVE chain (previous, items, age) AS (
        SELECT previous, items, 0 FROM responses WHERE id = :id AND {_IS_READABLE}
        UNION ALL
        SELECT r.previous, r.items, age + 1 FROM responses r JOIN chain ON r.id = chain.previous
    ) SELECT age, items FROM chain"""
_SELECT_ITEM_RESPONSES = f"""
    SELECT DISTINCT response FROM outputs CROSS JOIN responses ON responses.id = response
    WHERE outputs.id BETWEEN :first AND :last AND {_IS_ACCESSIBLE} LIMIT 2"""
_SELECT_OLDEST = f"""
    SELECT id FROM responses WHERE {_IS_OWNED} AND created > 0 AND id != :id
    ORDER BY created LIMIT 1"""
_SELECT_EXPIRED = f"""
    SELECT id FROM responses WHERE owner = ? AND created <= ? LIMIT {SWEEP_BATCH_SIZE}"""
_SELECT_UNREFERENCED_TOMBSTONES = f"""
    SELECT id FROM responses WHERE owner IN (SELECT id FROM owners) AND created IS NULL
    AND {_HAS_NO_SUCCESSOR} LIMIT {SWEEP_BATCH_SIZE}"""


class StoreOwner(Struct, frozen=True):
    """A server's identity in the database, and the limits on its responses."""

    key_hash: bytes
    settings: StoreSettings

    def build_parameters(self, **parameters: str) -> dict[str, object]:
        """Return `parameters` with those that the ownership and expiry conditions need."""
        cutoff = time.time() - self.settings.days * DAY_SECONDS
        return {"key_hash": self.key_hash, "cutoff": cutoff, **parameters}


def begin_transaction(db: sqlite3.Connection) -> sqlite3.Connection:
    """Take the write lock. The returned context manager commits, or rolls back on an exception."""
    db.execute("BEGIN IMMEDIATE")
    return db


def register_owner(
    db: sqlite3.Connection, settings: StoreSettings, api_key: str, previous_api_key: str | None
) -> StoreOwner:
    """Record the retention of `api_key`, and transfer the responses of `previous_api_key` to it."""
    (salt,) = db.execute("SELECT salt FROM metadata").fetchone()
    key_hash = _hash_api_key(api_key, salt)
    previous_hash = key_hash if previous_api_key is None else _hash_api_key(previous_api_key, salt)
    owner = StoreOwner(key_hash, settings)
    with begin_transaction(db):
        query = "UPDATE owners SET key_hash = ?, days = ? WHERE key_hash IN (?, ?)"
        db.execute(query, (key_hash, settings.days, key_hash, previous_hash))
        _get_or_create_owner_id(db, owner)
    return owner


def _hash_api_key(api_key: str, salt: bytes) -> bytes:
    """A key may be a weak password, so its hash is salted and memory-hard."""
    if not api_key:
        return b""
    return hashlib.scrypt(api_key.encode(), salt=salt, n=1 << 14, r=8, p=1, dklen=32)


def _get_or_create_owner_id(db: sqlite3.Connection, owner: StoreOwner) -> int:
    """The id is not cached, because a server with a newer key may have taken the row over."""
    row = db.execute("SELECT id FROM owners WHERE key_hash = ?", (owner.key_hash,)).fetchone()
    if row:
        return int(row[0])
    query = "INSERT INTO owners (key_hash, days) VALUES (?, ?)"
    owner_id = db.execute(query, (owner.key_hash, owner.settings.days)).lastrowid
    assert owner_id
    return owner_id


def select_body(db: sqlite3.Connection, owner: StoreOwner, response_id: str) -> bytes | None:
    row = db.execute(_SELECT_BODY, owner.build_parameters(id=response_id)).fetchone()
    return row[0] if row else None


def select_history(db: sqlite3.Connection, owner: StoreOwner, response_id: str) -> bytes | None:
    rows = db.execute(_SELECT_HISTORY, owner.build_parameters(id=response_id)).fetchall()
    if not rows:
        return None
    rows.sort(reverse=True)  # The row with the highest age is the first turn.
    return join_items(*(items for _, items in rows))


def select_bodies_by_item(
    db: sqlite3.Connection, owner: StoreOwner, item_ids: set[str]
) -> list[bytes]:
    """Return the bodies that contain any of `item_ids`. Reject an id that could be guessed."""
    response_ids = set()
    for item_id in item_ids:
        matches = _select_responses_in_range(db, owner, item_id, item_id)
        if not matches:
            continue
        prefix = item_id[:-COUNTER_LENGTH]
        similar_matches = _select_responses_in_range(db, owner, prefix, prefix + "\U0010ffff")
        if is_predictable(item_id) or len(similar_matches) > 1:
            raise UnsafeItemIdError(item_id)
        response_ids.update(matches)
    bodies = (select_body(db, owner, response_id) for response_id in response_ids)
    return [body for body in bodies if body]


def _select_responses_in_range(
    db: sqlite3.Connection, owner: StoreOwner, first_item_id: str, last_item_id: str
) -> list[str]:
    """Return the ids of at most two responses that have an output item in the inclusive range."""
    parameters = owner.build_parameters(first=first_item_id, last=last_item_id)
    return [response_id for (response_id,) in db.execute(_SELECT_ITEM_RESPONSES, parameters)]


def insert_response(db: sqlite3.Connection, owner: StoreOwner, response: StoredResponse) -> None:
    """Insert `response`, and evict the owner's oldest responses to stay within `store.bytes`."""
    query = "SELECT min(id), total(used_bytes) FROM owners WHERE key_hash = ?"
    owner_id, used_bytes = db.execute(query, (owner.key_hash,)).fetchone()
    _insert_row(db, response, owner_id or _get_or_create_owner_id(db, owner), time.time())
    max_row_bytes = len(response.previous_items) + len(response.items) + len(response.body)
    if used_bytes + max_row_bytes + ROW_OVERHEAD_BYTES > owner.settings.bytes:
        _evict_oldest(db, owner, response.id)


def _evict_oldest(db: sqlite3.Connection, owner: StoreOwner, inserted_id: str) -> None:
    query = "SELECT sum(used_bytes) FROM owners WHERE key_hash = ?"
    while db.execute(query, (owner.key_hash,)).fetchone()[0] > owner.settings.bytes:
        oldest = db.execute(_SELECT_OLDEST, owner.build_parameters(id=inserted_id)).fetchone()
        if oldest is None:
            raise StoreCapacityError(owner.settings.bytes)
        response_id = oldest[0]
        while response_id:
            response_id = delete_row(db, response_id)


def insert_tombstone(db: sqlite3.Connection, response: StoredResponse) -> None:
    """Insert a row that no server can read, and that the next sweep deletes."""
    _insert_row(db, response, LEGACY_OWNER_ID, None)


def _insert_row(
    db: sqlite3.Connection, response: StoredResponse, owner_id: int, created: float | None
) -> None:
    previous_id = response.previous_id
    items = response.items
    query = "SELECT 1 FROM responses WHERE id = ?"
    if previous_id and not db.execute(query, (previous_id,)).fetchone():
        # The predecessor was deleted during generation, so this row stores the full history.
        previous_id = None
        items = join_items(response.previous_items, items)
    row = (response.id, previous_id, created, items, response.body, owner_id)
    db.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
    output_rows = [(item_id, response.id) for item_id in response.output_ids]
    db.executemany("REPLACE INTO outputs VALUES (?, ?)", output_rows)


def delete_row(db: sqlite3.Connection, response_id: str) -> str | None:
    """Delete a response, or make it a tombstone if it has a successor.

    Return its predecessor's id if that is a tombstone, which may now be unreferenced.
    """
    query = f"SELECT previous FROM responses WHERE id = ? AND {_HAS_NO_SUCCESSOR}"
    row = db.execute(query, (response_id,)).fetchone()
    if row is None:
        query = "UPDATE responses SET created = NULL, body = NULL WHERE id = ? AND created > 0"
        db.execute(query, (response_id,))
        return None
    previous_id: str | None = row[0]
    db.execute("DELETE FROM responses WHERE id = ?", (response_id,))
    query = "SELECT 1 FROM responses WHERE id = ? AND created IS NULL"
    is_tombstone = db.execute(query, (previous_id,)).fetchone() is not None
    return previous_id if is_tombstone else None


def select_expired(db: sqlite3.Connection) -> list[str]:
    """Return a batch of ids: expired responses, and tombstones left by an interrupted deletion."""
    now = time.time()
    days_by_owner = dict(db.execute("SELECT id, days FROM owners WHERE days IS NOT NULL"))
    # A legacy row could belong to any server, so the longest retention applies to it. For the
    # first day after the migration it is at least the default, as a server may not have started.
    (migration_time,) = db.execute("SELECT migrated FROM metadata").fetchone()
    min_legacy_days = StoreSettings().days if now < migration_time + DAY_SECONDS else 0
    days_by_owner[LEGACY_OWNER_ID] = max(min_legacy_days, *days_by_owner.values())
    for owner_id, days in days_by_owner.items():
        rows = db.execute(_SELECT_EXPIRED, (owner_id, now - days * DAY_SECONDS)).fetchall()
        if rows:
            return [response_id for (response_id,) in rows]
    return [response_id for (response_id,) in db.execute(_SELECT_UNREFERENCED_TOMBSTONES)]
