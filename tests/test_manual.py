"""The manual's examples run, its links and paths resolve, and its reference is complete."""

import json
import pkgutil
import re
from pathlib import Path

import pytest
import typer.main
from msgspec import structs

import callwright
from callwright import cli, config
from callwright.errors import ViolationType
from callwright.limits import MIB, Limits
from tests.support.server import run_server_process

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS = typer.main.get_command(cli.app).commands


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def iter_python_examples():
    """Yield each page's examples as one program, except the tutorial's, which needs a server."""
    for page in PAGES:
        code = "\n".join(find_code_blocks(page, "python"))
        if code and page != TUTORIAL:
            needs_default_model = "ToolLoop.embedded" in code
            marks = [pytest.mark.extended] if needs_default_model else []
            yield pytest.param(code, id=page.name, marks=marks)


@pytest.mark.parametrize("code", list(iter_python_examples()))
def test_python_examples_run(code):
    exec(code, {"__name__": __name__})


@pytest.mark.download
@pytest.mark.llama_cpp
def test_readme_request_returns_a_call():
    request = next(block for block in find_code_blocks(PAGES[0], "sh") if block.startswith("curl"))
    body = json.loads(request.partition("-d '")[2].rpartition("'")[0])
    with run_server_process("--model", SMALL_MODEL) as server:
        response = server.post("/v1/chat/completions", body | {"max_tokens": 80}).json
    function = response["choices"][0]["message"]["tool_calls"][0]["function"]
    assert function["name"] == "get_stock"
    assert json.loads(function["arguments"])["sku"] in ("NOTEBOOK", "PENCIL")


@pytest.mark.download
@pytest.mark.llama_cpp
def test_tutorial_completes_a_tool_round_trip():
    code = "\n".join(find_code_blocks(TUTORIAL, "python"))
    namespace = {}
    with run_server_process("--model", SMALL_MODEL) as server:
        exec(code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}"), namespace)
        namespace["client"].close()
    assert namespace["call"].function.name == "get_stock"
    assert namespace["response"].choices[0].message.content


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_readme_links_to_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"{page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    text = page.read_text("utf-8")
    paths = re.findall(r"`(\w[\w/]*(?:\.py|/))`", text) + re.findall(r"\.ci/[\w-]+", text)
    for module in re.findall(r"-m ((?:bench|fuzz)[\w.]*)", text):
        path = module.replace(".", "/")
        paths.append(path if (ROOT / path).is_dir() else f"{path}.py")
    directories = (ROOT, ROOT / "src/callwright")
    missing_paths = [
        path for path in paths if not any((directory / path).exists() for directory in directories)
    ]
    assert missing_paths == []


def read_page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def read_section(page_name, heading):
    """Return the text from the level 2 `heading` to the next one."""
    _, separator, suffix = read_page(page_name).partition(f"\n## {heading}\n")
    assert separator, f"{page_name} has no heading {heading}"
    return suffix.partition("\n## ")[0]


@pytest.mark.parametrize(
    ("heading", "expected_keys"),
    [
        ("`[models.NAME]`", config.MODEL_KEYS),
        ("`[server]`", config.ServerSettings.__struct_fields__),
        ("`[store]`", config.StoreSettings.__struct_fields__),
        ("Limits", Limits.__struct_fields__),
    ],
)
def test_configuration_reference_has_one_row_per_setting(heading, expected_keys):
    section = read_section("configuration.md", heading)
    assert sorted(re.findall(r"^\| `(\w+)` \|", section, re.M)) == sorted(expected_keys)


def test_configuration_reference_gives_the_default_limits():
    section = read_section("configuration.md", "Limits")
    for name, value in structs.asdict(Limits()).items():
        formatted_value = f"{value // MIB} MiB" if name.endswith("_bytes") else f"{value:,}"
        assert f"| `{name}` | {formatted_value} |" in section


def test_configuration_example_loads(tmp_path):
    [example] = find_code_blocks(ROOT / "docs/configuration.md", "toml")
    path = tmp_path / "callwright.toml"
    path.write_text(example)
    assert list(config.load_config(path).models) == ["small", "coder", "gpt-5.1"]


@pytest.mark.parametrize("command_name", COMMANDS)
def test_cli_reference_lists_exactly_the_flags(command_name):
    expected_flags = {
        flag
        for parameter in COMMANDS[command_name].params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("--")
    }
    section = read_section("cli.md", f"`{command_name}`")
    assert set(re.findall(r"--[a-z][a-z-]*", section)) == expected_flags


def test_error_reference_lists_every_violation_type():
    section = read_section("errors.md", "Violations")
    assert [violation for violation in ViolationType if f"`{violation}`" not in section] == []


def test_python_reference_lists_every_export():
    text = read_page("python-api.md") + read_page("errors.md")
    assert [name for name in callwright.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.llama_cpp
def test_qualified_names_in_python_reference_resolve():
    pytest.importorskip("llama_cpp")
    names = re.findall(r"`(callwright\.[\w.]+)`", read_page("python-api.md"))
    assert names
    for name in names:
        pkgutil.resolve_name(name)
