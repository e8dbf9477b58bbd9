"""What an Arrow stream would unpack to. pyarrow tells only once it has unpacked a batch."""

import struct
from collections.abc import Iterator
from typing import IO

# From Arrow's Message.fbs: the slots of a Message, a DictionaryBatch and a RecordBatch.
_KIND, _HEADER, _DATA, _BUFFERS, _COMPRESSION = 1, 2, 1, 2, 3
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


def unpacked_bytes(stream: IO[bytes]) -> int:
    """Of its compressed buffers, each of which opens with its full length."""
    import pyarrow as pa

    return sum(
        max(0, struct.unpack_from("<q", message.body, offset)[0])
        for message in pa.ipc.MessageReader.open_stream(stream)
        for offset in _compressed_buffers(message.metadata.to_pybytes())
    )


def _compressed_buffers(flat: bytes) -> Iterator[int]:
    message = _follow(flat, 0)
    kind = flat[_slot(flat, message, _KIND)]
    if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        return
    batch = _follow(flat, _slot(flat, message, _HEADER))
    if kind == _DICTIONARY_BATCH:
        batch = _follow(flat, _slot(flat, batch, _DATA))
    if _slot(flat, batch, _COMPRESSION):
        buffers = _follow(flat, _slot(flat, batch, _BUFFERS))
        end = buffers + 4 + 16 * struct.unpack_from("<I", flat, buffers)[0]
        yield from (at for at, size in struct.iter_unpack("<qq", flat[buffers + 4 : end]) if size)


def _follow(flat: bytes, at: int) -> int:
    return at + int(struct.unpack_from("<I", flat, at)[0])


def _slot(flat: bytes, table: int, slot: int) -> int:
    """Where a FlatBuffers table keeps a field, or 0 if it has none."""
    index = table - struct.unpack_from("<i", flat, table)[0]
    if 4 + 2 * slot >= struct.unpack_from("<H", flat, index)[0]:
        return 0
    offset: int = struct.unpack_from("<H", flat, index + 4 + 2 * slot)[0]
    return offset and table + offset
