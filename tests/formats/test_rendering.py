"""`Format.render` produces canonical markup from calls in any dialect."""

import pytest

from callwright import Call, Format, RequestError, parse
from tests.parsing.helpers import decode_calls
from tests.parsing.samples import ORDER_CALL, ORDER_TOOLS


@pytest.mark.parametrize(
    "call",
    [
        {"name": "order", "arguments": {"sku": "42"}},
        {
            "id": "a",
            "type": "function",
            "function": {"name": "order", "arguments": '{"sku": "42"}'},
        },
        {"type": "tool_use", "id": "a", "name": "order", "input": {"sku": "42"}},
    ],
)
def test_render_accepts_dict_calls(call):
    for fmt in map(Format.named, ("hermes", "mistral_call_id", "qwen3_coder")):
        assert decode_calls(parse(fmt, ORDER_TOOLS, fmt.render([call]))) == [
            ("order", {"sku": "42"})
        ]


@pytest.mark.parametrize(
    "calls",
    [{"name": "f"}, ["f"], [{}], [{"name": "f", "arguments": "{"}], [{"name": "f", "kwargs": {}}]],
)
def test_render_rejects_invalid_calls(calls):
    with pytest.raises(RequestError, match="calls"):
        Format.named("hermes").render(calls)


@pytest.mark.parametrize(
    ("format_name", "expected"),
    [
        ("pythonic", '[f(a="x<", o={"k": [1.50, True, None]})]'),
        ("gemma4", '<|tool_call>call:f{a:<|"|>x<<|"|>,o:{k:[1.50,true,null]}}<tool_call|>'),
        (
            "minicpm5",
            '<function name="f"><param name="a"><![CDATA[x<]]></param>'
            '<param name="o">{"k": [1.50, true, null]}</param></function>',
        ),
    ],
)
def test_arguments_are_rendered_in_the_codec(format_name, expected):
    call = Call("1", "f", '{"a": "x<", "o": {"k": [1.50, true, null]}}')
    assert Format.named(format_name).render([call]) == expected


def test_text_block_depends_on_whether_calls_follow():
    fmt = Format.named("gpt_oss")
    assert fmt.render(text="Hi.") == "<|channel|>final<|message|>Hi."
    expected_prefix = "<|channel|>commentary<|message|>Hi.<|end|><|start|>assistant"
    assert fmt.render([ORDER_CALL], text="Hi.").startswith(expected_prefix)
