"""The log, the metrics and the trace show the attempts that a retry or a fallback replaced."""

import json

from tests.retries.test_hosted import (
    INVALID,
    VALID,
    build_chat_body,
    build_error_script,
    set_scripts,
)
from tests.support.background import wait_until
from tests.support.request_bodies import CHAT_PATH
from tests.support.server import run_server_thread


def test_replaced_attempts_are_reported(upstream, read_log, tmp_path):
    set_scripts(upstream, build_error_script(503), INVALID, VALID)
    models = {
        "m": {"upstream": upstream.url, "fallback": "other"},
        "other": {"upstream": upstream.url, "retries": 1},
    }
    with run_server_thread(models=models, server={"trace": str(tmp_path)}) as server:
        assert server.post(CHAT_PATH, build_chat_body()).status == 200
        metrics = server.get("/metrics").text
        trace_path = wait_until(lambda: next(tmp_path.glob("*.json"), None))

    (entry,) = read_log()
    assert entry["retried"][1:] == ["invalid_arguments"]
    assert entry["adjusted"][:2] == ["fallback: other", "retries: 1"]
    assert 'kind="invalid_arguments",model="m",outcome="retried"} 1.0' in metrics
    outage, rejection = json.loads(trace_path.read_text())["failed_attempts"]
    assert outage["violation"] is None
    assert "2500 is greater than the maximum of 500" in rejection["error"]
