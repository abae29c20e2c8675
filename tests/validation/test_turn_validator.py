"""The validator's rules for a model that callwright decodes itself.

tests/dialects/test_contract.py checks the rules for hosted APIs, through the server.
"""

import pytest

from callwright.conversation import Request, Tool
from callwright.errors import PolicyViolation, ViolationType
from callwright.events import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Finish,
    MalformedCall,
    Turn,
    UnfinishedCall,
    Usage,
)
from callwright.policy import plan_self_hosted_request
from callwright.validation.turn_validator import TurnValidator

CALL_START = CallStart("c", "f")
NORMAL_FINISH = Finish("end", Usage())


def run_validator(events):
    return TurnValidator(plan_self_hosted_request(Request(tools=[Tool("f")]))).validate_events(
        events
    )


@pytest.mark.parametrize(
    ("events", "expected_type"),
    [
        ([MalformedCall("<call>RAW", "no name")], ViolationType.MALFORMED_CALL),
        ([UnfinishedCall("<call>RAW"), NORMAL_FINISH], ViolationType.MALFORMED_CALL),
        ([CALL_START, ArgumentsDelta('{"RAW'), NORMAL_FINISH], ViolationType.MALFORMED_CALL),
        ([CALL_START, ArgumentsDelta('{"RAW'), CallEnd()], ViolationType.MALFORMED_ARGUMENTS),
        ([CallStart("c", "RAW")], ViolationType.UNKNOWN_TOOL),
    ],
)
def test_invalid_call_fails_under_plain_auto_and_is_quoted(events, expected_type):
    with pytest.raises(PolicyViolation, match="RAW") as raised:
        run_validator(events)
    assert raised.value.violation_type is expected_type


@pytest.mark.parametrize(
    ("generated", "expected"), [('{"a":{} ', '{"a":{} '), ('{"a":1}', '{"a":1')]
)
def test_truncated_call_passes_with_arguments_that_do_not_parse(generated, expected):
    finish = Finish("length", Usage())
    events = [CALL_START, ArgumentsDelta(generated), UnfinishedCall(generated), finish]
    assert Turn.from_events(run_validator(events)).unfinished.arguments == expected
