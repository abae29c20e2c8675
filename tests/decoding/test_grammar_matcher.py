"""GrammarMatcher, with llguidance's built-in byte tokenizer and no model."""

import pytest

pytest.importorskip("numpy")

from llguidance import LLTokenizer

from callwright.decoding.grammar_matcher import GrammarMatcher
from callwright.errors import RequestError

pytestmark = pytest.mark.llama_cpp

TOKENIZER = LLTokenizer("byte")
GRAMMAR = 'start: "[" ("red" | "green") "]"'


def create_matcher(relaxed_grammar=None):
    return GrammarMatcher(TOKENIZER, GRAMMAR, [TOKENIZER.eos_token], relaxed_grammar)


def test_mask_allows_only_the_grammar_and_a_copy_is_independent():
    matcher = create_matcher()
    assert matcher.consume_sampled_token(ord("["))
    assert not matcher.consume_sampled_token(ord("x"))
    duplicate = matcher.copy_state()
    assert all(map(duplicate.consume_sampled_token, b"red]"))
    assert duplicate.is_terminated()
    assert not matcher.is_terminated()
    assert matcher.compute_token_mask().nonzero()[0].tolist() == list(b"gr")


def test_relaxed_grammar_identifies_the_forced_tokens_of_a_value():
    matcher = create_matcher('start: "[" /[a-z]+/ "]"')
    assert matcher.consume_forced_tokens(list(b"[")) == []
    assert matcher.consume_sampled_token(ord("r"))
    assert matcher.consume_forced_tokens(list(b"ed]")) == [0, 1, 2]


def test_only_the_main_grammar_must_compile():
    assert create_matcher("start: undefined_rule").copy_relaxed_matcher() is None
    with pytest.raises(RequestError):
        GrammarMatcher(TOKENIZER, "start: undefined_rule", [])
