"""The official SDKs, over real sockets, for all nine pairs of dialects."""

import json
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.dialects.samples import CUSTOM_INPUT, CUSTOM_TOOLS, build_custom_call_response
from tests.dialects.wire import (
    APIS,
    VALID_ARGUMENTS,
    build_client_request,
    build_interrupted_response,
    for_each_route,
    for_each_stream_mode,
    get_history,
)
from tests.support.request_bodies import TOOL_ARGUMENTS
from tests.support.scripts import SIGNATURE, ResponseScript

TWO_CALLS = {
    "calls": [("tool_0", VALID_ARGUMENTS), ("tool_1", VALID_ARGUMENTS)],
    "text": "Both.",
    "reasoning": True,
}


@pytest.fixture(scope="module")
def sdks(shared_server):
    options = {"api_key": "unused", "max_retries": 0}
    with (
        openai.OpenAI(base_url=f"{shared_server.url}/v1", **options) as openai_client,
        anthropic.Anthropic(base_url=shared_server.url, **options) as anthropic_client,
    ):
        yield SimpleNamespace(openai=openai_client, anthropic=anthropic_client)


def run_chat_turn(sdks, body, stream):
    """Return the reasoning, text, calls and usage, and the history entries for the next request."""
    if stream:
        with sdks.openai.chat.completions.stream(
            **body, stream_options={"include_usage": True}
        ) as response_stream:
            response = response_stream.get_final_completion()
    else:
        response = sdks.openai.chat.completions.create(**body)
    message = response.choices[0].message
    functions = [call.function for call in message.tool_calls]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls
    ]
    usage = response.usage.prompt_tokens, response.usage.completion_tokens
    return (message.reasoning_content, message.content, calls, usage), [message, *results]


def run_responses_turn(sdks, body, stream):
    if stream:
        with sdks.openai.responses.stream(**body) as response_stream:
            response = response_stream.get_final_response()
    else:
        response = sdks.openai.responses.create(**body)
    reasoning_item, _, *items = response.output
    calls = [(item.name, json.loads(item.arguments)) for item in items]
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "ok"} for item in items
    ]
    usage = response.usage.input_tokens, response.usage.output_tokens
    reasoning = (reasoning_item.content or reasoning_item.summary)[0].text
    return (reasoning, response.output_text, calls, usage), [*response.output, *results]


def run_messages_turn(sdks, body, stream):
    if stream:
        with sdks.anthropic.messages.stream(**body) as response_stream:
            response = response_stream.get_final_message()
    else:
        response = sdks.anthropic.messages.create(**body)
    reasoning_item, text, *tool_uses = response.content
    results = [
        {"type": "tool_result", "tool_use_id": tool_use.id, "content": "ok"}
        for tool_use in tool_uses
    ]
    usage = response.usage.input_tokens, response.usage.output_tokens
    content = (
        reasoning_item.thinking,
        text.text,
        [(tool_use.name, tool_use.input) for tool_use in tool_uses],
        usage,
    )
    turn = {"role": "assistant", "content": response.content}
    return content, [turn, {"role": "user", "content": results}]


TURN_RUNNERS = {
    "chat": run_chat_turn,
    "responses": run_responses_turn,
    "messages": run_messages_turn,
}


@for_each_route
@for_each_stream_mode
def test_sdk_assembles_a_turn_and_its_signature_returns_only_to_its_provider(
    gateway, sdks, client, api, stream
):
    gateway.set_response(**TWO_CALLS, delta_count=5)
    body = build_client_request(client, api, "strict")
    content, new_history = TURN_RUNNERS[client](sdks, body, stream)
    assert content == (
        "hmm",
        "Both.",
        [("tool_0", TOOL_ARGUMENTS), ("tool_1", TOOL_ARGUMENTS)],
        (100, 20),
    )
    get_history(body).extend(new_history)
    TURN_RUNNERS[client](sdks, body, stream)
    upstream_history = get_history(gateway.upstream.last_request.body)
    if api == "chat":
        assert upstream_history[2]["reasoning_content"] == "hmm"
        return
    reasoning_item = (
        upstream_history[1]["content"][0] if api == "messages" else upstream_history[-6]
    )
    if api == "messages":
        assert reasoning_item == {"type": "thinking", "thinking": "hmm", "signature": SIGNATURE}
    else:
        assert (reasoning_item["id"], reasoning_item["encrypted_content"]) == ("rs_1", SIGNATURE)
    other_models = [other for other in APIS if other != api]
    if client != api:
        other_models.append(f"other-{api}")
    for other_model in other_models:
        TURN_RUNNERS[client](sdks, body | {"model": other_model}, stream)
        assert SIGNATURE.encode() not in gateway.upstream.last_request.raw
        assert b"cw1." not in gateway.upstream.last_request.raw


