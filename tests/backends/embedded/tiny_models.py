"""Models with random weights, small enough to build and run in milliseconds."""

import json

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

HIDDEN_SIZE = 64
HEAD_COUNT = 2
HEAD_SIZE = HIDDEN_SIZE // HEAD_COUNT
LAYER_COUNT = 2
START_TOKEN = 1
END_TOKEN = 2
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_SLIDING_WINDOW_SIZE = 24
_CONTROL_TOKENS = ["<unk>", "<|start|>", "<|end|>"]
_USER_DEFINED_TOKEN = "<think>"
_MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("e", "r"), ("h", "e"), ("in", "g")]
_VECTOR = (HIDDEN_SIZE,)
_SQUARE_MATRIX = (HIDDEN_SIZE, HIDDEN_SIZE)


def build_tokenizer(sentencepiece=False):
    """Return the content of tokenizer.json."""
    if sentencepiece:
        merges = [*_MERGES, ("▁", "the")]
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁theinrg")
        normalizers = [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]
        pipeline = {"normalizer": {"type": "Sequence", "normalizers": normalizers}}
    else:
        merges = _MERGES
        alphabet = list(bytes_to_unicode().values())
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        pipeline = {"pre_tokenizer": byte_level}
    tokens = [*_CONTROL_TOKENS, *alphabet, *map("".join, merges), _USER_DEFINED_TOKEN]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    default_flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added_tokens = [
        {"id": vocabulary[token], "content": token, "special": token in _CONTROL_TOKENS}
        | default_flags
        for token in [*_CONTROL_TOKENS, _USER_DEFINED_TOKEN]
    ]
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": sentencepiece}
    return pipeline | {"version": "1.0", "added_tokens": added_tokens, "model": model}


def write_llama_checkpoint(directory, sentencepiece=False, omitted_tensor=None, **config_overrides):
    """Write a checkpoint in Transformers' layout, and return its weights."""
    tokenizer = build_tokenizer(sentencepiece)
    vocabulary_size = len(tokenizer["model"]["vocab"])
    layer_shapes = {
        "input_layernorm": _VECTOR,
        "post_attention_layernorm": _VECTOR,
        "self_attn.q_proj": _SQUARE_MATRIX,
        "self_attn.k_proj": (HEAD_SIZE, HIDDEN_SIZE),
        "self_attn.v_proj": (HEAD_SIZE, HIDDEN_SIZE),
        "self_attn.o_proj": _SQUARE_MATRIX,
        "mlp.gate_proj": _SQUARE_MATRIX,
        "mlp.up_proj": _SQUARE_MATRIX,
        "mlp.down_proj": _SQUARE_MATRIX,
    }
    shapes = {
        "model.embed_tokens": (vocabulary_size, HIDDEN_SIZE),
        "lm_head": (vocabulary_size, HIDDEN_SIZE),
        "model.norm": _VECTOR,
    }
    for layer in range(LAYER_COUNT):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes.items()}
    shapes.pop(omitted_tensor, None)
    weights = _generate_weights(shapes)
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary_size,
        "max_position_embeddings": 4096,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": HIDDEN_SIZE,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": HEAD_COUNT,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-5,
        "bos_token_id": START_TOKEN,
        "eos_token_id": END_TOKEN,
    }
    directory.mkdir(exist_ok=True)
    (directory / "model.safetensors").write_bytes(_serialize_safetensors(weights))
    (directory / "config.json").write_text(json.dumps(config | config_overrides))
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return weights


