"""The OpenAI Responses dialect."""

from msgspec.json import encode

from callwright.dialects import openai
from callwright.dialects.dialect import Dialect
from callwright.dialects.failures import build_openai_error
from callwright.dialects.responses.request_decoder import ResponsesRequestDecoder
from callwright.dialects.responses.request_encoder import ResponsesRequestEncoder
from callwright.dialects.responses.request_relay import ResponsesRequestRelay
from callwright.dialects.responses.response_decoder import ResponsesResponseDecoder
from callwright.dialects.responses.response_encoder import PARAM_NAMES, ResponsesResponseEncoder
from callwright.dialects.responses.response_relay import (
    ResponsesRelayDecoder,
    ResponsesResponseRelay,
)

RESPONSES = Dialect(
    name="responses",
    path="/responses",
    token_count_path="/responses/input_tokens",
    token_count_excluded_fields=frozenset(
        {"cache_salt", "include", "max_output_tokens", "stream", "store", "temperature", "top_p"}
    ),
    request_decoder_class=ResponsesRequestDecoder,
    response_encoder_class=ResponsesResponseEncoder,
    response_relay_class=ResponsesResponseRelay,
    encode_error=lambda error: encode({"error": build_openai_error(error, PARAM_NAMES)}),
    encode_model_list=openai.encode_model_list,
    encode_model=openai.encode_model,
    encode_token_count=openai.encode_token_count,
    build_headers=openai.build_headers,
    request_encoder_class=ResponsesRequestEncoder,
    request_relay_class=ResponsesRequestRelay,
    response_decoder_class=ResponsesResponseDecoder,
    relay_decoder_class=ResponsesRelayDecoder,
)
