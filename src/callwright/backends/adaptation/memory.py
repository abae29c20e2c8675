"""The rules that succeeded, in bounded memory."""

import time
from collections.abc import Hashable, Iterable

from callwright.backends.adaptation.rule import Rule

MAX_SCOPE_COUNT = 256
MAX_RULE_COUNT = 64  # For each scope.
_LIFETIME_SECONDS = 3600  # An upstream can start to accept what it rejected.


class RuleMemory:
    """Stores rules by scope, in the order in which they apply. The oldest are evicted first."""

    def __init__(self, lifetime_seconds: float = _LIFETIME_SECONDS) -> None:
        self._lifetime_seconds = lifetime_seconds
        self._entries: dict[Hashable, tuple[float, tuple[Rule, ...]]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def get_rules(self, scope: Hashable) -> tuple[Rule, ...]:
        expiry_time, rules = self._entries.get(scope, (0, ()))
        if rules and expiry_time <= time.monotonic():
            del self._entries[scope]
            return ()
        return rules

    def add_rules(self, scope: Hashable, new_rules: Iterable[Rule]) -> None:
        rules_by_key = {rule.key: rule for rule in self.get_rules(scope)}
        for rule in new_rules:
            # A rule that is learned again moves to the end, after the rules that it depends on.
            rules_by_key.pop(rule.key, None)
            rules_by_key[rule.key] = rule
        if not rules_by_key:
            return
        expiry_time, _ = self._entries.get(scope, (time.monotonic() + self._lifetime_seconds, ()))
        self._entries[scope] = expiry_time, tuple(rules_by_key.values())[-MAX_RULE_COUNT:]
        if len(self._entries) > MAX_SCOPE_COUNT:
            del self._entries[next(iter(self._entries))]
