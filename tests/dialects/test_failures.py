"""Errors keep the codes and phrases that clients and chained servers match."""

import json
import re

import pytest
from openai.types.responses import ResponseFailedEvent

from callwright.conversation import Request
from callwright.dialects import DIALECTS
from callwright.dialects.failures import decode_upstream_error
from callwright.errors import (
    BackendError,
    ContextOverflow,
    PolicyViolation,
    RequestFieldError,
    ViolationType,
)
from tests.dialects.wire import APIS, build_client_request, for_each_route, for_each_stream_mode

OVERFLOW_PATTERNS = {
    "chat": r"maximum context length is 8 tokens\. However, your messages resulted in 9 tokens",
    "responses": r"resulted in 9 tokens, which exceeds the context window",
    "messages": r"prompt is too long: 9 tokens > 8 maximum",
}
# It quotes model output that resembles a context overflow.
VIOLATION = PolicyViolation(
    ViolationType.MALFORMED_CALL, "The model stopped inside: prompt is too long"
)


@pytest.mark.parametrize("dialect", APIS)
@pytest.mark.parametrize("is_lower_bound", [False, True])
def test_overflow_states_a_lower_bound_and_keeps_its_pattern(dialect, is_lower_bound):
    body = DIALECTS[dialect].encode_error(ContextOverflow(9, 8, is_lower_bound=is_lower_bound))
    message = json.loads(body)["error"]["message"]
    assert re.search(OVERFLOW_PATTERNS[dialect], message)
    assert ("at least 9 tokens" in message) == is_lower_bound


@for_each_route
@for_each_stream_mode
def test_chained_violation_keeps_its_code_and_type(gateway, client, api, stream):
    if stream:
        gateway.set_response(
            raw=DIALECTS[api].create_response_writer(Request(), "m").write_error(VIOLATION)
        )
    else:
        gateway.set_response(raw=DIALECTS[api].encode_error(VIOLATION), status=502)
    view = gateway.send_request(client, build_client_request(client, api, stream=stream))
    assert (view.error["code"], view.error["violation"]) == (VIOLATION.code, "malformed_call")
    assert view.error["message"] == VIOLATION.message


def test_failed_response_event_names_the_violation():
    stream = DIALECTS["responses"].create_response_writer(Request(), "m").write_error(VIOLATION)
    error = decode_upstream_error(stream.rpartition(b"data: ")[2])
    assert (error.code, error.upstream_type) == ("server_error", VIOLATION.code)
    assert error.violation_type is ViolationType.MALFORMED_CALL


@for_each_route
@for_each_stream_mode
def test_upstream_error_keeps_its_status_message_and_retry_after(gateway, client, api, stream):
    error = {"type": "error", "error": {"type": "rate_limit_error", "message": "Slow down."}}
    gateway.set_response(raw=json.dumps(error).encode(), status=429, headers=[("retry-after", "7")])
    view = gateway.send_request(client, build_client_request(client, api, stream=stream))
    assert (view.status, view.http_response.headers["retry-after"]) == (429, "7")
    assert (view.error["type"], view.error["message"]) == ("rate_limit_error", "Slow down.")


def test_upstream_overflow_has_the_phrase_and_code_that_clients_match(gateway):
    gateway.set_response(raw=b'{"error":{"message":"prompt is too long: 9 > 8"}}', status=400)
    assert (
        gateway.send_request("chat", build_client_request("chat", "messages")).error["code"]
        == "context_length_exceeded"
    )
    gateway.set_response(
        raw=b'{"error":{"message":"No.","code":"context_length_exceeded"}}', status=400
    )
    assert (
        "prompt is too long"
        in gateway.send_request("messages", build_client_request("messages", "chat")).error[
            "message"
        ]
    )


@for_each_route
def test_unknown_violation_type_of_a_chained_server_reaches_the_client(gateway, client, api):
    error = {"message": "No.", "code": PolicyViolation.code, "violation": "added_later"}
    body = json.dumps({"error": error}).encode()
    assert decode_upstream_error(body, 502).violation_type is None
    gateway.set_response(raw=body, status=502)
    view = gateway.send_request(client, build_client_request(client, api))
    assert view.error["violation"] == "added_later"
    assert view.http_response.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(
    ("dialect", "expected_name"),
    [
        ("chat", "response_format"),
        ("responses", "text.format"),
        ("messages", "output_config.format"),
    ],
)
def test_field_error_uses_the_field_name_of_the_clients_dialect(dialect, expected_name):
    error = RequestFieldError("The schema in ", "response_format", " has 'in response_format'.")
    fields = json.loads(DIALECTS[dialect].encode_error(error))["error"]
    assert fields["param"] == expected_name
    assert fields["message"] == f"The schema in {expected_name} has 'in response_format'."


@pytest.mark.parametrize(
    ("error", "expected_code"),
    [
        (VIOLATION, "server_error"),
        (BackendError("Slow down.", status=429, code="rate_limit_error"), "rate_limit_exceeded"),
        (BackendError("No.", status=400, code="invalid_request_error"), "invalid_prompt"),
    ],
)
def test_failed_response_is_valid_under_the_sdks_type(error, expected_code):
    stream = DIALECTS["responses"].create_response_writer(Request(), "m").write_error(error)
    event = ResponseFailedEvent.model_validate_json(stream.rpartition(b"data: ")[2])
    assert event.response.error.code == expected_code


def decode_message(message, status=400):
    return decode_upstream_error(json.dumps({"error": {"message": message}}).encode(), status)


@pytest.mark.parametrize(
    "message",
    [
        "The input token count (9) exceeds the maximum number of tokens allowed (8).",
        "This model's maximum prompt length is 8 but the request contains 9 tokens.",
        "Invalid request: Your request exceeded model token limit: 8",
        "Prompt exceeds max length",
        "Input is too long for requested model.",
        "invalid params, context window exceeds limit (2013)",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "Please reduce the length of the messages or completion.",
        "Prompt contains 9 tokens, too large for model with 8 maximum context length",
        "input length and `max_tokens` exceed context limit: 7 + 2 > 8",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "the request exceeds the available context size, try increasing it",
    ],
)
def test_context_overflow_is_recognized_by_its_wording(message):
    assert decode_message(message).code == ContextOverflow.code
    assert decode_message(message, 429).code != ContextOverflow.code


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 32000. This model supports at most 16384 completion tokens",
        "max_tokens: 9 > 8, which is the maximum allowed number of output tokens for this model",
        "Invalid request: max_tokens exceeds the maximum number of tokens (8)",
        "max_tokens (9) exceeds the model's context window",
        "`max_tokens` must be less than or equal to `8`, which is less than the `context_window`",
        "Request too large for model on tokens per minute (TPM): Limit 8, Requested 9",
        "This request would exceed the rate limit of 8 input tokens per minute",
        "Invalid 'tools[0].function.name': string too long.",
    ],
)
def test_rate_limit_or_field_bound_is_not_a_context_overflow(message):
    assert decode_message(message).code != ContextOverflow.code


def test_message_is_found_in_every_envelope():
    error = {"error": {"message": "Input is too long."}}
    routed = {"message": "Provider returned error", "metadata": {"raw": json.dumps(error)}}
    for value, expected_message in [
        ([error], "Input is too long."),
        ({"code": "Invalid argument", "error": "Input is too long."}, "Input is too long."),
        ({"error": routed}, "Provider returned error: Input is too long."),
    ]:
        decoded = decode_upstream_error(json.dumps(value).encode(), 400)
        assert (decoded.message, decoded.code) == (expected_message, ContextOverflow.code)
        assert json.loads(decoded.upstream_body) == value
