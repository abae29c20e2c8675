"""A model loaded by llama.cpp, with its KV cache, forward pass and metadata."""

import ctypes
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from callwright.backends.embedded.cancellation import CancellationToken
from callwright.backends.embedded.gguf_files import get_model_size
from callwright.backends.embedded.native import AbortFlag, llama, pop_logged_errors
from callwright.backends.embedded.thread_count import ThreadCountController, count_physical_cores
from callwright.backends.embedded.vocabulary import Vocabulary
from callwright.conversation import SamplingParams
from callwright.decoding.generation import ModelConfig
from callwright.errors import BackendError, SetupError

MAX_BATCH_SIZE = 512
MAX_DRAFT_TOKENS = 64  # Per batch. Each may need a row of logits.
MAX_CHECK_ROWS = 32  # Rows of logits per batch for forced tokens in enum and pattern values.

_MAX_DEFAULT_CONTEXT_LENGTH = 32_768
_SPACE_PREFIX_KEY = "tokenizer.ggml.add_space_prefix"
_STATUS_CACHE_FULL = 1  # Returned by llama_decode.
# This is finite so that sampling still works where the grammar allows only suppressed tokens.
_SUPPRESSED_LOGIT = -1e9
_NAMED_TOKEN_KEYS = {
    "unk_token": "tokenizer.ggml.unknown_token_id",
    "pad_token": "tokenizer.ggml.padding_token_id",
    "sep_token": "tokenizer.ggml.seperator_token_id",  # GGUF misspells this key.
    "mask_token": "tokenizer.ggml.mask_token_id",
}

type Logits = NDArray[np.float32]


class BatchSpan(Struct):
    """One sequence's part of a batch: `tokens`, appended to `slot` at `position`."""

    slot: int
    position: int
    tokens: list[int]
    logits_offsets: Sequence[int] = ()  # The indexes in `tokens` whose logits are computed.

    @property
    def end_position(self) -> int:
        return self.position + len(self.tokens)


class ShutdownError(BackendError):
    """The engine was closed while a request was in progress."""

    def __init__(self) -> None:
        super().__init__("The model is shutting down.", status=503)


