"""The catalog's file in a bucket, stored and fetched by the parts that differ.

SQLite changes pages in place, so a chunk is compared only with the one at the same offset. A
segment's index lists its chunks, and is not even read if the segment is unchanged.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from manifold.backup.manifest import Piece, Segment, sha256
from manifold.backup.repository import Repository, side_by_side
from manifold.schemas.backup import DamagedBackup

CHUNK = 16 * 2**10
SEGMENT = 256 * CHUNK

_PACK_BYTES = 16 * 2**20
_GAP_WORTH_A_REQUEST = 2**17
_LARGEST_PIECE = 2**17
_INDEX = TypeAdapter(list[Piece])


class _Packed(NamedTuple):
    """A piece whose pack may not have its name yet."""

    pack: int
    offset: int
    size: int
    sha256: str


class _Packer:
    def __init__(self, archive: Repository) -> None:
        self._archive = archive
        self._open = bytearray()
        self._names: list[str] = []

    def add(self, data: bytes) -> _Packed:
        if len(self._open) >= _PACK_BYTES:
            self.flush()
        squeezed = zlib.compress(data, 3)
        packed = _Packed(len(self._names), len(self._open), len(squeezed), sha256(data))
        self._open += squeezed
        return packed

    def flush(self) -> None:
        if self._open:
            self._names.append(self._archive.put_pack(bytes(self._open)).sha256)
            self._open.clear()

    def piece(self, part: Piece | _Packed) -> Piece:
        """After `flush`."""
        if isinstance(part, Piece):
            return part
        pack, offset, size, digest = part
        return Piece(pack=self._names[pack], offset=offset, size=size, sha256=digest)


def store(
    archive: Repository, segments: Iterable[bytes], earlier: Sequence[Segment | None]
) -> list[Segment]:
    packer = _Packer(archive)
    digests: list[str] = []
    indexes: dict[int, Piece | _Packed] = {}
    changed: dict[int, list[Piece | _Packed]] = {}
    for number, data in enumerate(segments):
        digests.append(sha256(data))
        old = earlier[number] if number < len(earlier) else None
        if old and old.sha256 == digests[-1]:
            indexes[number] = old.index
        else:
            changed[number] = [
                piece if piece and piece.sha256 == sha256(chunk) else packer.add(chunk)
                for chunk, piece in zip_longest(_cut(data), _index(archive, old) if old else ())
                if chunk
            ]
    packer.flush()
    indexes |= {
        number: packer.add(_INDEX.dump_json([packer.piece(part) for part in parts]))
        for number, parts in changed.items()
    }
    packer.flush()
    return [
        Segment(sha256=digest, index=packer.piece(indexes[n])) for n, digest in enumerate(digests)
    ]


def if_whole(archive: Repository, sizes: dict[str, int], segment: Segment) -> Segment | None:
    """None unless packs of these sizes have room for all its chunks. Only its index is read."""
    try:
        pieces = _index(archive, segment)
    except DamagedBackup:
        return None
    is_whole = all(piece.offset + piece.size <= sizes.get(piece.pack, 0) for piece in pieces)
    return segment if is_whole else None


def patched(archive: Repository, segment: Segment, old: bytes) -> bytes:
    """A segment's bytes, given what the store has in its place."""
    if sha256(old) == segment.sha256:
        return old
    pieces = _index(archive, segment)
    chunks = {sha256(chunk): chunk for chunk in _cut(old)}
    chunks |= _fetch(archive, [piece for piece in pieces if piece.sha256 not in chunks])
    data = b"".join(chunks[piece.sha256] for piece in pieces)
    if sha256(data) != segment.sha256:
        raise archive.damaged(f"packs/{segment.index.pack}", "lists the wrong chunks")
    return data


def _cut(data: bytes) -> list[bytes]:
    return [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]


def _index(archive: Repository, segment: Segment) -> list[Piece]:
    (data,) = _fetch(archive, [segment.index]).values()
    try:
        return _INDEX.validate_json(data)
    except ValidationError:
        raise archive.damaged(f"packs/{segment.index.pack}", "is not an index") from None


def _fetch(archive: Repository, pieces: list[Piece]) -> dict[str, bytes]:
    runs = side_by_side(lambda run: list(_read(archive, run)), _runs(pieces))
    return dict(chain.from_iterable(runs))


def _read(archive: Repository, run: list[Piece]) -> Iterator[tuple[str, bytes]]:
    start, stop = run[0].offset, max(piece.offset + piece.size for piece in run)
    data = archive.read_pack(run[0].pack, range(start, stop))
    for piece in run:
        at = piece.offset - start
        plain = _expanded(data[at : at + piece.size])
        if sha256(plain) != piece.sha256:
            raise archive.damaged(f"packs/{piece.pack}", "fails its checksum")
        yield piece.sha256, plain


def _runs(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Pieces that lie close enough together for one request."""
    by_pack: defaultdict[str, list[Piece]] = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: piece.offset):
        run = by_pack[piece.pack]
        if run and piece.offset - run[-1].offset > _GAP_WORTH_A_REQUEST:
            yield run
            run = by_pack[piece.pack] = []
        run.append(piece)
    yield from by_pack.values()


def _expanded(data: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, _LARGEST_PIECE)
    except zlib.error:
        return b""
