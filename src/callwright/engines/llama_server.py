"""The request and response formats of llama-server's /completion."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, override

import msgspec
from msgspec import Struct

from callwright.decoding.generation import (
    EngineFinishReason,
    GenerationOutput,
    GenerationRequest,
    ModelConfig,
)
from callwright.dialects.failures import decode_upstream_error
from callwright.engines import api
from callwright.errors import BackendError, RequestError, SetupError
from callwright.events import Usage
from callwright.prompt.special_tokens import is_markup_token

_SAMPLING_FIELD_NAMES = {"max_tokens": "n_predict", "repetition_penalty": "repeat_penalty"}
_FINISH_REASONS: dict[str, EngineFinishReason] = {"eos": "end", "limit": "length"}
# Pre-tokenizers split letters from punctuation, so a token that matches this was added manually.
_BRACKETED_TOKEN = re.compile(r"\s*(?:[^\w\s].*[A-Za-z].*[^\w\s]|<\|.+\|>)")

# /props reports this template for `--chat-template chatml`, and for a model that has none.
_CHATML_TEMPLATE = (
    "{%- for message in messages -%}\n"
    "  {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' -}}\n"
    "{%- endfor -%}\n"
    "{%- if add_generation_prompt -%}\n"
    "  {{- '<|im_start|>assistant\n' -}}\n"
    "{%- endif -%}"
)
_CHATML_TOKENS = frozenset({"<|im_start|>", "<|im_end|>"})
# Build 9222 parses /completion output as a chat message, and fails on invalid UTF-8. This parser
# matches the empty string, so it accepts any output. Later builds ignore the field.
_EMPTY_CHAT_PARSER = '{"parsers":[{"type":"epsilon"}],"rules":{},"root":0}'


class _VocabularyEntry(Struct):
    id: int
    piece: str | list[int]  # A list of bytes if the token is not valid UTF-8.


class _VocabularyResponse(Struct):
    tokens: list[_VocabularyEntry]


class LlamaServerApi(api.EngineApi):
    display_name = "llama-server"
    generation_path = "/completion"

    @override
    async def fetch_model_config(self, tokenizer: str | None) -> ModelConfig:
        if tokenizer:
            raise SetupError("llama-server reports its vocabulary, so omit --tokenizer.")
        props = await api.fetch_json(self._http, "/props", dict[str, Any])
        self._special_tokens = await self._fetch_special_tokens()
        self._token_strings = {token_id: text for text, token_id in self._special_tokens.items()}
        bos_token = props.get("bos_token", "")
        automatic_token_ids = await self._fetch_token_ids(content="", add_special=True)
        config = ModelConfig(
            name=self._model_card.id,
            template=props.get("chat_template") or "",
            tool_template=props.get("chat_template_tool_use"),
            context=props.get("default_generation_settings", {}).get("n_ctx", 0),
            bos_token=bos_token,
            needs_bos=self._special_tokens.get(bos_token) in automatic_token_ids,
            eos_token=props.get("eos_token", ""),
            special_tokens=self._special_tokens,
            grammar_syntax="gbnf",
        )
        _discard_unusable_template(config)
        return config

    @override
    async def tokenize_text(self, text: str) -> list[int]:
        return await self._fetch_token_ids(content=text, add_special=False, parse_special=True)

    @override
    def build_body(self, request: GenerationRequest) -> dict[str, Any]:
        # Even with cache_prompt off, the prompt stays in its slot for the next request to match.
        if request.cache_salt:
            raise RequestError(
                "cache_salt is not supported by llama-server, which shares its prompt cache "
                "between all requests.",
                param="cache_salt",
            )
        body = {
            "prompt": request.prompt,
            "stream": True,
            "cache_prompt": True,
            "return_tokens": True,
            "return_progress": True,  # Progress events keep a long prefill from timing out.
            "chat_parser": _EMPTY_CHAT_PARSER,
            # Without this list, the last event repeats the prompt and the grammar.
            "response_fields": ["stop", "stop_type", "tokens_predicted", "timings"],
            **api.build_sampling_fields(
                request.sampling, _SAMPLING_FIELD_NAMES, seed_count=2**32 - 1
            ),
        }
        if request.constraint:
            body["grammar"] = request.constraint.gbnf(self._special_tokens)
        return body

    @override
    def create_reader(self, request: GenerationRequest) -> api.OutputReader:
        return LlamaServerReader(request, self._token_strings)

    async def _fetch_special_tokens(self) -> dict[str, int]:
        """No endpoint lists them, but /tokenize returns the string of each id that it receives."""
        vocabulary_size = (self._model_card.meta or {}).get("n_vocab")
        if not vocabulary_size:
            raise SetupError("llama-server must be started with one --model, not as a router.")
        body = {"content": list(range(vocabulary_size)), "with_pieces": True}
        vocabulary = await api.fetch_json(self._http, "/tokenize", _VocabularyResponse, body)
        candidates = {
            entry.piece: entry.id
            for entry in vocabulary.tokens
            if isinstance(entry.piece, str) and is_markup_token(entry.piece)
        }
        texts = list(candidates)
        special_encodings = await self._tokenize_batch(texts, vocabulary_size, parse_special=True)
        text_encodings = await self._tokenize_batch(texts, vocabulary_size, parse_special=False)

        special_tokens = {}
        for text, as_special, as_text in zip(texts, special_encodings, text_encodings, strict=True):
            token_id = candidates[text]
            is_control_token = as_special != as_text
            is_added_token = as_special == [token_id] and _BRACKETED_TOKEN.fullmatch(text)
            if is_control_token or is_added_token:
                special_tokens[text] = token_id
        return special_tokens

    async def _tokenize_batch(
        self, texts: Sequence[str], separator_id: int, parse_special: bool
    ) -> list[list[int]]:
        """Tokenize each text in one request. `separator_id` must be outside the vocabulary."""
        content = [item for text in texts for item in (separator_id, text)]
        encodings: list[list[int]] = []
        for token_id in await self._fetch_token_ids(content=content, parse_special=parse_special):
            if token_id == separator_id:
                encodings.append([])
            else:
                encodings[-1].append(token_id)
        return encodings


def _discard_unusable_template(config: ModelConfig) -> None:
    """Replace a `template` that does not describe the model with its tool template, or None."""
    template = config.template or ""
    if template.split() == _CHATML_TEMPLATE.split():
        if not config.tool_template and _CHATML_TOKENS.issubset(config.special_tokens):
            config.details = {"template": "llama-server's built-in ChatML"}
            return
        cause = "llama-server reports its ChatML fallback, and the model has no ChatML tokens."
    elif "{{" in template or "{%" in template:
        return
    else:
        cause = f"llama-server reports {template[:60]!r}, which is not a Jinja template."
    config.template = config.tool_template
    config.missing_template_cause = cause


class _Timings(Struct, gc=False):
    cache_n: int = 0


class _PromptProgress(Struct, gc=False):
    cache: int = 0


class _Chunk(Struct, gc=False):
    content: str = ""
    tokens: list[int] = []
    tokens_predicted: int = 0
    stop: bool = False
    stop_type: str = ""
    timings: _Timings | None = None
    prompt_progress: _PromptProgress | None = None
    error: dict[str, Any] | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class LlamaServerReader(api.OutputReader):
    """Returns special tokens as ids, and stops at the request's end tokens.

    llama-server has no parameter for end token ids, so generation continues after a format's end
    token until the connection is closed.
    """

    def __init__(self, request: GenerationRequest, token_strings: Mapping[int, str]) -> None:
        self._usage = Usage(input_tokens=len(request.prompt))
        self._end_token_ids = request.end_tokens
        self._token_strings = token_strings
        # A special token is buffered, because only the next event shows whether it was EOS.
        self._buffered_token_id: int | None = None

    @override
    def read_payloads(self, payloads: list[bytes]) -> GenerationOutput:
        output = GenerationOutput([], 0)
        usage = self._usage
        for payload in payloads:
            chunk = _decode_chunk(payload)
            if chunk.error:
                raise decode_upstream_error(payload)
            if chunk.prompt_progress:
                # This event's `tokens_predicted` may be that of the slot's previous request.
                usage.cached_tokens = chunk.prompt_progress.cache
                continue
            output.token_count += chunk.tokens_predicted - usage.output_tokens
            usage.output_tokens = chunk.tokens_predicted

            previous_token_id = self._buffered_token_id
            self._buffered_token_id = None
            has_end_token = chunk.stop_type == "eos" or previous_token_id in self._end_token_ids
            if previous_token_id is not None and not has_end_token:
                output.segments.append(previous_token_id)
            if has_end_token or chunk.stop:
                if chunk.timings:
                    usage.cached_tokens = chunk.timings.cache_n
                output.finish_reason = "end" if has_end_token else _parse_stop_type(chunk.stop_type)
                output.usage = usage
                break

            text = chunk.content
            if chunk.tokens and chunk.tokens[-1] in self._token_strings:
                self._buffered_token_id = chunk.tokens[-1]
                text = text.removesuffix(self._token_strings[self._buffered_token_id])
            if text:
                output.segments.append(text)
        output.cached_tokens = usage.cached_tokens
        return output


def _parse_stop_type(stop_type: str) -> EngineFinishReason:
    """No stop strings are sent, so "word" means that --reverse-prompt truncated the turn."""
    if stop_type not in _FINISH_REASONS:
        raise BackendError(f"llama-server ended the turn with stop_type {stop_type!r}.")
    return _FINISH_REASONS[stop_type]
