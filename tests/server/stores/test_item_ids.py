"""Which item ids an `item_reference` may use."""

import json

from tests.support.request_bodies import RESPONSES_PATH, build_request_body

USER_MESSAGE = {"role": "user", "content": "Go on."}


def build_stored_request(**fields):
    return build_request_body("responses", store=True, **fields)


def create_item(server, upstream, item_id):
    """Store a relayed response whose output has `item_id`, and return the response's id."""
    content = [{"type": "output_text", "text": "PRIVATE"}]
    item = {"type": "message", "id": item_id, "role": "assistant", "content": content}
    upstream.set_response(raw=json.dumps({"status": "completed", "output": [item]}).encode())
    return server.post(RESPONSES_PATH, {"model": "m", "input": "x"}).json["id"]


def send_reference(server, upstream, item_id, **fields):
    upstream.set_response(calls=[], text="ANSWER")
    items = [{"type": "item_reference", "id": item_id}, USER_MESSAGE]
    return server.post(RESPONSES_PATH, {"model": "m", "input": items, "store": False, **fields})


def test_only_random_item_ids_are_resolved(start_server, upstream):
    predictable_ids = [
        "msg_1",
        "msg_734219",
        "msg_000000000000000000000001",
        "msg_1799404576212239300",
        "item_response_output_message_7",
        "msg_00000000-0000-0000-0000-000000000001",
        "msg_3f9a6c1be07d42a85c0001",
        "msg_3f9a6c1be07d42a85c0002",
    ]
    random_ids = [
        "msg_0a1b7c93e5f24d68006900c4d1e8a7b3f29c5d60e41a8b7c32",
        "msg_0a1b7c93e5f24d68006900c4d7f03e9a1b64c82d5e7f90a1b3",
        "msg_9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d",
        "msg_8f3a1c9e5b7d2a46",
    ]
    with start_server("responses") as server:
        for item_id in predictable_ids + random_ids:
            create_item(server, upstream, item_id)
        for item_id in predictable_ids:
            response = send_reference(server, upstream, item_id)
            assert response.status == 400, item_id
            assert upstream.request_count == 0, item_id
            assert "Send the item itself" in response.text
        for item_id in random_ids:
            assert send_reference(server, upstream, item_id).status == 200
            assert b"PRIVATE" in upstream.last_request.raw


def test_predictable_item_id_is_resolved_within_its_conversation(start_server, upstream):
    with start_server("responses") as server:
        response_id = create_item(server, upstream, "msg_1")
        create_item(server, upstream, "msg_1")
        response = send_reference(server, upstream, "msg_1", previous_response_id=response_id)
    assert response.status == 200
    assert upstream.last_request.raw.count(b"PRIVATE") == 2


def test_repeated_item_id_is_rejected(start_server, upstream, store_path):
    upstream.set_response(calls=[], text="EARLIER")
    with start_server("responses", store={"path": str(store_path)}) as server:
        first_item, other = (
            server.post(RESPONSES_PATH, build_stored_request()).json["output"][0] for _ in range(2)
        )
        assert first_item["id"] == other["id"]
        response = server.post(
            RESPONSES_PATH, build_stored_request(input=[{"id": first_item["id"]}])
        )
    assert response.status == 400
    assert "predictable or repeated" in response.text
