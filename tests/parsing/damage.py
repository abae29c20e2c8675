"""Damage well-formed output at one marker or punctuation character, and classify the result."""

import json
import re

from callwright import Format
from callwright.schema import validator
from tests.parsing.generators import PROPERTIES, TOOLS, render_calls
from tests.parsing.helpers import decode_calls, parse_all_chunkings, serialize_calls

_SCHEMA = {"type": "object", "properties": PROPERTIES}
_VALIDATOR = validator(_SCHEMA)
# Values contain no punctuation, so every punctuation character of an output is syntax.
_WORDS = ["Vigo", "two words", "é青", "line\nbreak", "x"]
_TAG = re.compile(r"\]<\]minimax\[>\[|<[^<>\n]*>|\[/?[A-Z_]+\]|```")
_SLOT_VALUE = re.compile(rf"\b(?:{'|'.join(PROPERTIES)}|x|label|item|write)\b(?!=)")
_PUNCTUATION = re.compile(r"""[{}\[\](),:;="'<>/|]""")


def _generate_value(rng, schema):
    match schema.get("type"):
        case "string":
            return rng.choice(_WORDS)
        case "boolean":
            return rng.random() < 0.5
        case "array":
            return [_generate_value(rng, schema["items"]) for _ in range(rng.randint(1, 2))]
        case "object":
            properties = schema["properties"]
            keys = rng.sample(sorted(properties), rng.randint(1, min(3, len(properties))))
            return {key: _generate_value(rng, properties[key]) for key in keys}
    return rng.choice([7, 42])


def generate_plain_calls(rng, fmt):
    """Return one or two calls whose values contain no markup and no punctuation."""
    call_count = 1 if fmt.single_call else rng.randint(1, 2)
    return [("write", _generate_value(rng, _SCHEMA)) for _ in range(call_count)]


def damage_output(rng, output):
    """Drop, double, misspell or swap one tag or punctuation character of `output`."""
    tags = list(_TAG.finditer(output))
    if tags and rng.random() < 0.5:
        tokens = tags
    else:
        tokens = list(_PUNCTUATION.finditer(_TAG.sub(lambda tag: " " * len(tag[0]), output)))
    tokens = tokens or tags
    index = rng.randrange(len(tokens))
    token = tokens[index]
    prefix, suffix = output[: token.start()], output[token.end() :]
    operation = rng.choice(["drop", "double", "misspell", "swap"])
    if operation == "double":
        return prefix + token[0] * 2 + suffix
    if operation == "misspell" and len(token[0]) > 1:
        # A misspelled key or tool name is well-formed, so only the markup around it changes.
        markup = _SLOT_VALUE.sub(lambda value: "\0" * len(value[0]), token[0])
        position = rng.choice([index for index, char in enumerate(markup) if char != "\0"])
        replacement = rng.choice(["", token[0][position] * 2, "x"])
        return prefix + token[0][:position] + replacement + token[0][position + 1 :] + suffix
    if operation == "swap" and index + 1 < len(tokens):
        following = tokens[index + 1]
        between = output[token.end() : following.start()]
        return prefix + following[0] + between + token[0] + output[following.end() :]
    if len(token[0]) > 1 and prefix.endswith("\n"):
        # A blank line in place of a tag would also be a value that ends in a newline.
        suffix = suffix.removeprefix("\n")
    return prefix + suffix


def _count_common_prefix(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next(index for index, (left, right) in pairs if left != right)


def damage_first_arguments(rng, fmt, calls):
    """Return the output of `calls`, with the arguments of the first call damaged."""
    output = render_calls(fmt, calls)
    other = render_calls(fmt, [("write", {"~": 0}), *calls[1:]])
    # The outputs differ from the first key through the last value.
    start = _count_common_prefix(output, other)
    end = len(output) - _count_common_prefix(output[::-1], other[::-1]) + 1
    return output[:start] + damage_output(rng, output[start:end]) + output[end:]


def find_violation(fmt: Format, calls, damaged):
    """Return how the parse of `damaged`, an output with `calls`, is silently wrong, or None."""
    turn = parse_all_chunkings(fmt, TOOLS, damaged, seed_count=1)
    actual = decode_calls(turn)
    expected = [serialize_calls(call) for call in calls]
    # The validator reports an undeclared tool, and a value of the wrong type.
    valid = [
        call
        for call in actual
        if call[0] == "write" and not _VALIDATOR.problem(json.dumps(call[1]))
    ]
    if any(serialize_calls(call) not in expected for call in valid):
        # A raw string may contain tags, so damage can produce a well-formed, different call.
        is_well_formed = not turn.repairs and render_calls(fmt, actual) == damaged
        return None if is_well_formed else f"different call: {actual}"
    is_reported = turn.malformed or turn.unfinished or valid != actual
    if not is_reported and serialize_calls(actual) != serialize_calls(calls):
        return f"lost call: {actual}, text {turn.text!r}"
    if not is_reported and (turn.text or turn.reasoning):
        return f"markup as text: {turn.text or turn.reasoning!r}"
    return None
