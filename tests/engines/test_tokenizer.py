"""Finding special tokens and keeping them out of text, on real vocabularies through llama.cpp."""

import json

import pytest

from callwright.engines.api import ModelCard
from callwright.engines.llama_server import LlamaServerApi
from callwright.engines.tokenizer import RemoteTokenizer
from callwright.errors import SetupError
from tests import reference

llama_cpp = pytest.importorskip("llama_cpp")
pytestmark = [pytest.mark.download, pytest.mark.llama_cpp]


class MockTokenizeEndpoint:
    """An HttpClient for llama-server's /tokenize, which cannot start without model weights."""

    def __init__(self, name):
        path = reference.get_models_directory() / f"ggml-vocab-{name}.gguf"
        self.model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)

    def decode_tokens(self, token_ids):
        return self.model.detokenize(token_ids, special=True).decode(errors="replace")

    async def fetch_body(self, path, body=None):
        if path == "/props":
            return json.dumps({"bos_token": self.decode_tokens([self.model.token_bos()])}).encode()
        fields = json.loads(body)
        content = fields["content"]
        segments = [content] if isinstance(content, str) else content
        parse_special = fields.get("parse_special", True)
        tokens = self.model.tokenize(b"", add_bos=True) if fields.get("add_special") else []
        for segment in segments:
            if isinstance(segment, int):
                tokens.append(segment)
            else:
                tokens += self.model.tokenize(segment.encode(), False, parse_special)
        if fields.get("with_pieces"):
            tokens = [{"id": token, "piece": self.decode_tokens([token])} for token in tokens]
        return json.dumps({"tokens": tokens}).encode()


@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("phi-3", ["<|user|>", "<|end|>"]),  # These tokens strip the space after them.
        ("llama-spm", ["<s>", "</s>"]),
        pytest.param("gemma-4", ["<turn|>", '<|"|>', "<|tool_call>"], marks=pytest.mark.extended),
    ],
)
async def test_only_token_ids_become_special_tokens(name, markers):
    endpoint = MockTokenizeEndpoint(name)
    api = LlamaServerApi(endpoint, ModelCard("any", meta={"n_vocab": endpoint.model.n_vocab()}))
    with pytest.raises(SetupError, match="--tokenizer"):
        await api.fetch_model_config("a/directory")
    config = await api.fetch_model_config(None)
    assert config.needs_bos
    special_tokens = config.special_tokens
    assert set(markers) <= set(special_tokens)
    tokenizer = RemoteTokenizer(api.tokenize_text, special_tokens)
    assert await tokenizer.has_matching_special_tokens()

    marker_id = special_tokens[markers[0]]
    text = ' def f(x):\n\n    return x["a"] <= (b) </ 青岛 -->\t'
    expected_ids = await api.tokenize_text(text + markers[0] + text)
    assert await tokenizer.encode_prompt([text, marker_id, text]) == expected_ids

    text_with_markers = "a " + "".join(markers) + " b"
    token_ids = await tokenizer.encode_prompt([marker_id, text_with_markers])
    assert [id_ for id_ in token_ids if id_ in special_tokens.values()] == [marker_id]
    assert endpoint.decode_tokens(token_ids[1:]).strip() == text_with_markers
