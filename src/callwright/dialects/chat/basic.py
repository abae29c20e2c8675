"""Detects basic Chat Completions servers, and the requests that they cannot serve unchanged.

Most servers other than OpenAI's are basic: they have no custom tools and no `allowed_tools`, and
their model's chat template may accept only one system message, at the start.
"""

from callwright.conversation import SYSTEM_ROLES, Json, Request

# The `owned_by` values of llama-server, Ollama and LM Studio.
_BASIC_SERVER_OWNERS = ("llamacpp", "library", "organization_owner")


def is_basic_model(entry: Json) -> bool:
    """Return whether `entry`, from a server's model list, identifies a basic server."""
    # vLLM and SGLang add `max_model_len`.
    return entry.get("owned_by") in _BASIC_SERVER_OWNERS or "max_model_len" in entry


def uses_non_basic_features(request: Request) -> bool:
    """Return whether `request` uses a feature that a basic server lacks."""
    choice = request.tool_choice
    has_allowed_tools = choice is not None and choice.names is not None and not choice.is_named
    if has_allowed_tools or any(tool.custom for tool in request.tools):
        return True
    # A relayed request keeps its system messages, because its client chose them for this dialect.
    if request.raw and request.raw.dialect == "chat" and not request.is_edited:
        return False
    return any(message.role in SYSTEM_ROLES for message in request.messages[1:])
