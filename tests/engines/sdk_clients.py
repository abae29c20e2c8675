"""One interface to each dialect's official SDK, for streaming and non-streaming requests."""

import contextlib
import json

import anthropic
import openai
from msgspec import Struct
from openai.lib.streaming.chat import ChatCompletionStreamState

GREEDY_FIELDS = {"model": "any", "extra_body": {"temperature": 0}}
CHAT_STOP_REASONS = {"stop": "end", "tool_calls": "calls", "length": "length"}
MESSAGES_STOP_REASONS = {"end_turn": "end", "tool_use": "calls", "max_tokens": "length"}


class SdkRequest(Struct, kw_only=True):
    history: list  # Messages in the client's dialect.
    tools: list[dict] = []  # Each has `name`, `description`, `parameters` and `strict`.
    mode: str = "auto"
    named_tool: str | None = None
    allowed_tools: list[str] | None = None
    parallel: bool = True
    response_schema: dict | None = None
    max_tokens: int = 64


class SdkResponse(Struct, kw_only=True):
    text: str
    calls: list[tuple[str, str, dict]]  # The id, name and arguments of each finished call.
    stop_reason: str  # "end", "calls" or "length".
    input_tokens: int
    output_tokens: int
    history_items: list  # The turn, in the form that the next request's history needs.


class ChatClient:
    bad_request_error = openai.BadRequestError

    def __init__(self, url):
        self.sdk = _create_openai_client(url)

    def send_request(self, request, stream):
        fields = GREEDY_FIELDS | {
            "messages": request.history,
            "tools": [{"type": "function", "function": tool} for tool in request.tools],
            "tool_choice": self._build_tool_choice(request),
            "parallel_tool_calls": request.parallel,
            "max_completion_tokens": request.max_tokens,
        }
        if request.response_schema:
            json_schema = _build_json_schema(request.response_schema)
            fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        if stream:
            return self._convert_response(self._collect_stream(fields))
        return self._convert_response(self.sdk.chat.completions.create(**fields))

    def build_tool_result(self, call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    def _build_tool_choice(self, request):
        def build_reference(name):
            return {"type": "function", "function": {"name": name}}

        if request.allowed_tools:
            tools = [build_reference(name) for name in request.allowed_tools]
            allowed_tools = {"mode": request.mode, "tools": tools}
            return {"type": "allowed_tools", "allowed_tools": allowed_tools}
        return build_reference(request.named_tool) if request.named_tool else request.mode

    def _collect_stream(self, fields):
        """Use the SDK's accumulator, without its final step, which raises at the token limit."""
        state = ChatCompletionStreamState()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in self.sdk.chat.completions.create(**fields, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def _convert_response(self, response):
        choice = response.choices[0]
        message = {"role": "assistant", "content": choice.message.content}
        calls = []
        for call in choice.message.tool_calls or ():
            function = {"name": call.function.name, "arguments": call.function.arguments}
            tool_call = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(tool_call)
            # This dialect marks a truncated call only by its invalid arguments.
            with contextlib.suppress(ValueError):
                calls.append((call.id, call.function.name, json.loads(call.function.arguments)))
        return SdkResponse(
            text=choice.message.content or "",
            calls=calls,
            stop_reason=CHAT_STOP_REASONS[choice.finish_reason],
            input_tokens=response.usage.prompt_tokens,
            output_tokens=response.usage.completion_tokens,
            history_items=[message],
        )


class ResponsesClient:
    bad_request_error = openai.BadRequestError

    def __init__(self, url):
        self.sdk = _create_openai_client(url)

    def send_request(self, request, stream):
        fields = GREEDY_FIELDS | {
            "input": request.history,
            "tools": [{"type": "function", **tool} for tool in request.tools],
            "tool_choice": self._build_tool_choice(request),
            "parallel_tool_calls": request.parallel,
            "max_output_tokens": request.max_tokens,
            "store": False,
        }
        if request.response_schema:
            json_schema = _build_json_schema(request.response_schema)
            fields["text"] = {"format": {"type": "json_schema", **json_schema}}
        if stream:
            with self.sdk.responses.stream(**fields) as events:
                return self._convert_response(list(events)[-1].response)
        return self._convert_response(self.sdk.responses.create(**fields))

    def build_tool_result(self, call_id, text):
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    def _build_tool_choice(self, request):
        if request.allowed_tools:
            tools = [{"type": "function", "name": name} for name in request.allowed_tools]
            return {"type": "allowed_tools", "mode": request.mode, "tools": tools}
        if request.named_tool:
            return {"type": "function", "name": request.named_tool}
        return request.mode

    def _convert_response(self, response):
        items = response.output
        calls = [
            (item.call_id, item.name, json.loads(item.arguments))
            for item in items
            if item.type == "function_call" and item.status == "completed"
        ]
        stop_reasons = {"completed": "calls" if calls else "end", "incomplete": "length"}
        return SdkResponse(
            text=response.output_text,
            calls=calls,
            stop_reason=stop_reasons[response.status],
            input_tokens=response.usage.input_tokens,
            output_tokens=response.usage.output_tokens,
            history_items=[item.model_dump(exclude_none=True, warnings=False) for item in items],
        )


class MessagesClient:
    bad_request_error = anthropic.BadRequestError

    def __init__(self, url):
        self.sdk = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)

    def send_request(self, request, stream):
        fields = GREEDY_FIELDS | {
            "messages": request.history,
            "tools": self.convert_tools(request.tools),
            "tool_choice": self._build_tool_choice(request),
            "max_tokens": request.max_tokens,
        }
        if request.response_schema:
            output_format = {"type": "json_schema", "schema": request.response_schema}
            fields["output_config"] = {"format": output_format}
        if not stream:
            response = self.sdk.messages.create(**fields)
            return self._convert_response(response, response.content)
        with self.sdk.messages.stream(**fields) as events:
            finished_count = sum(event.type == "content_block_stop" for event in events)
            response = events.get_final_message()
        return self._convert_response(response, response.content[:finished_count])

    def build_tool_result(self, call_id, text):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        return {"role": "user", "content": [block]}

    def convert_tools(self, tools):
        return [
            {"input_schema" if key == "parameters" else key: value for key, value in tool.items()}
            for tool in tools
        ]

    def _build_tool_choice(self, request):
        choice = {"type": "any" if request.mode == "required" else request.mode}
        if request.named_tool:
            choice = {"type": "tool", "name": request.named_tool}
        if not request.parallel and request.mode != "none":
            choice["disable_parallel_tool_use"] = True
        return choice

    def _convert_response(self, response, finished_blocks):
        usage = response.usage
        tool_blocks = [block for block in finished_blocks if block.type == "tool_use"]
        content = [block.model_dump(exclude_none=True) for block in finished_blocks]
        return SdkResponse(
            text="".join(block.text for block in finished_blocks if block.type == "text"),
            calls=[(block.id, block.name, block.input) for block in tool_blocks],
            stop_reason=MESSAGES_STOP_REASONS[response.stop_reason],
            input_tokens=usage.input_tokens + (usage.cache_read_input_tokens or 0),
            output_tokens=usage.output_tokens,
            history_items=[{"role": "assistant", "content": content}],
        )


CLIENT_CLASSES = {"chat": ChatClient, "responses": ResponsesClient, "messages": MessagesClient}


def _create_openai_client(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="unused", max_retries=0)


def _build_json_schema(schema):
    return {"name": "response", "schema": schema, "strict": True}
