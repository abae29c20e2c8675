"""The text that `callwright serve` prints once it is ready."""

import json
import shlex
from collections.abc import Callable

from callwright.config import API_KEY_VARIABLE, Config

type ModelDescriptions = dict[str, dict[str, str]]  # Settings to display, by model name.
type ReadyCallback = Callable[[ModelDescriptions], None]

_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_EXAMPLE_BODY = """\
{
  "model": %s,
  "messages": [{"role": "user", "content": "What is the weather in Oslo?"}],
  "tool_choice": "required",
  "tools": [{"type": "function", "function": {"name": "get_weather",
    "parameters": {"type": "object", "required": ["city"],
      "properties": {"city": {"type": "string"}}}}}]}"""


def format_banner(
    config: Config, address: tuple[str, int], models: ModelDescriptions, *, has_api_key: bool
) -> str:
    """Return the server's URL, a table for each model, and a `curl` command to try."""
    host, port = address
    lines = [f"callwright is serving on {_format_url(host, port)}"]
    for name, description in models.items():
        lines += ["", *_format_table({"model": name or "any that the back end has"} | description)]
    lines += _format_table(_describe_server(config, has_api_key))

    model_name = next(iter(models))
    heading = "Try it:" if model_name else "Try it, with one of its models for MODEL:"
    base_url = _format_url(_LOOPBACK_BY_WILDCARD.get(host, host), port)
    command = _format_curl_command(base_url, model_name or "MODEL", has_api_key)
    return "\n".join([*lines, "", heading, "", command, ""])


def _describe_server(config: Config, has_api_key: bool) -> dict[str, str]:
    rows = {
        "key": f"clients must send {API_KEY_VARIABLE}" if has_api_key else "none, so loopback only"
    }
    if config.server.workers > 1:
        rows["workers"] = str(config.server.workers)
    if config.server.trace:
        rows["trace"] = f"prompts and outputs are saved in {config.server.trace}"
    return rows


def _format_curl_command(base_url: str, model_name: str, has_api_key: bool) -> str:
    lines = [f"curl {shlex.quote(f'{base_url}/v1/chat/completions')}"]
    if has_api_key:
        lines.append(f'-H "Authorization: Bearer ${API_KEY_VARIABLE}"')
    body = _EXAMPLE_BODY % json.dumps(model_name)
    lines.append(f"-H 'Content-Type: application/json' -d {shlex.quote(body)}")
    return " \\\n  ".join(lines)


def _format_table(rows: dict[str, str]) -> list[str]:
    return [f"  {name:<10} {value}" for name, value in rows.items()]


def _format_url(host: str, port: int) -> str:
    is_ipv6 = ":" in host
    return f"http://[{host}]:{port}" if is_ipv6 else f"http://{host}:{port}"
