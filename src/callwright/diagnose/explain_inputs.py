"""Load the inputs of `callwright explain`: a request or a trace, its model, and its output."""

import contextlib
import re
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.decoding.generation import ModelConfig
from callwright.decoding.preprocessor import RequestPreprocessor
from callwright.detection import detect_format
from callwright.diagnose.inputs import detect_dialect, read_model_output
from callwright.dialects import DIALECTS, Dialect
from callwright.errors import FormatError, SetupError
from callwright.files import expand_user_path, read_file, read_template
from callwright.formats import Format

_PLACEHOLDER_TEMPLATE = (
    "{% for m in messages %}### {{ m.role }}\n{{ m.content }}\n\n{% endfor %}### assistant\n"
)
_UNLIMITED_CONTEXT = 1 << 40  # `explain` does not count tokens.
# A legacy trace records each adjustment only as text. These are its only VALIDATED texts that
# replaying the request does not reproduce.
_LEGACY_VALIDATED_PREFIXES = (
    "strict: only checked on ",
    "tools: only checked, ",
    "response_format: strict only checked, ",
    "response_format: asked for in the system text and checked",
)
_SURROGATE_ESCAPE = re.compile(r"(?i)\\ud[89a-f]")


class TraceFile(Struct, kw_only=True):
    """A turn that `serve --trace` saved. The fields after `adjustments` are for self-hosted models.

    A legacy trace, from version 0.1, has no `adjustments` field.
    """

    dialect: str
    request: Raw
    status: int
    error: str | None = None
    violation: str | None = None
    stop: str | None = None
    adjusted: list[str] = []
    adjustments: list[Adjustment] | None = None
    constrain_auto: bool = True
    format: str | None = None
    template: str | None = None
    prompt: str | None = None
    output: str | None = None

    @property
    def has_masked_bounds(self) -> bool:
        """Version 0.1 always masked bounds, and did not report it."""
        return self.adjustments is None or bool(self.list_adjustments(AdjustmentAction.MASKED))

    def list_adjustments(self, action: AdjustmentAction | None = None) -> list[Adjustment]:
        """Return the adjustments with `action`, or all of them."""
        adjustments = self.adjustments
        if adjustments is None:
            adjustments = [_convert_legacy_adjustment(text) for text in self.adjusted]
        return [adjustment for adjustment in adjustments if action in (None, adjustment.action)]


def _convert_legacy_adjustment(text: str) -> Adjustment:
    field, _, detail = text.partition(": ")
    if text.startswith(_LEGACY_VALIDATED_PREFIXES):
        return Adjustment(field, AdjustmentAction.VALIDATED, detail)
    return Adjustment(field, AdjustmentAction.REPLACED, detail)


class ModelOptions(Struct):
    """The command's options that describe the model. They override a trace's values."""

    model: str | None
    template_path: Path | None
    format_name: str | None
    in_reasoning: bool
    mask_bounds: bool


class ExplainInputs(Struct, kw_only=True):
    """Everything that is known about the turn to explain."""

    dialect: Dialect
    request_body: bytes
    trace: TraceFile | None = None
    preprocessor: RequestPreprocessor | None = None  # None for a hosted model's trace.
    has_template: bool = False  # If false, the prompt comes from the placeholder template.
    mask_bounds: bool = False
    output: str | None = None
    is_truncated: bool = False  # The output stopped at the token limit.
    response_body: bytes | None = None  # The response that the client received.
    chunk_size: int | None = None


def load_inputs(
    request_path: Path,
    api: str | None,
    options: ModelOptions,
    output_path: Path | None,
    response_path: Path | None,
) -> ExplainInputs:
    inputs = _read_request_or_trace(request_path, api)
    _configure_model(inputs, options)
    if output_path:
        if not inputs.preprocessor:
            raise SetupError("This trace names no format: add --model, --template or --format.")
        # Editors end a file with a newline that the model did not generate.
        inputs.output = read_model_output(output_path, inputs.preprocessor.format).removesuffix(
            "\n"
        )
        inputs.is_truncated = False
    if response_path:
        if inputs.output is None:
            raise SetupError("--received requires OUTPUT, the model's raw output.")
        inputs.response_body = read_file(response_path).encode()
    return inputs


