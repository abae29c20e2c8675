"""Validate a custom tool's input against its regex or Lark grammar, with llguidance.

llguidance is imported inside functions because most requests do not need it.
"""

import functools
import json
import random
import time
from typing import TYPE_CHECKING

from callwright.conversation import CustomInput
from callwright.limits import DEFAULT_LIMITS, MIB, Limits
from callwright.schema.validation import SchemaError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SAMPLE_COUNT = 8
_MAX_SAMPLE_BYTES = 2000
_SAMPLING_TIMEOUT_SECONDS = 0.1
# The deadline is checked after each chunk, because an ambiguous grammar takes cubic time.
_CHUNK_BYTES = 16


class _ByteVocabulary:
    """A tokenizer with one token for each byte, in the form that `TokenizerWrapper` expects."""

    tokens = (*(bytes([byte]) for byte in range(255)), b"\xff<end>")
    eos_token_id = 255
    bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@functools.cache
def get_byte_tokenizer() -> "LLTokenizer":
    """Return an llguidance tokenizer whose token ids are byte values."""
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_ByteVocabulary()), slices=[])


def is_cheap_to_compile(lark: str) -> bool:
    """Return whether `lark` compiles with a small fraction of llguidance's default lexer fuel."""
    from llguidance import LLMatcher, LLParserLimits

    parser_limits = LLParserLimits(initial_lexer_fuel=30_000)
    return not LLMatcher(get_byte_tokenizer(), lark, log_level=0, limits=parser_limits).is_error()


def build_custom_lark(custom: CustomInput) -> str:
    """Return the grammar of `custom` in Lark syntax, converting it if it is a regex."""
    from llguidance import regex_to_lark

    if custom.syntax == "regex":
        return f"start: /{regex_to_lark(custom.definition, '')}/"
    return custom.definition


def check_custom_grammar(custom: CustomInput) -> int:
    """Compile the grammar of `custom`, and return its cost toward `limits.pattern_bytes`.

    Raises SchemaError if the grammar does not compile.
    """
    if custom.syntax == "text":
        return 0
    _compile_matcher(custom)
    return MIB + 64 * len(custom.definition)


def find_custom_input_error(
    custom: CustomInput, text: str, limits: Limits = DEFAULT_LIMITS
) -> str | None:
    """Return the validation error for the input `text`, or None if all of it matches `custom`."""
    if custom.syntax == "text":
        return None
    matcher = _compile_matcher(custom).deep_copy()
    grammar_name = f"its {custom.syntax} grammar"
    data = text.encode(errors="replace")
    end_time = time.thread_time() + limits.check_seconds
    for offset in range(0, len(data), _CHUNK_BYTES):
        if time.thread_time() > end_time:
            return f"matching the input against {grammar_name} exceeds the limit check_seconds"
        chunk = list(data[offset : offset + _CHUNK_BYTES])
        matched_count = matcher.try_consume_tokens(chunk)
        if matcher.is_error():
            return f"matching the input against {grammar_name} exceeds a limit of llguidance"
        if matched_count < len(chunk):
            return f"the input does not match {grammar_name} at byte {offset + matched_count}"
    if not matcher.is_accepting():
        return f"the input ends before {grammar_name} is complete"
    return None


def can_stop_before_tag(custom: CustomInput, end_tag: str) -> bool:
    """Return whether llguidance ends the grammar of `custom` at an end tag that follows the input.

    A grammar that ends in `/(.|\\n)+/`, for example, consumes the end tag as part of the input.
    The result is determined by testing random sample inputs.
    """
    from llguidance import LLMatcher

    lark = f"start: input {json.dumps(end_tag)}\ninput: %lark {{\n{build_custom_lark(custom)}\n}}"
    tagged_matcher = LLMatcher(get_byte_tokenizer(), lark, log_level=0)
    end_time = time.thread_time() + _SAMPLING_TIMEOUT_SECONDS
    has_sample = False
    for seed in range(_SAMPLE_COUNT):
        sample = _generate_sample(custom, seed, end_time)
        if sample is None:
            continue
        has_sample = True
        matcher = tagged_matcher.deep_copy()
        token_ids = [*sample, *end_tag.encode()]
        if matcher.try_consume_tokens(token_ids) < len(token_ids) or not matcher.is_accepting():
            return False
    return has_sample


@functools.lru_cache(maxsize=64)
def _compile_matcher(custom: CustomInput) -> "LLMatcher":
    """Return a shared matcher in its initial state, which callers must copy before use."""
    from llguidance import LLMatcher, LLParserLimits

    grammar = LLMatcher.grammar_from_lark(build_custom_lark(custom))
    parser_limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(get_byte_tokenizer(), grammar, log_level=0, limits=parser_limits)
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:300]
        raise SchemaError(f"the {custom.syntax} grammar does not compile ({cause})")
    return matcher


def _generate_sample(custom: CustomInput, seed: int, end_time: float) -> list[int] | None:
    """Return the bytes of a random non-empty input, or None if none is found within the limits."""
    matcher = _compile_matcher(custom).deep_copy()
    generator = random.Random(seed)
    sample: list[int] = []
    while not (sample and matcher.is_accepting()):
        mask = matcher.compute_logit_bias()
        allowed_bytes = [byte for byte in range(_ByteVocabulary.eos_token_id) if mask[byte]]
        if not allowed_bytes or len(sample) > _MAX_SAMPLE_BYTES or time.thread_time() > end_time:
            return None
        ascii_bytes = [byte for byte in allowed_bytes if byte < 128]
        sample.append(generator.choice(ascii_bytes or allowed_bytes))
        matcher.consume_token(sample[-1])
    return sample
