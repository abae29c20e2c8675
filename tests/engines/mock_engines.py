"""Mock servers with the wire formats of vLLM and SGLang, which need a GPU.

Each tokenizes with the small model's real tokenizer. Its output comes from `model`, an async
generator function of (prompt token ids, structural tag or None, max_tokens) that yields the text
of each token.
"""

import contextlib
import functools
import json
import socket
import time
from typing import override

from aiohttp import web
from tokenizers import Tokenizer

from callwright.hub import download_snapshot, find_cached_snapshot
from callwright.prompt.tokenizer_files import TOKENIZER_FILES
from tests.support.background import HOST, run_in_background

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_LENGTH = 2048
CACHED_TOKENS = 130  # Each response reports this count.
PROBE_SENTINEL = "zq7kx3"
ORDINARY_TOKEN_ID = 500


@functools.cache
def download_tokenizer_files():
    """Return the small model's snapshot directory, without a request if it is cached."""
    directory = find_cached_snapshot(SMALL_MODEL)
    if directory and (directory / "tokenizer.json").exists():
        return directory
    return download_snapshot(SMALL_MODEL, [*TOKENIZER_FILES, "generation_config.json"])


def write_model_directory(directory, template, added_tokens):
    """Write the small model's tokenizer with `template`, and with tokens added as in Qwen."""
    tokenizer = json.loads((download_tokenizer_files() / "tokenizer.json").read_bytes())
    default_fields = tokenizer["added_tokens"][0] | {"special": False}
    for token_id, text in enumerate(added_tokens, len(tokenizer["model"]["vocab"])):
        tokenizer["added_tokens"].append(default_fields | {"id": token_id, "content": text})
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "chat_template.jinja").write_text(template, encoding="utf-8")
    (directory / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    generation_config = {"temperature": 0.6, "eos_token_id": [0, 2]}
    (directory / "generation_config.json").write_text(json.dumps(generation_config))
    return directory


@functools.cache
def load_tokenizer(directory):
    return Tokenizer.from_file(str(directory / "tokenizer.json")).compile()


class MockEngine:
    """The HTTP server that both mocks share. A subclass defines `owner`, `path` and its events."""

    def __init__(self, model, directory=None):
        self.model = model
        self.directory = directory or download_tokenizer_files()
        self.tokenizer = load_tokenizer(self.directory)
        self.name = "served-model"
        self.root = self.name  # The `root` field in /v1/models.
        self.context = CONTEXT_LENGTH
        self.port = 0
        self.requests = []  # The path and body of every POST.
        self.open_stream_count = 0
        self.processing_seconds = 0  # The time spent decoding JSON and tokenizing.
        self.final_events = None  # If set, these replace the event with the finish reason.

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def get_bodies(self, path):
        return [body for request_path, body in self.requests if request_path == path]

    @contextlib.contextmanager
    def run_server(self):
        """Serve in a background thread. A second run uses the same port."""
        with socket.create_server((HOST, self.port), backlog=2048) as listening_socket:
            self.port = listening_socket.getsockname()[1]
            with run_in_background(self._serve_app(listening_socket)):
                yield self

    def build_get_responses(self):
        """Return the JSON body of each GET endpoint, by path."""
        card = {
            "id": self.name,
            "owned_by": self.owner,
            "max_model_len": self.context,
            "root": self.root,
        }
        return {"/v1/models": {"object": "list", "data": [card]}}

    async def iter_tokens(self, prompt, tag, max_tokens, stop_ids, skip_special_tokens):
        """Yield each token's text with a finish reason, which is None before the last."""
        assert len(prompt) + max_tokens <= self.context
        token_count = 0
        async with contextlib.aclosing(self.model(prompt, tag, max_tokens)) as token_strings:
            async for text in token_strings:
                token_count += 1
                token_id = self.tokenizer.token_to_id(text)
                if token_id in stop_ids:
                    break
                if skip_special_tokens and self._is_special_token(token_id):
                    text = ""
                if token_count == max_tokens:
                    yield text, "length"
                    return
                yield text, None
        if self.final_events is None:
            yield "", "stop"

    def _is_special_token(self, token_id):
        return token_id is not None and not self.tokenizer.decode([token_id])

    @contextlib.asynccontextmanager
    async def _serve_app(self, listening_socket):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_get("/{path:.*}", self._handle_get)
        app.router.add_post("/{path:.*}", self._handle_post)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listening_socket, backlog=2048).start()
        yield
        await runner.cleanup()

    async def _handle_get(self, request):
        if body := self.build_get_responses().get(request.path):
            return web.json_response(body)
        return web.json_response({"detail": "Not Found"}, status=404)

    async def _handle_post(self, request):
        data = await request.read()
        start_time = time.perf_counter()
        body = json.loads(data)
        self.requests.append((request.path, body))
        response = self._tokenize_prompt(body) if request.path == "/tokenize" else None
        self.processing_seconds += time.perf_counter() - start_time
        if response is not None:
            return response
        assert request.path == self.path
        return await self._stream_events(request, body)

    def _tokenize_prompt(self, body):
        bos_ids = [1] if body.get("add_special_tokens", True) else []
        token_ids = bos_ids + self.tokenizer.encode(body["prompt"]).ids
        return web.json_response({"tokens": token_ids, "count": len(token_ids)})

    async def _stream_events(self, request, body):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        self.open_stream_count += 1
        try:
            async for event in self.iter_events(body):
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
            await response.write(b"data: [DONE]\n\n")
        except ConnectionResetError:
            pass  # The client disconnected.
        finally:
            self.open_stream_count -= 1
        return response


