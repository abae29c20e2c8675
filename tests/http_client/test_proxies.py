"""Proxy selection. A proxy never receives a credential of the upstream."""

import base64

import pytest

from callwright.backends.hosted import HostedBackend
from callwright.engines import RemoteEngine
from callwright.errors import BackendError, SetupError
from callwright.http_client.client import HttpClient
from callwright.http_client.proxies import select_proxy
from tests.http_client.mock_sockets import (
    UPSTREAM_HOST,
    build_response,
    fetch_error,
    read_request,
    serve_connections,
    serve_response,
)

KEY = "sk-upstream-secret"


@pytest.fixture
def tunnel(tls_server_context, monkeypatch):
    """A proxy in HTTPS_PROXY that ends each tunnel itself. Yields (CONNECT, request) pairs."""
    requests = []

    def handle_connection(connection):
        connect_request = read_request(connection)
        connection.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        with tls_server_context.wrap_socket(connection, server_side=True) as tls_connection:
            requests.append((connect_request.decode(), read_request(tls_connection).decode()))
            tls_connection.sendall(build_response(401, headers={"connection": "close"}))
            tls_connection.recv(1)  # Wait for the client's close_notify.

    with serve_connections(handle_connection) as url:
        monkeypatch.setenv("HTTPS_PROXY", url.replace("http://", "proxy-user:proxy-password@"))
        yield requests


@pytest.mark.parametrize("api", ["chat", "responses", "messages", "engine"])
async def test_connect_request_has_only_the_proxy_credentials(tunnel, api):
    url = f"https://{UPSTREAM_HOST}/v1?token=query-secret"
    backend = RemoteEngine(url, key=KEY) if api == "engine" else HostedBackend(url, api, key=KEY)
    with pytest.raises((BackendError, SetupError)):
        await (backend.start() if api == "engine" else backend.list_model_names())
    await backend.close()
    [(connect_request, request)] = tunnel
    assert connect_request.startswith(f"CONNECT {UPSTREAM_HOST}:443 ")
    assert "secret" not in connect_request
    assert base64.b64encode(b"proxy-user:proxy-password").decode() in connect_request
    assert request.startswith("GET /v1/models?token=query-secret ")
    assert f"Bearer {KEY}" in request
    assert "proxy-authorization" not in request.lower()


async def test_url_userinfo_is_sent_only_inside_the_tunnel(tunnel):
    await fetch_error(f"https://user:url-password@{UPSTREAM_HOST}")
    [(connect_request, request)] = tunnel
    basic_token = base64.b64encode(b"user:url-password").decode()
    assert basic_token in request
    assert basic_token not in connect_request
    assert "url-password" not in connect_request


async def test_rejected_connect_request_is_reported_with_its_status(monkeypatch):
    with serve_response(build_response(407)) as (proxy_url, _):
        monkeypatch.setenv("HTTPS_PROXY", proxy_url)
        error = await fetch_error(f"https://{UPSTREAM_HOST}", KEY)
    assert error.status == 503
    assert "through the proxy (it responded to CONNECT with status 407)" in error.message


@pytest.mark.parametrize(
    ("url", "key"),
    [
        (f"http://{UPSTREAM_HOST}:81", KEY),
        (f"http://{UPSTREAM_HOST}:81?key={KEY}", None),
        (f"http://user:{KEY}@{UPSTREAM_HOST}:81", None),
    ],
)
def test_plain_http_with_credentials_is_never_proxied(monkeypatch, url, key):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    with pytest.raises(SetupError, match=f"HTTP_PROXY.*add {UPSTREAM_HOST} to NO_PROXY") as raised:
        HttpClient(url, key=key)
    assert KEY not in raised.value.message
    for no_proxy in UPSTREAM_HOST, f"{UPSTREAM_HOST}:81":
        monkeypatch.setenv("NO_PROXY", no_proxy)
        assert select_proxy(url, has_credentials=True) is None


async def test_plain_http_without_credentials_is_proxied_and_ignores_netrc(monkeypatch, tmp_path):
    netrc_path = tmp_path / "netrc"
    netrc_path.write_text("default login user password netrc-password")
    monkeypatch.setenv("NETRC", str(netrc_path))
    with serve_response(build_response(404)) as (proxy_url, requests):
        monkeypatch.setenv("HTTP_PROXY", proxy_url)
        await fetch_error(f"http://{UPSTREAM_HOST}?api-version=1")
    [request] = requests
    assert request.startswith(f"POST http://{UPSTREAM_HOST}/path?api-version=1 ".encode())
    assert b"authorization" not in request.lower()


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST.", "gpu.localhost", "127.0.0.1", "127.0.1.1", "[::1]", "[::]"]
)
def test_local_upstream_bypasses_the_proxy(monkeypatch, scheme, host):
    monkeypatch.setenv(f"{scheme.upper()}_PROXY", "http://127.0.0.1:1")
    assert select_proxy(f"{scheme}://{host}:8000/v1", has_credentials=True) is None


def test_unusable_settings_are_rejected_without_quoting_secrets(monkeypatch):
    with pytest.raises(SetupError, match="both a key and USER:PASSWORD@"):
        HttpClient("http://user:password@127.0.0.1:1", key=KEY)
    monkeypatch.setenv("HTTPS_PROXY", "socks5://user:password@127.0.0.1:1")
    with pytest.raises(SetupError, match=r"^HTTPS_PROXY must be an http:// or https:// URL\.$"):
        HttpClient(f"https://{UPSTREAM_HOST}")
