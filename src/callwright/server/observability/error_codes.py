"""The error codes and violation types that may appear in the log and in metric labels.

An upstream can send any code, which could quote a prompt or have unbounded cardinality.
"""

from callwright.errors import BackendError, CallwrightError, PolicyViolation, ViolationType

_UPSTREAM_CODES = frozenset(
    {
        # callwright's codes, which a chained server sends.
        "context_length_exceeded",
        "invalid_api_key",
        "invalid_request",
        "model_not_found",
        "not_found",
        "previous_response_not_found",
        "request_timeout",
        "request_too_large",
        "server_error",
        "shutting_down",
        "store_unavailable",
        "tool_policy_violation",
        "upstream_timeout",
        "upstream_unavailable",
        # OpenAI's codes.
        "content_filter",
        "content_policy_violation",
        "insufficient_quota",
        "invalid_prompt",
        "invalid_type",
        "invalid_value",
        "missing_required_parameter",
        "rate_limit_exceeded",
        "unknown_parameter",
        "unsupported_parameter",
        "unsupported_value",
        # Anthropic's error types.
        "api_error",
        "authentication_error",
        "billing_error",
        "invalid_request_error",
        "not_found_error",
        "overloaded_error",
        "permission_error",
        "rate_limit_error",
        "timeout_error",
    }
)


def get_logged_code(error: CallwrightError) -> str:
    if isinstance(error, BackendError) and error.code not in _UPSTREAM_CODES:
        return "upstream_error"
    return error.code


def get_logged_violation(error: CallwrightError) -> str | None:
    """Return the violation type, whether this server or a chained one rejected the turn."""
    if error.code != PolicyViolation.code:
        return None
    if isinstance(error, BackendError) and error.violation_type not in ViolationType:
        return "other"
    return error.violation_type
