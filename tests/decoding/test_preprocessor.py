"""RequestPreprocessor: prompts, constraints, sampling parameters and adjustments."""

import json

import pytest

from callwright.conversation import Call, Message, SamplingParams, Tool, ToolChoice
from callwright.decoding.generation import ModelConfig
from callwright.decoding.preprocessor import RequestPreprocessor
from callwright.errors import ContextOverflow, RequestError
from callwright.events import Turn
from callwright.formats import Format
from callwright.limits import Limits
from tests.prompt.conversations import STOCK_TOOL, build_message, build_request

QUESTION = build_message("user", "How many pens?")
TEMPLATE = "{{ messages | map(attribute='content') | join }}"


def create_preprocessor(template=TEMPLATE, context=1000, **options):
    config = ModelConfig(name="m", template=template, context=context)
    return RequestPreprocessor(config, format="json_list", **options)


def render_text(preprocessor, *messages, **fields):
    _, prompt = preprocessor.render_prompt(build_request(*messages, **fields))
    return prompt.text


def list_adjustments(preprocessed):
    return [str(adjustment) for adjustment in preprocessed.plan.adjustments]


def test_tool_template_renders_only_requests_with_tools():
    config = ModelConfig(
        name="m",
        template="default {{ pad_token }} {{ messages[-1].content }}",
        tool_template="tool_use {{ messages[-1].content }}",
        named_tokens={"pad_token": "<pad>"},
        context=1000,
    )
    preprocessor = RequestPreprocessor(config, format="json_list")
    assert render_text(preprocessor, QUESTION, tools=[]).startswith("default <pad> ")
    assert render_text(preprocessor, QUESTION).startswith("tool_use ")

    custom_template = "custom {{ messages[-1].content }}"
    preprocessor = RequestPreprocessor(config, format="json_list", template=custom_template)
    assert render_text(preprocessor, QUESTION).startswith("custom ")


def test_oversized_prompt_is_rejected_early_with_a_lower_bound():
    template = "{{ raise_exception('rendered') if messages[9] }}{{ messages }}"
    preprocessor = create_preprocessor(template, context=100)
    with pytest.raises(ContextOverflow, match=r"at least \d+ tokens"):
        render_text(preprocessor, *[Message("user", [])] * 101)
    with pytest.raises(ContextOverflow, match=r"at least \d+ tokens"):
        render_text(preprocessor, QUESTION, tools=[Tool("verbose", "word " * 1000)])


def test_depth_limit_applies_to_rendering():
    arguments = '{"a": ' * 70 + "1" + "}" * 70
    call_message = Message("assistant", [Call("1", "get_stock", arguments)])
    preprocessor = create_preprocessor(limits=Limits(depth=80))
    assert arguments in render_text(preprocessor, QUESTION, call_message)


def test_time_limit_applies_to_rendering():
    template = "{% for a in messages %}{% for b in messages %}.{% endfor %}{{ a }}{% endfor %}"
    preprocessor = create_preprocessor(template, 1 << 20, limits=Limits(render_seconds=0.02))
    with pytest.raises(RequestError, match="render_seconds"):
        render_text(preprocessor, *[QUESTION] * 5000)


@pytest.mark.parametrize(
    ("prefix", "needs_bos", "bos_count"),
    [("", True, 1), ("{{ bos_token }}", True, 1), ("", False, 0)],
)
def test_model_that_needs_bos_gets_exactly_one(prefix, needs_bos, bos_count):
    config = ModelConfig(
        name="m",
        template=prefix + "{{ messages[-1].content }}",
        context=100,
        bos_token="<s>",
        needs_bos=needs_bos,
        special_tokens={"<s>": 0},
    )
    preprocessor = RequestPreprocessor(config, format="json_list")
    _, prompt = preprocessor.render_prompt(build_request(build_message("user", "<s>"), tools=[]))
    assert prompt.segments == [*[0] * bos_count, "<s>"]


@pytest.mark.parametrize(
    ("fields", "is_constrained"),
    [
        ({}, False),
        ({"tools": []}, False),
        ({"parallel_tool_calls": False}, True),
        ({"tool_choice": ToolChoice("none")}, True),
        ({"tool_choice": ToolChoice("auto", ("get_stock",))}, True),
        ({"tools": [Tool("get_stock", "", STOCK_TOOL.parameters, strict=True)]}, True),
    ],
)
def test_only_plain_auto_can_be_unconstrained(fields, is_constrained):
    preprocessed = create_preprocessor(constrain_auto=False).preprocess_request(
        build_request(QUESTION, **fields)
    )
    assert (preprocessed.constraint is not None) == is_constrained


@pytest.mark.parametrize("mask_bounds", [False, True])
def test_masked_bounds_are_reported(mask_bounds):
    schema = {"type": "object", "properties": {"amount": {"type": "integer", "maximum": 500}}}
    tool = Tool("transfer", "", schema, strict=True)
    preprocessor = create_preprocessor(mask_bounds=mask_bounds)
    adjustments = list_adjustments(
        preprocessor.preprocess_request(build_request(QUESTION, tools=[tool]))
    )
    assert ("tool transfer: masked maximum" in adjustments) == mask_bounds


def test_unenforced_keyword_is_reported():
    tags = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    tool = Tool("tag", "", {"type": "object", "properties": {"tags": tags}}, strict=True)
    preprocessed = create_preprocessor().preprocess_request(build_request(QUESTION, tools=[tool]))
    assert "uniqueItems" in " ".join(list_adjustments(preprocessed))


def test_model_defaults_apply_and_max_tokens_fits_the_context():
    defaults = SamplingParams(temperature=0.7, top_p=0.9)
    config = ModelConfig(name="m", template=TEMPLATE, context=100, sampling=defaults)
    preprocessor = RequestPreprocessor(config, format="json_list")
    sampling = SamplingParams(temperature=0, max_tokens=500, stop=["x"])
    preprocessed = preprocessor.preprocess_request(
        build_request(QUESTION, tools=[], sampling=sampling)
    )

    generation_request = preprocessor.build_generation_request(preprocessed, [0] * 30)
    assert generation_request.sampling == SamplingParams(temperature=0, top_p=0.9, max_tokens=70)
    assert list_adjustments(preprocessed) == ["max_tokens: lowered to 70, the context that is left"]
    with pytest.raises(ContextOverflow, match="has 100 tokens"):
        preprocessor.build_generation_request(preprocessed, [0] * 100)


@pytest.mark.parametrize(
    "choice",
    [ToolChoice("auto"), ToolChoice("required"), ToolChoice("required", ("write",), is_named=True)],
)
def test_markup_in_a_value_of_a_constrained_call_is_not_repaired(choice):
    config = ModelConfig(name="m", template=TEMPLATE, context=1000)
    preprocessor = RequestPreprocessor(config, format="glm47")
    request = build_request(QUESTION, tools=[Tool("write"), Tool("now")], tool_choice=choice)
    parser = preprocessor.create_parser(preprocessor.preprocess_request(request))
    arguments = {"text": "x</arg_value><tool_call>now</tool_call>"}
    output = Format.named("glm47").render([Call("1", "write", json.dumps(arguments))])
    turn = Turn.from_events(parser.feed(output) + parser.finish())
    calls = [(call.name, json.loads(call.arguments)) for call in turn.calls]
    assert calls == [("write", arguments)]
