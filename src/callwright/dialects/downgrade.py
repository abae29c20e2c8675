"""Rewrites a request for an upstream with no custom tools, `allowed_tools` or late system text."""

from msgspec import structs

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.conversation import (
    CUSTOM_INPUT_KEY,
    SYSTEM_ROLES,
    CustomInput,
    Message,
    Request,
    Tool,
    ToolChoice,
)

ALLOWED_TOOLS_REPLACED = Adjustment(
    "tool_choice", AdjustmentAction.REPLACED, "allowed_tools replaced by sending only those tools"
)
_SYSTEM_MESSAGE_REPLACED = Adjustment(
    "messages", AdjustmentAction.REPLACED, "a later system message sent as the user's"
)


def downgrade_request(request: Request) -> tuple[Request, list[Adjustment]]:
    """Return the rewritten copy of a planned `request`, and the adjustments."""
    adjustments = []
    selected_tools = request.tools
    choice = request.tool_choice
    if choice and choice.names and not choice.is_named:
        tools_by_name = {tool.name: tool for tool in request.tools}
        selected_tools = [tools_by_name[name] for name in choice.names]
        choice = ToolChoice(choice.mode)
        adjustments.append(ALLOWED_TOOLS_REPLACED)

    tools = []
    for tool in selected_tools:
        if tool.custom:
            tools.append(_convert_custom_tool(tool, tool.custom))
            detail = f"custom tool {tool.name} wrapped as a function of one string"
            adjustments.append(Adjustment("tools", AdjustmentAction.REPLACED, detail))
        else:
            tools.append(tool)

    messages = _merge_system_messages(request.messages, adjustments)
    return request.copy_with(messages=messages, tools=tools, tool_choice=choice), adjustments


def _convert_custom_tool(tool: Tool, custom_input: CustomInput) -> Tool:
    """Return `tool` as a function whose description includes its grammar."""
    instruction = f"The whole input is the string in `{CUSTOM_INPUT_KEY}`."
    if custom_input.syntax != "text":
        instruction += f" It must match this {custom_input.syntax} grammar:\n"
        instruction += custom_input.definition
    description = f"{tool.description}\n\n{instruction}".lstrip()
    return structs.replace(tool, description=description, custom=None)


def _merge_system_messages(messages: list[Message], adjustments: list[Adjustment]) -> list[Message]:
    """Merge the leading system messages, and convert each later one to a user message.

    Consecutive user messages are merged too.
    """
    merged_messages: list[Message] = []
    for message in messages:
        role = message.role
        if role in ("assistant", "tool"):
            merged_messages.append(message)
            continue
        previous_role = merged_messages[-1].role if merged_messages else None
        if role in SYSTEM_ROLES and previous_role in (None, "system"):
            role = "system"
        elif role in SYSTEM_ROLES:
            role = "user"
            adjustments.append(_SYSTEM_MESSAGE_REPLACED)

        if role == previous_role:
            merged_messages[-1].parts += message.parts
        else:
            merged_messages.append(Message(role, [*message.parts]))
    return merged_messages
