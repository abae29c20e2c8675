"""The state of the Responses API: expanding a request's history, and storing its response.

Back ends are stateless, so `previous_response_id` and `item_reference` are resolved here.
"""

import asyncio
from collections import defaultdict
from typing import Any

from msgspec import Raw, Struct, json, structs

from callwright.conversation import RawRequest
from callwright.limits import Limits
from callwright.server.errors import HttpError
from callwright.server.request_body import check_byte_count, check_value_count, run_by_size
from callwright.server.stores.protocol import (
    ResponseStore,
    StoredResponse,
    join_items,
    redact_items,
)

_EXPANDED_SUBJECT = "The request with its stored history"
_LARGE_STORED_FIELDS = ("input", "instructions", "tools")


class _ItemHeader(Struct, gc=False):
    """The fields that identify an item. The dialect validates their types later."""

    type: Any = None
    id: Any = None
    role: Any = None

    @property
    def is_reference(self) -> bool:
        if not isinstance(self.id, str):
            return False
        # References and messages can both omit `type`, but only a message has a role.
        return self.type == "item_reference" or (self.type is None and self.role is None)


class _ResponseOutput(Struct):
    output: list[Raw]


_decode_header = json.Decoder(_ItemHeader).decode
_decode_headers = json.Decoder(list[_ItemHeader]).decode
_decode_items = json.Decoder(list[Raw]).decode
_decode_output = json.Decoder(_ResponseOutput).decode
_decode_optional_string = json.Decoder(str | None).decode


class StoredTurn:
    """One Responses request's use of the store."""

    def __init__(self, raw_request: RawRequest, store: ResponseStore) -> None:
        self._raw_request = raw_request
        self._store = store
        self._input = bytes(raw_request.fields.get("input", b"null"))
        self._should_store = bytes(raw_request.fields.get("store", b"")) != b"false"
        self._previous_id: str | None = None
        self._previous_items = b""
        self._resolved_items: list[Raw] | None = None  # The input, if a reference was resolved.

    async def expand_request(self, limits: Limits) -> RawRequest | None:
        """Return the request with stored items inserted in `input`, or None if it needs none."""
        try:
            previous_id, references = await run_by_size(len(self._input), self._find_references)
        except (ValueError, RecursionError):
            return None  # A field is invalid, which the dialect reports when it decodes it.
        if previous_id:
            await self._load_history(previous_id)
        if references:
            await self._resolve_references(references)
        if not previous_id and not self._resolved_items:
            return None

        # Many references can name one large item, so the size is checked before they are joined.
        check_byte_count(sum(map(len, self._resolved_items or ())), limits, _EXPANDED_SUBJECT)
        expanded_input = b"[%b]" % join_items(self._previous_items, self._join_input_items())
        fields = self._raw_request.fields | {"input": Raw(expanded_input)}
        body = json.encode(fields)
        check_byte_count(len(body), limits, _EXPANDED_SUBJECT)
        await run_by_size(len(body), check_value_count, [body], limits, _EXPANDED_SUBJECT)
        return structs.replace(self._raw_request, fields=fields)

    async def check_storable(self) -> None:
        """Raise a StoreError now, instead of after the model has generated a response."""
        if self._should_store:
            fields = self._raw_request.fields
            request_bytes = sum(len(fields.get(name, b"")) for name in _LARGE_STORED_FIELDS)
            await self._store.check_writable(request_bytes)

    async def store_response(self, response: dict[str, Any]) -> None:
        """Store `response` with this turn's input, unless the request has `store: false`."""
        if not self._should_store:
            return
        body = json.encode(response)
        output_items = _decode_output(body).output
        items = join_items(self._join_input_items(), *output_items)
        stored_response = StoredResponse(
            id=response["id"],
            body=body,
            items=await run_by_size(len(items), redact_items, items),
            output_ids=list(_build_item_index(output_items)),
            previous_id=self._previous_id,
            previous_items=self._previous_items,
        )
        await self._store.insert_response(stored_response)

    def _find_references(self) -> tuple[str | None, dict[int, str]]:
        """Return `previous_response_id`, and the referenced item ids by their index in `input`."""
        fields = self._raw_request.fields
        previous_id = _decode_optional_string(fields.get("previous_response_id", b"null"))
        if self._input == b"null" or self._input.startswith(b'"'):
            return previous_id, {}
        headers = _decode_headers(self._input)
        references = {index: item.id for index, item in enumerate(headers) if item.is_reference}
        return previous_id, references

    def _join_input_items(self) -> bytes:
        if self._resolved_items:
            return join_items(*self._resolved_items)
        if self._input.startswith(b'"'):
            return b'{"role":"user","content":%b}' % self._input
        if self._input.startswith(b"["):
            return self._input[1:-1].strip()
        return b""

    async def _load_history(self, previous_id: str) -> None:
        items = await self._store.get_history(previous_id)
        if items is None:
            message = (
                f"Previous response with id {previous_id[:80]!r} not found: "
                "deleted, expired or not stored."
            )
            raise HttpError(
                400, "previous_response_not_found", message, param="previous_response_id"
            )
        self._previous_id = previous_id
        self._previous_items = items

    async def _resolve_references(self, references: dict[int, str]) -> None:
        """An id that is not stored stays a reference, which an upstream may resolve."""
        # The client may read this history, so any unique id in it is safe, even a predictable one.
        history_items = await asyncio.to_thread(_build_history_index, self._previous_items)
        bodies = await self._store.find_bodies(list({*references.values()} - history_items.keys()))
        items_by_id = await asyncio.to_thread(_build_output_index, bodies) | history_items
        items = await run_by_size(len(self._input), _decode_items, self._input)
        for index, item_id in references.items():
            if item_id in items_by_id:
                items[index] = items_by_id[item_id]
                self._resolved_items = items


def _build_item_index(items: list[Raw]) -> dict[str, Raw]:
    """Return the items that have an id, by id."""
    items_by_id = {}
    for item in items:
        item_id = _decode_header(item).id
        if isinstance(item_id, str):
            items_by_id[item_id] = item
    return items_by_id


def _build_output_index(bodies: list[bytes]) -> dict[str, Raw]:
    return _build_item_index([item for body in bodies for item in _decode_output(body).output])


def _build_history_index(joined_items: bytes) -> dict[str, Raw]:
    """Return the items by id, without unresolved references and ids that several items have."""
    items_by_id = defaultdict(list)
    for item in _decode_items(b"[%b]" % joined_items):
        header = _decode_header(item)
        if isinstance(header.id, str) and not header.is_reference:
            items_by_id[header.id].append(item)
    return {item_id: items[0] for item_id, items in items_by_id.items() if len(items) == 1}
