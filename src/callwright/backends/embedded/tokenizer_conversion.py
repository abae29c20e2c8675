"""Converts a checkpoint's tokenizer.json to GGUF metadata."""

from pathlib import Path
from typing import Any

import gguf

from callwright.prompt.tokenizer_files import read_tokenizer_config

_LLAMA3_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp implements a fixed set of named pre-tokenizers, so a tokenizer must match one exactly.
# Each key is the `_get_step_signature` of every step.
_PRE_TOKENIZERS: dict[tuple[object, ...], str] = {
    (("ByteLevel", True, False),): "gpt-2",
    (("Digits", True), ("ByteLevel", True, False)): "smollm",
    (("Split", _LLAMA3_SPLIT_PATTERN), ("ByteLevel", False, False)): "llama-bpe",
}
_SENTENCEPIECE_PRE_TOKENIZER = "default"
_SENTENCEPIECE_STEP_TYPES = ("Prepend", "Replace", "Metaspace")  # These only rewrite spaces.


def get_pre_tokenizer(tokenizer: dict[str, Any]) -> str | None:
    """Return llama.cpp's name for the pre-tokenizer, or None if it has no equivalent."""
    model = tokenizer.get("model", {})
    if model.get("type") != "BPE":
        return None
    steps = _list_pipeline_steps(tokenizer)
    if model.get("byte_fallback"):
        is_sentencepiece = all(step["type"] in _SENTENCEPIECE_STEP_TYPES for step in steps)
        return _SENTENCEPIECE_PRE_TOKENIZER if is_sentencepiece else None
    return _PRE_TOKENIZERS.get(tuple(map(_get_step_signature, steps)))


def write_tokenizer(
    directory: Path, tokenizer: dict[str, Any], vocabulary_size: int, writer: gguf.GGUFWriter
) -> None:
    """Write the vocabulary of `tokenizer`, and the special tokens and templates in `directory`."""
    pre_tokenizer = get_pre_tokenizer(tokenizer) or ""
    is_sentencepiece = pre_tokenizer == _SENTENCEPIECE_PRE_TOKENIZER
    tokens, token_types = _build_token_list(tokenizer, vocabulary_size, is_sentencepiece)
    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    if is_sentencepiece:
        writer.add_token_scores(_compute_token_scores(tokenizer, tokens))
        writer.add_add_space_prefix(any(map(_adds_space_prefix, _list_pipeline_steps(tokenizer))))

    special_vocab = gguf.SpecialVocab(
        directory, load_merges=not is_sentencepiece, n_vocab=vocabulary_size
    )
    # The gguf package's precedence among the files differs from Transformers', so override it.
    tokenizer_config = read_tokenizer_config(directory)
    templates = {"default": tokenizer_config.template, "tool_use": tokenizer_config.tool_template}
    special_vocab.chat_template = [
        {"name": name, "template": template} for name, template in templates.items() if template
    ]
    for token_type in special_vocab.special_token_types:
        token = tokenizer_config.named_tokens.get(f"{token_type}_token")
        if token in tokens:
            special_vocab.special_token_ids[token_type] = tokens.index(token)
    special_vocab.add_to_gguf(writer, quiet=True)


def _build_token_list(
    tokenizer: dict[str, Any], vocabulary_size: int, is_sentencepiece: bool
) -> tuple[list[str], list[gguf.TokenType]]:
    """Return the string and the type of each token id. Unassigned ids become padding tokens."""
    tokens = [f"[PAD{index}]" for index in range(vocabulary_size)]
    token_types = [gguf.TokenType.UNUSED] * vocabulary_size
    for text, index in tokenizer["model"]["vocab"].items():
        is_byte = is_sentencepiece and len(text) == len("<0x00>") and text.startswith("<0x")
        tokens[index] = text
        token_types[index] = gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added_token in tokenizer["added_tokens"]:
        index = added_token["id"]
        if index < vocabulary_size:
            is_control = added_token["special"]
            tokens[index] = added_token["content"]
            token_types[index] = (
                gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
            )
    return tokens, token_types


def _compute_token_scores(tokenizer: dict[str, Any], tokens: list[str]) -> list[float]:
    """SentencePiece merges the pair whose result scores highest, so earlier merges score more."""
    merges = tokenizer["model"]["merges"]
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        pair = merge.split(" ") if isinstance(merge, str) else merge
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _list_pipeline_steps(tokenizer: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the normalizers and then the pre-tokenizers, with each `Sequence` flattened."""
    steps: list[dict[str, Any]] = []
    for key, sequence_key in ("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers"):
        if step := tokenizer.get(key):
            steps += step.get(sequence_key, [step])
    return steps


def _adds_space_prefix(step: dict[str, Any]) -> bool:
    return bool(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never")


def _get_step_signature(step: dict[str, Any]) -> tuple[object, ...]:
    """Return the step's type, with the options that affect how it splits text."""
    match step["type"]:
        case "ByteLevel":
            return "ByteLevel", step.get("use_regex", True), step["add_prefix_space"]
        case "Digits":
            return "Digits", step["individual_digits"]
        case "Split":
            return "Split", step["pattern"].get("Regex")
    return (step["type"],)
