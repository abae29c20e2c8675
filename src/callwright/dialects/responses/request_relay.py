"""Relays a Responses request to a Responses upstream."""

from typing import override

from callwright.conversation import Json
from callwright.dialects.request_relay import RequestRelay
from callwright.dialects.responses.items import is_converted_reasoning


class ResponsesRequestRelay(RequestRelay):
    history_field = "input"

    @override
    def build_body(self) -> Json:
        body = super().build_body()
        # callwright stores the responses, and has already inserted the previous ones into `input`.
        body.pop("previous_response_id", None)
        if "conversation" not in body:
            body["store"] = False
        return body

    @override
    def _remove_foreign_reasoning(self, history: list[Json]) -> list[Json]:
        return [item for item in history if not is_converted_reasoning(item)]
