"""Samples a token from logits, with penalties, a grammar mask, temperature and truncation."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from callwright.conversation import SamplingParams

_MIN_RELATIVE_PROBABILITY = 1e-12  # Relative to the most likely token.
_MIN_REPETITION_PENALTY = 1e-12  # Dividing a logit by less could overflow.


class Sampler:
    """Draws one random number per sampled token, so drafts cannot change a seed's output."""

    def __init__(self, params: SamplingParams, prompt: Iterable[int]) -> None:
        self._params = params
        seed = None if params.seed is None else params.seed % 2**64
        self._random_generator = np.random.default_rng(seed)
        self._output_counts: Counter[int] = Counter()
        # The tokens of the prompt and the output, tracked only for a repetition penalty.
        self._context_tokens: set[int] | None = None
        if params.repetition_penalty not in (None, 1):
            self._context_tokens = set(prompt)

    def append_tokens(self, tokens: list[int]) -> None:
        """Record output `tokens`, whether sampled or forced, for the penalties."""
        self._output_counts.update(tokens)
        if self._context_tokens is not None:
            self._context_tokens.update(tokens)

    def sample_token(self, logits: NDArray[np.float32], mask: NDArray[np.bool_] | None) -> int:
        """Apply `mask` before top_k, top_p and min_p, so that an allowed token always remains."""
        params = self._params
        scores = self._apply_penalties(logits)
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        if not params.temperature or params.top_k == 1:
            return int(scores.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores.max()).astype(np.float64) / params.temperature)
        candidates = self._select_candidates(weights)
        cumulative_weights = np.cumsum(weights[candidates])
        threshold = self._random_generator.random() * cumulative_weights[-1]
        return int(candidates[np.searchsorted(cumulative_weights, threshold)])

    def _select_candidates(self, weights: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the ids that pass top_k, top_p and min_p, ascending. The largest weight is 1."""
        params = self._params
        tokens = np.flatnonzero(weights >= _MIN_RELATIVE_PROBABILITY)
        if params.top_k and 0 < params.top_k < len(tokens):
            tokens = tokens[np.argpartition(-weights[tokens], params.top_k)[: params.top_k]]
        if params.top_p is not None and params.top_p < 1:
            tokens = tokens[np.argsort(-weights[tokens])]
            cumulative_weights = np.cumsum(weights[tokens])
            last_index = np.searchsorted(cumulative_weights, params.top_p * cumulative_weights[-1])
            tokens = tokens[: last_index + 1]
        min_weight = min(params.min_p or 0, 1)
        return np.sort(tokens[weights[tokens] >= min_weight])

    def _apply_penalties(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        presence_penalty = self._params.presence_penalty or 0
        frequency_penalty = self._params.frequency_penalty or 0
        repetition_penalty = self._params.repetition_penalty
        if not (self._context_tokens or presence_penalty or frequency_penalty):
            return logits
        scores = logits.copy()
        if self._context_tokens and repetition_penalty:
            tokens = np.fromiter(self._context_tokens, np.intp)
            positive_factor = 1 / max(repetition_penalty, _MIN_REPETITION_PENALTY)
            scores[tokens] *= np.where(scores[tokens] > 0, positive_factor, repetition_penalty)
        output_tokens = np.fromiter(self._output_counts, np.intp)
        counts = np.fromiter(self._output_counts.values(), np.float32)
        scores[output_tokens] -= presence_penalty + frequency_penalty * counts
        return scores
