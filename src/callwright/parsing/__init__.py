"""Parse model output into events. The result does not depend on how the output is chunked.

`parser` is the entry point. `turn` reads the states of a turn, `calls` one section of calls, and
`*_arguments` the arguments of one call. All readers are generators over one `buffer.ParserBuffer`.
"""

from callwright.parsing.arguments_repair import ArgumentsRepairer
from callwright.parsing.parser import Parser, parse

__all__ = ["ArgumentsRepairer", "Parser", "parse"]