class MockVllm(MockEngine):
    owner = "vllm"
    path = "/v1/completions"
    # With a reasoning parser, a grammar applies only to a prompt whose reasoning has ended.
    has_reasoning_parser = False
    tokenizer_info = None

    def __init__(self, model, directory=None):
        super().__init__(model, directory)
        self.root = str(self.directory)

    @override
    def build_get_responses(self):
        return super().build_get_responses() | {"/tokenizer_info": self.tokenizer_info}

    async def iter_events(self, body):
        prompt = body["prompt"]
        tag = (body.get("structured_outputs") or {}).get("structural_tag")
        if self.has_reasoning_parser and not self._has_finished_reasoning(prompt):
            tag = None
        options = body.get("stream_options", {})
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 0}
        tokens = self.iter_tokens(
            prompt,
            tag,
            body.get("max_tokens", 16),
            body["stop_token_ids"],
            body.get("skip_special_tokens", True),
        )
        async for text, reason in tokens:
            usage["completion_tokens"] += 1
            choice = {"index": 0, "text": text, "finish_reason": reason, "stop_reason": None}
            yield {
                "choices": [choice],
                "usage": usage if options["continuous_usage_stats"] else None,
            }
        for event in self.final_events or ():
            yield event
        if options["include_usage"] and self.final_events is None:
            details = {"prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}}
            yield {"choices": [], "usage": usage | details}

    def _has_finished_reasoning(self, prompt):
        text = self.tokenizer.decode(prompt, skip_special_tokens=False)
        return text.rfind("</think>") > text.rfind("<think>")


class MockSglang(MockEngine):
    owner = "sglang"
    path = "/generate"
    is_incremental = False  # If false, each event repeats all the text so far.

    @override
    def build_get_responses(self):
        return super().build_get_responses() | {
            "/model_info": {"model_path": "/weights", "tokenizer_path": str(self.directory)},
            "/server_info": {"version": "1.0.1", "max_req_input_len": self.context - 6},
        }

    async def iter_events(self, body):
        prompt = body["input_ids"]
        sampling = body["sampling_params"]
        tokens = self.iter_tokens(
            prompt,
            sampling.get("structural_tag"),
            sampling.get("max_new_tokens", 128),
            sampling["stop_token_ids"],
            sampling.get("skip_special_tokens", True),
        )
        cumulative_text = ""
        token_count = 0
        async for text, reason in tokens:
            cumulative_text += text
            token_count += 1
            yield {
                "text": text if self.is_incremental else cumulative_text,
                "output_ids": [ORDINARY_TOKEN_ID] * (1 if self.is_incremental else token_count),
                "meta_info": {
                    "finish_reason": reason and {"type": reason},
                    "prompt_tokens": len(prompt),
                    "completion_tokens": token_count,
                    "cached_tokens": CACHED_TOKENS,
                },
            }
        for event in self.final_events or ():
            yield event


class ScriptedModel:
    """A model that passes the startup probe, and otherwise generates `turns` in order.

    Each turn is an iterable of token strings. The last turn repeats.
    """

    def __init__(self, *turns):
        self._turns = list(turns)

    async def __call__(self, prompt, tag, max_tokens):
        if tag and PROBE_SENTINEL in tag:
            yield f'"{PROBE_SENTINEL}"'
            return
        turn = self._turns.pop(0) if len(self._turns) > 1 else self._turns[0]
        for text in turn:
            yield text
