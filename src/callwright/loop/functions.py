"""Wraps a Python function as a tool."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import docstring_parser

from callwright.conversation import Schema, Tool
from callwright.errors import SetupError
from callwright.loop.signatures import AnnotatedSignature, ExplicitSignature
from callwright.schema import SchemaError, validator


class ToolError(Exception):
    """Raise this in a tool to send its message to the model and continue the run."""


class Function:
    """A function and the tool definition that is sent to the model.

    Omitted options are derived from the function's name, docstring and signature. With
    `parameters`, a JSON Schema, the function receives plain JSON values as keyword arguments.
    `strict` defaults to true unless `parameters` is given. Arguments are always validated against
    the complete schema before the function runs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: Schema | None = None,
        strict: bool | None = None,
    ) -> None:
        if not callable(function):
            raise SetupError(
                f"A tool must be a function; received {type(function).__name__}. "
                "To supply a schema, use Function(function, name=..., parameters=SCHEMA)."
            )
        check_optional_type("name", name, str)
        check_optional_type("description", description, str)
        check_optional_type("parameters", parameters, dict)
        check_optional_type("strict", strict, bool)

        original = function
        while isinstance(original, functools.partial):
            original = original.func
        name = name or getattr(original, "__name__", None)
        if not name or name == "<lambda>":
            raise SetupError("The tool has no name; use Function(function, name=...).")
        if inspect.isasyncgenfunction(original):
            raise SetupError(
                f"Tool {name!r} is an async generator; expected a function that returns its result."
            )
        docstring = docstring_parser.parse(inspect.getdoc(original) or "")
        if description is None:
            description = (docstring.description or "").strip()

        annotated_signature = None
        if parameters is None:
            descriptions = {item.arg_name: item.description or "" for item in docstring.params}
            annotated_signature = AnnotatedSignature(function, name, descriptions)
            parameters = annotated_signature.schema
            strict = strict is not False
        try:
            self._validator = validator(parameters)
        except SchemaError as error:
            raise SetupError(f"Tool {name!r} has an invalid schema {error.message}") from None
        except TypeError as error:
            raise SetupError(f"The schema of tool {name!r} is not JSON: {error}.") from None
        self._signature = annotated_signature or ExplicitSignature(function, parameters)
        self.function = function
        self.tool = Tool(name, description, parameters, strict)

    def bind_arguments(self, arguments: str) -> Callable[[], Any]:
        """Returns the function with `arguments` bound. Raises ValueError if they are invalid."""
        violation = self._validator.problem(arguments)
        if violation:
            raise ValueError(violation)
        positional, keywords = self._signature.parse_arguments(arguments)
        return functools.partial(self.function, *positional, **keywords)


def check_optional_type(name: str, value: object, expected_type: type) -> None:
    """Raises SetupError unless `value` is None or an `expected_type`.

    The message omits `value`, which may be a credential.
    """
    if value is not None and not isinstance(value, expected_type):
        raise SetupError(
            f"`{name}` must be a {expected_type.__name__} or None; received {type(value).__name__}."
        )
