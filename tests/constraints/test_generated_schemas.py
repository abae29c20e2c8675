"""Generated schemas through grammar, parser and validator, in every value encoding.

CALLWRIGHT_SCHEMA_EXAMPLES sets the number of schemas for each test.
"""

import itertools
import json
import os
import random
import re

import pytest

from callwright.constraints import constrain
from callwright.conversation import Call
from callwright.errors import RequestError
from callwright.formats import Format
from callwright.formats.catalog import FORMATS
from callwright.formats.codecs import Nested, Tagged
from callwright.parsing import parse
from callwright.schema import validator
from callwright.schema.references import iter_subschemas
from tests.constraints.builders import (
    build_tool,
)
from tests.constraints.generators import generate_parameters, generate_value
from tests.constraints.matchers import (
    accepts_text,
    create_matcher,
    sample_output,
)

EXAMPLE_COUNT = int(os.environ.get("CALLWRIGHT_SCHEMA_EXAMPLES", "10"))
NON_STRING_TEXTS = {"12", "true", "None", "[1]", "{}", "1", "2"}


def classify_encoding(fmt):
    codec = fmt.frame.body
    if isinstance(codec, Tagged):
        return Tagged, "{type}" in codec.open, codec.cdata, codec.open.endswith("\n")
    return type(codec)


# The first format with each value encoding.
ENCODINGS = list({classify_encoding(fmt): name for name, fmt in reversed(FORMATS.items())}.values())


def remove_keywords(schema, keywords):
    """Return a copy of `schema` without the keywords that `unenforced()` names."""
    root = json.loads(json.dumps(schema))
    pending = [root]
    for subschema in pending:
        if "oneOf" in keywords and "oneOf" in subschema:
            subschema["anyOf"] = subschema.pop("oneOf")
        if {"patternProperties", "properties"} & set(keywords):
            subschema.pop("additionalProperties", None)
        if "minimum" in keywords:
            subschema.pop("exclusiveMinimum", None)
        for keyword in keywords:
            subschema.pop(keyword, None)
        pending += [child for _, child in iter_subschemas(subschema)]
    return root


def iterate_key_orders(value):
    if isinstance(value, list):
        yield from map(list, itertools.product(*map(iterate_key_orders, value)))
    elif isinstance(value, dict):
        for keys in itertools.permutations(value):
            for items in itertools.product(*(iterate_key_orders(value[key]) for key in keys)):
                yield dict(zip(keys, items, strict=True))
    else:
        yield value


def has_ambiguous_encoding(value, codec):
    """Whether `codec` encodes some other value as the same text, so the schema must decide."""
    is_nested = isinstance(codec, Nested)
    if not is_nested and not (isinstance(codec, Tagged) and "{type}" not in codec.open):
        return False
    if is_nested and "item" in value:
        return True
    pending = list(value.values())
    for child in pending:
        if isinstance(child, str) and child in NON_STRING_TEXTS:
            return True
        if is_nested and (child in ([], {}) or (isinstance(child, dict) and "item" in child)):
            return True
        if is_nested and isinstance(child, list | dict):
            pending += child.values() if isinstance(child, dict) else child
    return False


def check_schema(seed, fmt, language, mask_bounds):
    """Return the numbers of valid values that round-tripped and of accepted texts checked."""
    rng = random.Random(seed)
    schema = generate_parameters(rng)
    tools = [build_tool("f", schema, strict=True)]
    values = [generate_value(rng, schema, schema) for _ in range(12)]
    values = [value for value in values if isinstance(value, dict)]
    is_valid = validator(schema).is_valid
    valid_values = [value for value in values if is_valid(json.dumps(value))]
    try:
        constraint = constrain(
            fmt, tools, "required", False, may_reason=False, mask_bounds=mask_bounds
        )
        matcher = create_matcher(constraint, language)
    except RequestError:
        assert not valid_values, (seed, schema)
        return 0, 0
    adjustments = constraint.unenforced(language)
    unenforced = adjustments[0].removeprefix("tool f: ").split(", ") if adjustments else []

    def render_call(value):
        return fmt.render([Call("abcdefgh1", "f", json.dumps(value, ensure_ascii=False))])

    def is_accepted(text):
        return accepts_text(matcher, text)

    round_trip_count = 0
    for value in valid_values:
        if has_ambiguous_encoding(value, fmt.frame.body):
            continue
        text = next(filter(is_accepted, map(render_call, iterate_key_orders(value))), None)
        assert text, ("valid value is masked", seed, schema, value)
        if "type" not in unenforced:
            (call,) = parse(fmt, tools, text).calls
            parsed = json.loads(call.arguments)
            is_equal = json.dumps(parsed, sort_keys=True) == json.dumps(value, sort_keys=True)
            is_equivalent = is_equal or has_ambiguous_encoding(parsed, fmt.frame.body)
            assert is_equivalent, ("value changed", seed, schema, value, parsed)
            round_trip_count += is_equal

    texts = [render_call(value) for value in values]
    fragments = [b'"', b"}", b"]", b")", b":", b"=", b">", b"12", b"true", b"null"]
    fragments += [markup.encode() for markup in fmt.list_markup() if markup]
    sample_count = 2 if language == "lark" else 0
    samples = [sample_output(matcher, fragments, rng) for _ in range(sample_count)]
    accepted = list(filter(is_accepted, texts))
    accepted += [bytes(tokens).decode() for tokens in samples if tokens]
    # An undeclared key is not truncated at the parser's limit of 256 characters; the call fails.
    accepted = [text for text in accepted if not re.search(r"[\w./$@-]{256}", text)]
    if "type" in unenforced:
        return round_trip_count, 0
    relaxed = validator(remove_keywords(schema, unenforced))
    for text in accepted:
        turn = parse(fmt, tools, text)
        calls = turn.calls
        if any("duplicate" in call.reason.lower() for call in turn.malformed):
            continue  # no context-free grammar can exclude a repeated undeclared key
        assert len(calls) == 1, ("accepted text is not a call", seed, schema, text)
        error = relaxed.problem(calls[0].arguments)
        assert not error, ("accepted text is invalid", seed, schema, text, error, unenforced)
    return round_trip_count, len(accepted)


@pytest.mark.parametrize("mask_bounds", [False, True])
@pytest.mark.parametrize(
    ("name", "language"),
    [
        *((name, "lark") for name in ENCODINGS),
        *(
            pytest.param(name, "gbnf", marks=pytest.mark.llama_cpp)
            for name in ("hermes", "qwen3_coder")
        ),
    ],
)
def test_grammar_parser_and_validator_agree(name, language, mask_bounds):
    fmt = Format.named(name)
    seeds = (f"{name} {language} {mask_bounds} {index}" for index in range(EXAMPLE_COUNT))
    counts = [check_schema(seed, fmt, language, mask_bounds) for seed in seeds]
    round_trip_count, accepted_count = map(sum, zip(*counts, strict=True))
    assert round_trip_count >= EXAMPLE_COUNT
    assert accepted_count >= EXAMPLE_COUNT
