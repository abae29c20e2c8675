"""The commands' input files, in the forms that users save them."""

import json

import pytest
from typer.testing import CliRunner

from callwright import Call, Format
from callwright.cli import app
from tests import reference

SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}}
MCP_LISTING = {"tools": [{"name": "order", "inputSchema": SCHEMA}], "nextCursor": "2"}


def render_order(sku, format_name="qwen3_coder"):
    return Format.named(format_name).render([Call("a", "order", json.dumps({"sku": sku}))])


@pytest.fixture
def run_parse(tmp_path):
    def run_with_files(output, tools=MCP_LISTING, format_name="qwen3_coder", template=None):
        (tmp_path / "output").write_bytes(output if isinstance(output, bytes) else output.encode())
        (tmp_path / "tools").write_text(json.dumps(tools))
        arguments = ["parse", str(tmp_path / "output"), f"--tools={tmp_path / 'tools'}"]
        if template is None:
            arguments.append(f"--format={format_name}")
        else:
            (tmp_path / "template").write_text(template)
            arguments.append(f"--template={tmp_path / 'template'}")
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return run_with_files


def get_sku(result):
    return json.loads(result.stdout)["calls"][0]["arguments"]["sku"]


@pytest.mark.parametrize(
    "tools", [MCP_LISTING, MCP_LISTING["tools"], {"jsonrpc": "2.0", "id": 1, "result": MCP_LISTING}]
)
def test_mcp_tool_schemas_are_applied(run_parse, tools):
    assert get_sku(run_parse(render_order("42"), tools)) == "42"


@pytest.mark.parametrize(
    ("tools", "expected_message"),
    [
        ([{"name": "order", "schema": SCHEMA}], "unknown key `schema`"),
        (MCP_LISTING["tools"] * 2, "twice"),
        (MCP_LISTING["tools"][0], "not a JSON list of tools"),
    ],
)
def test_invalid_tools_file_exits_2(run_parse, tools, expected_message):
    result = run_parse("Hello.", tools)
    assert (result.exit_code, expected_message in result.stderr) == (2, True)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.download
def test_template_is_extracted_from_json(run_parse, is_named):
    template = reference.read_template("Qwen3-Coder")
    if is_named:
        template = [
            {"name": "default", "template": "{{ x }}"},
            {"name": "tool_use", "template": template},
        ]
    config = json.dumps({"eos_token": "<|im_end|>", "chat_template": template}, indent=2)
    assert get_sku(run_parse(render_order("42"), template=config)) == "42"


@pytest.mark.parametrize(
    "config", ['{"eos_token": "</s>"}', '{"chat_template": "{{', '{"chat_template": []}']
)
def test_json_without_a_template_exits_2(run_parse, config):
    result = run_parse("Hello.", template=config)
    assert (result.exit_code, "chat_template" in result.stderr) == (2, True)


@pytest.mark.parametrize("line_ending", ["\r\n", "\r"])
def test_converted_line_endings_are_restored(run_parse, line_ending):
    output = render_order("00\n42").replace("\n", line_ending)
    assert get_sku(run_parse(output)) == get_sku(run_parse(output + "\n")) == "00\n42"


@pytest.mark.parametrize("lf_index", range(6))
def test_crlf_file_with_one_lf_line(run_parse, lf_index):
    lines = render_order("0042").replace("\n", "\r\n").splitlines(keepends=True)
    lines[lf_index] = lines[lf_index].replace("\r", "")
    assert get_sku(run_parse("".join(lines))) == "0042"


@pytest.mark.parametrize(
    ("format_name", "sku"),
    [("glm47", "a\rb"), ("qwen3_coder", "a\rb"), ("qwen3_coder", "<a>\r\n" * 20)],
)
def test_carriage_return_in_a_value_is_kept(run_parse, format_name, sku):
    assert get_sku(run_parse(render_order(sku, format_name), format_name=format_name)) == sku


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "utf-32-le"])
def test_wide_encodings_exit_2(run_parse, encoding):
    result = run_parse(render_order("42").encode(encoding))
    assert (result.exit_code, "not UTF-8" in result.stderr) == (2, True)
