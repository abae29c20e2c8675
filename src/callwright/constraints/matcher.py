"""Compiles a Lark grammar into an llguidance matcher."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from callwright.errors import RequestError

# A parser row must have capacity for one alternative for each tool that a request may declare.
_PARSER_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)


def create_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Raises RequestError if `grammar` does not compile."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
    if matcher.is_error():
        raise RequestError(
            f"The grammar does not compile: {get_matcher_error(matcher)}", param="tools"
        )
    return matcher


def get_matcher_error(matcher: LLMatcher) -> str:
    """Return the first line of the matcher's error message."""
    return matcher.get_error().partition("\n")[0]
