"""Converts a Llama checkpoint in safetensors format to a quantized GGUF file."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from gguf.utility import SafetensorsLocal
from msgspec import Struct
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from callwright.backends.embedded.cancellation import CancellationToken
from callwright.backends.embedded.checkpoint_files import METADATA_FILES, WEIGHTS_PATTERN
from callwright.backends.embedded.quantization import quantize_file
from callwright.backends.embedded.tokenizer_conversion import get_pre_tokenizer, write_tokenizer
from callwright.errors import SetupError
from callwright.files import read_file

_QUANTIZATIONS = ("Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")
# The GGML type and the numpy type for each safetensors dtype. numpy has no bfloat16.
_TYPES_BY_DTYPE = {
    "BF16": (GGMLQuantizationType.BF16, np.uint16),
    "F16": (GGMLQuantizationType.F16, np.float16),
    "F32": (GGMLQuantizationType.F32, np.float32),
}
_ATTENTION_TENSORS = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output")
_FEED_FORWARD_TENSORS = ("ffn_norm", "ffn_up", "ffn_gate", "ffn_down")


class _Tensor(NamedTuple):
    name: str  # As llama.cpp names it.
    data: NDArray[Any]
    ggml_type: GGMLQuantizationType


class Checkpoint(Struct):
    """A checkpoint's config.json, generation_config.json and tokenizer.json."""

    directory: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tokenizer: dict[str, Any]

    @property
    def head_count(self) -> int:
        return int(self.config["num_attention_heads"])

    @property
    def kv_head_count(self) -> int:
        return int(self.config.get("num_key_value_heads") or self.head_count)

    @property
    def head_size(self) -> int:
        return int(self.config.get("head_dim") or self.config["hidden_size"] // self.head_count)

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """The RoPE settings, with those in the legacy keys of config.json merged in."""
        parameters = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        return {
            "rope_theta": self.config.get("rope_theta", 10_000),
            "rope_type": parameters.get("type", "default"),
            **parameters,
        }


def get_file_type(quantization: str) -> gguf.LlamaFileType:
    if quantization.upper() not in _QUANTIZATIONS:
        raise SetupError(
            f"`quantization` must be one of {', '.join(_QUANTIZATIONS)}; received {quantization!r}."
        )
    return gguf.LlamaFileType[f"MOSTLY_{quantization.upper()}"]


def read_checkpoint(directory: Path) -> Checkpoint:
    """Read everything but the weights. Raise SetupError if the conversion would not be exact."""
    config = _read_json_object(directory / "config.json")
    if config.get("model_type") != "llama":
        feature = f"the architecture {config.get('model_type')!r} (only 'llama' is supported)"
        raise _build_unsupported_error(feature)
    if config.get("quantization_config") or config.get("hidden_act", "silu") != "silu":
        raise _build_unsupported_error("quantized weights or an activation other than SiLU")
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(config.get(key) or {}, dict):
            raise _build_unsupported_error(f"a `{key}` that is not an object")

    generation_config_path = directory / "generation_config.json"
    generation_config = {}
    if generation_config_path.exists():
        generation_config = _read_json_object(generation_config_path)
    tokenizer = _read_json_object(directory / "tokenizer.json")
    checkpoint = Checkpoint(directory, config, generation_config, tokenizer)

    rope_type = checkpoint.rope_parameters["rope_type"]
    if rope_type not in ("default", "linear", "llama3"):
        raise _build_unsupported_error(f"{rope_type!r} RoPE scaling")
    if not get_pre_tokenizer(tokenizer):
        feature = "a tokenizer other than the BPE of SmolLM, Llama 3, GPT-2 or SentencePiece"
        raise _build_unsupported_error(feature)
    return checkpoint


def convert_checkpoint(
    directory: Path,
    output_directory: Path,
    file_type: gguf.LlamaFileType,
    cancellation: CancellationToken,
) -> Path:
    """Convert the checkpoint in `directory`, and return the GGUF file in `output_directory`."""
    checkpoint = read_checkpoint(directory)
    unquantized_path = output_directory / "unquantized"
    quantized_path = output_directory / "quantized"
    with Progress(console=Console(stderr=True)) as progress:
        try:
            tensor_count = _write_gguf(checkpoint, unquantized_path, progress, cancellation)
        except (LookupError, TypeError, ValueError) as error:
            raise SetupError(f"The checkpoint in {directory} is corrupt: {error!r}") from error
        task = progress.add_task("Quantizing", total=tensor_count)

        def update_progress(completed_count: int) -> None:
            progress.update(task, completed=completed_count)

        quantize_file(
            unquantized_path, quantized_path, file_type.value, update_progress, cancellation
        )
    return quantized_path


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise SetupError(f"Cannot read {path.name} in {path.parent}: {error}") from error


def _build_unsupported_error(feature: str) -> SetupError:
    return SetupError(f"Cannot convert a model with {feature}. Use a GGUF build of it instead.")


def _write_gguf(
    checkpoint: Checkpoint, path: Path, progress: Progress, cancellation: CancellationToken
) -> int:
    """Write the unquantized file, and return its tensor count."""
    with closing(gguf.GGUFWriter(path, "llama")) as writer:
        _write_hyperparameters(checkpoint, writer)
        _copy_metadata_files(checkpoint.directory, path.parent)
        write_tokenizer(path.parent, checkpoint.tokenizer, checkpoint.config["vocab_size"], writer)
        _write_generation_config(checkpoint.generation_config, writer)
        tensors = list(_iterate_tensors(checkpoint))
        for name, data, ggml_type in tensors:
            writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes, ggml_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in progress.track(tensors, description="Converting"):
            cancellation.raise_if_cancelled()
            writer.write_tensor_data(_permute_for_rope(tensor, checkpoint))
    return len(tensors)


def _copy_metadata_files(source_directory: Path, target_directory: Path) -> None:
    """Copy the files without any byte-order mark, which the gguf package cannot read."""
    for name in METADATA_FILES:
        source_path = source_directory / name
        target_path = target_directory / name
        if source_path.exists():
            target_path.parent.mkdir(exist_ok=True)
            target_path.write_bytes(read_file(source_path).encode())


def _write_hyperparameters(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> None:
    config = checkpoint.config
    rope_parameters = checkpoint.rope_parameters
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(checkpoint.head_count)
    writer.add_head_count_kv(checkpoint.kv_head_count)
    writer.add_key_length(checkpoint.head_size)
    writer.add_value_length(checkpoint.head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(checkpoint.head_size)
    writer.add_rope_freq_base(rope_parameters["rope_theta"])
    if rope_parameters["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope_parameters["factor"])


def _write_generation_config(generation_config: dict[str, Any], writer: gguf.GGUFWriter) -> None:
    setters: dict[str, Any] = {
        "temperature": writer.add_sampling_temp,
        "top_p": writer.add_sampling_top_p,
        "top_k": writer.add_sampling_top_k,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    # As in Transformers, a model without `do_sample` or a temperature is decoded greedily.
    default_temperature = 1.0 if generation_config.get("do_sample") else 0.0
    values = {"temperature": default_temperature} | generation_config
    for key, set_value in setters.items():
        if values.get(key) is not None:
            set_value(values[key])

    end_tokens = generation_config.get("eos_token_id")
    if isinstance(end_tokens, list):
        # GGUF has two fields for end tokens in addition to the tokenizer's EOS token.
        token_setters = writer.add_eot_token_id, writer.add_eom_token_id
        for set_token, token in zip(token_setters, reversed(end_tokens), strict=False):
            set_token(token)
    if suppressed_tokens := generation_config.get("suppress_tokens"):
        writer.add_array("tokenizer.ggml.suppress_tokens", suppressed_tokens)


def _iterate_tensors(checkpoint: Checkpoint) -> Iterator[_Tensor]:
    """Yield every tensor of the GGUF file. Matrices are memory-mapped, not read."""
    layer_count = checkpoint.config["num_hidden_layers"]
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layer_count)
    missing_names = _list_required_tensors(checkpoint)
    for path in sorted(checkpoint.directory.glob(WEIGHTS_PATTERN)):
        for source_name, tensor in SafetensorsLocal(path).tensors.items():
            if source_name.endswith("rotary_emb.inv_freq"):  # llama.cpp computes these itself.
                continue
            name = name_map.get_name(source_name, try_suffixes=(".weight", ".bias"))
            if name is None or tensor.dtype not in _TYPES_BY_DTYPE:
                message = f"Cannot convert the {tensor.dtype} tensor {source_name} in {path}."
                raise SetupError(message)
            missing_names.discard(name)
            ggml_type, numpy_type = _TYPES_BY_DTYPE[tensor.dtype]
            data: NDArray[Any] = tensor.mmap_bytes().view(numpy_type).reshape(tensor.shape)
            if data.ndim == 1:  # llama.cpp requires norm weights and biases in F32.
                data = gguf.dequantize(data.view(np.uint8), ggml_type)
                ggml_type = GGMLQuantizationType.F32
            yield _Tensor(name, data, ggml_type)
    if missing_names:
        message = f"The safetensors files in {checkpoint.directory} lack {min(missing_names)}."
        raise SetupError(message)
    if checkpoint.rope_parameters["rope_type"] == "llama3":
        factors = _compute_llama3_rope_factors(checkpoint)
        yield _Tensor("rope_freqs.weight", factors, GGMLQuantizationType.F32)


def _list_required_tensors(checkpoint: Checkpoint) -> set[str]:
    names = {"token_embd.weight", "output_norm.weight"}
    for layer in range(checkpoint.config["num_hidden_layers"]):
        for name in _ATTENTION_TENSORS + _FEED_FORWARD_TENSORS:
            names.add(f"blk.{layer}.{name}.weight")
    if not checkpoint.config.get("tie_word_embeddings"):
        names.add("output.weight")  # Without it, llama.cpp would silently use the embeddings.
    return names


def _permute_for_rope(tensor: _Tensor, checkpoint: Checkpoint) -> NDArray[Any]:
    """Reorder a query or key projection's rows, and return any other tensor's data unchanged.

    Transformers rotates each head's two halves together, and llama.cpp rotates adjacent pairs.
    """
    data = tensor.data
    match = re.search(r"attn_([qk])\.", tensor.name)
    if not match:
        return data
    head_count = checkpoint.kv_head_count if match[1] == "k" else checkpoint.head_count
    halves = data.reshape(head_count, 2, -1, *data.shape[1:])
    return halves.swapaxes(1, 2).reshape(data.shape)


def _compute_llama3_rope_factors(checkpoint: Checkpoint) -> NDArray[np.float32]:
    """Return each RoPE frequency's divisor: 1 for short wavelengths, `factor` for long ones."""
    parameters = checkpoint.rope_parameters
    exponents = np.arange(0, checkpoint.head_size, 2) / checkpoint.head_size
    wavelengths = 2 * math.pi * parameters["rope_theta"] ** exponents
    rotation_counts = parameters["original_max_position_embeddings"] / wavelengths
    low = parameters["low_freq_factor"]
    high = parameters["high_freq_factor"]
    unscaled_weights = np.clip((rotation_counts - low) / (high - low), 0, 1)
    scales = (1 - unscaled_weights) / parameters["factor"] + unscaled_weights
    return np.asarray(1 / scales, np.float32)
