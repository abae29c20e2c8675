"""Estimates a forward pass's latency on this machine, to choose draft lengths and batch sizes."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

from callwright.backends.embedded.llama_context import MAX_BATCH_SIZE, BatchSpan, LlamaContext
from callwright.backends.embedded.speculative.drafter import DraftToken

# From this batch size on, llama.cpp uses a tiled attention kernel, several times faster on a CPU.
ATTENTION_TILE_SIZE = 64
# Matrix kernels process 4 or 16 rows at a time, so a batch of 15 can be slower than one of 16.
_TILE_SIZES = (1, 4, 16, ATTENTION_TILE_SIZE)
# Smaller batches are never padded to an attention tile, so that the untiled kernel's cost is still
# measured even after it has been overestimated.
_MIN_SIZE_FOR_ATTENTION_PADDING = 8
_CACHE_READ_ROWS = 3  # Reading the KV cache from memory costs as much as this many attention rows.
_FUTURE_TOKEN_COUNTS = (1, 4, 16)  # The tokens per sequence that a later pass might have.

_MEASURED_BATCH_SIZES = (1, 2, 4, 5, 8, 16)
_MEASUREMENT_ROUNDS = 3
_MEASUREMENT_SECONDS = 2.0  # No further round starts after this.
_MIN_ATTENTION_POSITION = 128  # Up to this position, attention costs less than the timing noise.
_MAX_ATTENTION_SAMPLES = 8  # The window of the attention cost's moving average.
_OUTLIER_FACTOR = 3  # Time beyond this multiple of the estimate is attributed to a system pause.


class BatchPlan(NamedTuple):
    draft_count: int
    padding_count: int


class LatencyModel:
    """The latency of a forward pass, from its batch size, logits rows and context position.

    `seconds_by_batch_size` was measured with an empty cache and one row of logits.
    `logits_row_seconds` is the cost of each further row.
    """

    def __init__(self, seconds_by_batch_size: dict[int, float], logits_row_seconds: float) -> None:
        self._logits_row_seconds = logits_row_seconds
        self._base_seconds = [
            _interpolate_seconds(seconds_by_batch_size, size) for size in range(MAX_BATCH_SIZE + 1)
        ]
        # Seconds per attention row and cached token. The key is whether the kernel is tiled.
        self.attention_seconds = {False: 0.0, True: 0.0}
        self._attention_sample_counts = {False: 0, True: 0}

    @classmethod
    def measure_context(cls, context: LlamaContext) -> Self:
        """Time forward passes in slot 0 of `context`, which must be empty."""
        # Each key is a batch size and a count of logits rows.
        min_seconds = {(size, 1): math.inf for size in _MEASURED_BATCH_SIZES}
        min_seconds[16, 16] = math.inf
        deadline = time.perf_counter() + _MEASUREMENT_SECONDS
        # The minimum is the best estimate, because other processes can only add time.
        for _ in range(_MEASUREMENT_ROUNDS):
            for size, row_count in min_seconds:
                span = BatchSpan(0, 0, list(range(size)), range(size - row_count, size))
                start_time = time.perf_counter()
                context.run_forward_pass([span])
                seconds = time.perf_counter() - start_time
                min_seconds[size, row_count] = min(min_seconds[size, row_count], seconds)
                context.truncate_slot(0, 0)
            if time.perf_counter() > deadline:
                break
        seconds_by_batch_size = {size: min_seconds[size, 1] for size in _MEASURED_BATCH_SIZES}
        logits_row_seconds = max(0.0, min_seconds[16, 16] - min_seconds[16, 1]) / 15
        return cls(seconds_by_batch_size, logits_row_seconds)

    def record_pass(self, spans: Sequence[BatchSpan], seconds: float) -> None:
        """Attribute to attention the part of `seconds` that exceeds the empty-cache estimate."""
        size = sum(len(span.tokens) for span in spans)
        row_count = sum(len(span.logits_offsets) for span in spans)
        mean_position = sum(len(span.tokens) * span.end_position for span in spans) // size
        if mean_position <= _MIN_ATTENTION_POSITION:
            return
        excess_seconds = max(0.0, seconds - self.estimate_seconds(size, row_count, 0))
        max_seconds = _OUTLIER_FACTOR * self.estimate_seconds(size, row_count, mean_position)
        sample = min(excess_seconds, max_seconds) / _count_attention_rows(size) / mean_position

        is_tiled = size >= ATTENTION_TILE_SIZE
        sample_count = min(self._attention_sample_counts[is_tiled] + 1, _MAX_ATTENTION_SAMPLES)
        self._attention_sample_counts[is_tiled] = sample_count
        error = sample - self.attention_seconds[is_tiled]
        self.attention_seconds[is_tiled] += error / sample_count

    def estimate_seconds(self, batch_size: int, logits_row_count: int, position: int) -> float:
        unit_seconds = self.attention_seconds[batch_size >= ATTENTION_TILE_SIZE]
        attention_seconds = _count_attention_rows(batch_size) * position * unit_seconds
        logits_seconds = max(0, logits_row_count - 1) * self._logits_row_seconds
        return self._base_seconds[batch_size] + logits_seconds + attention_seconds

    def find_max_batch_size(self, max_seconds: float, position: int, step: int) -> int:
        """Return the largest multiple of `step` that takes at most `max_seconds`.

        The limit is raised to 1.5 times the latency of `step` tokens, so there is always a result.
        """
        max_seconds = max(max_seconds, 1.5 * self.estimate_seconds(step, 1, position))
        sizes = range(step, MAX_BATCH_SIZE + 1, step)
        return max(
            size for size in sizes if self.estimate_seconds(size, 1, position) <= max_seconds
        )

    def plan_batch(
        self,
        required_count: int,
        draft_tokens: Sequence[DraftToken],
        sequence_count: int,
        position: int,
    ) -> BatchPlan:
        """Choose how many of `draft_tokens`, and how much padding, to add to a batch.

        The batch already has `required_count` tokens, and `sequence_count` sequences are sampling.
        """
        future_passes = [
            (token_count, self._estimate_sequence_seconds(token_count, sequence_count, position))
            for token_count in _FUTURE_TOKEN_COUNTS
        ]
        best_plan = BatchPlan(0, 0)
        best_net_saving = -math.inf
        expected_saving = 0.0
        max_draft_count = min(len(draft_tokens), MAX_BATCH_SIZE - required_count)
        for draft_count in range(max_draft_count + 1):
            if draft_count:
                draft_token = draft_tokens[draft_count - 1]
                expected_saving += self._estimate_saving(draft_token, future_passes)
            size = required_count + draft_count
            for padding_count in _list_padding_counts(size):
                seconds = self.estimate_seconds(size + padding_count, 1, position)
                if expected_saving - seconds > best_net_saving:
                    best_net_saving = expected_saving - seconds
                    best_plan = BatchPlan(draft_count, padding_count)
        return best_plan

    def _estimate_saving(
        self, draft_token: DraftToken, future_passes: list[tuple[int, float]]
    ) -> float:
        """Return the expected seconds that `draft_token` saves, less the cost of its logits.

        An accepted token saves what it would have cost in a later pass. That is a full pass if the
        tokens after it are unpredictable, and far less if they can be drafted too.
        """
        future_seconds = min(
            seconds / _estimate_generated_count(token_count, draft_token.next_acceptance_rate)
            for token_count, seconds in future_passes
        )
        logits_seconds = self._logits_row_seconds if draft_token.needs_logits else 0.0
        return draft_token.probability * future_seconds - logits_seconds

    def _estimate_sequence_seconds(
        self, token_count: int, sequence_count: int, position: int
    ) -> float:
        """Return one sequence's share of a pass in which each has `token_count` tokens."""
        size = min(token_count * max(1, sequence_count), MAX_BATCH_SIZE)
        return self.estimate_seconds(size, size, position) / size * token_count


