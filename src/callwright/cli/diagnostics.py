"""The options and exit codes of `formats`, `parse`, `check` and `explain`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from callwright.errors import CallwrightError, SetupError

ApiName = Literal["chat", "responses", "messages"]
FormatOption = Annotated[str | None, Option("--format", metavar="NAME", help="A tool-call format.")]
TemplateOption = Annotated[
    Path | None,
    Option("--template", metavar="FILE", help="A chat template: Jinja, or tokenizer_config.json."),
]
ChunkOption = Annotated[
    int | None,
    Option(
        "--chunk", min=1, metavar="N", help="Feed N characters at a time, and print the events."
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print the report as JSON.")]


@contextlib.contextmanager
def _exit_on_invalid_input() -> Iterator[None]:
    """Exit with code 2, because these commands use code 1 for a finding."""
    try:
        yield
    except CallwrightError as error:
        from callwright.diagnose.terminal import print_error

        print_error(error.message)
        raise typer.Exit(2) from None


def list_formats(
    name: Annotated[str | None, Argument(help="Print a sample turn in this format.")] = None,
) -> None:
    """List the tool-call formats, with the names that vLLM and SGLang give them."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    from callwright.conversation import Call
    from callwright.diagnose.terminal import create_console, truncate_text
    from callwright.formats import Format
    from callwright.formats.catalog import ALIASES, FORMATS

    sample_calls = [Call("abcdefgh1", "f", '{"a": "x"}')]
    if name:
        print(Format.named(name).render(sample_calls, "Text.", "Reasoning."))
        return
    table = Table("Format", "Also named", "A call begins", box=box.SIMPLE_HEAD, show_edge=False)
    table.columns[0].no_wrap = True
    table.columns[2].no_wrap = True
    for format_name, fmt in sorted(FORMATS.items()):
        sample = fmt.render(sample_calls).strip().replace("\n", "\\n")
        aliases = [alias for alias, target in ALIASES.items() if target == format_name]
        table.add_row(format_name, ", ".join(aliases), Text(truncate_text(sample, 30)))
    create_console().print(table)


def parse_output(
    output: Annotated[str, Argument(help="The model's text; - is standard input.")] = "-",
    format_name: FormatOption = None,
    template_path: TemplateOption = None,
    tools_path: Annotated[
        Path | None,
        Option("--tools", metavar="FILE", help="JSON: a tool list, an MCP listing or a request."),
    ] = None,
    in_reasoning: Annotated[
        bool, Option("--in-reasoning", help="The prompt opened a reasoning block.")
    ] = False,
    chunk_size: ChunkOption = None,
) -> None:
    """Parse a model's output into calls, and print them as JSON.

    Exits 1 if a call is malformed or unfinished, and 2 if a file or an option is invalid.
    """
    from callwright.diagnose import inputs, parse
    from callwright.files import read_template
    from callwright.formats import Format
    from callwright.parsing import Parser

    with _exit_on_invalid_input():
        if template_path and not format_name:
            from callwright.detection import detect_format

            fmt = detect_format(read_template(template_path))
        elif format_name and not template_path:
            fmt = Format.named(format_name)
        else:
            raise SetupError("Specify exactly one of --format NAME and --template FILE.")
        tools = inputs.read_tools_file(tools_path) if tools_path else None
        parser = Parser(fmt, tools, in_reasoning)
        text = inputs.read_model_output(output, fmt)
    if chunk_size:
        turn = parse.print_chunk_events(parser, text, chunk_size)
    else:
        turn = parse.print_turn(parser, text)
    raise typer.Exit(1 if turn.malformed or turn.unfinished else 0)


def check_endpoint(
    url: Annotated[
        str, Argument(metavar="URL", help="The API's base URL, such as http://localhost:8000/v1.")
    ],
    api: Annotated[
        ApiName | None, Option(metavar="NAME", help="chat (default), responses or messages.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Default: the first that is listed.")
    ] = None,
    key_env: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The variable with the key (default: CALLWRIGHT_UPSTREAM_KEY)."
        ),
    ] = None,
    max_tokens: Annotated[int, Option(min=16, metavar="N", help="Tokens per response.")] = 512,
    timeout: Annotated[int, Option(min=1, metavar="N", help="Seconds per response.")] = 180,
    as_json: JsonOption = False,
) -> None:
    """Probe an endpoint for tool policies that it accepts and does not enforce.

    Exits 0 if no guarantee is broken, 1 if one is, and 2 if it could not probe.
    """
    from callwright.diagnose.check import run_check

    raise typer.Exit(run_check(url, api, model, key_env, max_tokens, timeout, as_json))


def explain_turn(
    request: Annotated[
        Path, Argument(metavar="REQUEST", help="A request's JSON, or a file from `serve --trace`.")
    ],
    output: Annotated[
        Path | None, Argument(metavar="OUTPUT", help="The model's raw output; - is standard input.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="A GGUF file, a directory or a hub repository.")
    ] = None,
    template_path: TemplateOption = None,
    format_name: FormatOption = None,
    api: Annotated[
        ApiName | None,
        Option(metavar="NAME", help="chat, responses or messages (default: detected)."),
    ] = None,
    received: Annotated[
        Path | None, Option(metavar="FILE", help="The response or stream that the client received.")
    ] = None,
    chunk_size: ChunkOption = None,
    is_truncated: Annotated[
        bool, Option("--cut", help="The output stopped at the token limit.")
    ] = False,
    in_reasoning: Annotated[
        bool, Option("--in-reasoning", help="With --format alone: the prompt opened reasoning.")
    ] = False,
    mask_bounds: Annotated[
        bool,
        Option("--mask-bounds", help="Put bounds in the grammar, as `serve --mask-bounds` does."),
    ] = False,
    full: Annotated[
        bool, Option("--full", help="Print the complete prompt, grammar and response.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Replay one turn, and report whether the constraint, parser or serving layer is at fault.

    Exits 0 if it finds no fault, 1 if it does, and 2 if a file or an option is invalid.
    """
    from callwright.diagnose import explain, explain_report
    from callwright.diagnose.explain_inputs import ModelOptions, load_inputs

    options = ModelOptions(model, template_path, format_name, in_reasoning, mask_bounds)
    with _exit_on_invalid_input():
        explain_inputs = load_inputs(request, api, options, output, received)
        explain_inputs.is_truncated |= is_truncated
        explain_inputs.chunk_size = chunk_size
        explanation = explain.build_explanation(explain_inputs)
    if as_json:
        typer.echo(explain_report.encode_report(explain_inputs, explanation))
    else:
        explain_report.ExplanationPrinter(full).print_report(explain_inputs, explanation)
    raise typer.Exit(1 if explanation.verdict.layer else 0)
