"""The upstream of every arm: llama-server with no tool parser or grammar, behind a cache.

Batched decoding is not deterministic, even when it is greedy. With the cache, arms that send the
same prompt get the same output, and an interrupted run can be resumed.
"""

import asyncio
import contextlib
import json
from collections import Counter

from aiohttp import web

from bench.embedded.servers import add_result, read_results, run_llama_server
from tests.support.background import create_listener, run_in_background

SLOT_COUNT = 6
SLOT_CONTEXT_LENGTH = 2048


class CachingUpstream:
    """Serves Chat Completions under /ARM/v1, and counts the requests of each arm."""

    def __init__(self, llama_server, cache_path):
        self.port = None
        self.request_counts = Counter()
        self._llama_server = llama_server
        self._cache_path = cache_path
        self._responses = {row["key"]: row["response"] for row in read_results(cache_path)}

    @contextlib.asynccontextmanager
    async def serve_socket(self, sock):
        app = web.Application()
        app.router.add_post("/{arm}/v1/chat/completions", self._handle_request)
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.SockSite(runner, sock).start()
            yield
        finally:
            await runner.cleanup()

    async def _handle_request(self, request):
        body = await request.json()
        self.request_counts[request.match_info["arm"]] += 1
        assert not body.get("stream"), "The cache stores only non-streaming responses."
        key = await asyncio.to_thread(self._build_key, body)
        if key not in self._responses:
            self._responses[key] = await asyncio.to_thread(self._generate_response, body)
            add_result(self._cache_path, key=key, response=self._responses[key])
        return web.json_response(self._responses[key])

    def _build_key(self, body):
        """Use the rendered prompt, because proxies serialize the same request differently."""
        prompt = self._llama_server.post("/apply-template", body).json["prompt"]
        max_tokens = body.get("max_tokens") or body["max_completion_tokens"]
        return json.dumps([prompt, max_tokens, float(body["temperature"])])

    def _generate_response(self, body):
        response = self._llama_server.post("/v1/chat/completions", body | {"verbose": True}).json
        settings = response.pop("__verbose")["generation_settings"]
        assert not settings["grammar"], "llama-server applied a grammar."
        return response


@contextlib.contextmanager
def run_upstream(program, model_path, threads, cache_path):
    options = ["--model", model_path, "--threads", threads, "--skip-chat-parsing"]
    options += ["--parallel", SLOT_COUNT, "--ctx-size", SLOT_COUNT * SLOT_CONTEXT_LENGTH]
    with run_llama_server(program, *options) as llama_server, create_listener() as sock:
        upstream = CachingUpstream(llama_server, cache_path)
        upstream.port = sock.getsockname()[1]
        with run_in_background(upstream.serve_socket(sock)):
            yield upstream
