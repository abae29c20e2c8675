"""The share of BFCL turns that end in a valid call and in the right call, with no grammar.

Every arm receives the same non-streaming requests, with `tool_choice: "required"` and no `strict`,
and uses the same upstream. Each question needs a call, and forge retries any turn without one.
"""

import argparse
import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jsonschema_rs

from bench.embedded import bfcl
from bench.hosted.upstream import SLOT_COUNT, run_upstream
from tests.support.background import HOST, create_listener, wait_until
from tests.support.server import ServerClient, run_server_process

SETS = ("simple_python", "multiple", "parallel")
CASES_PER_SET = 25
MAX_TOKENS = 384
CHAT_PATH = "/v1/chat/completions"
# The options of each proxy. forge has a separate retry budget for malformed arguments.
FORGE_ARMS = {
    "forge-0": ["--max-retries", "0", "--max-tool-errors", "0"],
    "forge-2": ["--max-retries", "2", "--max-tool-errors", "2"],
}
CALLWRIGHT_ARMS = {
    "callwright-0": [],
    "callwright-2": ["--retries", "2"],
    "callwright-strict-0": ["--strict-tools"],
    "callwright-strict-2": ["--strict-tools", "--retries", "2"],
}


@contextlib.contextmanager
def run_forge(python, upstream_url, options):
    with create_listener() as sock:
        server = ServerClient(sock.getsockname()[1])
    command = [python, "-m", "forge.proxy", "--host", HOST, "--port", str(server.port)]
    # Without --no-serialize, forge sends one request at a time.
    command += ["--backend", "llamaserver", "--backend-url", upstream_url, "--no-serialize"]

    def is_listening():
        assert process.poll() is None, f"{command} failed"
        with contextlib.suppress(OSError), server.open_connection(b""):
            return True
        return False

    output = subprocess.DEVNULL
    with subprocess.Popen(command + options, stdout=output, stderr=output) as process:
        try:
            wait_until(is_listening, 120)
            yield server
        finally:
            process.kill()


def start_arms(stack, upstream, forge_python):
    """Return the client and the request path of each arm."""
    arms = {"direct": (ServerClient(upstream.port), "/direct" + CHAT_PATH)}
    base_url = ServerClient(upstream.port).url
    for arm, options in FORGE_ARMS.items():
        proxy = run_forge(forge_python, f"{base_url}/{arm}", options)
        arms[arm] = stack.enter_context(proxy), CHAT_PATH
    for arm, options in CALLWRIGHT_ARMS.items():
        proxy = run_server_process("--upstream", f"{base_url}/{arm}/v1", *options)
        arms[arm] = stack.enter_context(proxy), CHAT_PATH
    return arms


def is_valid_call(tools, name, arguments):
    """Check that `name` is declared and that `arguments` is valid under its schema."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    try:
        value = json.loads(arguments)
    except ValueError:
        return False
    return name in schemas and jsonschema_rs.is_valid(schemas[name], value)


def score_response(case, request, response):
    """Return the outcome: "right", "wrong" (but valid), "invalid", "no call" or "error"."""
    if response.status != 200:
        return "error"
    tool_calls = response.json["choices"][0]["message"].get("tool_calls") or ()
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in tool_calls]
    if not calls:
        return "no call"
    if not all(is_valid_call(request["tools"], *call) for call in calls):
        return "invalid"
    return "right" if bfcl.is_correct(case, calls) else "wrong"


def run_case(arms, case):
    """Return and print the outcome of each arm."""
    request = bfcl.build_request(case, tool_choice="required", max_tokens=MAX_TOKENS)
    outcomes = {
        arm: score_response(case, request, client.post(path, request))
        for arm, (client, path) in arms.items()
    }
    print(case["id"], json.dumps(outcomes), flush=True)
    return outcomes


def print_report(results, request_counts):
    turn_count = len(results)
    print(f"\n| Arm ({turn_count} turns) | Valid | Right ", end="")
    print("| Invalid call | No call | Error | Upstream requests per turn |")
    print("|---" * 7 + "|")
    for arm in results[0]:
        outcomes = [result[arm] for result in results]
        right_count = outcomes.count("right")
        valid_count = right_count + outcomes.count("wrong")
        cells = [f"{count} ({count / turn_count:.0%})" for count in (valid_count, right_count)]
        cells += [str(outcomes.count(outcome)) for outcome in ("invalid", "no call", "error")]
        cells.append(f"{request_counts[arm] / turn_count:.2f}")
        print("|", arm, "|", " | ".join(cells), "|")


def load_cases():
    """Return evenly spaced cases, ordered so that each group of 15 spans all three sets."""
    case_lists = [bfcl.load_evaluation_cases(name, CASES_PER_SET) for name in SETS]
    indexes = sorted(range(CASES_PER_SET), key=lambda index: index % 5)
    return [cases[index] for index in indexes for cases in case_lists]


def run_benchmark(options):
    cases = load_cases()[: options.count]
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(
            run_upstream(options.llama_server, options.model, options.threads, options.cache)
        )
        arms = start_arms(stack, upstream, options.forge_python)
        with ThreadPoolExecutor(SLOT_COUNT) as executor:
            results = list(executor.map(lambda case: run_case(arms, case), cases))
    print_report(results, upstream.request_counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("cache", help="the file that stores this model's responses")
    parser.add_argument("--llama-server", metavar="PATH", required=True)
    parser.add_argument(
        "--forge-python", metavar="PATH", required=True, help="a Python with forge-guardrails 0.10"
    )
    parser.add_argument("--count", type=int, help="run only the first COUNT of the 75 questions")
    parser.add_argument("--threads", type=int, default=1)
    run_benchmark(parser.parse_args())
