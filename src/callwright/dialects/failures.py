"""Decodes an upstream's error response, and builds callwright's errors in each dialect's format."""

import json
import re
from collections.abc import Mapping

from callwright.conversation import Json
from callwright.dialects.misplaced_fields import MisplacedFieldError
from callwright.errors import BackendError, CallwrightError, ContextOverflow, RequestFieldError
from callwright.jsontext import decode_object

_MAX_MESSAGE_LENGTH = 4000
# Most upstreams have no error code for a context overflow, so it is recognized by its wording.
_EXCEEDS = r"(?:exceed\w*|(?:greater|longer|larger|more) than|too (?:long|large) for)"
_CONTEXT_LIMIT_MESSAGE = re.compile(
    rf"maximum (?:context|prompt|input) length|{_EXCEEDS} [\w' ]{{0,30}}context\b"
    rf"|context[ _](?:window|length|size|limit)[\w ]{{0,20}}(?:exceed|overflow)"
    rf"|{_EXCEEDS} the maximum model length|\b(?:prompt|input) (?:is )?too long",
    re.IGNORECASE,
)
# This wording also describes the bound of `max_tokens`, unless the message names no such field.
_INPUT_LIMIT_MESSAGE = re.compile(
    rf"\b(?:prompt|input|request|messages|conversation)\b[^.]{{0,60}}{_EXCEEDS} [\w' ]{{0,40}}token"
    rf"|\bprompt (?:length )?{_EXCEEDS}|reduce the length of the (?:messages|prompt|input)",
    re.IGNORECASE,
)
_OUTPUT_LIMIT_NAME = re.compile(r"max_?\w{0,12}tokens|(?:output|completion) tokens", re.IGNORECASE)
_INPUT_NAME = re.compile(r"prompt|input|messages", re.IGNORECASE)
_RATE_LIMIT_MESSAGE = re.compile(r"rate.?limit|quota|tokens per (?:min|hour|day)", re.IGNORECASE)
_MESSAGES_PARAM_NAMES = {"response_format": "output_config.format"}
_MESSAGES_TYPE_BY_STATUS = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
# The codes of a failed response that clients act on. OpenAI's schema omits the first two, but its
# API sends them, and Codex compacts its history or stops retrying only if it receives them.
_RESPONSE_ERROR_CODES = (
    ContextOverflow.code,
    "insufficient_quota",
    "rate_limit_exceeded",
    "invalid_prompt",
    "bio_policy",
    "misalignment_policy_violation",
)
# An error inside a stream has no HTTP status, so its code or type determines one.
_STATUS_BY_CODE = {name: status for status, name in _MESSAGES_TYPE_BY_STATUS.items()} | {
    "rate_limit_exceeded": 429,
    "invalid_prompt": 400,
    "upstream_unavailable": 503,
    "upstream_timeout": 504,
    ContextOverflow.code: 400,
}


def decode_upstream_error(body: bytes, status: int | None = None) -> BackendError:
    """Decode an upstream's error in any format, preserving its status, message and code.

    `status` is None for an error inside a stream.
    """
    fields = find_error_fields(body)
    message = _build_message(fields)
    if not message:
        message = body[:_MAX_MESSAGE_LENGTH].decode(errors="replace").strip()
    message = message[:_MAX_MESSAGE_LENGTH] or f"The upstream responded with status {status}."
    error_type = _get_string(fields, "type")
    if error_type == "error":  # This is the type of the enclosing event.
        error_type = None
    code = _get_string(fields, "code")
    violation = _get_string(fields, "violation")
    if status is None and type(fields.get("code")) is int and 400 <= fields["code"] < 600:
        status = fields["code"]
    # A violation's message quotes the model's output, which can contain these phrases.
    if not violation and status in (None, 400, 413, 422) and _is_context_overflow(message):
        code = ContextOverflow.code
    status = status or _STATUS_BY_CODE.get(code or "") or _STATUS_BY_CODE.get(error_type or "")
    return BackendError(
        message,
        status=status if status and 400 <= status < 600 else 502,
        code=code or error_type or "upstream_error",
        param=_get_string(fields, "param"),
        upstream_type=error_type,
        upstream_violation=violation,
        upstream_body=body.decode(errors="replace"),
    )


def find_error_fields(body: bytes) -> Json:
    """Return the object in an upstream's error `body` that has its message, code and details."""
    body = body.strip()
    if body.startswith(b"["):  # Gemini wraps its error in a list.
        body = body[1:-1]
    value = decode_object(body) or {}
    if isinstance(value.get("response"), dict):  # A `response.failed` event.
        value = value["response"]
    error = value.get("error") or value
    return error if isinstance(error, dict) else {"message": error}


