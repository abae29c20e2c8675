"""The path from a client to an upstream and back, without sockets, for tests and the fuzzer."""

import json

import msgspec

from callwright.dialects import DIALECTS
from callwright.dialects.request_encoder import UpstreamProfile
from callwright.dialects.response_decoder import ResponseDecoder
from callwright.dialects.response_writer import ResponseWriter
from callwright.dialects.sse import EventSplitter
from callwright.errors import CallwrightError
from callwright.policy import plan_hosted_request, plan_self_hosted_request
from callwright.validation.turn_validator import TurnValidator
from tests.support.server import BufferedResponse


def decode_request(client, body):
    """Decode the dict `body` in the dialect `client`."""
    return DIALECTS[client].decode_request(json.dumps(body).encode())


def build_upstream_body(client, api, body, is_basic=False):
    """Return the bytes that an upstream in the dialect `api` receives for the bytes `body`."""
    request = DIALECTS[client].decode_request(body)
    # Starting the response reads the raw fields too, so the fuzzer must reach it.
    DIALECTS[client].create_response_writer(request, "m").write_keep_alive()
    plan = plan_hosted_request(request, api)
    upstream = UpstreamProfile(
        api, "m", is_vendor=not is_basic, is_basic=is_basic, is_relayed=client == api
    )
    upstream_body = DIALECTS[api].encode_request(plan.request, upstream, plan.adjustments)
    if not plan.relayed_request and api == "chat":
        # This also covers the planning for self-hosted models.
        plan_self_hosted_request(request)
    return msgspec.json.encode(upstream_body)


def build_client_response(client, api, body, upstream_response):
    """Return what the client receives if the upstream sends the bytes `upstream_response`."""
    request = decode_request(client, body)
    plan = plan_hosted_request(request, api)
    decoder = DIALECTS[api].create_response_decoder(
        plan.request, UpstreamProfile(api, "m", is_relayed=client == api)
    )
    validator = TurnValidator(plan)
    writer = DIALECTS[client].create_response_writer(request, "m")
    if request.stream:
        data = _convert_stream(upstream_response, decoder, validator, writer)
        return BufferedResponse(200, {"content-type": "text/event-stream"}, data.decode())

    headers = {"content-type": "application/json"}
    try:
        data = writer.write_body(validator.validate_events(decoder.decode_body(upstream_response)))
    except CallwrightError as error:
        return BufferedResponse(
            error.status, headers, DIALECTS[client].encode_error(error).decode()
        )
    return BufferedResponse(200, headers, data.decode())


def _convert_stream(
    upstream_response: bytes,
    decoder: ResponseDecoder,
    validator: TurnValidator,
    writer: ResponseWriter,
):
    splitter = EventSplitter(1 << 20)
    data = b""
    try:
        for payload in splitter.split_chunk(upstream_response) + splitter.finish_stream():
            data += writer.write_events(
                validator.validate_events(decoder.decode_payloads([payload]))
            )
        data += writer.write_events(validator.validate_events(decoder.finish_stream()))
    except CallwrightError as error:
        data += writer.write_error(error)
    return data
