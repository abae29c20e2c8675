"""The OpenAI Chat Completions dialect."""

from msgspec.json import encode

from callwright.dialects import openai
from callwright.dialects.chat.request_decoder import ChatRequestDecoder
from callwright.dialects.chat.request_encoder import ChatRequestEncoder
from callwright.dialects.chat.request_relay import ChatRequestRelay
from callwright.dialects.chat.response_decoder import ChatResponseDecoder
from callwright.dialects.chat.response_encoder import ChatResponseEncoder
from callwright.dialects.chat.response_relay import ChatRelayDecoder, ChatResponseRelay
from callwright.dialects.dialect import Dialect
from callwright.dialects.failures import build_openai_error

CHAT = Dialect(
    name="chat",
    path="/chat/completions",
    request_decoder_class=ChatRequestDecoder,
    response_encoder_class=ChatResponseEncoder,
    response_relay_class=ChatResponseRelay,
    encode_error=lambda error: encode({"error": build_openai_error(error, {})}),
    encode_model_list=openai.encode_model_list,
    encode_model=openai.encode_model,
    encode_token_count=openai.encode_token_count,
    build_headers=openai.build_headers,
    request_encoder_class=ChatRequestEncoder,
    request_relay_class=ChatRequestRelay,
    response_decoder_class=ChatResponseDecoder,
    relay_decoder_class=ChatRelayDecoder,
)
