"""Reading one tool in each dialect's representation."""

import pytest

from callwright.conversation import CustomInput, Tool
from callwright.errors import RequestError
from callwright.tools import get_tool_name, read_tool
from tests.support.request_bodies import SCHEMA

GRAMMAR = {"syntax": "regex", "definition": "a+"}


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "function", "function": {"name": "f", "parameters": SCHEMA}},
        {"type": "function", "name": "f", "parameters": SCHEMA},
        {"name": "f", "input_schema": SCHEMA},
        {"name": "f", "inputSchema": SCHEMA},
        {"type": "custom", "name": "f", "input_schema": SCHEMA},
    ],
)
def test_function_is_read(definition):
    assert read_tool(definition) == Tool("f", "", SCHEMA)
    assert get_tool_name(definition) == "f"


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "custom", "custom": {"name": "f", "format": {"grammar": GRAMMAR}}},
        {"type": "custom", "name": "f", "format": {"type": "grammar", **GRAMMAR}},
    ],
)
def test_custom_tool_is_read(definition):
    assert read_tool(definition).custom == CustomInput("regex", "a+")


@pytest.mark.parametrize(
    "definition",
    [
        "f",
        {},
        {"function": "f"},
        {"type": "custom", "name": "f", "format": "lark"},
        {"type": "web_search"},
    ],
)
def test_invalid_tool_is_rejected(definition):
    with pytest.raises(RequestError) as raised:
        read_tool(definition)
    assert raised.value.param == "tools"
