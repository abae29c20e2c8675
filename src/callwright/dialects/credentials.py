"""Third-party credentials in tool definitions, which only the upstream may receive.

These are an `mcp` tool's `authorization` and `headers`, an `mcp_servers` entry's
`authorization_token`, the userinfo and query of either's URL, and a container's `domain_secrets`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from msgspec.json import encode

from callwright.conversation import Json, RawRequest
from callwright.errors import REDACTED_KEY, CallwrightError
from callwright.jsontext import check_text_depth, decode_lossless, decode_object

_CREDENTIAL_KEYS = ("authorization", "authorization_token", "headers")
_URL_KEYS = ("server_url", "url")
# Values under these keys are user data, in which `"type": "mcp"` has no special meaning.
_DATA_KEYS = frozenset({"parameters", "input_schema", "output_schema", "schema", "arguments"})
# A key can spell a letter or an underscore as a JSON escape, which a substring scan would miss.
_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")
_URL = re.compile(
    r"(?P<scheme>[^/?#@]*//)?(?:(?P<userinfo>[^/?#]*)@)?(?P<location>[^?#]*)(?P<query>.*)", re.S
)
_MIN_SECRET_LENGTH = 4  # Shorter values occur in ordinary error text.


def redact_body(body: bytes) -> bytes:
    """Return a JSON request, response, stream event, item or item array without credentials.

    A body that has none is returned unchanged. Raises ValueError if a body that may have some is
    not valid JSON.
    """
    if not may_contain_credentials(body):
        return body
    check_text_depth(body)
    value = decode_lossless(body)
    return encode(value) if remove_credentials(value) else body


def remove_credentials(value: Any) -> list[Any]:
    """Remove the credentials from a decoded JSON value, in place, and return the removed values."""
    removed: list[Any] = []
    for entry in _iterate_objects(value):
        if entry.get("type") == "mcp":
            removed += _remove_server_credentials(entry)
        if "mcp_servers" in entry:
            for server in _iterate_objects(entry["mcp_servers"]):
                removed += _remove_server_credentials(server)
        if entry.get("domain_secrets"):
            secrets = _iterate_objects(entry.pop("domain_secrets"))
            removed += [secret.get("value") for secret in secrets]
    return removed


def find_secrets(raw_request: RawRequest | None) -> list[str]:
    """Return each string in which an error could quote the request's credentials, longest first."""
    if raw_request is None or not raw_request.has_provider_tools:
        return []
    secrets: set[str] = set()
    for name, raw in raw_request.fields.items():
        if name == "mcp_servers" or may_contain_credentials(bytes(raw)):
            for credential in remove_credentials({name: decode_lossless(raw)}):
                secrets |= _list_serializations(credential)
    long_secrets = [secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH]
    return sorted(long_secrets, key=len, reverse=True)


def redact_error(error: CallwrightError, secrets: list[str]) -> None:
    """Replace `secrets` in every string attribute of `error`."""
    for name, text in vars(error).items():
        if type(text) is str:  # A StrEnum is not free text, and must keep its type.
            setattr(error, name, _redact_text(text, secrets))
    error.args = (error.message,)


def redact_tool_errors(payload: bytes, secrets: list[str]) -> bytes:
    """Replace `secrets` in the errors of provider-executed tools in a relayed `payload`.

    Other text is not changed, because a header value such as "application/json" is no secret there.
    """
    if b'error"' not in payload:
        return payload
    value = decode_object(payload)
    if value is None:
        return payload
    for entry in _iterate_objects(value):
        key = "content" if entry.get("is_error") else "error"
        if entry.get(key):
            entry[key] = _redact_strings(entry[key], secrets)
    return encode(value)


def may_contain_credentials(body: bytes) -> bool:
    """Scan `body` for substrings, so that most bodies need no decoding."""
    if b'mcp"' in body or b"mcp_servers" in body or b"domain_secrets" in body:
        return True
    return _ESCAPED_LETTER.search(body) is not None


def _list_serializations(credential: Any) -> set[str]:
    """Return the strings that could reveal `credential`, which is a string or a header object."""
    values = credential.values() if type(credential) is dict else [credential]
    serializations: set[str] = set()
    for value in values:
        if type(value) is str:
            _, _, token = value.rpartition(" ")  # This removes a scheme such as "Bearer".
            json_escaped = json.dumps(value)[1:-1]
            serializations |= {value, token, unquote(value), json_escaped}
    return serializations


def _iterate_objects(value: Any) -> Iterator[Json]:
    """Yield the objects in `value`, except those in schemas and in call arguments."""
    pending = [value]
    while pending:
        member = pending.pop()
        if type(member) is list:
            pending += member
        elif type(member) is dict and member.get("type") != "tool_use":
            yield member
            pending += [child for key, child in member.items() if key not in _DATA_KEYS]


def _remove_server_credentials(server: Json) -> list[Any]:
    removed = [server.pop(key) for key in _CREDENTIAL_KEYS if server.get(key) is not None]
    for key in _URL_KEYS:
        url = server.get(key)
        match = _URL.fullmatch(url) if type(url) is str else None
        if match and (match["userinfo"] or match["query"]):
            server[key] = (match["scheme"] or "") + match["location"]
            removed += (match["userinfo"] or "").split(":", 1)
            removed += [pair.split("=", 1)[-1] for pair in re.split("[?&#]", match["query"])]
    return removed


def _redact_strings(value: Any, secrets: list[str]) -> Any:
    if type(value) is str:
        return _redact_text(value, secrets)
    if type(value) is list:
        return [_redact_strings(member, secrets) for member in value]
    if type(value) is dict:
        return {key: _redact_strings(member, secrets) for key, member in value.items()}
    return value


def _redact_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, REDACTED_KEY)
        # A truncated message can end in a prefix of the secret.
        start = text.rfind(secret[: 2 * _MIN_SECRET_LENGTH])
        if start >= 0 and secret.startswith(text[start:]):
            text = text[:start] + REDACTED_KEY
    return text
