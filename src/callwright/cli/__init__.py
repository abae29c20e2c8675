"""The `callwright` command. Each subcommand imports its slow dependencies only when it runs."""

import atexit
import gc
import io
import sys
from typing import Annotated, Any, override

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from callwright.cli import diagnostics
from callwright.cli.pull import pull_model
from callwright.cli.serve import serve
from callwright.errors import CallwrightError


class _Command(TyperCommand):
    @override
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _Group(TyperGroup):
    @override
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


def _hide_flag_types(parameters: list[Any]) -> None:
    """Typer prints `<bool>` after a flag, including its own --help, as if it took a value."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("callwright"))
        raise typer.Exit


app = typer.Typer(
    cls=_Group,
    help="LLM tool calling as a contract.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Typer takes the options that precede a subcommand from this signature."""


app.command("serve", cls=_Command)(serve)
app.command("pull", cls=_Command)(pull_model)
app.command("formats", cls=_Command)(diagnostics.list_formats)
app.command("parse", cls=_Command)(diagnostics.parse_output)
app.command("check", cls=_Command)(diagnostics.check_endpoint)
app.command("explain", cls=_Command)(diagnostics.explain_turn)


def main() -> None:
    # Garbage collection at exit takes a fifth of a short command's time.
    atexit.register(gc.freeze)
    # Escape characters that the locale cannot encode, instead of raising.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except CallwrightError as error:
        sys.exit(f"callwright: {error.message}")
