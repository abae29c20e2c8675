"""The real grammar engines behind one interface, with a vocabulary of bytes and special tokens.

This module has no top-level import of callwright, so that the environment with xgrammar can run it
as a script. It then reads test specifications as JSON from stdin, and writes their results.
"""

import ctypes
import functools
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

EOS_TOKEN = 256  # lower ids are bytes, and higher ids are special tokens
MAX_SAMPLE_LENGTH = 900


class GrammarEngineError(Exception):
    """The engine rejects the grammar, or fails while matching it."""


class _ByteVocabulary:
    eos_token_id = EOS_TOKEN
    bos_token_id = None

    def __init__(self, special_tokens):
        # llguidance reserves the byte 0xff as the prefix of special tokens.
        self.tokens = [bytes([byte]) for byte in range(255)] + [b""]
        self.tokens += [b"\xff" + text.encode() for text in ("<end>", *special_tokens)]

    def __call__(self, text):
        return list(text)


@functools.cache
def _create_llguidance_tokenizer(special_tokens):
    import llguidance

    wrapper = llguidance.TokenizerWrapper(_ByteVocabulary(special_tokens))
    return llguidance.LLTokenizer(wrapper, slices=[])


class LlguidanceMatcher:
    def __init__(self, grammar, special_tokens=(), tokenizer=None):
        from llguidance import LLMatcher

        tokenizer = tokenizer or _create_llguidance_tokenizer(special_tokens)
        self._initial_matcher = LLMatcher(tokenizer, grammar, log_level=0)
        if self._initial_matcher.is_error():
            raise GrammarEngineError(self._initial_matcher.get_error()[:400])

    def reset_state(self):
        self.native_matcher = self._initial_matcher.deep_copy()

    def accept_token(self, token):
        return self.native_matcher.try_consume_tokens([token]) == 1

    def list_allowed_tokens(self):
        bias = self.native_matcher.compute_logit_bias()
        if self.native_matcher.is_error():
            raise GrammarEngineError(self.native_matcher.get_error()[:400])
        return [token for token, value in enumerate(bias) if value]

    def can_end(self):
        return self.native_matcher.is_accepting()


def load_vocabulary(path):
    from callwright.backends.embedded.native import llama  # This import silences llama.cpp's log.

    params = llama.llama_model_default_params()
    params.vocab_only = True
    model = llama.llama_model_load_from_file(str(path).encode(), params)
    return llama.llama_model_get_vocab(model)


@functools.cache
def _create_llama_vocabulary(special_tokens):
    import gguf

    byte_tokens = [f"<0x{byte:02X}>" for byte in range(EOS_TOKEN)]
    token_types = [gguf.TokenType.BYTE] * EOS_TOKEN + [gguf.TokenType.CONTROL]
    token_types += [gguf.TokenType.USER_DEFINED] * len(special_tokens)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "bytes.gguf")
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*byte_tokens, "<end>", *special_tokens])
        writer.add_token_types(token_types)
        writer.add_bos_token_id(EOS_TOKEN)
        writer.add_eos_token_id(EOS_TOKEN)
        writer.add_unk_token_id(EOS_TOKEN)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return load_vocabulary(path)


