"""Decodes a Responses API response into events."""

import re
from typing import Any, override

import msgspec
from msgspec import Raw, Struct

from callwright.dialects.arguments import extract_arguments, unwrap_custom_input
from callwright.dialects.failures import decode_upstream_error
from callwright.dialects.openai.usage import OpenAIUsage
from callwright.dialects.response_decoder import PendingCall, ResponseDecoder, build_tagged_decoder
from callwright.dialects.responses.builtin_tools import BuiltinCallClassifier
from callwright.dialects.responses.items import CALL_TYPES, TOOL_SEARCH, is_call
from callwright.dialects.stop_reasons import STOP_REASONS
from callwright.errors import BackendError
from callwright.events import BuiltinCall, TextEnd
from callwright.jsontext import decode_lossless
from callwright.tools import qualify_tool_name

_CALL_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_CALL_EVENT_PREFIXES = ("response.function_call_arguments.", "response.custom_tool_call_input.")
_REASONING_DELTAS = (
    "response.reasoning_text.delta",
    "response.reasoning_summary_text.delta",
    "response.reasoning.delta",
)
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_VALID_ITEM_STATUSES = (None, "", "completed", "in_progress", "incomplete")
# The start of a JSON object, or of an array of objects or strings. It does not match commentary
# such as "[1/3] Searching" or "{thinking}".
_match_json_start = re.compile(r'\s*+(?:\[\s*+)?(?:\{\s*+|(?<=\[))"').match
_MAX_JSON_START_DELTAS = 32


class _ContentPart(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct, gc=False):
    type: str = ""
    id: str | None = None
    status: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Raw] | None = None
    input: str | None = None
    execution: str | None = None
    phase: str | None = None
    content: list[_ContentPart] | None = None
    summary: list[_ContentPart] | None = None
    encrypted_content: str | None = None


