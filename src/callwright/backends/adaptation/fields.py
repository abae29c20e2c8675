"""Finds the fields of an upstream's request body, in any dialect."""

import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from callwright.conversation import Json

# Keys, with `[TYPE]` for the array items of one `type` or `role`. It applies to any request.
type FieldPattern = tuple[str, ...]

# The keys inside these fields are the client's data, and not fields of the API.
_OPAQUE_KEYS = frozenset(
    {"parameters", "input_schema", "schema", "arguments", "metadata", "chat_template_kwargs"}
)


class BodyField(Struct, frozen=True):
    """One member of one object in a request body."""

    path: tuple[str, ...]  # Keys and array indexes.
    pattern: FieldPattern
    value: Any

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def is_in_array(self) -> bool:
        return self.path != self.pattern

    @property
    def contains_format(self) -> bool:
        """Whether this is an object with a response format among its fields."""
        is_container = self.path in (("text",), ("output_config",))
        return is_container and type(self.value) is dict and "format" in self.value


def iter_fields(
    node: Any, path: tuple[str, ...] = (), pattern: FieldPattern = ()
) -> Iterator[BodyField]:
    """Yield every field below `node`, parents first."""
    if type(node) is list:
        for index, item in enumerate(node):
            if type(item) is dict:
                yield from iter_fields(item, (*path, str(index)), (*pattern, _build_selector(item)))
    elif type(node) is dict:
        for key, value in node.items():
            field = BodyField((*path, key), (*pattern, key), value)
            yield field
            is_call_input = key == "input" and bool(path)
            if key not in _OPAQUE_KEYS and not is_call_input:
                yield from iter_fields(value, field.path, field.pattern)


def find_parents(body: Json, pattern: FieldPattern) -> list[Json]:
    """Return the objects in `body` that have the field at `pattern`."""
    nodes: list[Any] = [body]
    for segment in pattern[:-1]:
        children = []
        for node in nodes:
            if type(node) is list:
                children += [item for item in node if _build_selector(item) == segment]
            elif type(node) is dict and segment in node:
                children.append(node[segment])
        nodes = children
    return [node for node in nodes if type(node) is dict and pattern[-1] in node]


def list_objects(parent: Json, key: str) -> list[Json]:
    """Return the objects in the array `parent[key]`, or none if it is not an array."""
    items = parent.get(key)
    return [item for item in items if type(item) is dict] if type(items) is list else []


def format_field_name(pattern: FieldPattern) -> str:
    """Return the name for an adjustment, such as `messages[].reasoning_content`."""
    segments = ["[]" if segment.startswith("[") else f".{segment[:64]}" for segment in pattern]
    return "".join(segments).removeprefix(".")


def compute_digest(value: Any) -> bytes:
    """Identify `value` in constant space, so that a rule retains none of a client's data."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).digest()


def read_number(value: Any) -> float | None:
    """Return a JSON number. `decode_lossless` leaves a non-integer serialized."""
    if type(value) is msgspec.Raw:
        return float(bytes(value))
    return value if type(value) is int else None


def _build_selector(item: Any) -> str:
    if type(item) is not dict:
        return ""
    return f"[{str(item.get('type') or item.get('role') or '')[:64]}]"
