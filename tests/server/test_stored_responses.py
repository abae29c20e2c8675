"""Conversations that continue from stored responses and items."""

import concurrent.futures
import itertools
import json

import openai
import pytest

from tests.support.background import wait_until
from tests.support.request_bodies import PATHS, RESPONSES_PATH, build_request_body


@pytest.fixture
def server(start_server, store_path):
    with start_server(
        store={"path": str(store_path), "bytes": 1 << 20, "lock_seconds": 0.1}
    ) as server:
        yield server


def build_stored_request(**fields):
    return build_request_body("responses", store=True, **fields)


def continue_conversation(server, previous, text):
    return server.post(
        RESPONSES_PATH, build_stored_request(input=text, previous_response_id=previous)
    ).json["id"]


def get_user_texts(upstream):
    return [m["content"] for m in upstream.last_request.body["messages"] if m["role"] == "user"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", PATHS)
def test_conversation_continues_from_previous_response_id(start_server, upstream, api, stream):
    with (
        start_server(api) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="x") as client,
    ):

        def create_response(**fields):
            tools = build_request_body("responses")["tools"]
            result = client.responses.create(model="m", tools=tools, stream=stream, **fields)
            return list(result)[-1].response if stream else result

        first = create_response(input="Grüße, 世界", instructions="FIRST RULE")
        assert client.responses.retrieve(first.id).output == first.output
        upstream.set_response(calls=[], text="ANSWER")
        call_id = first.output[0].call_id
        tool_result = {"type": "function_call_output", "call_id": call_id, "output": "RESULT"}
        second = create_response(input=[tool_result], previous_response_id=first.id)
        assert second.previous_response_id == first.id
        client.responses.delete(first.id)
        create_response(input="THANKS", previous_response_id=second.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(first.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.delete(first.id)
        with pytest.raises(openai.BadRequestError) as exception_info:
            create_response(input="again", previous_response_id=first.id)
    assert exception_info.value.code == "previous_response_not_found"
    sent = json.dumps(upstream.last_request.body, ensure_ascii=False)
    positions = [
        sent.index(text) for text in ("Grüße, 世界", "a.txt", "RESULT", "ANSWER", "THANKS")
    ]
    assert positions == sorted(positions)
    assert "FIRST RULE" not in sent
    assert not upstream.last_request.body.get("previous_response_id")
    assert not upstream.last_request.body.get("store")


@pytest.mark.parametrize("type_field", [{"type": "item_reference"}, {}])
def test_item_reference_resolves_to_output_item(server, upstream, type_field):
    upstream.set_response(calls=[], text="EARLIER")
    item = server.post(RESPONSES_PATH, build_stored_request()).json["output"][0]
    items = [{"id": item["id"], **type_field}, {"role": "user", "content": "And?"}]
    assert server.post(RESPONSES_PATH, build_stored_request(input=items)).status == 200
    assert upstream.last_request.body["messages"][-2]["content"] == "EARLIER"
    items[0]["id"] = "msg_unknown"
    response = server.post(RESPONSES_PATH, build_stored_request(input=items))
    assert response.status == 400
    assert "no stored item" in response.text


def test_conversation_continues_with_empty_input(server, upstream):
    body = {
        "model": "m",
        "input": [],
        "previous_response_id": continue_conversation(server, None, "FIRST"),
    }
    upstream.set_response(calls=[], text="MORE")
    assert server.post(RESPONSES_PATH, body).status == 200
    assert get_user_texts(upstream) == ["FIRST"]


@pytest.mark.parametrize("limits", [{"body_bytes": 10_000}, {"json_values": 600}], ids=str)
def test_history_counts_towards_the_limits(start_server, limits):
    items = [{"role": "user", "content": "x"}] * 150
    with start_server(limits=limits) as server:
        response_id = server.post(RESPONSES_PATH, build_stored_request(input=items)).json["id"]
        response = server.post(
            RESPONSES_PATH, build_stored_request(input=items, previous_response_id=response_id)
        )
    assert response.status == 413
    assert "stored history" in response.text


def test_each_turn_is_stored_once(server, upstream):
    texts, response_ids = [f"{turn:<10000}" for turn in range(30)], [None]
    for text in texts:  # A copy of the history for each turn would total 4 times `store.bytes`.
        response_ids.append(continue_conversation(server, response_ids[-1], text))
    assert get_user_texts(upstream) == texts
    assert server.get(f"{RESPONSES_PATH}/{response_ids[1]}").status == 200


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_items_are_kept_while_a_successor_exists(start_server, upstream, store_path, order):
    with start_server(store={"path": str(store_path)}) as server:
        root = continue_conversation(server, None, "PRIVATE")
        response_ids = [
            root,
            continue_conversation(server, root, "left"),
            continue_conversation(server, root, "right"),
        ]
        for deleted_index in order[:2]:
            assert (
                server.send_request(
                    "DELETE", f"{RESPONSES_PATH}/{response_ids[deleted_index]}"
                ).status
                == 200
            )
            assert server.get(f"{RESPONSES_PATH}/{response_ids[deleted_index]}").status == 404
        last = order[2]
        body = build_request_body("responses", input=[], previous_response_id=response_ids[last])
        assert server.post(RESPONSES_PATH, body).status == 200
        assert get_user_texts(upstream) == ["PRIVATE", *[[], ["left"], ["right"]][last]]
        assert server.send_request("DELETE", f"{RESPONSES_PATH}/{response_ids[last]}").status == 200
    assert b"PRIVATE" not in store_path.read_bytes()


def test_response_deleted_during_next_turn_stays_in_history(server, upstream):
    first = continue_conversation(server, None, "first")
    upstream.set_response(delay=0.1)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        second = pool.submit(continue_conversation, server, first, "second")
        wait_until(lambda: upstream.request_count)
        assert server.send_request("DELETE", f"{RESPONSES_PATH}/{first}").status == 200
    upstream.set_response()
    continue_conversation(server, second.result(), "third")
    assert get_user_texts(upstream) == ["first", "second", "third"]


def test_input_is_stored_regardless_of_whitespace(server, upstream):
    upstream.set_response(calls=[], text="Yes.")
    response_id = None
    for text in (b' \r\n"a" ', b" [ \n ] ", b"null", b'\t[ {"role":"user","content":"b"} ]\n'):
        head = json.dumps({"instructions": "Go.", "previous_response_id": response_id}).encode()
        response_id = server.post(RESPONSES_PATH, head[:-1] + b',"input":%b}' % text).json["id"]
    continue_conversation(server, response_id, "c")
    assert get_user_texts(upstream) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("invalid_input", "param"),
    [([{"type": "function_call", "call_id": "c"}], "input[0]"), ([1], "input[0]"), (1, "input")],
)
def test_invalid_input_is_reported_at_its_own_index(server, invalid_input, param):
    previous_id = continue_conversation(server, None, "first")
    body = build_stored_request(input=invalid_input, previous_response_id=previous_id)
    response = server.post(RESPONSES_PATH, body)
    assert response.status == 400
    assert response.json["error"]["param"].startswith(param)


def test_lone_surrogate_is_repaired_before_it_is_stored(server, upstream):
    first_id = continue_conversation(server, None, "first")
    body = build_stored_request(input="a\ud83d", previous_response_id=first_id)
    second = server.post(RESPONSES_PATH, body)
    body = build_stored_request(input="third", previous_response_id=second.json["id"])
    third = server.post(RESPONSES_PATH, body)
    assert get_user_texts(upstream) == ["first", "a\ufffd", "third"]
    assert "surrogate" in second.headers["callwright-adjusted"]
    assert "surrogate" not in third.headers.get("callwright-adjusted", "")
