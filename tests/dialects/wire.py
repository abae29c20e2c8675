"""Builds requests and upstream responses, and reads client responses, without callwright."""

import itertools
import json

import pytest

from tests.support import request_bodies, scripts

APIS = tuple(request_bodies.PATHS)
ROUTES = list(itertools.product(APIS, APIS))
# The stop reason that a client of each dialect receives, for each way in which a turn ends.
CALL_STOP = {"chat": "tool_calls", "responses": "completed", "messages": "tool_use"}
TEXT_STOP = {"chat": "stop", "responses": "completed", "messages": "end_turn"}
LENGTH_STOP = {"chat": "length", "responses": "max_output_tokens", "messages": "max_tokens"}
REFUSAL_STOP = {"chat": "content_filter", "responses": "content_filter", "messages": "refusal"}
VALID_ARGUMENTS = '{"path":"a.txt","limit":3}'

# `client` is the client's dialect. `api` is the upstream's dialect, and the name of its model.
for_each_route = pytest.mark.parametrize(("client", "api"), ROUTES)
for_each_converting_route = pytest.mark.parametrize(
    ("client", "api"), [(client, api) for client, api in ROUTES if client != api]
)
for_each_client = pytest.mark.parametrize("client", APIS)
for_each_stream_mode = pytest.mark.parametrize(
    "stream", [False, True], ids=["non_streaming", "streaming"]
)


def build_named_choice(client, name):
    return {
        "chat": {"type": "function", "function": {"name": name}},
        "responses": {"type": "function", "name": name},
        "messages": {"type": "tool", "name": name},
    }[client]


def build_allowed_tools_choice(client, mode, *names):
    fields = {"mode": mode, "tools": [build_named_choice(client, name) for name in names]}
    if client == "chat":
        fields = {"allowed_tools": fields}
    return {"type": "allowed_tools", **fields}


def build_format_fields(client, schema, strict=True):
    spec = {"name": "answer", "schema": schema, "strict": strict}
    return {
        "chat": {"response_format": {"type": "json_schema", "json_schema": spec}},
        "responses": {"text": {"format": {"type": "json_schema", **spec}}},
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    }[client]


def get_tool_fields(tool):
    return tool.get("function", tool)


def get_history(body):
    return body["input" if "input" in body else "messages"]


def build_client_request(client, api, policy="", **fields):
    """Build a request for the model `api`.

    `policy` has space-separated options: "strict", "serial" (no parallel calls), "required", "none"
    or the name of the tool to force.
    """
    body = request_bodies.build_request_body(client, api, **fields)
    for option in policy.split():
        if option == "strict":
            for tool in body["tools"]:
                get_tool_fields(tool)["strict"] = True
        elif option == "serial" and client == "messages":
            choice = body.get("tool_choice", {"type": "auto"})
            body["tool_choice"] = choice | {"disable_parallel_tool_use": True}
        elif option == "serial":
            body["parallel_tool_calls"] = False
        elif option == "required":
            body["tool_choice"] = request_bodies.REQUIRED_TOOL_CHOICES[client]
        elif option == "none":
            body["tool_choice"] = {"type": "none"} if client == "messages" else "none"
        else:
            body["tool_choice"] = build_named_choice(client, option)
    return body


def encode_stream(events):
    frames = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f"data: {frame}\n\n" for frame in frames).encode()


def build_upstream_response(api, **script):
    """Return the mock upstream's body and stream events, as values that a test may edit."""
    body, frames = scripts.build_response(api, scripts.ResponseScript(**script))
    payloads = [frame.decode().partition("data: ")[2].strip() for frame in frames]
    events = [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]
    return json.loads(json.dumps(body)), events


