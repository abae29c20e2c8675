"""The names of a safetensors checkpoint's files. Unlike `conversion`, this needs no extra."""

import fnmatch

from callwright.prompt.tokenizer_files import TOKENIZER_FILES

WEIGHTS_PATTERN = "model*.safetensors"
METADATA_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)


def list_weight_files(files: list[str]) -> list[str]:
    """Return the top-level safetensors files in `files`, or none if there is no config.json."""
    if "config.json" not in files:
        return []
    return [file for file in fnmatch.filter(files, WEIGHTS_PATTERN) if "/" not in file]
