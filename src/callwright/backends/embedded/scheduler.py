"""Continuous batching: admits requests, and builds the forward passes that they share."""

import logging
import queue
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from callwright.backends.embedded.generation_state import GenerationState
from callwright.backends.embedded.kv_cache import GENERATION_PROMPT_TOKENS, KVCacheManager
from callwright.backends.embedded.llama_context import (
    MAX_BATCH_SIZE,
    MAX_CHECK_ROWS,
    MAX_DRAFT_TOKENS,
    BatchSpan,
    LlamaContext,
    Logits,
    ShutdownError,
)
from callwright.backends.embedded.prefixes import get_common_prefix_length
from callwright.backends.embedded.speculative.drafter import DraftToken
from callwright.backends.embedded.speculative.latency_model import ATTENTION_TILE_SIZE, LatencyModel
from callwright.errors import BackendError

_logger = logging.getLogger(__name__)

# Prompts are prefilled in chunks. A chunk is short while other requests wait for their next token.
_MIXED_PREFILL_SECONDS = 0.5
_MIXED_PREFILL_STEP = 16
_PURE_PREFILL_SECONDS = 3.0
_PURE_PREFILL_STEP = ATTENTION_TILE_SIZE
# A request with at most this many uncached tokens is decoding. One with more is prefilling.
_MAX_DECODE_TOKENS = 16
# A request waits if a running one is about to cache at least this many more tokens of its prefix.
_MIN_PENDING_PREFIX_TOKENS = 32


class _RunningRequest(Struct, eq=False):
    state: GenerationState
    slot: int
    shared_length: int  # The prefix that it shares with a request that started earlier.
    checkpoint_positions: list[int]  # Ascending. Empty if the model supports rollback.
    last_scheduled_time: float = 0.0


class _BatchEntry(Struct):
    request: _RunningRequest
    span: BatchSpan
    is_sampling: bool  # Whether a token is sampled after the span's known tokens.