def build_interrupted_response(api, stop_reason, truncated_arguments=None, **script):
    """Build a response whose `stop_reason` is "length" or "refusal".

    If truncated arguments are given, it ends inside a call that has those arguments.
    """
    calls = script.pop("calls", ())
    if truncated_arguments is not None:
        calls = (*calls, ("tool_1", "{}" if api == "messages" else truncated_arguments))
    body, events = build_upstream_response(api, calls=calls, **script)
    if api == "chat":
        reason = "length" if stop_reason == "length" else "content_filter"
        body["choices"][0]["finish_reason"] = events[-3]["choices"][0]["finish_reason"] = reason
    elif api == "messages":
        reason = "max_tokens" if stop_reason == "length" else "refusal"
        body["stop_reason"] = events[-2]["delta"]["stop_reason"] = reason
        if truncated_arguments is not None:
            events[-4]["delta"]["partial_json"] = truncated_arguments
    else:
        reason = "max_output_tokens" if stop_reason == "length" else "content_filter"
        body |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        if truncated_arguments is not None:
            body["output"][-1]["status"] = events[-2]["item"]["status"] = "incomplete"
        events[-1] |= {"type": "response.incomplete", "response": body}
    return body, events


def build_response_with_block(block, deltas=(), **script):
    """Build a Messages response that starts with `block` and an event of an unknown type."""
    body, events = build_upstream_response("messages", **script)
    body["content"].insert(0, block)
    for event in events:
        if "index" in event:
            event["index"] += 1
    events[1:1] = [
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "weather", "delta": "sunny"},
    ]
    return body, events


def build_response_with_item(item, **script):
    """Build a Responses response that starts with `item`, which has an event of an unknown type."""
    body, events = build_upstream_response("responses", **script)
    body["output"].insert(0, item)
    for event in events:
        if "output_index" in event:
            event["output_index"] += 1
    events[1:1] = [
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": "response.novel.working", "output_index": 0, "delta": {"a": 1}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
    ]
    events[-1]["response"] = body
    return body, events


