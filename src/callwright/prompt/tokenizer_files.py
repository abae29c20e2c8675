"""A model directory's chat templates and special tokens, read with Transformers' precedence."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from callwright.files import parse_chat_templates

_DEFAULT_TEMPLATE_FILE = "chat_template.jinja"
_TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = (
    _DEFAULT_TEMPLATE_FILE,
    _TOOL_TEMPLATE_FILE,
    "chat_template.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
)


class TokenizerConfig(Struct, kw_only=True):
    template: str | None  # The default chat template.
    tool_template: str | None  # The `tool_use` template, for requests with tools.
    named_tokens: dict[str, str]  # Token strings by template variable, such as `bos_token`.
    added_tokens: dict[str, int]  # Token ids by token string.


class _AddedToken(Struct):
    content: str
    id: int = 0


class _TokenizerFile(Struct):
    added_tokens: list[_AddedToken] = []


def read_tokenizer_config(
    directory: Path, overrides: Mapping[str, Any] | None = None
) -> TokenizerConfig:
    """Read the TOKENIZER_FILES that exist. Raises OSError or ValueError for an unreadable one.

    `overrides` has fields of tokenizer_config.json that take precedence over the files.
    """
    fields = read_json_object(directory / "tokenizer_config.json")
    legacy_tokens = read_json_object(directory / "special_tokens_map.json")
    if "added_tokens_decoder" in fields:
        # Transformers ignores the legacy file here; we take only the tokens that would be unset.
        fields = legacy_tokens | {key: value for key, value in fields.items() if value is not None}
    else:
        fields |= legacy_tokens
    declared_tokens = msgspec.convert(fields.get("added_tokens_decoder") or {}, dict[str, Any])
    fields["added_tokens_decoder"] = _read_added_tokens(directory) | declared_tokens
    fields["chat_template"] = _read_templates(directory, fields.get("chat_template"))
    return parse_tokenizer_config({**fields, **(overrides or {})})


def parse_tokenizer_config(fields: Mapping[str, Any]) -> TokenizerConfig:
    """Parse the fields of tokenizer_config.json. Raises ValueError for one of the wrong type."""
    templates = parse_chat_templates(fields.get("chat_template"))
    tokens_by_id = msgspec.convert(
        fields.get("added_tokens_decoder", {}), dict[int, _AddedToken | str], str_keys=True
    )
    return TokenizerConfig(
        # Transformers raises for a model that has only `tool_use`; we use it for every request.
        template=templates.get("default") or templates.get("tool_use"),
        tool_template=templates.get("tool_use") if templates.get("default") else None,
        named_tokens=_parse_named_tokens(fields),
        added_tokens={_get_content(token): token_id for token_id, token in tokens_by_id.items()},
    )


def read_json_object(path: Path) -> dict[str, Any]:
    """Return an empty dict for a missing file."""
    try:
        return msgspec.convert(json.loads(_read_text(path) or "{}"), dict[str, Any])
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig") if path.is_file() else ""


def _read_templates(directory: Path, configured_templates: object) -> dict[str, str]:
    """chat_template.jinja replaces every template in tokenizer_config.json.

    Only Transformers' processors read chat_template.json, so it has the lowest precedence.
    """
    if default_template := _read_text(directory / _DEFAULT_TEMPLATE_FILE):
        templates = {"default": default_template}
    elif configured_templates:
        templates = parse_chat_templates(configured_templates)
    else:
        legacy_fields = read_json_object(directory / "chat_template.json")
        templates = parse_chat_templates(legacy_fields.get("chat_template"))
    if tool_template := _read_text(directory / _TOOL_TEMPLATE_FILE):
        templates["tool_use"] = tool_template
    return templates


def _read_added_tokens(directory: Path) -> dict[str, str]:
    """Return token strings by id, with ids as strings as in `added_tokens_decoder`."""
    legacy_ids = read_json_object(directory / "added_tokens.json")
    tokens_by_id = {str(token_id): content for content, token_id in legacy_ids.items()}
    tokenizer_text = _read_text(directory / "tokenizer.json") or "{}"
    for token in msgspec.json.decode(tokenizer_text, type=_TokenizerFile).added_tokens:
        tokens_by_id[str(token.id)] = token.content
    return tokens_by_id


def _parse_named_tokens(fields: Mapping[str, Any]) -> dict[str, str]:
    """Return what Transformers passes to a template as `special_tokens_map`."""
    candidates = {name: value for name, value in fields.items() if name.endswith("_token")}
    for group_name in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(group := fields.get(group_name), dict):
            candidates |= group
    return {
        name: _get_content(msgspec.convert(value, _AddedToken | str))
        for name, value in candidates.items()
        if isinstance(value, str | dict)  # This excludes flags such as `add_bos_token`.
    }


def _get_content(token: _AddedToken | str) -> str:
    return token if isinstance(token, str) else token.content
