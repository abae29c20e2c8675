"""Conversion of safetensors checkpoints preserves their weights and their configuration."""

import json

import pytest

pytest.importorskip("llama_cpp")

import numpy as np

from callwright.backends.embedded.llama_context import read_prompt_config
from callwright.backends.embedded.models import prepare
from callwright.decoding.generation import ModelConfig
from callwright.errors import SetupError
from tests.backends.embedded.inference import (
    LOGIT_TOLERANCE,
    compute_last_logits,
    load_context,
    run_request,
    start_engine,
)
from tests.backends.embedded.tiny_models import (
    HEAD_COUNT,
    HEAD_SIZE,
    LAYER_COUNT,
    TEMPLATE,
    build_tokenizer,
    write_llama_checkpoint,
)

pytestmark = pytest.mark.llama_cpp

LINEAR_SCALING = {"rope_type": "linear", "factor": 4}
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 64,
}


def load_model_config(path) -> ModelConfig:
    with load_context(path) as context:
        return context.get_model_config("m")


def compute_rope_frequencies(rope_scaling):
    frequencies = 10_000.0 ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    if rope_scaling is None:
        return frequencies
    scaled = frequencies / rope_scaling["factor"]
    if rope_scaling is LINEAR_SCALING:
        return scaled
    # With LLAMA3_SCALING, wavelengths from 16 to 64 are interpolated.
    wavelengths = 2 * np.pi / frequencies
    weights = (64 / wavelengths - 1) / 3
    interpolated = weights * frequencies + (1 - weights) * scaled
    return np.select([wavelengths < 16, wavelengths > 64], [frequencies, scaled], interpolated)


def compute_reference_logits(weights, tokens, rope_scaling):
    """Run Llama in numpy as Transformers defines it, with RoPE over each head's two halves."""
    angles = np.tile(np.outer(np.arange(len(tokens)), compute_rope_frequencies(rope_scaling)), 2)

    def apply_rms_norm(values, name):
        return values / np.sqrt((values**2).mean(-1, keepdims=True) + 1e-5) * weights[name]

    def apply_linear(values, name):
        return values @ weights[name].T

    def apply_rope(values):
        first_half, second_half = np.split(values, 2, -1)
        return values * np.cos(angles) + np.hstack([-second_half, first_half]) * np.sin(angles)

    hidden = weights["model.embed_tokens"][tokens]
    for layer in range(LAYER_COUNT):
        prefix = f"model.layers.{layer}"
        normalized = apply_rms_norm(hidden, f"{prefix}.input_layernorm")
        queries = apply_linear(normalized, f"{prefix}.self_attn.q_proj")
        keys = apply_linear(normalized, f"{prefix}.self_attn.k_proj")
        values = apply_linear(normalized, f"{prefix}.self_attn.v_proj")
        head_outputs = []
        for head_queries in np.split(queries, HEAD_COUNT, -1):
            scores = apply_rope(head_queries) @ apply_rope(keys).T / HEAD_SIZE**0.5
            causal_weights = np.tril(np.exp(scores))
            head_outputs.append(causal_weights / causal_weights.sum(-1, keepdims=True) @ values)
        hidden = hidden + apply_linear(np.hstack(head_outputs), f"{prefix}.self_attn.o_proj")
        normalized = apply_rms_norm(hidden, f"{prefix}.post_attention_layernorm")
        gate = apply_linear(normalized, f"{prefix}.mlp.gate_proj")
        activations = gate / (1 + np.exp(-gate)) * apply_linear(normalized, f"{prefix}.mlp.up_proj")
        hidden = hidden + apply_linear(activations, f"{prefix}.mlp.down_proj")
    return apply_linear(apply_rms_norm(hidden, "model.norm")[-1], "lm_head")


@pytest.mark.parametrize("rope_scaling", [None, LINEAR_SCALING, LLAMA3_SCALING])
def test_logits_match_the_reference_implementation(checkpoint_directory, rope_scaling):
    weights = write_llama_checkpoint(checkpoint_directory, rope_scaling=rope_scaling)
    tokens = list(range(20, 60))
    expected = compute_reference_logits(weights, tokens, rope_scaling)
    with load_context(prepare(checkpoint_directory, quantization="f16")) as context:
        assert np.abs(compute_last_logits(context, tokens) - expected).max() < LOGIT_TOLERANCE