@for_each_route
@for_each_stream_mode
def test_violation_raises_with_its_message(gateway, sdks, client, api, stream):
    gateway.set_response(**TWO_CALLS)
    with pytest.raises((openai.APIError, anthropic.APIError), match="parallel calls are off"):
        TURN_RUNNERS[client](sdks, build_client_request(client, api, "strict serial"), stream)


@pytest.mark.parametrize("api", APIS)
def test_responses_match_the_published_types(gateway, api):
    from openresponses_types import ResponseResource
    from pydantic import TypeAdapter

    gateway.set_response(**TWO_CALLS)
    sdk_types = {
        "chat": (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        "responses": (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
        "messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    }
    for client, (response_type, event_type) in sdk_types.items():
        if client != api:
            extras = {"reasoning": {"effort": "low"}, "text": {}} if client == "responses" else {}
            body = build_client_request(client, api, **extras)
            response = gateway.send_request(client, body).http_response.json
            response_type.model_validate(response)
            if client == "responses":
                ResponseResource.model_validate(response)
            adapter = TypeAdapter(event_type)
            for value in gateway.send_request(client, body | {"stream": True}).events:
                adapter.validate_python(value)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("model", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_agents_sdk_completes_a_round_trip(gateway, api, model):
    import agents

    requested_skus = []

    @agents.function_tool
    def get_stock(sku: str) -> int:
        """Return the stock of an item."""
        requested_skus.append(sku)
        return 4217

    def select_script(request):
        if b"4217" in request.raw:
            return ResponseScript(calls=(), text="There are 4217.")
        return ResponseScript(
            calls=(("get_stock", '{"sku":"PEN"}'),), reasoning=True, delta_count=3
        )

    gateway.set_response(select_script)
    config = agents.RunConfig(tracing_disabled=True)
    async with openai.AsyncOpenAI(base_url=f"{gateway.server.url}/v1", api_key="unused") as sdk:
        agent = agents.Agent("clerk", tools=[get_stock], model=getattr(agents, model)(api, sdk))
        non_streaming = await agents.Runner.run(agent, "How many pens?", run_config=config)
        streamed = agents.Runner.run_streamed(agent, "How many pens?", run_config=config)
        async for _ in streamed.stream_events():
            pass
    assert non_streaming.final_output == streamed.final_output == "There are 4217."
    assert requested_skus == ["PEN", "PEN"]


@pytest.mark.parametrize("api", APIS)
def test_stream_helpers_assemble_a_custom_call_and_report_a_truncated_one(gateway, sdks, api):
    gateway.set_upstream_json(*build_custom_call_response(api, CUSTOM_INPUT))
    with sdks.openai.chat.completions.stream(
        **build_client_request("chat", api) | {"tools": [CUSTOM_TOOLS["chat"]]}
    ) as response_stream:
        response_stream.until_done()
        (call,) = response_stream.current_completion_snapshot.choices[0].message.tool_calls
        assert call.custom == {"name": "patch", "input": CUSTOM_INPUT}
    with sdks.openai.responses.stream(
        **build_client_request("responses", api) | {"tools": [CUSTOM_TOOLS["responses"]]}
    ) as response_stream:
        assert response_stream.get_final_response().output[0].input == CUSTOM_INPUT
    gateway.set_upstream_json(
        *build_interrupted_response(api, "length", truncated_arguments='{"path":"a')
    )
    with sdks.anthropic.messages.stream(**build_client_request("messages", api)) as response_stream:
        assert "content_block_stop" not in [event.type for event in response_stream]
        assert response_stream.get_final_message().stop_reason == "max_tokens"
