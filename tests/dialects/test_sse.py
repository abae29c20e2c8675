"""Server-sent events are split identically for any chunking and line ending."""

import random

import pytest

from callwright.dialects.sse import EventSplitter
from tests.dialects.chunking import split_randomly

STREAM = b"\xef\xbb\xbfdata: 1\n\n: hi\n\nevent: a\ndata:2\ndata: 3\nid: 4\n\n\n\ndata: data: 5\n"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_payloads_do_not_depend_on_chunking(newline):
    generator = random.Random(0)
    for _ in range(200):
        splitter = EventSplitter(100)
        payloads = []
        for chunk in split_randomly(STREAM.replace(b"\n", newline), generator):
            payloads += splitter.split_chunk(chunk)
        assert payloads + splitter.finish_stream() == [b"1", b"2\n3", b"data: 5"]
