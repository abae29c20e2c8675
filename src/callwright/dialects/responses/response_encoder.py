"""Encodes a turn's events as a Responses API response."""

import os
import time
from typing import override

from msgspec import Struct
from msgspec.json import encode

from callwright.conversation import Json, ProviderData, Request
from callwright.dialects.arguments import CustomInputDecoder
from callwright.dialects.failures import build_openai_error, build_response_error
from callwright.dialects.openai.usage import build_usage
from callwright.dialects.response_encoder import ResponseEncoder, as_object, decode_upstream_fields
from callwright.dialects.responses.envelope import build_envelope
from callwright.dialects.responses.items import GENERATED_REASONING_ID_PREFIX
from callwright.dialects.signatures import encode_signature
from callwright.dialects.sse import encode_named_frame
from callwright.errors import CallwrightError
from callwright.events import CallStart, Event, Finish
from callwright.jsontext import decode_object

# This dialect's names for the Chat Completions fields that errors refer to.
PARAM_NAMES = {"messages": "input", "response_format": "text.format"}


class _PartFormat(Struct, frozen=True):
    """The field and event names for one type of content part."""

    list_field: str  # The item's field that lists the part.
    text_field: str
    part_event: str  # Its `added` and `done` events are `response.{part_event}.*`.
    text_event: str  # Its `delta` and `done` events are `response.{text_event}.*`.


class _CallFormat(Struct, frozen=True):
    """The id prefix, field name and event name for one type of call item."""

    id_prefix: str
    arguments_field: str
    arguments_event: str | None  # None if the arguments are an object, which has no deltas.


_PART_FORMATS = {
    "output_text": _PartFormat("content", "text", "content_part", "output_text"),
    "refusal": _PartFormat("content", "refusal", "content_part", "refusal"),
    "reasoning_text": _PartFormat("content", "text", "content_part", "reasoning_text"),
    "summary_text": _PartFormat(
        "summary", "text", "reasoning_summary_part", "reasoning_summary_text"
    ),
}
_CALL_FORMATS = {
    "function_call": _CallFormat("fc_", "arguments", "function_call_arguments"),
    "custom_tool_call": _CallFormat("ctc_", "input", "custom_tool_call_input"),
    "tool_search_call": _CallFormat("tsc_", "arguments", None),
}


