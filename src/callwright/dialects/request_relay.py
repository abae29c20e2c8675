"""The base class for relaying a client's raw request to an upstream of the same dialect."""

from abc import ABC, abstractmethod
from typing import ClassVar

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.conversation import Json, Reasoning, Request
from callwright.dialects.request_encoder import UpstreamProfile
from callwright.jsontext import decode_lossless

_REASONING_DROPPED = Adjustment(
    "messages", AdjustmentAction.DROPPED, "reasoning from another provider left out"
)


class RequestRelay(ABC):
    """Relays one request. Only the fields that must change are decoded."""

    history_field: ClassVar[str] = "messages"
    accepts_unsigned_reasoning: ClassVar[bool] = False

    def __init__(self, request: Request, upstream: UpstreamProfile) -> None:
        if request.raw is None or request.is_edited:
            raise ValueError("Only an unedited request that a dialect decoded can be relayed.")
        self.adjustments: list[Adjustment] = []
        self._request = request
        self._raw_fields = request.raw.fields
        self._upstream = upstream

    def build_body(self) -> Json:
        """Return the client's fields with the upstream's model, and without foreign reasoning."""
        body: Json = {**self._raw_fields, "model": self._upstream.model}
        if self._has_foreign_reasoning():
            history = decode_lossless(body[self.history_field])
            body[self.history_field] = self._remove_foreign_reasoning(history)
            self.adjustments.append(_REASONING_DROPPED)
        return body

    @abstractmethod
    def _remove_foreign_reasoning(self, history: list[Json]) -> list[Json]:
        """Remove the reasoning that another back end generated, which the upstream would reject."""

    def _has_foreign_reasoning(self) -> bool:
        for message in self._request.messages:
            if message.role != "assistant":
                continue
            for part in message.parts:
                if type(part) is Reasoning and self._is_foreign(part):
                    return True
        return False

    def _is_foreign(self, reasoning: Reasoning) -> bool:
        signature = reasoning.signature
        if signature is None:
            return not (self.accepts_unsigned_reasoning or self._upstream.needs_unsigned_reasoning)
        # A signature has a provider only if callwright encoded it for a client of another dialect.
        return bool(signature.provider) or signature.dialect != self._upstream.dialect
