"""A repair of the model's output is reported everywhere, without any of the model's text."""

import json

import pytest

from callwright import Function, ToolLoop
from tests.diagnose.test_explain import get_report, wait_for_traces
from tests.loop.mock_responses import ANSWER, set_responses
from tests.server.observability.test_metrics import get_samples
from tests.support.background import wait_until
from tests.support.request_bodies import PATHS, build_request_body
from tests.support.scripts import ResponseScript

# The upstream returns this as text, and its arguments have a trailing comma.
CALL_TEXT = '<tool_call>\n{"name": "tool_0", "arguments": {"path": "secret.txt",}}\n</tool_call>'
EXPECTED_PREFIX = "output: repaired separator ("


@pytest.mark.parametrize(("api", "stream"), [("chat", False), ("messages", True)])
def test_server_reports_a_repair(start_server, upstream, read_log, tmp_path, api, stream):
    upstream.set_response(calls=(), text=CALL_TEXT * 2)
    with start_server(server={"trace": str(tmp_path)}) as server:
        response = server.post(PATHS[api], build_request_body(api, stream=stream))
        (trace_path,) = wait_for_traces(tmp_path, 1)
        assert get_samples(server, "repairs_total")[("m", "separator")] == 1
    wait_until(lambda: any("adjusted" in entry for entry in read_log()))
    (entry,) = [entry for entry in read_log() if "adjusted" in entry]
    (adjustment,) = [text for text in entry["adjusted"] if text.startswith(EXPECTED_PREFIX)]
    assert "secret" not in json.dumps(entry)
    assert stream or adjustment in response.headers["callwright-adjusted"]
    assert adjustment in json.loads(trace_path.read_text())["adjusted"]
    assert f"{adjustment}." in get_report(trace_path)["verdict"]["reasons"]


def test_tool_loop_reports_a_repair(upstream):
    def read_file(path: str) -> str:
        return path

    set_responses(upstream, ResponseScript(calls=(), text=CALL_TEXT), ANSWER)
    with ToolLoop(upstream.url, [Function(read_file, name="tool_0")], model="mock") as loop:
        outcome = loop.run("Go.")
    assert [call.result for call in outcome.calls] == ["secret.txt"]
    assert any(text.startswith(EXPECTED_PREFIX) for text in outcome.adjusted)
