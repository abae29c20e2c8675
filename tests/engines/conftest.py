"""Fixtures that the engine tests share."""

import pytest

from tests.engines import programs


@pytest.fixture(scope="session")
def llama_url():
    with programs.run_llama_server() as url:
        yield url