def _read_request_or_trace(path: Path, api: str | None) -> ExplainInputs:
    text = read_file(path)
    try:
        # msgspec rejects lone surrogates, which the dialect repairs later in the original text.
        decodable_text = _SURROGATE_ESCAPE.sub(r"\\u00", text)
        fields = msgspec.json.decode(decodable_text, type=dict[str, Raw])
        if not {"dialect", "request"} <= fields.keys():
            dialect = DIALECTS[api or detect_dialect(fields)]
            return ExplainInputs(dialect=dialect, request_body=text.encode())
        trace = msgspec.json.decode(text, type=TraceFile)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SetupError(f"{path} is neither a request nor a trace: {error}.") from None
    if trace.dialect not in DIALECTS:
        raise SetupError(
            f"{path} has the dialect {trace.dialect!r}; expected one of {', '.join(DIALECTS)}."
        )
    return ExplainInputs(
        dialect=DIALECTS[trace.dialect],
        request_body=bytes(trace.request),
        trace=trace,
        mask_bounds=trace.has_masked_bounds and trace.format is not None,
        output=trace.output,
        is_truncated=trace.stop == "length",
    )


def _configure_model(inputs: ExplainInputs, options: ModelOptions) -> None:
    trace = inputs.trace
    format_name = options.format_name
    template = read_template(options.template_path) if options.template_path else None
    if trace and trace.template and not (options.model or template):
        template = trace.template
        format_name = format_name or _find_format_override(trace.format, template)
    inputs.has_template = bool(options.model or template)
    inputs.mask_bounds |= options.mask_bounds
    if options.in_reasoning and (inputs.has_template or not format_name):
        raise SetupError("--in-reasoning requires --format, without --model or --template.")
    if not inputs.has_template:
        if format_name:
            template = _build_placeholder_template(format_name, options.in_reasoning)
        elif trace:
            return
        else:
            raise SetupError("Specify the model with --model, --template or --format.")
    model_config = _read_model_config(options.model)
    model_config.context = _UNLIMITED_CONTEXT
    model_config.matches_token_ids = False  # The output is text, without token ids.
    inputs.preprocessor = RequestPreprocessor(
        model_config,
        format=format_name,
        template=template,
        constrain_auto=trace.constrain_auto if trace else True,
        mask_bounds=inputs.mask_bounds,
    )


def _build_placeholder_template(format_name: str, in_reasoning: bool) -> str:
    reasoning_blocks = Format.named(format_name).reasoning
    if in_reasoning and reasoning_blocks:
        return _PLACEHOLDER_TEMPLATE + reasoning_blocks[0].open
    return _PLACEHOLDER_TEMPLATE


def _find_format_override(traced_name: str | None, template: str) -> str | None:
    """Return the trace's format name, unless the server detected it from `template`."""
    with contextlib.suppress(FormatError):
        if detect_format(template).name == traced_name:
            return None
    return traced_name


def _read_model_config(model: str | None) -> ModelConfig:
    """Read only the tokenizer. No weights are loaded or downloaded."""
    if not model:
        return ModelConfig(name="the model", template=None, context=0)
    path = expand_user_path(model)
    if path.is_file() or path.suffix == ".gguf" or any(path.glob("*.gguf")):
        return _read_gguf_config(path)
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from callwright.engines.model_files import TokenizerFilesError, read_model_config

    disable_progress_bars()
    try:
        return read_model_config(model, {})
    except TokenizerFilesError as error:
        advice = "--model takes a GGUF file, or a directory or hub repository with a tokenizer."
        raise SetupError(f"{error} {advice}") from None


def _read_gguf_config(path: Path) -> ModelConfig:
    from callwright.backends.embedded.models import prepare, require_local_extra

    require_local_extra()
    from callwright.backends.embedded.llama_context import read_prompt_config

    return read_prompt_config(prepare(path), _UNLIMITED_CONTEXT)
