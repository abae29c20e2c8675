"""`callwright check`, against servers on loopback."""

import itertools
import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from callwright.cli import app
from tests.engines.mock_engines import SMALL_MODEL
from tests.support import scripts
from tests.support.background import create_listener
from tests.support.request_bodies import PATHS
from tests.support.scripts import ResponseScript, build_chat_response
from tests.support.server import run_server_process, run_server_thread

WEATHER_CALL = ("get_weather", '{"city": "Paris"}')
KEY = "sk-0123456789"


def run_check(url, *options, env=None):
    env = {"COLUMNS": "80", "CALLWRIGHT_UPSTREAM_KEY": None} | (env or {})
    return CliRunner().invoke(app, ["check", url, *options], env=env, catch_exceptions=False)


def get_verdicts(url, *options):
    result = run_check(url, "--json", *options)
    report = json.loads(result.stdout)
    assert result.exit_code == report["exit_code"]
    return result.exit_code, {row["row"]: row["verdict"] for row in report["rows"]}


def select_rows(verdict, rows):
    return {row for row in rows if rows[row] == verdict}


def build_compliant_script(request):
    """Build a turn that complies with the probe's policy, in any dialect."""
    choice = json.dumps(request.body.get("tool_choice"))
    if "tools" not in request.body:
        return ResponseScript(calls=(), text='{"size": "small", "count": 1}')
    if "none" in choice:
        return ResponseScript(calls=(), text="No.")
    if b"order_pizza" in request.raw:
        return ResponseScript(
            calls=(("order_pizza", '{"size": "small", "count": 1}'),), delta_count=3
        )
    tool_names = ("get_time", "save_note", "get_weather")
    name = next(name for name in tool_names if name.encode() in request.raw)
    return ResponseScript(
        calls=((name, WEATHER_CALL[1]),), delta_count=3, text="One moment.", reasoning=True
    )


def override_probes(trigger, script):
    """Respond with `script` to requests that contain `trigger`, and comply with all others."""

    def select_script(request):
        if trigger not in request.raw:
            return build_compliant_script(request)
        return script(request) if callable(script) else script

    return select_script


def patch_chat_response(script, old, new, tokens=20):
    """Serialize `script` as Chat Completions, and replace the pattern `old` with `new`."""

    def build_script(request):
        body, events = build_chat_response(script(request) if callable(script) else script, "mock")
        raw = b"".join(events) if request.body.get("stream") else json.dumps(body).encode()
        return ResponseScript(raw=re.sub(old, new, raw).replace(b"20,", b"%d," % tokens))

    return build_script


@pytest.mark.parametrize("api", PATHS)
def test_compliant_endpoint_passes(upstream, api):
    upstream.set_response(build_compliant_script)
    result = run_check(upstream.url, "--api", api)
    assert result.exit_code == 0
    assert result.stdout.startswith(f"Sending {upstream.request_count} requests")
    assert "evidence, not proof" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80
    rows = get_verdicts(upstream.url, "--api", api)[1]
    assert rows.keys() - select_rows("held", rows) == {"token limit"}


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize(
    ("trigger", "script", "broken"),
    [
        (b'"none"', ResponseScript(calls=(WEATHER_CALL,)), {"none"}),
        (b"Just say hello", ResponseScript(calls=(), text="Hello."), {"required", "allowed_tools"}),
        (b"gigantic", ResponseScript(calls=(), text="No pizza."), {"required"}),
        (b"get_time", ResponseScript(calls=(WEATHER_CALL,)), {"named tool", "allowed_tools"}),
        (b"Tokyo", ResponseScript(calls=(WEATHER_CALL, WEATHER_CALL)), {"parallel off"}),
        (b"get_news", ResponseScript(calls=(("get_news", "{}"),)), {"any tools"}),
        (
            b"get_news",
            ResponseScript(calls=(("get_weather", "[1]"),)),
            {"any tools", "argument deltas"},
        ),
        (
            b"gigantic",
            ResponseScript(calls=(("order_pizza", '{"size": "huge"}'),)),
            {"strict tool"},
        ),
        (b"plain sentence", ResponseScript(calls=(), text="Hello."), {"strict reply"}),
    ],
)
def test_each_violation_is_attributed_to_its_row(upstream, api, trigger, script, broken):
    upstream.set_response(override_probes(trigger, script))
    exit_code, rows = get_verdicts(upstream.url, "--api", api)
    assert (exit_code, select_rows("broken", rows)) == (1, broken & rows.keys())


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        (b'"finish_reason":"tool_calls"', b'"finish_reason":"stop"', {"stop reason"}),
        (rb"data: \[DONE]", b"", {"event order"}),
        (b'"finish_reason":"stop"', b'"finish_reason":null', {"event order"}),
        (b'"id": "call_0"', b'"id": ""', {"any tools"}),
        (b'0,"function":{', b'0,"id":"call_0","function":{', {"argument deltas"}),
    ],
)
def test_protocol_errors_that_the_reader_tolerates_are_reported(upstream, old, new, broken):
    upstream.set_response(patch_chat_response(build_compliant_script, old, new))
    assert select_rows("broken", get_verdicts(upstream.url)[1]) == broken


