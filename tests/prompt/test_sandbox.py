"""The restrictions and resource limits that apply to a chat template."""

import pytest

from callwright.limits import Limits
from callwright.prompt import ChatTemplate, TemplateError

NESTED_LOOPS = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        NESTED_LOOPS,
        "{% set _deadline = 10**99 %}" + NESTED_LOOPS,
        "{% macro m() %}{% for b in messages if b %}{% endfor %}{% endmacro %}"
        "{% for a in messages %}{{ m() }}{% endfor %}",
        # The remaining templates recurse 2**40 times without starting a loop.
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}"
        "{{ m(40) }}",
        "{% for n in [40] recursive %}{% if n %}{{ loop([n - 1, n - 1]) }}{% endif %}{% endfor %}",
        "{% set s = namespace(n=40) %}{% block b %}{% if s.n %}{% set s.n = s.n - 1 %}"
        "{{ self.b() }}{{ self.b() }}{% set s.n = s.n + 1 %}{% endif %}{% endblock %}",
        "{% macro m() %}{{ caller(caller, 40) }}{% endmacro %}"
        "{% call(f, n) m() %}{% if n %}{{ f(f, n - 1) }}{{ f(f, n - 1) }}{% endif %}{% endcall %}",
    ],
)
def test_loops_and_recursion_time_out(source):
    template = ChatTemplate(source, limits=Limits(render_seconds=0.02))
    with pytest.raises(TemplateError, match=r"0.02 seconds \(limits.render_seconds"):
        template.render([{}] * 50_000)


@pytest.mark.parametrize(
    "expression", ["'ab' * 10**6", "10**7 * [0]", "9 ** 99999", "2**8000 * 2**8000 * 2**8000"]
)
def test_huge_product_or_power_is_rejected(expression):
    with pytest.raises(TemplateError, match="exceeds"):
        ChatTemplate(f"{{% set value = {expression} %}}").render([])


@pytest.mark.parametrize(
    "source",
    [
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "{% for m in messages %}" * 40 + "{% endfor %}" * 40,
        "{{ " + "9" * 5000 + " }}",
    ],
    ids=["parentheses", "loops", "integer"],
)
def test_template_beyond_python_limits_raises_template_error(source):
    with pytest.raises(TemplateError, match="cannot be compiled"):
        ChatTemplate(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__['__builtins__'] }}",
        "{{ messages[0].update(role='system') }}",
        "{{ '{0.__class__.__mro__}'.format(messages) }}",
        "{{ messages.append.__self__.clear() }}",
        "{% for m in messages %}{{ loop._iterator.x }}{% endfor %}",
        "{{ namespace(__html__=raise_exception) }}",
        "{{ namespace().__class__.__mro__ }}",
        "{{ dict.update(messages[0], role='system') }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ (dict | attr('pop'))(messages[0], 'role') }}",
        "{{ dict['a'].mro() }}",
        "{{ cycler.reset(raise_exception) }}",
        "{{ cycler.current.fget(cycler(1)) }}",
        "{% include '/etc/hostname' %}",
        "{{ 1 / 0 }}",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "{% if %}",
    ],
)
def test_unsafe_or_invalid_template_raises_template_error(source):
    with pytest.raises(TemplateError):
        ChatTemplate(source).render([{"role": "user", "content": "Go."}])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ dict(messages[0], self=1) | tojson }}", '{"role": "user", "self": 1}'),
        ("{{ dict.fromkeys('aab', 0) | tojson }}", '{"a": 0, "b": 0}'),
        ("{% set n = namespace(self=1) %}{% set n.a = 2 %}{{ n.self + n.a }}", "3"),
        ("{% set c = cycler('a', 'b') %}{{ c.next() }}{{ c.next() }}{{ c.current }}", "aba"),
        ("{% set j = joiner(sep='+') %}{{ j() }}a{{ j() }}b", "a+b"),
        ("{{ 3 * '-' }}{{ 2 ** 3 * 1.5 }}", "---12.0"),
    ],
)
def test_restricted_globals_still_construct_values(source, expected):
    assert ChatTemplate(source).render([{"role": "user"}]) == expected
