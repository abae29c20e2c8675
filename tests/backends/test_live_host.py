"""A call that a real model writes as text, on llama-server with no tool parser, is recovered."""

import json

import pytest

from tests.engines import programs
from tests.engines.sample_requests import TOOLS
from tests.engines.sdk_clients import CLIENT_CLASSES, ChatClient, SdkRequest
from tests.support.server import run_server_thread

pytestmark = [pytest.mark.extended, pytest.mark.llama_cpp]

CALL = {"name": "get_stock", "arguments": {"sku": "PEN"}}
MARKUP = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
QUESTION = {"role": "user", "content": "How many PEN items are in stock?"}
# The small model has no call format, but with greedy decoding it repeats its earlier responses.
HISTORY = [QUESTION, {"role": "assistant", "content": MARKUP}] * 3 + [QUESTION]
REQUEST = SdkRequest(history=HISTORY, tools=TOOLS)


@pytest.fixture(scope="module")
def upstream_url():
    with programs.run_llama_server("--skip-chat-parsing") as url:
        yield url


def test_upstream_returns_the_call_as_text(upstream_url):
    client = ChatClient(upstream_url)
    with client.sdk:
        response = client.send_request(REQUEST, stream=False)
    assert (response.text, response.calls) == (MARKUP, [])


@pytest.mark.parametrize("dialect", CLIENT_CLASSES)
@pytest.mark.parametrize("stream", [False, True])
def test_client_receives_a_call(upstream_url, dialect, stream):
    with run_server_thread(models={"any": {"upstream": upstream_url + "/v1"}}) as server:
        client = CLIENT_CLASSES[dialect](server.url)
        with client.sdk:
            response = client.send_request(REQUEST, stream)
    calls = [{"name": name, "arguments": arguments} for _, name, arguments in response.calls]
    assert (response.text, calls, response.stop_reason) == ("", [CALL], "calls")
