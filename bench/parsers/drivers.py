"""Drivers that wrap the parsers of callwright, SGLang, vLLM and Transformers for timing.

Each peer is called as its server calls it for tool_choice="auto": a new parser per request, special
tokens left in the text, and an empty last step that ends the stream. A driver builds the parser,
feeds it and joins its deltas. Tokenizing, request validation and SSE encoding are excluded.
"""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import NamedTuple

from bench.parsers.tokens import HarmonyTokenizer, SegmentTokenizer
from callwright import Format, Parser, Turn, parse


class ParseResult(NamedTuple):
    content: str
    reasoning: str
    calls: list[tuple[str, str]]  # (name, arguments as JSON text)
    argument_deltas: int = 0  # The number of deltas in which the arguments arrived.
    has_error: bool = False  # The parser reported a malformed or unfinished call.


class PeerFormatNames(NamedTuple):
    """Each peer's name for a format."""

    sglang: str
    vllm: str
    transformers: str | None = None  # A model_type with a built-in response template.
    sglang_reasoning: str | None = None
    vllm_reasoning: str | None = None


PEER_FORMAT_NAMES = {
    "hermes": PeerFormatNames("hermes", "hermes", "qwen2", "qwen3", "qwen3"),
    "qwen25": PeerFormatNames("qwen", "qwen3_json", "qwen2", "qwen3", "qwen3"),
    "qwen3_coder": PeerFormatNames("qwen3_coder", "qwen3_coder", "qwen3_5", "qwen3", "qwen3"),
    "glm45": PeerFormatNames("glm", "glm45", None, "glm45", "glm45"),
    "glm47": PeerFormatNames("glm47", "glm47", None, "glm45", "glm47"),
    "deepseek_v32": PeerFormatNames("deepseekv32", "deepseek_v32"),
    "deepseek_v4": PeerFormatNames("deepseekv4", "deepseek_v4"),
    "minimax_m3": PeerFormatNames("minimax-m3", "minimax_m3"),
    "kimi_k2": PeerFormatNames("kimi_k2", "kimi_k2", None, "kimi_k2", "kimi_k2"),
    "mistral": PeerFormatNames("mistral", "mistral", None, "mistral", "mistral"),
    "llama3": PeerFormatNames("llama3", "llama3_json"),
    "pythonic": PeerFormatNames("pythonic", "pythonic"),
    "gemma4": PeerFormatNames("gemma4", "gemma4", "gemma4", "gemma4", "gemma4"),
    "gpt-oss": PeerFormatNames("gpt-oss", "openai", None, "gpt-oss", "openai_gptoss"),
}

ParseFunction = Callable[[], ParseResult]


class DeltaCollector:
    """Joins deltas as an OpenAI client does: by call index."""

    def __init__(self) -> None:
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.calls: dict[int, tuple[list[str], list[str]]] = {}

    def add_call_delta(self, index: int, name: str | None, arguments: str | None) -> None:
        if index not in self.calls:
            self.calls[index] = ([], [])
        names, deltas = self.calls[index]
        if name:
            names.append(name)
        if arguments:
            deltas.append(arguments)

    def build_result(self) -> ParseResult:
        calls = self.calls.values()
        return ParseResult(
            "".join(self.content),
            "".join(self.reasoning),
            [("".join(names), "".join(deltas)) for names, deltas in calls],
            sum(len(deltas) for _, deltas in calls),
        )


def create_sglang_driver(fmt, tools, chunks, stream=True, reasoning=False) -> ParseFunction:
    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    names = PEER_FORMAT_NAMES[fmt]
    tools = [Tool(**tool) for tool in tools]
    # gpt-oss is always served with its reasoning parser in front.
    reasoning_parser_name = names.sglang_reasoning if reasoning or fmt == "gpt-oss" else None
    output = "".join(chunks)
    steps = [*((text, False) for text in chunks), ("", True)]

    def create_reasoning_parser():
        return reasoning_parser_name and ReasoningParser(
            reasoning_parser_name, tool_call_parser_active=True
        )

    def parse_output() -> ParseResult:
        reasoning_text = ""
        text = output
        calls = []
        reasoning_parser = create_reasoning_parser()
        if reasoning_parser:
            reasoning_text, text = reasoning_parser.parse_non_stream(text)
        parser = FunctionCallParser(tools, names.sglang)
        if parser.has_tool_call(text):
            with contextlib.suppress(Exception):  # On failure, the server returns the raw text.
                text, calls = parser.parse_non_stream(text)
        return ParseResult(
            text or "", reasoning_text or "", [(call.name, call.parameters) for call in calls]
        )

    def parse_stream() -> ParseResult:
        collector = DeltaCollector()
        reasoning_parser = create_reasoning_parser()
        parser = FunctionCallParser(tools, names.sglang)
        for text, is_last in steps:
            if reasoning_parser:
                reasoning_text, text = reasoning_parser.parse_stream_chunk(text)
                if is_last:
                    final_reasoning, final_text = reasoning_parser.parse_stream_end()
                    reasoning_text = (reasoning_text or "") + (final_reasoning or "")
                    text = (text or "") + (final_text or "")
                if reasoning_text:
                    collector.reasoning.append(reasoning_text)
            for content, calls in parser.parse_stream_segments(text or "", finished=is_last):
                if content:
                    collector.content.append(content)
                for call in calls:
                    collector.add_call_delta(call.tool_index, call.name, call.parameters)
        _add_sglang_remainder(parser.detector, collector)
        return collector.build_result()

    return parse_stream if stream else parse_output


