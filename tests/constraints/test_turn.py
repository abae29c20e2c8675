"""In every format and policy, rendered turns are accepted and accepted turns are compliant."""

import functools
import os
import warnings

import pytest
from msgspec.structs import replace

from callwright.formats.catalog import FORMATS
from callwright.formats.description import THINK_BLOCK, Format
from tests.constraints.matchers import (
    MATCHER_CLASSES,
    LlamaCppMatcher,
    LlguidanceMatcher,
    accepts_tokens,
    load_vocabulary,
    run_in_xgrammar,
    run_specification,
)
from tests.constraints.policy_cases import build_policy_cases, build_vocabulary
from tests.reference import get_models_directory, read_template

# llama.cpp is slow to call from Python, so only the extended run tests the other formats in it.
DEFAULT_LLAMA_CPP_FORMATS = ["hermes", "qwen3_coder", "pythonic", "gemma4"]


def verify_format(fmt, language, sample_count, damaged_count=4):
    for has_special_tokens in (False, True):
        vocabulary = build_vocabulary(fmt) if has_special_tokens else {}
        for case in build_policy_cases(fmt, has_special_tokens):
            grammar = getattr(case.build_constraint(), language)(vocabulary)
            specification = case.build_specification(
                grammar, vocabulary, sample_count, damaged_count
            )
            result = run_specification(MATCHER_CLASSES[language], specification)
            case.verify_result(result, vocabulary)


@pytest.mark.parametrize(
    ("sample_count", "damaged_count"), [(1, 4), pytest.param(4, None, marks=pytest.mark.extended)]
)
@pytest.mark.parametrize("name", FORMATS)
def test_format_in_llguidance(name, sample_count, damaged_count):
    verify_format(FORMATS[name], "lark", sample_count, damaged_count)


@pytest.mark.parametrize(
    ("name", "left", "right"), [("qwen3_coder", "[[", "]]"), ("glm47", "⟦", "⟧")]
)
def test_tags_with_other_brackets(name, left, right):
    fmt = FORMATS[name].map_markup(lambda markup: markup.replace("<", left).replace(">", right))
    verify_format(fmt, "lark", sample_count=2)


@pytest.mark.download
def test_detected_format_without_tags_around_content():
    fmt = Format.from_template(read_template("meetkai-functionary-medium-v3.2"))
    verify_format(replace(fmt, reasoning=(THINK_BLOCK,)), "lark", sample_count=0)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in DEFAULT_LLAMA_CPP_FORMATS else pytest.mark.extended)
        for name in FORMATS
    ],
)
def test_format_in_llama_cpp(name):
    verify_format(FORMATS[name], "gbnf", sample_count=1, damaged_count=12)


@pytest.mark.extended
@pytest.mark.parametrize("language", ["gbnf", "structural_tag"])
def test_all_formats_in_xgrammar(language):
    cases = [case for fmt in FORMATS.values() for case in build_policy_cases(fmt, False)]
    specifications = []
    for case in cases:
        grammar = getattr(case.build_constraint(), language)()
        specifications.append(case.build_specification(grammar, {}, sample_count=1))
    results = run_in_xgrammar(os.environ["CALLWRIGHT_PEERS_PYTHON"], specifications)
    for case, result in zip(cases, results, strict=True):
        assert "error" not in result, case.fmt.name
        case.verify_result(result, {})


@functools.cache
def load_tokenizer(model):
    from llguidance.llamacpp import lltokenizer_from_vocab

    vocabulary = load_vocabulary(get_models_directory() / f"ggml-vocab-{model}.gguf")
    # llguidance calls a deprecated function of llama.cpp for each token.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return vocabulary, lltokenizer_from_vocab(vocabulary)


@pytest.mark.download
@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("model", "name", "quote_token"),
    [
        ("qwen35", "hermes", None),
        ("qwen35", "qwen3_coder", None),
        pytest.param("gemma-4", "gemma4", '<|"|>', marks=pytest.mark.extended),  # slow to load
    ],
)
def test_real_vocabulary(model, name, quote_token):
    """A real token can span two lexemes, and a tag can be one token or several."""
    llama_vocabulary, tokenizer = load_tokenizer(model)
    special_ids = filter(tokenizer.is_special_token, range(tokenizer.vocab_size))
    vocabulary = {tokenizer.decode_str([token]): token for token in special_ids}
    assert quote_token is None or quote_token in vocabulary
    for case in build_policy_cases(FORMATS[name], has_special_tokens=quote_token is not None):
        constraint = case.build_constraint()
        lark = LlguidanceMatcher(constraint.lark(vocabulary), tokenizer=tokenizer)
        gbnf = LlamaCppMatcher(constraint.gbnf(vocabulary), vocabulary=llama_vocabulary)
        for text in case.accepted + case.rejected:
            tokens = tokenizer.tokenize_str(text, parse_special=True)
            assert accepts_tokens(lark, tokens) == (text in case.accepted), text
            assert accepts_tokens(gbnf, tokens) == (text in case.accepted), text
        lark.reset_state()
        for token in tokenizer.tokenize_str(case.accepted[0], parse_special=True):
            assert lark.native_matcher.compute_logit_bias()[token]
            assert lark.accept_token(token)
        assert lark.native_matcher.compute_logit_bias()[tokenizer.eos_token]
