"""The adjustment for a value in which the mask rejected the model's most likely token."""

import asyncio
import json

import pytest

pytest.importorskip("llama_cpp")

import numpy as np
from msgspec.structs import replace

from callwright.backends.embedded import EmbeddedEngine
from callwright.backends.embedded.llama_context import MAX_CHECK_ROWS
from callwright.backends.self_hosted import SelfHostedBackend
from callwright.conversation import (
    Call,
    Message,
    Request,
    ResponseFormat,
    SamplingParams,
    Text,
    ThinkingConfig,
    Tool,
    ToolChoice,
)
from callwright.decoding.generation import GenerationRequest
from callwright.decoding.output_processor import OutputProcessor
from callwright.decoding.preprocessor import RequestPreprocessor
from callwright.formats.catalog import FORMATS
from tests.backends.embedded.inference import decode_with_mock_logits
from tests.backends.embedded.tiny_models import END_TOKEN, TEMPLATE

pytestmark = pytest.mark.llama_cpp

MESSAGES = [Message("user", [Text("Order NOTES.")])]
PHRASE = "the grammar rejected the model's most likely token in the"
SKU = {"enum": ["NOTEBOOK", "PEN"]}


def build_schema(**properties):
    keywords = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | keywords


TAGGED_UNION = {
    "oneOf": [
        build_schema(type={"const": "cat"}, age={"type": "integer"}),
        build_schema(type={"const": "dog"}, size={"type": "integer"}),
    ]
}


def build_request(schema):
    tool = Tool("order", "", schema, strict=True)
    return Request(
        messages=MESSAGES,
        tools=[tool],
        tool_choice=ToolChoice("required"),
        parallel_tool_calls=False,
    )


def create_preprocessor(runtime, format_name) -> RequestPreprocessor:
    return RequestPreprocessor(runtime.context.get_model_config("m"), format=format_name)


def decode_adjustments(
    runtime, preprocessor: RequestPreprocessor, request, preferred, expected, max_draft_count=0
):
    """Decode with logits that rank the text `preferred` first and the text `expected` second."""
    vocabulary = runtime.context.vocabulary
    preprocessed = preprocessor.preprocess_request(request)
    prompt = vocabulary.encode_prompt(["Order."])
    generation_request = GenerationRequest(
        prompt=prompt,
        constraint=preprocessed.constraint,
        relaxed_constraint=preprocessed.relaxed_constraint,
        sampling=SamplingParams(temperature=1, seed=0, max_tokens=400),
        end_tokens=preprocessor.end_tokens,
    )

    def compute_logits(tokens):
        logits = np.zeros(len(vocabulary.token_bytes), np.float32)
        generated = vocabulary.decode_tokens(tokens[len(prompt) :])
        for text, logit in (expected.encode(), 50), (preferred.encode(), 100):
            if text.startswith(generated):
                suffix = text[len(generated) :]
                logits[vocabulary.tokens_by_byte[suffix[0]] if suffix else END_TOKEN] = logit
        return logits

    output_texts = []
    output_processor = OutputProcessor(preprocessor, preprocessed, len(prompt), output_texts)
    state = runtime.prepare_request(generation_request, output_processor.process_output).result()
    decode_with_mock_logits(state, compute_logits, max_draft_count)
    assert "".join(output_texts) == expected
    return [text for text in map(str, preprocessed.plan.adjustments) if PHRASE in text]


def decode_call_adjustments(runtime, format_name, schema, preferred, expected, max_draft_count=0):
    """Like `decode_adjustments`, for one call with the arguments `preferred` or `expected`."""
    preprocessor = create_preprocessor(runtime, format_name)
    texts = []
    for arguments in preferred, expected:
        call = Call("call00001", "order", json.dumps(arguments, ensure_ascii=False))
        texts.append(preprocessor.format.render([call]))
    return decode_adjustments(runtime, preprocessor, build_request(schema), *texts, max_draft_count)


@pytest.mark.parametrize("format_name", FORMATS)
def test_pointer_is_found_in_every_format(runtime, format_name):
    schema = build_schema(comment={"type": "string"}, skus={"type": "array", "items": SKU})
    expected = {"comment": "é", "skus": ["PEN", "NOTEBOOK"]}
    preferred = {"comment": "é", "skus": ["PEN", "NOTES"]}
    adjustments = decode_call_adjustments(runtime, format_name, schema, preferred, expected, 8)
    assert adjustments == [f"tools.order: {PHRASE} enum value at /skus/1"]


