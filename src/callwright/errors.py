"""The errors that callwright reports. Each dialect encodes them in its own format."""

import json
from enum import StrEnum
from typing import Self

REDACTED_KEY = "[key]"  # Replaces a credential in text that a client or a log receives.
_MIN_KEY_LENGTH = 8  # A shorter key is a placeholder, and can be an ordinary word.


def redact_key(text: bytes, key: str | None) -> bytes:
    """Replace the API key `key` in `text`, both verbatim and JSON-escaped."""
    if key and len(key) >= _MIN_KEY_LENGTH:
        for serialized_key in {key, json.dumps(key)[1:-1]}:
            text = text.replace(serialized_key.encode(), REDACTED_KEY.encode())
    return text


class ViolationType(StrEnum):
    """The rule of the contract that a turn violated."""

    ARGUMENTS_TOO_DEEP = "arguments_too_deep"
    ARGUMENTS_TOO_LARGE = "arguments_too_large"
    CALL_UNDER_NONE = "call_under_none"
    INVALID_ARGUMENTS = "invalid_arguments"
    INVALID_REPLY = "invalid_reply"
    MALFORMED_ARGUMENTS = "malformed_arguments"
    MALFORMED_CALL = "malformed_call"
    MISSING_CALL = "missing_call"
    PARALLEL_CALLS = "parallel_calls"
    SCHEMA_ENFORCEMENT_FAILED = "schema_enforcement_failed"  # An upstream reports this one.
    TOO_MANY_CALLS = "too_many_calls"
    UNKNOWN_TOOL = "unknown_tool"
    WRONG_TOOL = "wrong_tool"


class CallwrightError(Exception):
    """The base class of every error, with the HTTP status and the code that a client receives."""

    status = 500
    code = "server_error"
    # The rule that a turn violated, according to this validator or to a chained server's.
    violation_type: ViolationType | None = None

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param  # The request field that caused the error.


class SetupError(CallwrightError):
    """A model, template, option or file is unusable."""


class EngineUnavailableError(SetupError):
    """The engine is unreachable or still loading, so a later start() may succeed."""


class FormatError(SetupError, ValueError):
    """A format name is unknown, or the calls that a template renders cannot be parsed."""


class RequestError(CallwrightError, ValueError):
    """The request is invalid, or asks for something that its backend cannot do."""

    status = 400
    code = "invalid_request"


class RequestFieldError(RequestError):
    """A request error whose message names the field `param`, which a dialect may name otherwise."""

    def __init__(self, prefix: str, param: str, suffix: str) -> None:
        super().__init__(prefix + param + suffix, param=param)
        self._prefix = prefix
        self._suffix = suffix

    def format_message(self, field_name: str) -> str:
        """Return the message with `field_name` in place of `param`."""
        return self._prefix + field_name + self._suffix


class ContextOverflow(RequestError):
    """The prompt does not fit in the model's context."""

    code = "context_length_exceeded"

    def __init__(
        self, token_count: int, context_length: int, *, is_lower_bound: bool = False
    ) -> None:
        prompt_length = f"at least {token_count}" if is_lower_bound else token_count
        super().__init__(
            f"The prompt has {prompt_length} tokens, "
            f"and the model's context length is {context_length}.",
            param="messages",
        )
        self.token_count = token_count
        self.context_length = context_length
        self.is_lower_bound = is_lower_bound  # The prompt was rejected before tokenization.


class PolicyViolation(CallwrightError):
    """The model's turn violated the contract."""

    status = 502
    code = "tool_policy_violation"
    violation_type: ViolationType

    def __init__(self, violation_type: ViolationType, message: str) -> None:
        super().__init__(message)
        self.violation_type = violation_type

    @classmethod
    def from_call_limit(cls, max_calls: int) -> Self:
        """Build the violation for a turn that exceeds `limits.calls`."""
        message = f"The model made more than the limit of {max_calls} calls (limits.calls)."
        return cls(ViolationType.TOO_MANY_CALLS, message)


class BackendError(CallwrightError):
    """The backend rejected the request, failed, is overloaded or is unreachable."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 502,
        code: str = "upstream_error",
        retry_after: str | None = None,
        retry_headers: dict[str, str] | None = None,
        param: str | None = None,
        upstream_type: str | None = None,
        upstream_violation: str | None = None,
        upstream_body: str = "",
    ) -> None:
        super().__init__(message, param=param)
        self.status = status
        self.code = code
        self.retry_after = retry_after
        # The upstream's `retry-after-ms` and `x-should-retry` headers.
        self.retry_headers = retry_headers or {}
        self.upstream_type = upstream_type  # The `type` field of the upstream's error.
        # The upstream's complete error. It is text, so that it is redacted like `message`.
        self.upstream_body = upstream_body
        # The `violation` field of a chained server's error. A newer server can send a value that
        # is not a ViolationType, and the client still receives it.
        self.upstream_violation = upstream_violation
        if upstream_violation is not None and upstream_violation in ViolationType:
            self.violation_type = ViolationType(upstream_violation)


class ResponseDecodeError(BackendError):
    """An upstream's response is malformed, incomplete or too large."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"The upstream's {detail}.")
        self.detail = detail  # For example, "response ended before its turn did".
