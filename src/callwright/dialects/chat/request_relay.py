"""Relays a Chat Completions request to a Chat Completions upstream."""

from typing import override

import msgspec

from callwright.conversation import Json, ToolChoice
from callwright.dialects.downgrade import ALLOWED_TOOLS_REPLACED
from callwright.dialects.request_relay import RequestRelay
from callwright.dialects.signatures import is_encoded_signature
from callwright.jsontext import decode_lossless


class ChatRequestRelay(RequestRelay):
    accepts_unsigned_reasoning = True

    @override
    def build_body(self) -> Json:
        body = super().build_body()
        if self._request.stream:
            # The log and the metrics need the usage, even if the client did not request it.
            options = msgspec.json.decode(body.get("stream_options", b"null")) or {}
            body["stream_options"] = options | {"include_usage": True}
        choice = self._request.tool_choice
        if self._upstream.is_basic and choice and not choice.is_named:
            self._replace_allowed_tools(body, choice)
        return body

    def _replace_allowed_tools(self, body: Json, choice: ToolChoice) -> None:
        self.adjustments.append(ALLOWED_TOOLS_REPLACED)
        body["tool_choice"] = choice.mode
        if choice.names:
            excluded_names = {tool.name for tool in self._request.tools} - set(choice.names)
            body["tools"] = [
                entry
                for entry in decode_lossless(body["tools"])
                if _get_function_name(entry) not in excluded_names
            ]

    @override
    def _remove_foreign_reasoning(self, history: list[Json]) -> list[Json]:
        for message in history:
            details = message.pop("reasoning_details", None) or ()
            native_details = [
                detail for detail in details if not is_encoded_signature(detail.get("data"))
            ]
            if native_details:
                message["reasoning_details"] = native_details
        return history


def _get_function_name(entry: Json) -> str | None:
    if entry.get("type", "function") != "function":
        return None
    name: str = entry["function"]["name"]
    return name
