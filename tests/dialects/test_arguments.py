"""A custom tool's input is extracted from its streamed arguments."""

import json
import random

from callwright.dialects.arguments import CustomInputDecoder, wrap_custom_input
from tests.dialects.chunking import split_randomly


def test_custom_input_does_not_depend_on_chunking():
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices('a"\\u\n😀é{}\x00', k=generator.randrange(12)))
        encodings = (
            wrap_custom_input(text),
            json.dumps({"input": text}),
            json.dumps({"a": 1, "input": text}),
        )
        for arguments in encodings:
            decoder = CustomInputDecoder()
            streamed_text = "".join(map(decoder.decode_delta, split_randomly(arguments, generator)))
            assert streamed_text + decoder.flush_text() == text
