"""Decodes a Chat Completions response into events."""

from typing import Any, override

import msgspec
from msgspec import Raw, Struct, field

from callwright.conversation import Json
from callwright.dialects.arguments import extract_arguments, serialize_arguments
from callwright.dialects.chat.request_encoder import ChatRequestEncoder
from callwright.dialects.chat.response_parts import merge_reasoning_details, split_content_parts
from callwright.dialects.chat.restated_arguments import RestatedArguments, may_restate_arguments
from callwright.dialects.failures import decode_upstream_error
from callwright.dialects.openai.usage import OpenAIUsage, TokenDetails
from callwright.dialects.response_decoder import PendingCall, ResponseDecoder
from callwright.dialects.stop_reasons import NORMAL_STOP_REASONS
from callwright.jsontext import is_json_object


class _Function(Struct, gc=False):
    """The `function` or the `custom` object of a tool call."""

    name: str | None = None
    arguments: str | dict[str, Raw] | None = None
    input: str | None = None


class _ToolCall(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    custom: _Function | None = None
    extra_content: Any = None  # Gemini's reasoning signature.


class _Delta(Struct, gc=False):
    """A chunk's `delta`, or the `message` of a non-streaming response."""

    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[Raw] | None = None
    function_call: Any = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    logprobs: Any = None
    stop_reason: Any = None  # The stop string that matched, from vLLM.


class _Usage(OpenAIUsage):
    input_tokens: int | None = field(default=None, name="prompt_tokens")
    output_tokens: int | None = field(default=None, name="completion_tokens")
    input_tokens_details: TokenDetails | None = field(default=None, name="prompt_tokens_details")
    output_tokens_details: TokenDetails | None = field(
        default=None, name="completion_tokens_details"
    )


class _Completion(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode_completion = msgspec.json.Decoder(_Completion).decode
_decode_tool_call = msgspec.json.Decoder(_ToolCall).decode


class ChatResponseDecoder(ResponseDecoder):
    """Decodes Chat Completions, including the irregular call deltas of compatible servers."""

    max_name_length = ChatRequestEncoder.max_tool_name_length

    @override
    def _initialize_state(self) -> None:
        self._calls_by_index: dict[int | None, PendingCall] = {}
        self._reasoning_details: list[Json] = []
        self._has_deltas = False
        self._restated: dict[int | None, RestatedArguments] = {}  # By the index of their call.

    @override
    def _handle_payload(self, payload: bytes) -> None:
        if payload.startswith(b"[DONE]"):
            self._finish_complete_response()
            return
        chunk = self._read_completion(payload)
        if not chunk.choices:
            self._forward_payload(payload)
            return
        choice = chunk.choices[0]
        if choice.message and not choice.delta and not self._has_deltas:
            self._handle_unstreamed_response(payload)
            return
        # Buffering the chunks of a long call would take many times the size of its arguments.
        if not self._calls or chunk.usage or not _has_only_calls(choice):
            self._forward_payload(payload)
        if choice.delta:
            self._has_deltas = True
            self._handle_delta(choice.delta)
        if choice.finish_reason:
            self._handle_stop(choice.finish_reason, choice.stop_reason)

    def _handle_unstreamed_response(self, body: bytes) -> None:
        """Decode the complete response of an upstream that ignored `stream`."""
        self._handle_body(body)
        self._finish_complete_response()

    @override
    def _flush_buffers(self) -> None:
        if self._reasoning_details:
            self._flush_reasoning_details()
        for index in list(self._restated):
            may_be_truncated = self._stop_reason not in NORMAL_STOP_REASONS
            self._resolve_restated_arguments(index, may_be_truncated)

    @override
    def _handle_body(self, body: bytes) -> None:
        choices = self._read_completion(body).choices
        if not choices or not choices[0].message:
            raise ValueError("it has no choices[0].message")
        self._handle_delta(choices[0].message)
        if choices[0].finish_reason:
            self._handle_stop(choices[0].finish_reason, choices[0].stop_reason)

    def _read_completion(self, payload: bytes) -> _Completion:
        completion = _decode_completion(payload)
        if completion.error or completion.object == "error":
            raise decode_upstream_error(payload)
        if completion.choices and len(completion.choices) > 1:
            raise ValueError("it has more than one choice")
        if completion.usage:
            self._usage = completion.usage.to_usage()
        return completion

    def _handle_delta(self, delta: _Delta) -> None:
        if delta.function_call:
            raise ValueError("it has a function_call instead of tool_calls")
        if reasoning := delta.reasoning_content or delta.reasoning:
            self._emit_reasoning(reasoning)
        if delta.reasoning_details:
            self._add_reasoning_details(delta.reasoning_details)
        if self._reasoning_details and (delta.content or delta.tool_calls):
            self._flush_reasoning_details()
        if isinstance(delta.content, str):
            self._emit_text(delta.content)
        elif delta.content:
            reasoning, text = split_content_parts(delta.content)
            self._emit_reasoning(reasoning)
            self._emit_text(text)
        if delta.refusal:
            self._add_refusal(delta.refusal)
        if delta.tool_calls:
            for position, raw_call in enumerate(delta.tool_calls):
                self._handle_tool_call(position, raw_call)

    def _handle_tool_call(self, position: int, raw_call: Raw) -> None:
        try:
            delta = _decode_tool_call(raw_call)
        except msgspec.ValidationError as error:
            raise ValueError(f"in tool_calls[{position}]: {error}") from None
        index = delta.index if self._has_deltas else position
        function = delta.function or delta.custom or _Function()
        call = self._calls_by_index.get(index)
        if call is None or (function.name and _starts_new_call(delta, function, call)):
            self._resolve_restated_arguments(index, may_be_truncated=False)
            if delta.extra_content:
                self._emit_call_signature(delta.extra_content)
            is_custom = delta.function is None and delta.custom is not None
            call = self._add_call("", "", is_custom, raw_call)
            self._calls_by_index[index] = call
        if function.name and function.name != call.name and not call.is_started:
            call.name += function.name
            self._count_bytes(len(call.name))
        if delta.id and not call.id:
            self._count_bytes(len(delta.id))
            call.id = delta.id
        text = function.input if call.is_custom else function.arguments
        if isinstance(text, dict):
            text = extract_arguments(text, raw_call)
        if text and (index in self._restated or _may_restate(call, text, function)):
            if index not in self._restated:
                self._restated[index] = RestatedArguments("".join(call.argument_deltas))
            self._count_bytes(self._restated[index].add_delta(text))
        else:
            self._add_arguments(call, text)

    def _resolve_restated_arguments(self, index: int | None, may_be_truncated: bool) -> None:
        if restated := self._restated.pop(index, None):
            suffix = restated.resolve_suffix(may_be_truncated)
            self._add_arguments(self._calls_by_index[index], suffix)

    def _emit_call_signature(self, extra_content: Any) -> None:
        signature = {"extra_content": extra_content}
        self._emit_signature(signature, len(msgspec.json.encode(signature)))

    def _add_reasoning_details(self, details: list[Json]) -> None:
        self._count_bytes(len(msgspec.json.encode(details)))
        self._reasoning_details += details

    def _flush_reasoning_details(self) -> None:
        self._emit_signature(
            {"reasoning_details": merge_reasoning_details(self._reasoning_details)}, 0
        )
        self._reasoning_details = []

    def _handle_stop(self, finish_reason: str, stop_string: Any) -> None:
        self._set_stop_reason(finish_reason)
        if self._reasoning_details:
            self._flush_reasoning_details()
        if self._stop_reason == "end" and stop_string in self._request.sampling.stop:
            self._stop_reason = "stop_sequence"
            self._stop_sequence = stop_string


def _has_only_calls(choice: _Choice) -> bool:
    delta = choice.delta
    if not delta or not delta.tool_calls or choice.finish_reason or choice.logprobs:
        return False
    has_reasoning = delta.reasoning_content or delta.reasoning or delta.reasoning_details
    return not (delta.content or delta.refusal or has_reasoning)


def _may_restate(call: PendingCall, text: str, function: _Function) -> bool:
    if text[0] != "{" or not call.argument_deltas or call.is_custom:
        return False
    # A chunk that repeats the whole call can serialize its arguments differently.
    if function.name and call.argument_deltas[-1].endswith("}"):
        return True
    return may_restate_arguments(text, call.argument_deltas)


def _starts_new_call(delta: _ToolCall, function: _Function, call: PendingCall) -> bool:
    """Return whether a `delta` that has a name and the index of `call` starts another call.

    Some servers give every call the same index, and others repeat the name in every delta.
    """
    if delta.id and call.id and delta.id != call.id:
        return True
    if not call.argument_deltas or not call.argument_deltas[-1].rstrip().endswith("}"):
        return False
    has_other_name = bool(call.name) and function.name != call.name
    has_same_id = bool(delta.id and call.id)
    starts_object = serialize_arguments(function.arguments).startswith("{")
    if has_other_name or (starts_object and not has_same_id):
        return is_json_object("".join(call.argument_deltas))
    return False
