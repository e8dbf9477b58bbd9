"""Tensors that a float32 vector cannot give back (traces and F64), as content-addressed files."""

import errno
from pathlib import Path

from manifold import files
from manifold.storage import layout


class TensorFiles:
    """Each file is a tensor's raw bytes, named by their hash. Writers hold the write lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, digest: str) -> Path:
        return self._folder / digest[:2] / digest

    def read(self, digest: str) -> bytes:
        """What the file holds now, which is nothing if it is gone or its sectors fail."""
        try:
            return self.path(digest).read_bytes()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
            return b""

    def write(self, digest: str, data: bytes) -> None:
        path = self.path(digest)
        if self.read(digest) == data:
            files.sync(path.parent)  # Its writer may have been killed before this step.
            return
        layout.make_folder(path.parent)
        draft = self._folder / "incoming"
        draft.write_bytes(data)
        files.publish(draft, path)

    def keep_only(self, digests: set[str]) -> None:
        """Also deletes whatever killed writers left."""
        for path in [*self._folder.glob("??/*"), self._folder / "incoming"]:
            if path.name not in digests and path.exists():
                path.unlink()
                files.sync(path.parent)

    def delete(self, digest: str) -> None:
        self.path(digest).unlink(missing_ok=True)