def _add_sglang_remainder(detector, collector: DeltaCollector) -> None:
    """Add the unsent arguments of the last call, as SGLang's server does when a stream ends."""
    index = len(detector.prev_tool_call_arr) - 1
    if not 0 <= index < len(detector.streamed_args_for_tool):
        return
    if index in getattr(detector, "incomplete_tool_call_indices", ()):
        return
    arguments = detector.prev_tool_call_arr[index].get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    sent = detector.streamed_args_for_tool[index]
    if arguments != sent and arguments.startswith(sent):
        collector.add_call_delta(index, None, arguments[len(sent) :])


def create_vllm_driver(fmt, tools, chunks, stream=True, reasoning=False) -> ParseFunction:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser.parser_manager import ParserManager

    names = PEER_FORMAT_NAMES[fmt]
    is_harmony = fmt == "gpt-oss"
    parser_class = ParserManager.get_parser(
        tool_parser_name=names.vllm,
        reasoning_parser_name=names.vllm_reasoning if reasoning or is_harmony else None,
        enable_auto_tools=True,
        is_harmony=is_harmony,
    )
    request = ChatCompletionRequest(
        model="m", messages=[{"role": "user", "content": "hi"}], tools=tools, tool_choice="auto"
    )
    tokenizer = HarmonyTokenizer() if is_harmony else SegmentTokenizer(fmt)
    prompt = tokenizer.encode("hi")
    output = "".join(chunks)
    pairs = tokenizer.attach_token_ids(chunks)
    all_ids = [token_id for _, ids in pairs for token_id in ids]
    steps = [(text, ids, number == len(pairs)) for number, (text, ids) in enumerate(pairs, 1)]

    def create_parser():
        return parser_class(tokenizer, request.tools, chat_template_kwargs={})

    def parse_output() -> ParseResult:
        reasoning_text, text, calls = create_parser().parse(
            output, request, enable_auto_tools=True, model_output_token_ids=all_ids
        )
        return ParseResult(
            text or "", reasoning_text or "", [(call.name, call.arguments) for call in calls or ()]
        )

    def parse_stream() -> ParseResult:
        collector = DeltaCollector()
        parser = create_parser()
        for text, ids, is_last in steps:
            delta = parser.parse_delta(text, ids, request, prompt, finished=is_last)
            if delta is None:
                continue
            if delta.content:
                collector.content.append(delta.content)
            if delta.reasoning:
                collector.reasoning.append(delta.reasoning)
            for call in delta.tool_calls or ():
                if call.function:
                    collector.add_call_delta(
                        call.index, call.function.name, call.function.arguments
                    )
        return collector.build_result()

    return parse_stream if stream else parse_output


@functools.cache
def _load_transformers_template(model_type: str):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    from transformers.utils.chat_parsing.response_templates import load_response_template

    spec = next(spec for types, spec in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    return load_response_template(spec)


def create_transformers_driver(fmt, tools, chunks, stream=True, reasoning=False) -> ParseFunction:
    """Return a driver for a format whose response template ships with Transformers.

    The template is compiled once, outside the timing. The server feeds token ids;
    feeding text skips their decoding. Reasoning is always parsed.
    """
    from transformers.utils.chat_parsing.response_parser import ResponseParser, parse_response

    template = _load_transformers_template(PEER_FORMAT_NAMES[fmt].transformers)
    output = "".join(chunks)

    def convert_call(call: dict) -> tuple[str, str]:
        function = call["function"]
        return function["name"], json.dumps(function["arguments"], ensure_ascii=False)

    def parse_output() -> ParseResult:
        message = parse_response(output, template, prefix="", tools=tools)
        calls = [convert_call(call) for call in message.get("tool_calls", ())]
        return ParseResult(message.get("content", ""), message.get("reasoning_content", ""), calls)

    def parse_stream() -> ParseResult:
        collector = DeltaCollector()
        parser = ResponseParser(template, prefix="", tools=tools)
        sinks = {"content": collector.content, "reasoning_content": collector.reasoning}

        def collect_events(events: list[dict]) -> None:
            for event in events:
                if event["type"] == "region_chunk" and event["field"] in sinks:
                    sinks[event["field"]].append(event["text"])
                elif event["type"] == "region_close" and event["field"] == "tool_calls":
                    collector.add_call_delta(len(collector.calls), *convert_call(event["value"]))

        for text in chunks:
            collect_events(parser.feed(text))
        with contextlib.suppress(ValueError, RuntimeError):  # The server drops a truncated call.
            collect_events(parser.finalize()[1])
        return collector.build_result()

    return parse_stream if stream else parse_output


def _convert_turn(turn: Turn) -> ParseResult:
    calls = [(call.name, call.arguments) for call in turn.calls]
    return ParseResult(turn.text, turn.reasoning, calls, 0, bool(turn.malformed or turn.unfinished))


def create_callwright_driver(fmt, tools, chunks, stream=True, reasoning=False) -> ParseFunction:
    """Reasoning is always parsed."""
    named_format = Format.named(fmt)
    output = "".join(chunks)

    def parse_output() -> ParseResult:
        return _convert_turn(parse(named_format, tools, output))

    def parse_stream() -> ParseResult:
        parser = Parser(named_format, tools)
        events = []
        for text in chunks:
            events += parser.feed(text)
        return _convert_turn(Turn.from_events(events + parser.finish()))

    return parse_stream if stream else parse_output


PEER_DRIVERS = {
    "sglang": create_sglang_driver,
    "vllm": create_vllm_driver,
    "transformers": create_transformers_driver,
}
DRIVERS = {"callwright": create_callwright_driver, **PEER_DRIVERS}


def normalize_json(text: str) -> str | None:
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except ValueError:
        return None


def supports_format(peer: str, fmt: str) -> bool:
    return getattr(PEER_FORMAT_NAMES[fmt], peer) is not None
