"""Schema simplification for chat templates."""

from callwright.schema.simplification import inline_references, simplify_schema


def test_exponential_inlining_is_limited():
    def build_level(depth):
        return {"properties": {f"k{i}": {"$ref": f"#/$defs/{depth + 1}"} for i in range(20)}}

    root = build_level(0) | {"$defs": {str(depth): build_level(depth) for depth in range(1, 20)}}
    assert 1000 < len(str(inline_references(root))) < 200_000


def test_recursive_reference_is_expanded_once():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    root = {"$ref": "#/$defs/node", "$defs": {"node": node}}
    assert inline_references(root) == {"type": "object", "properties": {"next": {"type": "object"}}}


def test_simplification_keeps_the_first_non_null_type():
    schema = {"anyOf": [{"type": "null"}, {"items": {"type": ["null", "integer"], "minimum": 1}}]}
    items = {"type": "integer", "description": ""}
    assert simplify_schema(schema) == {"type": "array", "description": "", "items": items}
