"""Each constraint in an annotation is enforced or rejected, and no argument is changed."""

import dataclasses
import enum
import functools
import json
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict

import annotated_types
import msgspec
import pydantic
import pytest
import typing_extensions

from callwright import Function
from callwright.errors import SetupError


def build_function(**annotations):
    """Returns a tool that has these parameters, and returns its arguments."""
    parameters = ", ".join(f"{name}: annotations[{name!r}]" for name in annotations)
    namespace = {"annotations": annotations}
    exec(f"def echo_arguments({parameters}): return dict(locals())", namespace)
    return Function(namespace["echo_arguments"])


def decode_value(annotation, text):
    return build_function(value=annotation).bind_arguments(f'{{"value": {text}}}')()["value"]


def wrap_in_alias(inner):
    type Alias = inner
    return Alias, "%s"


def wrap_in_generic_alias(inner):
    type Pair[T] = tuple[T, inner]
    return Pair[str], '["a", %s]'


def wrap_in_generic_dataclass(inner):
    @dataclasses.dataclass
    class Box[T]:
        count: T

    return Box[inner], '{"count": %s}'


def wrap_in_named_tuple(inner):
    class Row(NamedTuple):
        count: inner

    return Row, "[%s]"


def wrap_in_inherited_typed_dict(inner):
    class Base(TypedDict):
        count: NotRequired[inner]

    class Derived(Base):
        pass

    return Derived, '{"count": %s}'


WRAPPERS = {
    "alias": wrap_in_alias,
    "generic_alias": wrap_in_generic_alias,
    "generic_dataclass": wrap_in_generic_dataclass,
    "named_tuple": wrap_in_named_tuple,
    "typed_dict": wrap_in_inherited_typed_dict,
    "new_type": lambda inner: (NewType("Count", inner), "%s"),
    "dataclass": lambda inner: (
        dataclasses.make_dataclass("Order", [("count", inner)]),
        '{"count": %s}',
    ),
    "list": lambda inner: (list[inner], "[%s]"),
    "dict": lambda inner: (dict[str, inner], '{"key": %s}'),
    "union": lambda inner: (inner | None, "%s"),
}
CONSTRAINTS = [
    pydantic.Field(ge=7),
    annotated_types.Ge(7),
    annotated_types.Interval(ge=7),
    msgspec.Meta(ge=7),
]


def assert_minimum_is_enforced(annotation, template):
    function = build_function(value=annotation)
    assert re.search(r'"minimum": 7\b', json.dumps(function.tool.parameters))
    function.bind_arguments(f'{{"value": {template % 7}}}')
    with pytest.raises(ValueError, match=r"minimum|not valid"):
        function.bind_arguments(f'{{"value": {template % 6}}}')


@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=lambda item: type(item).__name__)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_nested_constraint_is_in_schema_and_enforced(wrapper, constraint):
    inner, inner_template = WRAPPERS[wrapper](Annotated[int, constraint])
    assert_minimum_is_enforced(inner, inner_template)
    for outer_wrapper in sorted({"alias", "dataclass", "union"} - {wrapper}):
        outer, outer_template = WRAPPERS[outer_wrapper](inner)
        assert_minimum_is_enforced(outer, outer_template % inner_template)


@dataclasses.dataclass
class FieldDefault:
    count: int = pydantic.Field(ge=7)


@pydantic.dataclasses.dataclass
class PydanticDataclass:
    count: int = pydantic.Field(ge=7)


@dataclasses.dataclass
class Tree:
    count: Annotated[int, annotated_types.Ge(7)]
    children: "list[Tree] | None" = None


@pytest.mark.parametrize("annotation", [FieldDefault, PydanticDataclass, Tree])
def test_dataclass_field_constraint_is_enforced(annotation):
    assert_minimum_is_enforced(annotation, '{"count": %s}')


@pytest.mark.parametrize("constraint_type", [pydantic.Field, msgspec.Meta])
def test_constraints_on_alias_and_its_use_are_both_enforced(constraint_type):
    alias, _ = wrap_in_alias(Annotated[int, constraint_type(ge=7)])
    annotation = Annotated[alias, constraint_type(le=9)]
    assert_minimum_is_enforced(annotation, "%s")
    with pytest.raises(ValueError, match="maximum"):
        decode_value(annotation, "10")


def test_model_and_msgspec_constraint_can_share_a_parameter():
    model = pydantic.create_model("Order", count=(int, pydantic.Field(ge=7)))
    annotation = Annotated[list[model], msgspec.Meta(max_length=1)]
    assert_minimum_is_enforced(annotation, '[{"count": %s}]')
    with pytest.raises(ValueError, match="maxItems"):
        decode_value(annotation, '[{"count": 7}, {"count": 7}]')


