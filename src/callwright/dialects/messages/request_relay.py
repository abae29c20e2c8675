"""Relays a Messages request to a Messages upstream."""

from typing import override

from callwright.conversation import Json
from callwright.dialects.request_relay import RequestRelay
from callwright.dialects.signatures import is_encoded_signature


class MessagesRequestRelay(RequestRelay):
    @override
    def _remove_foreign_reasoning(self, history: list[Json]) -> list[Json]:
        for message in history:
            content = message["content"]
            if isinstance(content, list):
                message["content"] = [
                    block for block in content if not self._is_foreign_block(block)
                ]
        return [message for message in history if message["content"] != []]

    def _is_foreign_block(self, block: Json) -> bool:
        """Return whether `block` is a thinking block that the upstream did not generate."""
        if block.get("type") not in ("thinking", "redacted_thinking"):
            return False
        signature = block.get("signature") or block.get("data")
        if not signature:
            return not self._upstream.needs_unsigned_reasoning
        return is_encoded_signature(signature)
