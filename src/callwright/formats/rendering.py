"""Render the arguments of a call as the text that a model of the given format generates."""

import json
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, assert_never

from callwright.conversation import Call
from callwright.errors import RequestError
from callwright.formats.codecs import (
    CDATA_END,
    CDATA_START,
    Codec,
    Envelope,
    Json,
    Marked,
    Nested,
    Python,
    Tagged,
)
from callwright.formats.markup import fill_slots
from callwright.jsontext import is_json_object

_ARGUMENT_KEYS = ("arguments", "input", "args")
_CALL_KEYS = {"name", "id", "call_id", "type", "index", "status"}


class _Number(str):
    """A JSON number kept as text, so that rendering preserves its digits."""


def normalize_calls(calls: Sequence[Call | Mapping[str, Any]]) -> list[Call]:
    """Convert `calls`, which may be dicts in any dialect, or raise RequestError."""
    if isinstance(calls, str | Mapping) or not isinstance(calls, Iterable):
        message = f"calls must be a list of calls; received a {type(calls).__name__}."
        raise RequestError(message, param="calls")
    return [_normalize_call(call, index) for index, call in enumerate(calls)]


def _normalize_call(call: object, index: int) -> Call:
    if isinstance(call, Call):
        return call
    fields = call.get("function", call) if isinstance(call, Mapping) else None
    if not (
        isinstance(call, Mapping)
        and isinstance(fields, Mapping)
        and isinstance(fields.get("name"), str)
    ):
        message = f"calls[{index}] must be a Call, or a dict with a name and arguments"
        raise RequestError(f"{message}; received {reprlib.repr(call)}.", param="calls")
    # Some chat templates accept only ids of nine alphanumeric characters.
    call_id = call.get("call_id") or call.get("id") or f"call{index:05}"
    return Call(call_id, fields["name"], _serialize_arguments(fields, index))


def _serialize_arguments(fields: Mapping[str, Any], index: int) -> str:
    key = next((key for key in _ARGUMENT_KEYS if key in fields), None)
    if key is None:
        unknown_keys = fields.keys() - _CALL_KEYS
        if unknown_keys:
            message = f"calls[{index}] has no `arguments`, and unknown keys {sorted(unknown_keys)}."
            raise RequestError(message, param="calls")
        return "{}"
    arguments = fields[key]
    if arguments in (None, ""):
        return "{}"
    message = f"calls[{index}].{key} must be a JSON object, as a dict or as text"
    if not isinstance(arguments, str):
        try:
            arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise RequestError(f"{message}: {error}.", param="calls") from None
    if not is_json_object(arguments):
        raise RequestError(f"{message}; received {reprlib.repr(arguments)}.", param="calls")
    return str(arguments)


def render_arguments(codec: Codec, json_text: str) -> str:
    """Serialize the arguments in `json_text` with `codec`."""
    if isinstance(codec, Json | Envelope):
        return json_text
    arguments = json.loads(json_text, parse_int=_Number, parse_float=_Number)
    match codec:
        case Tagged():
            return "".join(_render_tagged(codec, key, value) for key, value in arguments.items())
        case Nested():
            return _render_nested(codec, arguments)
        case Python():
            pairs = [f"{key}={_render_json(value, repr)}" for key, value in arguments.items()]
            return "(" + ", ".join(pairs) + ")"
        case Marked():
            return _render_marked(codec, arguments)
    assert_never(codec)


def _render_json(value: Any, render_constant: Callable[[Any], str] = json.dumps) -> str:
    """Render `value` as JSON, with `render_constant` for True, False and None."""
    match value:
        case _Number():
            return value
        case str():
            return json.dumps(value, ensure_ascii=False)
        case list():
            items = [_render_json(item, render_constant) for item in value]
            return "[" + ", ".join(items) + "]"
        case dict():
            members = [
                f"{_render_json(key)}: {_render_json(member, render_constant)}"
                for key, member in value.items()
            ]
            return "{" + ", ".join(members) + "}"
    return render_constant(value)


def _render_tagged(codec: Tagged, key: str, value: Any) -> str:
    type_names = {
        str: codec.types.string,
        _Number: codec.types.number,
        bool: codec.types.boolean,
        list: codec.types.array,
        dict: codec.types.object,
    }
    type_name = type_names.get(type(value), codec.types.null)
    text = value if isinstance(value, str) else _render_json(value)
    if codec.cdata and type(value) is str and any(char in text for char in "<&\n"):
        text = CDATA_START + text + CDATA_END
    return fill_slots(codec.open, key=key, type=type_name) + text + codec.close


def _render_nested(codec: Nested, value: Any) -> str:
    match value:
        case dict():
            members = list(value.items())
        case list():
            members = [(codec.item, item) for item in value]
        case str():
            return value
        case _:
            return _render_json(value)
    return "".join(
        fill_slots(codec.open, key=key)
        + _render_nested(codec, member)
        + fill_slots(codec.close, key=key)
        for key, member in members
    )


def _render_marked(codec: Marked, value: Any) -> str:
    if type(value) is str:
        return codec.quote + value + codec.quote
    if isinstance(value, list):
        items = [_render_marked(codec, item) for item in value]
        return "[" + ",".join(items) + "]"
    if isinstance(value, dict):
        members = [f"{key}:{_render_marked(codec, member)}" for key, member in value.items()]
        return "{" + ",".join(members) + "}"
    return _render_json(value)
