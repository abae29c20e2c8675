"""Read users' text files: configuration, templates, requests and model output."""

import os
import re
import sys
from pathlib import Path

import msgspec

from callwright.errors import FormatError, SetupError

# A Jinja tag begins with `{{`, `{%` or `{#`, so text that begins like this is JSON.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


_TemplateField = str | list[_NamedTemplate] | dict[str, str] | None


class _TemplateConfig(msgspec.Struct):
    chat_template: object


def expand_user_path(path: Path | str) -> Path:
    """Expand `~`. Unlike Path.expanduser, do not raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def decode_file(path: Path | str) -> str:
    """Read a UTF-8 file and keep its line endings. `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else expand_user_path(path).read_bytes()
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise SetupError(
            f"{path} is not UTF-8 text: it has NUL bytes, as UTF-16 does. Save it as UTF-8."
        )
    return text


def read_file(path: Path | str) -> str:
    """Read a UTF-8 file whose line endings are not data, and convert them to LF."""
    return decode_file(path).replace("\r\n", "\n").replace("\r", "\n")


def read_template(path: Path | str) -> str:
    """Read a chat template from a Jinja file, chat_template.json or tokenizer_config.json."""
    return extract_template(read_file(path), str(path))


def parse_chat_templates(value: object) -> dict[str, str]:
    """Return the templates in a `chat_template` field by name. Raises msgspec.ValidationError."""
    templates: _TemplateField = msgspec.convert(value, _TemplateField)
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {entry.name: entry.template for entry in templates}
    return templates or {}


def extract_template(text: str, source_name: str = "The template") -> str:
    """Return `text` if it is Jinja, or its `chat_template` if it is JSON."""
    if not _JSON_START.match(text):
        return text
    try:
        config = msgspec.json.decode(text, type=_TemplateConfig)
        templates = parse_chat_templates(config.chat_template)
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"{source_name} is JSON, not Jinja, and has no usable chat_template: {error}."
        raise FormatError(message) from None
    template = templates.get("tool_use") or templates.get("default")
    if not template:
        raise FormatError(f"{source_name} has no non-empty `tool_use` or `default` chat_template.")
    return template