def _list_padding_counts(batch_size: int) -> set[int]:
    """Return the padding that rounds `batch_size` up to each kernel's tile size."""
    can_pad_for_attention = batch_size >= _MIN_SIZE_FOR_ATTENTION_PADDING
    tile_sizes = _TILE_SIZES if can_pad_for_attention else _TILE_SIZES[:-1]
    return {-batch_size % tile_size for tile_size in tile_sizes}


def _estimate_generated_count(token_count: int, acceptance_rate: float) -> float:
    """Return the expected number of tokens that a pass of `token_count` tokens generates."""
    if acceptance_rate >= 1:
        return token_count
    return (1 - acceptance_rate**token_count) / (1 - acceptance_rate)


def _count_attention_rows(batch_size: int) -> int:
    """Return the rows that attention is charged for. The tiled kernel computes full tiles."""
    if batch_size < ATTENTION_TILE_SIZE:
        return batch_size + _CACHE_READ_ROWS
    return batch_size + -batch_size % ATTENTION_TILE_SIZE


def _interpolate_seconds(measured: dict[int, float], batch_size: int) -> float:
    """Model a pass as a fixed overhead, plus tiles of 16 rows, tiles of 4, and single rows."""
    if batch_size < 4:
        return measured[1] + (batch_size - 1) * max(0.0, measured[2] - measured[1])
    # The lower bounds keep each cost positive when the measurements are noisy.
    row_seconds = max(measured[5] - measured[4], measured[16] / 256)
    small_tile_seconds = max(measured[8] - measured[4], measured[16] / 64)
    overhead_seconds = max(0.0, measured[4] - small_tile_seconds)
    large_tile_seconds = max(measured[16] - overhead_seconds, measured[16] / 16)
    large_tile_count, remainder = divmod(batch_size, 16)
    small_tile_count, row_count = divmod(remainder, 4)
    return (
        overhead_seconds
        + large_tile_count * large_tile_seconds
        + small_tile_count * small_tile_seconds
        + row_count * row_seconds
    )
