"""Start callwright, LiteLLM or smg on loopback, in front of the mock upstream.

LITELLM_BIN and SMG_BIN are the paths of the peers' executables. PEER_LOG is a file for their
output.
"""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from bench.process_stats import get_cpu_seconds
from tests.engines.programs import find_free_port
from tests.support.background import HOST
from tests.support.request_bodies import PATHS, build_request_body
from tests.support.server import CALLWRIGHT_COMMAND, ServerClient

API_KEY = "sk-loopback-benchmark-0123456789abcdef"
HEADERS = {"authorization": f"Bearer {API_KEY}", "anthropic-version": "2023-06-01"}
STARTUP_TIMEOUT_SECONDS = 120
# LiteLLM downloads each of these unless LITELLM_LOCAL_<name> is set.
LITELLM_RESOURCES = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
# These models are in LiteLLM's price list. An unknown model makes it slower.
LITELLM_MODELS = {
    "chat": {"model": "openai/gpt-4o-mini", "use_chat_completions_api": True},
    "responses": {"model": "openai/responses/gpt-5.1"},
    "messages": {"model": "anthropic/claude-sonnet-4-5"},
}


class GatewayProcess(ServerClient):
    """A running gateway. Its CPU time and memory include those of its child processes."""

    def __init__(self, port, process):
        super().__init__(port, HEADERS)
        self.process = process
        self.startup_seconds = None
        self.idle_rss_mb = None

    def list_processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def sum_cpu_seconds(self):
        return sum(get_cpu_seconds(process.pid) for process in self.list_processes())

    def sum_rss_mb(self):
        return sum(process.memory_info().rss for process in self.list_processes()) / 2**20

    def is_ready(self):
        """Return whether the gateway relays a request successfully."""
        try:
            return self.post(PATHS["chat"], build_request_body("chat")).status == 200
        except OSError:
            return False

    def stop_processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = self.list_processes()
            self.process.terminate()
            _, running_processes = psutil.wait_procs(processes, timeout=3)
            for process in running_processes:
                process.kill()


def configure_callwright(upstream_url, api, home_directory):
    command = [*CALLWRIGHT_COMMAND, "serve", "--upstream", upstream_url, "--upstream-api", api]
    return command, {"CALLWRIGHT_API_KEY": API_KEY}


def configure_litellm(upstream_url, api, home_directory):
    base_url = upstream_url.removesuffix("/v1") if api == "messages" else upstream_url
    parameters = LITELLM_MODELS[api] | {"api_key": "unused", "api_base": base_url}
    config = {
        "model_list": [{"model_name": "mock", "litellm_params": parameters}],
        "general_settings": {
            "master_key": API_KEY,
            "disable_spend_logs": True,
            "disable_error_logs": True,
        },
        "router_settings": {"num_retries": 0, "disable_cooldowns": True},
    }
    Path(home_directory, "config.yaml").write_text(json.dumps(config))
    variables = {f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_RESOURCES}
    variables |= {
        "LITELLM_TELEMETRY_DISABLED": "true",
        "LITELLM_LOG": "ERROR",
        "LITELLM_RUST": "1",
        "LITELLM_MODE": "PRODUCTION",
        "LITELLM_MODEL_COST_MAP_URL": f"{upstream_url}/no-cost-map",
    }
    return [os.environ["LITELLM_BIN"], "--config", "config.yaml", "--num_workers", "1"], variables


def configure_smg(upstream_url, api, home_directory):
    """With HTTP workers, smg relays Chat Completions unchanged and converts no other dialect."""
    command = [os.environ["SMG_BIN"], "launch", "--worker-urls", upstream_url.removesuffix("/v1")]
    command += ["--backend", "vllm", "--policy", "round_robin", "--log-level", "error"]
    command += ["--prometheus-host", HOST, "--prometheus-port", str(find_free_port())]
    command += ["--history-backend", "none", "--disable-tokenizer-autoload"]
    command += ["--disable-retries", "--disable-circuit-breaker"]
    return command, {}


# Each function returns the gateway's command and its environment variables.
CONFIGURATORS = {
    "callwright": configure_callwright,
    "litellm": configure_litellm,
    "smg": configure_smg,
}


@contextlib.contextmanager
def start_gateway(name, upstream_url, api):
    """Run the gateway `name`, and yield it once it has relayed its first response."""
    port = find_free_port()
    with (
        tempfile.TemporaryDirectory() as home_directory,
        Path(os.environ.get("PEER_LOG", os.devnull)).open("a") as log_file,
    ):
        command, variables = CONFIGURATORS[name](upstream_url, api, home_directory)
        command += ["--host", HOST, "--port", str(port)]
        variables |= {"PATH": os.environ["PATH"], "HOME": home_directory, "HF_HUB_OFFLINE": "1"}
        start_time = time.monotonic()
        process = psutil.Popen(
            command, env=variables, cwd=home_directory, stdout=log_file, stderr=subprocess.STDOUT
        )
        gateway = GatewayProcess(port, process)
        try:
            while not gateway.is_ready():
                has_timed_out = time.monotonic() - start_time > STARTUP_TIMEOUT_SECONDS
                if process.poll() is not None or has_timed_out:
                    raise RuntimeError(f"{name} did not start. Set PEER_LOG to record its output.")
                time.sleep(0.01)
            gateway.startup_seconds = time.monotonic() - start_time
            gateway.idle_rss_mb = gateway.sum_rss_mb()
            yield gateway
        finally:
            gateway.stop_processes()
