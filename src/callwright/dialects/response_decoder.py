"""The base class that decodes an upstream's response into events, in any dialect."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import msgspec
from msgspec import Raw, Struct

from callwright.conversation import Json, ProviderData, Request
from callwright.dialects.arguments import CUSTOM_PREFIX, CUSTOM_SUFFIX, escape_json_string
from callwright.dialects.request_encoder import RequestEncoder, UpstreamProfile, sanitize_identifier
from callwright.dialects.stop_reasons import NORMAL_STOP_REASONS, parse_stop_reason
from callwright.errors import BackendError, PolicyViolation, ResponseDecodeError, ViolationType
from callwright.events import (
    ArgumentsDelta,
    BuiltinCall,
    CallEnd,
    CallStart,
    Event,
    Finish,
    ReasoningDelta,
    ReasoningEnd,
    Relayed,
    StopReason,
    TextDelta,
    Usage,
)
from callwright.jsontext import is_json_object
from callwright.limits import DEFAULT_LIMITS, Limits

# The memory that a buffered delta uses beyond its length, so that empty deltas count too.
_DELTA_OVERHEAD_BYTES = 16


class PendingCall(Struct):
    """An upstream's call whose `CallEnd` has not been emitted."""

    id: str
    name: str
    is_custom: bool = False
    raw_json: bytes | None = None  # The upstream's JSON for the call, if the response is relayed.
    # Whether the call is complete if the turn stops abnormally. With None, its arguments decide.
    is_complete: bool | None = None
    argument_deltas: list[str] = []
    is_started: bool = False  # Its `CallStart` has been emitted.