@pytest.mark.parametrize("format_name", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    ("value_schema", "preferred", "expected", "location"),
    [
        (SKU, "ERASER", "NOTEBOOK", "enum value at /a"),
        (SKU, "PENCIL", "PEN", "enum value at /a"),
        (SKU, "NOTES", "NOTEBOOK", "enum value at /a"),
        (SKU, "NOTE", "NOTEBOOK", "enum value at /a"),
        ({"enum": ["é"]}, "è", "é", "enum value at /a"),
        ({"enum": [0, 10]}, 5, 0, "enum value at /a"),
        ({"enum": [10, 25]}, 100, 10, "enum value at /a"),
        ({"const": True}, False, True, "const value at /a"),
        ({"type": "string", "pattern": r"^A-\d{2}$"}, "B-12", "A-12", "pattern value at /a"),
        ({"type": "string", "pattern": r"^A-\d{2}$"}, "A-123", "A-12", "pattern value at /a"),
        (
            {"type": "object", "additionalProperties": SKU},
            {"secret": "ERASER"},
            {"secret": "PEN"},
            "enum value at /a/*",
        ),
        ({"anyOf": [SKU, {"type": "null"}]}, "ERASER", "PEN", "enum value at /a"),
        ({"$ref": "#/properties/b"}, "ERASER", "PEN", "enum value at /a"),
        ({"enum": ['a"b']}, 'a"c', 'a"b', "enum value at /a"),
        ({"enum": ["a\tb"]}, "a\\b", "a\tb", "enum value at /a"),
        ({"enum": [-1.5, None]}, 2.5, None, "enum value at /a"),
        (
            TAGGED_UNION,
            {"type": "cow", "age": 1},
            {"type": "cat", "age": 1},
            "const value at /a/type",
        ),
        (TAGGED_UNION, {"type": "cat", "size": 1}, {"type": "cat", "age": 1}, None),
        (SKU, "PEN", "PEN", None),
        (SKU, "NOTE BOOK", "NOTEBOOK", None),
        ({"type": "integer"}, "x", 3, None),
    ],
)
def test_rejections_in_values(runtime, format_name, value_schema, preferred, expected, location):
    schema = build_schema(a=value_schema, b=SKU)
    arguments = [{"a": value, "b": "PEN"} for value in (preferred, expected)]
    for max_draft_count in (0, 8):
        adjustments = decode_call_adjustments(
            runtime, format_name, schema, *arguments, max_draft_count
        )
        assert adjustments == ([f"tools.order: {PHRASE} {location}"] if location else [])


@pytest.mark.parametrize(
    ("format_name", "markup", "preferred_markup"),
    [
        ("hermes", '"count"', '"quantity"'),
        ("hermes", '"PEN", ', '"PEN"}'),
        ("hermes", ': "PEN"', ':"PEN"'),
        ("qwen3_coder", "PEN\n</parameter>", "PEN</parameter>"),
        ("qwen3_coder", "PEN\n</parameter>", "PEN\n</function>"),
    ],
)
def test_keys_and_markup_are_not_reported(runtime, format_name, markup, preferred_markup):
    preprocessor = create_preprocessor(runtime, format_name)
    request = build_request(build_schema(sku=SKU, count={"type": "integer"}))
    expected = preprocessor.format.render([Call("1", "order", '{"sku": "PEN", "count": 2}')])
    preferred = expected.replace(markup, preferred_markup)
    assert preferred != expected
    assert decode_adjustments(runtime, preprocessor, request, preferred, expected) == []


def test_response_format_whose_every_token_is_forced(runtime):
    preprocessor = create_preprocessor(runtime, "hermes")
    request = Request(
        messages=MESSAGES, response_format=ResponseFormat({"const": "yes"}, strict=True)
    )
    adjustments = decode_adjustments(runtime, preprocessor, request, '"no"', '"yes"')
    assert adjustments == [f"response_format: {PHRASE} const value at the root"]


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
async def test_forced_values_are_checked_in_shared_batches_and_from_the_cache(
    model_paths, architecture
):
    """Random weights do not predict any of these values."""
    value = "QUARTZ" * (MAX_CHECK_ROWS // 4)
    schema = build_schema(a={"const": value}, b={"enum": [value + "1", value + "2"]})
    sampling = SamplingParams(temperature=1, seed=1, max_tokens=300)
    request = replace(
        build_request(schema), sampling=sampling, thinking=ThinkingConfig(enabled=False)
    )
    engine = EmbeddedEngine(model_paths[architecture], threads=1)
    backend = SelfHostedBackend(engine, format="json_list", template=TEMPLATE)

    async def generate_adjustments():
        async with backend.open_turn(request) as stream:
            events = [event async for batch in stream.events for event in batch]
        assert events[-1].reason == "end"
        return [
            text.partition(PHRASE)[2]
            for text in map(str, stream.plan.adjustments)
            if PHRASE in text
        ]

    try:
        await backend.start()
        results = await asyncio.gather(*(generate_adjustments() for _ in range(3)))
        results.append(await generate_adjustments())
    finally:
        await backend.close()
    assert results == [[" const value at /a", " enum value at /b"]] * 4
