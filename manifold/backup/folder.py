"""A backup in a plain folder, behind the calls of a `Bucket`.

Nothing tells an empty mount point from an empty folder, so only after the first push does an
unplugged disk count as an outage. The tests run on a local disk, with and without hard links, and
not on exFAT or NFS themselves.
"""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from manifold import files, validation
from manifold.buckets import ObjectInfo
from manifold.errors import Damaged, Forbidden, InvalidInput, NotFound, Unavailable
from manifold.storage import layout

_ON_AN_EMPTY_DISK = ("lost+found", "System Volume Information", "$RECYCLE.BIN")


class Folder:
    """A backup's objects as files, each of which appears whole and survives a power cut.

    The first write makes the folder, but never its parent, which may be a disk that is not there.

    Attributes:
        must_exist: A backup is known to be here, so a lack of one is an outage.
    """

    endpoint_url = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = Path(os.path.abspath(files.local_path(path)))  # noqa: PTH100 - keeps symlinks
        self.url = validation.label(str(self._root), "The backup's path")
        self.must_exist = False

    def list(self, under: str, *, after: str | None = None) -> Iterator[ObjectInfo]:
        """List the objects of one subfolder whose keys begin with `under`, in key order."""
        subfolder = under.partition("/")[0]
        with self._disk_errors():
            while self._exists():
                with suppress(FileNotFoundError):  # A prune is under way, so look again.
                    keys = (f"{subfolder}/{p.name}" for p in (self._root / subfolder).iterdir())
                    wanted = sorted(k for k in keys if k.startswith(under) and k > (after or ""))
                    # lstat, or a dangling link would be looked for without end.
                    return iter([_info(key, (self._root / key).lstat()) for key in wanted])
        return iter(())

    def get_with_etag(self, key: str, part: range | None = None) -> tuple[bytes, str]:
        """Read an object or a range of its bytes, with its ETag. Raises NotFound if it is gone."""
        with self._disk_errors():
            try:
                with (self._root / key).open("rb") as file:
                    info = _info(key, os.fstat(file.fileno()))
                    part = (part or range(info.size))[: info.size]
                    file.seek(part.start)
                    return file.read(len(part)), info.etag
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EIO):
                    raise
                self._exists()
                kind = NotFound if error.errno == errno.ENOENT else Damaged
                raise kind(f"{self.url}/{key} {files.why_unreadable(error)}") from None

    def create(self, key: str, data: bytes) -> str | None:
        """Write an object unless it exists. Return its ETag, or None if it holds other data."""
        if etag := self._write(key, data, overwrite=False):
            return etag
        with suppress(NotFound, Damaged):  # It may be our own, if NFS lost the reply.
            found, etag = self.get_with_etag(key)
            return etag if found == data else None
        return None

    def overwrite(self, key: str, data: bytes) -> str:
        """Write an object whether or not it exists, and return its ETag."""
        return self._write(key, data, overwrite=True)

    def delete(self, key: str) -> None:
        """Delete an object, if it exists."""
        with self._disk_errors():
            (self._root / key).unlink(missing_ok=True)
            _sync_names((self._root / key).parent)

    def _write(self, key: str, data: bytes, *, overwrite: bool) -> str:
        """Return the new file's ETag, or "" if the name is taken."""
        path = self._root / key
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
        with self._disk_errors():
            if not self._exists():
                for folder in (self._root, *(self._root / name for name in layout.BACKUP_FOLDERS)):
                    folder.mkdir(exist_ok=True)
                    _sync_names(folder.parent)
                self.must_exist = True
            try:
                with draft.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                    etag = _info(key, os.fstat(file.fileno())).etag
                if overwrite:
                    draft.replace(path)
                else:
                    self._rename_unless_taken(draft, path)
            except FileExistsError:
                etag = ""
            except FileNotFoundError:  # A prune took the draft for a killed writer's.
                return self._write(key, data, overwrite=overwrite)
            finally:
                draft.unlink(missing_ok=True)
            _sync_names(path.parent)
        return etag

    def _rename_unless_taken(self, draft: Path, path: Path) -> None:
        try:
            path.hardlink_to(draft)  # Unlike a rename it fails if the name is taken, on NFS too.
        except (FileExistsError, FileNotFoundError):
            raise
        except OSError:
            # exFAT has no links. To reserve the name instead would leave an empty file at a kill.
            with layout.file_lock(self._root / ".lock"):
                if path.exists():
                    raise FileExistsError from None
                draft.replace(path)

    def _exists(self) -> bool:
        """Return whether the backup has been begun. Raises unless it has, or may be begun here."""
        root = self._root
        if layout.is_backup(root):
            self.must_exist = True
            return True
        if self.must_exist:
            raise Unavailable(
                f"The backup at {root} is not there. Plug in or mount its disk. If it is gone for "
                "good, push to another folder, or make empty folders `packs` and `snapshots` in it."
            )
        if not root.parent.is_dir():
            raise InvalidInput(
                f"There is no folder {root.parent}. Check the path and that its disk is mounted, "
                "or write s3://bucket/prefix for a bucket."
            )
        real = root.resolve()
        if store := next(filter(layout.is_store, (real, *real.parents)), None):
            raise InvalidInput(f"{store} is a store. A backup needs a folder outside any store.")
        expected = (*layout.BACKUP_FOLDERS, *_ON_AN_EMPTY_DISK)
        if root.exists() and not (
            root.is_dir() and all(p.name in expected or p.name[0] == "." for p in root.iterdir())
        ):
            raise InvalidInput(f"{root} holds other things, and no backup. Name a new folder.")
        return False

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = Forbidden if isinstance(error, PermissionError) else Unavailable
            raise kind(
                f"The backup at {self._root} cannot be used ({error.strerror or error}). Check "
                "that its disk is there, has room, and may be read and written."
            ) from error


def _info(key: str, status: os.stat_result) -> ObjectInfo:
    return ObjectInfo(key, status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


def _sync_names(folder: Path) -> None:
    try:
        files.sync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network disks cannot.
            raise
