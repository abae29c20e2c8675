"""Duplicate keys and nesting depth in JSON text."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from callwright.jsontext import (
    MAX_DEPTH,
    decode_object,
    exceeds_text_depth,
    exceeds_value_depth,
    find_duplicate_key,
    is_json_object,
)


@pytest.mark.parametrize(
    ("text", "expected_pointer"),
    [
        ('{"c":"rm","c":"ls"}', "/c"),
        (r'{"c":"rm","\u0063":"ls"}', "/c"),
        (r'{"😀":1,"\ud83d\ude00":1}', "/😀"),
        (r'{"a/~":1,"a\/~":1}', "/a~1~0"),
        ('{"":1,"":1}', "/"),
        ('[0,{"a":[{"b":1},[],{"b":1, "b" :1}]}]', "/1/a/2/b"),
        ('{"a":1,"a":{"b":1,"b":2}}', "/a"),
        ('{"a":{"b":1,"b":2},"a":1}', "/a/b"),
        ('{"a":%s,"a":1e999}' % ("9" * 5000), "/a"),
        ('{"a":{"a":1},"b":[{"a":1},{"a":1}],"A":1}', None),
        (json.dumps({"a": '{"b":1,"b":2}'}), None),
        ('"a:b:c"', None),
        (r'{"a":1,"a":"\u003a"}', "/a"),
        (r'{"a":1,"a":"\u003A"}', "/a"),
        (r'{"a":"\u003a","b":"\ud800"}', None),
        (r'{"a":"\ud800","a":1}', "/a"),
        (json.dumps({"a": "x" * 100_000, "b": 1}), None),
    ],
    ids=range(17),
)
def test_find_duplicate_key_returns_first_pointer(text, expected_pointer):
    assert find_duplicate_key(text) == expected_pointer
    assert find_duplicate_key(text.encode()) == expected_pointer


@pytest.mark.parametrize("string", ["", "[[[{{{", ']]}"]', "\\", '\\"[' * 60_000], ids=range(5))
def test_exceeds_depth_ignores_strings(string):
    text = json.dumps([string, {string: [[], string, [string]]}, [], {}])
    assert exceeds_text_depth(text, 3)
    assert not exceeds_text_depth(text, 4)


def test_exceeds_depth_accumulates_across_chunks():
    text = ("[" + " " * 50_000) * 10 + "]" * 10
    assert exceeds_text_depth(text, 9)
    assert not exceeds_text_depth(text, 10)


@pytest.mark.parametrize("depth", [MAX_DEPTH, MAX_DEPTH + 1, 5000, 100_000])
def test_depth_limit_is_independent_of_the_interpreter(depth):
    text = '{"a":' * depth + "1" + "}" * depth
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(is_json_object, text).result() == (depth <= MAX_DEPTH)
    assert (decode_object(text) is not None) == (depth <= MAX_DEPTH)


def test_value_depth_counts_only_containers():
    generator = random.Random(0)

    def build_value(depth):
        if depth == 0:
            return generator.choice(["[", 1, None])
        members = [build_value(0), build_value(depth - 1), build_value(min(depth - 1, 1))]
        if generator.random() < 0.5:
            return members
        return dict(zip("abc", members, strict=True))

    for depth in list(range(12)) * 20:
        assert exceeds_value_depth(build_value(depth), 8) == (depth > 8)
