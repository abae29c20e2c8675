"""A mock of the Hugging Face hub on a loopback socket. It serves `files` for any repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override

import pytest
from huggingface_hub import constants, hf_api

_COMMIT = "a" * 40


class MockHubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.files = {}
        self.requested_paths = []
        self.fixed_response = None  # A status, headers and a body, for every request.
        self.stalls_listing = False
        self.stall_started = threading.Event()
        self.stall_ended = threading.Event()


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.server.stalls_listing and self.path.startswith("/api/"):
            self.server.stall_started.set()
            self.server.stall_ended.wait(30)
            return
        status, headers, body = self.server.fixed_response or self._build_response()
        self.send_response(status)
        for name, value in (headers | {"content-length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    @override
    def log_message(self, *_):
        pass

    def _build_response(self):
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.server.files]
            return 200, {}, json.dumps({"id": "o/m", "sha": _COMMIT, "siblings": siblings}).encode()
        revision_and_filename = self.path.partition("/resolve/")[2]
        body = self.server.files[revision_and_filename.partition("/")[2]]
        return 200, {"x-repo-commit": _COMMIT, "etag": hashlib.sha1(body).hexdigest()}, body


@contextmanager
def run_mock_hub(hub_cache_directory):
    """Start the server, and point huggingface_hub at it and at an empty cache."""
    with MockHubServer() as server, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(hf_api.api, "endpoint", endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        patch.setattr(constants, "HF_HUB_CACHE", str(hub_cache_directory))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.stall_ended.set()
            server.shutdown()
