"""The schema of a function, and the binding of arguments to its parameters."""

import dataclasses
import datetime
import enum
import functools
import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from callwright import Function
from callwright.errors import SetupError

DOCSTRINGS = [
    "Find a train.\n\nArgs:\n    to: Where to.\n\nReturns:\n    A time.",
    "Find a train.\n\n:param to: Where to.\n:returns: A time.",
    "Find a train.\n\nParameters\n----------\nto : str\n    Where to.\n",
]


class Seat(enum.Enum):
    WINDOW = "window"
    AISLE = "aisle"


@dataclasses.dataclass
class Stop:
    name: str
    day: datetime.date


class Card(pydantic.BaseModel):
    digits: str


class Payer(pydantic.BaseModel):
    card: Card

    @pydantic.field_validator("card")
    @classmethod
    def check_length(cls, card):
        assert len(card.digits) % 2 == 0, "odd"
        return card


@pytest.mark.parametrize("docstring", DOCSTRINGS)
def test_schema_is_derived_from_signature_and_docstring(docstring):
    def find_train(
        to: str,
        seat: Seat,
        count: Annotated[int, msgspec.Meta(ge=1), "How many."] = 1,
        fare: 'Literal["low"] | None' = None,
    ): ...

    find_train.__doc__ = docstring
    tool = Function(find_train).tool
    assert (tool.name, tool.description, tool.strict) == ("find_train", "Find a train.", True)
    assert tool.parameters == {
        "type": "object",
        "properties": {
            "to": {"type": "string", "description": "Where to."},
            "seat": {"enum": ["aisle", "window"]},
            "count": {"type": "integer", "minimum": 1, "description": "How many.", "default": 1},
            "fare": {"anyOf": [{"enum": ["low"]}, {"type": "null"}]},
        },
        "required": ["to", "seat"],
        "additionalProperties": False,
    }


def test_arguments_are_converted_to_annotated_types():
    def book_trip(
        count: int, /, stops: list[Stop], *, seat: Seat, payer: Payer, code: int | str = 0
    ):
        return count, stops, seat, payer, code

    stops = [{"name": "Oslo", "day": "2027-01-02"}]
    arguments = {"count": 3.0, "stops": stops, "seat": "aisle", "payer": {"card": {"digits": "12"}}}
    count, *remaining = Function(book_trip).bind_arguments(json.dumps(arguments | {"code": "7"}))()
    assert (count, type(count)) == (3, int)
    payer = Payer(card=Card(digits="12"))
    assert remaining == [[Stop("Oslo", datetime.date(2027, 1, 2))], Seat.AISLE, payer, "7"]
    for card, cause in (({}, "digits"), ({"digits": "1"}, "odd")):
        with pytest.raises(ValueError, match=cause):
            Function(book_trip).bind_arguments(json.dumps(arguments | {"payer": {"card": card}}))


def test_annotation_metadata_is_in_schema_and_enforced():
    def pay_bill(
        count: Annotated[int, pydantic.Field(ge=1, description="How many.")],
        tips: list[pydantic.PositiveInt],
        seat: Annotated[Seat, msgspec.Meta(description="Where.")],
        receipt: Path,
        memo: Annotated[str, "Why."] | None = None,
    ):
        return count, tips, receipt

    function = Function(pay_bill)
    properties = function.tool.parameters["properties"]
    descriptions = [properties[name]["description"] for name in ("count", "seat", "memo")]
    assert descriptions == ["How many.", "Where.", "Why."]
    arguments = {"count": 1, "tips": [2], "seat": "aisle", "receipt": "a.txt"}
    assert function.bind_arguments(json.dumps(arguments))() == (1, [2], Path("a.txt"))
    for invalid in ({"count": 0}, {"tips": [0]}):
        with pytest.raises(ValueError, match="minimum"):
            function.bind_arguments(json.dumps(arguments | invalid))


