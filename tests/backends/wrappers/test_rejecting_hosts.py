"""Two-turn tool conversations, sent by the official SDKs, on hosts that reject parts of them."""

import contextlib
import itertools
import json

import anthropic
import openai
import pytest

from callwright import Function, ToolLoop
from callwright.backends.hosted import HostedBackend
from callwright.backends.wrappers.composition import wrap_hosted_backend
from tests.engines.agent_requests import BODIES
from tests.support.hosts import ANSWER, HOSTS, TOOL_RESULT
from tests.support.server import run_server_thread

DIALECTS = ("chat", "responses", "messages")
USER_MESSAGE = {"role": "user", "content": "List the directory."}
REMINDER = "Be brief."


@pytest.fixture(scope="module")
def clients(shared_upstream):
    """An OpenAI and an Anthropic client for each upstream dialect."""
    with contextlib.ExitStack() as stack:
        clients_by_dialect = {}
        for dialect in DIALECTS:
            backend = wrap_hosted_backend(HostedBackend(shared_upstream.url, dialect, basic=True))
            url = stack.enter_context(run_server_thread(backend)).url
            options = {"api_key": "key", "max_retries": 0, "timeout": 30}
            clients_by_dialect[dialect] = (
                stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", **options)),
                stack.enter_context(anthropic.Anthropic(base_url=url, **options)),
            )
        yield clients_by_dialect


def get_agent_fields(dialect):
    return {
        key: value for key, value in BODIES[dialect].items() if key not in ("messages", "input")
    }


def run_chat_conversation(client, model, stream):
    fields = get_agent_fields("chat") | {"temperature": 0.2, "top_p": 0.9, "top_k": 40}
    fields |= {"stop": ["a1", "a2", "a3", "a4", "\n\n"], "reasoning_effort": "none"}

    def send_messages(messages):
        arguments = {"model": model, "messages": messages, "extra_body": fields}
        if not stream:
            return client.chat.completions.create(**arguments).choices[0].message
        with client.chat.completions.stream(**arguments) as events:
            return events.get_final_completion().choices[0].message

    message = send_messages([USER_MESSAGE])
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": TOOL_RESULT}
    history = [USER_MESSAGE, message.model_dump(exclude_none=True), result]
    answer = send_messages([*history, {"role": "user", "content": REMINDER}])
    return call.function.name, json.loads(call.function.arguments), answer.content


def run_responses_conversation(client, model, stream):
    def send_items(items):
        arguments = {"model": model, "input": items, "extra_body": get_agent_fields("responses")}
        if not stream:
            return client.responses.create(**arguments)
        return list(client.responses.create(**arguments, stream=True))[-1].response

    items = [{"role": "developer", "content": "You fix code."}, USER_MESSAGE]
    output = send_items(items).output
    call = output[-1]
    items += [item.model_dump(exclude_none=True) for item in output]
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": TOOL_RESULT})
    return call.name, json.loads(call.arguments), send_items(items).output_text


def run_messages_conversation(client, model, stream):
    def send_messages(messages):
        fields = get_agent_fields("messages")
        arguments = {"model": model, "messages": messages, "max_tokens": 1, "extra_body": fields}
        if not stream:
            return client.messages.create(**arguments).content
        with client.messages.stream(**arguments) as events:
            return events.get_final_message().content

    blocks = send_messages([USER_MESSAGE])
    call = blocks[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": TOOL_RESULT}
    history = [
        USER_MESSAGE,
        {"role": "assistant", "content": [block.model_dump(exclude_none=True) for block in blocks]},
        {"role": "user", "content": [result, {"type": "text", "text": REMINDER}]},
    ]
    return call.name, call.input, send_messages(history)[-1].text


def list_conversations():
    """By default, each host gets one streaming conversation, and the client dialects alternate."""
    conversations = []
    for (index, name), dialect, stream in itertools.product(
        enumerate(HOSTS), DIALECTS, (False, True)
    ):
        is_default = stream and dialect == DIALECTS[index % len(DIALECTS)]
        marks = () if is_default else pytest.mark.extended
        conversations.append(pytest.param(name, dialect, stream, marks=marks))
    return conversations


@pytest.mark.parametrize(("host_name", "dialect", "stream"), list_conversations())
def test_conversation_succeeds(clients, upstream, host_name, dialect, stream):
    host = HOSTS[host_name]
    upstream.set_response(host.select_response)
    openai_client, anthropic_client = clients[host.dialect]
    run_conversation, client = {
        "chat": (run_chat_conversation, openai_client),
        "responses": (run_responses_conversation, openai_client),
        "messages": (run_messages_conversation, anthropic_client),
    }[dialect]
    model = f"{host_name}-{dialect}-{stream}"
    expected = ("shell", {"command": "ls -l"}, ANSWER)

    assert run_conversation(client, model, stream) == expected

    upstream.set_response(host.select_response)
    assert run_conversation(client, model, stream) == expected
    assert upstream.request_count == 2  # The rules were remembered.


@pytest.mark.parametrize("host_name", ["mistral", "claude-5.5", "ollama-responses"])
def test_tool_loop_learns_from_rejections(upstream, host_name):
    def shell(command: str) -> str:
        return TOOL_RESULT

    host = HOSTS[host_name]
    upstream.set_response(host.select_response)
    with ToolLoop(upstream.url, [Function(shell)], api=host.dialect, model="mock") as loop:
        outcome = loop.run("List the directory.", temperature=0.5)

    assert outcome.answer == ANSWER
    assert [call.arguments for call in outcome.calls] == [{"command": "ls -l"}]
    assert upstream.request_count > 2
