"""Upload and download the catalog's file by the chunks that differ.

SQLite changes pages in place, so a chunk is compared only with the one at the same offset. Chunks
are grouped into segments. A segment's index lists its chunks, and is not even read if the segment
is unchanged.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from manifold.backup.manifest import Blob, Segment, sha256
from manifold.backup.repository import Repository, pack_key, parallel_map
from manifold.schemas.backup import DamagedBackup

CHUNK = 16 * 2**10
SEGMENT = 256 * CHUNK

_PACK_BYTES = 16 * 2**20
_GAP_WORTH_A_REQUEST = 2**17
_MAX_BLOB_BYTES = 2**17
_INDEX = TypeAdapter(list[Blob])


def upload(
    repository: Repository, segments: Iterable[bytes], previous: Sequence[Segment | None]
) -> list[Segment]:
    """Upload the chunks that the `previous` snapshot's segments lack, and list the new segments."""
    writer = _PackWriter(repository)
    digests: list[str] = []
    indexes: dict[int, Blob | _PendingBlob] = {}
    changed: dict[int, list[Blob | _PendingBlob]] = {}
    for number, data in enumerate(segments):
        digests.append(sha256(data))
        old = previous[number] if number < len(previous) else None
        if old and old.sha256 == digests[-1]:
            indexes[number] = old.index
        else:
            old_blobs = _read_index(repository, old) if old else []
            changed[number] = [
                blob if blob and blob.sha256 == sha256(chunk) else writer.add(chunk)
                for chunk, blob in zip_longest(_split(data), old_blobs)
                if chunk
            ]
    writer.flush()
    indexes |= {
        number: writer.add(_INDEX.dump_json([writer.resolve(blob) for blob in blobs]))
        for number, blobs in changed.items()
    }
    writer.flush()
    return [
        Segment(sha256=digest, index=writer.resolve(indexes[n])) for n, digest in enumerate(digests)
    ]


def download(repository: Repository, segment: Segment, old: bytes) -> bytes:
    """Return a segment's bytes, fetching only the chunks that are not in `old`."""
    if sha256(old) == segment.sha256:
        return old
    blobs = _read_index(repository, segment)
    chunks = {sha256(chunk): chunk for chunk in _split(old)}
    chunks |= _read_blobs(repository, [blob for blob in blobs if blob.sha256 not in chunks])
    data = b"".join(chunks[blob.sha256] for blob in blobs)
    if sha256(data) != segment.sha256:
        raise repository.damaged(pack_key(segment.index.pack), "lists the wrong chunks")
    return data


def packs_of(repository: Repository, segment: Segment) -> set[str]:
    """Name the packs that a segment needs. A tolerant repository may know only the index's."""
    names = {segment.index.pack}
    try:
        names.update(blob.pack for blob in _read_index(repository, segment))
    except DamagedBackup as error:
        repository.tolerate(error)
    return names


class _PendingBlob(NamedTuple):
    """A blob whose pack may not have its name yet."""

    pack_number: int
    offset: int
    size: int
    sha256: str


class _PackWriter:
    """Compresses blobs into packs, and uploads each pack when it is full."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._buffer = bytearray()
        self._names: list[str] = []

    def add(self, data: bytes) -> _PendingBlob:
        if len(self._buffer) >= _PACK_BYTES:
            self.flush()
        compressed = zlib.compress(data, 3)
        blob = _PendingBlob(len(self._names), len(self._buffer), len(compressed), sha256(data))
        self._buffer += compressed
        return blob

    def flush(self) -> None:
        if self._buffer:
            self._names.append(self._repository.put_pack(bytes(self._buffer)).sha256)
            self._buffer.clear()

    def resolve(self, blob: Blob | _PendingBlob) -> Blob:
        """Fill in the name of the blob's pack, which must have been flushed."""
        if isinstance(blob, Blob):
            return blob
        pack = self._names[blob.pack_number]
        return Blob(pack=pack, offset=blob.offset, size=blob.size, sha256=blob.sha256)


def _split(data: bytes) -> list[bytes]:
    return [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]


def _read_index(repository: Repository, segment: Segment) -> list[Blob]:
    (data,) = _read_blobs(repository, [segment.index]).values()
    try:
        return _INDEX.validate_json(data)
    except ValidationError:
        raise repository.damaged(pack_key(segment.index.pack), "is not an index") from None


def _read_blobs(repository: Repository, blobs: list[Blob]) -> dict[str, bytes]:
    """Download and check blobs, and return their contents by SHA-256."""
    runs = parallel_map(lambda run: list(_read_run(repository, run)), _runs(blobs))
    return dict(chain.from_iterable(runs))


def _runs(blobs: list[Blob]) -> Iterator[list[Blob]]:
    """Group the blobs that lie close enough together for one request."""
    by_pack: defaultdict[str, list[Blob]] = defaultdict(list)
    for blob in sorted(blobs, key=lambda blob: blob.offset):
        run = by_pack[blob.pack]
        if run and blob.offset - run[-1].offset > _GAP_WORTH_A_REQUEST:
            yield run
            run = by_pack[blob.pack] = []
        run.append(blob)
    yield from by_pack.values()


def _read_run(repository: Repository, run: list[Blob]) -> Iterator[tuple[str, bytes]]:
    start, stop = run[0].offset, max(blob.offset + blob.size for blob in run)
    data, key = repository.read_pack(run[0].pack, range(start, stop)), pack_key(run[0].pack)
    if len(data) < stop - start:
        raise repository.damaged(key, "is cut short")
    for blob in run:
        offset = blob.offset - start
        content = _decompress(compressed := data[offset : offset + blob.size])
        if sha256(content) != blob.sha256:
            content = _decompress(repository.undo_flip(key, compressed, partial(_holds, blob)))
        yield blob.sha256, content


def _holds(blob: Blob, compressed: bytearray) -> bool:
    return sha256(_decompress(compressed)) == blob.sha256


def _decompress(data: bytes | bytearray) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, _MAX_BLOB_BYTES)
    except zlib.error:
        return b""