def write_gguf_model(path, architecture, tensors_per_shard=0):
    """Write a GGUF file: `mamba` is recurrent, `gemma3` has a sliding window, `lfm2` is hybrid."""
    tokens = list(build_tokenizer()["model"]["vocab"])
    token_types = [gguf.TokenType.CONTROL] * len(_CONTROL_TOKENS)
    token_types += [gguf.TokenType.NORMAL] * (len(tokens) - len(_CONTROL_TOKENS) - 1)
    token_types.append(gguf.TokenType.USER_DEFINED)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_shard)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges(list(map(" ".join, _MERGES)))
    writer.add_eos_token_id(END_TOKEN)
    writer.add_context_length(4096)
    writer.add_embedding_length(HIDDEN_SIZE)
    writer.add_block_count(LAYER_COUNT)
    writer.add_layer_norm_rms_eps(1e-5)

    final_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {
        "token_embd.weight": (len(tokens), HIDDEN_SIZE),
        "output.weight": (len(tokens), HIDDEN_SIZE),
        f"{final_norm}.weight": _VECTOR,
    }
    for layer, layer_shapes in enumerate(_LAYER_BUILDERS[architecture](writer)):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in layer_shapes.items()}
    for name, data in _generate_weights(shapes).items():
        # Mamba's state matrix must be negative, or the state diverges.
        writer.add_tensor(name, -abs(data) / 8 if name.endswith("ssm_a") else data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _generate_weights(shapes):
    """Return seeded normal weights. Vectors are norm weights, so their mean is 1."""
    random_generator = np.random.default_rng(1)
    weights = {}
    for name, shape in shapes.items():
        mean = 1 if len(shape) == 1 else 0
        values = random_generator.normal(size=shape) / shape[-1] ** 0.5 * 2 + mean
        weights[name] = values.astype(np.float32)
    return weights


def _serialize_safetensors(weights):
    header = {}
    body = b""
    for name, data in weights.items():
        offsets = [len(body), len(body) + data.nbytes]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": data.shape, "data_offsets": offsets}
        body += data.tobytes()
    encoded_header = json.dumps(header).encode()
    return len(encoded_header).to_bytes(8, "little") + encoded_header + body


# The functions below write their hyperparameters to `writer`, and return tensor shapes by name.


def _build_feed_forward_block(writer):
    writer.add_feed_forward_length(HIDDEN_SIZE)
    matrices = {f"ffn_{name}.weight": _SQUARE_MATRIX for name in ("gate", "up", "down")}
    return matrices | {"attn_norm.weight": _VECTOR, "ffn_norm.weight": _VECTOR}


def _build_attention_block(writer):
    writer.add_head_count(HEAD_COUNT)
    matrices = {f"attn_{name}.weight": _SQUARE_MATRIX for name in ("q", "k", "v", "output")}
    return matrices | {f"attn_{name}_norm.weight": (HEAD_SIZE,) for name in "qk"}


def _build_mamba_layers(writer):
    inner_size = 2 * HIDDEN_SIZE
    state_size = 16
    time_step_rank = 4
    kernel_size = 4
    writer.add_ssm_conv_kernel(kernel_size)
    writer.add_ssm_inner_size(inner_size)
    writer.add_ssm_state_size(state_size)
    writer.add_ssm_time_step_rank(time_step_rank)
    layer = {
        "attn_norm.weight": _VECTOR,
        "ssm_in.weight": (2 * inner_size, HIDDEN_SIZE),
        "ssm_conv1d.weight": (inner_size, kernel_size),
        "ssm_conv1d.bias": (inner_size,),
        "ssm_x.weight": (time_step_rank + 2 * state_size, inner_size),
        "ssm_dt.weight": (inner_size, time_step_rank),
        "ssm_dt.bias": (inner_size,),
        "ssm_a": (inner_size, state_size),
        "ssm_d": (inner_size,),
        "ssm_out.weight": (HIDDEN_SIZE, inner_size),
    }
    return [layer] * LAYER_COUNT


def _build_gemma3_layers(writer):
    writer.add_sliding_window(_SLIDING_WINDOW_SIZE)
    writer.add_sliding_window_pattern(2)
    norms = {f"post_{name}_norm.weight": _VECTOR for name in ("attention", "ffw")}
    layer = _build_attention_block(writer) | _build_feed_forward_block(writer) | norms
    return [layer] * LAYER_COUNT


def _build_lfm2_layers(writer):
    writer.add_head_count_kv([0, HEAD_COUNT])  # A layer without KV heads is recurrent.
    writer.add_shortconv_l_cache(3)
    convolution = {
        "shortconv.conv.weight": (HIDDEN_SIZE, 3),
        "shortconv.in_proj.weight": (3 * HIDDEN_SIZE, HIDDEN_SIZE),
        "shortconv.out_proj.weight": _SQUARE_MATRIX,
    }
    feed_forward = _build_feed_forward_block(writer)
    return [convolution | feed_forward, _build_attention_block(writer) | feed_forward]


_LAYER_BUILDERS = {
    "mamba": _build_mamba_layers,
    "gemma3": _build_gemma3_layers,
    "lfm2": _build_lfm2_layers,
}
