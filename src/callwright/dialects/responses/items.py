"""Item types of the Responses API that both requests and responses contain."""

from callwright.conversation import Json
from callwright.dialects.signatures import is_encoded_signature

CALL_TYPES = ("function_call", "custom_tool_call")
TOOL_SEARCH = "tool_search"
# The id prefix of the reasoning items that callwright creates. No provider recognizes these ids.
GENERATED_REASONING_ID_PREFIX = "rs_cw"


def is_call(item_type: object, execution: object) -> bool:
    """Return whether an item is a `Call` in the neutral model: a call to a client-defined tool."""
    return item_type in CALL_TYPES or (item_type == "tool_search_call" and execution == "client")


def is_converted_reasoning(item: Json) -> bool:
    """Return whether `item` is reasoning that callwright created from another back end's output."""
    if item.get("type") != "reasoning":
        return False
    has_generated_id = str(item.get("id")).startswith(GENERATED_REASONING_ID_PREFIX)
    return has_generated_id or is_encoded_signature(item.get("encrypted_content"))