def _build_message(fields: Json) -> str:
    """Return the error's message. A router's is followed by that of the provider behind it."""
    message = _get_own_message(fields)
    metadata = fields.get("metadata")
    provider_body = metadata.get("raw") if isinstance(metadata, dict) else None
    if not provider_body:
        return message
    provider_text = provider_body if type(provider_body) is str else json.dumps(provider_body)
    provider_fields = find_error_fields(provider_text.encode(errors="replace"))
    return f"{message}: {_get_own_message(provider_fields) or provider_text}".removeprefix(": ")


def _get_own_message(fields: Json) -> str:
    return _get_string(fields, "message") or _get_string(fields, "detail") or ""


def _is_context_overflow(message: str) -> bool:
    if _RATE_LIMIT_MESSAGE.search(message):
        return False
    if _OUTPUT_LIMIT_NAME.search(message):  # Its bound alone can exceed the context length.
        return bool(_CONTEXT_LIMIT_MESSAGE.search(message) and _INPUT_NAME.search(message))
    return bool(_CONTEXT_LIMIT_MESSAGE.search(message) or _INPUT_LIMIT_MESSAGE.search(message))


def _get_string(fields: Json, key: str) -> str | None:
    value = fields.get(key)
    return value if isinstance(value, str) else None


def build_openai_error(error: CallwrightError, param_names: Mapping[str, str]) -> Json:
    """Build the `error` object of Chat Completions and Responses.

    `param_names` maps Chat Completions field names to those of the client's dialect.
    """
    message, param = _translate_param(error, param_names)
    if isinstance(error, ContextOverflow):
        message = (
            f"This model's maximum context length is {error.context_length} tokens. However, your "
            f"messages resulted in {error.token_count} tokens, which exceeds the context window"
            f"{_describe_lower_bound(error)}."
        )
    if isinstance(error, BackendError) and error.upstream_type:
        error_type = error.upstream_type
    elif error.status in (401, 429):
        error_type = _MESSAGES_TYPE_BY_STATUS[error.status]
    else:
        error_type = "invalid_request_error" if error.status < 500 else "server_error"
    return {"message": message, "type": error_type, "param": param, **build_error_codes(error)}


def build_messages_error(error: CallwrightError) -> Json:
    """Build the error body of the Messages API, which is also its `error` event."""
    message, param = _translate_param(error, _MESSAGES_PARAM_NAMES)
    # Clients compact their history when they match "prompt is too long".
    if isinstance(error, ContextOverflow):
        message = f"prompt is too long: {error.token_count} tokens > {error.context_length} maximum"
        message += _describe_lower_bound(error)
    elif error.code == ContextOverflow.code and "prompt is too long" not in message:
        message = f"prompt is too long: {message}"  # The message is an upstream's.
    default_type = "invalid_request_error" if error.status < 500 else "api_error"
    error_type = _MESSAGES_TYPE_BY_STATUS.get(error.status, default_type)
    fields = {"type": error_type, "message": message, "param": param, **build_error_codes(error)}
    return {"type": "error", "error": fields, "request_id": None}


def build_response_error(error: CallwrightError, message: str) -> Json:
    """Build the `error` of a failed response. Its `code` is an enum, so `type` has the original."""
    if error.code in _RESPONSE_ERROR_CODES:
        code = error.code
    elif error.status == 429:
        code = "rate_limit_exceeded"
    else:
        code = "invalid_prompt" if error.status < 500 else "server_error"
    return build_error_codes(error) | {"code": code, "type": error.code, "message": message}


def build_error_codes(error: CallwrightError) -> dict[str, str]:
    """Return the `code` field, and the `violation` field if `error` has one."""
    violation = (
        error.upstream_violation if isinstance(error, BackendError) else error.violation_type
    )
    return {"code": error.code, "violation": violation} if violation else {"code": error.code}


def _describe_lower_bound(error: ContextOverflow) -> str:
    """Return a suffix, so that the patterns with which clients extract the numbers still match."""
    if not error.is_lower_bound:
        return ""
    return f" (a lower bound: the prompt has at least {error.token_count} tokens)"


def _translate_param(
    error: CallwrightError, param_names: Mapping[str, str]
) -> tuple[str, str | None]:
    """Return the message and `param` of `error`, with the field name of the client's dialect.

    Lower layers name fields as Chat Completions does. A misplaced field keeps the client's name.
    """
    param = param_names.get(error.param or "")
    if param is None or isinstance(error, MisplacedFieldError):
        return error.message, error.param
    if isinstance(error, RequestFieldError):
        return error.format_message(param), param
    return error.message, param
