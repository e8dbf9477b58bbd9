"""Write files so that they appear whole or not at all, and explain why one cannot be used."""

import os
import re
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from manifold import validation
from manifold.errors import Conflict, InvalidInput, Unavailable

# pathlib leaves one slash of a URL's two. A scheme of one letter is a Windows drive.
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+:/|(localhost|\d+(\.\d+){3}):\d+(/|$))", re.IGNORECASE)


@contextmanager
def atomic_write(
    path: Path, *, overwrite: bool = True, durable: bool = True, draft: Path | None = None
) -> Iterator[BinaryIO]:
    """Open a draft file, which takes the name `path` if the block ends without an error.

    Args:
        path: The file's final name.
        overwrite: Replace an existing file. If false, raise FileExistsError instead.
        durable: Sync the file and its name, so that both survive a power cut.
        draft: Where to write, for callers that sweep up after killed writers. It must be on
            the same file system. The default is a hidden file beside `path`.
    """
    draft = draft or path.with_name(f".manifold-{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            yield file
        publish(draft, path, overwrite=overwrite, durable=durable)
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path, *, overwrite: bool = True, durable: bool = True) -> None:
    """Give a finished file or folder its final name. The options are `atomic_write`'s."""
    if durable:
        sync(draft)
    if overwrite:
        draft.replace(path)
    else:
        _rename_unless_taken(draft, path)
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _rename_unless_taken(draft: Path, path: Path) -> None:
    try:
        path.hardlink_to(draft)  # Unlike a rename, a link fails if the name is taken.
    except OSError:  # FAT and some network disks have no links, so the name is reserved.
        path.touch(exist_ok=False)
        draft.replace(path)
    else:
        draft.unlink()


@contextmanager
def write_new_file(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """Write a file that the user named, atomically. Raises Conflict rather than replace one."""
    require_free(path, overwrite=overwrite)
    try:
        with atomic_write(path, overwrite=overwrite) as file:
            yield file
    except FileExistsError:
        raise _name_taken(path) from None


def require_free(path: Path, *, overwrite: bool) -> None:
    """Raise unless a new file may take this name."""
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{validation.quoted(str(path))} is a folder or a device. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise _name_taken(path)


def is_url(text: str) -> bool:
    """Return whether what was given as a path is a URL, or an address such as `localhost:8750`."""
    return bool(_URL.match(text)) or "://" in text


def local_path(given: str | os.PathLike[str]) -> Path:
    """Return the path that a user gave, with `~` expanded. A URL is refused."""
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if not text or "\0" in text or is_url(text):
        raise InvalidInput(f"{validation.quoted(given)} is not a path on this machine. Give one.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's raises on an unknown user


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    """Turn an OSError from writing `path` into Unavailable, with a cure."""
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"Cannot write {validation.quoted(str(path))} ({error.strerror or error}). Check that "
            "its folder exists, may be written and has room."
        ) from error


def why_unreadable(error: OSError) -> str:
    """Finish a sentence about a file or a folder with "cannot be read", the cause and the cure."""
    cause = f"cannot be read ({error.strerror or error})."
    if not isinstance(error, PermissionError) or not isinstance(error.filename, str):
        return f"{cause} Check the path, and that its disk is there."
    path = Path(error.filename).absolute()
    for barrier in (path, *path.parents):  # The first that can be looked at bars the way.
        with suppress(OSError):
            status = barrier.stat()
            subject = "It" if barrier == path else f"The folder {barrier}"
            return (
                f"{cause} {subject} has mode {stat.S_IMODE(status.st_mode):04o} and belongs to uid "
                f"{status.st_uid}. Give this user permission to read it, and see that its writer's "
                "umask allows that."
            )
    return f"{cause} Check its permissions."


def _name_taken(path: Path) -> Conflict:
    shown = validation.quoted(str(path))
    return Conflict(f"{shown} exists. Choose another name, or give --overwrite.")
