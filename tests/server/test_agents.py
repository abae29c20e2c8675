"""Real coding agents finish a tool round trip through each converting route."""

import json

import pytest

from tests.support import agents
from tests.support.scripts import SIGNATURE, ResponseScript
from tests.support.server import run_server_process

pytestmark = pytest.mark.extended
COMMAND = "echo stock   is   42"  # The spaces collapse only if the agent runs the command.
AGENTS = {
    "codex": ("responses", "exec_command", {"cmd": COMMAND}),
    "claude_code": ("messages", "Bash", {"command": COMMAND}),
    "opencode": ("chat", "bash", {"command": COMMAND, "description": "Count the stock"}),
}
AGENT_RUNNERS = {
    "codex": agents.run_codex,
    "claude_code": agents.run_claude_code,
    "opencode": agents.run_opencode,
}
ROUTES = [
    (agent, api)
    for agent, (agent_api, _, _) in AGENTS.items()
    for api in ("chat", "responses", "messages")
    if api != agent_api
]


@pytest.mark.parametrize(("agent", "api"), ROUTES)
def test_agent_completes_tool_round_trip(upstream, tmp_path, agent, api):
    agent_api, tool, arguments = AGENTS[agent]

    def select_script(recorded_request):
        if b"stock is 42" in recorded_request.raw:
            return ResponseScript(calls=(), text="The answer is 42.")
        if not recorded_request.body.get("tools"):
            return ResponseScript(calls=(), text="A title")
        assert upstream.request_count < 5, "the tool's result never came back"
        calls = ((tool, json.dumps(arguments)),)
        return ResponseScript(
            calls=calls, reasoning=True, delta_count=3, delay=0.1, event_interval=0.03
        )

    upstream.set_response(select_script)
    config = tmp_path / "callwright.toml"
    config.write_text(
        f"server.keepalive_seconds = 0.02\n[models.local-model]\n"
        f"upstream = '{upstream.url}'\nupstream_api = '{api}'"
    )
    home = tmp_path / "home"
    home.mkdir()
    with run_server_process("--config", config, env={"CALLWRIGHT_API_KEY": "dummy"}) as server:
        assert "The answer is 42." in AGENT_RUNNERS[agent](server.url, home)
        assert '"error"' not in server.output()
    assert (
        sum(bool(recorded_request.body.get("tools")) for recorded_request in upstream.requests) == 2
    )
    if "chat" not in (agent_api, api):  # Chat Completions has no field for a signature.
        assert SIGNATURE.encode() in upstream.last_request.raw
