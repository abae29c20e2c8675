"""Times xgrammar with callwright's structural tags and its own, which vLLM and SGLang use.

PYTHONPATH=src "$(.ci/peers)" -m bench.schemas.tags
"""

import io
import statistics
import struct
import time

import xgrammar
from xgrammar.builtin_structural_tag import get_model_structural_tag

from bench.schemas.speed import build_uncached_tools
from callwright import Format, constrain
from tests.constraints.builders import build_call
from tests.reference import get_models_directory

XGRAMMAR_MODEL_NAMES = {"hermes": "qwen_3", "qwen3_coder": "qwen_3_coder", "glm47": "glm_4_7"}
TOOL_COUNT = 20
MAX_TOKEN_BYTES = 20
CONTENT = "Let me write the <b>page</b> now, and see how it goes. " * 3
ARGUMENT_VALUE = '<p>If a < b, then "go on" with the <i>table</i> of things.</p>\n' * 8


def load_qwen_vocabulary():
    """Read the list of tokens directly, because xgrammar's environment has no GGUF library."""
    data = (get_models_directory() / "ggml-vocab-qwen2.gguf").read_bytes()
    stream = io.BytesIO(data.partition(b"tokenizer.ggml.tokens")[2])
    *_, token_count = struct.unpack("<IIQ", stream.read(16))
    tokens = []
    for _ in range(token_count):
        (length,) = struct.unpack("<Q", stream.read(8))
        tokens.append(stream.read(length).decode())
    stop_id = tokens.index("<|im_end|>")
    return xgrammar.TokenizerInfo(tokens, xgrammar.VocabType.BYTE_LEVEL, stop_token_ids=[stop_id])


def measure_mask_seconds(compiled, token_ids, text):
    """Return the mean time to compute a mask over `text`, which is tokenized greedily."""
    matcher = xgrammar.GrammarMatcher(compiled)
    bitmask = xgrammar.allocate_token_bitmask(1, compiled.tokenizer_info.vocab_size)
    remaining = text.encode()
    durations = []
    while remaining:
        prefixes = (remaining[:length] for length in range(MAX_TOKEN_BYTES, 0, -1))
        token = next(prefix for prefix in prefixes if prefix in token_ids)
        start = time.process_time()
        matcher.fill_next_token_bitmask(bitmask)
        durations.append(time.process_time() - start)
        if not matcher.accept_token(token_ids[token]):
            raise SystemExit(f"The structural tag rejects {remaining[:40]}")
        remaining = remaining.removeprefix(token)
    return statistics.mean(durations)


def main():
    vocabulary = load_qwen_vocabulary()
    token_ids = {token: token_id for token_id, token in enumerate(vocabulary.decoded_vocab)}
    print("format      tag          first s  other tools s  mask ms")
    for name, xgrammar_name in XGRAMMAR_MODEL_NAMES.items():
        fmt = Format.named(name)
        for tag_source in ("callwright", "xgrammar"):
            compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1)
            compile_seconds = []
            for _ in range(2):
                tools = build_uncached_tools(TOOL_COUNT)
                if tag_source == "callwright":
                    tag = constrain(fmt, tools).structural_tag()
                else:
                    tag = get_model_structural_tag(xgrammar_name, tools, reasoning="auto")
                start = time.process_time()
                compiled = compiler.compile_structural_tag(tag)
                compile_seconds.append(time.process_time() - start)
            function = tools[0]["function"]
            (key,) = function["parameters"]["required"]
            output = fmt.render([build_call(function["name"], **{key: ARGUMENT_VALUE})], CONTENT)
            mask_ms = 1000 * measure_mask_seconds(compiled, token_ids, output)
            first, second = compile_seconds
            print(f"{name:12}{tag_source:12}{first:8.2f}{second:15.2f}{mask_ms:9.3f}", flush=True)


if __name__ == "__main__":
    main()
