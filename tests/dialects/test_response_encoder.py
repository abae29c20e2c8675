"""What a stream reports from the plan of its turn."""

from anthropic.types import RawMessageStartEvent

from callwright.conversation import Message, Request, Text
from callwright.dialects import DIALECTS
from callwright.policy import plan_self_hosted_request


def test_message_start_has_the_input_tokens_that_are_known():
    request = Request(messages=[Message("user", [Text("Hi")])])
    plan = plan_self_hosted_request(request)
    plan.input_token_count = 42
    writer = DIALECTS["messages"].create_response_writer(request, "m")
    writer.set_plan(plan)
    payload = writer.write_keep_alive().partition(b"data: ")[2]
    assert RawMessageStartEvent.model_validate_json(payload).message.usage.input_tokens == 42
