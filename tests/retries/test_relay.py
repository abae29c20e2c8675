"""The history of a retry on a same-dialect relay."""

import json

from callwright.conversation import Call, Message, Text, ToolResult
from callwright.dialects import DIALECTS
from callwright.limits import DEFAULT_LIMITS
from callwright.retries.relay import append_raw_messages


def test_rejected_call_keeps_its_declared_name():
    body = {
        "messages": [{"role": "user", "content": "Go."}],
        "tools": [{"type": "function", "function": {"name": "orders.create"}}],
    }
    request = DIALECTS["chat"].decode_request(json.dumps(body).encode())
    correction = [
        Message("assistant", [Call("call_1", "orders.create", "{}")]),
        Message("tool", [ToolResult("call_1", [Text("Invalid.")])]),
    ]
    retry = append_raw_messages(request, correction, [], DEFAULT_LIMITS)
    assert retry.messages[1].parts[0].name == "orders.create"
