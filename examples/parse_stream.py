"""Parses a model's output in chunks, and prints each event as soon as it is unambiguous."""

from callwright import Format, Parser, Turn

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": PARAMETERS}}]
OUTPUT = """Let me look.
<tool_call>
<function=forecast>
<parameter=city>
Paris
</parameter>
<parameter=days>
3
</parameter>
</function>
</tool_call>"""

parser = Parser(Format.named("qwen3_coder"), TOOLS)
events = []
for start in range(0, len(OUTPUT), 16):  # Any chunk size gives the same result.
    new_events = parser.feed(OUTPUT[start : start + 16])
    events += new_events
    if new_events:
        print(*new_events)

turn = Turn.from_events(events + parser.finish())
for call in turn.calls:
    print(call.name, call.arguments)
