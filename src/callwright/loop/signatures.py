"""Maps a function's signature to a JSON Schema, and a call's JSON arguments to its parameters."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import msgspec

from callwright.conversation import Schema
from callwright.errors import SetupError
from callwright.loop.annotations import check_default, find_description, is_pydantic_field
from callwright.loop.converters import Decoder, SchemaDefinitions, convert_annotation
from callwright.loop.serialization import decode_arguments, split_arguments
from callwright.schema.branches import collect_applied_schemas

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are lazy, and may use names that are imported only under TYPE_CHECKING.
    _SIGNATURE_OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _SIGNATURE_OPTIONS: dict[str, Any] = {}

type Arguments = tuple[list[Any], dict[str, Any]]  # Positional arguments and keyword arguments.


class AnnotatedSignature:
    """A function whose schema is derived from its annotations."""

    def __init__(
        self, function: Callable[..., Any], tool_name: str, descriptions: Mapping[str, str]
    ) -> None:
        """`descriptions` maps parameter names to their text in the docstring."""
        try:
            declared = _get_signature(function).parameters
        except ValueError as error:
            raise _build_setup_error(f"tool {tool_name!r}", error) from error
        bound_keywords = _get_bound_keywords(function)
        self._parameters = [declared[name] for name in declared if name not in bound_keywords]
        self._decoders: dict[str, Decoder] = {}
        self._optional_fields: dict[str, FieldInfo] = {}

        definitions = SchemaDefinitions()
        properties = {}
        required_names = []
        for parameter in self._parameters:
            name = parameter.name
            default = parameter.default
            try:
                _check_parameter(parameter)
                annotation = _resolve_annotation(parameter, function)
                if is_pydantic_field(default):
                    annotation = _apply_field(annotation, default)
                else:
                    check_default(name, default)
                schema, self._decoders[name] = convert_annotation(annotation, definitions)
            except Exception as error:  # Evaluating an annotation runs arbitrary expressions.
                raise _build_setup_error(
                    f"parameter `{name}` of tool {tool_name!r}", error
                ) from error
            schema = definitions.inline_enum(schema)
            description = find_description(annotation) or descriptions.get(name)
            if description:
                schema.setdefault("description", description)
            properties[name] = schema

            if default is parameter.empty:
                required_names.append(name)
            elif not is_pydantic_field(default):
                _add_default(schema, default)
            elif default.is_required():
                required_names.append(name)
            else:
                self._optional_fields[name] = default
                _add_default(schema, default.default)

        self.schema: Schema = {
            "type": "object",
            "properties": properties,
            "required": required_names,
            "additionalProperties": False,
        }
        if b'"$ref"' in msgspec.json.encode(properties):
            self.schema["$defs"] = definitions.schemas

    def parse_arguments(self, arguments: str) -> Arguments:
        """Raises ValueError if a value cannot be converted to its parameter's type."""
        encoded_values = split_arguments(arguments)
        values = {}
        try:
            for name, encoded in encoded_values.items():
                values[name] = self._decoders[name](encoded)
            # If these were omitted, the function would receive the Field object itself.
            for name, field in self._optional_fields.items():
                if name not in values:
                    values[name] = field.get_default(call_default_factory=True)
        except Exception as error:  # Validators and __post_init__ can raise any exception.
            raise ValueError(f"at /{name}: {type(error).__name__}: {error}") from error
        positional = [
            values.pop(parameter.name, parameter.default)
            for parameter in self._parameters
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        return positional, values


class ExplicitSignature:
    """A function with a caller-supplied schema, which may accept keys that it does not declare."""

    def __init__(self, function: Callable[..., Any], schema: Schema) -> None:
        try:
            self._signature = _get_signature(function)
        except ValueError:  # Some built-in functions have no signature.
            self._signature = inspect.signature(lambda **_: None)
        self._hidden_names = _get_bound_keywords(function)

        # A schema without any `properties` lets the model set every optional parameter.
        branches = collect_applied_schemas(schema)
        declared = [branch["properties"] for branch in branches if "properties" in branch]
        if declared:
            parameters = self._signature.parameters.values()
            optional_names = {item.name for item in parameters if item.default is not item.empty}
            self._hidden_names |= optional_names.difference(*declared)

    def parse_arguments(self, arguments: str) -> Arguments:
        """Raises ValueError if an argument is hidden or does not match the signature."""
        values = decode_arguments(arguments)
        if hidden_names := values.keys() & self._hidden_names:
            raise ValueError(f"`{min(hidden_names)}` is not a parameter of the tool")
        try:
            self._signature.bind(**values)
        except TypeError as error:
            raise ValueError(str(error)) from None
        return [], values


def _build_setup_error(subject: str, cause: Exception) -> SetupError:
    return SetupError(
        f"Cannot build a schema for {subject}: {cause}. "
        "To supply one, use Function(..., parameters=SCHEMA)."
    )


def _get_signature(function: Callable[..., Any]) -> inspect.Signature:
    if isinstance(function, functools.partial):
        # After update_wrapper, inspect would follow `__wrapped__` and ignore the bound arguments.
        function = functools.partial(function.func, *function.args, **function.keywords)
    return inspect.signature(function, **_SIGNATURE_OPTIONS)


def _iter_wrapped(function: Any) -> Iterator[Any]:
    """Yields `function`, then each callable that it wraps as a partial or a decorator."""
    while function is not None:
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        else:
            function = getattr(function, "__wrapped__", None)


def _get_bound_keywords(function: Callable[..., Any]) -> set[str]:
    """Returns the keywords bound with `partial`, which the model can neither see nor override."""
    partials = (item for item in _iter_wrapped(function) if isinstance(item, functools.partial))
    return {keyword for partial in partials for keyword in partial.keywords}


def _check_parameter(parameter: inspect.Parameter) -> None:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError("variadic parameters are not supported")
    if parameter.annotation is parameter.empty:
        raise TypeError("it has no type annotation")


def _apply_field(annotation: Any, field: "FieldInfo") -> Any:
    """Returns `annotation` with the constraints of `field`, which is the parameter's default."""
    from pydantic import Field  # Optional: imported only for functions that use it.

    if field.validation_alias is not None:
        raise TypeError(f"Field(alias={field.validation_alias!r}) is not supported")
    if getattr(field, "default_factory_takes_validated_data", False):
        raise TypeError("a default_factory that takes an argument is not supported")
    # Pydantic warns about a default outside a model, so only these attributes are copied.
    names = ("title", "description", "examples", "json_schema_extra", "discriminator")
    attributes = {name: getattr(field, name) for name in names if getattr(field, name) is not None}
    return Annotated[annotation, *field.metadata, Field(**attributes)]


def _resolve_annotation(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """Evaluates one annotation, so that undefined names in the other annotations do not matter."""
    *_, original = _iter_wrapped(function)
    if inspect.isclass(original):
        global_names = vars(sys.modules[original.__module__])
    else:
        if not inspect.isroutine(original):
            original = inspect.unwrap(type(original).__call__)
        global_names = getattr(original, "__globals__", {})
    type_parameters = {item.__name__: item for item in getattr(original, "__type_params__", ())}
    owner = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    hints = get_type_hints(owner, global_names, type_parameters, include_extras=True)
    return hints[parameter.name]


def _add_default(schema: Schema, default: Any) -> None:
    if default is not None:
        with contextlib.suppress(TypeError):  # A sentinel object has no JSON representation.
            schema["default"] = msgspec.json.decode(msgspec.json.encode(default))
