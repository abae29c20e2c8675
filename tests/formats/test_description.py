"""The members of `Format`, and the catalog behind `Format.named`."""

import json

import pytest

from callwright import Format, FormatError
from callwright.formats.catalog import ALIASES, FORMATS
from tests import reference
from tests.parsing.samples import HERMES


@pytest.mark.download
def test_from_template_accepts_a_tokenizer_config():
    config = json.dumps({"chat_template": reference.read_template("Qwen3-Coder")})
    assert Format.from_template(config).name == "qwen3_coder"


def test_alias_resolves_to_the_same_format():
    assert Format.named("qwen25") is Format.named("hermes")
    assert set(ALIASES.values()) <= set(FORMATS)
    assert set(ALIASES).isdisjoint(FORMATS)


def test_unknown_name_is_rejected_with_a_suggestion():
    with pytest.raises(FormatError, match="Did you mean 'hermes'"):
        Format.named("hermez")


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("assistant\n<think>\n", True), ("<think>\n</think>\n", False), ("", False)],
)
def test_opens_reasoning_tests_the_end_of_the_prompt(prompt, expected):
    assert HERMES.opens_reasoning(prompt) is expected


def test_only_markers_in_the_markup_are_special_tokens():
    added_tokens = ["<think>", "<|im_end|>", "\n", "name", "</tool_call>"]
    assert HERMES.select_special_tokens(added_tokens) == ["</tool_call>", "<think>"]
