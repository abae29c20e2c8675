"""`callwright explain`, with a fault injected in each layer."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from callwright import Call, Format
from callwright.backends.wrappers.format_search import may_contain_call
from callwright.cli import app
from callwright.formats.catalog import FORMATS
from tests import parsing, reference
from tests.engines.mock_engines import SMALL_MODEL
from tests.support import request_bodies, scripts
from tests.support.background import wait_until
from tests.support.server import run_server_thread

ARGUMENTS = json.dumps(request_bodies.TOOL_ARGUMENTS)
REQUIRED = request_bodies.build_request_body("chat", tool_choice="required")
AUTO = request_bodies.build_request_body("chat")
HERMES = ("--format", "hermes")
LEGACY_TRACES = Path(__file__).with_name("legacy_traces")  # Version 0.1 wrote these.


def render_calls(format_name="hermes", name="tool_0", arguments=ARGUMENTS, count=1):
    return Format.named(format_name).render([Call("abcdefgh1", name, arguments)] * count)


def run_explain(*arguments):
    command = ["explain", *map(str, arguments)]
    return CliRunner().invoke(app, command, env={"COLUMNS": "80"}, catch_exceptions=False)


def get_report(*arguments):
    result = run_explain(*arguments, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == run_explain(*arguments).exit_code == bool(report["verdict"]["layer"])
    return report


@pytest.fixture
def write_file(tmp_path):
    def write_value(value):
        path = tmp_path / str(len([*tmp_path.iterdir()]))
        text = value if isinstance(value, str | bytes) else json.dumps(value)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_value


@pytest.fixture
def explain(write_file):
    return lambda request, output, *options: get_report(
        write_file(request), write_file(output), *options
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", request_bodies.PATHS)
def test_valid_turn_in_each_dialect(explain, api, stream):
    request = request_bodies.build_request_body(
        api, tool_choice=request_bodies.REQUIRED_TOOL_CHOICES[api], stream=stream
    )
    report = explain(request, render_calls(), *HERMES)
    assert (report["dialect"], report["verdict"]["layer"]) == (api, None)
    assert report["grammar"]["admitted"]
    assert report["parser"]["calls"][0]["arguments"] == ARGUMENTS
    assert (report["client"]["status"], "tool_0" in report["client"]["body"]) == (200, True)
    assert ("data: " in report["client"]["body"]) == stream


@pytest.mark.parametrize("format_name", FORMATS)
def test_each_format_passes_and_is_suggested_for_a_mismatch(write_file, format_name):
    files = write_file(AUTO), write_file(render_calls(format_name)), "--json", "--format"
    assert json.loads(run_explain(*files, format_name).stdout)["verdict"]["layer"] is None
    other_format = "kimi_k2" if format_name != "kimi_k2" else "hermes"
    verdict = json.loads(run_explain(*files, other_format).stdout)["verdict"]
    assert verdict["layer"] == "parser"
    assert render_calls(verdict["format"]).strip() == render_calls(format_name).strip()


@pytest.mark.parametrize(
    ("request_body", "output", "layer"),
    [
        (REQUIRED, "I would rather not.", "constraint"),
        (REQUIRED, "", "constraint"),
        (AUTO, render_calls(name="tool_9"), "constraint"),
        (AUTO, render_calls(arguments='{"path": "a", "limit": "3"}'), "constraint"),
        (AUTO, render_calls().replace('"a.txt"', "@"), "constraint"),
        (AUTO | {"tool_choice": "none"}, render_calls(), "constraint"),
        (AUTO | {"parallel_tool_calls": False}, render_calls(count=2), "constraint"),
        (AUTO | {"response_format": {"type": "json_object"}}, "Text.", "constraint"),
        (REQUIRED, render_calls("qwen3_coder"), "parser"),
        (REQUIRED, render_calls("llama3_json"), "parser"),
        (REQUIRED, render_calls()[:50], "serving"),
        (AUTO, render_calls().replace("<tool_call>", "").replace("</tool_call>", ""), None),
        (AUTO | {"tool_choice": {"function": {"name": "nobody"}}}, render_calls(), "request"),
        (AUTO, "tool_0 could do that, in a <tool_call> block.", None),
        (AUTO, f"<think>\nMaybe {render_calls('glm45')[11:]}\n</think>\nNo.", None),
        (REQUIRED, render_calls(arguments='{"limit":3,"path":"é"}'), None),
    ],
)
def test_root_cause_layer(explain, request_body, output, layer):
    assert explain(request_body, output, *HERMES)["verdict"]["layer"] == layer


def test_keyword_that_only_the_validator_enforces(explain):
    tags = {"type": "array", "items": {"type": "string"}, "contains": {"const": "b"}}
    tool = {"name": "tag", "strict": True, "parameters": {"properties": {"tags": tags}}}
    request = AUTO | {"tools": [{"type": "function", "function": tool}], "tool_chioce": "none"}
    report = explain(request, render_calls(name="tag", arguments='{"tags": ["a", "a"]}'), *HERMES)
    assert (report["grammar"]["admitted"], report["verdict"]["layer"]) == (True, "constraint")
    assert "contains" in report["policy"]["checked"][-1]
    assert report["policy"]["dropped"] == ["tool_chioce: dropped"]


def test_truncated_output_is_attributed_to_serving(explain):
    report = explain(REQUIRED, "<think>\nLet me", *HERMES, "--cut")
    assert (report["verdict"]["layer"], '"length"' in report["client"]["body"]) == ("serving", True)


def test_in_reasoning_option(explain):
    report = explain(REQUIRED, "Hm.\n</think>\n" + render_calls(), *HERMES, "--in-reasoning")
    assert (report["verdict"]["layer"], report["parser"]["reasoning"]) == (None, "Hm.")
    report = explain(REQUIRED, "Hm.\n</think>\n" + render_calls(), *HERMES)
    assert "--in-reasoning" in report["verdict"]["reasons"][-1]


@pytest.mark.parametrize("end", ["<|im_end|>", "</s>", "</tool_call>"])
def test_end_token_is_stripped_without_a_tokenizer(explain, end):
    as_object = AUTO | {"response_format": {"type": "json_object"}}
    for request, output in ((REQUIRED, render_calls()), (as_object, "{}")):
        report = explain(request, output + end, *HERMES)
        assert report["grammar"]["admitted"] == (end != "</tool_call>")
    if end != "</tool_call>":
        assert explain(AUTO, "Hi." + end, *HERMES)["parser"]["text"] == "Hi."


def test_lone_surrogate_is_repaired_as_in_the_server(explain):
    request = REQUIRED | {"messages": [{"role": "user", "content": "\ud83d \\ud83d 😀"}]}
    report = explain(request, render_calls(), *HERMES)
    assert "surrogate" in report["policy"]["dropped"][0]
    assert "\ufffd \\ud83d 😀" in report["policy"]["prompt"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", request_bodies.PATHS)
@pytest.mark.parametrize(
    ("script", "layer"),
    [
        ({}, None),
        ({"calls": ()}, "serving"),
        ({"calls": (("tool_0", '{"path": "a.txt"}'),)}, "serving"),
        ({"calls": (), "text": render_calls()}, "parser"),
    ],
)
def test_received_response_is_compared(explain, write_file, api, stream, script, layer):
    complete, events = scripts.build_response(api, scripts.ResponseScript(**script))
    received = write_file(b"".join(events) if stream else complete)
    report = explain(
        request_bodies.build_request_body(api), render_calls(), *HERMES, "--received", received
    )
    assert report["verdict"]["layer"] == layer


def test_report_has_each_section_in_order_within_80_columns(write_file):
    output = write_file(render_calls(name="tool_é\x1b[2J"))
    page = run_explain(write_file(REQUIRED), output, *HERMES, "--chunk", 8).stdout
    steps = ["enforced", "prompt", "grammar", "line 2, column 16", "(the end)", "502", "At fault"]
    indexes = [page.index(step) for step in steps]
    assert indexes == sorted(indexes)
    lines = page.splitlines()
    caret = next(i for i, line in enumerate(lines) if line.strip() == "^")
    assert lines[caret - 1][lines[caret].index("^")] == "é"
    assert (max(map(len, lines)) <= 80, "\x1b" in page) == (True, False)


@pytest.mark.download
def test_files_with_bom_and_crlf(write_file):
    texts = (
        json.dumps(REQUIRED, indent=1),
        render_calls(),
        reference.read_template("Qwen-Qwen2.5-7B-Instruct"),
    )
    windows_texts = [f"\ufeff{text}\n".replace("\n", "\r\n") for text in texts]
    request, output, template = map(write_file, windows_texts)
    report = get_report(request, output, "--template", template)
    assert (report["format"], report["grammar"]["admitted"]) == ("hermes", True)
    assert (
        report["policy"]
        == get_report(write_file(texts[0]), "--template", write_file(texts[2]))["policy"]
    )


@pytest.mark.parametrize(
    ("text", "options", "expected_message"),
    [
        ("{", HERMES, "neither a request nor a trace"),
        (AUTO, (), "--model, --template or --format"),
        (AUTO, ("--format", "hermis"), "hermes"),
        (AUTO, ("--model", "./nowhere"), "GGUF"),
        (AUTO, ("nowhere.txt", *HERMES), "Cannot read"),
    ],
)
def test_unusable_input_exits_2(write_file, text, options, expected_message):
    result = run_explain(write_file(text), *options)
    assert (result.exit_code, expected_message in result.stderr) == (2, True)


def test_invalid_template_or_tokenizer_exits_2(write_file, tmp_path):
    request = write_file(AUTO)
    result = run_explain(request, "--template", write_file("{ not: Jinja }"))
    assert (result.exit_code, "does not render the user's message" in result.stderr) == (2, True)
    for text in ("[]", '{"eos_token": 2}', '{"added_tokens_decoder": {"1": {}}}'):
        (tmp_path / "tokenizer_config.json").write_text(text)
        result = run_explain(request, "--model", tmp_path)
        assert (result.exit_code, "tokenizer files of" in result.stderr) == (2, True)


def test_full_report_prints_the_prompt_and_grammar_verbatim(write_file):
    policy = get_report(write_file(REQUIRED), *HERMES)["policy"]
    page = run_explain(write_file(REQUIRED), *HERMES, "--full").stdout
    assert "\n" + policy["prompt"] in page and "\n" + policy["grammar"] in page


def test_format_prefilter_has_no_false_negatives():
    lines = Path(parsing.__file__).with_name("cases.jsonl").read_text(encoding="utf-8").splitlines()
    for case in map(json.loads, lines):
        assert may_contain_call(Format.named(case["format"]), case["output"]) or (
            not case["expect"]["calls"]
        )
    assert not may_contain_call(
        Format.named("hermes"), render_calls("kimi_k2").replace("tool_call", "c")
    )


def wait_for_traces(directory, count):
    wait_until(lambda: len(list(directory.glob("*.json"))) == count)
    return sorted(directory.glob("*.json"))


def test_traces_of_a_hosted_model(upstream, tmp_path):
    config = {"models": {"mock": {"upstream": upstream.url}}, "server": {"trace": str(tmp_path)}}
    with run_server_thread(**config) as server:
        for script in ({}, {"calls": (), "text": "No."}, {"raw": b"Down", "status": 500}):
            upstream.set_response(**script)
            server.post(request_bodies.PATHS["chat"], REQUIRED)
        layers = [get_report(trace)["verdict"]["layer"] for trace in wait_for_traces(tmp_path, 3)]
    assert layers == [None, "constraint", "serving"]


@pytest.mark.download
@pytest.mark.llama_cpp
def test_traces_and_gguf_file_of_an_embedded_model(tmp_path):
    from callwright.backends.embedded.models import prepare

    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    request = request_bodies.build_request_body(
        "messages", tool_choice={"type": "tool", "name": "lamp"}
    )
    request["tools"] = [{"name": "lamp", "input_schema": schema}]
    config = {"models": {"small": {"model": SMALL_MODEL, "threads": 1}}}
    with run_server_thread(**config, server={"trace": str(tmp_path)}) as server:
        for tokens in (100, 3):
            server.post(
                request_bodies.PATHS["messages"], request | {"model": "small", "max_tokens": tokens}
            )
        complete, truncated = wait_for_traces(tmp_path, 2)
    report = get_report(complete)
    assert (report["verdict"]["layer"], report["grammar"]["admitted"]) == (None, True)
    assert get_report(truncated)["verdict"]["layer"] == "serving"
    assert get_report(complete, *HERMES)["verdict"]["format"] == report["format"]
    (tmp_path / "request").write_text(json.dumps(request))
    from_file = get_report(tmp_path / "request", "--model", prepare(SMALL_MODEL))
    assert from_file["policy"]["prompt"] == report["policy"]["prompt"]


TRANSFER_SCHEMA = {
    "type": "object",
    "properties": {
        "amount": {"type": "integer", "maximum": 500},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 1},
        "ids": {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
    },
}


def build_transfer_request(strict=True):
    function = {"name": "transfer", "strict": strict, "parameters": TRANSFER_SCHEMA}
    return REQUIRED | {"tools": [{"type": "function", "function": function}]}


def render_transfer(**arguments):
    return render_calls(name="transfer", arguments=json.dumps(arguments))


@pytest.mark.parametrize(
    ("arguments", "pointer"),
    [
        ({"amount": 2500}, "/amount"),
        ({"tags": ["a", "b"]}, "/tags"),
        ({"tags": ["long"]}, "/tags/0"),
    ],
)
def test_broken_bound_is_attributed_to_the_model(explain, arguments, pointer):
    request, output = build_transfer_request(), render_transfer(**arguments)
    report = explain(request, output, *HERMES)
    assert (report["verdict"]["layer"], report["grammar"]["admitted"]) == ("model", True)
    assert pointer in report["verdict"]["reasons"][0]
    assert report["policy"]["dropped"] == []
    masked = explain(request, output, *HERMES, "--mask-bounds")
    assert (masked["verdict"]["layer"], masked["grammar"]["admitted"]) == ("constraint", False)


def test_duplicate_item_is_attributed_to_the_model(explain):
    report = explain(build_transfer_request(), render_transfer(ids=[1, 1]), *HERMES)
    assert report["verdict"]["layer"] == "model"


def test_broken_bound_in_a_response_format_is_attributed_to_the_model(explain):
    definition = {"name": "transfer", "strict": True, "schema": TRANSFER_SCHEMA}
    request = AUTO | {"response_format": {"type": "json_schema", "json_schema": definition}}
    assert explain(request, '{"amount": 2500}', *HERMES)["verdict"]["layer"] == "model"


def test_broken_bound_without_strict_is_reported(explain):
    report = explain(build_transfer_request(strict=False), render_transfer(amount=2500), *HERMES)
    verdict = report["verdict"]
    assert verdict["layer"] is None
    assert "/amount" in verdict["reasons"][1]


def test_duplicate_key_is_not_attributed_to_the_parser(explain):
    function = {"name": "run", "parameters": {"type": "object", "additionalProperties": True}}
    request = REQUIRED | {"tools": [{"type": "function", "function": function}]}
    report = explain(request, render_calls(name="run", arguments='{"c": "rm", "c": "ls"}'), *HERMES)
    assert report["verdict"]["layer"] == "model"


def test_adjustments_are_not_classified_by_tool_name(upstream, tmp_path):
    request = request_bodies.build_request_body("messages", checked=True)
    request["tools"] = [
        {"name": "get.checked_bags", "strict": True, "input_schema": TRANSFER_SCHEMA}
    ]
    upstream.set_response(calls=(), text="No.")
    config = {"models": {"mock": {"upstream": upstream.url}}, "server": {"trace": str(tmp_path)}}
    with run_server_thread(**config) as server:
        server.post(request_bodies.PATHS["messages"], request)
        policy = get_report(wait_for_traces(tmp_path, 1)[0])["policy"]
    assert [text.split(":")[0] for text in policy["checked"][1:]] == ["strict"]
    assert {"checked", "tools"} <= {text.split(":")[0] for text in policy["dropped"]}


@pytest.mark.extended
@pytest.mark.parametrize("mask_bounds", [False, True])
@pytest.mark.download
@pytest.mark.llama_cpp
def test_traces_of_a_real_model_under_a_bound_and_a_pattern(tmp_path, mask_bounds):
    # The model does not generate such values by itself.
    properties = {
        "city": {"type": "string", "pattern": "^[!?]{12}$"},
        "path": {"type": "string", "maxLength": 1},
    }
    config = {"models": {"mock": {"model": SMALL_MODEL, "threads": 1, "mask_bounds": mask_bounds}}}
    with run_server_thread(**config, server={"trace": str(tmp_path)}) as server:
        for key, schema in properties.items():
            parameters = {"type": "object", "properties": {key: schema}, "required": [key]}
            function = {
                "name": "f",
                "strict": True,
                "parameters": parameters | {"additionalProperties": False},
            }
            tools = [{"type": "function", "function": function}]
            fields = {"tools": tools, "temperature": 0, "parallel_tool_calls": False}
            server.post(request_bodies.PATHS["chat"], REQUIRED | fields)
        pattern_report, bound_report = map(get_report, wait_for_traces(tmp_path, 2))
    assert pattern_report["verdict"]["layer"] == "constraint"
    assert (
        "most likely token in the pattern value at /city" in pattern_report["verdict"]["reasons"][0]
    )
    assert pattern_report["policy"]["dropped"] == []
    # An unmasked bound fails the first attempt, and the default is one retry.
    retry_adjustments = [
        "retries: 1",
        "output: invalid arguments were retried, so a value may have changed",
    ]
    assert bound_report["policy"]["dropped"] == ([] if mask_bounds else retry_adjustments)
    assert bound_report["verdict"]["layer"] == (None if mask_bounds else "model")
    assert ("tool f: masked maxLength" in bound_report["policy"]["enforced"]) == mask_bounds


@pytest.mark.download
def test_traced_adjustments_select_the_grammar_and_the_verdict(write_file):
    rejection = (
        "tools.transfer: the grammar rejected the model's most likely token "
        "in the enum value at /to"
    )
    trace = {
        "dialect": "chat",
        "request": build_transfer_request(),
        "status": 200,
        "stop": "end",
        "format": "hermes",
        "template": reference.read_template("Qwen-Qwen2.5-7B-Instruct"),
        "prompt": "Transfer 2500 dollars.",
        "output": render_transfer(amount=250),
    }
    field, _, detail = rejection.partition(": ")
    adjustment = {"field": field, "action": "token_rejected", "detail": detail}
    path = write_file(trace | {"adjustments": [adjustment]})
    report = get_report(path)
    assert (report["verdict"]["layer"], report["policy"]["dropped"]) == ("constraint", [])
    assert rejection in report["verdict"]["reasons"][0]
    assert get_report(path, write_file(render_transfer(amount=5)))["verdict"]["layer"] is None
    adjustment = {"field": "tool transfer", "action": "masked", "detail": "masked maximum"}
    masked = get_report(write_file(trace | {"adjustments": [adjustment]}))
    expected_grammar = get_report(path, "--mask-bounds")["policy"]["grammar"]
    assert masked["policy"]["grammar"] == expected_grammar != report["policy"]["grammar"]
    assert "mask_bounds" in masked["verdict"]["reasons"][1]


def test_legacy_trace_is_replayed_with_masked_bounds():
    """The user requested 2500, and the grammar truncated the amount to 250."""
    report = get_report(LEGACY_TRACES / "embedded.json")
    assert json.loads(report["parser"]["calls"][0]["arguments"])["amount"] == 250
    assert "may have changed a value" in report["verdict"]["reasons"][1]
    assert "tool transfer: masked maximum" in report["policy"]["enforced"]
    assert report["policy"]["dropped"] == ["checked: dropped"]


def test_legacy_trace_adjustments_are_classified():
    report = get_report(LEGACY_TRACES / "hosted.json")
    assert report["verdict"]["layer"] == "constraint"
    assert [text.split(":")[0] for text in report["policy"]["checked"][1:]] == ["strict"]
    assert [text.split(":")[0] for text in report["policy"]["dropped"]] == ["checked", "tools"]


@pytest.mark.parametrize("constrain_auto", [False, True])
def test_traced_constrain_auto_selects_the_grammar(write_file, constrain_auto):
    trace = json.loads((LEGACY_TRACES / "embedded.json").read_text())
    trace |= {"request": AUTO, "output": "Hi.", "adjustments": [], "constrain_auto": constrain_auto}
    assert bool(get_report(write_file(trace))["policy"]["grammar"]) == constrain_auto


def test_repair_is_reported_without_a_fault(write_file):
    output = render_calls().replace("}}", ",}}")
    arguments = (write_file(AUTO), write_file(output), *HERMES)
    report = get_report(*arguments)
    assert [repair["type"] for repair in report["parser"]["repairs"]] == ["separator"]
    assert report["verdict"]["layer"] is None
    assert "repaired the model's errors: separator" in report["verdict"]["reasons"][1]
    assert "Repair: separator" in run_explain(*arguments, "--chunk", "40").stdout