class Scheduler:
    """`run_loop` is the inference thread. The other public methods are thread-safe."""

    def __init__(
        self, context: LlamaContext, latency_model: LatencyModel, max_running_count: int
    ) -> None:
        self._context = context
        self._latency_model = latency_model
        self._max_running_count = max_running_count
        self._cache = KVCacheManager(context)
        self._input_queue: queue.SimpleQueue[GenerationState | None] = queue.SimpleQueue()
        self._waiting: deque[GenerationState] = deque()
        self._running: list[_RunningRequest] = []
        self._is_cache_full = False  # A request was preempted, and none has finished since.

    def add_request(self, state: GenerationState) -> None:
        self._input_queue.put(state)

    def request_shutdown(self) -> None:
        self._input_queue.put(None)

    def run_loop(self) -> None:
        """Run forward passes until `request_shutdown`, and then fail the unfinished requests."""
        while self._receive_requests():
            self._remove_cancelled_requests()
            try:
                self._admit_requests()
                if self._running:
                    self._run_batch()
            except Exception as error:
                if not self._context.abort_flag.is_set():
                    _logger.exception("A forward pass failed.")
                self._fail_running_requests(error)
        for state in [*self._waiting, *(request.state for request in self._running)]:
            state.report_error(ShutdownError())

    def _receive_requests(self) -> bool:
        """Drain the input queue, blocking while there is no work. Return False on shutdown."""
        while not self._input_queue.empty() or not (self._running or self._waiting):
            state = self._input_queue.get()
            if state is None:
                return False
            self._waiting.append(state)
        return True

    def _remove_cancelled_requests(self) -> None:
        self._waiting = deque(state for state in self._waiting if not state.is_cancelled)
        for request in self._running.copy():
            if request.state.is_cancelled:
                self._remove_request(request)

    def _fail_running_requests(self, error: Exception) -> None:
        for request in self._running.copy():
            self._cache.clear_slot(request.slot)
            self._remove_request(request)
            request.state.report_error(error)

    def _admit_requests(self) -> None:
        """Start waiting requests in order, while there is a slot and cache capacity for them."""
        for state in self._waiting.copy():
            if len(self._running) == self._max_running_count:
                return
            shared_length = self._get_shared_length(state)
            if not self._has_cache_capacity(len(state.tokens) - shared_length):
                return
            match_length = self._cache.get_longest_match(state.tokens, state.salt_digest)
            if shared_length - match_length < _MIN_PENDING_PREFIX_TOKENS:
                self._waiting.remove(state)
                self._start_request(state, shared_length, match_length)

    def _get_shared_length(self, state: GenerationState) -> int:
        """Return the longest prefix shared with a running request, whether or not it is cached."""
        lengths = (
            get_common_prefix_length(state.tokens, request.state.tokens)
            for request in self._running
            if request.state.salt_digest == state.salt_digest
        )
        return max(lengths, default=0)

    def _has_cache_capacity(self, token_count: int) -> bool:
        if not self._running:
            return True
        if self._is_cache_full:
            return False
        total_count = sum(len(request.state.tokens) for request in self._running)
        shared_count = sum(request.shared_length for request in self._running[1:])
        return total_count - shared_count + token_count <= self._context.context_length

    def _start_request(self, state: GenerationState, shared_length: int, match_length: int) -> None:
        try:
            tokens = state.tokens[: state.next_logits_index]
            slot = self._cache.acquire_slot(tokens, state.salt_digest)
        except Exception as error:
            state.report_error(error)  # It is neither waiting nor running, so nothing else would.
            raise
        cached_length = self._cache.get_length(slot)
        if state.cached_token_count is None:  # A preempted request keeps its first count.
            state.cached_token_count = min(cached_length, state.prompt_length)
        checkpoint_positions = []
        if not self._context.supports_rollback:
            # Later prompts are likely to diverge where this one did, or at the end of its history.
            history_length = state.prompt_length - GENERATION_PROMPT_TOKENS
            for position in sorted({match_length, history_length}):
                if cached_length < position < len(state.tokens):
                    checkpoint_positions.append(position)
        shared_length = min(shared_length, cached_length)
        self._running.append(_RunningRequest(state, slot, shared_length, checkpoint_positions))

    def _run_batch(self) -> None:
        entries = self._schedule_known_tokens()
        if self._context.supports_rollback:  # Draft and padding tokens must be removable.
            self._add_drafts_and_padding(entries)
        spans = [entry.span for entry in entries]
        while True:
            start_time = time.perf_counter()
            results = self._context.run_forward_pass(spans)
            if results is not None:
                break
            if not self._cache.evict_tokens():
                self._preempt_newest_request()
                return
        self._latency_model.record_pass(spans, time.perf_counter() - start_time)
        for entry, logits_by_offset in zip(entries, results, strict=True):
            self._process_result(entry.request, entry.span, logits_by_offset)

    def _process_result(
        self, request: _RunningRequest, span: BatchSpan, logits_by_offset: dict[int, Logits]
    ) -> None:
        """Sample from one span's logits, and remove its rejected draft tokens from the cache."""
        state = request.state
        self._cache.append_tokens(request.slot, span.tokens)
        if request.checkpoint_positions and request.checkpoint_positions[0] == span.end_position:
            self._cache.save_checkpoint(request.slot)
            del request.checkpoint_positions[0]

        draft = span.tokens[len(state.tokens) - span.position :]
        logits_by_index = {
            span.position + offset + 1: logits for offset, logits in logits_by_offset.items()
        }
        with _isolate_errors(state):
            state.process_logits(logits_by_index, draft)
            state.emit_output()

        # The token before the next needed logits stays uncached, so that a pass can compute them.
        cacheable_end = None if state.is_finished else state.next_logits_index - 1
        cacheable_tokens = state.tokens[span.position : cacheable_end]
        accepted_count = get_common_prefix_length(span.tokens, cacheable_tokens)
        self._cache.truncate_slot(request.slot, span.position + accepted_count)
        if state.is_finished:
            self._remove_request(request)

    def _schedule_known_tokens(self) -> list[_BatchEntry]:
        """Schedule every decoding request, and then prefill chunks in round-robin order."""
        decoding = []
        prefilling = []
        for request in self._running:
            if self._count_uncached_tokens(request) <= _MAX_DECODE_TOKENS:
                decoding.append(request)
            else:
                prefilling.append(request)
        prefilling.sort(key=lambda request: request.last_scheduled_time)

        token_budget = self._compute_token_budget(decoding, prefilling)
        check_row_budget = MAX_CHECK_ROWS
        entries = []
        for request in decoding + prefilling:
            state = request.state
            start = self._cache.get_length(request.slot)
            end = min(state.last_logits_index, start + token_budget, *request.checkpoint_positions)
            logits_indexes = [index for index in state.unchecked_indexes if index <= end]
            if len(logits_indexes) > check_row_budget:
                end = logits_indexes[check_row_budget] - 1
                del logits_indexes[check_row_budget:]
            if end <= start:
                continue
            token_budget -= end - start
            check_row_budget -= len(logits_indexes)
            request.last_scheduled_time = time.monotonic()
            is_sampling = end == len(state.tokens) and not state.stop_reason
            if is_sampling:
                logits_indexes.append(end)
            logits_offsets = [index - 1 - start for index in logits_indexes]
            span = BatchSpan(request.slot, start, state.tokens[start:end], logits_offsets)
            entries.append(_BatchEntry(request, span, is_sampling))
        return entries

    def _compute_token_budget(
        self, decoding: list[_RunningRequest], prefilling: list[_RunningRequest]
    ) -> int:
        """Return the batch size that covers `decoding` and one prefill chunk."""
        max_seconds = _MIXED_PREFILL_SECONDS if decoding else _PURE_PREFILL_SECONDS
        step = _MIXED_PREFILL_STEP if decoding else _PURE_PREFILL_STEP
        position = self._cache.get_length(prefilling[0].slot) if prefilling else 0
        budget = sum(map(self._count_uncached_tokens, decoding))
        budget += self._latency_model.find_max_batch_size(max_seconds, position, step)
        budget = min(MAX_BATCH_SIZE, budget - budget % step)
        if not decoding:
            # A remainder of less than one step would be an inefficient batch, so include it now.
            uncached_count = self._count_uncached_tokens(prefilling[0])
            if uncached_count < min(MAX_BATCH_SIZE, budget + step):
                return max(budget, uncached_count)
        return budget

    def _count_uncached_tokens(self, request: _RunningRequest) -> int:
        return request.state.last_logits_index - self._cache.get_length(request.slot)

    def _add_drafts_and_padding(self, entries: list[_BatchEntry]) -> None:
        """Add the draft tokens that are expected to save time, and pad to a faster batch size."""
        sampling_entries = [entry for entry in entries if entry.is_sampling]
        proposals: list[tuple[DraftToken, BatchSpan]] = []
        for entry in sampling_entries:
            state = entry.request.state
            with _isolate_errors(state):
                draft = state.propose_draft(MAX_DRAFT_TOKENS // len(sampling_entries))
                proposals += [(draft_token, entry.span) for draft_token in draft]
        # The sort is stable and probabilities never increase, so each draft keeps its order.
        proposals.sort(key=lambda proposal: -proposal[0].probability)

        spans = [entry.span for entry in entries]
        plan = self._latency_model.plan_batch(
            required_count=sum(len(span.tokens) for span in spans),
            draft_tokens=[draft_token for draft_token, _ in proposals],
            sequence_count=len(sampling_entries),
            position=max(span.position for span in spans),
        )
        for draft_token, span in proposals[: plan.draft_count]:
            span.tokens.append(draft_token.token)
            if draft_token.needs_logits:
                span.logits_offsets = [*span.logits_offsets, len(span.tokens) - 1]
        # Attention is cheapest at the lowest position.
        padded_span = min(spans, key=lambda span: span.position)
        if padded_span.end_position + plan.padding_count <= self._context.context_length:
            padded_span.tokens += [0] * plan.padding_count

    def _preempt_newest_request(self) -> None:
        """Return the newest request to the queue, because the running ones exceed the cache."""
        if len(self._running) == 1:
            message = (
                f"The KV cache of {self._context.context_length} tokens has no capacity for this "
                f"request's {len(self._running[0].state.tokens)} tokens."
            )
            raise BackendError(message, status=500)
        newest = self._running[-1]
        self._remove_request(newest)
        self._waiting.appendleft(newest.state)
        self._is_cache_full = True

    def _remove_request(self, request: _RunningRequest) -> None:
        self._running.remove(request)
        self._cache.release_slot(request.slot)
        self._is_cache_full = False


@contextmanager
def _isolate_errors(state: GenerationState) -> Iterator[None]:
    """Fail only this request on an exception, so that the rest of the batch continues."""
    try:
        yield
    except Exception as error:
        state.report_error(error)
