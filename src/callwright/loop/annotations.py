"""Finds the constraints in a type annotation, and selects a library that enforces all of them.

msgspec ignores Pydantic's metadata and Pydantic ignores msgspec's, both without a warning.
"""

import dataclasses
import enum
import importlib.util
import operator
import types
import typing
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

_META_CONSTRAINTS = (
    "gt",
    "ge",
    "lt",
    "le",
    "multiple_of",
    "pattern",
    "min_length",
    "max_length",
    "tz",
    "extra_json_schema",
)

# For each Pydantic constraint, tests whether an outer value implies an inner value.
_IMPLICATION_TESTS = {
    "ge": operator.ge,
    "gt": operator.ge,
    "min_length": operator.ge,
    "le": operator.le,
    "lt": operator.le,
    "max_length": operator.le,
    "max_digits": operator.le,
    "decimal_places": operator.le,
    "multiple_of": lambda outer, inner: outer % inner == 0,
    "pattern": operator.eq,
}


def select_library(annotation: Any) -> Literal["msgspec", "pydantic"]:
    """Returns the library that enforces every constraint in `annotation`, or raises TypeError."""
    scanner = _scan_annotation(annotation)
    if scanner.pydantic_feature and scanner.msgspec_feature:
        raise TypeError(
            f"{scanner.pydantic_feature} requires Pydantic and {scanner.msgspec_feature} requires "
            "msgspec; use one library's types and constraints within a parameter"
        )
    if scanner.pydantic_feature and not importlib.util.find_spec("pydantic"):
        raise TypeError(f"{scanner.pydantic_feature} requires Pydantic, which is not installed")
    if scanner.pydantic_feature or (scanner.has_model and not scanner.msgspec_feature):
        return "pydantic"
    return "msgspec"


def contains_decimal(annotation: Any) -> bool:
    """Whether `annotation` is `Decimal` or refers to it at any depth."""
    return _scan_annotation(annotation).has_decimal


def is_pydantic_type(annotation: Any) -> bool:
    """Whether this is a class that Pydantic validates, such as a model or `AnyUrl`."""
    if not isinstance(annotation, type):
        return False
    hooks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    return any(hasattr(annotation, hook) for hook in hooks)


def check_default(name: str, default: Any) -> None:
    """Rejects a constraint that is written as a default value, where it would have no effect."""
    is_metadata = isinstance(default, msgspec.Meta) or _is_pydantic_metadata(default)
    if is_metadata or get_origin(default) is Annotated:
        raise TypeError(
            f"the default of `{name}` is a constraint; "
            f"write `{name}: Annotated[TYPE, CONSTRAINT] = DEFAULT`"
        )


def find_description(annotation: Any) -> str | None:
    """Returns the string in `Annotated[int, "How many."]`, also behind an alias or `| None`."""
    if _is_type_alias(annotation):
        annotation = annotation.__value__
    if get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = get_args(annotation)[0]
    if get_origin(annotation) is not Annotated:
        return None
    return next((item for item in annotation.__metadata__ if isinstance(item, str)), None)


