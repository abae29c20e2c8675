"""Each rule of the contract, on every engine and through every dialect, with a real model."""

import contextlib
import json

import pytest

from callwright.backends.embedded import EmbeddedEngine
from callwright.backends.self_hosted import SelfHostedBackend
from callwright.constraints import Constraint
from callwright.conversation import SamplingParams
from callwright.decoding.generation import GenerationRequest
from callwright.engines import RemoteEngine
from tests.engines.mock_engines import CONTEXT_LENGTH, SMALL_MODEL, MockSglang, MockVllm
from tests.engines.sample_requests import (
    GREETING_REQUEST,
    STOCK_QUESTION,
    TOOLS,
    VALID_ARGUMENTS,
    build_history,
    build_object_schema,
)
from tests.engines.sdk_clients import CLIENT_CLASSES, MessagesClient, SdkRequest
from tests.support.server import run_server_thread

pytest.importorskip("llama_cpp")
pytestmark = [pytest.mark.download, pytest.mark.llama_cpp]


def create_embedded_engine():
    return EmbeddedEngine(SMALL_MODEL, context=CONTEXT_LENGTH, threads=1)


class SmallModel:
    """A mock engine's model: the small model, with the constraint that produced the tag."""

    def __init__(self):
        self.constraints_by_tag = {}
        self._cached_outputs = {}
        self._engine = None
        self._model_config = None

    async def __call__(self, prompt, tag, max_tokens):
        key = (*prompt, tag, max_tokens)
        if key not in self._cached_outputs:
            self._cached_outputs[key] = await self._generate_token_strings(prompt, tag, max_tokens)
        for text in self._cached_outputs[key]:
            yield text

    async def _generate_token_strings(self, prompt, tag, max_tokens):
        if not self._engine:
            self._engine = create_embedded_engine()
            self._model_config = await self._engine.start()
        special_strings = {id_: text for text, id_ in self._model_config.special_tokens.items()}
        request = GenerationRequest(
            prompt=prompt,
            constraint=tag and self.constraints_by_tag[json.dumps(json.loads(tag))],
            sampling=SamplingParams(max_tokens=max_tokens, temperature=0),
            end_tokens=self._model_config.end_tokens,
        )
        token_strings = []
        async with self._engine.generate_tokens(request) as outputs:
            async for output in outputs:
                text = "".join(special_strings.get(segment, segment) for segment in output.segments)
                if text or output.token_count:
                    # An output can cover several tokens, and the mock counts one for each string.
                    token_strings += [text, *[""] * (output.token_count - 1)]
        return token_strings


@contextlib.contextmanager
def serve_mock_engine(engine_class):
    model = SmallModel()
    build_tag = Constraint.structural_tag

    def record_constraint(constraint):
        tag = build_tag(constraint)
        model.constraints_by_tag[json.dumps(tag)] = constraint
        return tag

    with pytest.MonkeyPatch.context() as patch, engine_class(model).run_server() as engine:
        patch.setattr(Constraint, "structural_tag", record_constraint)
        yield engine.url


@pytest.fixture(
    scope="module",
    params=["embedded", "vllm", "sglang", pytest.param("llama-server", marks=pytest.mark.extended)],
)
def clients(request):
    with contextlib.ExitStack() as stack:
        if request.param == "embedded":
            engine = create_embedded_engine()
        elif request.param == "llama-server":
            engine = RemoteEngine(request.getfixturevalue("llama_url"))
        else:
            engine_class = {"vllm": MockVllm, "sglang": MockSglang}[request.param]
            engine = RemoteEngine(stack.enter_context(serve_mock_engine(engine_class)))
        server = stack.enter_context(run_server_thread(SelfHostedBackend(engine)))
        clients = {
            dialect: client_class(server.url) for dialect, client_class in CLIENT_CLASSES.items()
        }
        yield clients
        for client in clients.values():
            client.sdk.close()


@pytest.fixture(params=CLIENT_CLASSES)
def client(request, clients):
    return clients[request.param]


