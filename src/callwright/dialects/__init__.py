"""The three APIs, each with its conversions to and from the neutral model."""

from callwright.dialects.chat import CHAT
from callwright.dialects.dialect import Dialect
from callwright.dialects.messages import MESSAGES
from callwright.dialects.responses import RESPONSES

DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (CHAT, RESPONSES, MESSAGES)}

__all__ = ["DIALECTS", "Dialect"]
