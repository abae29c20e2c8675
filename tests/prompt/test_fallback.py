"""The prompt for a template that has no tool support."""

from callwright.conversation import (
    Call,
    Message,
    ResponseFormat,
    Text,
    Tool,
    ToolChoice,
    ToolResult,
)
from callwright.prompt import fallback
from callwright.tools import read_tools
from tests.prompt.conversations import (
    STOCK_TOOL,
    build_message,
    build_request,
    build_tool_round,
    create_minimal_renderer,
)

USER_MESSAGE = build_message("user", "Go.")


def render_text(*messages, format_name="json_list", **fields):
    renderer = create_minimal_renderer(format_name=format_name)
    return renderer.render_prompt(build_request(USER_MESSAGE, *messages, **fields)).text


def test_tools_calls_and_results_are_rendered_as_text():
    system, _, call, result, _ = render_text(*build_tool_round("PEN")).split("<|start|>")[1:]
    assert system.startswith("system\n")
    assert STOCK_TOOL.description in system
    assert "<tool_call>[" in system
    expected_call = '<tool_call>[{"name": "get_stock", "arguments": {"sku": "PEN"}}]</tool_call>'
    assert call == f"assistant\n{expected_call}<|end|>"
    assert result.startswith("user\n")
    assert "PEN is in stock" in result


def test_tool_choice_none_appends_an_instruction():
    text = render_text(*build_tool_round("PEN"), tool_choice=ToolChoice("none"))
    assert text.endswith(f"{fallback.NO_CALLS_INSTRUCTION}<|end|><|start|>assistant\n")


def test_calls_use_the_configured_format():
    text = render_text(*build_tool_round("PEN"), format_name="qwen3_coder")
    assert "<function=get_stock>\n<parameter=sku>\nPEN\n</parameter>" in text
    assert "<tool_call>[" not in text


def test_deferred_tools_are_omitted():
    assert "hidden" not in render_text(tools=[STOCK_TOOL, Tool("hidden", deferred=True)])


def test_custom_tool_grammar_and_response_format_are_described():
    grammar = {"grammar": {"syntax": "regex", "definition": "[a-c]+"}}
    tools = read_tools([{"type": "custom", "custom": {"name": "spell", "format": grammar}}])
    response_format = ResponseFormat({"required": ["verdict"]})
    chat_request = build_request(USER_MESSAGE, tools=tools, response_format=response_format)
    text = create_minimal_renderer().render_prompt(chat_request).text
    assert "[a-c]+" in text
    assert "verdict" in text


def test_error_result_is_labelled():
    call = Message("assistant", [Call("1", "get_stock", "{}")])
    result = Message("tool", [ToolResult("1", [Text("404")], True)])
    assert "Result of get_stock: Error: 404\n" in render_text(call, result)
