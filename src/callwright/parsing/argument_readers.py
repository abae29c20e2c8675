"""Select the reader for the arguments of each codec."""

from typing import assert_never

from callwright.formats.codecs import Envelope, Json, Marked, Nested, Python, Tagged
from callwright.formats.description import Frame
from callwright.formats.marker_table import MarkerTable
from callwright.parsing.arguments import ArgumentsReader
from callwright.parsing.bracketed_arguments import create_bracketed_reader
from callwright.parsing.nested_arguments import NestedReader
from callwright.parsing.tagged_arguments import TaggedReader


def create_arguments_reader(
    frame: Frame, table: MarkerTable, repairs_markup: bool
) -> ArgumentsReader:
    codec = frame.body
    match codec:
        case Json() | Python() | Marked() | Envelope():
            return create_bracketed_reader(frame, table)
        case Tagged():
            return TaggedReader(frame, codec, table, repairs_markup)
        case Nested():
            return NestedReader(frame, codec, table.list_call_successors(frame), repairs_markup)
    assert_never(codec)
