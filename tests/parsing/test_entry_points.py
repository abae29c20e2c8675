"""`parse`, `constrain` and `shown_parameters` accept and reject the same inputs."""

import json

import pytest

import callwright
from callwright import Format, FormatError, Function, Parser, RequestError, Tool, constrain, parse
from callwright.constraints import shown_parameters
from callwright.dialects import DIALECTS
from callwright.tools import read_tools
from tests.parsing.helpers import decode_calls
from tests.parsing.samples import ORDER, ORDER_CALL, ORDER_SCHEMA, ORDER_TOOLS

PROVIDER_TOOLS = [{"type": "web_search"}, {"type": "bash_20250124", "name": "bash"}]


def create_order(sku: str) -> None: ...


def build_grammar(tools, *arguments, **options):
    return constrain("qwen3_coder", tools, *arguments, **options).lark()


@pytest.mark.parametrize(
    "tool",
    [
        ORDER,
        {"type": "function", "name": "order", "parameters": ORDER_SCHEMA},
        {"type": "function", "function": {"name": "order"}, "parameters": ORDER_SCHEMA},
        {"type": "function", "function": {"name": "order", "inputSchema": ORDER_SCHEMA}},
        {"type": "custom", "name": "order", "input_schema": ORDER_SCHEMA},
        {"name": "order", "inputSchema": ORDER_SCHEMA, "outputSchema": {"type": "object"}},
        {"name": "order", "parameters": {}, "input_schema": ORDER_SCHEMA},
        Tool("order", "", ORDER_SCHEMA),
        Function(create_order, name="order", parameters=ORDER_SCHEMA),
    ],
)
def test_every_tool_definition_has_its_schema_applied(tool):
    tools = [*PROVIDER_TOOLS, tool]
    output = Format.named("qwen3_coder").render([ORDER_CALL])
    assert decode_calls(parse("qwen3_coder", tools, output)) == [("order", {"sku": "42"})]
    assert build_grammar(tools, "required") == build_grammar([ORDER], "required")
    assert list(shown_parameters(tool)["properties"]) == ["sku", "count"]


@pytest.mark.parametrize(
    ("tools", "expected_message"),
    [
        (json.dumps([ORDER]), "received a str"),
        (ORDER, "received a dict"),
        (create_order, "received a function"),
        ([create_order], "callwright.Function"),
        (["order"], "received 'order'"),
        ([{"functionDeclarations": [ORDER["function"]]}], "needs a name"),
        (
            [{"name": "order", "parameters": json.dumps(ORDER_SCHEMA)}],
            "`parameters` of tool 'order'",
        ),
        ([{"name": "order", "schema": ORDER_SCHEMA}], "unknown key `schema`"),
        (
            [{"name": "order", "parameters": {}, "args": json.dumps(ORDER_SCHEMA)}],
            "unknown key `args`",
        ),
        ([{"function": {"name": "order"}, "params": ORDER_SCHEMA}], "unknown key `params`"),
        ([{"name": "order", "parameters": ORDER_SCHEMA, "inputSchema": {"a": 1}}], "two different"),
        ([{"name": "order", **ORDER_SCHEMA}], "received 'object'"),
        ([ORDER | {"type": "funtion"}], "received 'funtion'"),
        ([ORDER | {"strict": "false"}], "must be a boolean"),
    ],
)
def test_unrecognized_tools_are_rejected(tools, expected_message):
    with pytest.raises(RequestError, match=expected_message):
        constrain("hermes", tools)
    with pytest.raises(RequestError, match=expected_message):
        parse("qwen3_coder", tools, Format.named("qwen3_coder").render([ORDER_CALL]))


def test_namespaces_are_expanded_as_in_the_server():
    function = {"type": "function", **ORDER["function"]}
    tools = [{"type": "tool_search", "execution": "client", "parameters": ORDER_SCHEMA}]
    for name in ("shop", "mcp__", "functions"):
        tools.append({"type": "namespace", "name": name, "tools": [function]})
    body = json.dumps({"input": "Order.", "tools": tools}).encode()
    expected = DIALECTS["responses"].decode_request(body).tools
    actual = read_tools(tools)
    assert [(t.name, t.parameters) for t in actual] == [(t.name, t.parameters) for t in expected]
    choice = {"type": "function", "namespace": "shop", "name": "order"}
    assert constrain("hermes", tools, choice).choice.names == ("shop__order",)


def test_strict_beside_function_is_applied():
    strict_grammar = build_grammar([Tool("order", "", ORDER_SCHEMA, strict=True)])
    assert build_grammar([ORDER | {"strict": True}]) == strict_grammar != build_grammar([ORDER])


@pytest.mark.parametrize(
    ("choice", "chat_choice"),
    [
        ({"type": "function", "name": "order"}, ORDER),
        ({"type": "tool", "name": "order"}, ORDER),
        ({"type": "any"}, "required"),
        ({"type": "auto"}, "auto"),
        ({"type": "none"}, "none"),
        (
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "order"}, *PROVIDER_TOOLS],
            },
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ORDER]}},
        ),
    ],
)
def test_tool_choice_in_each_dialect(choice, chat_choice):
    assert build_grammar(ORDER_TOOLS, choice) == build_grammar(ORDER_TOOLS, chat_choice)


def test_messages_tool_choice_can_disable_parallel_calls():
    grammar = build_grammar(ORDER_TOOLS, {"type": "any", "disable_parallel_tool_use": True})
    assert (
        grammar
        == build_grammar(ORDER_TOOLS, "required", False)
        != build_grammar(ORDER_TOOLS, "required")
    )


@pytest.mark.parametrize(
    "choice", [{"type": "web_search"}, {"type": "tool"}, {"type": "allowed_tools"}, 1]
)
def test_unrecognized_tool_choice_is_rejected(choice):
    with pytest.raises(RequestError) as raised:
        constrain("hermes", ORDER_TOOLS + PROVIDER_TOOLS, choice)
    assert raised.value.param == "tool_choice"


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"schema": ORDER_SCHEMA}, "strict": True},
        {"type": "json_schema", "name": "order", "schema": ORDER_SCHEMA, "strict": True},
        {"type": "json_object", "schema": ORDER_SCHEMA, "strict": True},
        {"type": "json_schema", "schema": ORDER_SCHEMA},
        {"format": {"type": "json_schema", "schema": ORDER_SCHEMA}},
    ],
)
def test_strict_response_format_in_each_dialect(response_format):
    def build_chat_grammar(strict):
        chat_format = {
            "type": "json_schema",
            "json_schema": {"schema": ORDER_SCHEMA, "strict": strict},
        }
        return build_grammar([], response_format=chat_format)

    grammar = build_grammar([], response_format=response_format)
    assert grammar == build_chat_grammar(True) != build_chat_grammar(False)


@pytest.mark.parametrize(
    "fields",
    [{}, {"json_schema": ORDER_SCHEMA}, {"schema": "{}"}, {"json_schema": "{}"}, ORDER_SCHEMA],
)
def test_unrecognized_response_format_is_rejected(fields):
    with pytest.raises(RequestError, match="response_format"):
        constrain("hermes", [], response_format={"type": "json_schema"} | fields)


@pytest.mark.parametrize(("fmt", "expected_message"), [("hermis", "'hermes'"), (None, "NoneType")])
def test_invalid_format_is_rejected(fmt, expected_message):
    for entry_point in (Parser, constrain):
        with pytest.raises(FormatError, match=expected_message):
            entry_point(fmt, [])


def test_error_and_settings_types_are_exported():
    for name in ("SetupError", "PolicyViolation", "Limits", "Message"):
        assert getattr(callwright, name).__name__ == name
