"""A server in front of the mock upstream."""

import pytest

from tests.dialects.wire import APIS, Gateway
from tests.support.server import run_server_thread


@pytest.fixture(scope="package")
def shared_server(shared_upstream):
    """Serve one model per upstream dialect, named after it, and variants with other settings."""
    url = shared_upstream.url
    models = {api: {"upstream": url, "upstream_api": api} for api in APIS}
    models["picky"] = models["chat"] | {"reject_bad_calls": True}
    models["basic"] = models["chat"] | {"upstream_basic": True}
    for api in ("responses", "messages"):
        models[f"other-{api}"] = models[api] | {"upstream": url.replace("127.0.0.1", "localhost")}
    with run_server_thread(models=models) as server:
        yield server


@pytest.fixture
def gateway(shared_server, upstream):
    return Gateway(shared_server, upstream)