class LlamaContext:
    """A `llama_model` and its `llama_context`. Only one thread may use it at a time.

    A slot is one of llama.cpp's sequence ids. All slots share a cache of `context_length` tokens.
    """

    def __init__(
        self,
        path: Path,
        *,
        context_length: int | None,
        thread_count: int | None,
        gpu_layer_count: int,
        slot_count: int,
        cancellation: CancellationToken | None = None,
    ) -> None:
        cancellation = cancellation or CancellationToken()
        self.slot_count = slot_count
        self.abort_flag = AbortFlag()  # Once this is set, every forward pass fails.
        self._thread_controller = ThreadCountController(thread_count or count_physical_cores())
        self._uses_gpu = bool(gpu_layer_count and llama.llama_supports_gpu_offload())
        with ExitStack() as resources, cancellation.register_callback(self.abort_flag.set_flag):
            self._model = _load_model(path, gpu_layer_count, cancellation)
            resources.callback(llama.llama_model_free, self._model)
            trained_length: int = llama.llama_model_n_ctx_train(self._model)
            self.context_length = context_length or min(trained_length, _MAX_DEFAULT_CONTEXT_LENGTH)
            if self.context_length > trained_length:
                raise SetupError(
                    f"`context` must be at most {trained_length}, the context length of {path}; "
                    f"received {context_length}."
                )
            self._context = self._create_context()
            resources.callback(llama.llama_free, self._context)
            self._batch = llama.llama_batch_init(MAX_BATCH_SIZE, 0, 1)
            resources.callback(llama.llama_batch_free, self._batch)
            cancellation.raise_if_cancelled()
            self._memory = llama.llama_get_memory(self._context)
            self._sliding_window_size: int = llama.llama_model_n_swa(self._model)
            self.vocabulary = self._read_vocabulary()
            self.supports_rollback = self._probe_rollback()
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def get_model_config(self, name: str) -> ModelConfig:
        vocabulary = self.vocabulary
        template, tool_template = _read_templates(self._model)
        return ModelConfig(
            name=name,
            template=template,
            tool_template=tool_template,
            context=self.context_length,
            bos_token=vocabulary.get_token_string(vocabulary.bos_token),
            eos_token=vocabulary.get_token_string(vocabulary.eos_token),
            named_tokens=_read_named_tokens(self._model),
            needs_bos=llama.llama_vocab_get_add_bos(llama.llama_model_get_vocab(self._model)),
            special_tokens=vocabulary.special_tokens_by_string,
            end_tokens=vocabulary.end_tokens,
            reports_rejections=True,
            details={
                "device": "GPU" if self._uses_gpu else "CPU",
                "threads": str(self._thread_controller.max_thread_count),
            },
            sampling=_read_sampling_defaults(self._model),
        )

    def run_forward_pass(self, spans: Sequence[BatchSpan]) -> list[dict[int, Logits]] | None:
        """Return each span's logits by offset, or None if the cache is full.

        The arrays are views of llama.cpp's memory, and are valid only until the next pass.
        """
        first_rows = self._fill_batch(spans)
        status = self._decode_batch()
        if status == _STATUS_CACHE_FULL:
            return None
        if status and self.abort_flag.is_set():
            raise ShutdownError
        if status:
            message = f"The forward pass failed with status {status}: {pop_logged_errors()}"
            raise BackendError(message, status=500)
        return [
            {offset: self._get_logits(first_row + offset) for offset in span.logits_offsets}
            for first_row, span in zip(first_rows, spans, strict=True)
        ]

    def can_resume(self, slot: int, cached_length: int, prefix_length: int) -> bool:
        """Whether `slot`, which has `cached_length` tokens, can continue after `prefix_length`."""
        if not self.supports_rollback:
            return prefix_length == cached_length
        if not self._sliding_window_size:
            return True
        # llama.cpp may overwrite the tokens that have left the sliding window.
        oldest_position: int = llama.llama_memory_seq_pos_min(self._memory, slot)
        window_start = max(0, prefix_length + 1 - self._sliding_window_size)
        return 0 <= oldest_position <= window_start

    def truncate_slot(self, slot: int, length: int) -> bool:
        """Keep the first `length` tokens. Return False, with no change, if unsupported."""
        return bool(llama.llama_memory_seq_rm(self._memory, slot, length, -1))

    def copy_slot(self, source: int, target: int) -> None:
        """Make the empty slot `target` share the tokens of `source`. No memory is copied."""
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def _fill_batch(self, spans: Sequence[BatchSpan]) -> list[int]:
        """Write `spans` to the batch, and return the row at which each starts."""
        # Each access to a ctypes field allocates an object, so the fields are read once.
        tokens = self._batch.token
        positions = self._batch.pos
        logits_flags = self._batch.logits
        slot_counts = self._batch.n_seq_id
        slots = self._batch.seq_id
        first_rows = []
        row = 0
        for span in spans:
            first_rows.append(row)
            for position, token in enumerate(span.tokens, span.position):
                tokens[row] = token
                positions[row] = position
                logits_flags[row] = False
                slot_counts[row] = 1
                slots[row][0] = span.slot
                row += 1
            for offset in span.logits_offsets:
                logits_flags[first_rows[-1] + offset] = True
        self._batch.n_tokens = row
        return first_rows

    def _decode_batch(self) -> int:
        thread_count = self._thread_controller.thread_count
        llama.llama_set_n_threads(self._context, thread_count, thread_count)
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        status: int = llama.llama_decode(self._context, self._batch)
        llama.llama_synchronize(self._context)
        if not self._uses_gpu:
            wall_seconds = time.perf_counter() - wall_start
            self._thread_controller.record_pass(wall_seconds, time.process_time() - cpu_start)
        return status

    def _get_logits(self, row: int) -> Logits:
        pointer = llama.llama_get_logits_ith(self._context, row)
        logits = np.ctypeslib.as_array(pointer, (len(self.vocabulary.token_bytes),))
        if suppressed_tokens := self.vocabulary.suppressed_tokens:
            logits[suppressed_tokens] = _SUPPRESSED_LOGIT
        return logits

    def _probe_rollback(self) -> bool:
        """Whether a slot's last tokens can be removed, which recurrent state does not allow."""
        self.run_forward_pass([BatchSpan(0, 0, [0, 0], [1])])
        supports_rollback = self.truncate_slot(0, 1)
        self.truncate_slot(0, 0)
        return supports_rollback

    def _read_vocabulary(self) -> Vocabulary:
        handle = llama.llama_model_get_vocab(self._model)
        is_sentencepiece = llama.llama_vocab_type(handle) == llama.LLAMA_VOCAB_TYPE_SPM
        has_space_prefix = _read_metadata(self._model, _SPACE_PREFIX_KEY) != "false"
        return Vocabulary(handle, is_sentencepiece and has_space_prefix)

    def _create_context(self) -> Any:
        params = llama.llama_context_default_params()
        # llama.cpp caps the batch size at n_ctx, and aborts the process on a larger batch.
        params.n_ctx = max(self.context_length, MAX_BATCH_SIZE)
        params.n_batch = params.n_ubatch = MAX_BATCH_SIZE
        params.n_outputs_max = MAX_DRAFT_TOKENS + MAX_CHECK_ROWS + self.slot_count
        params.abort_callback = self.abort_flag.callback
        params.abort_callback_data = self.abort_flag.callback_data
        params.n_threads = params.n_threads_batch = self._thread_controller.max_thread_count
        params.n_seq_max = self.slot_count
        # With one pool for all slots, they can share a prefix and memory use is constant.
        params.kv_unified = params.swa_full = True
        context = llama.llama_init_from_model(self._model, params)
        if not context:
            raise SetupError(
                f"Cannot allocate a context of {self.context_length} tokens. A smaller `context` "
                f"needs less memory. Cause: {pop_logged_errors()}"
            )
        return context