class ResponseDecoder(ABC):
    """Decodes one response, either as a stream or as a complete body.

    Upstreams interleave their calls, but events never do. The first call is emitted as it
    arrives, and everything else after its start is deferred until the turn ends.
    """

    # Longer tool names were sent under an alias.
    max_name_length = RequestEncoder.max_tool_name_length

    def __init__(
        self, request: Request, upstream: UpstreamProfile, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self.is_finished = False  # True once the `Finish` event has been emitted.
        self._request = request
        self._upstream = upstream
        self._limits = limits
        self._remaining_bytes = limits.event_bytes
        self._events: list[Event] = []  # The result of the current public method.
        self._calls: list[PendingCall] = []
        self._deferred: list[Event | PendingCall] = []
        self._stop_reason: StopReason | None = None
        self._stop_sequence: str | None = None
        self._usage = Usage()
        self._refusal_deltas: list[str] = []
        self._pending_error: BackendError | None = None
        self._initialize_state()

    def decode_payloads(self, payloads: Iterable[bytes]) -> list[Event]:
        """Decode the data of a stream's next server-sent events."""
        if self._pending_error:
            raise self._pending_error
        self._events = []
        try:
            for payload in payloads:
                if not self.is_finished:
                    self._handle_payload(payload)
        except (ValueError, RecursionError) as error:
            raise _build_decode_error(error) from None
        except BackendError as error:
            if "failed_generation" not in error.upstream_body:
                raise
            # The turn may still be recovered, so the events before the error must not be lost.
            self._pending_error = error
        return self._events

    def finish_stream(self) -> list[Event]:
        """End the turn when the stream ends. Raises if the upstream sent no stop reason."""
        if self._pending_error:
            raise self._pending_error
        self._events = []
        self._finish_turn()
        return self._events

    def decode_body(self, body: bytes) -> list[Event]:
        """Decode a non-streaming response."""
        try:
            self._forward_payload(body)
            self._handle_body(body)
        except (ValueError, RecursionError) as error:
            raise _build_decode_error(error) from None
        self._finish_complete_response()
        return self._events

    @abstractmethod
    def _initialize_state(self) -> None:
        """Create the attributes that are specific to the dialect."""

    @abstractmethod
    def _handle_payload(self, payload: bytes) -> None:
        """Decode one stream event. Raises ValueError if it is malformed."""

    @abstractmethod
    def _handle_body(self, body: bytes) -> None:
        """Decode a non-streaming response. Raises ValueError if it is malformed."""

    def _flush_buffers(self) -> None:  # noqa: B027
        """Emit what the dialect has buffered, because the turn is ending."""

    # RelayDecoder overrides the next four methods.

    def _forward_payload(self, payload: bytes) -> None:  # noqa: B027
        """Receive upstream JSON that is safe to relay. Conversion has no use for it."""

    def _copy_call_json(self, raw_call: Raw) -> bytes | None:
        return None

    def _resolve_tool_name(self, name: str) -> str:
        """Return the declared name of a tool that the upstream knows by an alias."""
        if self._is_declared(name):
            return name
        for tool in self._request.tools:
            if sanitize_identifier(tool.name, self.max_name_length) == name:
                return tool.name
        return name

    def _emit_builtin_call(self, call: BuiltinCall) -> None:
        """Drop a call that the provider executed, since no other dialect can represent it."""
        if call.is_client_executed:
            self._emit_event(call)

    def _emit_event(self, event: Event) -> None:
        if self._calls:
            self._deferred.append(event)
        else:
            self._events.append(event)

    def _count_bytes(self, byte_count: int) -> None:
        """Count data that this or a later layer buffers against `limits.event_bytes`."""
        self._remaining_bytes -= byte_count + _DELTA_OVERHEAD_BYTES
        if self._remaining_bytes < 0:
            raise self._build_size_error()

    def _build_size_error(self) -> ResponseDecodeError:
        limit = f"{self._limits.event_bytes} bytes (limits.event_bytes)"
        return ResponseDecodeError(f"turn exceeds the limit of {limit}")

    def _emit_text(self, text: str | None) -> None:
        if text:
            self._count_bytes(len(text))
            (self._deferred if self._calls else self._events).append(TextDelta(text))

    def _emit_reasoning(self, text: str | None) -> None:
        if text:
            self._count_bytes(len(text))
            self._emit_event(ReasoningDelta(text))

    def _emit_signature(self, data: Json, byte_count: int) -> None:
        self._count_bytes(byte_count)
        signature = ProviderData(self._upstream.dialect, data, self._upstream.provider)
        self._emit_event(ReasoningEnd(signature))

    def _add_refusal(self, text: str | None) -> None:
        if text:
            self._count_bytes(len(text))
            self._refusal_deltas.append(text)

    def _add_call(self, call_id: str, name: str, is_custom: bool, raw_call: Raw) -> PendingCall:
        if len(self._calls) == self._limits.calls:
            raise PolicyViolation.from_call_limit(self._limits.calls)
        call = PendingCall(call_id, name, is_custom, self._copy_call_json(raw_call))
        self._count_bytes(len(call_id) + len(name) + len(call.raw_json or b""))
        if is_custom:
            call.argument_deltas.append(CUSTOM_PREFIX)
        if self._calls:
            self._deferred.append(call)
        self._calls.append(call)
        return call

    def _add_arguments(self, call: PendingCall, text: str | None) -> None:
        if not text:
            return
        # `_count_bytes` is inlined, because this runs for every delta.
        self._remaining_bytes -= len(text) + _DELTA_OVERHEAD_BYTES
        if self._remaining_bytes < 0:
            raise self._build_size_error()
        if call.is_custom:
            text = escape_json_string(text)
        call.argument_deltas.append(text)
        if call.is_started:
            self._events.append(ArgumentsDelta(text))
        elif call.name and call is self._calls[0]:  # The name is complete once arguments arrive.
            self._start_call(call)

    def _start_call(self, call: PendingCall) -> None:
        call.is_started = True
        self._events.append(CallStart(call.id, self._resolve_tool_name(call.name), call.raw_json))
        if call.argument_deltas:
            self._events.append(ArgumentsDelta("".join(call.argument_deltas)))

    def _set_stop_reason(self, name: str) -> None:
        """Record a stop reason. An abnormal one is final, even if a normal one follows."""
        reason = parse_stop_reason(name)
        if self._stop_reason is None or self._stop_reason in NORMAL_STOP_REASONS:
            self._stop_reason = reason

    def _finish_complete_response(self) -> None:
        """End a response that is known to be complete: a body, or a stream with its end marker.

        Some servers report no stop reason. One is inferred if there is output and no partial call.
        """
        if self._stop_reason is None:
            self._flush_buffers()
            has_output = self._remaining_bytes < self._limits.event_bytes
            max_tokens = self._request.sampling.max_tokens
            if max_tokens and self._usage.output_tokens >= max_tokens:
                self._stop_reason = "length"
            elif has_output and all(map(_has_complete_arguments, self._calls)):
                self._stop_reason = "end"
        self._finish_turn()

    def _finish_turn(self) -> None:
        """Emit everything that was deferred, and then `Finish`."""
        if self.is_finished:
            return
        if self._stop_reason is None:
            raise ResponseDecodeError("response ended before its turn did: it has no stop reason")
        self._flush_buffers()
        refusal = "".join(self._refusal_deltas)
        reason = "refusal" if refusal and self._stop_reason == "end" else self._stop_reason
        is_truncated = False
        for entry in (*self._calls[:1], *self._deferred):
            if is_truncated and type(entry) not in (Relayed, BuiltinCall):
                continue  # The turn ends inside the truncated call.
            if not isinstance(entry, PendingCall):
                self._events.append(entry)
            elif reason in NORMAL_STOP_REASONS or self._is_call_complete(entry):
                self._end_call(entry)
            else:
                is_truncated = True
                self._emit_truncated_call(entry)
        self._events.append(Finish(reason, self._usage, self._stop_sequence, refusal))
        self.is_finished = True

    def _is_call_complete(self, call: PendingCall) -> bool:
        """Return whether the model finished `call` before its turn stopped abnormally."""
        arguments = "".join(call.argument_deltas)
        is_last = call is self._calls[-1]
        # Servers report a call that stopped before its arguments as one with no arguments.
        if is_last and "".join(arguments[:64].split()) in ("", "{}"):
            return False
        if call.is_complete is not None:
            return call.is_complete
        if call.is_custom or not arguments:
            return not is_last
        return is_json_object(arguments)

    def _end_call(self, call: PendingCall) -> None:
        if not call.name:
            message = "The model made a call that has no name."
            raise PolicyViolation(ViolationType.MALFORMED_CALL, message)
        if not call.is_started:
            self._start_call(call)
        if call.is_custom:
            self._events.append(ArgumentsDelta(CUSTOM_SUFFIX))
        self._events.append(CallEnd())

    def _emit_truncated_call(self, call: PendingCall) -> None:
        if call.is_started or not call.name:
            return
        # If the call has no arguments, its name may be truncated too.
        if call.argument_deltas or self._is_declared(call.name):
            self._start_call(call)

    def _is_declared(self, name: str) -> bool:
        return any(tool.name == name for tool in self._request.tools)


def _has_complete_arguments(call: PendingCall) -> bool:
    """Return False for blank arguments too, because the output may have stopped before them."""
    return call.is_custom or is_json_object("".join(call.argument_deltas))


class _TypeField(Struct):
    type: str


_decode_type_field = msgspec.json.Decoder(_TypeField).decode


def build_tagged_decoder[S: Struct](
    struct_type: type[S], known_prefixes: tuple[str, ...]
) -> Callable[[bytes | Raw], S]:
    """Build a decoder for JSON objects that are distinguished by their `type` field.

    An object whose type starts with none of `known_prefixes` may use a field name of
    `struct_type` for a value of another type. Only its `type` is decoded in that case.
    """
    decode_struct = msgspec.json.Decoder(struct_type).decode

    def decode_tagged(payload: bytes | Raw) -> S:
        try:
            return decode_struct(payload)
        except msgspec.ValidationError:
            object_type = _decode_type_field(payload).type
            if object_type.startswith(known_prefixes):
                raise
            return msgspec.convert({"type": object_type}, struct_type)

    return decode_tagged


def _build_decode_error(error: Exception) -> ResponseDecodeError:
    return ResponseDecodeError(f"response cannot be read: {str(error)[:300]}")
