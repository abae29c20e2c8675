"""The library and the server build the same policy from the same tools and `tool_choice`."""

import pytest

from callwright.errors import RequestError
from callwright.limits import Limits
from callwright.policy import plan_self_hosted_request, read_tool_policy
from tests.dialects.offline import decode_request
from tests.dialects.samples import CUSTOM_TOOLS, build_function
from tests.dialects.wire import (
    build_allowed_tools_choice,
    build_client_request,
    build_named_choice,
    for_each_client,
)
from tests.support.request_bodies import SCHEMA


def assert_policies_are_equal(client, body):
    policy = read_tool_policy(
        body["tools"], body.get("tool_choice"), body.get("parallel_tool_calls")
    )
    assert policy == plan_self_hosted_request(decode_request(client, body)).policy
    return policy


@for_each_client
@pytest.mark.parametrize("options", ["", "none", "strict required serial", "tool_1"])
def test_library_and_server_agree(client, options):
    assert_policies_are_equal(client, build_client_request(client, "m", options))


@pytest.mark.parametrize(
    ("tool_choice", "expected_names"),
    [
        (build_named_choice("responses", "order"), ["shop__order"]),
        (build_named_choice("responses", "order") | {"namespace": "shop"}, ["shop__order"]),
        (build_allowed_tools_choice("responses", "auto", "patch", "f", "f"), ["f", "patch"]),
        (build_allowed_tools_choice("responses", "auto"), []),
    ],
)
def test_library_and_server_agree_on_responses_tools(tool_choice, expected_names):
    members = [build_function("order")]
    tools = [
        {"type": "namespace", "name": "shop", "description": "A shop.", "tools": members},
        build_function("f", parameters=SCHEMA | {"strict": True}),
        CUSTOM_TOOLS["responses"],
        {"type": "web_search"},
    ]
    body = {"input": "Hi", "tools": tools, "tool_choice": tool_choice}
    policy = assert_policies_are_equal("responses", body)
    assert [tool.name for tool in policy.callable_tools] == expected_names
    assert policy.tools[1].strict


@pytest.mark.parametrize(
    ("names", "tool_choice", "expected_message"),
    [
        (["a", "a"], "auto", "'a' twice"),
        ([""], "auto", "needs a name"),
        (["a", "b", "c"], "auto", "limit is 2"),
        (["a"], build_named_choice("chat", "b"), "names 'b'"),
        (["a", "b"], build_named_choice("chat", "a") | {"name": "b"}, "must name one tool"),
        ([], "required", "no tools to call"),
    ],
)
def test_invalid_policy_is_rejected(names, tool_choice, expected_message):
    tools = [build_function(name) for name in names]
    with pytest.raises(RequestError, match=expected_message):
        read_tool_policy(tools, tool_choice, limits=Limits(tools=2))
