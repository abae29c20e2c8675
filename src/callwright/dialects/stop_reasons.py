"""The stop reasons that upstreams report. Compatible servers use each other's, in any dialect."""

from callwright.errors import BackendError, PolicyViolation, ViolationType
from callwright.events import StopReason

_NAMES_BY_REASON: dict[StopReason, tuple[str, ...]] = {
    "end": (
        "stop",
        "end",
        "end_turn",
        "eos",
        "eos_token",
        "complete",
        "completed",
        "tool_call",
        "tool_calls",
        "tool_use",
        "function_call",
    ),
    "stop_sequence": ("stop_sequence",),
    "length": (
        "length",
        "model_length",
        "max_tokens",
        "max_output_tokens",
        "max_messages",
        "model_context_window_exceeded",
        "context_length_exceeded",
        "reasoning_deadline_exceeded",
        "server_timeout",
        "steered",
    ),
    "refusal": (
        "refusal",
        "content_filter",
        "content_filtered",
        "guardrail_intervened",
        "sensitive",
        "safety",
        "recitation",
        "blocklist",
        "prohibited_content",
        "spii",
    ),
    "pause": ("pause_turn", "compaction"),
}
STOP_REASONS = {name: reason for reason, names in _NAMES_BY_REASON.items() for name in names}
NORMAL_STOP_REASONS = ("end", "stop_sequence")


def parse_stop_reason(name: str) -> StopReason:
    """Return the reason that `name` stands for, or raise if it is a failure or is unknown."""
    if reason := STOP_REASONS.get(name.lower()):
        return reason
    if name == ViolationType.SCHEMA_ENFORCEMENT_FAILED:
        message = "The upstream could not constrain its model to the schema."
        raise PolicyViolation(ViolationType.SCHEMA_ENFORCEMENT_FAILED, message)
    raise BackendError(f"The upstream did not complete the turn (stop reason {name[:200]!r}).")