class _IncompleteDetails(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[Raw] | None = None
    usage: OpenAIUsage | None = None
    incomplete_details: _IncompleteDetails | None = None
    error: Any = None

    @property
    def incomplete_reason(self) -> str:
        return (self.incomplete_details and self.incomplete_details.reason) or ""


class _Event(Struct, gc=False):
    type: str = ""
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int = 0
    delta: Any = None
    arguments: Any = None
    input: Any = None
    item: Raw = Raw()
    response: _Response | None = None
    error: Any = None


class ItemState(Struct):
    """What the events so far have shown of one output item."""

    call: PendingCall | None = None  # Set if the item calls a tool that the client described.
    builtin_call: BuiltinCall | None = None  # Set if it calls a tool that the provider defines.
    status: str | None = None
    phase: str | None = None
    has_deltas: bool = False  # Its text or reasoning arrived as deltas.
    summary_index: int = 0
    is_announced: bool = False  # An earlier event contained the item.
    is_done: bool = False
    is_truncated: bool = False


_decode_event = build_tagged_decoder(
    _Event, ("response.output_item.", *_CALL_DELTAS, *_FINAL_EVENTS, "error")
)
_decode_item = build_tagged_decoder(_Item, (*CALL_TYPES, "message", "reasoning"))
_decode_response = msgspec.json.Decoder(_Response).decode


class ResponsesResponseDecoder(ResponseDecoder):
    """Decodes the output items of a response, including those that no event announced."""

    @override
    def _initialize_state(self) -> None:
        self._items: dict[int | str | None, ItemState] = {}  # By index, by id and by call id.
        self._latest_item: ItemState | None = None
        self._unannounced_items: dict[str, ItemState] = {}  # By type. Each began with a delta.
        self._classifier = BuiltinCallClassifier(self._request)
        self._has_truncated_item = False
        # A client of another dialect would take commentary for part of the JSON that it requested,
        # so it receives commentary as reasoning.
        source = self._request.raw
        is_other_dialect = source is not None and source.dialect != "responses"
        self._separates_commentary = is_other_dialect and self._request.response_format is not None
        # The text of a message whose phase is not known yet. None once it is evidently JSON.
        self._unlabeled_text: list[str] | None = []

    @override
    def _handle_payload(self, payload: bytes) -> None:
        if payload.startswith(b"[DONE]"):
            return
        event = _decode_event(payload)
        event_type = event.type
        if event_type == "response.function_call_arguments.delta":
            state = self._items.get(event.item_id)
            if state and state.call and event.delta and type(event.delta) is str:
                self._add_arguments(state.call, event.delta)  # The fast path, for most events.
                return
        if event_type.startswith(_CALL_EVENT_PREFIXES):
            self._handle_arguments_event(event)
        elif event_type in ("response.output_item.added", "response.output_item.done"):
            self._handle_item_event(event, payload)
        elif event_type == "error" or (not event_type and event.error):
            raise decode_upstream_error(payload)
        elif event_type in _FINAL_EVENTS:
            self._handle_final_event(event, payload)
        else:
            self._forward_payload(payload)
            if event.delta:
                self._handle_delta(event)

    @override
    def _handle_body(self, body: bytes) -> None:
        response = _decode_response(body)
        self._read_status(response, response.status, body)
        if response.output is None:
            raise ValueError("it has no output")
        for raw_item in response.output:
            item = _decode_item(raw_item)
            state = self._create_item_state(item, raw_item)
            self._update_item(state, item, raw_item, is_done=True)
            self._complete_item(state, item, raw_item)
        self._end_response(response)

    def _find_event_item(self, event: _Event) -> ItemState | None:
        items = self._items
        return items.get(event.item_id) or items.get(event.output_index) or self._latest_item

    def _handle_arguments_event(self, event: _Event) -> None:
        state = self._find_event_item(event)
        if state is None or state.call is None:
            raise ValueError("it has arguments outside a call")
        if event.type in _CALL_DELTAS and (text := _get_delta_text(event)):
            self._add_arguments(state.call, text)
            return
        arguments = event.arguments or event.input
        if type(arguments) is str:
            self._add_missing_arguments(state.call, arguments)

    def _handle_delta(self, event: _Event) -> None:
        state = self._find_event_item(event)
        if state is None or state.is_done:
            item_type = "reasoning" if event.type in _REASONING_DELTAS else "message"
            state = self._unannounced_items.setdefault(item_type, ItemState())
        if event.type == "response.output_text.delta":
            if self._separates_commentary:
                self._emit_phased_text(_get_delta_text(event), state.phase)
            else:
                self._emit_text(_get_delta_text(event))
        elif event.type == "response.refusal.delta":
            self._add_refusal(_get_delta_text(event))
        elif event.type in _REASONING_DELTAS:
            starts_summary_part = state.has_deltas and event.summary_index != state.summary_index
            state.summary_index = event.summary_index
            separator = "\n\n" if starts_summary_part else ""
            self._emit_reasoning(separator + _get_delta_text(event))
        else:
            return
        state.has_deltas = True

    def _emit_phased_text(self, text: str, phase: str | None) -> None:
        """Emit commentary as reasoning, and other text as text."""
        if phase == "commentary":
            self._emit_reasoning(text)
        elif phase or self._unlabeled_text is None:
            self._emit_text(text)
        else:
            # The phase may arrive only when the item is done. Many servers never send one, so
            # JSON is streamed without waiting for it.
            self._count_bytes(len(text))
            self._unlabeled_text.append(text)
            if len(self._unlabeled_text) > _MAX_JSON_START_DELTAS:
                return
            message_start = "".join(self._unlabeled_text)
            if _match_json_start(message_start):
                self._unlabeled_text = None
                self._emit_text(message_start)

    def _end_message(self, phase: str | None) -> None:
        text = "".join(self._unlabeled_text or ())
        self._unlabeled_text = []
        if self._separates_commentary and phase == "commentary":
            self._emit_reasoning(text)
            phase = None  # Text that was already emitted is part of the client's JSON.
        else:
            self._emit_text(text)
        self._count_bytes(len(phase or ""))
        self._emit_event(TextEnd(phase))

    def _handle_item_event(self, event: _Event, payload: bytes) -> None:
        item = _decode_item(event.item)
        index = event.output_index
        is_done = event.type == "response.output_item.done"
        state = None
        if is_done:
            open_items = (state for state in self._find_items(index, item) if not state.is_done)
            state = next(open_items, self._items.get(index))
        self._handle_streamed_item(state, index, item, event.item, is_done, payload)

    def _handle_final_event(self, event: _Event, payload: bytes) -> None:
        response = event.response or _Response()
        self._read_status(response, event.type.removeprefix("response."), payload)
        for index, raw_item in enumerate(response.output or ()):  # Some items appear only here.
            item = _decode_item(raw_item)
            state = next(iter(self._find_items(index, item)), None)
            self._handle_streamed_item(state, index, item, raw_item, is_done=True, payload=None)
        self._forward_payload(payload)
        self._end_response(response)
        self._finish_turn()

    def _find_items(self, index: int | None, item: _Item) -> list[ItemState]:
        """Return the known items that `item` may be. No single key is reliable on every server."""
        keys = (item.id, item.call_id, index)
        return [self._items[key] for key in keys if key in self._items]

    def _handle_streamed_item(
        self,
        state: ItemState | None,
        index: int | None,
        item: _Item,
        raw_item: Raw,
        is_done: bool,
        payload: bytes | None,
    ) -> None:
        """Handle one appearance of an item in a stream.

        `state` is None for a new item. `payload` is None for an item in the final event.
        """
        if state is None:
            state = self._create_item_state(item, raw_item)
            self._latest_item = state
            keys = (index, item.id, item.call_id)
            self._items |= {key: state for key in keys if key is not None}
        elif (state.call is not None) != is_call(item.type, item.execution):
            raise ValueError("one of its items changed type")
        elif state.is_done:
            return
        self._update_item(state, item, raw_item, is_done)
        if state.call is None:
            self._forward_item(state, index, raw_item, payload)
        state.is_announced = True
        if is_done:
            self._complete_item(state, item, raw_item)

    def _forward_item(
        self, state: ItemState, index: int | None, raw_item: Raw, payload: bytes | None
    ) -> None:
        """Receive a streamed item that is safe to relay. Conversion has no use for it."""

    def _create_item_state(self, item: _Item, raw_item: Raw) -> ItemState:
        self._count_bytes(len(item.id or "") + len(item.call_id or ""))
        if not is_call(item.type, item.execution):
            return self._unannounced_items.pop(item.type, None) or ItemState()
        if item.type not in CALL_TYPES and not self._classifier.allows_client_search():
            self._emit_event(BuiltinCall(item.type, is_client_executed=True, is_declared=False))
        is_custom = item.type == "custom_tool_call"
        call = self._add_call(item.call_id or "", _get_tool_name(item), is_custom, raw_item)
        return ItemState(call)

    def _update_item(self, state: ItemState, item: _Item, raw_item: Raw, is_done: bool) -> None:
        state.is_done = is_done
        state.status = item.status
        state.phase = item.phase or state.phase
        if state.call is None and item.type not in ("message", "reasoning"):
            # An item is classified at each of its events, because the last one can differ.
            builtin_call = self._classifier.classify_item(raw_item)
            if builtin_call is not None and builtin_call != state.builtin_call:
                state.builtin_call = builtin_call
                self._emit_builtin_call(builtin_call)
        if is_done and self._is_item_truncated(state, item):
            state.is_truncated = True
            self._has_truncated_item = True

    def _is_item_truncated(self, state: ItemState, item: _Item) -> bool:
        """Return whether a message or a client's call was truncated. Raises if it failed."""
        is_client_builtin = state.builtin_call is not None and state.builtin_call.is_client_executed
        if not (state.call or is_client_builtin or item.type == "message"):
            return False
        if item.status not in _VALID_ITEM_STATUSES and not is_client_builtin:
            raise BackendError(f"An upstream {item.type} item has the status {item.status!r:.200}.")
        if item.status != "in_progress":
            return item.status == "incomplete"
        # Some servers never update the status, so `in_progress` alone does not show truncation.
        lacks_arguments = state.call and not state.call.argument_deltas and not item.arguments
        return bool(lacks_arguments) or self._stop_reason in ("length", "refusal")

    def _complete_item(self, state: ItemState, item: _Item, raw_item: Raw) -> None:
        parts = [] if state.has_deltas else item.content or item.summary or []
        if state.call:
            self._complete_call(state.call, item, raw_item)
        elif item.type == "message":
            for part in parts:
                if self._separates_commentary:
                    self._emit_phased_text(part.text or "", state.phase)
                else:
                    self._emit_text(part.text)
                self._add_refusal(part.refusal)
            self._end_message(state.phase)
        elif item.type == "reasoning":
            self._emit_reasoning("\n\n".join([part.text for part in parts if part.text]))
            # Compatible servers also accept their unencrypted reasoning items in the history.
            if item.encrypted_content or (item.content and not self._upstream.is_vendor):
                signature = decode_lossless(raw_item)
                signature.pop("status", None)
                self._emit_signature(signature, len(raw_item))

    def _complete_call(self, call: PendingCall, item: _Item, raw_item: Raw) -> None:
        if not call.is_started:
            call.name = call.name or _get_tool_name(item)
            call.raw_json = self._copy_call_json(raw_item)
        arguments = item.input if call.is_custom else item.arguments
        self._add_missing_arguments(call, extract_arguments(arguments, raw_item))
        if item.status in ("incomplete", "in_progress"):
            call.is_complete = False
        elif item.status == "completed" and (call.is_custom or not call.argument_deltas):
            call.is_complete = True  # Such a call has no JSON that would show its completion.

    def _add_missing_arguments(self, call: PendingCall, final_arguments: str) -> None:
        """Add the suffix of `final_arguments` that the deltas lacked, unless they conflict."""
        received = "".join(call.argument_deltas)
        if call.is_custom:
            received = unwrap_custom_input(received, is_finished=False)
        if final_arguments.startswith(received):
            self._add_arguments(call, final_arguments[len(received) :])

    def _read_status(self, response: _Response, event_status: str | None, payload: bytes) -> None:
        """Set the stop reason from the statuses of the response and of its final event.

        Raises for any status other than `completed` and `incomplete`.
        """
        statuses = (event_status, response.status)
        if response.error or "failed" in statuses:
            raise decode_upstream_error(payload)
        if response.status not in (None, "completed", "incomplete"):
            status = f"{response.status!r:.200}"
            raise BackendError(f"The upstream did not complete the turn (status {status}).")
        if "incomplete" in statuses:
            is_filtered = STOP_REASONS.get(response.incomplete_reason.lower()) == "refusal"
            self._stop_reason = "refusal" if is_filtered else "length"
        elif "completed" in statuses:
            self._set_stop_reason(response.incomplete_reason or "completed")

    def _end_response(self, response: _Response) -> None:
        self._usage = (response.usage or OpenAIUsage()).to_usage()
        if self._unlabeled_text:
            self._end_message(None)
        if self._has_truncated_item:
            self._set_stop_reason("length")
        reason = response.incomplete_reason.lower()
        if self._calls and reason and reason not in STOP_REASONS:
            self._calls[-1].is_complete = False  # An unknown reason may have interrupted the call.


def _get_tool_name(item: _Item) -> str:
    if item.type not in CALL_TYPES:
        return TOOL_SEARCH
    return qualify_tool_name(item.namespace, item.name) if item.name else ""


def _get_delta_text(event: _Event) -> str:
    if event.delta is not None and type(event.delta) is not str:
        raise ValueError("one of its deltas is not a string")
    return event.delta or ""
