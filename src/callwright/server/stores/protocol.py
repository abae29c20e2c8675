"""The interface, records and errors of a response store, independent of its database."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Raw, Struct

from callwright.dialects.credentials import redact_body


class StoredResponse(Struct):
    """One turn of a Responses conversation. Its items are in the format of `join_items`."""

    id: str
    body: bytes  # The response, as the client received it.
    items: bytes  # The input and output items of this turn only.
    output_ids: list[str]
    previous_id: str | None
    previous_items: bytes  # The history of `previous_id`, in case it is deleted before the insert.


class ResponseStore(Protocol):
    """The stored responses of one API key. Every method except `close` can raise a StoreError."""

    @property
    def location(self) -> str:
        """The database's path or address for the log, without credentials."""

    async def open(self) -> None:
        """Prepare the database. If this fails, later calls try again."""

    async def close(self) -> None:
        """Release the connection. This is valid even if `open` failed."""

    async def check_writable(self, request_bytes: int) -> None:
        """Raise the error that storing the response to a request of this size would raise."""

    async def insert_response(self, response: StoredResponse) -> None:
        """Return once `response` would survive this process being killed."""

    async def get_body(self, response_id: str) -> bytes | None:
        """Return the response as the client received it, or None if it is not stored."""

    async def get_history(self, response_id: str) -> bytes | None:
        """Return the conversation's joined items through `response_id`, or None if not stored."""

    async def find_bodies(self, item_ids: Sequence[str]) -> list[bytes]:
        """Return the bodies of the responses whose output contains any of `item_ids`."""

    async def delete_response(self, response_id: str) -> bool:
        """Return whether the response existed. Its items remain while it has a successor."""

    async def delete_expired(self) -> None:
        """Delete the responses that are older than `store.days`."""


class StoreError(Exception):
    """The base class of a store's errors."""


class StoreUnavailableError(StoreError):
    """The database cannot be read or written. The message is the cause, without a path."""


class StoreCapacityError(StoreError):
    """One conversation is larger than `store.bytes`."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(f"This conversation exceeds the store's capacity of {max_bytes} bytes")


class UnsafeItemIdError(StoreError):
    """An item id is predictable or repeated, so it does not identify one client's item."""

    def __init__(self, item_id: str) -> None:
        super().__init__(f"The item id {item_id[:80]!r} is predictable or repeated")


def join_items(*items: bytes | Raw) -> bytes:
    """Return a JSON array without its brackets, so that histories concatenate without parsing."""
    return b",".join(item for item in items if len(item))


def redact_items(items: bytes) -> bytes:
    """Return joined `items` without the credentials of any MCP tools that they define."""
    return redact_body(b"[%b]" % items)[1:-1]
