"""The `callwright serve` command: its options, converted to a Config."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from callwright.errors import SetupError


def _build_option(panel: str, metavar: str | None, help_text: str) -> Any:
    return typer.Option(help=help_text, metavar=metavar, rich_help_panel=panel, show_default=False)


def serve(
    typer_context: typer.Context,
    model: Annotated[
        str | None,
        _build_option(
            "Model",
            "NAME|PATH",
            "A GGUF file or a hub repository to run here (default: SmolLM2 1.7B), "
            "or the model's name at the engine or upstream.",
        ),
    ] = None,
    engine: Annotated[
        str | None, _build_option("Model", "URL", "Decode on vLLM, SGLang or llama-server.")
    ] = None,
    upstream: Annotated[
        str | None,
        _build_option("Model", "URL/v1", "Relay to a hosted API and validate its responses."),
    ] = None,
    upstream_api: Annotated[
        Literal["chat", "responses", "messages"] | None,
        _build_option("Model", "API", "The upstream's API: chat (default), responses or messages."),
    ] = None,
    upstream_basic: Annotated[
        bool | None,
        typer.Option(
            "--upstream-basic/--no-upstream-basic",
            help="Send only function tools and one system message (default: detected).",
            rich_help_panel="Model",
            show_default=False,
        ),
    ] = None,
    reject_bad_calls: Annotated[
        bool | None,
        typer.Option(
            "--reject-bad-calls",
            help="Fail an upstream's undeclared or malformed call even under plain auto.",
            rich_help_panel="Model",
        ),
    ] = None,
    retries: Annotated[
        int | None,
        _build_option(
            "Model",
            "N",
            "Generate a rejected turn again, at most N times (default: 0 for an upstream, else 1).",
        ),
    ] = None,
    strict_tools: Annotated[
        bool | None,
        typer.Option("--strict-tools", help="Treat every tool as strict.", rich_help_panel="Model"),
    ] = None,
    deliver_violations: Annotated[
        bool | None,
        typer.Option(
            "--deliver-violations",
            help="Deliver and count a turn that violates its request, instead of failing it.",
            rich_help_panel="Model",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        _build_option("Model", "FILE", "A callwright.toml: several models, and limits."),
    ] = None,
    format: Annotated[
        str | None,
        _build_option("Decoding", "NAME", "Tool-call format (default: from the template)."),
    ] = None,
    template: Annotated[
        str | None,
        _build_option("Decoding", "FILE", "Replaces the model's chat template (Jinja or JSON)."),
    ] = None,
    tokenizer: Annotated[
        str | None,
        _build_option(
            "Decoding", "DIR|REPO", "An engine's tokenizer, if its path is not readable here."
        ),
    ] = None,
    context: Annotated[
        int | None, _build_option("Decoding", "N", "Context length in tokens.")
    ] = None,
    constrain_auto: Annotated[
        bool | None,
        typer.Option(
            "--constrain-auto/--no-constrain-auto",
            help="Use a grammar under plain auto (default: yes).",
            rich_help_panel="Decoding",
            show_default=False,
        ),
    ] = None,
    mask_bounds: Annotated[
        bool | None,
        typer.Option(
            "--mask-bounds",
            help="Enforce ranges and maximum lengths in the grammar, which can silently alter "
            "a value (default: validate them after generation).",
            rich_help_panel="Decoding",
        ),
    ] = None,
    threads: Annotated[int | None, _build_option("Embedded model", "N", "CPU threads.")] = None,
    quantization: Annotated[
        str | None, _build_option("Embedded model", "TYPE", "Such as Q4_0 (default) or Q8_0.")
    ] = None,
    gpu_layers: Annotated[
        int | None, _build_option("Embedded model", "N", "Layers on the GPU (default: all).")
    ] = None,
    parallel: Annotated[
        int | None, _build_option("Embedded model", "N", "Requests that are decoded at once.")
    ] = None,
    host: Annotated[
        str | None,
        _build_option(
            "Server", "ADDRESS", "Default 127.0.0.1. Beyond loopback, set CALLWRIGHT_API_KEY."
        ),
    ] = None,
    port: Annotated[
        int | None, _build_option("Server", "N", "Default 8000; 0 picks a free one.")
    ] = None,
    workers: Annotated[
        int | None,
        _build_option("Server", "N", "Processes, for engines and upstreams (default 1)."),
    ] = None,
    trace: Annotated[
        str | None,
        _build_option("Server", "DIR", "Save every turn, prompt included, for `explain`."),
    ] = None,
) -> None:
    """Serve Chat Completions, Responses and Messages, with tool calls guaranteed."""
    # These imports are deferred so that the other commands start quickly.
    from msgspec import structs

    from callwright.config import (
        MODEL_KEYS,
        Config,
        ServerSettings,
        load_config,
        parse_model_settings,
        parse_settings,
    )
    from callwright.server.process import run_server

    model_options = _select_options(typer_context, MODEL_KEYS)
    if config is None:
        settings = Config(models={"": parse_model_settings(model_options, "serve")})
    elif model_options:
        key = next(iter(model_options))
        raise SetupError(f"With --config, `{key}` belongs in the file, under its model.")
    else:
        settings = load_config(config)

    server_values = structs.asdict(settings.server)
    server_values |= _select_options(typer_context, ServerSettings.__struct_fields__)
    server_settings = parse_settings(server_values, ServerSettings, "serve")
    run_server(structs.replace(settings, server=server_settings))


def _select_options(typer_context: typer.Context, keys: tuple[str, ...]) -> dict[str, Any]:
    """Return the options among `keys` that were given on the command line."""
    options = typer_context.params
    return {key: value for key, value in options.items() if key in keys and value is not None}
