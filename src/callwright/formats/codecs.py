"""Codecs: the ways in which formats serialize the arguments of a call."""

from msgspec import Struct

CDATA_START = "<![CDATA["
CDATA_END = "]]>"


class Json(Struct, frozen=True):
    """The arguments are one JSON object."""


class Envelope(Struct, frozen=True):
    """One JSON object contains the tool name and the arguments. It is parsed in any key order."""

    open: str = '{"name": "{name}", "arguments": '
    close: str = "}"

    @property
    def argument_keys(self) -> tuple[str, ...]:
        """The codec's key for the arguments, then the keys that models confuse with it."""
        last_quoted = self.open.split('"')[-2:-1]
        return tuple(dict.fromkeys((*last_quoted, "arguments", "parameters")))


class TypeNames(Struct, frozen=True):
    """The value of the `{type}` slot for each JSON type."""

    string: str = "string"
    number: str = "number"
    boolean: str = "boolean"
    null: str = "null"
    array: str = "array"
    object: str = "object"


class Tagged(Struct, frozen=True):
    """Each argument is `open` VALUE `close`. Strings are unquoted and other values are JSON.

    A newline that ends `open` or starts `close` belongs to the markup, not to the value. A value
    ends at `close` only if another argument or the call's end tag follows, ignoring whitespace.
    """

    open: str
    close: str
    types: TypeNames = TypeNames()
    cdata: bool = False  # Whether a string may be enclosed in <![CDATA[ ]]>.


class Nested(Struct, frozen=True):
    """Elements are named after their keys, at every depth. List elements are named `item`.

    The tool's schema distinguishes lists from objects.
    """

    open: str
    close: str
    item: str = "item"


class Python(Struct, frozen=True):
    """Python keyword arguments: `(key="text", other=[1, True, None, {"k": 2}])`."""


class Marked(Struct, frozen=True):
    """Gemma's literals: unquoted keys, and unescaped strings between two `quote` markers.

    With Q for `quote`: `{key:QtextQ,other:[1,true,null,{k:2}]}`.
    """

    quote: str


Codec = Json | Envelope | Tagged | Nested | Python | Marked