def test_truncated_response_is_inconclusive(upstream):
    upstream.set_response(
        patch_chat_response(ResponseScript(calls=(), text="Well"), b'"stop"', b'"length"')
    )
    exit_code, rows = get_verdicts(upstream.url)
    assert (exit_code, select_rows("held", rows)) == (0, {"token limit", "event order"})
    assert rows["required"] == rows["strict reply"] == "inconclusive"
    assert "--max-tokens" in run_check(upstream.url).stdout


def test_unreported_truncation_breaks_only_the_token_limit_row(upstream):
    truncated = patch_chat_response(
        ResponseScript(calls=(("save_note", '{"text": "On'),)), b"", b"", tokens=16
    )
    upstream.set_response(override_probes(b"save_note", truncated))
    assert select_rows("broken", get_verdicts(upstream.url)[1]) == {"token limit"}


def test_calls_before_truncation_are_evaluated(upstream):
    script = ResponseScript(calls=(WEATHER_CALL, WEATHER_CALL, ("get_weather", '{"ci')))
    upstream.set_response(
        patch_chat_response(script, rb'(finish_reason": ?)"tool_calls"', rb'\1"length"')
    )
    exit_code, rows = get_verdicts(upstream.url)
    broken = {"none", "named tool", "allowed_tools", "parallel off", "strict reply"}
    assert (exit_code, select_rows("broken", rows), rows["required"]) == (1, broken, "held")


def test_row_is_held_only_if_every_probe_is(upstream):
    truncated = patch_chat_response(ResponseScript(calls=(), text="Well"), b'"stop"', b'"length"')
    upstream.set_response(override_probes(b"Just say hello", truncated))
    assert get_verdicts(upstream.url)[1]["allowed_tools"] == "inconclusive"


@pytest.mark.parametrize("sent", ["half", "all arguments", "half and its end"])
@pytest.mark.parametrize(
    ("api", "end", "after"),
    [
        ("chat", b'"finish_reason":"tool_calls"', b"[DONE]"),
        ("messages", b'"content_block_stop","index":1', b"message_delta"),
        ("responses", b"arguments.done", b"response.completed"),
    ],
)
def test_error_after_a_finished_call_is_broken(upstream, api, end, after, sent):
    script = ResponseScript(calls=(WEATHER_CALL,), text="Well.", delta_count=2)
    events = scripts.build_response(api, script)[1]
    if sent != "all arguments":
        events.remove(next(event for event in events if b"Paris" in event))
    stop = after if sent == "half and its end" else end
    start = b"".join(itertools.takewhile(lambda event: stop not in event, events))
    late_error = ResponseScript(
        raw=start + scripts.encode_typed_event("error", error={"code": "tool_policy_violation"})
    )
    upstream.set_response(
        lambda request: (
            late_error
            if b'"none"' in request.raw and request.body.get("stream")
            else build_compliant_script(request)
        )
    )
    exit_code, rows = get_verdicts(upstream.url, "--api", api)
    assert (exit_code, rows["none"]) == ((0, "refused") if sent == "half" else (1, "broken"))


def test_status_400_gives_the_refused_verdict(upstream):
    rejection = ResponseScript(raw=b'{"error": {"message": "Unsupported."}}', status=400)
    upstream.set_response(override_probes(b"allowed_tools", rejection))
    exit_code, rows = get_verdicts(upstream.url)
    assert (exit_code, select_rows("refused", rows)) == (0, {"allowed_tools"})


@pytest.mark.parametrize(
    ("script", "expected_message", "requests"),
    [
        ({"raw": b'{"error": "Who?"}', "status": 401}, "CALLWRIGHT_UPSTREAM_KEY", 1),
        ({"raw": b"Not here", "status": 404}, "--api", 1),
        ({"raw": b'{"error": "No such model"}', "status": 400}, "No such model", 28),
        ({"raw": b"<html>"}, "cannot be read", 28),
        ({"delay": 5}, "--timeout", 1),
    ],
)
def test_unusable_endpoint_exits_2(upstream, script, expected_message, requests):
    upstream.set_response(**script)
    result = run_check(upstream.url, "--timeout", "1")
    assert (result.exit_code, upstream.request_count) == (2, requests)
    assert expected_message in " ".join(result.stderr.split())


