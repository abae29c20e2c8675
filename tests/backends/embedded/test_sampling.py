"""The sampler's distribution under each sampling parameter."""

from collections import Counter

import pytest

pytest.importorskip("llama_cpp")

import numpy as np

from callwright.backends.embedded.sampling import Sampler
from callwright.conversation import SamplingParams

pytestmark = pytest.mark.llama_cpp

PROBABILITIES = np.array([0.5, 0.3, 0.15, 0.05], np.float32)
SAMPLE_COUNT = 2000


@pytest.mark.parametrize(
    ("params", "mask", "expected_weights"),
    [
        ({}, None, PROBABILITIES),
        ({"temperature": 0.5}, None, PROBABILITIES**2),
        ({"temperature": 1e-300}, None, [1, 0, 0, 0]),
        ({"top_k": 2}, None, [5, 3, 0, 0]),
        ({"top_p": 0.9}, None, [5, 3, 1.5, 0]),
        ({"top_p": 0}, None, [1, 0, 0, 0]),
        ({"min_p": 0.5}, None, [5, 3, 0, 0]),
        ({"top_k": 2}, np.array([False, False, True, True]), [0, 0, 3, 1]),
        ({"presence_penalty": np.log(5)}, None, [1, 3, 1.5, 0.5]),
        ({"frequency_penalty": np.log(2)}, None, [1.25, 3, 1.5, 0.5]),
        ({"repetition_penalty": 2}, None, [0.25, 0.09, 0.15, 0.05]),
    ],
)
def test_sampled_frequencies_match_the_distribution(params, mask, expected_weights):
    sampler = Sampler(SamplingParams(**{"temperature": 1, "seed": -7} | params), prompt=[1])
    sampler.append_tokens([0, 0])
    logits = np.log(PROBABILITIES)
    counts = Counter(sampler.sample_token(logits, mask) for _ in range(SAMPLE_COUNT))
    frequencies = [counts[token] / SAMPLE_COUNT for token in range(4)]
    expected = np.divide(expected_weights, sum(expected_weights))
    assert frequencies == pytest.approx(expected, abs=0.035)
    assert set(counts) == set(np.flatnonzero(expected))


def test_tiny_repetition_penalty_does_not_overflow():
    sampler = Sampler(SamplingParams(temperature=1, repetition_penalty=1e-300), prompt=[1])
    assert sampler.sample_token(PROBABILITIES, None) == 1
