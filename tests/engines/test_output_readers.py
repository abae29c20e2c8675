"""Each engine's output reader. Only a known, normal finish reason completes a turn."""

import json

import pytest

from callwright.conversation import SamplingParams
from callwright.decoding.generation import GenerationRequest
from callwright.engines import llama_server, sglang, vllm
from callwright.errors import BackendError

REQUEST = GenerationRequest(
    prompt=[1], constraint=None, sampling=SamplingParams(), end_tokens=frozenset()
)


def encode_events(*events):
    return [json.dumps(event).encode() for event in events]


def read_vllm_stream(reason):
    events = encode_events({"choices": [{"text": "a", "finish_reason": reason}]})
    return vllm.VllmReader(1).read_payloads([*events, b"[DONE]"])


def read_sglang_stream(reason):
    finish_reason = reason if isinstance(reason, dict) else {"type": reason}
    return sglang.SglangReader(1).read_payloads(
        encode_events({"meta_info": {"finish_reason": finish_reason}})
    )


def read_llama_server_stream(reason):
    return llama_server.LlamaServerReader(REQUEST, {}).read_payloads(
        encode_events({"stop": True, "stop_type": reason})
    )


@pytest.mark.parametrize(
    ("read_stream", "reason", "expected"),
    [
        (read_vllm_stream, "stop", "end"),
        (read_vllm_stream, "length", "length"),
        (read_sglang_stream, {"type": "stop", "matched": 2}, "end"),
        (read_sglang_stream, "length", "length"),
        (read_llama_server_stream, "eos", "end"),
        (read_llama_server_stream, "limit", "length"),
    ],
)
def test_known_finish_reason_ends_the_turn(read_stream, reason, expected):
    assert read_stream(reason).finish_reason == expected


@pytest.mark.parametrize(
    "read_stream", [read_vllm_stream, read_sglang_stream, read_llama_server_stream]
)
@pytest.mark.parametrize("reason", ["abort", "error", "repetition", "none", "word", "invented"])
def test_other_finish_reason_is_an_error(read_stream, reason):
    with pytest.raises(BackendError, match=f"'{reason}'") as raised:
        read_stream(reason)
    assert raised.value.status == 502


def test_llama_server_stop_without_a_type_is_an_error():
    with pytest.raises(BackendError, match="stop_type ''"):
        read_llama_server_stream("")


def test_sglang_stop_for_invalid_logits_is_an_error():
    with pytest.raises(BackendError, match="NaN happened"):
        read_sglang_stream({"type": "stop", "matched": "NaN happened"})


def test_llama_server_progress_events_report_only_cached_tokens():
    reader = llama_server.LlamaServerReader(REQUEST, {})
    # The count is left over from the slot's previous request.
    progress = {"tokens_predicted": 90, "prompt_progress": {"cache": 256, "processed": 300}}
    first = reader.read_payloads(encode_events(progress))
    second = reader.read_payloads(
        encode_events({"content": "a", "tokens": [7], "tokens_predicted": 1})
    )
    assert (first.token_count, first.segments, second.token_count, second.segments) == (
        0,
        [],
        1,
        ["a"],
    )
    assert second.cached_tokens == 256


def test_sglang_stream_is_detected_as_cumulative_when_its_ids_exceed_its_count():
    events = [
        {"text": text, "output_ids": [7] * id_count, "meta_info": {"completion_tokens": count}}
        for text, id_count, count in [("a", 1, 1), ("ab", 3, 2), ("abc", 3, 3)]
    ]
    output = sglang.SglangReader(1).read_payloads(encode_events(*events))
    assert output.segments == ["abc"]
