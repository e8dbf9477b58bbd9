"""Server-sent events, however a server frames them and the network cuts them."""

import json

import pytest

from manifold.codecs.event_stream import EventReader

DOCUMENTS = [{"text": "wal}"}, {"text": "nüt\u2028", "more": [{"a": 1}]}]
A, B = (json.dumps(each, ensure_ascii=False) for each in DOCUMENTS)
SPREAD = "\n".join(f"data: {line}" for line in json.dumps(DOCUMENTS[1], indent=1).split("\n"))
STREAMS = {
    "usual": f"data: {A}\n\ndata: {B}\n\ndata: [DONE]\n\n",
    "byte-order mark": f"\ufeffdata: {A}\n\ndata: {B}\n\n",
    "one newline": f"data: {A}\ndata: {B}\ndata: [DONE]\n",
    "no last newline": f"data:{A}\n\ndata:{B}",
    "other fields": f": ping\n\nevent: a\nid: 1\ndata: {A}\n\ndata:\n\nretry: 5\n\ndata: {B} \n\n",
    "data on several lines": f"data: {A}\n\n{SPREAD}\n\n",
    "bare lines": f"{A}\n{B}\n",
    "bare and indented": f"{A}\n{json.dumps(DOCUMENTS[1], indent=1)}",
}


def read(stream, size):
    reader = EventReader()
    chunks = [stream[start : start + size] for start in range(0, len(stream), size)]
    return [*(event for chunk in chunks for event in reader.feed(chunk)), *reader.close()]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("framing", STREAMS)
def test_every_document_is_read_and_every_byte_kept(framing, ending):
    stream = STREAMS[framing].replace("\n", ending).encode()
    for size in (1, 2, 7, len(stream)):
        events = read(stream, size)
        assert [e.document for e in events if e.data and not e.is_done] == DOCUMENTS
        assert b"".join(event.raw for event in events) == stream
        edited = b"".join(e.with_data(b'{"n":1}') if e.document else e.raw for e in events)
        assert [e.document for e in read(edited, size) if e.document] == [{"n": 1}] * 2


def test_an_event_is_not_held_back_for_its_blank_line():
    (event,) = EventReader().feed(b'event: last\ndata: {"a": 1}\n')
    assert event.with_data(b"{}") == b"event: last\ndata: {}\n"
