"""Retries on a same-dialect relay, where requests and responses are the upstream's own JSON."""

from typing import Any

from msgspec import Raw, json, structs

from callwright.conversation import Json, Message, Request, Text
from callwright.dialects import DIALECTS
from callwright.dialects.request_encoder import UpstreamProfile
from callwright.dialects.response_encoder import as_object, decode_upstream_fields
from callwright.events import CallStart, Event, ReasoningEnd, Relayed, Turn
from callwright.jsontext import decode_object
from callwright.limits import Limits


def append_raw_messages(
    request: Request, messages: list[Message], raw_events: list[Event], limits: Limits
) -> Request:
    """Append `messages` to the raw history, so that the retry keeps all of the client's fields."""
    assert request.raw is not None
    dialect = DIALECTS[request.raw.dialect]
    field = dialect.request_relay_class.history_field
    raw_history = request.raw.fields.get(field, Raw(b"[]"))
    history = json.decode(raw_history, type=list[Raw] | str | None) or []
    if isinstance(history, str):
        history = [Raw(json.encode({"role": "user", "content": history}))]

    # An encoder expects a conversation that starts with a user message.
    excerpt = Request(messages=[Message("user", [Text("-")]), *messages], tools=request.tools)
    upstream = UpstreamProfile(
        dialect.name, request.model, _find_provider(raw_events), keeps_tool_names=True
    )
    entries = dialect.encode_request(excerpt, upstream, [])[field][1:] or [
        {"role": "user", "content": Turn(messages[-1].parts).text}  # It was merged into the first.
    ]
    if dialect.name == "chat":
        _restore_call_signatures(entries[0], raw_events)
    fields = request.raw.fields | {field: Raw(json.encode([*history, *entries]))}
    return dialect.decode_raw_request(structs.replace(request.raw, fields=fields), limits)


def _find_provider(raw_events: list[Event]) -> str:
    """Return the id of the provider that signed the turn's reasoning, or ""."""
    signatures = (event.signature for event in raw_events if type(event) is ReasoningEnd)
    return next((signature.provider for signature in signatures), "")


def _restore_call_signatures(message: Json, raw_events: list[Event]) -> None:
    """Gemini rejects a call in the history that lacks the `extra_content` that it issued."""
    starts = [event for event in raw_events if type(event) is CallStart]
    for call, start in zip(message.get("tool_calls", ()), starts, strict=False):
        if extra_content := decode_upstream_fields(start).get("extra_content"):
            call["extra_content"] = extra_content


class RelayRewriter:
    """Edits a retry's payloads so that they continue those of the rejected attempts."""

    def __init__(self) -> None:
        self._retry_count = 0
        self._rejected_usage: Json = {}  # A relay sends this instead of the usage in `Finish`.
        self._rejected_item_ids: set[str] = set()

    def add_rejected_attempt(self, raw_events: list[Event]) -> None:
        attempt_usage: Json = {}
        for event in raw_events:
            if type(event) is Relayed:
                payload = decode_object(event.data) or {}
                attempt_usage |= _find_usage(payload)
                self._rejected_item_ids.update(owner[key] for owner, key in _find_item_ids(payload))
        self._rejected_usage = _add_counts(self._rejected_usage, attempt_usage)
        self._retry_count += 1

    def rewrite_event(self, event: Relayed) -> Relayed:
        """Add the rejected attempts' usage, and make the ids of Responses items unique."""
        payload = decode_object(event.data) if self._retry_count else None
        if not payload:
            return event
        usage = _find_usage(payload)
        totals = _add_counts(self._rejected_usage, usage)
        # A Messages stream reports some counts only in its first event.
        usage |= {key: totals[key] for key, value in usage.items() if value is not None}
        for owner, key in _find_item_ids(payload):
            if owner[key] in self._rejected_item_ids:
                owner[key] += f"_{self._retry_count}"
        return Relayed(json.encode(payload))


def _find_item_ids(payload: Json) -> list[tuple[Json, str]]:
    """Return the object and the key of each item id in a Responses event or body."""
    output = payload.get("output")
    items = output if type(output) is list else [payload.get("item")]
    locations = [(payload, "item_id"), *((as_object(item), "id") for item in items)]
    return [(owner, key) for owner, key in locations if type(owner.get(key)) is str]


def _find_usage(payload: Json) -> Json:
    container = as_object(payload.get("response") or payload.get("message")) or payload
    return as_object(container.get("usage"))


def _add_counts(earlier: Any, later: Any) -> Any:
    if type(earlier) is dict and type(later) is dict:
        return earlier | {key: _add_counts(earlier.get(key), later[key]) for key in later}
    if type(earlier) in (int, float) and type(later) in (int, float):
        return earlier + later
    return earlier if later is None else later


def build_text_chunk(text: str) -> Relayed:
    """Return a Chat Completions chunk that adds `text` to a relayed stream."""
    return Relayed(json.encode({"choices": [{"delta": {"content": text}}]}))