class _AnnotationScanner:
    """Visits every type that an annotation refers to.

    `in_model` is true inside a Pydantic model, whose fields only Pydantic ever validates.
    `pydantic_feature` and `msgspec_feature` describe, for error messages, the first feature found
    that requires each library.
    """

    def __init__(self) -> None:
        self.pydantic_feature: str | None = None
        self.msgspec_feature: str | None = None
        self.has_model = False
        self.has_decimal = False
        self._visited: set[tuple[Any, bool]] = set()
        self._classes_by_name: dict[tuple[str, str], type] = {}

    def visit_type(self, annotation: Any, in_model: bool) -> None:
        origin = get_origin(annotation)
        if annotation is Decimal:
            self.has_decimal = True
        elif origin is Annotated:
            if not in_model:
                _check_repeated_constraints(annotation, {})
            for item in annotation.__metadata__:
                self._visit_metadata(item, in_model)
            self.visit_type(annotation.__origin__, in_model)
        elif origin is not None:
            if origin not in (Literal, typing.ClassVar, typing.Generic):
                for member in (origin, *get_args(annotation)):
                    self.visit_type(member, in_model)
        elif isinstance(annotation, dataclasses.InitVar):
            self.visit_type(annotation.type, in_model)
        elif isinstance(annotation, typing.NewType):
            self.visit_type(annotation.__supertype__, in_model)
        elif isinstance(annotation, type | TypeVar) or _is_type_alias(annotation):
            self._visit_named_type(annotation, in_model)

    def _visit_named_type(self, annotation: Any, in_model: bool) -> None:
        if (annotation, in_model) in self._visited:  # Named types can be recursive.
            return
        self._visited.add((annotation, in_model))
        if isinstance(annotation, TypeVar):
            default = getattr(annotation, "__default__", None)
            for member in (annotation.__bound__, default, *annotation.__constraints__):
                self.visit_type(member, in_model)
        elif _is_type_alias(annotation):
            self.visit_type(annotation.__value__, in_model)
        elif is_pydantic_type(annotation):
            self._visit_model(annotation)
        elif _is_record_class(annotation):
            self._check_class_name(annotation, in_model)
            self._visit_record_class(annotation, in_model)
        elif issubclass(annotation, enum.Enum):
            self._check_class_name(annotation, in_model)

    def _check_class_name(self, cls: type, in_model: bool) -> None:
        # msgspec keys definitions by qualified name, so one class would overwrite the other.
        first_class = self._classes_by_name.setdefault((cls.__module__, cls.__qualname__), cls)
        if first_class is not cls:
            self._require_pydantic(f"a second class named {cls.__qualname__}", in_model)

    def _visit_model(self, model: type) -> None:
        self.has_model = True
        for name, field in getattr(model, "__pydantic_fields__", {}).items():
            check_default(name, field.default)
            for item in field.metadata:
                self._visit_metadata(item, in_model=True)
            self.visit_type(field.annotation, in_model=True)

    def _visit_record_class(self, cls: type, in_model: bool) -> None:
        if issubclass(cls, msgspec.Struct):
            self._require_msgspec(f"the Struct {cls.__name__}", in_model)

        # msgspec discards the extra items of a TypedDict.
        extra_items: Any = getattr(cls, "__extra_items__", typing.Never)
        if extra_items is not typing.Never and not repr(extra_items).endswith("NoExtraItems"):
            self._require_pydantic(f"`extra_items` of {cls.__name__}", in_model)
            self.visit_type(extra_items, in_model)

        for name, default in _iter_defaults(cls):
            if dataclasses.is_dataclass(cls) and is_pydantic_field(default):
                self._visit_metadata(default, in_model)  # Pydantic reads these in a dataclass.
            else:
                check_default(name, default)
        for annotation in get_type_hints(cls, include_extras=True).values():
            self.visit_type(annotation, in_model)
        for base in _iter_bases(cls):
            self._visit_generic_base(base, in_model)
            if hasattr(cls, "__total__"):  # A TypedDict does not inherit class attributes.
                self.visit_type(base, in_model)

    def _visit_generic_base(self, base: Any, in_model: bool) -> None:
        """Pydantic ignores the type arguments in `class Order(Box[PositiveInt])`."""
        for type_argument in get_args(base):
            if isinstance(type_argument, TypeVar):
                continue
            # A model stays usable unless it would lose a constraint.
            if not in_model or _has_constraints(type_argument):
                self._require_msgspec(f"the generic base class {base}", in_model)
            self.visit_type(type_argument, in_model)

    def _visit_metadata(self, item: Any, in_model: bool) -> None:
        if isinstance(item, msgspec.Meta):
            if any(getattr(item, name) is not None for name in _META_CONSTRAINTS):
                self._require_msgspec(repr(item), in_model)
        elif get_origin(item) is Annotated:
            raise TypeError(f"{item} is a type, and has no effect as metadata of Annotated")
        elif type(item).__module__.startswith("pydantic.v1"):
            raise TypeError("pydantic.v1 constraints are not supported; use pydantic.Field")
        elif _is_pydantic_metadata(item) or hasattr(item, "__get_pydantic_core_schema__"):
            self._require_pydantic(type(item).__name__, in_model)
            if is_pydantic_field(item):
                for constraint in item.metadata:
                    self._visit_metadata(constraint, in_model)

    def _require_msgspec(self, feature: str, in_model: bool) -> None:
        if in_model:
            raise TypeError(f"{feature} has no effect inside a Pydantic model; use pydantic.Field")
        self.msgspec_feature = self.msgspec_feature or feature

    def _require_pydantic(self, feature: str, in_model: bool) -> None:
        if not in_model:
            self.pydantic_feature = self.pydantic_feature or feature


