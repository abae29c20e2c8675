"""Convert a request's thinking settings to the variables that chat templates read."""

import re
from typing import Any

from callwright.conversation import ThinkingConfig
from callwright.prompt.template import ChatTemplate, TemplateError

# The efforts are in ascending order.
_EFFORTS = ("no_think", "none", "minimal", "low", "medium", "high", "xhigh", "max")
_DISABLED_EFFORTS = ("no_think", "none")
_STANDARD_EFFORTS = ("low", "medium", "high")
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")


def build_thinking_flags(enabled: bool) -> dict[str, Any]:
    """Return every known variable that toggles thinking. A template ignores those it lacks."""
    return {
        "enable_thinking": enabled,
        "thinking": enabled,
        "reasoning": enabled,
        "disable_reasoning": not enabled,
        "thinking_mode": "enabled" if enabled else "disabled",
    }


def has_thinking_flag(variables: dict[str, Any]) -> bool:
    return not variables.keys().isdisjoint(build_thinking_flags(True))


def is_thinking_enabled(thinking: ThinkingConfig) -> bool | None:
    """Return None if the request does not specify it, so that the template's default applies."""
    if thinking.enabled is None and thinking.effort is not None:
        return thinking.effort not in _DISABLED_EFFORTS
    return thinking.enabled


class ThinkingControls:
    """Maps thinking settings to the efforts that one template supports."""

    def __init__(self, template: ChatTemplate) -> None:
        self._efforts = [effort for effort in _EFFORTS if _is_effort_supported(template, effort)]
        # A template with "no_think" has no flag, and thinks only if the effort is set.
        self._default_effort = "high" if "no_think" in self._efforts else None

    def build_variables(self, thinking: ThinkingConfig) -> dict[str, Any]:
        enabled = is_thinking_enabled(thinking)
        if enabled is None:
            return {}
        if enabled:
            effort = thinking.effort or self._default_effort
            budget = thinking.budget
        else:
            effort = "no_think"
            budget = 0
        variables = build_thinking_flags(enabled)
        if nearest_effort := self._find_nearest_effort(effort, enabled):
            variables |= dict.fromkeys(_EFFORT_VARIABLES, nearest_effort)
        if budget is not None:
            variables["thinking_budget"] = budget
        return variables

    def _find_nearest_effort(self, effort: str | None, enabled: bool) -> str | None:
        """Return the supported effort that is closest to `effort`. The higher one wins a tie."""
        if effort not in _EFFORTS:
            return None
        requested_index = _EFFORTS.index(effort)
        candidates = self._efforts[::-1]
        if enabled:
            candidates = [name for name in candidates if name not in _DISABLED_EFFORTS]
        return min(
            candidates, key=lambda name: abs(_EFFORTS.index(name) - requested_index), default=None
        )


def _is_effort_supported(template: ChatTemplate, effort: str) -> bool:
    # Some templates render any value, so a non-standard effort must also occur in the source.
    if effort not in _STANDARD_EFFORTS and not re.search(f"['\"]{effort}['\"]", template.source):
        return False
    variables = build_thinking_flags(True)
    variables.update(dict.fromkeys(_EFFORT_VARIABLES, effort))
    try:
        template.render([{"role": "user", "content": "Hello."}], [], **variables)
    except TemplateError:  # Other templates reject an unknown value.
        return False
    return True
