"""Lazy resolution of the types of properties."""

from callwright.schema.cursor import create_cursor


def test_types_are_resolved_through_anchors_ids_and_unencoded_pointers():
    nested = {"$id": "nested.json", "$ref": "#/$defs/a", "$defs": {"a": {"type": "boolean"}}}
    definitions = {
        "a": {"$anchor": "a", "type": "string"},
        "b": {"$id": "b.json", "type": "null"},
        "List<int>": {"type": "array"},
        "nested": nested,
    }
    expected = {"#a": "string", "b.json": "null", "#/$defs/List<int>": "array"}
    expected["#/$defs/nested"] = "boolean"
    for reference, type_name in expected.items():
        root = {"properties": {"v": {"$ref": reference}}, "$defs": definitions}
        assert create_cursor(root, strict=True).get_property("v").types == {type_name}


def test_only_visited_properties_are_resolved():
    class UnreadableSchema(dict):
        def reject_access(self, *arguments):
            raise AssertionError("an unvisited subschema was read")

        __contains__ = __iter__ = get = items = reject_access

    root = {
        "allOf": [{"properties": {"v": {"$ref": "#/$defs/v"}, "w": UnreadableSchema()}}],
        "$defs": {"v": {"type": "string"}, "unused": UnreadableSchema()},
    }
    assert create_cursor(root, strict=True).get_property("v").types == {"string"}
