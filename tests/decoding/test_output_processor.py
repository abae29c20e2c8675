"""Usage accounting in OutputProcessor."""

import pytest

from callwright.conversation import SamplingParams
from callwright.decoding.generation import GenerationOutput, ModelConfig
from callwright.decoding.output_processor import OutputProcessor
from callwright.decoding.preprocessor import RequestPreprocessor
from callwright.events import Usage
from tests.prompt.conversations import build_message, build_request

INPUT_TOKENS = 400


@pytest.mark.parametrize(
    ("cached_tokens", "expected"), [(127, 0), (128, 128), (300, 256), (1000, 384)]
)
@pytest.mark.parametrize("stop_strings", [[], ["b"]])
def test_cached_tokens_are_rounded_down_to_blocks(cached_tokens, expected, stop_strings):
    config = ModelConfig(name="m", template="{{ messages[-1].content }}", context=1000)
    preprocessor = RequestPreprocessor(config, format="json_list")
    sampling = SamplingParams(stop=stop_strings)
    preprocessed = preprocessor.preprocess_request(
        build_request(build_message("user", "Hi"), tools=[], sampling=sampling)
    )
    processor = OutputProcessor(preprocessor, preprocessed, INPUT_TOKENS, [])
    events = processor.process_output(GenerationOutput(["abc"], 1, cached_tokens=cached_tokens))
    if not stop_strings:
        usage = Usage(input_tokens=INPUT_TOKENS, cached_tokens=cached_tokens)
        events = processor.process_output(GenerationOutput([], 0, "end", usage))
    assert events[-1].usage.cached_tokens == expected
