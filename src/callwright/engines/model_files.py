"""Reads a ModelConfig from Transformers' tokenizer files, for engines that do not report it."""

from pathlib import Path
from typing import Any

from callwright.conversation import SamplingParams
from callwright.decoding.generation import ModelConfig
from callwright.errors import SetupError
from callwright.files import expand_user_path
from callwright.prompt.special_tokens import is_markup_token
from callwright.prompt.tokenizer_files import (
    TOKENIZER_FILES,
    TokenizerConfig,
    parse_tokenizer_config,
    read_json_object,
    read_tokenizer_config,
)

_GENERATION_FILE = "generation_config.json"
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class TokenizerFilesError(SetupError):
    """The tokenizer files are unusable. The caller adds the remedy for its command."""


def read_model_config(source: str, engine_fields: dict[str, Any]) -> ModelConfig:
    """Read the files in `source`, a directory or a hub repository. `context` is left at 0.

    `engine_fields` is the part of tokenizer_config.json that the engine reports, which takes
    precedence over the files.
    """
    try:
        config, generation_config = _read_configs(source, engine_fields)
    except (OSError, ValueError, SetupError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise TokenizerFilesError(
            f"Cannot read the tokenizer files of {source} ({cause})."
        ) from error
    added_tokens = config.added_tokens
    if not added_tokens:
        raise TokenizerFilesError(f"The tokenizer files of {source} list no special tokens.")
    eos_token = config.named_tokens.get("eos_token", "")
    eos_ids = generation_config.get("eos_token_id")
    if not isinstance(eos_ids, list):
        eos_ids = [eos_ids]
    end_token_ids = {added_tokens.get(eos_token), *eos_ids}
    defaults: dict[str, Any] = {key: generation_config.get(key) for key in _SAMPLING_KEYS}
    return ModelConfig(
        name=source,
        template=config.template,
        tool_template=config.tool_template,
        context=0,
        bos_token=config.named_tokens.get("bos_token", ""),
        eos_token=eos_token,
        named_tokens=config.named_tokens,
        special_tokens={text: id_ for text, id_ in added_tokens.items() if is_markup_token(text)},
        end_tokens=frozenset(id_ for id_ in end_token_ids if id_ is not None),
        sampling=SamplingParams(**defaults),
        grammar_syntax="structural_tag",
        matches_token_ids=False,  # xgrammar matches a marker's text, however it is tokenized.
    )


def _read_configs(
    source: str, engine_fields: dict[str, Any]
) -> tuple[TokenizerConfig, dict[str, Any]]:
    """Return the tokenizer's config and the generation config."""
    overrides = {key: value for key, value in engine_fields.items() if value}
    if "added_tokens_decoder" in overrides and "chat_template" in overrides:
        return parse_tokenizer_config(overrides), {}
    directory = _resolve_directory(source)
    generation_config = read_json_object(directory / _GENERATION_FILE)
    return read_tokenizer_config(directory, overrides), generation_config


def _resolve_directory(source: str) -> Path:
    directory = expand_user_path(source)
    if directory.is_dir():
        return directory
    if source.startswith(("/", ".", "~")):
        raise FileNotFoundError("no such directory on this machine")
    from callwright.hub import download_snapshot  # huggingface_hub is slow to import.

    return download_snapshot(source, [*TOKENIZER_FILES, _GENERATION_FILE])
