"""Repairing a conversation for a model that did not generate it."""

import copy
import random

import pytest

from callwright.conversation import Call, Image, Message, ProviderData, Text, ToolResult
from callwright.errors import RequestError
from callwright.policy.history_repair import repair_history

IMAGE = Image("data:image/png;base64,AAAA")


def generate_messages(rng):
    """Return a user message, a turn with its results, or only one half of that pair."""
    call_ids = rng.choices("ab", k=rng.choice([0, 1, 1, 2]))
    content = [IMAGE if rng.random() < 0.1 else Text("x")]
    calls = Message("assistant", [*content, *(Call(call_id, "f", "{}") for call_id in call_ids)])
    results = Message("tool", [ToolResult(call_id, content) for call_id in call_ids])
    user_message = Message("user", [Text("x")])
    return rng.choice([[calls, results]] * 4 + [[calls], [results], [user_message]])


def test_fast_path_agrees_with_full_repair_and_input_is_unchanged():
    rng = random.Random(0)
    # This message is always dropped, so prepending it forces the full repair.
    dropped_message = Message("assistant", [ProviderData("responses", {"type": "unknown"})])
    fast_path_count = 0
    for _ in range(500):
        history = [message for _ in range(3) for message in generate_messages(rng)]
        original = copy.deepcopy(history)
        messages, adjustments = repair_history(history, supports_media=False)
        expected_messages, expected_adjustments = repair_history(
            [dropped_message, *history], supports_media=False
        )
        assert messages == expected_messages
        assert adjustments == expected_adjustments[1:]
        assert history == original
        fast_path_count += messages is history
    assert 20 < fast_path_count < 480


def test_unsupported_content_outside_user_messages_is_replaced_or_dropped():
    unknown_item = ProviderData("responses", {"type": "novel"})
    history = [
        Message("assistant", [unknown_item, Call("c", "f", "{}")]),
        Message("tool", [ToolResult("c", [IMAGE])]),
    ]
    messages, adjustments = repair_history(history, supports_media=False)
    assert "image left out" in messages[1].parts[0].content[0].text
    assert list(map(str, adjustments)) == [
        "messages: novel left out",
        "messages: image replaced by a placeholder",
    ]


def test_user_image_is_rejected_only_for_a_text_model():
    history = [Message("user", [IMAGE])]
    assert repair_history(history, supports_media=True) == (history, [])
    with pytest.raises(RequestError, match="image"):
        repair_history(history, supports_media=False)
