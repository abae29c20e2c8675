"""Fixtures for the ToolLoop tests."""

import asyncio

import pytest

from callwright import ToolLoop


@pytest.fixture
def executed():
    """The arguments of each call that ran."""
    return []


@pytest.fixture
def add(executed):
    def add(a: int, b: int) -> int:
        executed.append((a, b))
        return a + b

    return add


@pytest.fixture(params=["run", "arun"])
def run_loop(request, upstream):
    def run_loop(tools, prompt="Add them.", **options):
        with ToolLoop(upstream.url, tools, **{"model": "mock"} | options) as loop:
            return loop.run(prompt) if request.param == "run" else asyncio.run(loop.arun(prompt))

    return run_loop
