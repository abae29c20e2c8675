"""`Dialect`: everything that callwright needs to serve one API, and to call an upstream in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from callwright.adjustments import Adjustment
from callwright.conversation import Json, RawRequest, Request
from callwright.dialects.request_body import split_body
from callwright.dialects.request_decoder import RequestDecoder
from callwright.dialects.request_encoder import RequestEncoder, UpstreamProfile
from callwright.dialects.request_relay import RequestRelay
from callwright.dialects.response_decoder import ResponseDecoder
from callwright.dialects.response_encoder import ResponseEncoder
from callwright.dialects.response_relay import ResponseRelay
from callwright.dialects.response_writer import ResponseWriter
from callwright.errors import CallwrightError, RequestError
from callwright.limits import DEFAULT_LIMITS, Limits


class Dialect(Struct, frozen=True, kw_only=True):
    """One API. The same object serves clients and calls upstreams."""

    name: str
    path: str  # The generation route, relative to /v1.
    token_count_path: str | None = None  # The token counting route, if the API has one.
    # The fields that the counting route rejects.
    token_count_excluded_fields: frozenset[str] = frozenset()
    relayed_headers: tuple[str, ...] = ()  # The client's headers that a relay forwards.

    # These members serve a client.
    request_decoder_class: type[RequestDecoder]
    response_encoder_class: type[ResponseEncoder]
    response_relay_class: type[ResponseRelay[Any]]
    encode_error: Callable[[CallwrightError], bytes]
    encode_model_list: Callable[[Sequence[str]], bytes]
    encode_model: Callable[[str], bytes]
    encode_token_count: Callable[[int], bytes]

    # These members call an upstream.
    build_headers: Callable[[str | None], dict[str, str]]  # Its argument is the API key.
    request_encoder_class: type[RequestEncoder]
    request_relay_class: type[RequestRelay]
    response_decoder_class: type[ResponseDecoder]
    relay_decoder_class: type[ResponseDecoder]

    def decode_request(
        self, body: bytes, headers: Mapping[str, str] | None = None, limits: Limits = DEFAULT_LIMITS
    ) -> Request:
        """Decode a client's request, or raise a RequestError that names the invalid field."""
        return self.decode_raw_request(self.split_request(body, headers, limits), limits)

    def split_request(
        self, body: bytes, headers: Mapping[str, str] | None = None, limits: Limits = DEFAULT_LIMITS
    ) -> RawRequest:
        """Split `body` into its top-level fields, so that a caller can replace one cheaply."""
        fields, repairs = split_body(body, limits.depth)
        if not headers or not self.relayed_headers:
            return RawRequest(self.name, fields, {}, repairs)
        return RawRequest(self.name, fields, self._select_relayed_headers(headers), repairs)

    def decode_raw_request(self, raw: RawRequest, limits: Limits = DEFAULT_LIMITS) -> Request:
        return self.request_decoder_class(raw, limits).decode_request()

    def encode_request(
        self, request: Request, upstream: UpstreamProfile, adjustments: list[Adjustment]
    ) -> Json:
        """Return the upstream's body for a planned `request`, and append to `adjustments`."""
        if upstream.is_relayed:
            relay = self.request_relay_class(request, upstream)
            body = relay.build_body()
            adjustments += relay.adjustments
        else:
            encoder = self.request_encoder_class(request, upstream)
            body = encoder.encode_request()
            adjustments += encoder.adjustments
        return body

    def create_response_decoder(
        self, request: Request, upstream: UpstreamProfile, limits: Limits = DEFAULT_LIMITS
    ) -> ResponseDecoder:
        """Create the decoder for the response of `upstream` to the planned `request`."""
        if upstream.is_relayed:
            return self.relay_decoder_class(request, upstream, limits)
        return self.response_decoder_class(request, upstream, limits)

    def create_response_writer(self, request: Request, model: str) -> ResponseWriter:
        """Create the writer for the response to the client's `request`."""
        return ResponseWriter(
            self.response_encoder_class(request, model), self.response_relay_class
        )

    def _select_relayed_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        selected_headers = {}
        for name in self.relayed_headers:
            # A header can occur more than once.
            joined_value = ",".join(value for key, value in headers.items() if key.lower() == name)
            if not (joined_value.isascii() and joined_value.isprintable()):
                raise RequestError(f"The {name} header must be printable ASCII.", param=name)
            if joined_value:
                selected_headers[name] = joined_value
        return selected_headers
