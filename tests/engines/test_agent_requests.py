"""Coding agents' requests render through large models' templates, and their grammars compile."""

import functools
import json
import urllib.request

import pytest
from llguidance import LLMatcher

from callwright.decoding.generation import ModelConfig
from callwright.decoding.preprocessor import RequestPreprocessor
from tests import reference
from tests.engines.agent_requests import (
    BODIES,
    LATE_INSTRUCTION,
    TEMPLATE_NAMES,
    TOOL_RESULT,
    build_agent_request,
)

pytestmark = [
    pytest.mark.download,
    pytest.mark.parametrize("dialect", BODIES),
    pytest.mark.parametrize("name", TEMPLATE_NAMES),
]


@functools.cache
def create_preprocessor(name):
    return RequestPreprocessor(
        ModelConfig(name=name, template=reference.read_template(name), context=1 << 17)
    )


def test_request_renders_and_compiles_in_llguidance(name, dialect):
    preprocessed = create_preprocessor(name).preprocess_request(build_agent_request(dialect))
    text = preprocessed.prompt.text
    expected_order = ["You fix code.", "List it.", LATE_INSTRUCTION, "ls -l", TOOL_RESULT]
    assert sorted(expected_order, key=text.index) == expected_order
    assert all(tool.deferred != (tool.name in text) for tool in preprocessed.plan.request.tools)
    assert "billing" not in text
    assert LLMatcher.validate_grammar(preprocessed.constraint.lark()) == ""


@pytest.mark.extended
def test_grammar_compiles_in_llama_server(name, dialect, llama_url):
    grammar = (
        create_preprocessor(name).preprocess_request(build_agent_request(dialect)).constraint.gbnf()
    )
    body = json.dumps({"prompt": "Hello", "n_predict": 1, "grammar": grammar}).encode()
    with urllib.request.urlopen(llama_url + "/completion", body) as response:
        assert json.load(response)["tokens_predicted"] == 1