def build_chunk(finish_reason=None, **delta):
    return {"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def build_call_chunk(index=None, id=None, **function):
    return build_chunk(tool_calls=[{"index": index, "id": id, "function": function}])


class Gateway:
    """A callwright server in front of the mock upstream."""

    def __init__(self, server, upstream):
        self.server = server
        self.upstream = upstream

    def set_response(self, select_response=None, **script):
        """Set the mock upstream's script."""
        self.upstream.set_response(select_response, **script)

    def set_upstream_json(self, body, events=()):
        """Make the upstream respond with `events` to a streaming request, and otherwise `body`."""

        def select_script(request):
            is_stream = request.body.get("stream")
            return scripts.ResponseScript(
                raw=encode_stream(events) if is_stream else json.dumps(body).encode()
            )

        self.upstream.set_response(select_script)

    def send_request(self, client, body, headers=None):
        """Send `body` in the dialect `client`, and return the client's view of the response."""
        return ClientView(client, self.server.post(request_bodies.PATHS[client], body, headers))

    def get_forwarded_request(self, client, body):
        """Send `body`, and return the body that the upstream received and the adjustments."""
        self.upstream.set_response()
        view = self.send_request(client, body)
        assert self.upstream.request_count == 1, view.http_response.text
        return self.upstream.last_request.body, view.adjusted


class ClientView:
    """A response as an eager client reads it: `calls` has every call that it might execute."""

    def __init__(self, client, answer):
        self.http_response = answer
        self.status = answer.status
        self.adjusted = answer.headers.get("callwright-adjusted", "")
        self.stop_reason = None
        self.error = None
        self._reset_content()
        read_body, read_stream = {
            "chat": (self._read_chat_body, self._read_chat_stream),
            "messages": (self._read_messages_body, self._read_messages_stream),
            "responses": (self._read_responses_body, self._read_responses_stream),
        }[client]
        if answer.headers["content-type"].startswith("text/event-stream"):
            self.events = answer.events
            self.error = next((event["error"] for event in self.events if event.get("error")), None)
            read_stream(self.events)
        elif self.status == 200:
            read_body(answer.json)
        else:
            self.error = answer.json["error"]

    def _reset_content(self):
        self.text = ""
        self.reasoning = ""
        self.calls = []
        self.call_ids = []

    def _add_call(self, call_id, name, arguments):
        try:
            self.calls.append((name, json.loads(arguments)))
        except ValueError:
            self.calls.append((name, arguments))
        self.call_ids.append(call_id)

    def _read_chat_body(self, body):
        message = body["choices"][0]["message"]
        self.stop_reason = body["choices"][0]["finish_reason"]
        self.text = message["content"] or ""
        self.reasoning = message.get("reasoning_content", "")
        for call in message.get("tool_calls", ()):
            function = call[call["type"]]
            arguments = function.get("arguments", function.get("input"))
            if self.stop_reason == "tool_calls" or is_json_object(arguments):
                self._add_call(call["id"], function["name"], arguments)

    def _read_chat_stream(self, events):
        calls = []
        for choice in (choice for event in events for choice in event.get("choices", ())):
            delta = choice["delta"]
            self.stop_reason = choice["finish_reason"] or self.stop_reason
            self.text += delta.get("content") or ""
            self.reasoning += delta.get("reasoning_content") or ""
            for call in delta.get("tool_calls", ()):
                function = call.get("function") or call["custom"]
                if call["index"] == len(calls):
                    calls.append({"call_id": call["id"], "name": function["name"], "arguments": ""})
                else:
                    assert "id" not in call and "name" not in function
                calls[call["index"]]["arguments"] += function.get(
                    "arguments", function.get("input")
                )
        for call in calls:
            is_followed = call is not calls[-1]
            if self.stop_reason == "tool_calls" or is_followed or is_json_object(call["arguments"]):
                self._add_call(**call)

    def _read_messages_body(self, body):
        self.stop_reason = body["stop_reason"]
        for block in body["content"]:
            self._read_block(block, json.dumps(block.get("input")))

    def _read_block(self, block, arguments):
        assert block.get("text") != ""
        self.text += block.get("text", "")
        self.reasoning += block.get("thinking", "")
        if block["type"] == "tool_use":
            self._add_call(block["id"], block["name"], arguments)

    def _read_messages_stream(self, events):
        assert events[0]["type"] == "message_start"
        block = None
        block_count = 0
        for event in events:
            match event["type"]:
                case "content_block_start":
                    assert block is None and event["index"] == block_count
                    block = dict(event["content_block"])
                    block_count += 1
                case "content_block_delta":
                    assert event["index"] == block_count - 1
                    for key in event["delta"].keys() & {"text", "thinking", "partial_json"}:
                        block[key] = block.get(key, "") + event["delta"][key]
                case "content_block_stop":
                    self._read_block(block, block.get("partial_json"))
                    block = None
                case "message_delta":
                    self.stop_reason = event["delta"]["stop_reason"]

    def _read_responses_body(self, body):
        self.stop_reason = (body.get("incomplete_details") or {}).get("reason", body["status"])
        for item in body["output"]:
            if item["type"] == "message" or item.get("status") != "incomplete":
                self._read_item(item)

    def _read_item(self, item):
        parts = (item.get("content") or []) + item.get("summary", [])
        text = "".join(part.get("text", "") for part in parts)
        if item["type"] == "message":
            self.text += text
        elif item["type"] == "reasoning":
            self.reasoning += text
        elif item["type"] in ("function_call", "custom_tool_call"):
            self._add_call(item["call_id"], item["name"], item.get("arguments", item.get("input")))

    def _read_responses_stream(self, events):
        """Also assert that the `done` events and the final response have the same content."""
        assert events[0]["type"] == "response.created"
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        for event in events:
            if event["type"] == "response.output_item.done":
                self._read_item(event["item"])
        streamed_content = (self.text, self.reasoning, self.calls)
        self._reset_content()
        self._read_responses_body(events[-1]["response"])
        assert streamed_content == (self.text, self.reasoning, self.calls)


def is_json_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
