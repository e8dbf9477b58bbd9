"""Step 1 of an ingest: list the files under paths and `s3://` URLs, and read each one."""

import io
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from manifold.codecs.array_formats import HEAD_BYTES
from manifold.engines.protocol import CONTROL_FOLDER
from manifold.errors import ManifoldError, NotFound
from manifold.ingest import sources
from manifold.ingest.sources import FoundFile, Paths, Skip, SourceFile, add_notice
from manifold.schemas.ingest import IngestReport
from manifold.storage import layout

if TYPE_CHECKING:
    from manifold.ingest.s3 import S3Reader

Progress = Callable[[int, int], None]
"""A callback that takes how many files are done, and how many there are."""


def is_url(path: str) -> bool:
    return path[:5].lower() == "s3://"


class FileFinder:
    """Lists and reads files on disk and objects in buckets, in any mix.

    A path or file that cannot be read goes into the report, and the rest go on.
    """

    def __init__(self, endpoint_url: str | None = None) -> None:
        self.endpoint_url = endpoint_url

    @cached_property
    def s3(self) -> "S3Reader":
        from manifold.ingest.s3 import S3Reader  # Only a URL pays for boto3.

        return S3Reader(self.endpoint_url)

    def find(self, paths: Paths, report: IngestReport) -> list[FoundFile]:
        """List every file and object under these paths and URLs, in the order given."""
        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        found: list[FoundFile] = []
        for are_urls, run in groupby((os.fspath(path) for path in given), is_url):
            find = self.s3.find if are_urls else _find_on_disk
            found += find(run, report)
        return found

    def read(self, files: Iterable[FoundFile], report: IngestReport) -> Iterator[SourceFile]:
        """Yield the files that are of a known kind, in order, reading each as it is needed."""
        for on_disk, run in groupby(files, lambda file: file.remote is None):
            read = _read_from_disk if on_disk else self.s3.read
            yield from read(run, report)

    def find_and_read(
        self, paths: Paths, report: IngestReport, progress: Progress | None
    ) -> Iterator[SourceFile]:
        """List the paths now, and read each file as it is needed."""
        return self.read(with_progress(self.find(paths, report), progress), report)


def with_progress(files: list[FoundFile], progress: Progress | None) -> Iterator[FoundFile]:
    """Yield the files, and call `progress` as each one is done with."""
    for done, file in enumerate(files, 1):
        yield file
        if progress:
            progress(done, len(files))


def _find_on_disk(paths: Iterable[str], report: IngestReport) -> list[FoundFile]:
    found = []
    walked: set[tuple[int, int]] = set()
    for given in paths:
        path = os.path.expanduser(given)  # noqa: PTH111 - keeps the path as the user spelled it
        try:
            is_folder = bool(path) and Path(path).is_dir()
        except OSError as error:
            add_notice(report, path, error)
            continue
        if is_folder:
            found += [FoundFile(file) for file in _walk(path, walked, report)]
        elif os.path.lexists(path):
            found.append(FoundFile(path, by_name=True))
        else:
            add_notice(report, path, NotFound("There is no such file or folder. Check the path."))
    return found


def _walk(top: str, walked: set[tuple[int, int]], report: IngestReport) -> Iterator[str]:
    """Yield a folder's files by name, then its subfolders'. Stores and lock files are left out.

    Links are followed, and `walked` keeps a folder from being visited twice.
    """

    def unreadable(error: OSError) -> None:
        add_notice(report, str(error.filename), error)

    for folder, folders, files in os.walk(top, onerror=unreadable, followlinks=True):
        try:
            status = Path(folder).stat()
            is_left_out = (status.st_dev, status.st_ino) in walked or layout.is_store(Path(folder))
        except OSError as error:  # Such as a folder that may be listed, but not entered.
            add_notice(report, folder, error)
            is_left_out = True
        if is_left_out:
            folders.clear()
            continue
        walked.add((status.st_dev, status.st_ino))
        folders[:] = sorted(set(folders) - {CONTROL_FOLDER})
        prefix = folder.rstrip(os.sep) + os.sep
        yield from (prefix + file for file in sorted(set(files) - {f"{f}.lock" for f in files}))


def _read_from_disk(files: Iterable[FoundFile], report: IngestReport) -> Iterator[SourceFile]:
    for file in files:
        try:
            yield _read_file(file)
        except (Skip, ManifoldError, OSError) as problem:
            add_notice(report, file.path, problem)


def _read_file(file: FoundFile) -> SourceFile:
    try:
        status = os.stat(file.path)  # noqa: PTH116 - a Path costs as much as the read
        if not stat.S_ISREG(status.st_mode):
            raise sources.unknown_kind(file)
        head = _read_head(file.path)
        # A deposit has no lock to check: it is `.partial` until it is whole.
        if not (is_deposit := sources.SIGCAP_MARK in head):
            _require_unlocked(file.path)
        elif len(head) == status.st_size:
            return sources.identify(file, io.BytesIO(head), len(head))
        with open(file.path, "rb", HEAD_BYTES) as stream:  # noqa: PTH123
            size = os.fstat(stream.fileno()).st_size
            return sources.identify(file, stream, size, is_on_disk=not is_deposit)
    except FileNotFoundError:
        raise sources.vanished() from None


def _read_head(path: str) -> bytes:
    """Read a file's start in three system calls, where `open` would make twice as many."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        return os.read(descriptor, HEAD_BYTES)
    finally:
        os.close(descriptor)


def _require_unlocked(path: str) -> None:
    """Skip a file whose `<name>.lock` is held, as stock vLLM holds it while it writes."""
    if sys.platform != "win32" and os.path.isfile(lock := f"{path}.lock"):  # noqa: PTH113
        import fcntl

        try:
            with Path(lock).open("rb") as held:
                fcntl.flock(held, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Skip("locked", "It is not finished yet: its writer holds the lock.") from None
        except FileNotFoundError:
            return