@pytest.mark.parametrize(
    "base", [int | float, Literal[6, 7], Annotated[int, pydantic.AfterValidator(abs)]]
)
def test_pydantic_bound_uses_standard_keyword(base):
    annotation = Annotated[base, pydantic.Field(ge=7)]
    assert_minimum_is_enforced(annotation, "%s")
    assert_minimum_is_enforced(list[create_model("Order", count=annotation)], '[{"count": %s}]')


@dataclasses.dataclass
class Container[T]:
    count: T


@dataclasses.dataclass
class PositiveContainer(Container[pydantic.PositiveInt]):
    pass


class TypedDictWithDefault(TypedDict):
    count: int = pydantic.Field(ge=7)


class InheritedDefault(TypedDictWithDefault):
    pass


class GenericTypedDict[T](TypedDict):
    count: T


class PositiveTypedDict(GenericTypedDict[pydantic.PositiveInt]):
    pass


class InheritedTypeArgument(PositiveTypedDict):
    pass


class NamedTupleWithDefault(NamedTuple):
    count: int = pydantic.Field(ge=7)


META_INT = Annotated[int, msgspec.Meta(ge=7)]


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (Annotated[META_INT, pydantic.Field(le=9)], "one library"),
        (tuple[META_INT, pydantic.PositiveInt], "one library"),
        (msgspec.defstruct("Order", [("count", pydantic.PositiveInt)]), "Struct Order"),
        (pydantic.create_model("Order", count=(META_INT, ...)), "inside a Pydantic model"),
        (pydantic.create_model("Order", count=(list[META_INT], ...)), "inside a Pydantic model"),
        (
            dataclasses.make_dataclass("Order", [("count", int, annotated_types.Ge(7))]),
            "default of `count`",
        ),
        (msgspec.defstruct("Order", [("count", int, msgspec.Meta(ge=7))]), "default of `count`"),
        (PositiveContainer, "generic base class"),
        (pydantic.create_model("Order", count=(PositiveContainer, ...)), "generic base class"),
        (InheritedTypeArgument, "generic base class"),
        (InheritedDefault, "default of `count`"),
        (
            tuple[META_INT, enum.Enum("Size", "A"), enum.Enum("Size", "B")],
            "second class named Size",
        ),
        (TypedDictWithDefault, "default of `count`"),
        (NamedTupleWithDefault, "default of `count`"),
        (Annotated[int, pydantic.conint(ge=7)], "is a type"),
    ],
)
def test_unenforceable_constraint_is_rejected(annotation, cause):
    with pytest.raises(SetupError, match=f"`value`.*{cause}"):
        build_function(value=annotation)


@pytest.mark.parametrize("default", CONSTRAINTS[1:], ids=lambda item: type(item).__name__)
def test_constraint_as_parameter_default_is_rejected(default):
    def place_order(count: int = default): ...

    with pytest.raises(SetupError, match="count: Annotated"):
        Function(place_order)


def test_field_as_parameter_default_is_enforced():
    def create_order(
        count: int = pydantic.Field(ge=7, description="How many."),
        priority: int = pydantic.Field(2, le=3),
        /,
        tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
    ):
        tags.append("new")
        return count, priority, tags

    function = Function(create_order)
    assert function.tool.parameters["required"] == ["count"]
    assert function.tool.parameters["properties"] == {
        "count": {"type": "integer", "minimum": 7, "description": "How many."},
        "priority": {"type": "integer", "maximum": 3, "default": 2},
        "tags": {"type": "array", "items": {"type": "string"}},
    }
    for _ in range(2):  # Each call receives a new list.
        assert function.bind_arguments('{"count": 7}')() == (7, 2, ["new"])
    for arguments in ("{}", '{"count": 6}', '{"count": 7, "priority": 4}'):
        with pytest.raises(ValueError, match=r"count|priority"):
            function.bind_arguments(arguments)


@pytest.mark.parametrize("wrapper", ["alias", "new_type", "union"])
def test_outer_bound_may_tighten_but_not_weaken_inner_bound(wrapper):
    inner, _ = WRAPPERS[wrapper](Annotated[int, pydantic.Field(ge=5)])
    assert_minimum_is_enforced(Annotated[inner, pydantic.Field(ge=7)], "%s")
    with pytest.raises(SetupError, match="replace ge=5 by ge=1"):
        build_function(value=list[Annotated[inner, pydantic.Field(ge=1)]])


@pytest.mark.parametrize("text", ["0.1", "1234567890.123456789012345", "1.0000000000000000001"])
def test_decimal_keeps_every_digit(text):
    expected = Decimal(text)
    assert decode_value(Decimal, f'"{text}"') == expected
    assert decode_value(Annotated[Decimal, pydantic.Field(gt=0)], text) == expected
    payment = create_model("Payment", amount=Decimal, rate=float)
    for annotation in (list[payment], Annotated[list[payment], msgspec.Meta(max_length=1)]):
        (value,) = decode_value(annotation, f'[{{"amount": {text}, "rate": {text}}}]')
        assert (value.amount, value.rate) == (expected, float(text))


