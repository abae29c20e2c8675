"""Adjustments: what was not served exactly as the client sent it or the model generated it."""

from enum import StrEnum

from msgspec import Struct


class AdjustmentAction(StrEnum):
    DROPPED = "dropped"  # The value was omitted or has no effect.
    REPLACED = "replaced"  # Another value or representation was used.
    VALIDATED = "validated"  # The value is checked after generation, but not enforced during it.
    FORWARDED = "forwarded"  # The value was sent to the upstream, and is not validated.
    MASKED = "masked"  # A bound is in the grammar, where it can change a generated value.
    TOKEN_REJECTED = "token_rejected"  # The mask rejected the most likely token inside a value.
    REPAIRED = "repaired"  # A syntax error in the model's output was corrected.


class Adjustment(Struct, frozen=True, omit_defaults=True):
    """One change to a request field or the output. Its text form is `field: detail`."""

    field: str
    action: AdjustmentAction
    detail: str
    repair_type: str | None = None  # The `RepairType`, if `action` is REPAIRED.

    def __str__(self) -> str:
        return f"{self.field}: {self.detail}"


def record_repair(adjustments: list[Adjustment], repair_type: str, detail: str) -> None:
    """Append the adjustment for a `Repair` event, unless an equal repair is already listed."""
    description = f"repaired {repair_type} ({detail})"
    adjustment = Adjustment("output", AdjustmentAction.REPAIRED, description, repair_type)
    if adjustment not in adjustments:
        adjustments.append(adjustment)