def test_generation_config_is_preserved(checkpoint_directory):
    values = {"do_sample": True, "temperature": 0.5, "top_k": 7, "eos_token_id": [2, 9]}
    path = checkpoint_directory / "generation_config.json"
    path.write_text(json.dumps(values), encoding="utf-8-sig")
    config = load_model_config(prepare(checkpoint_directory))
    assert (config.sampling.temperature, config.sampling.top_k) == (0.5, 7)
    assert config.end_tokens >= {2, 9}
    assert config.template == TEMPLATE


def test_checkpoint_without_sampling_defaults_is_greedy(model_paths):
    assert load_model_config(model_paths["llama"]).sampling.temperature == 0


async def test_suppressed_tokens_are_never_sampled(checkpoint_directory):
    allowed_tokens = {70, 71, 72}
    all_tokens = set(build_tokenizer()["model"]["vocab"].values())
    generation_config = {"suppress_tokens": sorted(all_tokens - allowed_tokens)}
    (checkpoint_directory / "generation_config.json").write_text(json.dumps(generation_config))
    async with start_engine(checkpoint_directory) as engine:
        state = await run_request(engine, [5], 60, temperature=5, seed=1)
    assert set(state.tokens[1:]) == allowed_tokens


def test_template_files_take_precedence_as_in_transformers(checkpoint_directory):
    (checkpoint_directory / "chat_template.jinja").write_text("default")
    (checkpoint_directory / "additional_chat_templates").mkdir()
    (checkpoint_directory / "additional_chat_templates/tool_use.jinja").write_text("tools")
    special_tokens = {"bos_token": "<think>", "pad_token": {"content": "<unk>"}}
    (checkpoint_directory / "special_tokens_map.json").write_text(json.dumps(special_tokens))
    path = prepare(checkpoint_directory)
    for config in load_model_config(path), read_prompt_config(path, 256):
        assert (config.template, config.tool_template) == ("default", "tools")
        assert (config.bos_token, config.named_tokens["pad_token"]) == ("<think>", "<unk>")


def test_byte_order_marks_line_endings_and_hidden_files_are_ignored(checkpoint_directory):
    (checkpoint_directory / "tokenizer_config.json").write_text("{}")
    (checkpoint_directory / "chat_template.jinja").write_text(TEMPLATE)
    expected = prepare(checkpoint_directory).read_bytes()
    for path in [*checkpoint_directory.glob("*.json"), *checkpoint_directory.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    (checkpoint_directory / "._m.gguf").write_bytes(b"\0")
    assert prepare(checkpoint_directory).read_bytes() == expected


def test_tied_embeddings_need_no_output_matrix(checkpoint_directory):
    write_llama_checkpoint(checkpoint_directory, omitted_tensor="lm_head", tie_word_embeddings=True)
    assert load_model_config(prepare(checkpoint_directory)).template == TEMPLATE


@pytest.mark.parametrize(
    ("options", "truncated_sizes", "message"),
    [
        ({"model_type": "qwen3"}, {}, "architecture 'qwen3'"),
        ({"rope_scaling": {"type": "yarn"}}, {}, "'yarn' RoPE scaling"),
        ({"rope_scaling": "linear"}, {}, "`rope_scaling` that is not an object"),
        ({"omitted_tensor": "lm_head"}, {}, r"lack output\.weight"),
        ({"omitted_tensor": "model.layers.1.input_layernorm"}, {}, "lack blk.1.attn_norm"),
        ({"num_hidden_layers": 3}, {}, "lack blk.2"),
        ({"vocab_size": 8}, {}, "corrupt"),
        ({}, {"config.json": 10}, "Cannot read config.json"),
        ({}, {"model.safetensors": 5000}, "corrupt"),
        ({}, {"model.safetensors": 4}, "corrupt"),
    ],
)
def test_invalid_checkpoint_is_rejected_with_its_cause(
    checkpoint_directory, cache_directory, options, truncated_sizes, message
):
    write_llama_checkpoint(checkpoint_directory, **options)
    for name, size in truncated_sizes.items():
        path = checkpoint_directory / name
        path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(SetupError, match=message):
        prepare(checkpoint_directory)
    assert not list(cache_directory.glob("*.gguf"))
