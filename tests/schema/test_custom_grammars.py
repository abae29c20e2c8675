"""Validation of a custom tool's input against its grammar."""

import pytest

from callwright.conversation import CustomInput
from callwright.limits import Limits
from callwright.schema import SchemaError, check_custom_grammar, find_custom_input_error


@pytest.mark.parametrize(
    "custom", [CustomInput("regex", r"é/\d+"), CustomInput("lark", 'start: "é/" /[0-9]+/')]
)
def test_entire_input_must_match(custom):
    assert find_custom_input_error(custom, "é/12") is None
    assert "at byte 5" in find_custom_input_error(custom, "é/12x")
    assert "ends before" in find_custom_input_error(custom, "é/")


def test_ambiguous_grammar_is_matched_under_the_timeout():
    custom = CustomInput("lark", 'start: s\ns: s s | "a"')
    assert "at byte 40" in find_custom_input_error(custom, "a" * 40 + "b")
    assert "check_seconds" in find_custom_input_error(
        custom, "a" * 1500, Limits(check_seconds=0.01)
    )


@pytest.mark.parametrize("custom", [CustomInput("regex", "(?=a)"), CustomInput("lark", "start: x")])
def test_invalid_grammar_is_rejected(custom):
    with pytest.raises(SchemaError, match=f"{custom.syntax} grammar does not compile"):
        check_custom_grammar(custom)
