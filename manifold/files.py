"""Files that appear whole or not at all, and that replace nothing unasked."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from manifold import validation
from manifold.errors import Conflict, InvalidInput, Unavailable
from manifold.storage import layout


def local_path(given: str | os.PathLike[str]) -> Path:
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if not text or "\0" in text or "://" in text:
        raise InvalidInput(f"{validation.quoted(given)} is not a path on this machine. Give one.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's raises on an unknown user


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"Cannot write {validation.quoted(str(path))} ({error.strerror or error}). Check that its "
            "folder exists, may be written and has room."
        ) from error


def require_free(path: Path, *, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{validation.quoted(str(path))} is a folder or a device. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise _taken(path)


@contextmanager
def write_new_file(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """A file that takes its name once it is complete and on disk."""
    require_free(path, overwrite=overwrite)
    partial = path.with_name(f".manifold-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            partial.replace(path)
        else:
            _claim(path, partial)
        layout.sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _claim(path: Path, partial: Path) -> None:
    """A link, unlike a rename, fails if someone has taken the name in the meantime."""
    try:
        try:
            path.hardlink_to(partial)
        except OSError:  # FAT and some network disks have no links, so the name is reserved.
            path.touch(exist_ok=False)
            partial.replace(path)
    except FileExistsError:
        raise _taken(path) from None


def _taken(path: Path) -> Conflict:
    return Conflict(
        f"{validation.quoted(str(path))} exists. Choose another name, or give --overwrite."
    )
