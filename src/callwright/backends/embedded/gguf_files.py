"""Selects a model's GGUF files, which may be shards, from a repository or a directory."""

import re
from collections.abc import Iterable
from pathlib import Path

from callwright.errors import SetupError

DEFAULT_QUANTIZATION = "Q4_0"

_PREFERRED_QUANTIZATIONS = (DEFAULT_QUANTIZATION, "Q4_K_M", "Q8_0")
_SHARD_SUFFIX = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
# Audio components and speculative draft heads, none of which runs by itself.
_AUXILIARY_NAME = re.compile(
    r"^(mtp|vocoder|tokenizer)[-_.]|(?<![a-z0-9])(dflash|dspark|eagle3)\d*(?![a-z])", re.I
)
_QUANTIZATION_LABEL = re.compile(r"(?<![a-z0-9])([it]?q\d|b?f16|f32|mxfp4)", re.I)
# These words also name complete models, such as one that includes its MTP layers.
_POSSIBLE_DRAFT_PATH = re.compile(r"(?<![a-z0-9])(mtp|draft|speculative)(?![a-z])", re.I)


def select_gguf_files(
    files: Iterable[str], quantization: str | None, source: object, *, is_partial: bool = False
) -> list[str]:
    """Return the file, or the shards in order, of one quantization; empty if there is no model.

    `quantization` is a label such as Q8_0, or a file name. `source` is for error messages. A file
    that may be a draft model is selected only if `quantization` names it or if there is no other
    model, which a listing that `is_partial` cannot show.
    """
    shards_by_model: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and not _is_auxiliary(file):
            shards_by_model.setdefault(_SHARD_SUFFIX.sub("", file), []).append(file)
    if not shards_by_model:
        return []
    for name, shards in shards_by_model.items():
        if quantization in (name, name.removesuffix(".gguf")):
            return shards

    candidates = [name for name in shards_by_model if not _POSSIBLE_DRAFT_PATH.search(name)]
    is_draft_requested = _POSSIBLE_DRAFT_PATH.search(quantization or "")
    if is_draft_requested or not (candidates or is_partial):
        candidates = list(shards_by_model)
    if len(candidates) == 1 and not quantization:
        return shards_by_model[candidates[0]]
    for label in [quantization] if quantization else _PREFERRED_QUANTIZATIONS:
        suffix = re.compile(rf"(^|[-_./]){re.escape(label)}(\.gguf)?$", re.IGNORECASE)
        if matches := [name for name in candidates if suffix.search(name)]:
            return shards_by_model[min(matches, key=len)]
    raise SetupError(
        f"{source} has no {quantization or DEFAULT_QUANTIZATION} file. "
        f"Set `quantization` to one of: {', '.join(shards_by_model)}."
    )


def check_gguf_magic(path: Path) -> Path:
    """Return `path`, or raise SetupError if the file does not start with GGUF's magic number."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise SetupError(
                f"{path} is not a GGUF file. For a safetensors checkpoint, pass its directory."
            )
    return path


def get_model_size(path: Path) -> int:
    """Return the size in bytes of the file at `path`, or of all shards if it is one."""
    if not _SHARD_SUFFIX.search(path.name):
        return path.stat().st_size
    model_name = _SHARD_SUFFIX.sub("", path.name)
    return sum(
        file.stat().st_size
        for file in path.parent.iterdir()
        if file.name != model_name and _SHARD_SUFFIX.sub("", file.name) == model_name
    )


def _is_auxiliary(path: str) -> bool:
    """Whether `path` is an importance matrix, a multimodal projector or another non-model file."""
    name = path.rpartition("/")[2].lower()
    # A model that was quantized with an importance matrix has a quantization label too.
    is_importance_matrix = name.startswith("imatrix") or (
        "imatrix" in name and not _QUANTIZATION_LABEL.search(name)
    )
    is_projector = "mmproj" in path.lower()
    return is_importance_matrix or is_projector or bool(_AUXILIARY_NAME.search(name))
