"""Loading a GGUF file and running forward passes."""

import pytest

pytest.importorskip("llama_cpp")

from callwright.backends.embedded.gguf_files import get_model_size
from callwright.backends.embedded.llama_context import BatchSpan
from callwright.backends.embedded.models import prepare
from callwright.errors import BackendError
from tests.backends.embedded.inference import compute_last_logits, load_context
from tests.backends.embedded.tiny_models import write_gguf_model

pytestmark = pytest.mark.llama_cpp


def test_sharded_model_matches_the_single_file(tmp_path, model_paths):
    write_gguf_model(tmp_path / "m.gguf", "gemma3", tensors_per_shard=10)
    first_shard = prepare(tmp_path)
    single_file = model_paths["gemma3"]
    assert first_shard.name == "m-00001-of-00003.gguf"
    assert get_model_size(first_shard) == pytest.approx(get_model_size(single_file), rel=0.01)
    with load_context(first_shard) as sharded, load_context(single_file) as unsharded:
        expected = compute_last_logits(unsharded, [5, 6, 7]).tolist()
        assert compute_last_logits(sharded, [5, 6, 7]).tolist() == expected


def test_batch_may_be_larger_than_the_context(model_paths):
    spans = [BatchSpan(slot, 0, [5] * 48, [47]) for slot in range(8)]
    with load_context(model_paths["llama"], context_length=64, slot_count=8) as context:
        assert len(context.run_forward_pass(spans)) == 8


def test_abort_flag_stops_a_forward_pass(model_paths):
    with load_context(model_paths["llama"]) as context:
        context.abort_flag.set_flag()
        with pytest.raises(BackendError, match="shutting down"):
            compute_last_logits(context, [5])