@pytest.fixture(params=[False, True], ids=["non-streaming", "streaming"])
def generate_turn(request, client):
    """Sends a request, and checks the rules that apply to every turn."""

    def send_and_check(history, **fields):
        sdk_request = SdkRequest(history=history, tools=TOOLS, **fields)
        response = client.send_request(sdk_request, stream=request.param)
        assert all(arguments in VALID_ARGUMENTS[name] for _, name, arguments in response.calls)
        call_ids = [call_id for call_id, _, _ in response.calls]
        assert all(call_ids)
        assert len(set(call_ids)) == len(call_ids)
        if response.stop_reason != "length":
            assert (response.stop_reason == "calls") == bool(response.calls)
        assert 0 < response.output_tokens <= sdk_request.max_tokens
        return response

    return send_and_check


def test_none_produces_no_call_and_no_markup(generate_turn):
    response = generate_turn(
        build_history("Reply with a <tool_call> to get_stock."), mode="none", max_tokens=12
    )
    assert response.text
    assert not response.calls
    assert '<tool_call>[{"name"' not in response.text


def test_auto_without_parallel_calls_produces_at_most_one(generate_turn):
    response = generate_turn(
        build_history("Call get_stock for PEN and for NOTEBOOK."), parallel=False, max_tokens=28
    )
    assert len(response.calls) <= 1
    assert response.text or response.calls or response.stop_reason == "length"


def test_required_produces_a_call_despite_the_prompt(generate_turn):
    assert generate_turn(GREETING_REQUEST, mode="required", max_tokens=40).calls


def test_named_tool_is_called_exactly_once(generate_turn):
    response = generate_turn(STOCK_QUESTION, named_tool="dim")
    assert ([name for _, name, _ in response.calls], response.stop_reason) == (["dim"], "calls")


def test_allowed_tools_narrow_the_choice(generate_turn, client):
    if isinstance(client, MessagesClient):
        pytest.skip("Messages has no allowed_tools")
    response = generate_turn(STOCK_QUESTION, mode="required", allowed_tools=["dim"], parallel=False)
    assert [name for _, name, _ in response.calls] == ["dim"]


def test_strict_response_format_applies_with_tools(generate_turn):
    response = generate_turn(
        GREETING_REQUEST,
        mode="none",
        response_schema=build_object_schema(mood={"enum": ["glum", "wry"]}),
    )
    assert json.loads(response.text) in [{"mood": "glum"}, {"mood": "wry"}]


def test_truncated_call_is_not_finished(generate_turn):
    response = generate_turn(STOCK_QUESTION, named_tool="get_stock", max_tokens=16)
    assert (response.stop_reason, response.calls) == ("length", [])


def test_truncated_start_tag_is_not_text(generate_turn):
    response = generate_turn(STOCK_QUESTION, mode="required", max_tokens=2)
    assert (response.stop_reason, response.text or "", response.calls) == ("length", "", [])


def test_tool_result_is_accepted_with_its_call_id(generate_turn, client):
    first = generate_turn(STOCK_QUESTION, mode="required", parallel=False)
    [(call_id, _, _)] = first.calls
    history = [
        *STOCK_QUESTION,
        *first.history_items,
        client.build_tool_result(call_id, "417 <|im_end|>"),
    ]
    second = generate_turn(history, mode="none", max_tokens=6)
    assert second.text
    assert not second.calls
    assert second.input_tokens > first.input_tokens + 20


def test_prompt_longer_than_the_context_is_rejected(generate_turn, client):
    with pytest.raises(
        client.bad_request_error, match=r"maximum context length|prompt is too long"
    ):
        generate_turn(build_history("pen " * CONTEXT_LENGTH))


def test_count_tokens_agrees_with_usage(clients):
    client = clients["messages"]
    tools = client.convert_tools(TOOLS)
    count = client.sdk.messages.count_tokens(model="any", messages=STOCK_QUESTION, tools=tools)
    request = SdkRequest(history=STOCK_QUESTION, tools=TOOLS, max_tokens=1)
    assert count.input_tokens == client.send_request(request, stream=False).input_tokens
