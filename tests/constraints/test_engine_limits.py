"""Schemas whose exact grammar would fail in llguidance, under its default limits."""

import pytest

from callwright.constraints import constrain
from callwright.errors import RequestError
from callwright.formats import Format
from tests.constraints.builders import (
    INTEGER,
    build_call,
    build_object,
    build_tool,
)
from tests.constraints.matchers import (
    accepts_prefix,
    accepts_text,
    create_matcher,
)

HERMES = Format.named("hermes")
DISJOINT_PATTERNS = {"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "^b"}]}


def build_constraint(schema):
    return constrain(HERMES, [build_tool("f", schema, strict=True)], "required", may_reason=False)


def build_binary_tree(depth):
    """Return a small schema whose only value has 2**depth leaves."""
    definitions = {"level0": {"const": 1}}
    for level in range(depth):
        child = {"$ref": f"#/$defs/level{level}"}
        definitions[f"level{level + 1}"] = build_object(["a", "b"], a=child, b=child)
    return {"$id": "tree.json", "$ref": f"#/$defs/level{depth}", "$defs": definitions}


@pytest.mark.parametrize(
    ("schema", "unenforced"),
    [
        ({"type": "array", "items": {"const": 1}, "minItems": 30_000}, []),
        ({"type": "array", "items": build_object(["a"], a={"const": 1}), "minItems": 9000}, []),
        (build_binary_tree(20), []),
        ({"const": "xy z" * 250_000}, []),
        ({"const": [1, 2] * 10_000}, []),
        ({"type": "number", "multipleOf": 0.0007}, ["tool f: multipleOf"]),
        ({"type": "array", "prefixItems": [INTEGER] * 5000}, ["tool f: items, prefixItems"]),
        ({"enum": [{"a": index} for index in range(2100)]}, ["tool f: anyOf, enum"]),
    ],
    ids=[
        "min_items",
        "objects",
        "tree",
        "long_const",
        "const_array",
        "multiple_of",
        "long_tuple",
        "wide_union",
    ],
)
def test_masks_can_be_computed(schema, unenforced):
    constraint = build_constraint(build_object(["v"], v=schema))
    matcher = create_matcher(constraint)
    matcher.reset_state()
    for _ in range(70):
        assert matcher.accept_token(matcher.list_allowed_tokens()[0])
        if matcher.can_end():
            break
    assert constraint.unenforced("lark") == unenforced


@pytest.mark.parametrize(
    "unsatisfiable",
    [
        DISJOINT_PATTERNS,
        {"type": "string", "pattern": "^a", "maxLength": 0},
        build_object([], a=False) | {"minProperties": 1},
    ],
)
def test_unsatisfiable_value_is_an_error_only_if_it_is_required(unsatisfiable):
    with pytest.raises(RequestError, match="tool 'f'"):
        build_constraint(build_object(["v"], v=unsatisfiable)).lark()
    matcher = create_matcher(build_constraint(build_object([], v=unsatisfiable)))
    assert accepts_text(matcher, HERMES.render([build_call("f")]))
    assert not accepts_prefix(matcher, b'<tool_call>\n{"name": "f", "arguments": {"v"')


def test_no_separator_is_allowed_when_every_possible_key_is_declared():
    schema = {"properties": {"a": INTEGER}, "required": ["a"]}
    schema |= {"propertyNames": {"pattern": "^a$"}}
    matcher = create_matcher(build_constraint(schema))
    assert accepts_text(matcher, HERMES.render([build_call("f", a=1)]))
    assert accepts_prefix(matcher, b'<tool_call>\n{"name": "f", "arguments": {"a": 1')
    assert ord(",") not in matcher.list_allowed_tokens()
