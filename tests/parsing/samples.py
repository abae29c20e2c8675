"""Tools, formats and outputs that several test modules share."""

from callwright import Call, Format
from tests.parsing.helpers import build_tool

HERMES = Format.named("hermes")
QWEN3_CODER = Format.named("qwen3_coder")

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
NULL = {"type": "null"}
TOOLS = [build_tool("f", a=STRING, n=INTEGER, o={"type": "object"})]
VALID_CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'

ORDER_SCHEMA = {
    "type": "object",
    "properties": {"count": {"type": "integer", "maximum": 5}, "sku": STRING},
    "required": ["sku"],
}
ORDER = {"type": "function", "function": {"name": "order", "parameters": ORDER_SCHEMA}}
ORDER_TOOLS = [ORDER, {"name": "cancel"}]
ORDER_CALL = Call("abcdefgh1", "order", '{"sku": "42"}')


def build_glm_call(**raw_values):
    """Return a `glm47` call to the tool `f`, with each value inserted verbatim."""
    arguments = [
        f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
        for key, value in raw_values.items()
    ]
    return "<tool_call>f" + "".join(arguments) + "</tool_call>"
