"""`Rule`: one change to the requests for a model, and the conditions under which it applies."""

from functools import partial

from msgspec import Struct

from callwright.adjustments import Adjustment
from callwright.backends.adaptation.fields import FieldPattern, compute_digest, find_parents
from callwright.conversation import Json

# Fields that restrict where or how a provider runs a request. No rule may remove one.
RESTRICTION_FIELDS = frozenset({"provider", "inference_geo", "safety_settings", "guardrails"})


class Condition(Struct, frozen=True):
    """A request must have the field at `pattern`, with the value of `digest` if that is set."""

    pattern: FieldPattern
    digest: bytes | None = None

    def matches_body(self, body: Json) -> bool:
        values = [parent[self.pattern[-1]] for parent in find_parents(body, self.pattern)]
        if self.digest is None:
            return any(value not in (None, []) for value in values)
        return self.digest in map(compute_digest, values)


class Rule(Struct, frozen=True, kw_only=True):
    """Either edits the upstream's request body, or changes how the request is encoded."""

    adjustment: Adjustment
    # Modifies a body in place, and returns whether it changed. Its keywords are hashable.
    edit: partial[bool] | None = None
    emulates_tools: bool = False
    emulates_format: bool = False
    sends_unsigned_reasoning: bool = False
    conditions: tuple[Condition, ...] = ()
    # False if the rejection may depend on a part of the request that `conditions` do not cover.
    is_reusable: bool = True
    field_names: tuple[str, ...] = ()  # A later rejection that names one is due to this rule.
    is_partial: bool = False  # The same rejection can recur, until a further rule is added.
    added_field: str | None = None  # The new name of a renamed field.

    @property
    def key(self) -> object:
        """Equal for rules that have the same effect."""
        edit = self.edit
        effect = (edit.func, *edit.keywords.items()) if isinstance(edit, partial) else None
        return self.adjustment, effect, self.conditions

    def matches_body(self, body: Json) -> bool:
        if self.emulates_tools and not RESTRICTION_FIELDS.isdisjoint(body):
            return False  # Emulation converts the request, which would remove them.
        return all(condition.matches_body(body) for condition in self.conditions)