class LlamaCppMatcher:
    _initial_sampler = None
    _sampler = None

    def __init__(self, grammar, special_tokens=(), vocabulary=None):
        import llama_cpp

        self._llama = llama_cpp
        vocabulary = vocabulary or _create_llama_vocabulary(special_tokens)
        self._vocabulary_size = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self._eos_token = llama_cpp.llama_vocab_eos(vocabulary)
        # llama.cpp treats some tokens as the end of a turn because of their text alone.
        self._is_end_token = functools.partial(llama_cpp.llama_vocab_is_eog, vocabulary)
        sampler = llama_cpp.llama_sampler_init_grammar(vocabulary, grammar.encode(), b"root")
        if not sampler:
            raise GrammarEngineError("llama.cpp cannot parse the grammar")
        self._initial_sampler = sampler

    def __del__(self):
        for sampler in filter(None, (self._initial_sampler, self._sampler)):
            self._llama.llama_sampler_free(sampler)

    def reset_state(self):
        if self._sampler:
            self._llama.llama_sampler_free(self._sampler)
        self._sampler = self._llama.llama_sampler_clone(self._initial_sampler)
        self._has_ended = False

    def _filter_allowed_tokens(self, tokens):
        import numpy as np

        data = np.zeros(len(tokens), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
        data["id"] = tokens
        pointer = data.ctypes.data_as(self._llama.llama_token_data_p)
        array = self._llama.llama_token_data_array(pointer, len(tokens), -1, False)
        self._llama.llama_sampler_apply(self._sampler, ctypes.byref(array))
        return data["id"][data["logit"] == 0].tolist()

    def accept_token(self, token):
        if self._has_ended or not self._filter_allowed_tokens([token]):
            return False
        self._llama.llama_sampler_accept(self._sampler, token)
        self._has_ended = self._is_end_token(token)
        return True

    def list_allowed_tokens(self):
        if self._has_ended:
            return [EOS_TOKEN]
        tokens = self._filter_allowed_tokens(range(self._vocabulary_size))
        return [token for token in tokens if token <= EOS_TOKEN or not self._is_end_token(token)]

    def can_end(self):
        return bool(self._filter_allowed_tokens([self._eos_token]))


class XgrammarMatcher:
    """Takes GBNF as a string, or a structural tag as a dict. It has no special tokens."""

    def __init__(self, grammar, special_tokens=()):
        import xgrammar

        tokens = [*(bytes([byte]) for byte in range(EOS_TOKEN)), b"<end>"]
        tokenizer_info = xgrammar.TokenizerInfo(tokens, stop_token_ids=[EOS_TOKEN])
        compiler = xgrammar.GrammarCompiler(tokenizer_info, max_threads=1, cache_enabled=False)
        try:
            if isinstance(grammar, dict):
                compiled = compiler.compile_structural_tag(grammar)
            else:
                compiled = compiler.compile_grammar(grammar)
        except RuntimeError as error:
            raise GrammarEngineError(str(error)[:400]) from None
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._bitmask = xgrammar.allocate_token_bitmask(1, EOS_TOKEN + 1)
        self.reset_state = self._matcher.reset
        self.accept_token = self._matcher.accept_token
        self.can_end = self._matcher.is_completed

    def list_allowed_tokens(self):
        self._matcher.fill_next_token_bitmask(self._bitmask)
        words = self._bitmask[0].tolist()
        return [token for token in range(EOS_TOKEN + 1) if (words[token // 32] >> token % 32) & 1]


MATCHER_CLASSES = {"lark": LlguidanceMatcher, "gbnf": LlamaCppMatcher}


def create_matcher(constraint, language="lark"):
    """Compile the grammar of `constraint` in the engine for `language`."""
    grammar = constraint.lark() if language == "lark" else constraint.gbnf()
    return MATCHER_CLASSES[language](grammar)


def accepts_prefix(matcher, tokens):
    """Whether an output can start with `tokens`. The matcher is left in the state after them."""
    matcher.reset_state()
    return all(map(matcher.accept_token, tokens))


def accepts_tokens(matcher, tokens):
    return accepts_prefix(matcher, tokens) and matcher.can_end()


def accepts_text(matcher, text):
    return accepts_tokens(matcher, text.encode())


def sample_output(matcher, fragments, rng):
    """Return random tokens that the grammar accepts, or None if they exceed MAX_SAMPLE_LENGTH.

    Most tokens come from `fragments`, which is a list of token sequences.
    """
    matcher.reset_state()
    output = []
    while len(output) < MAX_SAMPLE_LENGTH:
        if matcher.can_end() and rng.random() < 0.12:
            return output
        allowed = set(matcher.list_allowed_tokens())
        if not allowed:
            raise GrammarEngineError(f"no token is allowed after {output}")
        if allowed == {EOS_TOKEN}:
            return output
        candidates = [fragment for fragment in fragments if fragment[0] in allowed]
        if not candidates or rng.random() < 0.15:
            # Random non-ASCII bytes are rarely valid UTF-8, which not every engine checks.
            tokens = sorted(allowed - {EOS_TOKEN})
            preferred = [token for token in tokens if not 127 < token < EOS_TOKEN]
            candidates = [[token] for token in preferred or tokens]
        for token in rng.choice(candidates):
            if not matcher.accept_token(token):
                break
            output.append(token)
    return None


def run_specification(matcher_class, specification):
    """Return which of the specification's inputs its grammar accepts, and random outputs.

    The result's candidates are those of the specification that the grammar accepts.
    """
    special_tokens = tuple(specification.get("special_tokens", ()))
    matcher = matcher_class(specification["grammar"], special_tokens)
    rng = random.Random(specification.get("seed"))
    samples = [
        sample_output(matcher, specification["fragments"], rng)
        for _ in range(specification.get("sample_count", 0))
    ]
    candidates = specification.get("candidates", ())
    return {
        "accepted": [accepts_tokens(matcher, tokens) for tokens in specification["inputs"]],
        "candidates": [tokens for tokens in candidates if accepts_tokens(matcher, tokens)],
        "samples": [tokens for tokens in samples if tokens is not None],
    }


def run_in_xgrammar(python, specifications):
    """Call `run_specification` for each specification in `python`, which has xgrammar."""
    command = [python, "-I", __file__]
    request = json.dumps(specifications).encode()
    process = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout)


def _run_xgrammar_specification(specification):
    try:
        return run_specification(XgrammarMatcher, specification)
    except GrammarEngineError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    json.dump(list(map(_run_xgrammar_specification, json.load(sys.stdin))), sys.stdout)
