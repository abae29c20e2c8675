"""`callwright formats` and `callwright parse`, as a user runs them."""

import json
import subprocess
import sys

import pytest

from callwright.formats.catalog import FORMATS
from tests.parsing.helpers import build_tool
from tests.reference import read_template

CALL = "<tool_call>\n<function=f>\n<parameter=sku>\n42\n</parameter>\n</function>\n</tool_call>"


def run_command(*arguments, stdin=""):
    command = [sys.executable, "-c", "from callwright.cli import main; main()", *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")


def test_formats_lists_every_format_in_80_columns():
    lines = run_command("formats").stdout.splitlines()
    assert set(FORMATS) <= {line.split()[0] for line in lines if line.strip()}
    assert max(map(len, lines)) <= 80


@pytest.mark.download
def test_parse_reads_files_with_bom_and_crlf(tmp_path):
    tools = json.dumps({"tools": [build_tool("f", sku={"type": "string"})]}, indent=1)
    files = {"tools": tools, "template": read_template("Qwen3-Coder"), "output": CALL}
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    options = ["--tools", tmp_path / "tools", "--template", tmp_path / "template"]
    result = run_command("parse", tmp_path / "output", *options)
    (call,) = json.loads(result.stdout)["calls"]
    assert (call["name"], call["arguments"]) == ("f", {"sku": "42"})


def test_parse_reads_a_request_as_the_server_does(tmp_path):
    function = {"type": "function", **build_tool("f", sku={"type": "string"})["function"]}
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "shop", "tools": [function]}]
    (tmp_path / "request").write_text(json.dumps({"input": "Go.", "tools": tools}))
    options = "--format", "qwen3_coder", "--tools", tmp_path / "request"
    result = run_command("parse", *options, stdin=CALL.replace("=f>", "=shop__f>"))
    assert json.loads(result.stdout)["calls"][0]["arguments"] == {"sku": "42"}


def test_parse_chunks_report_a_truncated_call():
    result = run_command("parse", "--format", "qwen3_xml", "--chunk", "30", stdin=CALL[:45])
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [record["chunk"] for record in records] == [CALL[:30], CALL[30:45], None]
    assert (records[-1]["events"][-1]["type"], result.returncode) == ("UnfinishedCall", 1)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [((), "--format NAME"), (("--format", "hermes", "--tools", "nowhere.json"), "nowhere.json")],
)
def test_parse_rejects_invalid_options(arguments, expected_message):
    result = run_command("parse", *arguments)
    assert result.returncode == 2
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr


def test_parse_lists_repairs():
    call = '<tool_call>\n{"name": "f", "arguments": {"sku": "42",}}\n</tool_call>'
    result = run_command("parse", "--format", "hermes", stdin=call)
    (repair,) = json.loads(result.stdout)["repairs"]
    assert (repair["type"], result.returncode) == ("separator", 0)