def _scan_annotation(annotation: Any) -> _AnnotationScanner:
    scanner = _AnnotationScanner()
    scanner.visit_type(annotation, in_model=False)
    return scanner


def _check_repeated_constraints(annotation: Any, outer_values: dict[str, Any]) -> None:
    """Rejects a constraint that weakens an inner one, because Pydantic keeps only the outermost."""
    origin = get_origin(annotation)
    if origin is Annotated:
        outer_values = outer_values.copy()
        for name, value in _iter_constraints(annotation.__metadata__):
            outer_value = outer_values.setdefault(name, value)
            if not _IMPLICATION_TESTS[name](outer_value, value):
                raise TypeError(
                    f"Pydantic would replace {name}={value!r} by {name}={outer_value!r}, which "
                    "accepts other values; remove one of them"
                )
        _check_repeated_constraints(annotation.__origin__, outer_values)
    elif origin in (typing.Union, types.UnionType):
        for member in get_args(annotation):
            _check_repeated_constraints(member, outer_values)
    elif _is_type_alias(origin or annotation):
        _check_repeated_constraints(annotation.__value__, outer_values)
    elif isinstance(annotation, typing.NewType):
        _check_repeated_constraints(annotation.__supertype__, outer_values)


def _iter_constraints(metadata: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yields the name and value of each Pydantic constraint, outermost first."""
    for item in reversed(metadata):
        if is_pydantic_field(item):
            yield from _iter_constraints(item.metadata)
        elif _is_pydantic_metadata(item):
            for name in _IMPLICATION_TESTS:
                value = getattr(item, name, None)
                if value is not None:
                    yield name, value


def _has_constraints(annotation: Any) -> bool:
    scanner = _scan_annotation(annotation)
    return bool(scanner.pydantic_feature or scanner.msgspec_feature or scanner.has_model)


def _is_type_alias(annotation: Any) -> bool:
    # typing_extensions defines a separate class with the same name.
    return type(annotation).__name__ == "TypeAliasType"


def _is_record_class(cls: type) -> bool:
    """Whether this is a dataclass, TypedDict, NamedTuple, Struct or attrs class."""
    markers = (
        "__dataclass_fields__",
        "__total__",
        "_fields",
        "__struct_fields__",
        "__attrs_attrs__",
    )
    return any(hasattr(cls, marker) for marker in markers)


def _iter_bases(cls: type) -> Iterator[Any]:
    """Yields every ancestor with its type arguments. The `__mro__` of a TypedDict omits them."""
    for base in types.get_original_bases(cls):
        yield base
        base_class = get_origin(base) or base
        if isinstance(base_class, type):
            yield from _iter_bases(base_class)


def _iter_defaults(cls: type) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(cls):
        yield from ((name, field.default) for name, field in cls.__dataclass_fields__.items())
    elif issubclass(cls, msgspec.Struct):
        yield from ((field.name, field.default) for field in msgspec.structs.fields(cls))
    elif hasattr(cls, "__attrs_attrs__"):
        yield from ((field.name, field.default) for field in cls.__attrs_attrs__)
    elif hasattr(cls, "_field_defaults"):
        yield from cls._field_defaults.items()
    else:  # A value assigned in the body of a TypedDict becomes a class attribute.
        yield from vars(cls).items()


def is_pydantic_field(value: Any) -> bool:
    """Whether `value` is a result of `pydantic.Field`, without importing Pydantic."""
    return any(
        (cls.__module__, cls.__name__) == ("pydantic.fields", "FieldInfo")
        for cls in type(value).__mro__
    )


def _is_pydantic_metadata(value: Any) -> bool:
    """Recognizes Pydantic and annotated-types metadata without importing either package."""
    value_type = type(value)
    if value_type.__module__ == "annotated_types":
        return True
    if any(cls.__name__ in ("FieldInfo", "BaseMetadata") for cls in value_type.__mro__):
        return True
    if hasattr(value_type, "__is_annotated_types_grouped_metadata__"):
        return True
    # Validators such as AfterValidator define this hook as an instance method. Models and value
    # types such as SecretStr define it as a class method, and their instances are plain values.
    hook = getattr(value_type, "__get_pydantic_core_schema__", None)
    return hook is not None and not hasattr(hook, "__self__")
