"""The precedence of a model directory's templates and special tokens."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from callwright.prompt.tokenizer_files import read_tokenizer_config

TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "model": {"type": "WordLevel", "vocab": {"<a>": 0, "<b>": 1, "<c>": 2}, "unk_token": "<a>"},
}
NAMED_TEMPLATES = [
    {"name": "tool_use", "template": "config tools"},
    {"name": "default", "template": "config"},
    {"name": "rag", "template": "config rag"},
]
CONFIG, TOKEN_MAP = "tokenizer_config.json", "special_tokens_map.json"
DEFAULT_FILE, TOOL_FILE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
LEGACY_FILE = {"chat_template.json": {"chat_template": "legacy"}}

# Files, the expected templates without and with tools, and the expected named tokens.
TRANSFORMERS_CASES = [
    ({CONFIG: {"chat_template": "config"}}, "config", "config", {}),
    ({CONFIG: {"chat_template": NAMED_TEMPLATES}}, "config", "config tools", {}),
    ({CONFIG: {"chat_template": NAMED_TEMPLATES}, DEFAULT_FILE: "file"}, "file", "file", {}),
    ({DEFAULT_FILE: "file", TOOL_FILE: "file tools"}, "file", "file tools", {}),
    ({DEFAULT_FILE: "file", **LEGACY_FILE}, "file", "file", {}),
    ({CONFIG: {"chat_template": "config"}, **LEGACY_FILE}, "config", "config", {}),
    (
        {
            CONFIG: {"bos_token": "<a>", "unk_token": "<a>", "add_bos_token": True},
            TOKEN_MAP: {"bos_token": {"content": "<b>"}, "pad_token": "<c>"},
            DEFAULT_FILE: "file",
        },
        "file",
        "file",
        {"bos_token": "<b>", "pad_token": "<c>", "unk_token": "<a>"},
    ),
    (
        {
            CONFIG: {
                "added_tokens_decoder": {},
                "eos_token": "<a>",
                "pad_token": None,
                "extra_special_tokens": {"image_token": "<c>"},
            },
            TOKEN_MAP: {"eos_token": "<b>"},
            DEFAULT_FILE: "file",
        },
        "file",
        "file",
        {"eos_token": "<a>", "image_token": "<c>"},
    ),
]
# Transformers' tokenizers have no template, or no token, for these.
FALLBACK_CASES = [
    (LEGACY_FILE, "legacy", "legacy", {}),
    ({TOOL_FILE: "file tools"}, "file tools", "file tools", {}),
    ({CONFIG: {"chat_template": "config"}, TOOL_FILE: "file tools"}, "config", "file tools", {}),
    (
        {CONFIG: {"added_tokens_decoder": {}, "eos_token": None}, TOKEN_MAP: {"eos_token": "<b>"}},
        None,
        None,
        {"eos_token": "<b>"},
    ),
]


def write_files(directory, files):
    for name, content in ({"tokenizer.json": TOKENIZER, CONFIG: {}} | files).items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return directory


@pytest.mark.parametrize(
    ("files", "template", "tool_template", "named_tokens"), TRANSFORMERS_CASES + FALLBACK_CASES
)
def test_file_precedence(tmp_path, files, template, tool_template, named_tokens):
    config = read_tokenizer_config(write_files(tmp_path, files))
    assert (config.template, config.tool_template or config.template) == (template, tool_template)
    assert config.named_tokens == named_tokens


@pytest.mark.extended
def test_transformers_has_the_same_precedence(tmp_path):
    directories = [
        write_files(tmp_path / str(index), files)
        for index, (files, *_) in enumerate(TRANSFORMERS_CASES)
    ]
    script = Path(__file__).with_name("transformers_load.py")
    command = [os.environ["CALLWRIGHT_PEERS_PYTHON"], "-B", script, *directories]
    results = json.loads(subprocess.check_output(command))
    assert results == [expected for _, *expected in TRANSFORMERS_CASES]


def test_added_tokens_are_merged_from_every_file(tmp_path):
    files = {
        "added_tokens.json": {"<legacy>": 3},
        "tokenizer.json": {"added_tokens": [{"id": 4, "content": "<fast>"}]},
        CONFIG: {"added_tokens_decoder": {"5": {"content": "<config>"}}},
    }
    config = read_tokenizer_config(write_files(tmp_path, files))
    assert config.added_tokens == {"<legacy>": 3, "<fast>": 4, "<config>": 5}


@pytest.mark.parametrize("name", [CONFIG, TOKEN_MAP, "chat_template.json"])
@pytest.mark.parametrize("content", ["{", "[]"])
def test_invalid_file_is_named_in_the_error(tmp_path, name, content):
    with pytest.raises(ValueError, match=name):
        read_tokenizer_config(write_files(tmp_path, {name: content}))
