"""Read the files that `parse` and `explain` share: tools, requests and model output."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from callwright.conversation import Tool
from callwright.errors import RequestError, SetupError
from callwright.files import decode_file, read_file
from callwright.formats import Format
from callwright.formats.markup import SLOT_PATTERN
from callwright.tools import check_tool_names, read_tools

_MESSAGES_FIELDS = {"system", "stop_sequences", "output_config"}
_MESSAGES_FRAGMENTS = (b'"input_schema":', b'"type":"tool_use"', b'"type":"tool_result"')


def read_tools_file(path: Path) -> list[Tool]:
    """Read a tool list, an MCP `tools/list` result or response, or a request in any dialect."""
    text = read_file(path)
    try:
        tools = _decode_tools(text)
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"{path} is not a JSON list of tools, or a request with one: {error}"
        raise SetupError(message) from None
    check_tool_names(tools)
    return tools


def _decode_tools(text: str) -> list[Tool]:
    value = msgspec.json.decode(text, type=dict[str, Raw] | list[dict[str, Any]])
    if isinstance(value, list):
        return read_tools(value)
    if value.keys() & {"messages", "input"}:
        # The dialects are slow to import, and a tool list does not need them.
        from callwright.dialects import DIALECTS

        return DIALECTS[detect_dialect(value)].decode_request(text.encode()).tools
    if "result" in value and "tools" not in value:  # This is a JSON-RPC response.
        value = msgspec.json.decode(value["result"], type=dict[str, Raw])
    entries = msgspec.json.decode(value.get("tools", b"null"), type=list[dict[str, Any]])
    return read_tools(entries)


def detect_dialect(fields: dict[str, Raw]) -> str:
    """Select the dialect that supports the most of a saved request's fields."""
    if "messages" not in fields:
        return "responses" if {"input", "instructions"} & fields.keys() else "chat"
    body = msgspec.json.format(msgspec.json.encode(fields), indent=-1)
    candidates = ("chat", "messages")  # The first wins a tie.
    if _MESSAGES_FIELDS & fields.keys() or any(part in body for part in _MESSAGES_FRAGMENTS):
        candidates = ("messages", "chat")
    return min(candidates, key=lambda dialect: _count_unsupported_fields(dialect, body))


def _count_unsupported_fields(dialect: str, body: bytes) -> float:
    from callwright.dialects import DIALECTS

    try:
        unsupported = DIALECTS[dialect].decode_request(body).unsupported
    except RequestError:
        return math.inf
    return len(unsupported.ignored) + len(unsupported.required) + len(unsupported.provider_tools)


def read_model_output(path: Path | str, fmt: Format) -> str:
    """Restore the LF line endings that an editor converted, and keep a CR that is in a value.

    Models write markup with LF, so another line ending after markup shows a conversion.
    """
    text = decode_file(path)
    if "\r" not in text:
        return text
    if text.count("\r\n") == text.count("\n") or _has_markup_before(r"\r\n", text, fmt):
        text = text.replace("\r\n", "\n")
    if "\n" not in text.rstrip("\n") and _has_markup_before(r"\r", text, fmt):
        text = text.replace("\r", "\n")
    return text


def _has_markup_before(line_ending: str, text: str, fmt: Format) -> bool:
    """Return whether an LF-terminated line of `fmt`'s markup has `line_ending` in `text`."""
    for markup in fmt.list_markup():
        for line in markup.split("\n")[:-1]:
            literals = SLOT_PATTERN.split(line)[::2]
            pattern = r"[^\r\n]{1,256}".join(map(re.escape, literals))
            if any(literals) and re.search(pattern + line_ending, text):
                return True
    return False
