"""Tokenization matches the `tokenizers` package, and text never becomes a special token."""

import random

import pytest

pytest.importorskip("llama_cpp")

from tokenizers import Tokenizer

from callwright import hub
from callwright.backends.embedded.models import prepare
from callwright.backends.embedded.native import llama
from callwright.backends.embedded.vocabulary import Vocabulary
from callwright.decoding.generation import ModelConfig
from tests.backends.embedded.inference import SMALL_MODEL, load_context
from tests.backends.embedded.tiny_models import START_TOKEN, write_llama_checkpoint
from tests.reference import get_models_directory

pytestmark = pytest.mark.llama_cpp

WHITESPACE = [" ", "  ", "\n", "\r\n", "\t"]
FRAGMENTS = [*WHITESPACE, "the", "thing", "It's", "12", "3.5", "é", "日本", "🙂", '{"']


def generate_texts():
    generator = random.Random(1)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randint(1, 12))) for _ in range(300)]


@pytest.mark.download
def test_small_model_tokenizes_as_its_checkpoint_does():
    path = prepare(SMALL_MODEL)
    reference = Tokenizer.from_file(str(hub.download_file(SMALL_MODEL, "tokenizer.json"))).compile()
    with load_context(path) as context:
        for text in [*generate_texts(), "a\x04\x00b"]:
            assert context.vocabulary.encode_prompt([text]) == reference.encode(text).ids


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_converted_tokenizer_matches_and_escapes_special_tokens(
    checkpoint_directory, sentencepiece
):
    write_llama_checkpoint(checkpoint_directory, sentencepiece)
    reference = Tokenizer.from_file(str(checkpoint_directory / "tokenizer.json")).compile()
    with load_context(prepare(checkpoint_directory)) as context:
        vocabulary = context.vocabulary
        for text in generate_texts():
            expected = reference.encode(f"{text}<|start|>{text}").ids
            assert vocabulary.encode_prompt([text, START_TOKEN, text]) == expected

        config: ModelConfig = context.get_model_config("m")
        assert {"<think>", "<|end|>"} <= config.special_tokens.keys()
        assert config.needs_bos == sentencepiece

        text = "a<think><|end|> <think>b"
        tokens = vocabulary.encode_prompt([text])
        assert set(tokens).isdisjoint(config.special_tokens.values())
        assert vocabulary.decode_tokens(tokens).decode() == (f" {text}" if sentencepiece else text)


@pytest.mark.download
@pytest.mark.parametrize("name", ["deepseek-coder", "qwen35"])
def test_real_vocabularies_encode_special_token_strings_and_long_runs_as_text(name):
    params = llama.llama_model_default_params()
    params.vocab_only = True
    path = get_models_directory() / f"ggml-vocab-{name}.gguf"
    model = llama.llama_model_load_from_file(bytes(path), params)
    try:
        vocabulary = Vocabulary(llama.llama_model_get_vocab(model), add_space_prefix=False)
        special_tokens = vocabulary.special_attributes.keys()
        text = vocabulary.decode_tokens(special_tokens) + b"a" * 60_000 + b" " * 5000
        tokens = vocabulary.encode_prompt([text.decode()])
        assert vocabulary.encode_text(text) == tokens  # llguidance calls this method directly.
    finally:
        llama.llama_model_free(model)
    assert vocabulary.decode_tokens(tokens) == text
    assert special_tokens.isdisjoint(tokens)
