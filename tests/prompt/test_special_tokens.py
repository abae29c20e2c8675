"""Client text never becomes a special token."""

import pytest

from callwright.prompt.special_tokens import SpecialTokens
from tests.prompt.conversations import (
    build_message,
    build_minimal_template,
    build_request,
    create_minimal_renderer,
)


def render_user_text(text, content_filter=""):
    return create_minimal_renderer(content_filter).render_prompt(
        build_request(build_message("user", text), tools=[])
    )


def test_only_template_text_becomes_token_ids():
    prompt = render_user_text("a < b <|end|> [1] 2>1")
    assert prompt.segments == [1, "user\na < b <|end|> [1] 2>1", 2, 1, "assistant\n"]


@pytest.mark.parametrize(
    "content_filter",
    [
        "| upper",
        "| lower",
        "| trim",
        "| tojson",
        "| tojson(ensure_ascii=true)",
        "| pprint",
        "| replace('/no_think', '')",
        "| replace(' ', '')",
        "| list | join",
    ],
)
def test_filter_cannot_form_a_token_from_client_text(content_filter):
    text = "é <|end|> <|END|> <|End|> <|e/no_thinknd|> < | end | >"
    prompt = render_user_text(text, content_filter)
    assert [segment for segment in prompt.segments if isinstance(segment, int)] == [1, 2, 1]


@pytest.mark.parametrize("content_filter", ["| upper", "| tojson(ensure_ascii=true)", "| e"])
def test_escaping_does_not_change_filter_output(content_filter):
    text = "é <|end|> 123<456>789"
    expected = build_minimal_template(content_filter).render([{"role": "user", "content": text}])
    assert render_user_text(text, content_filter).text == expected


def test_added_words_and_whitespace_are_ordinary_text():
    special_tokens = SpecialTokens({"\n\n": 1, "Kubernetes": 2, "▁▁": 3, "<a>": 4, "<a>b>": 5})
    assert special_tokens.split_prompt("Kubernetes\n\n▁▁<a><a>b>") == ["Kubernetes\n\n▁▁", 4, 5]
