"""Responses for the mock upstream."""

import json

from tests.support.scripts import ResponseScript

ADD_CALL = ("add", '{"a": 1, "b": 2}')
ANSWER = ResponseScript(calls=(), text="Three.")


def set_responses(upstream, *scripts):
    """Returns `scripts` in order, and repeats the last one."""
    upstream.set_response(lambda request: scripts[min(upstream.request_count, len(scripts)) - 1])


def set_call_then_answer(upstream, *calls):
    """For concurrent runs: each gets `calls` in its first round, and ANSWER in its second."""
    upstream.set_response(
        lambda request: ANSWER if b'"tool"' in request.raw else build_calls(*calls)
    )


def build_calls(*calls, **script):
    return ResponseScript(calls=calls, **script)


def build_chat_response(finish_reason, *calls, **message):
    """`calls` are (id, (name, arguments)) pairs."""
    tool_calls = [
        {"id": call_id, "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in calls
    ]
    choice = {"message": {"tool_calls": tool_calls, **message}, "finish_reason": finish_reason}
    return ResponseScript(raw=json.dumps({"choices": [choice]}).encode())
