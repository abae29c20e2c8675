"""Converts the neutral `Request` to a Messages request body."""

import base64
from collections.abc import Sequence
from typing import override
from urllib.parse import unquote_to_bytes

from msgspec import Raw

from callwright.conversation import (
    CacheControl,
    Call,
    File,
    Image,
    Json,
    Part,
    Reasoning,
    Request,
    ResponseFormat,
    Schema,
    Text,
    Tool,
    ToolChoice,
    ToolResult,
)
from callwright.dialects.arguments import to_messages_input
from callwright.dialects.request_encoder import (
    RequestEncoder,
    UpstreamProfile,
    build_format_instruction,
    sanitize_identifier,
)
from callwright.errors import RequestFieldError
from callwright.schema.vendor_subsets import compute_messages_cost

_DEFAULT_MAX_TOKENS = 16384
_TEXT_FILE_PREFIXES = ("data:text/", "data:application/json")
_WIRE_NAMES = {
    "max_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "stop": "stop_sequences",
}
_COMPATIBLE_SERVER_WIRE_NAMES = _WIRE_NAMES | {"chat_template_kwargs": "chat_template_kwargs"}

# The Messages API's limits for one request. The last two are totals over all strict schemas.
_MAX_CACHE_BREAKPOINTS = 4
_MAX_STRICT_TOOLS = 20
_MAX_OPTIONAL_PROPERTIES = 24
_MAX_UNIONS = 16