class ResponsesResponseEncoder(ResponseEncoder):
    """Encodes Responses stream events. A non-streaming body is the response of the last one."""

    id_prefix = "resp_"

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model)
        # The response without its output. Fields that are set before the stream starts take
        # precedence over the defaults.
        self.envelope: Json = {}
        self.output: list[Json] = []
        self._is_streaming = True
        self._sequence_number = 0
        self._reasoning_type = "reasoning_text"
        self._open_type: str | None = None  # The type of the open content part or call item.
        self._location: Json = {}  # The event fields that identify the open part or call.
        self._deltas: list[str] = []  # Those of the open part or call.
        self._frame_prefix = b""  # The encoded start of a delta event, or empty if none is sent.
        # Set if the client expects the open call's input as plain text.
        self._custom_input: CustomInputDecoder | None = None

    def write_event(self, event: Json) -> None:
        if self._is_streaming:
            event["sequence_number"] = self._sequence_number
            self._sequence_number += 1
            self.frames.append(encode_named_frame(event))

    def _write_response_event(self, name: str, /, **fields: object) -> None:
        self.write_event({"type": f"response.{name}", **fields})

    @override
    def write_start(self) -> None:
        self.envelope = build_envelope(self._request, self.id, self._model, self.envelope)
        if as_object(self.envelope["reasoning"]).get("summary"):
            self._reasoning_type = "summary_text"
        self._write_response_event("created", response=self.envelope)
        self.write_ping()

    @override
    def write_ping(self) -> None:
        self._write_response_event("in_progress", response=self.envelope)

    def _start_item(self, item: Json, open_type: str) -> None:
        self.end_text_item()
        index = len(self.output)
        self._write_response_event("output_item.added", output_index=index, item=item)
        self.output.append(item)
        self._open_type = open_type
        self._location = {"item_id": item["id"], "output_index": index}
        self._deltas = []
        self._frame_prefix = b""

    def _end_item(self) -> None:
        index = self._location["output_index"]
        self._write_response_event("output_item.done", output_index=index, item=self.output[index])
        self._open_type = None

    def _prepare_delta_frames(self, name: str, /, **fields: object) -> None:
        if self._is_streaming:
            event = {"type": f"response.{name}.delta", **self._location, **fields}
            self._frame_prefix = encode_named_frame(event).removesuffix(b"}\n\n") + b',"delta":'

    def _write_delta(self, text: str) -> None:
        self._deltas.append(text)
        if self._frame_prefix and text:
            template = b'%b%b,"sequence_number":%d}\n\n'
            self.frames.append(template % (self._frame_prefix, encode(text), self._sequence_number))
            self._sequence_number += 1

    def _start_text_item(self, part_type: str) -> None:
        """Start a message or reasoning item that has one part of `part_type`."""
        is_reasoning = part_type == self._reasoning_type
        item = _build_reasoning_item() if is_reasoning else _build_message_item()
        self._start_item(item, part_type)
        part_format = _PART_FORMATS[part_type]
        self._location[f"{part_format.list_field}_index"] = 0
        part = _build_part(part_type, "")
        self._write_response_event(f"{part_format.part_event}.added", **self._location, part=part)
        self._prepare_delta_frames(part_format.text_event, **_build_logprobs_field(part_type))

    def continue_message(self, deltas: list[str]) -> None:
        """Write the next text to the latest item, an open message that has received `deltas`."""
        self._open_type = "output_text"
        index = len(self.output) - 1
        self._location = {"item_id": self.output[index].get("id"), "output_index": index}
        self._location["content_index"] = 0
        self._deltas = deltas
        self._prepare_delta_frames("output_text", logprobs=[])

    def end_text_item(self, status: str = "completed") -> None:
        """End the open item if it is a message or reasoning."""
        part_type = self._open_type
        if part_type is None or part_type not in _PART_FORMATS:
            return
        part_format = _PART_FORMATS[part_type]
        text = "".join(self._deltas)
        text_fields = {part_format.text_field: text, **_build_logprobs_field(part_type)}
        self._write_response_event(
            f"{part_format.text_event}.done", **self._location, **text_fields
        )
        part = _build_part(part_type, text)
        self._write_response_event(f"{part_format.part_event}.done", **self._location, part=part)
        item = self.output[-1]
        item[part_format.list_field] = [part]
        if "status" in item:
            item["status"] = status
        self._end_item()

    @override
    def write_text(self, text: str) -> None:
        if self._open_type != "output_text":
            self._start_text_item("output_text")
        self._write_delta(text)

    @override
    def write_reasoning(self, text: str) -> None:
        if self._open_type != self._reasoning_type:
            self._start_text_item(self._reasoning_type)
        self._write_delta(text)

    @override
    def write_signature(self, signature: ProviderData) -> None:
        if self._open_type == self._reasoning_type:
            self.output[-1]["encrypted_content"] = encode_signature(signature)
            self.end_text_item()
        else:  # The reasoning has no text.
            self._start_item(_build_reasoning_item(), "reasoning")
            self.output[-1]["encrypted_content"] = encode_signature(signature)
            self._end_item()

    @override
    def write_call_start(self, call: CallStart) -> None:
        item = self._build_call_item(call)
        self._start_item(item, item["type"])
        self._custom_input = CustomInputDecoder() if item["type"] == "custom_tool_call" else None
        if arguments_event := _CALL_FORMATS[item["type"]].arguments_event:
            self._prepare_delta_frames(arguments_event)

    def _build_call_item(self, call: CallStart) -> Json:
        item = decode_upstream_fields(call)
        tool = self._find_tool(call.name)
        if tool is None:
            item_type = item.get("type", "function_call")
        elif tool.builtin:
            item_type = f"{tool.builtin}_call"
        else:
            item_type = "custom_tool_call" if tool.custom else "function_call"
        call_format = _CALL_FORMATS[item_type]
        if tool and tool.namespace:
            item["namespace"], item["name"] = tool.namespace
        elif call_format.arguments_event and (tool or not item.get("name")):
            item["name"] = call.name
        if not item.get("id") or any(item["id"] == other.get("id") for other in self.output):
            item["id"] = call_format.id_prefix + os.urandom(12).hex()
        # The unused one of the two fields would contain unvalidated text.
        item.pop("arguments" if call_format.arguments_field == "input" else "input", None)
        item |= {"type": item_type, "call_id": call.id, "status": "in_progress"}
        if call_format.arguments_event:
            item[call_format.arguments_field] = ""
        else:
            item |= {call_format.arguments_field: {}, "execution": "client"}
        return item

    @override
    def write_arguments(self, text: str) -> None:
        if self._custom_input:
            text = self._custom_input.decode_delta(text)
        self._write_delta(text)

    @override
    def write_call_end(self) -> None:
        if self._custom_input:
            self._write_delta(self._custom_input.flush_text())
        item = self._finalize_call_item("completed")
        call_format = _CALL_FORMATS[item["type"]]
        if call_format.arguments_event:
            fields = dict(self._location)
            if not self._custom_input:
                fields["name"] = item["name"]
            fields[call_format.arguments_field] = item[call_format.arguments_field]
            self._write_response_event(f"{call_format.arguments_event}.done", **fields)
        self._end_item()

    def _finalize_call_item(self, status: str) -> Json:
        """Set the status and the arguments of the open call's item, and return the item."""
        item = self.output[self._location["output_index"]]
        call_format = _CALL_FORMATS[item["type"]]
        text = "".join(self._deltas)
        item["status"] = status
        # Truncated arguments are always text, because an object would look finished.
        if call_format.arguments_event or status == "incomplete":
            item[call_format.arguments_field] = text
        else:
            item[call_format.arguments_field] = decode_object(text) or {}
        return item

    @override
    def write_finish(self, finish: Finish) -> None:
        if finish.refusal and self._open_type not in _CALL_FORMATS:
            self._start_text_item("refusal")
            self._write_delta(finish.refusal)
        self.write_final_event(finish)

    def write_final_event(self, finish: Finish) -> None:
        """Write `response.completed` or `response.incomplete`, and set `final_body`."""
        incomplete_reason = self._get_incomplete_reason(finish)
        status = "incomplete" if incomplete_reason else "completed"
        if self._open_type in _CALL_FORMATS:  # The call was truncated, and gets no `done` event.
            self._finalize_call_item("incomplete")
        self.end_text_item(status)
        body = self.envelope | {"status": status, "output": self.output}
        body["usage"] = build_usage(finish.usage) | as_object(body["usage"])
        if incomplete_reason:
            body["incomplete_details"] = body["incomplete_details"] or {"reason": incomplete_reason}
        else:
            body["completed_at"] = body["completed_at"] or int(time.time())
        self.final_body = body
        self._write_response_event(status, response=body, **self.build_adjusted_field())

    def _get_incomplete_reason(self, finish: Finish) -> str | None:
        if finish.reason in ("length", "pause"):  # This dialect cannot report a pause.
            return "max_output_tokens"
        # A refusal message without calls is a completed response.
        if finish.reason == "refusal" and (self._has_calls or not finish.refusal):
            return "content_filter"
        return None

    @override
    def write_error(self, error: CallwrightError) -> None:
        fields = build_openai_error(error, PARAM_NAMES)
        # The SDK raises only if the error is nested, and Codex reads only the failed response.
        self.write_event({**fields, "type": "error", "error": fields})
        response = self.envelope | {
            "status": "failed",
            "error": build_response_error(error, fields["message"]),
            "output": [item for item in self.output if not str(item.get("type")).endswith("_call")],
        }
        self._write_response_event("failed", response=response)

    @override
    def build_body(self, events: list[Event]) -> Json:
        self._is_streaming = False
        self.encode_events(events)
        assert self.final_body is not None
        return self.final_body


def _build_message_item() -> Json:
    return {
        "type": "message",
        "id": "msg_" + os.urandom(12).hex(),
        "role": "assistant",
        "status": "in_progress",
        "content": [],
    }


def _build_reasoning_item() -> Json:
    item_id = GENERATED_REASONING_ID_PREFIX + os.urandom(12).hex()
    return {"type": "reasoning", "id": item_id, "summary": [], "content": []}


def _build_logprobs_field(part_type: str) -> Json:
    return {"logprobs": []} if part_type == "output_text" else {}


def _build_part(part_type: str, text: str) -> Json:
    part: Json = {"type": part_type, _PART_FORMATS[part_type].text_field: text}
    if part_type == "output_text":
        part |= {"annotations": [], "logprobs": []}
    return part
