"""The files of checkpoints' segments, which are too large to copy or to hold twice."""

import errno
import mmap
import os
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from weakref import WeakSet

import xxhash

from manifold import files, limits
from manifold.codecs.segments import Content
from manifold.schemas import hashing
from manifold.storage import layout
from manifold.storage.tensor_files import DRAFT, TensorFiles

_MAPPED_BYTES = 2**18
_MOST_MAPPINGS = 128
"""Past this many, files are read, since each mapping holds a descriptor and a chain may be long."""
_MAPPINGS: WeakSet[mmap.mmap] = WeakSet()
_MADV_POPULATE_READ = 22
_UPLOAD_SECONDS = 3600
"""So long, a file that no checkpoint has may belong to one that is about to be stored."""


class _Altered(Exception):
    """A file's parts do not have its hash."""


class CheckpointFiles(TensorFiles):
    """A folder of segments, each named by its hash. Changes need the write lock."""

    def view(self, digest: str) -> Content | None:
        """Return a file's bytes, or None if it is missing, unreadable or changed.

        They are a private, writable view, since torch would copy one that is read-only.
        """
        try:
            with self.path(digest).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                if size >= _MAPPED_BYTES and len(_MAPPINGS) < _MOST_MAPPINGS:
                    content = _mapped(file.fileno())
                else:
                    file.readinto(content := memoryview(bytearray(size)))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO, errno.EFAULT):
                raise
            return None
        return content if hashing.content_hash(content) == digest else None

    def write_parts(self, digest: str, parts: Iterable[Content]) -> None:
        """Write a file durably from its parts. If reading one raises, nothing is written."""
        path = self.path(digest)
        layout.make_folder(path.parent)
        with files.atomic_write(path, draft=self._folder / DRAFT) as file:
            file.writelines(parts)

    def write_checked(self, digest: str, parts: Iterable[Content]) -> bool:
        """Write a file only if its parts together have this hash, and return whether they do."""

        def checked() -> Iterator[Content]:
            running = xxhash.xxh3_128()
            for part in parts:
                running.update(part)
                yield part
            if running.hexdigest() != digest:
                raise _Altered

        with suppress(_Altered):
            self.write_parts(digest, checked())
            return True
        return False

    def take(self, digest: str, other: "CheckpointFiles") -> None:
        """Move a file here from another folder of the same disk."""
        layout.make_folder(self.path(digest).parent)
        files.publish(other.path(digest), self.path(digest))

    def sweep(self, needed: Collection[str], released: Collection[str] = ()) -> None:
        """Delete the files that are not needed: those just released, and what a kill has left."""
        recent = time.time() - _UPLOAD_SECONDS
        others = (path for path in self._folder.glob("??/*") if path.name not in needed)
        uploads = {path.name for path in others if path.stat().st_mtime > recent}
        self.keep_only({*needed, *uploads.difference(released)})


def in_parts(content: Content) -> Iterator[bytes]:
    """Cut a segment into parts that an upload and a bucket take."""
    size = limits.PART_BYTES
    return (bytes(content[start : start + size]) for start in range(0, len(content), size))


def _mapped(descriptor: int) -> memoryview:
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    _MAPPINGS.add(mapping)
    if sys.platform == "linux":
        # This reports a bad sector as an error, where touching its page would kill the process.
        try:
            mapping.madvise(_MADV_POPULATE_READ)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Linux before 5.14 lacks it.
                raise
    return memoryview(mapping)
