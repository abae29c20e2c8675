"""Encodes a provider's reasoning signature as a string that a client of any dialect sends back."""

import base64

import msgspec

from callwright.conversation import Json, ProviderData
from callwright.jsontext import count_values, exceeds_value_depth
from callwright.limits import Limits

_PREFIX = "cw1."
_PAYLOAD_DECODER = msgspec.json.Decoder(tuple[str, Json, str])


def encode_signature(signature: ProviderData) -> str:
    payload = msgspec.json.encode((signature.dialect, signature.data, signature.provider))
    return _PREFIX + base64.urlsafe_b64encode(payload).decode()


def is_encoded_signature(value: object) -> bool:
    return type(value) is str and value.startswith(_PREFIX)


class SignatureDecoder:
    """Decodes one request's signatures within `limits`.

    The checks on the request body cannot apply `limits` to this JSON, because it is in base64.
    """

    def __init__(self, limits: Limits) -> None:
        self._remaining_value_count = limits.json_values
        self._max_depth = limits.depth

    def decode_signature(self, text: str) -> ProviderData | None:
        """Return the signature, or None if `text` is corrupt or exceeds a limit."""
        try:
            payload = base64.urlsafe_b64decode(text.removeprefix(_PREFIX))
            self._remaining_value_count -= count_values(payload)
            if self._remaining_value_count < 0:
                return None
            signature = ProviderData(*_PAYLOAD_DECODER.decode(payload))
        except (ValueError, RecursionError):
            return None
        if exceeds_value_depth(signature.data, self._max_depth):
            return None
        return signature