def test_partial_keywords_are_hidden_and_cannot_be_overridden():
    def list_orders(status: str, user):
        return user

    function = Function(functools.partial(list_orders, user="ada"))
    assert [*function.tool.parameters["properties"]] == ["status"]
    assert function.bind_arguments('{"status": "open"}')() == "ada"
    with pytest.raises(ValueError, match="user"):
        function.bind_arguments('{"status": "open", "user": "root"}')


def accept_untyped(a): ...
def accept_variadic(**fields: str): ...
def accept_field_alias(a: int = pydantic.Field(alias="b")): ...
async def yield_rows():
    yield 1


def accept_complex(a: complex): ...
def accept_undefined(a: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (accept_untyped, "`a`.*no type"),
        (accept_variadic, "variadic"),
        (accept_field_alias, "alias='b'"),
        (accept_complex, "complex"),
        (accept_undefined, "Missing"),
        (yield_rows, "async generator"),
        (lambda: 1, "no name"),
        ({"name": "f"}, "must be a function"),
    ],
)
def test_unsupported_function_error_names_cause(function, cause):
    with pytest.raises(SetupError, match=cause):
        Function(function)


def test_invalid_schema_is_rejected():
    with pytest.raises(SetupError, match="invalid schema"):
        Function(accept_untyped, parameters={"type": "thing"})


SOURCE_WITH_UNDEFINED_NAMES = """
import functools
from typing import Annotated
from msgspec import Meta

type RowId = Annotated[int, Meta(ge=1)]

def get_row(row_id: RowId, session: db.Session) -> list[Row]:
    return row_id

class Table:
    def get_row(self: Undefined, row_id: RowId, session: db.Session) -> Row:
        return row_id

    __call__ = get_row

@functools.wraps(get_row)
def call_wrapped(*args, **kwargs):
    return get_row(*args, **kwargs)

FUNCTIONS = [get_row, Table().get_row, Table(), call_wrapped]
"""
LAZY_ANNOTATIONS = pytest.param(
    "",
    marks=pytest.mark.skipif(
        sys.version_info < (3, 14), reason="Annotations are lazy from Python 3.14."
    ),
)


@pytest.mark.parametrize("header", ["from __future__ import annotations", LAZY_ANNOTATIONS])
def test_unused_annotations_are_not_evaluated(header):
    namespace = {}
    exec(header + SOURCE_WITH_UNDEFINED_NAMES, namespace)
    for function in namespace["FUNCTIONS"]:
        partial = functools.partial(function, session=None)
        tool = Function(partial, name="get_row")
        assert tool.tool.parameters["properties"] == {"row_id": {"type": "integer", "minimum": 1}}
        assert tool.bind_arguments('{"row_id": 3}')() == 3
        explicit = Function(partial, name="get_row", parameters=tool.tool.parameters)
        assert explicit.bind_arguments('{"row_id": 3}')() == 3
        with pytest.raises(SetupError, match=r"`session`.*'db' is not defined"):
            Function(function, name="get_row")


def test_partial_keywords_stay_hidden_behind_wrappers():
    def list_orders(shop: str, status: str, user: str):
        return shop, status, user

    partial = functools.partial(list_orders, "north", user="ada")

    @functools.wraps(partial)
    def call_partial(**arguments):
        return partial(**arguments)

    renamed = functools.update_wrapper(
        functools.partial(list_orders, "north", user="ada"), list_orders
    )
    for function in (call_partial, renamed):
        tool = Function(function, name="list_orders")
        assert list(tool.tool.parameters["properties"]) == ["status"]
        assert tool.bind_arguments('{"status": "open"}')() == ("north", "open", "ada")


@pytest.mark.parametrize(
    "option", [{"name": 1}, {"description": ["a"]}, {"parameters": Card}, {"strict": "yes"}]
)
def test_option_of_wrong_type_is_named(option):
    with pytest.raises(SetupError, match=f"`{next(iter(option))}` must be"):
        Function(accept_untyped, **option)
