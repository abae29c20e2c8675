import asyncio

import pytest

from tests.support.background import RUNNING_LOOPS
from tests.support.upstream import run_mock_upstream


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """A stream is logged just after its end. Wait for that while the output is still captured."""
    try:
        return (yield)
    finally:
        for loop in list(RUNNING_LOOPS):
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(30)


@pytest.fixture(scope="session")
def shared_upstream():
    with run_mock_upstream() as upstream:
        yield upstream


@pytest.fixture
def upstream(shared_upstream):
    """The mock upstream, with its default response and no recorded requests."""
    shared_upstream.set_response()
    return shared_upstream
