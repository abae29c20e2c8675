"""Repairs the calls that an upstream's own parser produced."""

import re

from callwright.events import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Event,
    Finish,
    MalformedCall,
    Repair,
    RepairType,
)
from callwright.jsontext import is_json_object
from callwright.limits import Limits
from callwright.policy import RequestPlan

# A tool name, with the parts of a message header that a parser can leave around it.
_NAME_IN_HEADER = re.compile(
    r"\s*+(?:to=)?(?:functions[./])?([^\s<]+?)(?::\d++)?\s*+(?:<.*+)?", re.DOTALL
)


class CallRepairer:
    """Removes control tokens from the names of a turn's calls, and repairs their arguments."""

    def __init__(self, plan: RequestPlan) -> None:
        self._tools = [] if plan.policy.choice.mode == "none" else plan.policy.tools
        self._limits = plan.limits
        self._arguments: _StreamedArguments | None = None  # Set if the open call spans batches.

    def repair_events(self, events: list[Event]) -> list[Event]:
        """Return the repaired form of the turn's next `events`."""
        output: list[Event] = []
        deltas: list[str] = []  # Those of the open call in this batch.
        for event in events:
            if type(event) is ArgumentsDelta:
                deltas.append(event.text)
            elif type(event) is CallStart:
                output += self._repair_name(event)
            elif type(event) is CallEnd:
                output += self._end_call("".join(deltas))
                deltas = []
            else:
                if type(event) is Finish or deltas:
                    output += self._add_arguments("".join(deltas), type(event) is Finish)
                    deltas = []
                output.append(event)
        if deltas:
            output += self._add_arguments("".join(deltas), is_truncated=False)
        return output

    def _repair_name(self, call: CallStart) -> list[Event]:
        if self._is_declared(call.name):
            return [call]
        match = _NAME_IN_HEADER.fullmatch(call.name)
        if not match or not self._is_declared(match[1]):
            return [call]
        repair = Repair(RepairType.HEADER, "markup around a tool name")
        return [repair, CallStart(call.id, match[1], call.upstream_json)]

    def _is_declared(self, name: str) -> bool:
        return any(tool.name == name for tool in self._tools)

    def _add_arguments(self, text: str, is_truncated: bool) -> list[Event]:
        if is_truncated and self._arguments is None:
            return [ArgumentsDelta(text)] if text else []
        self._arguments = self._arguments or _StreamedArguments(self._limits)
        if is_truncated:
            return [self._arguments.release_original(text)]
        return self._arguments.add_text(text)

    def _end_call(self, text: str) -> list[Event]:
        arguments, self._arguments = self._arguments, None
        if arguments is None and is_json_object(text):  # The fast path, which needs no parser.
            return [ArgumentsDelta(text), CallEnd()]
        return (arguments or _StreamedArguments(self._limits)).end_call(text)


class _StreamedArguments:
    """The arguments of one call. If they cannot be repaired, the validator gets the original.

    Text is therefore released early only while it equals the original.
    """

    def __init__(self, limits: Limits) -> None:
        # The parser is imported on first use, so that it does not delay startup.
        from callwright.parsing.arguments_repair import ArgumentsRepairer

        self._repairer = ArgumentsRepairer(limits)
        self._has_released = False
        self._unreleased: list[str] = []  # The original text after the released part.
        self._withheld: list[Event] = []  # The repaired text, from its first difference.

    def add_text(self, text: str) -> list[Event]:
        self._unreleased.append(text)
        events = self._repairer.feed(text)
        if events and not self._withheld:
            repaired = "".join([event.text for event in events if type(event) is ArgumentsDelta])
            original = self._join_unreleased()
            if original.startswith(repaired):
                self._has_released = True
                self._unreleased = [original[len(repaired) :]]
                return events
        self._withheld += events
        return []

    def end_call(self, text: str) -> list[Event]:
        """Add the last `text`, and return the remaining events of the call."""
        events = self._withheld + self._repairer.feed(text) + self._repairer.finish()
        if type(events[-1]) is MalformedCall:
            return [self.release_original(text), CallEnd()]
        return events

    def release_original(self, text: str) -> ArgumentsDelta:
        """Add the last `text`, and return the unreleased part of the original."""
        self._unreleased.append(text)
        return ArgumentsDelta(self._join_unreleased())

    def _join_unreleased(self) -> str:
        text = "".join(self._unreleased)
        return text if self._has_released else text.lstrip()
