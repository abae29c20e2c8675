"""Measures the CPU time to print a Lark grammar and to compile it, by the number of tools.

python -m bench.schemas.speed
"""

import itertools
import statistics
import time

from callwright.constraints import constrain
from callwright.formats import Format
from tests.constraints.builders import INTEGER, STRING, build_object, build_tool
from tests.constraints.matchers import LlguidanceMatcher

_tool_numbers = itertools.count()


def build_uncached_tools(tool_count):
    """Return tools whose schemas differ from those of all earlier calls."""
    tools = []
    for number in itertools.islice(_tool_numbers, tool_count):
        properties = {f"a{number}": STRING, "b": INTEGER, "c": {"enum": ["x", number]}}
        tools.append(build_tool(f"tool_{number}", build_object([f"a{number}"], **properties)))
    return tools


def measure_milliseconds(fmt, tool_count):
    """Return the times to print the grammar uncached, to print it cached, and to compile it."""
    tools = build_uncached_tools(tool_count)
    timestamps = [time.process_time()]
    for _ in range(2):
        grammar = constrain(fmt, tools, "auto").lark()
        timestamps.append(time.process_time())
    LlguidanceMatcher(grammar)
    timestamps.append(time.process_time())
    return [1000 * (end - start) for start, end in itertools.pairwise(timestamps)]


if __name__ == "__main__":
    print("format       tools   new ms  cached ms  llguidance ms")
    for name, tool_count in itertools.product(("hermes", "qwen3_coder"), (1, 20, 128, 1024)):
        runs = [measure_milliseconds(Format.named(name), tool_count) for _ in range(3)]
        medians = (f"{statistics.median(column):10.1f}" for column in zip(*runs, strict=True))
        print(f"{name:12}{tool_count:5}", *medians)
