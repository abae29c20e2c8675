"""`callwright pull`: download and convert a model before serving it."""

from typing import Annotated

import typer


def pull_model(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A hub repository (owner/name), a directory or a GGUF file.",
            show_default="SmolLM2 1.7B",
        ),
    ] = None,
    quantization: Annotated[
        str | None, typer.Option(help="Such as Q4_K_M or Q8_0.", show_default="Q4_0")
    ] = None,
) -> None:
    """Download and convert a model, and print the path of its GGUF file."""
    from callwright.backends.embedded.models import DEFAULT_MODEL, prepare

    typer.echo(prepare(model or DEFAULT_MODEL, quantization=quantization))
