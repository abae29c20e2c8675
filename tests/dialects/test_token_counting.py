"""The token counting route on a hosted back end."""

import json

import pytest

from tests.dialects.wire import APIS, build_client_request
from tests.support.request_bodies import PATHS

COUNT_PATH = PATHS["messages"] + "/count_tokens"


@pytest.mark.parametrize("api", APIS)
def test_tokens_are_counted_upstream_or_overestimated(gateway, api):
    body = build_client_request("messages", api, turns=4)
    assert gateway.server.post(COUNT_PATH, body).json["input_tokens"] > len(json.dumps(body)) / 4
    if api != "chat":
        gateway.set_response(raw=b'{"input_tokens": 77}')
        assert gateway.server.post(COUNT_PATH, body).json == {"input_tokens": 77}
        assert not any(key.startswith("max_") for key in gateway.upstream.last_request.body)


def test_token_estimate_for_an_image_is_independent_of_its_size(gateway):
    body = build_client_request("messages", "chat")
    source = {"type": "base64", "media_type": "image/png", "data": "A" * 90_000}
    body["messages"][0]["content"] = [{"type": "image", "source": source}]
    assert 2000 < gateway.server.post(COUNT_PATH, body).json["input_tokens"] < 3000
