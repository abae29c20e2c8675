"""The arguments of a call that did not finish are text that no common parser accepts."""

import ast
import json
import random
import warnings

import pytest

from callwright.validation.closing_brace import ClosingBraceBuffer

# Each is the text that a client may receive, and the text that it must not.
LENIENT_ARGUMENTS = [
    ('{"c":"rm","n":NaN', "}"),
    ('{"c":"rm","n":-Infinity ', "}\n"),
    ('{"c":"r\nm"', "}"),
    ('{"c":"rm",', "}"),
    ("{'c':'rm\"'", "}"),
    ('{c:"rm" /* " */', "}"),
    ('{"c":"""r"m"""', "}"),
    ('{"c":"rm"', "} // }, done"),
    ('{"c":"rm"', "} # done"),
    ('{"c":"rm"', "},"),
    ('{"c":"rm"', "}\u00a0"),
    ('{"c":"rm"', '}{"c":"ls'),
    ('{"c":{"d":"\\"}"},"n":True', "}"),
    ("", '({"c":"rm"})'),
    ("", '"{\\"c\\":\\"rm\\"}"'),
]


def feed_chunks(chunks):
    buffer = ClosingBraceBuffer()
    return buffer, "".join(map(buffer.add_delta, chunks))


def is_parseable(text):
    for parse in (json.JSONDecoder(strict=False).raw_decode, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                parse(text.strip())
        except (ValueError, SyntaxError, TypeError):
            continue
        return True
    return False


@pytest.mark.parametrize(("visible", "withheld"), LENIENT_ARGUMENTS)
def test_closing_brace_is_withheld_at_every_chunk_boundary(visible, withheld):
    text = visible + withheld
    two_chunk_splits = [[text[:index], text[index:]] for index in range(len(text))]
    for chunks in (list(text), *two_chunk_splits):
        buffer, released = feed_chunks(chunks)
        assert released + buffer.flush_truncated() == visible
        assert released + buffer.flush_finished() == text


def test_random_truncated_text_never_parses():
    generator = random.Random(0)
    tokens = ['"a"', '"a":', "'a':", "1", *"{}}}[],\"'\\# \n", '"""', "NaN"]
    parseable_count = 0
    for _ in range(3000):
        text = '{"a":' + "".join(generator.choices(tokens, k=generator.randint(1, 6)))
        outputs = set()
        for chunks in (list(text), [text]):
            buffer, released = feed_chunks(chunks)
            outputs.add(released + buffer.flush_truncated())
        (output,) = outputs
        assert not is_parseable(output), text
        parseable_count += is_parseable(text)
    assert parseable_count > 30


def test_braces_in_strings_and_nested_objects_do_not_delay_the_stream():
    text = json.dumps({"code": "if (a) { b('}') } // \\", "list": [{"a": {}}, {}], "last": 1})
    assert feed_chunks(list(text))[1] == text[:-1]
    assert feed_chunks([text])[1] == text[:-1]
