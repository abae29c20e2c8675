"""Codex, Claude Code and opencode, run against a local server in an empty home directory."""

import json
import os
import socket
import subprocess
from pathlib import Path

PROMPT = "Run the command and tell me what it prints."
CODEX_CONFIG = """\
model = "{model}"
model_provider = "callwright"
check_for_update_on_startup = false
[analytics]
enabled = false
[feedback]
enabled = false
[model_providers.callwright]
name = "callwright"
base_url = "{url}/v1"
env_key = "CALLWRIGHT_API_KEY"
wire_api = "responses"
"""


def _run_agent(binary_pattern, arguments, home, **env):
    """Return the agent's output. The platform binary is run, as npm may skip install scripts."""
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "run this where only loopback exists: see docs/agents.md"
    binary = next(Path(os.environ["CALLWRIGHT_AGENTS"], "node_modules").glob(binary_pattern))
    result = subprocess.run(
        [binary, *arguments],
        env={"HOME": str(home), "PATH": "/usr/bin:/bin", **env},
        cwd=home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=80,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_codex(url, home, model="local-model"):
    (home / "codex").mkdir()
    (home / "codex/config.toml").write_text(CODEX_CONFIG.format(url=url, model=model))
    return _run_agent(
        "@openai/codex-linux-*/vendor/*/bin/codex",
        ["exec", "--skip-git-repo-check", "--ephemeral", PROMPT],
        home,
        CODEX_HOME=str(home / "codex"),
        CALLWRIGHT_API_KEY="dummy",
    )


def run_claude_code(url, home, *options, **env):
    options += ("--no-session-persistence", "--allowedTools", "Bash(echo *)")
    return _run_agent(
        "@anthropic-ai/claude-code-linux-*/claude",
        ["-p", PROMPT, "--model", "local-model", *options],
        home,
        CLAUDE_CONFIG_DIR=str(home / "cfg"),
        ANTHROPIC_BASE_URL=url,
        ANTHROPIC_API_KEY="dummy",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_TELEMETRY="1",
        DISABLE_AUTOUPDATER="1",
        **env,
    )


def run_opencode(url, home):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:CALLWRIGHT_API_KEY}"},
        "models": {"local-model": {}},
    }
    config = {"autoupdate": False, "share": "disabled", "provider": {"callwright": provider}}
    (home / "opencode.json").write_text(json.dumps(config))
    disabled_features = (
        "AUTOUPDATE",
        "MODELS_FETCH",
        "DEFAULT_PLUGINS",
        "LSP_DOWNLOAD",
        "CLAUDE_CODE",
    )
    return _run_agent(
        "opencode-linux-*/bin/opencode",
        ["run", "--pure", "-m", "callwright/local-model", PROMPT],
        home,
        CALLWRIGHT_API_KEY="dummy",
        **{f"OPENCODE_DISABLE_{name}": "1" for name in disabled_features},
    )
