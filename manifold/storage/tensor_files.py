"""Content-addressed files for the tensors that do not fit a float32 vector: traces and F64."""

import errno
import uuid
from pathlib import Path

from manifold import files
from manifold.storage import layout

DRAFT = "incoming"


class TensorFiles:
    """A folder of tensors' raw bytes, each named by its hash. Changes need the write lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, digest: str) -> Path:
        return self._folder / digest[:2] / digest

    def read(self, digest: str) -> bytes:
        """Return a file's bytes unchecked, or no bytes if it is missing or its sectors fail."""
        try:
            return self.path(digest).read_bytes()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
            return b""

    def write(self, digest: str, data: bytes) -> None:
        """Write a file durably, unless it already holds these bytes."""
        path = self.path(digest)
        if self.read(digest) == data:
            files.sync(path.parent)  # Its writer may have been killed before this step.
            return
        layout.make_folder(path.parent)
        with files.atomic_write(path, draft=self._folder / DRAFT) as file:
            file.write(data)

    def write_from_worker(self, digest: str, data: bytes) -> None:
        """Like `write`, for workers that write side by side while their driver holds the lock."""
        path = self.path(digest)
        layout.make_folder(path.parent)
        files.sync(self._folder)  # The worker that made the subfolder may not have synced it yet.
        draft = path.with_name(f"{DRAFT}-{uuid.uuid4().hex}")
        with files.atomic_write(path, draft=draft) as file:
            file.write(data)

    def delete(self, digest: str) -> None:
        self.path(digest).unlink(missing_ok=True)

    def delete_unfinished(self) -> None:
        """Delete the drafts that killed workers left."""
        for draft in self._folder.glob(f"*/{DRAFT}-*"):
            draft.unlink(missing_ok=True)

    def keep_only(self, digests: set[str]) -> None:
        """Durably delete every other file, including the drafts of killed writers."""
        for path in [*self._folder.glob("??/*"), self._folder / DRAFT]:
            if path.name not in digests and path.exists():
                path.unlink()
                files.sync(path.parent)
