"""Serialization of the values that tools return."""

import collections
import dataclasses
import datetime
import itertools
import math
import types
from pathlib import Path
from typing import Any

import pydantic
import pytest

from callwright.loop.serialization import serialize_result


class Measurement(pydantic.BaseModel):
    value: float
    details: Any = None


@dataclasses.dataclass
class Point:
    x: float


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("é", "é"),
        (None, "null"),
        ({"at": datetime.date(2027, 1, 2), 1: "é"}, '{"at":"2027-01-02","1":"é"}'),
        ({datetime.date(2027, 1, 2): b"a"}, '{"2027-01-02":"YQ=="}'),
        (Path("a"), "a"),
        ([Path("a")], '["a"]'),
        (math.nan, '"NaN"'),
        ({"x": math.nan, "y": (math.inf, None)}, '{"x":"NaN","y":["Infinity",null]}'),
        (Point(-math.inf), '{"x":"-Infinity"}'),
        ([Measurement(value=1)], '[{"value":1.0,"details":null}]'),
        (Measurement(value=math.nan, details=[math.inf]), '{"value":"NaN","details":["Infinity"]}'),
        ("a\udcff", r"a\udcff"),
        ({"a\udcff": ["b\udcff"]}, r'{"a\udcff":["b\udcff"]}'),
        ({"a": 1}.keys(), '["a"]'),
        ({"a": 1}.items(), '[["a",1]]'),
        (range(2), "[0,1]"),
        ({"queue": collections.deque([Path("a")])}, '{"queue":["a"]}'),
        (types.MappingProxyType({"a": 1}), '{"a":1}'),
        ([collections.UserString("ab")], '["ab"]'),
    ],
    ids=ascii,
)
def test_result_is_serialized_without_loss(result, expected):
    assert serialize_result(result) == expected


def test_unbounded_iterator_is_rejected():
    with pytest.raises(ValueError, match="more than 1,000,000 items"):
        serialize_result(itertools.repeat(0))
