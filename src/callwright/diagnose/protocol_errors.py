"""Decode a response without repairing it, and find its protocol errors.

The dialects' readers tolerate these errors, but clients do not.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from callwright.conversation import Json, Request
from callwright.dialects import Dialect
from callwright.dialects.failures import decode_upstream_error
from callwright.dialects.request_encoder import UpstreamProfile
from callwright.dialects.sse import EventSplitter
from callwright.errors import BackendError, CallwrightError, PolicyViolation, ResponseDecodeError
from callwright.events import Event, Turn
from callwright.jsontext import decode_object, is_json_object

type ProtocolErrorCategory = Literal["unreadable", "order", "assembly", "calls", "stop", "finished"]
type ProtocolErrors = Iterator[tuple[ProtocolErrorCategory, str]]

_EVENT_NAME = re.compile(rb"^event: ?(\S+)", re.MULTILINE)
# The Responses API has no stop reason for calls.
_CALL_STOP_REASONS = {"chat": "tool_calls", "messages": "tool_use"}
_BLOCK_TYPE_BY_DELTA = {
    "text_delta": "text",
    "input_json_delta": "tool_use",
    "thinking_delta": "thinking",
}
_CALL_END_EVENTS = (
    "content_block_stop",
    "response.function_call_arguments.done",
    "response.output_item.done",
)


class DecodedResponse(Struct):
    events: list[Event] = []
    error: BackendError | None = None  # The error that the endpoint sent instead of a turn.
    # The first error of each category. If `error` is set, the only category is "finished", which
    # means that a client could have executed a call before the error arrived.
    protocol_errors: dict[ProtocolErrorCategory, str] = {}

    @property
    def turn(self) -> Turn:
        return Turn.from_events(self.events)


def decode_response(
    dialect: Dialect, request: Request, body: bytes, streamed: bool
) -> DecodedResponse:
    payloads = [body]
    if streamed:
        splitter = EventSplitter(len(body))
        payloads = splitter.split_chunk(body) + splitter.finish_stream()
    objects = [decode_object(payload) or {} for payload in payloads]
    response = DecodedResponse()
    errors = response.protocol_errors
    for payload, fields in zip(payloads, objects, strict=True):
        if fields.get("error") or fields.get("type") in ("error", "response.failed"):
            response.error = decode_upstream_error(payload)
            # A client cannot execute a call whose events have the wrong types either.
            with contextlib.suppress(AttributeError, TypeError):
                if _has_executable_call(objects):
                    errors["finished"] = "a call looked finished before the error"
            return response
    reader = dialect.create_response_decoder(request, UpstreamProfile(dialect.name, request.model))
    try:
        if streamed:
            response.events = reader.decode_payloads(payloads) + reader.finish_stream()
        else:
            response.events = reader.decode_body(body)
    except CallwrightError as error:
        category: ProtocolErrorCategory = (
            "calls" if isinstance(error, PolicyViolation) else "unreadable"
        )
        if isinstance(error, ResponseDecodeError):
            errors[category] = f"the {error.detail}"
        else:
            errors[category] = error.message.rstrip(".")
        return response
    objects = [fields for fields in objects if fields]
    checks = [
        _check_calls(response.turn, objects),
        _check_stop_reason(dialect, request, response.turn, objects, streamed),
    ]
    if streamed:
        checks.append(_check_stream(dialect, body, objects))
    try:
        for category, message in itertools.chain(*checks):
            errors.setdefault(category, message)
    except (AttributeError, KeyError, TypeError) as error:
        errors.setdefault("order", f"an event has a missing or invalid field: {error}")
    return response


def decode_arguments(arguments: str) -> Any:
    """Return a value that compares equal regardless of whitespace. Invalid JSON stays text."""
    try:
        return msgspec.json.decode(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments


def _iterate_choices(objects: list[Json]) -> Iterator[Json]:
    for fields in objects:
        yield from fields.get("choices") or ()


def _check_calls(turn: Turn, objects: list[Json]) -> ProtocolErrors:
    call_ids = [call.id for call in turn.calls]
    if not all(call_ids):
        yield "calls", "a call has no id"
    if len(set(call_ids)) < len(call_ids):
        yield "calls", "two calls have the same id"
    items: list[Json] = []
    for choice in _iterate_choices(objects):
        message = choice.get("message") or {}
        items += message.get("tool_calls") or ()
    for fields in objects:
        items += fields.get("output") or ()
    for item in items:
        function = item.get("function", item)
        if isinstance(function.get("arguments"), dict):
            yield "calls", "arguments is an object, where clients expect a string of JSON"


def _check_stop_reason(
    dialect: Dialect, request: Request, turn: Turn, objects: list[Json], streamed: bool
) -> ProtocolErrors:
    if dialect.name not in _CALL_STOP_REASONS or not turn.finish or turn.finish.reason != "end":
        return
    reasons = [choice.get("finish_reason") for choice in _iterate_choices(objects)]
    reasons += [(fields.get("delta") or fields).get("stop_reason") for fields in objects]
    reason = next(filter(None, reasons), None)
    if reason is None:
        # In a stream, the event that ends the turn is missing.
        yield "order" if streamed else "stop", "the turn has no stop reason"
        return
    # OpenAI itself ends a call to a named tool with "stop".
    if reason == "stop" and request.tool_choice and request.tool_choice.is_named:
        return
    if bool(turn.calls) != (reason == _CALL_STOP_REASONS[dialect.name]):
        content = "calls" if turn.calls else "no call"
        yield "stop", f"a turn with {content} has the stop reason {reason}"


def _check_stream(dialect: Dialect, body: bytes, events: list[Json]) -> ProtocolErrors:
    if dialect.name == "chat":
        yield from _check_chat_stream(events)
        if not body.rstrip().endswith(b"[DONE]"):
            yield "order", "it does not end with [DONE]"
    elif dialect.name == "messages":
        yield from _check_messages_stream(events)
        event_names = [name.decode(errors="replace") for name in _EVENT_NAME.findall(body)]
        if event_names != [event.get("type") for event in events]:
            yield "order", "its `event:` lines are not the types of its events"
    else:
        yield from _check_responses_stream(events)


def _check_chat_stream(events: list[Json]) -> ProtocolErrors:
    call_count = 0
    is_finished = False
    for choice in _iterate_choices(events):
        delta = choice.get("delta") or {}
        if is_finished and (delta.get("content") or delta.get("tool_calls")):
            yield "order", "a delta comes after finish_reason"
        for call in delta.get("tool_calls") or ():
            index = call.get("index")
            function = call.get("function") or {}
            if index == call_count:
                call_count += 1
                if not (call.get("id") and function.get("name")):
                    yield "order", f"the first delta of call {index} lacks its id or name"
            elif index not in range(call_count):
                yield "order", f"a call has the index {index}, where {call_count} is next"
            elif call.get("id") or function.get("name"):
                yield (
                    "assembly",
                    f"call {index} has its id or name again, which clients concatenate",
                )
            if not isinstance(function.get("arguments") or "", str):
                yield "assembly", "an arguments delta is not a string"
        if choice.get("finish_reason"):
            is_finished = True


def _check_messages_stream(events: list[Json]) -> ProtocolErrors:
    events = [event for event in events if event.get("type") != "ping"]
    event_types = [event.get("type") for event in events]
    if event_types[0] != "message_start":
        yield "order", f"the first event is {event_types[0]}, not message_start"
    if event_types[-2:] != ["message_delta", "message_stop"]:
        yield "order", "it does not end with message_delta and message_stop"
    block_count = 0
    open_block = None
    for event_type, event in zip(event_types, events, strict=True):
        index = event.get("index")
        if open_block is not None and event_type in ("content_block_start", "message_delta"):
            yield "order", f"{event_type} comes before block {block_count - 1} has stopped"
        if event_type == "content_block_start":
            if index != block_count:
                yield "order", f"a block has the index {index}, where {block_count} is next"
            block_count += 1
            open_block = event["content_block"]
        elif event_type in ("content_block_delta", "content_block_stop"):
            if open_block is None or index != block_count - 1:
                yield "order", f"{event_type} is for block {index}, which is not open"
            elif event_type == "content_block_stop":
                open_block = None
            else:
                yield from _check_block_delta(open_block, event["delta"])


def _check_block_delta(block: Json, delta: Json) -> ProtocolErrors:
    expected_type = _BLOCK_TYPE_BY_DELTA.get(delta["type"], "")
    if not block["type"].endswith(expected_type):  # This also matches `server_tool_use`.
        yield "order", f"a {block['type']} block gets a {delta['type']}"
    elif block.get("input") and delta.get("partial_json"):
        yield "assembly", "a call has its input both at its start and in deltas"


def _check_responses_stream(events: list[Json]) -> ProtocolErrors:
    first_type = events[0].get("type")
    last_type = events[-1].get("type")
    if first_type != "response.created":
        yield "order", f"the first event is {first_type}, not response.created"
    if last_type not in ("response.completed", "response.incomplete"):
        yield "order", f"the last event is {last_type}, not response.completed"
    numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
    if numbers != sorted(set(numbers)):
        yield "order", "sequence_number does not increase"
    open_items: dict[Any, list[str]] = {}  # The argument deltas of each open item.
    streamed_calls: list[Any] = []
    for event in events:
        event_type = event["type"]
        item = event.get("item") or {}
        key = event.get("output_index", event.get("item_id") or item.get("id"))
        final_fields = item or event
        if event_type == "response.output_item.added":
            open_items[key] = []
        elif key is not None and key not in open_items:
            yield "order", f"{event_type} is for item {key}, which is not open"
        elif event_type == "response.function_call_arguments.delta":
            open_items[key].append(event["delta"])
        elif "arguments" in final_fields and open_items.get(key):
            streamed_arguments = decode_arguments("".join(open_items[key]))
            if streamed_arguments != decode_arguments(final_fields["arguments"]):
                yield "assembly", f"the deltas do not add up to the arguments in {event_type}"
        if event_type == "response.output_item.done":
            open_items.pop(key, None)
            streamed_calls += _extract_calls([item])
    if last_type != "response.completed":
        return
    if open_items:
        yield "order", f"item {next(iter(open_items))} is never done"
    elif streamed_calls != _extract_calls(events[-1]["response"]["output"]):
        yield "assembly", "the calls in response.completed are not those that were streamed"


def _extract_calls(items: list[Json]) -> list[Any]:
    return [
        (item.get("call_id"), item.get("name"), decode_arguments(item["arguments"]))
        for item in items
        if item.get("type") == "function_call"
    ]


def _has_executable_call(events: list[Json]) -> bool:
    """Return whether a call was closed, was followed by another, or has arguments that parse."""
    arguments: dict[Any, str] = {}  # The key is the call's index.
    for choice in _iterate_choices(events):
        delta = choice.get("delta") or {}
        for call in delta.get("tool_calls") or ():
            index = call.get("index")
            function = call.get("function") or {}
            arguments[index] = arguments.get(index, "") + (function.get("arguments") or "")
        is_finished = choice.get("finish_reason") in ("tool_calls", "stop")
        if len(arguments) > 1 or (arguments and is_finished):
            return True
    for event in events:
        index = event.get("index", event.get("output_index"))
        item = event.get("content_block") or event.get("item") or {}
        if item.get("type") in ("tool_use", "function_call"):
            arguments.setdefault(index, "")
        if index not in arguments:
            continue
        if event.get("type") in _CALL_END_EVENTS and item.get("status") != "incomplete":
            return True
        if delta := event.get("delta"):
            arguments[index] += delta if isinstance(delta, str) else delta.get("partial_json", "")
    return any(map(is_json_object, arguments.values()))