def test_pydantic_values_are_valid_defaults():
    options = pydantic.create_model("Options", count=(int, 1))()
    url = pydantic.AnyUrl("https://example.com/")

    def fetch_page(address: pydantic.AnyUrl = url, settings: type(options) = options):
        return address, settings

    assert Function(fetch_page).bind_arguments("{}")() == (url, options)


def create_model(name, **fields):
    return pydantic.create_model(name, **{key: (value, ...) for key, value in fields.items()})


def create_dataclass(name, **fields):
    return dataclasses.make_dataclass(name, fields.items())


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("create_second", [create_model, create_dataclass])
@pytest.mark.parametrize("create_first", [create_model, create_dataclass])
def test_classes_with_one_name_keep_separate_schemas(create_first, create_second, is_nested):
    first = create_first("Line", item=create_first("Item", sku=str))
    second = create_second("Line", item=create_second("Item", count=int))
    valid = {"a": {"item": {"sku": "x"}}, "b": {"item": {"count": 1}}}
    swapped = {"a": valid["b"], "b": valid["a"]}
    if is_nested:
        function = build_function(order=create_dataclass("Order", a=first, b=second))
        valid, swapped = {"order": valid}, {"order": swapped}
    else:
        function = build_function(a=first, b=second)
    values = function.bind_arguments(json.dumps(valid))()
    values = vars(values["order"]) if is_nested else values
    assert (values["a"].item.sku, values["b"].item.count) == ("x", 1)
    with pytest.raises(ValueError, match="item"):
        function.bind_arguments(json.dumps(swapped))


def test_enums_with_one_name_keep_separate_values():
    first = enum.Enum("Size", {"SMALL": "small"})
    second = enum.Enum("Size", {"LARGE": "large"})
    assert decode_value(tuple[first, second], '["small", "large"]') == (first.SMALL, second.LARGE)


def test_class_used_by_two_parameters_is_defined_once():
    item = create_dataclass("Item", sku=str)
    assert list(build_function(a=item, b=list[item]).tool.parameters["$defs"]) == ["Item"]


@pytest.mark.parametrize(
    "annotation",
    [
        create_dataclass("Options", a=int),
        create_dataclass("Options", a=pydantic.PositiveInt),
        create_model("Options", a=int),
        msgspec.defstruct("Options", [("a", int)]),
        TypedDict("Options", {"a": int}),
        typing_extensions.TypedDict("Options", {"a": int}, closed=True),
    ],
)
def test_unknown_key_is_rejected(annotation):
    for outer, template in ((annotation, "%s"), (list[annotation], "[%s]")):
        assert decode_value(outer, template % '{"a": 1}')
        with pytest.raises(ValueError, match="Force"):
            decode_value(outer, template % '{"a": 1, "Force": true}')


def test_declared_extra_keys_are_delivered():
    class Counts(typing_extensions.TypedDict, extra_items=int):
        a: int

    class OpenModel(pydantic.BaseModel, extra="allow"):
        a: int

    assert decode_value(Counts, '{"a": 1, "b": 2}') == {"a": 1, "b": 2}
    assert decode_value(OpenModel, '{"a": 1, "b": 2}').b == 2
    with pytest.raises(ValueError, match="integer"):
        decode_value(Counts, '{"a": 1, "b": "x"}')


@pytest.mark.parametrize(
    "text",
    [
        "9007199254740993.0",
        "-9007199254740993.0",
        "9.007199254740993e15",
        "1.2345678912345e18",
        "1e16",
        "9007199254740994.0",
        "123456789012345678901234567.0",
        "3.0",
    ],
)
def test_integer_written_as_float_is_exact(text):
    expected = int(Decimal(text))
    assert decode_value(int, text) == expected
    assert decode_value(list[int | None], f"[{text}]") == [expected]
    assert decode_value(create_model("Row", id=int), f'{{"id": {text}}}').id == expected
    explicit = Function(functools.partial(dict), parameters={"type": "object"})
    assert explicit.bind_arguments(f'{{"id": {text}}}')() == {"id": expected}


@pytest.mark.parametrize("text", ["9007199254740992.5", "1.0000000000000000001", "1e400"])
@pytest.mark.parametrize("annotation", [int, pydantic.PositiveInt])
def test_number_is_never_rounded_to_integer(annotation, text):
    with pytest.raises(ValueError, match=r"integer|range"):
        decode_value(annotation, text)


def test_other_numbers_keep_their_type():
    assert repr(decode_value(Any, "[3.0, 6.022e23]")) == "[3.0, 6.022e+23]"
    assert repr(decode_value(float, "9007199254740993.0")) == "9007199254740992.0"
