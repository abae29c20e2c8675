"""Validates each request on stdin with its engine's classes. The peers' Python runs this."""

import json
import sys

import xgrammar
from sglang.api.v1.api_types import GenerateRequest
from sglang.srt.entrypoints.api_contract import generate_contract_error
from sglang.srt.entrypoints.openai.protocol import TokenizeRequest
from sglang.srt.sampling.sampling_params import SamplingParams
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.tokenize.protocol import TokenizeCompletionRequest
from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar

BYTE_TOKENIZER = xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)], stop_token_ids=[0])
COMPILER = xgrammar.GrammarCompiler(BYTE_TOKENIZER, max_threads=1)


def require_known_fields(request):
    """Both servers ignore fields that they do not know, so a misspelling would pass."""
    assert not request.model_extra, f"unknown fields: {request.model_extra}"
    return request


def validate_vllm_body(body):
    """Return the structural tag, if there is one."""
    request = require_known_fields(CompletionRequest(**body))
    require_known_fields(request.stream_options)
    sampling = request.to_sampling_params(request.max_tokens)
    if not sampling.structured_outputs:
        return None
    validate_xgrammar_grammar(sampling)
    return sampling.structured_outputs.structural_tag


def validate_sglang_body(body):
    """Return the structural tag, if there is one."""
    error = generate_contract_error(body)
    assert not error, error
    assert set(body) <= set(GenerateRequest.__struct_fields__), "unknown fields"
    sampling = SamplingParams(**body["sampling_params"])
    sampling.normalize(None)
    sampling.verify(1 << 18)
    return sampling.structural_tag


BODY_VALIDATORS = {"vllm": validate_vllm_body, "sglang": validate_sglang_body}
TOKENIZE_CLASSES = {"vllm": TokenizeCompletionRequest, "sglang": TokenizeRequest}


def validate_request(engine_name, path, body):
    """Return "constrained", "unconstrained", or the engine's error."""
    try:
        if path == "/tokenize":
            require_known_fields(TOKENIZE_CLASSES[engine_name](**body))
            return "unconstrained"
        tag = BODY_VALIDATORS[engine_name](body)
        if tag:
            COMPILER.compile_structural_tag(tag)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "constrained" if tag else "unconstrained"


print("\n" + json.dumps([validate_request(*request) for request in json.load(sys.stdin)]))
