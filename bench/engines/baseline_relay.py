"""Copy an engine's stream to the client unparsed, to measure the cost of sockets and aiohttp.

python -m bench.engines.baseline_relay ENGINE_URL PORT
"""

import sys

import aiohttp
import uvloop
from aiohttp import web

COMPLETION_BODY = {
    "prompt": [1],
    "max_tokens": 999,
    "stop_token_ids": [],
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}


def run_relay(engine_url, port):
    async def relay_stream(request):
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"{engine_url}/v1/completions", json=COMPLETION_BODY) as engine_response,
        ):
            response = web.StreamResponse()
            await response.prepare(request)
            while chunk := await engine_response.content.readany():
                await response.write(chunk)
        return response

    app = web.Application()
    app.router.add_post("/{path:.*}", relay_stream)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    run_relay(sys.argv[1], int(sys.argv[2]))
