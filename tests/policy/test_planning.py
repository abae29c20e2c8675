"""Planning a request: when it is relayed, and that planning has no side effects."""

import pytest

from callwright.conversation import Message, Text
from callwright.dialects import DIALECTS
from callwright.dialects.request_encoder import UpstreamProfile
from callwright.errors import RequestError
from callwright.policy import has_patterns, plan_hosted_request, plan_self_hosted_request
from tests.dialects.offline import decode_request
from tests.dialects.samples import CUSTOM_TOOLS, build_function
from tests.dialects.wire import (
    APIS,
    build_client_request,
    build_format_fields,
    for_each_client,
    get_tool_fields,
)

PATTERN_SCHEMA = {"type": "object", "properties": {"a": {"pattern": "a+"}}}


@for_each_client
def test_edited_request_is_converted_instead_of_relayed(client):
    request = decode_request(client, build_client_request(client, "m", unknown_field=1))
    edited = request.copy_with(messages=[Message("user", [Text("Edited prompt")])], tools=[])
    assert plan_hosted_request(request, client).relayed_request

    plan = plan_hosted_request(edited, client)
    assert plan.relayed_request is None
    body = DIALECTS[client].encode_request(
        plan.request, UpstreamProfile(client, "m"), plan.adjustments
    )
    assert "Edited prompt" in str(body)
    assert "tools" not in body
    assert "unknown_field: dropped" in map(str, plan.adjustments)
    with pytest.raises(ValueError, match="unedited"):
        DIALECTS[client].encode_request(edited, UpstreamProfile(client, "m", is_relayed=True), [])


def test_edited_request_with_a_relay_only_field_is_rejected():
    request = decode_request("chat", build_client_request("chat", "m", guided_regex="a+"))
    with pytest.raises(RequestError, match="guided_regex"):
        plan_hosted_request(request.copy_with(stream=True), "chat")


@for_each_client
def test_planning_and_encoding_do_not_modify_the_request(client):
    body = build_client_request(client, "m", "tool_0", turns=1, unknown_field=1)
    get_tool_fields(body["tools"][0])["defer_loading"] = True
    request = decode_request(client, body)
    assert not plan_self_hosted_request(request).policy.callable_tools[0].deferred
    for api in APIS:
        plan = plan_hosted_request(request, api)
        upstream = UpstreamProfile(api, "m", is_vendor=True, is_relayed=api == client)
        DIALECTS[api].encode_request(plan.request, upstream, plan.adjustments)
    assert request == decode_request(client, body)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tools": [build_function("f", strict=True)]}, False),
        ({"tools": [build_function("f", parameters=PATTERN_SCHEMA)]}, False),
        ({"tools": [build_function("f", parameters=PATTERN_SCHEMA, strict=True)]}, True),
        ({"tools": [{"type": "custom", "name": "f"}]}, False),
        ({"tools": [CUSTOM_TOOLS["responses"]]}, True),
        (build_format_fields("responses", PATTERN_SCHEMA, strict=False), False),
        (build_format_fields("responses", PATTERN_SCHEMA), True),
    ],
)
def test_only_grammars_and_strict_patterns_count_as_patterns(fields, expected):
    request = decode_request("responses", build_client_request("responses", "m") | fields)
    assert has_patterns(request) == expected
    assert plan_self_hosted_request(request).has_patterns == expected
