"""numpy's `.npz`: a zip of `.npy` files."""

import shutil
import struct
import tempfile
import weakref
import zipfile
from functools import partial
from typing import IO

from manifold import limits
from manifold.codecs import arrays, npy
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput, TooLarge

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STEP = 2**20


def first_member_name(head: bytes) -> bytes:
    """Return the name of a zip's first member, or nothing if `head` is not the start of a zip."""
    if len(head) < _LOCAL_HEADER.size or not head.startswith(b"PK\3\4"):
        return b""
    return head[_LOCAL_HEADER.size :][: _LOCAL_HEADER.unpack_from(head)[1]]


def looks_like(head: bytes) -> bool:
    return first_member_name(head).endswith(b".npy")


def open_zip(stream: IO[bytes]) -> zipfile.ZipFile:
    """Open a zip, refusing too many members, an unusual compression and a zip bomb."""
    size, archive = arrays.size_of(stream), zipfile.ZipFile(stream)
    members = archive.infolist()
    if len(members) > limits.ARRAYS:
        raise TooLarge(f"It holds over {limits.ARRAYS:,} arrays. Stack them, or split it.")
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise InvalidInput("It is not compressed as numpy or torch would. Save it again.")
    arrays.require_no_bomb(sum(member.file_size for member in members), size)
    return archive


def read(stream: IO[bytes]) -> ArrayFile:
    """Open an `.npz`. Its single integers and short texts also become the file's notes."""
    archive = open_zip(stream)
    members = _MemberLocator(stream, archive)
    found = []
    for member in archive.infolist():
        with archive.open(member) as opened:
            head = opened.read(npy.HEADER_BYTES)
        if npy.looks_like(head):
            key = member.filename.removesuffix(".npy")
            found.append(
                npy.parse_header(key, head, member.file_size, partial(members.locate, member))
            )
    return ArrayFile("npz", found, {a.key: str(a.read_all()[()]) for a in found if _is_note(a)})


def _is_note(array: LazyArray) -> bool:
    is_short_text = array.dtype.startswith("str") and int(array.dtype[3:] or 0) <= 2**15
    return array.shape == () and (is_short_text or array.is_integer)


class _MemberLocator:
    """Gives random access to a zip's members.

    A compressed member can only be read in order, so the one in use is unpacked to a temporary
    file.
    """

    def __init__(self, stream: IO[bytes], archive: zipfile.ZipFile) -> None:
        self._stream, self._archive = stream, archive
        self._offsets: dict[zipfile.ZipInfo, int] = {}
        self._unpacked: zipfile.ZipInfo | None = None
        self._spool = tempfile.SpooledTemporaryFile(16 * _STEP)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    def locate(self, member: zipfile.ZipInfo) -> tuple[IO[bytes], int]:
        """Return a seekable stream that holds the member, and the offset at which it starts."""
        if member.compress_type == zipfile.ZIP_STORED:
            if member not in self._offsets:
                self._offsets[member] = self._start_of(member)
            return self._stream, self._offsets[member]
        if member is not self._unpacked:
            self._unpacked = None
            self._spool.seek(0)
            self._spool.truncate()
            with self._archive.open(member) as opened:
                shutil.copyfileobj(opened, self._spool, _STEP)
            self._unpacked = member
        return self._spool, 0

    def _start_of(self, member: zipfile.ZipInfo) -> int:
        with self._archive.open(member) as opened:
            while opened.read(_STEP):  # Reaching the end checks the CRC.
                pass
        self._stream.seek(member.header_offset)
        _, name, extra = _LOCAL_HEADER.unpack(self._stream.read(_LOCAL_HEADER.size))
        return int(member.header_offset + _LOCAL_HEADER.size + name + extra)
