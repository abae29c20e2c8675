"""Relays a Responses API response to a Responses client."""

from typing import override

from msgspec import Raw
from msgspec.json import encode

from callwright.conversation import Json
from callwright.dialects.credentials import may_contain_credentials, remove_credentials
from callwright.dialects.response_encoder import as_object
from callwright.dialects.response_relay import (
    RelayDecoder,
    ResponseRelay,
    has_recovered_text,
    replace_calls,
    select_encoded_events,
)
from callwright.dialects.responses.items import is_call
from callwright.dialects.responses.response_decoder import ItemState, ResponsesResponseDecoder
from callwright.dialects.responses.response_encoder import ResponsesResponseEncoder
from callwright.dialects.stop_reasons import NORMAL_STOP_REASONS
from callwright.events import Event, Finish, Relayed
from callwright.jsontext import decode_object

# The response fields that this server determines, so the upstream's values are not relayed.
_LOCAL_FIELDS = ("id", "store", "previous_response_id", "output", "status", "error")
_MESSAGE_EVENT_PREFIXES = ("response.output_text.", "response.refusal.")
_CONTENT_EVENT_PREFIXES = (
    "response.content_part.",
    "response.output_text.",
    "response.reasoning_text.",
)


class ResponsesRelayDecoder(RelayDecoder, ResponsesResponseDecoder):
    """Decodes Responses, and emits its events for `ResponsesResponseRelay`."""

    @override
    def _initialize_state(self) -> None:
        super()._initialize_state()
        # The `done` events of built-in calls that are complete only if the response is.
        self._unconfirmed_events: list[Relayed] = []

    @override
    def _forward_item(
        self, state: ItemState, index: int | None, raw_item: Raw, payload: bytes | None
    ) -> None:
        """Emit the item's `added` and `done` events, building any that the upstream omitted."""
        self._count_bytes(len(raw_item))
        if not state.is_announced:
            added_payload = None if state.is_done else payload
            self._emit_event(Relayed(added_payload or _encode_item_event("added", index, raw_item)))
        if not state.is_done:
            return
        done_event = Relayed(payload or _encode_item_event("done", index, raw_item))
        # Clients execute a built-in call when they receive its `done` event.
        is_client_call = state.builtin_call is not None and state.builtin_call.is_client_executed
        if is_client_call and state.is_truncated:
            return
        if is_client_call and state.status == "in_progress":
            self._unconfirmed_events.append(done_event)
        else:
            self._emit_event(done_event)

    @override
    def _finish_turn(self) -> None:
        if not self.is_finished and self._stop_reason in NORMAL_STOP_REASONS:
            for event in self._unconfirmed_events:
                self._emit_event(event)
        super()._finish_turn()


class ResponsesResponseRelay(ResponseRelay[ResponsesResponseEncoder]):
    """Relays every item except the client's calls, renumbered to follow the encoder's items."""

    text_start_types = ("response.output_item.added", "response.content_part.added")

    def __init__(self, encoder: ResponsesResponseEncoder) -> None:
        super().__init__(encoder)
        # The client's output index, by the `repr` of the upstream's output index and item id.
        self._output_indexes: dict[str, int] = {}
        self._latest_index: int | None = None  # The client's index of the latest relayed item.
        self._text_deltas: list[str] | None = None  # Those of the latest item, an open message.

    @override
    def _starts_text(self, event: Json) -> bool:
        return _is_message(as_object(event.get("item") or event.get("part")))

    @override
    def _transfer_open_text(self) -> None:
        if self._text_deltas is not None:
            self._encoder.continue_message(self._text_deltas)

    @override
    def _remove_text(self, event: Json) -> bool:
        is_text_event = str(event.get("type")).startswith(_MESSAGE_EVENT_PREFIXES)
        return not is_text_event and not self._starts_text(event)

    @override
    def decode_payload(self, data: bytes) -> Json | None:
        """Remove credentials, because a response repeats the request's tools."""
        value = decode_object(data)
        is_text_delta = value is not None and type(value.get("delta")) is str
        if not is_text_delta and may_contain_credentials(data):
            remove_credentials(value)
        return value

    @override
    def _write_event(self, event: Json) -> None:
        encoder = self._encoder
        if "response" in event:
            self._update_envelope(as_object(event["response"]))
            encoder.start_stream()
            return
        if not encoder.is_started:
            encoder.start_stream()
        # Some servers omit indexes that the SDK requires, or number their items differently.
        event_type = event.get("type")
        if event_type == "response.output_text.delta":  # The fast path, for most events.
            if self._text_deltas is not None:
                self._text_deltas.append(event.get("delta") or "")
            index = self._output_indexes.get(repr(event.get("item_id")))
            if index is not None:
                event["output_index"] = index
                event.setdefault("content_index", 0)
                encoder.write_event(event)
                return
        item = as_object(event.get("item"))
        identifiers = (item.get("id"), event.get("item_id"), event.get("output_index"))
        keys = [repr(identifier) for identifier in identifiers if identifier is not None]
        if event_type == "response.output_item.added":
            encoder.end_text_item()
            self._text_deltas = [] if _is_message(item) else None
            self._latest_index = len(encoder.output)
            self._output_indexes |= dict.fromkeys(keys, self._latest_index)
            encoder.output.append(item)
        if keys or "item" in event:
            index = self._find_output_index(keys)
            if index is None:
                return  # Its item is unknown, so the client could apply it to a call.
            event["output_index"] = index
            if event_type == "response.output_item.done":
                encoder.output[index] = item
                self._text_deltas = None
        if str(event_type).startswith(_CONTENT_EVENT_PREFIXES):
            event.setdefault("content_index", 0)
        encoder.write_event(event)

    def _find_output_index(self, keys: list[str]) -> int | None:
        for key in keys:
            if key in self._output_indexes:
                return self._output_indexes[key]
        return self._latest_index

    def _update_envelope(self, response: Json) -> None:
        fields = {key: value for key, value in response.items() if key not in _LOCAL_FIELDS}
        self._encoder.envelope |= fields

    @override
    def _relay_finish(self, finish: Finish) -> None:
        if self._relays_text:
            self._encoder.write_final_event(finish)
        else:
            self._encoder.write_finish(finish)  # It writes the refusal, which was not relayed.

    @override
    def build_body(self, events: list[Event], upstream_body: Json) -> Json:
        self._update_envelope(upstream_body)
        body = self._encoder.build_body(select_encoded_events(events))
        items = upstream_body["output"]
        if has_recovered_text(events):
            items = [item for item in items if not (_is_message(item) or _is_call_item(item))]
            body["output"] = items + body["output"]
        else:
            validated_calls = [item for item in body["output"] if _is_call_item(item)]
            body["output"] = replace_calls(items, _is_call_item, validated_calls)
        return body


def _encode_item_event(stage: str, index: int | None, raw_item: Raw) -> bytes:
    event_type = f"response.output_item.{stage}"
    return encode({"type": event_type, "output_index": index, "item": raw_item})


def _is_message(item_or_part: Json) -> bool:
    return item_or_part.get("type") in ("message", "output_text", "refusal")


def _is_call_item(item: Json) -> bool:
    return is_call(item.get("type"), item.get("execution"))
