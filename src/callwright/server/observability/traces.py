"""The files of `serve --trace`: one for each turn, which `callwright explain` reads."""

import contextlib
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, json

from callwright.conversation import Request
from callwright.dialects.credentials import find_secrets, redact_body
from callwright.errors import REDACTED_KEY, SetupError, redact_key
from callwright.model import FailedAttempt
from callwright.server.observability.log import log_event
from callwright.server.request_context import RequestContext

# The entries of these arrays can have credentials for servers that the provider calls.
_CREDENTIAL_ARRAYS = {"tools", "mcp_servers"}
_SECRET_FIELDS = {
    "api_key",
    "authorization",
    "authorization_token",
    "cache_salt",
    "extra_headers",
    "headers",
}
_MIN_SALT_LENGTH = 4  # Shorter values occur in ordinary error text.


class TraceWriter:
    """Writes traces to `directory`, replacing every occurrence of `secret_keys`."""

    def __init__(self, directory: Path, secret_keys: Iterable[str | None]) -> None:
        self._directory = directory
        self._secret_keys = list(secret_keys)
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            raise SetupError(f"Cannot write traces to {directory}: {error.strerror}.") from None

    def write_trace(self, context: RequestContext) -> None:
        """This blocks. A write error is logged, and does not fail the turn."""
        data = json.format(json.encode(_build_trace(context)))
        for key in self._secret_keys:
            data = redact_key(data, key)
        record = context.record
        path = self._directory / f"{record.time:%Y%m%dT%H%M%S.%f}-{record.id}.json"
        temporary_path = path.with_suffix(".partial")
        try:
            temporary_path.touch(0o600, exist_ok=False)
            temporary_path.write_bytes(data)
            temporary_path.rename(path)
        except OSError as error:
            log_event("trace_lost", id=record.id, error=error.strerror)
            with contextlib.suppress(OSError):
                temporary_path.unlink()


def _build_trace(context: RequestContext) -> dict[str, Any]:
    record = context.record
    request = context.request
    assert request and request.raw, "only a turn that a dialect decoded is traced"
    request_body = json.encode(_redact_fields(request.raw.fields))
    trace: dict[str, Any] = {
        "id": record.id,
        "dialect": context.dialect.name,
        "model": record.model,
        "status": record.status,
        "error": _redact_message(context.error_message, request),
        "violation": record.violation,
        "stop": record.stop,
        "adjusted": [str(adjustment) for adjustment in context.adjustments],
        "adjustments": context.adjustments,
        "request": Raw(redact_body(request_body)),
    }
    if context.transcript:
        trace |= msgspec.structs.asdict(context.transcript)
        trace["output"] = "".join(context.transcript.output)
    if context.failed_attempts:
        trace["failed_attempts"] = [
            _describe_attempt(attempt, request) for attempt in context.failed_attempts
        ]
    return trace


def _describe_attempt(attempt: FailedAttempt, request: Request) -> dict[str, Any]:
    description: dict[str, Any] = {
        "error": _redact_message(attempt.error.message, request),
        "violation": attempt.error.violation_type,
    }
    if attempt.transcript:
        description["output"] = "".join(attempt.transcript.output)
    return description


def _redact_message(message: str | None, request: Request) -> str | None:
    """A validation error, from this server or an upstream, can quote any part of the request."""
    if message is None:
        return None
    secrets = find_secrets(request.raw)
    salt = request.cache_salt
    if salt and len(salt) >= _MIN_SALT_LENGTH:
        escaped_salt = json.encode(salt).decode()[1:-1]
        secrets += [salt, escaped_salt]
    for secret in secrets:
        message = message.replace(secret, REDACTED_KEY)
    return message


def _redact_fields(fields: dict[str, Raw]) -> dict[str, Any]:
    """Replace the secret fields, and keep the client's serialization of all others."""
    redacted: dict[str, Any] = fields | dict.fromkeys(_SECRET_FIELDS & fields.keys(), REDACTED_KEY)
    for name in _CREDENTIAL_ARRAYS & fields.keys():
        with contextlib.suppress(msgspec.ValidationError):
            entries = json.decode(fields[name], type=list[dict[str, Raw]])
            redacted[name] = [_redact_fields(entry) for entry in entries]
    return redacted