def read_prompt_config(path: Path, context_length: int) -> ModelConfig:
    """Return the part of the model's config that renders prompts, without loading its weights."""
    model = _load_model(path, 0, CancellationToken(), vocab_only=True)
    try:
        vocabulary = llama.llama_model_get_vocab(model)
        template, tool_template = _read_templates(model)
        return ModelConfig(
            name=path.name,
            template=template,
            tool_template=tool_template,
            context=context_length,
            bos_token=_read_token_string(vocabulary, llama.llama_vocab_bos(vocabulary)) or "",
            eos_token=_read_token_string(vocabulary, llama.llama_vocab_eos(vocabulary)) or "",
            named_tokens=_read_named_tokens(model),
        )
    finally:
        llama.llama_model_free(model)


def _read_metadata(model: Any, key: str) -> str:
    """Return a short metadata value as text, or "" if the file does not have `key`."""
    buffer = ctypes.create_string_buffer(64)
    llama.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer))
    return buffer.value.decode()


def _read_sampling_defaults(model: Any) -> SamplingParams:
    """Return the file's `general.sampling` values, with llama.cpp's defaults for missing ones."""

    def read_number(key: str, default: float) -> float:
        return float(_read_metadata(model, f"general.sampling.{key}") or default)

    return SamplingParams(
        temperature=read_number("temp", 0.8),
        top_p=read_number("top_p", 0.95),
        top_k=int(read_number("top_k", 40)),
        min_p=read_number("min_p", 0.05),
        repetition_penalty=read_number("penalty_repeat", 1),
    )


def _read_templates(model: Any) -> tuple[str | None, str | None]:
    """Return the default and `tool_use` templates. If only `tool_use` exists, it is the default."""
    default = llama.llama_model_chat_template(model, None)
    tool_use = llama.llama_model_chat_template(model, b"tool_use")
    if default and tool_use:
        return default.decode(), tool_use.decode()
    template = default or tool_use
    return (template.decode() if template else None), None


def _read_named_tokens(model: Any) -> dict[str, str]:
    vocabulary = llama.llama_model_get_vocab(model)
    named_tokens = {}
    for name, key in _NAMED_TOKEN_KEYS.items():
        string = _read_token_string(vocabulary, int(_read_metadata(model, key) or -1))
        if string is not None:
            named_tokens[name] = string
    return named_tokens


def _read_token_string(vocabulary: Any, token: int) -> str | None:
    if not 0 <= token < llama.llama_vocab_n_tokens(vocabulary):
        return None
    text: bytes = llama.llama_vocab_get_text(vocabulary, token)
    return text.decode(errors="replace")


def _load_model(
    path: Path, gpu_layer_count: int, cancellation: CancellationToken, vocab_only: bool = False
) -> Any:
    # Vocabulary adds SentencePiece's leading space to prompts, because grammars and drafts must not
    # get one. The second, zeroed element terminates the array.
    overrides = (llama.llama_model_kv_override * 2)()
    overrides[0].key = _SPACE_PREFIX_KEY.encode()
    overrides[0].tag = llama.LLAMA_KV_OVERRIDE_TYPE_BOOL
    params = llama.llama_model_default_params()
    params.kv_overrides = overrides
    params.n_gpu_layers = gpu_layer_count
    params.vocab_only = vocab_only
    # llama.cpp calls this for each tensor, and aborts the load if it returns false.
    params.progress_callback = llama.llama_progress_callback(
        lambda _progress, _data: not cancellation.is_cancelled
    )
    # llama.cpp repacks the weights for the CPU, and a memory-mapped file would stay resident beside
    # that copy. The file is therefore mapped only if the model might not fit in memory.
    if get_model_size(path) < _get_physical_memory_size() / 4:
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE
    model = llama.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise SetupError(f"Cannot load {path}: {pop_logged_errors()}")
    return model


def _get_physical_memory_size() -> int:
    """Return the size in bytes, or 0 on a platform that does not report it."""
    if os.name != "posix":
        return 0
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
