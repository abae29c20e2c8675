"""Draft length, padding and prefill chunk size follow the measured latencies."""

import pytest

pytest.importorskip("llama_cpp")

from callwright.backends.embedded.llama_context import BatchSpan
from callwright.backends.embedded.speculative.drafter import DraftToken
from callwright.backends.embedded.speculative.latency_model import LatencyModel

pytestmark = pytest.mark.llama_cpp

# Seconds by batch size, for the default model on two Zen 3 cores.
CPU_SECONDS = {1: 0.050, 2: 0.082, 4: 0.114, 5: 0.146, 8: 0.216, 16: 0.355}
LOGITS_ROW_SECONDS = 0.003


def plan_batch(seconds_by_batch_size, acceptance_rate, required_count=1):
    draft = [DraftToken(0, acceptance_rate**n, True, acceptance_rate) for n in range(1, 25)]
    latency_model = LatencyModel(seconds_by_batch_size, LOGITS_ROW_SECONDS)
    return latency_model.plan_batch(required_count, draft, sequence_count=1, position=0)


@pytest.mark.parametrize(("acceptance_rate", "expected_count"), [(0.3, 0), (0.8, 3), (0.99, 15)])
def test_draft_length_grows_with_the_acceptance_rate(acceptance_rate, expected_count):
    assert plan_batch(CPU_SECONDS, acceptance_rate).draft_count == expected_count


def test_drafts_are_longer_where_batch_size_does_not_affect_latency():
    constant_seconds = dict.fromkeys(CPU_SECONDS, 0.05)
    assert plan_batch(CPU_SECONDS, 0.5).draft_count < plan_batch(constant_seconds, 0.5).draft_count


def test_batch_is_filled_to_a_tile_size():
    plan = plan_batch(CPU_SECONDS, 0.001, required_count=15)
    assert plan.draft_count + plan.padding_count == 1


def test_long_contexts_use_the_attention_kernel_that_was_measured_to_be_faster():
    latency_model = LatencyModel(CPU_SECONDS, LOGITS_ROW_SECONDS)

    def get_padding(required_count, position):
        return latency_model.plan_batch(required_count, [], 1, position).padding_count

    assert get_padding(32, position=4000) == 0
    assert latency_model.find_max_batch_size(0.5, position=4000, step=16) == 16
    latency_model.record_pass([BatchSpan(0, 4000, [0] * 16)], 1.35)
    latency_model.record_pass([BatchSpan(0, 4000, [0] * 64)], 1.95)
    assert get_padding(32, position=4000) == 32
    assert latency_model.find_max_batch_size(0.5, position=4000, step=16) == 64
    assert get_padding(32, position=200) == 0

    # Small batches stay unpadded, so that an overestimate of their latency is later corrected.
    for _ in range(20):
        latency_model.record_pass([BatchSpan(0, 4000, [0] * 16)], 1000)
    assert latency_model.estimate_seconds(1, 1, 4000) > latency_model.estimate_seconds(64, 1, 4000)
    assert get_padding(1, position=4000) == 0
