"""Selects the rules for each resend of a rejected request."""

from msgspec import Struct

from callwright.backends.adaptation.proposals import propose_rules
from callwright.backends.adaptation.rejection import Rejection
from callwright.backends.adaptation.rule import Rule
from callwright.conversation import Request
from callwright.errors import BackendError
from callwright.jsontext import decode_lossless

MAX_RESEND_COUNT = 10


class _SearchStep(Struct):
    """One rejection, and the rules that may resolve it. The first of them is being tried."""

    error: BackendError
    rejection: Rejection
    rules: list[Rule]
    has_recurred: bool = False  # Then the first rule may have been unnecessary.


class RuleSearch:
    """A depth-first search for the rules with which the upstream accepts one request."""

    def __init__(self, known_rules: tuple[Rule, ...], dialect: str, request: Request) -> None:
        self._dialect = dialect
        self._required_fields = request.unsupported.required
        self._known_rules = known_rules
        self._steps: list[_SearchStep] = []
        self._resend_count = 0

    def list_proven_rules(self) -> list[Rule]:
        """Return the rules to remember, after the upstream has accepted the request."""
        rules = [step.rules[0] for step in self._steps if not step.has_recurred]
        return [rule for rule in rules if rule.is_reusable]

    def select_next_rules(self, error: BackendError, sent_body: bytes) -> tuple[Rule, ...]:
        """Return the rules for the next attempt, or raise the error that the client receives."""
        if self._resend_count == MAX_RESEND_COUNT:
            raise self._steps[0].error from None
        self._resend_count += 1

        rejection = Rejection(error, decode_lossless(sent_body), self._dialect)
        if self._has_last_rule_failed(rejection):
            self._discard_last_rule()
        elif rules := self._propose_untried_rules(rejection):
            self._record_recurrence(rejection)
            self._steps.append(_SearchStep(error, rejection, rules))
        elif self._names_last_rule(rejection):
            self._discard_last_rule()
        else:
            raise error
        return (*self._known_rules, *(step.rules[0] for step in self._steps))

    def _propose_untried_rules(self, rejection: Rejection) -> list[Rule]:
        applied_keys = {step.rules[0].key for step in self._steps}
        rules = propose_rules(rejection, self._required_fields)
        return [rule for rule in rules if rule.key not in applied_keys]

    def _record_recurrence(self, rejection: Rejection) -> None:
        """A text that varies, as with a timestamp, must not prove a rule that had no effect."""
        if self._steps:
            step = self._steps[-1]
            has_same_words = rejection.has_same_words(step.rejection)
            step.has_recurred = has_same_words and not step.rules[0].is_partial

    def _has_last_rule_failed(self, rejection: Rejection) -> bool:
        if not self._steps:
            return False
        step = self._steps[-1]
        added_field = step.rules[0].added_field
        if added_field and rejection.is_unsupported and rejection.has_word(added_field):
            return True
        return not step.rules[0].is_partial and rejection.has_same_text(step.rejection)

    def _names_last_rule(self, rejection: Rejection) -> bool:
        field_names = self._steps[-1].rules[0].field_names if self._steps else ()
        return any(map(rejection.names_field, field_names))

    def _discard_last_rule(self) -> None:
        """Select the next rule for the last rejection, or raise its error if there is none."""
        step = self._steps[-1]
        del step.rules[0]
        if step.rules:
            return
        self._steps.pop()
        if not self._names_last_rule(step.rejection):
            raise step.error from None
        self._discard_last_rule()
