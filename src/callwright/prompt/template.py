"""A model's Jinja chat template, rendered as Transformers renders it."""

import functools
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

import jinja2
from jinja2.nodes import Name

from callwright.errors import RequestError
from callwright.limits import DEFAULT_LIMITS, Limits
from callwright.prompt import sandbox


class TemplateError(RequestError):
    """The template does not compile, or it failed to render a conversation."""


class _CompiledTemplate(NamedTuple):
    template: jinja2.Template
    # Firefunction's convention has the caller pass `functions` and `datetime` as strings.
    requires_functions: bool


# A template is compiled for format detection, and then again for prompts.
@functools.lru_cache(maxsize=4)
def _compile_source(source: str) -> _CompiledTemplate:
    tree = sandbox.parse_template(source)
    accesses = {name.ctx for name in tree.find_all(Name) if name.name == "functions"}
    return _CompiledTemplate(sandbox.compile_template(tree), accesses == {"load"})


class ChatTemplate:
    """A compiled chat template.

    `bos` and `eos` are the values of the variables `bos_token` and `eos_token`. `named_tokens`
    has the tokenizer's other template variables, such as `pad_token`.
    """

    def __init__(
        self,
        source: str,
        bos: str = "",
        eos: str = "",
        limits: Limits = DEFAULT_LIMITS,
        *,
        named_tokens: Mapping[str, str] | None = None,
    ) -> None:
        self.source = source
        self.limits = limits
        self._default_variables = {
            **(named_tokens or {}),
            "bos_token": bos,
            "eos_token": eos,
            "documents": None,
        }
        try:
            self._compiled = _compile_source(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(
                f"The chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from error
        except (RecursionError, SyntaxError, ValueError) as error:
            # Python limits the nesting and the integer literals of the code that Jinja generates.
            raise TemplateError(f"The chat template cannot be compiled: {error}") from error

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """Render Chat Completions `messages` and `tools`. Raises TemplateError on any failure."""
        context: dict[str, Any] = {**self._default_variables}
        if self._compiled.requires_functions:
            functions = [tool["function"] for tool in tools or ()]
            context["functions"] = sandbox.dump_json(functions, indent=2)
            context["datetime"] = datetime.now().strftime("%b %d %Y")
        context.update(
            variables, messages=messages, tools=tools, add_generation_prompt=add_generation_prompt
        )
        timeout = self.limits.render_seconds
        try:
            return sandbox.render_template(self._compiled.template, context, timeout)
        except TimeoutError:
            raise TemplateError(
                f"Rendering the messages exceeded the limit of {timeout:g} seconds "
                "(limits.render_seconds).",
                param="messages",
            ) from None
        except Exception as error:  # A template is a program, so it can raise any exception.
            raise TemplateError(
                f"The chat template failed to render the messages: {error}", param="messages"
            ) from error
