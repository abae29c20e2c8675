"""The Jinja sandbox for chat templates, which come from downloaded files and are not trusted."""

import json
import time
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn, override

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Joiner, Namespace

_MAX_REPEATED_LENGTH = 1 << 20  # The maximum length of `sequence * count`.
_MAX_INTEGER_BITS = 1 << 14  # The maximum size of an integer product or power.

_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES = {
    str: {"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace"},
    dict: {"get", "items"},
    # Jinja's sandbox forbids these, but templates written for llama.cpp use lists as queues.
    list: {"append", "pop"},
    LoopContext: {"index", "index0", "first", "last"},
}

# The deadline in wall time and in thread CPU time. A template could reassign a template variable.
_render_deadline: ContextVar[tuple[float, float]] = ContextVar("render_deadline")


def parse_template(source: str) -> nodes.Template:
    return _ENVIRONMENT.parse(source)


def compile_template(tree: nodes.Template) -> jinja2.Template:
    """Compile `tree` with a deadline check before each loop and in each body that can recurse."""
    for loop in list(tree.find_all(nodes.For)):
        assert isinstance(loop.iter, nodes.Expr)
        loop.iter = _build_deadline_check(loop.iter)
        if loop.recursive:
            _prepend_deadline_check(loop.body)
    for node in list(tree.find_all((nodes.Macro, nodes.CallBlock, nodes.Block))):
        assert isinstance(node, nodes.Macro | nodes.CallBlock | nodes.Block)
        _prepend_deadline_check(node.body)
    return _ENVIRONMENT.from_string(tree)


def render_template(template: jinja2.Template, variables: dict[str, Any], timeout: float) -> str:
    """Render `template`, and raise TimeoutError after `timeout` seconds of CPU time."""
    _render_deadline.set((time.monotonic() + timeout, time.thread_time() + timeout))
    return template.render(variables)


def dump_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Implement Transformers' `tojson` filter, which neither escapes HTML nor sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _build_deadline_check(value: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, "check_deadline", [], [], None, None, lineno=value.lineno)


def _prepend_deadline_check(body: list[nodes.Node]) -> None:
    body.insert(0, nodes.ExprStmt(_build_deadline_check(nodes.Const(None, lineno=1)), lineno=1))


@jinja2.pass_context
def _check_deadline(context: Context, value: Any) -> Any:
    """Return `value` unless the deadline has passed. Some templates take quadratic time.

    The `context` parameter prevents Jinja from evaluating this filter at compile time.
    """
    wall_deadline, cpu_deadline = _render_deadline.get()
    # CPU time never exceeds wall time, and reading it is a slower system call.
    if time.monotonic() > wall_deadline and time.thread_time() > cpu_deadline:
        raise TimeoutError
    return value


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _check_result_size(operator: str, left: Any, right: Any) -> None:
    """Reject a huge product or power, because the deadline cannot interrupt one operation."""
    if isinstance(left, int) and isinstance(right, int):
        if operator == "**":
            bit_count = left.bit_length() * right
        else:
            bit_count = left.bit_length() + right.bit_length()
        if bit_count > _MAX_INTEGER_BITS:
            raise OverflowError(f"the result of `{operator}` exceeds {_MAX_INTEGER_BITS} bits")
        return
    for sequence, count in ((left, right), (right, left)):
        is_repetition = isinstance(sequence, str | bytes | list | tuple) and isinstance(count, int)
        if is_repetition and len(sequence) * count > _MAX_REPEATED_LENGTH:
            raise OverflowError(f"the result of `{operator}` exceeds {_MAX_REPEATED_LENGTH} items")


class _GenerationTag(Extension):
    """`{% generation %}` marks the tokens that training computes a loss on. It renders its body."""

    tags = {"generation"}  # noqa: RUF012

    @override
    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line_number)


class _RestrictedNamespace(Namespace):
    """Rejects names with a leading underscore, which Python and Jinja call outside the sandbox."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            message = f"a namespace attribute cannot start with an underscore; received {name!r}"
            raise jinja2.TemplateRuntimeError(message)
        super().__setitem__(name, value)


class _DictFactory:
    """The `dict` global, restricted as in Transformers to construction and `fromkeys`."""

    fromkeys = staticmethod(lambda keys, value=None: dict.fromkeys(keys, value))

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _SandboxedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    @override
    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _check_result_size(operator, left, right)
        return super().call_binop(context, operator, left, right)

    @override
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Skip Jinja's slow safety checks for dict keys and for attributes known to be safe."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(type(obj), ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    @override
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is _RestrictedNamespace:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


def _create_environment() -> _SandboxedEnvironment:
    environment = _SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters.update(tojson=dump_json, check_deadline=_check_deadline)
    # No global is a class, because the sandbox does not check what an unbound method mutates.
    environment.globals.update(
        dict=_DictFactory(),
        namespace=lambda *args, **kwargs: _RestrictedNamespace(*args, **kwargs),
        cycler=lambda *items: Cycler(*items),
        joiner=lambda sep=", ": Joiner(sep),
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    return environment


_ENVIRONMENT = _create_environment()