def test_rate_limited_run_exits_2(upstream):
    rate_limit = ResponseScript(raw=b"Slow down", status=429)
    upstream.set_response(
        lambda request: (
            build_compliant_script(request) if upstream.request_count < 3 else rate_limit
        )
    )
    assert get_verdicts(upstream.url)[0] == 2


def test_invalid_or_unreachable_url_exits_2():
    with create_listener() as sock:
        closed_url = f"http://127.0.0.1:{sock.getsockname()[1]}"
    for url, expected_message in ((closed_url, "Cannot connect"), ("8000", "must be a URL")):
        result = run_check(url, "--json")
        assert (result.exit_code, expected_message in json.loads(result.stdout)["error"]) == (
            2,
            True,
        )


def test_https_proxy_never_receives_the_key():
    def reject_connection(server_socket):
        connection, _ = server_socket.accept()
        with connection:
            request = connection.recv(65536)
            connection.sendall(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")
        return request

    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor(1) as executor:
        proxy.settimeout(10)
        future = executor.submit(reject_connection, proxy)
        proxy_url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {
            "HTTPS_PROXY": proxy_url,
            "https_proxy": proxy_url,
            "NO_PROXY": None,
            "no_proxy": None,
        }
        env["CALLWRIGHT_UPSTREAM_KEY"] = KEY
        result = run_check(f"https://upstream.invalid/v1?key={KEY}", "--api", "messages", env=env)
        request = future.result()
    assert request.startswith(b"CONNECT upstream.invalid:443")
    assert KEY not in request.decode() + result.output
    assert result.exit_code == 2


def test_secret_in_an_invalid_option_is_not_printed(upstream):
    url_with_password = upstream.url.replace("://", f"://user:{KEY}@")
    for arguments in ([url_with_password], [upstream.url, "--key-env", KEY]):
        result = run_check(*arguments)
        assert (result.exit_code, upstream.request_count) == (2, 0)
        assert KEY not in result.output


def test_unset_key_variable_exits_2(upstream):
    result = run_check(upstream.url, "--key-env", "NO_SUCH_KEY")
    assert (result.exit_code, "--key-env names NO_SUCH_KEY" in result.stderr) == (2, True)


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_curl_command_reproduces_the_request_without_the_key(upstream, api):
    upstream.set_response(calls=(WEATHER_CALL,), text=f"\x1b[2J[bold] {KEY}")
    env = {"CALLWRIGHT_UPSTREAM_KEY": KEY, "QUERY": f"key={KEY}"}
    url = f"{upstream.url}{PATHS[api].removeprefix('/v1')}"
    page = run_check(f"{url}?key={KEY}", env=env).output
    as_json = run_check(f"{url}?key={KEY}", "--json", env=env).output
    assert KEY not in page + as_json
    assert r"\x1b[2J[bold]" in page
    evidence = json.loads(as_json[as_json.index("{") :])["rows"][0]["evidence"][0]
    script = 'curl() { printf "%s\\n" "$@"; }; ' + evidence["curl"]
    arguments = subprocess.check_output(["sh", "-c", script], env=os.environ | env, text=True)
    assert {f"authorization: Bearer {KEY}", f"{url}?key={KEY}"} <= {*arguments.splitlines()}
    assert json.loads(arguments.splitlines()[-1]) == evidence["request"]
    assert evidence["request"] in [request.body for request in upstream.requests]


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("upstream_api", PATHS)
def test_relay_passes_with_a_noncompliant_upstream(upstream, api, upstream_api):
    assert get_verdicts(upstream.url, "--api", upstream_api)[0] == 1
    model = {"upstream": upstream.url, "upstream_api": upstream_api}
    with run_server_thread(models={"mock": model}) as server:
        exit_code, rows = get_verdicts(server.url + PATHS[api])
        assert (exit_code, rows["none"]) == (0, "refused")
        upstream.set_response(build_compliant_script)
        exit_code, rows = get_verdicts(server.url + PATHS[api])
        assert (exit_code, rows.keys() - select_rows("held", rows)) == (0, {"token limit"})


@pytest.mark.extended
@pytest.mark.download
@pytest.mark.llama_cpp
def test_embedded_model_breaks_no_row():
    with run_server_process("--model", SMALL_MODEL) as server:
        for api in PATHS:
            exit_code, rows = get_verdicts(server.url, "--api", api, "--max-tokens", "96")
            assert (exit_code, select_rows("refused", rows)) == (0, set())
            assert {"required", "named tool", "event order"} <= select_rows("held", rows)
