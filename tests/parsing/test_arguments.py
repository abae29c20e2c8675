"""Non-canonical markup and literals that the argument readers accept."""
# ruff: noqa: E501

import ast
import json
import warnings

import pytest

from callwright import Format, Limits
from tests.parsing.helpers import decode_calls, parse_all_chunkings
from tests.parsing.samples import TOOLS, VALID_CALL


@pytest.mark.parametrize(
    ("format_name", "output", "arguments"),
    [
        ("hermes", '<tool_call>{"name":"f","arguments":"{\\"n\\": 1}"}</tool_call>', {"n": 1}),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', {}),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "1\n2"}}</tool_call>', {"a": "1\n2"}),
        ("hermes", VALID_CALL.replace("\n", "\r\n"), {"n": 1}),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>x</parameter></function></tool_call>", {"a": "x"}),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\nx</parameter>\n</function>\n</tool_call>", {"a": "x"}),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\nSo </parameter><parameter=n> is.\n</parameter>\n</function>\n</tool_call>", {"a": "So </parameter><parameter=n> is."}),
        ("kimi_k2", '<|tool_calls_section_begin|>\n<|tool_call_begin|> functions.f:0 <|tool_call_argument_begin|> {"n": 1} <|tool_call_end|>', {"n": 1}),
        ("mistral", '[TOOL_CALLS]f{"n": 1}', {"n": 1}),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abcdefgh1"}]', {"n": 1}),
        ("xlam", '```json\n[{"name": "f", "arguments": {"n": 1}}]\n```', {"n": 1}),
        ("internlm", '<|action_start|><|plugin|>\n{"name": "f", "parameters": {"n": 1}}<|action_end|>', {"n": 1}),
        ("pythonic", "<|python_start|>[f(a='''x'y''', n=1)]<|python_end|>", {"a": "x'y", "n": 1}),
        ("pythonic", r"[f(a='\x41\101\U0001F989\d')]", {"a": "AA🦉\\d"}),
        ("lfm2", "<|tool_call_start|>[f(a='it's')]<|tool_call_end|>", {"a": "it's"}),
        ("lfm2", '<|tool_call_start|>[{"name": "f", "arguments": {"n": 1}}]<|tool_call_end|>', {"n": 1}),
        ("olmo3", "<function_calls>\nf(a=null)\n</function_calls>", {"a": None}),
        ("xing4_0", VALID_CALL, {"n": 1}),
        ("deepseek_v32", '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n{"n": 1}\n</｜DSML｜invoke>\n</｜DSML｜function_calls>', {"n": 1}),
        ("k2_horizon", "<ifm|tool_calls><ifm|tool_call>f\n<ifm|arg_key>n</ifm|arg_key>\n<ifm|arg_type>string</ifm|arg_type>\n<ifm|arg_value>1</ifm|arg_value></ifm|tool_call></ifm|tool_calls>", {"n": "1"}),
        ("beam", ' to=f<|channel|>analysis <|constrain|>xml<|message|><rfl:parameter name="n">\n1\n</rfl:parameter>', {"n": 1}),
        ("muse", ' to=self<|message|>Hm.<|start|>assistant to=f<|message|><atem:function_calls><atem:invoke name="f"></atem:invoke></atem:function_calls><|eot|>', {}),
        ("qwen3_coder", "<function=f>\n</function>\n</tool_call>", {}),
        ("minimax_m2", "<minimax:tool_call><invoke name='f'><parameter name='n'>1</parameter></invoke></minimax:tool_call>", {"n": 1}),
        ("minimax_m2", "<minimax:tool_call><invoke name=f><parameter name=n>1</parameter></invoke></minimax:tool_call>", {"n": 1}),
        ("kimi_k2", "<|tool_calls_section_begin|><|tool_call_begin|>functions.f<|tool_call_argument_begin|><|tool_call_end|><|tool_calls_section_end|>", {}),
        ("deepseek_v4", '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="f"/>\n</｜DSML｜tool_calls>', {}),
        ("mistral", "[TOOL_CALLS] f[ARGS]{}", {}),
        ("gpt_oss", " to=functions.f<|message|>{}", {}),
        ("gpt_oss", "<|channel|>commentary to=functions.f<|channel|>commentary json<|message|>{}", {}),
        ("lfm2", "<|tool_call_start|>f(-A=0x10, $ref=r'\\n\\'')<|tool_call_end|>", {"-A": 16, "$ref": r"\n\'"}),
    ],
)  # fmt: skip
def test_non_canonical_markup_is_accepted(format_name, output, arguments):
    turn = parse_all_chunkings(Format.named(format_name), TOOLS, output)
    assert (decode_calls(turn), turn.text, turn.malformed) == ([("f", arguments)], "", [])


@pytest.mark.parametrize(
    "literal",
    [
        r"'a\/b'",
        r'["a long enough list", "a\/b"]',
        r"'\N{BULLET}\N{latin small letter e with acute}\\N{BULLET}'",
        r"r'\N{BULLET}\/'",
        r'"\a\b\f\v\0\777\xe9\u00e9\U0000d800"',
        r'"\n\q"',
        "'one \\\nline'",
    ],
)
def test_python_strings_match_literal_eval(literal):
    with warnings.catch_warnings(action="ignore"):  # Python warns about unknown escapes.
        value = ast.literal_eval(literal)
    turn = parse_all_chunkings(Format.named("pythonic"), TOOLS, f"[f(a={literal})]")
    assert json.loads(turn.calls[0].arguments.encode()) == {"a": value}


@pytest.mark.parametrize(("depth", "is_malformed"), [(4, False), (5, True)])
def test_depth_limit_applies_to_nesting_and_not_to_container_count(depth, is_malformed):
    deepest = "[" * (depth - 1) + "]" * (depth - 1)
    literal = "[" + '{"k": 1}, ' * 10 + deepest + "]"
    turn = parse_all_chunkings("pythonic", TOOLS, f"[f(o={literal})]", limits=Limits(depth=4))
    assert bool(turn.malformed) is is_malformed
    assert decode_calls(turn) == ([] if is_malformed else [("f", {"o": json.loads(literal)})])
