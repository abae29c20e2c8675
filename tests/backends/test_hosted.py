"""HostedBackend's model selection and error handling. tests/dialects covers its conversions."""

import json

import pytest

from callwright.backends.hosted import HostedBackend
from callwright.errors import BackendError, RequestError
from tests.http_client.mock_sockets import STREAM_HEAD, build_response, serve_response
from tests.prompt.conversations import build_message, build_request

KEY = "sk-upstream-secret"


@pytest.fixture
async def create_backend():
    backends = []

    def create_hosted_backend(url, **options):
        backends.append(HostedBackend(url, basic=False, **options))
        return backends[-1]

    yield create_hosted_backend
    for backend in backends:
        await backend.close()


def serve_model_list(entries):
    return serve_response(build_response(body=json.dumps({"data": entries}).encode()))


@pytest.mark.parametrize(
    ("options", "expected_names", "request_count"),
    [
        ({}, ["a", "b"], 1),
        ({"use_first_model": True}, ["a"], 1),
        ({"use_first_model": True, "model": "c"}, ["c"], 0),
    ],
)
async def test_model_selection(create_backend, options, expected_names, request_count):
    with serve_model_list([{"id": "a"}, "invalid", {"id": "b"}]) as (url, requests):
        backend = create_backend(url, **options)
        await backend.start()
        assert await backend.list_model_names() == expected_names
    assert len(requests) == request_count


async def test_first_model_of_an_empty_list_is_an_error(create_backend):
    with serve_model_list([]) as (url, _), pytest.raises(RequestError, match="lists no models"):
        await create_backend(url, use_first_model=True).start()


async def test_plan_is_reported_even_if_the_upstream_fails(create_backend):
    plans = []
    with serve_response(build_response(500)) as (url, _), pytest.raises(BackendError):
        async with create_backend(url).open_turn(
            build_request(build_message("user", "Hi")), plans.append
        ):
            pass
    assert [len(plan.request.messages) for plan in plans] == [1]


async def test_key_is_redacted_from_an_error_event(create_backend):
    event = json.dumps({"error": {"message": f"Invalid key {KEY}."}})
    with serve_response(STREAM_HEAD + f"data: {event}\n\n".encode()) as (url, _):
        backend = create_backend(url, key=KEY)
        with pytest.raises(BackendError, match=r"Invalid key \[key\]"):
            async with backend.open_turn(
                build_request(build_message("user", "Hi"), stream=True)
            ) as stream:
                await anext(stream.events)


async def test_exception_from_the_caller_is_not_reported_as_the_upstream_failing(create_backend):
    with serve_response(STREAM_HEAD) as (url, _), pytest.raises(ConnectionResetError):
        async with create_backend(url).open_turn(
            build_request(build_message("user", "Hi"), stream=True)
        ):
            raise ConnectionResetError("The server's client disconnected.")