class MessagesRequestEncoder(RequestEncoder):
    def __init__(self, request: Request, upstream: UpstreamProfile) -> None:
        super().__init__(request, upstream)
        self._cached_blocks: list[Json] = []  # The blocks that have `cache_control`, in order.
        self._strict_tool_count = 0
        self._optional_property_count = 0
        self._union_count = 0

    @override
    def _needs_downgrade(self, upstream: UpstreamProfile) -> bool:
        return True

    @override
    def _sanitize_call_id(self, call_id: str) -> str:
        # This API rejects punctuation in an id.
        return sanitize_identifier(call_id, self.max_call_id_length)

    @override
    def encode_request(self) -> Json:
        request = self._request
        # The response format is first, so that it has priority for the strict schema limits.
        output_config, format_blocks = self._encode_response_format(request.response_format)
        wire_names = _WIRE_NAMES if self._upstream.is_vendor else _COMPATIBLE_SERVER_WIRE_NAMES
        body = self._encode_tool_policy() | self._encode_settings(wire_names)
        system_blocks, messages = self._encode_history()
        body["messages"] = messages
        if system_blocks or format_blocks:
            body["system"] = system_blocks + format_blocks

        self._adjust_sampling_params(body)
        self._add_thinking(body)
        if effort := self._encode_effort():
            output_config["effort"] = effort
        if output_config:
            body["output_config"] = output_config

        self._add_cache_control(body, request.cache)
        for block in self._cached_blocks[:-_MAX_CACHE_BREAKPOINTS]:
            del block["cache_control"]
            detail = f"all but the last {_MAX_CACHE_BREAKPOINTS} dropped"
            self._report_dropped("cache_control", detail)
        return body

    def _adjust_sampling_params(self, body: Json) -> None:
        if "max_tokens" not in body:
            body["max_tokens"] = _DEFAULT_MAX_TOKENS
            detail = f"set to {_DEFAULT_MAX_TOKENS}, as the upstream needs one"
            self._report_replaced("max_tokens", detail)
        if body.get("temperature", 0) > 1:
            body["temperature"] = 1
            self._report_replaced("temperature", "lowered to 1")
        # For vLLM and llama.cpp, a `top_k` of 0 or -1 disables the filter.
        if body.get("top_k", 1) < 1:
            del body["top_k"]

    def _add_thinking(self, body: Json) -> None:
        is_enabled = self._request.thinking.enabled
        choice = self._request.tool_choice
        if is_enabled is None:
            return
        if not is_enabled:
            body["thinking"] = {"type": "disabled"}
        elif choice and choice.mode == "required":
            detail = "left to the upstream, which rejects it with a forced call"
            self._report_dropped("thinking", detail)
        else:
            # By default, newer models return thinking blocks without their text.
            body["thinking"] = {"type": "adaptive", "display": "summarized"}
            for name in ("temperature", "top_p", "top_k"):
                removed_value = body.pop(name, 1)
                if removed_value != 1:
                    detail = "dropped, as the upstream rejects it with thinking"
                    self._report_dropped(name, detail)

    def _encode_effort(self) -> str | None:
        thinking = self._request.thinking
        if thinking.enabled is False:
            return None
        if thinking.effort == "minimal":
            self._report_replaced("reasoning_effort", "minimal replaced by low")
            return "low"
        return thinking.effort

    def _encode_response_format(
        self, response_format: ResponseFormat | None
    ) -> tuple[Json, list[Json]]:
        """Return the fields for `output_config` and the blocks for `system`.

        A format that the upstream would reject becomes an instruction in the system prompt.
        """
        if response_format is None:
            return {}, []
        schema = response_format.schema
        if schema is not None and self._reserve_strict_schema(schema):
            if not response_format.strict:
                detail = "enforced, as the upstream has no non-strict mode"
                self._report_replaced("response_format", detail)
            if response_format.description:
                self._report_dropped("response_format", "its description dropped")
            return {"format": {"type": "json_schema", "schema": schema}}, []

        if response_format.strict:
            self._report_validated("response_format", "asked for in the system text and checked")
        else:
            self._report_replaced("response_format", "asked for in the system text")
        return {}, [{"type": "text", "text": build_format_instruction(response_format)}]

    def _reserve_strict_schema(self, schema: Schema) -> bool:
        """Count `schema` toward the request's limits, or return False if it cannot be strict."""
        cost = compute_messages_cost(schema)
        if cost is None:
            return False
        optional_property_count = self._optional_property_count + cost.optional_property_count
        union_count = self._union_count + cost.union_count
        if optional_property_count > _MAX_OPTIONAL_PROPERTIES or union_count > _MAX_UNIONS:
            return False
        self._optional_property_count = optional_property_count
        self._union_count = union_count
        return True

    def _encode_tool_policy(self) -> Json:
        request = self._request
        if not request.tools:
            return {}
        body: Json = {"tools": [self._encode_tool(tool) for tool in request.tools]}
        if request.tool_choice is not None or request.parallel_tool_calls is not None:
            choice = request.tool_choice or ToolChoice()
            body["tool_choice"] = self._encode_tool_choice(choice, request.parallel_tool_calls)
        return body

    def _encode_tool_choice(self, choice: ToolChoice, parallel_tool_calls: bool | None) -> Json:
        entry: Json
        if choice.names:
            entry = {"type": "tool", "name": self._encode_tool_name(choice.names[0])}
        else:
            entry = {"type": "any" if choice.mode == "required" else choice.mode}
        if parallel_tool_calls is not None and choice.mode != "none":
            entry["disable_parallel_tool_use"] = not parallel_tool_calls
        return entry

    def _encode_tool(self, tool: Tool) -> Json:
        entry = self._encode_name_and_description(tool)
        schema = self._encode_parameters(tool)
        entry["input_schema"] = schema
        if tool.strict:
            if self._strict_tool_count < _MAX_STRICT_TOOLS and self._reserve_strict_schema(schema):
                self._strict_tool_count += 1
                entry["strict"] = True
            else:
                self._report_unenforced_strict(tool)
        return self._add_cache_control(entry, tool.cache)

    def _encode_history(self) -> tuple[list[Json], list[Json]]:
        """Return the values of `system` and `messages`."""
        system_blocks: list[Json] = []
        messages: list[Json] = []
        for message in self._request.messages:
            blocks = self._encode_blocks(message.parts)
            role = "user" if message.role == "tool" else message.role
            if role == "system":
                system_blocks = blocks
            elif messages and messages[-1]["role"] == role:
                messages[-1]["content"] += blocks
            elif blocks:
                messages.append({"role": role, "content": blocks})
            elif role == "user":
                # Without a user message, the model would continue its previous turn.
                messages.append({"role": role, "content": self._build_placeholder_blocks()})

        if not messages:
            detail = "the system text sent as the user's, as there is no other"
            self._report_replaced("messages", detail)
            content = system_blocks or self._build_placeholder_blocks()
            return [], [{"role": "user", "content": content}]
        if messages[-1]["role"] == "assistant" and not self._request.prefill:
            detail = "the upstream will continue the assistant's last turn, or reject the request"
            self._report_replaced("messages", detail)
        return system_blocks, messages

    def _build_placeholder_blocks(self) -> list[Json]:
        self._report_replaced("messages", "an empty message replaced by a placeholder")
        return [{"type": "text", "text": "[No text]"}]

    def _encode_blocks(self, parts: Sequence[Part]) -> list[Json]:
        blocks: list[Json] = []
        for part in parts:
            if type(part) is Text:
                if part.text and not part.text.isspace():  # The upstream rejects blank text.
                    text_block = {"type": "text", "text": part.text}
                    blocks.append(self._add_cache_control(text_block, part.cache))
            elif type(part) is Call:
                blocks.append(self._encode_call(part))
            elif type(part) is ToolResult:
                blocks.append(self._encode_result(part))
            elif isinstance(part, Image | File):
                blocks.append(self._add_cache_control(self._encode_media(part), part.cache))
            elif type(part) is Reasoning:
                thinking_block = self._encode_reasoning(part)
                if thinking_block:
                    blocks.append(thinking_block)
        return blocks

    def _encode_reasoning(self, reasoning: Reasoning) -> Json | None:
        if reasoning.signature is None and self._upstream.needs_unsigned_reasoning:
            return {"type": "thinking", "thinking": reasoning.text, "signature": ""}
        return self._encode_signed_reasoning(reasoning)

    def _encode_call(self, call: Call) -> Json:
        block = {
            "type": "tool_use",
            "id": self._assign_call_id(call),
            "name": self._encode_tool_name(call.name),
            "input": to_messages_input(call.arguments),
        }
        if type(block["input"]) is not Raw:
            self._report_replaced("messages", "arguments that are not an object wrapped in one")
        return self._add_cache_control(block, call.cache)

    def _encode_result(self, result: ToolResult) -> Json:
        call_id, _ = self._pending_calls.popleft()
        block: Json = {"type": "tool_result", "tool_use_id": call_id}
        preceding_cached_count = len(self._cached_blocks)
        if content := self._encode_blocks(result.content):
            block["content"] = content
        if result.is_error:
            block["is_error"] = True

        # The API accepts `cache_control` on a result, but not on the blocks inside it.
        cache = result.cache
        while len(self._cached_blocks) > preceding_cached_count:
            inner_cache = self._cached_blocks.pop().pop("cache_control")
            if cache is None:
                cache = inner_cache
        return self._add_cache_control(block, cache)

    def _encode_media(self, part: Image | File) -> Json:
        source = _encode_media_source(part)
        if isinstance(part, Image):
            if part.detail not in (None, "auto"):
                self._report_dropped("messages", "an image's detail dropped")
            return {"type": "image", "source": source}
        block: Json = {"type": "document", "source": source}
        if part.name:
            block["title"] = part.name
        return block

    def _add_cache_control(self, block: Json, cache: CacheControl) -> Json:
        """Add `cache` to `block` in place, and return `block`."""
        if cache is None:
            return block
        block["cache_control"] = {"type": "ephemeral"}
        ttl = cache.get("ttl")
        if ttl in ("5m", "1h"):
            block["cache_control"]["ttl"] = ttl
        elif ttl:
            self._report_dropped("cache_control", "a lifetime that the upstream lacks dropped")
        self._cached_blocks.append(block)
        return block


def _encode_media_source(part: Image | File) -> Json:
    if not part.url.startswith("data:"):
        return {"type": "url", "url": part.url}
    header, _, data = part.url.partition(",")
    if not header.endswith(";base64"):
        data = base64.b64encode(unquote_to_bytes(data)).decode()
    if type(part) is Image or not header.startswith(_TEXT_FILE_PREFIXES):
        media_type, _, _ = header.removeprefix("data:").partition(";")
        return {"type": "base64", "media_type": media_type, "data": data}

    # The API accepts a base64 document only if it is a PDF, so a text file is sent as text.
    try:
        text = base64.b64decode(data).decode("utf-8-sig")
    except ValueError:
        raise RequestFieldError("A text file in ", "messages", " is not UTF-8.") from None
    return {"type": "text", "media_type": "text/plain", "data": text}
