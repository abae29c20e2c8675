"""Encoding and decoding reasoning signatures."""

import json

import pytest

from callwright.conversation import ProviderData
from callwright.dialects.signatures import SignatureDecoder, encode_signature
from callwright.limits import Limits

LIMITS = Limits(json_values=100, depth=8)


def test_value_limit_applies_to_all_signatures_of_a_request():
    signature = ProviderData("chat", {"a": [0] * 60}, "provider")
    decoder = SignatureDecoder(LIMITS)
    assert decoder.decode_signature(encode_signature(signature)) == signature
    assert decoder.decode_signature(encode_signature(signature)) is None


def test_signature_beyond_the_depth_limit_is_discarded():
    signature = ProviderData("chat", {"a": json.loads("[" * 9 + "]" * 9)})
    assert SignatureDecoder(LIMITS).decode_signature(encode_signature(signature)) is None


@pytest.mark.parametrize("text", ["cw1.", "cw1.a", "cw1.é", "cw1.W10="])
def test_corrupt_signature_is_discarded(text):
    assert SignatureDecoder(LIMITS).decode_signature(text) is None
