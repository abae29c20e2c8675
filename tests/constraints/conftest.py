"""Fixtures for the tests of grammars."""

import pytest


@pytest.fixture(params=["lark", pytest.param("gbnf", marks=pytest.mark.llama_cpp)])
def language(request):
    """Run the test with Lark in llguidance, and with GBNF in llama.cpp."""
    return request.param
