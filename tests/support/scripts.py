"""Builds a mock upstream's response in each dialect, without any of callwright's code."""

import itertools
import json

from msgspec import Struct
from msgspec.json import encode

SIGNATURE = "SIG-FROM-UPSTREAM"
REASONING = "hmm"


class ResponseScript(Struct, frozen=True, kw_only=True):
    """The response that the mock upstream sends, regardless of the request's tool policy."""

    # Each call is a tool name and the JSON text of its arguments.
    calls: tuple[tuple[str, str], ...] = (("tool_0", '{"path":"a.txt","limit":3}'),)
    text: str = ""
    reasoning: bool = False  # Start with `REASONING`, signed with `SIGNATURE`.
    # The number of argument deltas for each call.
    delta_count: int = 1
    text_delta_count: int = 1
    # The seconds between events. With 0, the stream is sent in one write.
    event_interval: float = 0
    delay: float = 0  # The seconds before the response headers.
    stall: bool = False  # Send nothing after the first half of the stream.
    # After the first half, "clean" ends the HTTP body and "abort" resets the socket.
    disconnect: str = ""
    # Repeat the middle event for this many bytes, as fast as the client reads.
    flood_bytes: int = 0
    raw: bytes | None = None  # Send this body instead, with `status` and `headers`.
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()


def build_response(dialect, script, model="mock"):
    """Return the non-streaming body as a value, and the stream as a list of encoded events."""
    builders = {
        "chat": build_chat_response,
        "responses": build_responses_response,
        "messages": build_messages_response,
    }
    return builders[dialect](script, model)


def split_text(text, chunk_count):
    bounds = [len(text) * index // chunk_count for index in range(chunk_count + 1)]
    return [text[start:end] for start, end in itertools.pairwise(bounds)]


def encode_typed_event(event_type, **fields):
    """Encode a server-sent event that is named after its type."""
    data = encode({"type": event_type, **fields})
    return b"event: %s\ndata: %s\n\n" % (event_type.encode(), data)


def build_chat_response(script, model):
    common_fields = {"id": "chatcmpl-1", "created": 1700000000, "model": model}
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    finish_reason = "tool_calls" if script.calls else "stop"
    message = {"role": "assistant", "content": script.text or None}
    events = []

    def add_chunk(**fields):
        chunk = common_fields | {"object": "chat.completion.chunk"} | fields
        events.append(b"data: %s\n\n" % encode(chunk))

    def add_delta(finish_reason=None, **delta):
        add_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    add_delta(role="assistant", content="")
    if script.reasoning:
        message["reasoning_content"] = REASONING
        add_delta(reasoning_content=REASONING)
    if script.text:
        for delta in split_text(script.text, script.text_delta_count):
            add_delta(content=delta)
    for index, (name, arguments) in enumerate(script.calls):
        call = {"id": f"call_{index}", "type": "function"}
        complete_call = call | {"function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(complete_call)
        empty_function = {"name": name, "arguments": ""}
        add_delta(tool_calls=[{"index": index, **call, "function": empty_function}])
        for delta in split_text(arguments, script.delta_count):
            add_delta(tool_calls=[{"index": index, "function": {"arguments": delta}}])
    add_delta(finish_reason)
    add_chunk(choices=[], usage=usage)
    events.append(b"data: [DONE]\n\n")
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    body = common_fields | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return body, events


def build_messages_response(script, model):
    usage = {"input_tokens": 100, "output_tokens": 20}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": model}
    message |= {"stop_sequence": None, "usage": usage}
    stop_reason = "tool_use" if script.calls else "end_turn"
    content = []
    events = [
        encode_typed_event("message_start", message=message | {"content": [], "stop_reason": None})
    ]

    def add_block(block, initial_fields, deltas):
        index = len(content)
        content.append(block)
        events.append(
            encode_typed_event(
                "content_block_start", index=index, content_block=block | initial_fields
            )
        )
        events.extend(
            encode_typed_event("content_block_delta", index=index, delta=delta) for delta in deltas
        )
        events.append(encode_typed_event("content_block_stop", index=index))

    if script.reasoning:
        block = {"type": "thinking", "thinking": REASONING, "signature": SIGNATURE}
        deltas = [
            {"type": "thinking_delta", "thinking": REASONING},
            {"type": "signature_delta", "signature": SIGNATURE},
        ]
        add_block(block, {"thinking": "", "signature": ""}, deltas)
    if script.text:
        chunks = split_text(script.text, script.text_delta_count)
        deltas = [{"type": "text_delta", "text": chunk} for chunk in chunks]
        add_block({"type": "text", "text": script.text}, {"text": ""}, deltas)
    for index, (name, arguments) in enumerate(script.calls):
        block = {"type": "tool_use", "id": f"toolu_{index}", "name": name}
        block["input"] = json.loads(arguments)
        chunks = split_text(arguments, script.delta_count)
        deltas = [{"type": "input_json_delta", "partial_json": chunk} for chunk in chunks]
        add_block(block, {"input": {}}, deltas)
    stop_fields = {"stop_reason": stop_reason, "stop_sequence": None}
    events.append(encode_typed_event("message_delta", delta=stop_fields, usage=usage))
    events.append(encode_typed_event("message_stop"))
    return message | {"content": content, "stop_reason": stop_reason}, events


def build_responses_response(script, model):
    envelope = {"id": "resp_1", "object": "response", "created_at": 1700000000, "model": model}
    envelope |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    output = []
    events = []

    def add_event(event_name, **fields):
        events.append(
            encode_typed_event(f"response.{event_name}", sequence_number=len(events), **fields)
        )

    def add_item(item, initial_fields, item_events):
        index = len(output)
        output.append(item)
        add_event("output_item.added", output_index=index, item=item | initial_fields)
        for event_name, fields in item_events:
            add_event(event_name, output_index=index, item_id=item["id"], **fields)
        add_event("output_item.done", output_index=index, item=item)

    add_event("created", response=envelope | {"status": "in_progress", "output": []})
    if script.reasoning:
        item = {"type": "reasoning", "id": "rs_1", "encrypted_content": SIGNATURE}
        item["summary"] = [{"type": "summary_text", "text": REASONING}]
        add_item(item, {}, [])
    if script.text:
        chunks = split_text(script.text, script.text_delta_count)
        part = {"type": "output_text", "text": script.text, "annotations": []}
        item_events = [
            ("content_part.added", {"content_index": 0, "part": part | {"text": ""}}),
            *(("output_text.delta", {"content_index": 0, "delta": chunk}) for chunk in chunks),
            ("output_text.done", {"content_index": 0, "text": script.text}),
            ("content_part.done", {"content_index": 0, "part": part}),
        ]
        item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        item["content"] = [part]
        add_item(item, {"content": [], "status": "in_progress"}, item_events)
    for index, (name, arguments) in enumerate(script.calls):
        chunks = split_text(arguments, script.delta_count)
        item_events = [("function_call_arguments.delta", {"delta": chunk}) for chunk in chunks]
        item_events.append(("function_call_arguments.done", {"name": name, "arguments": arguments}))
        item = {"type": "function_call", "id": f"fc_{index}", "call_id": f"call_{index}"}
        item |= {"name": name, "arguments": arguments, "status": "completed"}
        add_item(item, {"arguments": "", "status": "in_progress"}, item_events)
    body = envelope | {"status": "completed", "output": output, "usage": usage}
    add_event("completed", response=body)
    return body, events
