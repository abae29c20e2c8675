"""An upstream's credentials never reach a redirect's target or an error message."""

import json
from urllib.parse import quote, unquote

import pytest

from tests.http_client.mock_sockets import (
    build_response,
    fetch_error,
    read_request,
    serve_connections,
    serve_response,
)

KEY = "sk-upstream-secret"


@pytest.mark.parametrize("status", [301, 302, 307, 308])
async def test_redirect_is_reported_and_not_followed(status):
    with serve_response(build_response()) as (target_url, target_requests):
        location = f"{target_url}/v2/{KEY}?signature=target-secret".replace("//", "//a:secret@")
        with serve_response(build_response(status, headers={"location": location})) as (url, _):
            error = await fetch_error(url, KEY)
    assert target_requests == []
    assert error.status == 502
    assert f"{status} redirect to '{target_url}/v2/[key]'" in error.message
    assert "secret" not in error.message


@pytest.mark.parametrize(
    "query",
    [
        "key=Zq1Zq2Zq3Zq4",
        "a=1&subscription-key=Zq1%2FZq2%2bZq3%3D&b=2",
        "sig=Zq1/Zq2+Zq3%2DZq4==",
        "Zq1Zq2Zq3Zq4",
        "key=Zq1",
        "key=Zq1Zq2%C3%A9Zq3",
    ],
)
@pytest.mark.parametrize(
    "encode", [str, unquote, quote, lambda target: json.dumps(target).replace("/", "\\/")]
)
async def test_query_key_is_redacted_from_upstream_errors(query, encode):
    def build_target_error(request):
        target = encode(request.split()[1].decode())
        fields = dict.fromkeys(["message", "code", "type", "param"], f"No route: {target}")
        return build_response(404, json.dumps({"error": fields}).encode())

    with serve_response(build_target_error) as (url, _):
        error = await fetch_error(f"{url}/v1?api-version=2024-10-21&{query}")
    assert "2024-10-21" in error.message
    assert "[key]" in error.message
    assert "Zq" not in repr(vars(error)) + str(error)


async def test_userinfo_is_redacted_from_upstream_errors():
    def build_request_error(request):
        return build_response(401, b"Wrong password Zq1Zq2Zq3 in " + request)

    with serve_response(build_request_error) as (url, _):
        error = await fetch_error(url.replace("//", "//user:Zq1Zq2Zq3@"))
    assert "Wrong password [key]" in error.message
    assert "Basic [key]" in error.message


@pytest.mark.parametrize("response", [b"", b"not HTTP\r\n\r\n"])
async def test_transport_errors_omit_the_query(response):
    def send_response(connection):
        read_request(connection)
        connection.sendall(response)

    with serve_connections(send_response) as url:
        error = await fetch_error(f"{url}/v1?key={KEY}")
    assert f"{url}/v1 " in error.message
    assert KEY not in error.message
