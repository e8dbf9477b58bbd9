"""Measuring what an Arrow stream would unpack to, so that a compression bomb can be refused.

pyarrow tells the size only once it has unpacked a batch.
"""

import struct
from collections.abc import Iterator
from typing import IO

# From Arrow's Message.fbs: the slots of a Message, a DictionaryBatch and a RecordBatch.
_KIND, _HEADER, _DATA, _BUFFERS, _COMPRESSION = 1, 2, 1, 2, 3
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


def unpacked_bytes(stream: IO[bytes]) -> int:
    """Sum the full sizes of a stream's compressed buffers, each of which starts with its size."""
    import pyarrow as pa

    return sum(
        max(0, struct.unpack_from("<q", message.body, offset)[0])
        for message in pa.ipc.MessageReader.open_stream(stream)
        for offset in _compressed_buffers(message.metadata.to_pybytes())
    )


def _compressed_buffers(flatbuffer: bytes) -> Iterator[int]:
    """Yield the offset, in a message's body, of each buffer that is compressed."""
    message = _dereference(flatbuffer, 0)
    kind = flatbuffer[_field_offset(flatbuffer, message, _KIND)]
    if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        return
    batch = _dereference(flatbuffer, _field_offset(flatbuffer, message, _HEADER))
    if kind == _DICTIONARY_BATCH:
        batch = _dereference(flatbuffer, _field_offset(flatbuffer, batch, _DATA))
    if _field_offset(flatbuffer, batch, _COMPRESSION):
        buffers = _dereference(flatbuffer, _field_offset(flatbuffer, batch, _BUFFERS))
        end = buffers + 4 + 16 * struct.unpack_from("<I", flatbuffer, buffers)[0]
        yield from (
            at for at, size in struct.iter_unpack("<qq", flatbuffer[buffers + 4 : end]) if size
        )


def _dereference(flatbuffer: bytes, at: int) -> int:
    return at + int(struct.unpack_from("<I", flatbuffer, at)[0])


def _field_offset(flatbuffer: bytes, table: int, slot: int) -> int:
    """Return where a FlatBuffers table keeps a field, or 0 if the field is absent."""
    index = table - struct.unpack_from("<i", flatbuffer, table)[0]
    if 4 + 2 * slot >= struct.unpack_from("<H", flatbuffer, index)[0]:
        return 0
    offset: int = struct.unpack_from("<H", flatbuffer, index + 4 + 2 * slot)[0]
    return offset and table + offset
