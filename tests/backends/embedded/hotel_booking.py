"""A message, its tools, and the calls that a correct model makes for it."""

from callwright.conversation import Call, Tool

MESSAGE = "Book 3 nights in New York and 12 nights in Oslo, in a suite."
_PROPERTIES = {
    "city": {"type": "string"},
    "nights": {"type": "integer"},
    "room": {"enum": ["single", "suite"]},
}
TOOLS = [
    Tool("get_time", "The time now."),
    Tool("book_hotel", "", {"properties": _PROPERTIES, "required": ["city", "nights"]}),
]
CALLS = [
    Call("call00001", "book_hotel", '{"city": "New York", "nights": 3, "room": "suite"}'),
    Call("call00002", "book_hotel", '{"city": "Oslo", "nights": 12, "room": "suite"}'),
]
