"""Watching folders and buckets that an engine is still writing to."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import Protocol

from manifold.errors import Forbidden, Unauthorized, Unavailable
from manifold.ingest.find import FileFinder
from manifold.ingest.sources import FoundFile, S3Object, SourceFile, is_unreadable
from manifold.schemas.ingest import IngestOptions, IngestReport, Notice
from manifold.schemas.states import Model

FileStamp = tuple[int, int, int] | S3Object
"""What changes when a file does: its inode, size and change time, or an object's listing."""

_TRANSIENT_CODES = {Forbidden.code, Unauthorized.code, Unavailable.code}
_UNFINISHED_CODES = {"locked", "unexplained", "unfinished", "vanished"}


class _Backend(Protocol):
    def ingest_files(
        self, files: Iterable[SourceFile], options: IngestOptions, report: IngestReport
    ) -> IngestReport: ...


class Target(Protocol):
    """What a watch needs of a local or a remote store."""

    @property
    def backend(self) -> _Backend: ...

    def models(self) -> list[Model]: ...


def watch(
    store: Target,
    paths: list[str],
    options: IngestOptions,
    interval: float,
    endpoint_url: str | None = None,
    settled: dict[str, FileStamp | None] | None = None,
) -> Iterator[IngestReport]:
    """Ingest the paths every `interval` seconds, without end, and yield a report for each scan.

    A file is read again only when it changes. Every scan lists the whole folder, because deposits
    are named for when their request began and appear when it ends: a cursor on names would lose
    some. `settled` collects the files that `final_scan` need not read again.
    """
    finder = FileFinder(endpoint_url)
    read: dict[str, FileStamp | None] = {}
    refused: set[str] = set()
    reported: set[Notice] = set()
    unconfirmed: set[Notice] = set()
    settings = None
    while True:
        if (current := _model_settings(store)) != settings:
            # `manifold model alias` or `declare` may have settled a refusal.
            read = {path: stamp for path, stamp in read.items() if path not in refused}
            settings, refused = current, set()
        report = IngestReport()
        found = finder.find(paths, report)
        saw_everything = not report.failed
        stamps = {file.path: _stamp(file) for file in found}
        due = [file for file in found if read.get(file.path, ()) != stamps[file.path]]
        store.backend.ingest_files(finder.read(due, report), options, report)
        if settled is not None:
            _mark_settled(settled, {file.path: stamps[file.path] for file in due}, report)
        read = stamps if saw_everything else read | stamps
        for notice in report.failed:
            # Access can be given with no change to the file, as through a group or a mount.
            if notice.code in _TRANSIENT_CODES or is_unreadable(notice):
                read.pop(notice.path, None)
        for notice in report.skipped:
            if notice.code == "locked":  # Letting go of the lock does not change the file.
                read.pop(notice.path, None)

        # What can be read again is reported anew if it is shut again.
        reported -= {notice for notice in reported if is_unreadable(notice)} - set(report.failed)
        # Alias files and built vectors are written in place, so a failure counts the second time.
        failures = [notice for notice in report.failed if notice not in reported]
        report.failed = [each for each in failures if each in unconfirmed or is_unreadable(each)]
        unconfirmed = set(failures) - set(report.failed)
        reported.update(report.failed)
        refused.update(notice.path for notice in reported)
        refused.update(notice.path for notice in report.skipped if notice.code == "unexplained")
        for notice in unconfirmed:
            read.pop(notice.path, None)
        yield report
        time.sleep(interval)


def final_scan(
    store: Target,
    paths: list[str],
    options: IngestOptions,
    endpoint_url: str | None,
    settled: dict[str, FileStamp | None],
) -> IngestReport:
    """Ingest what a watch has not read yet, and try again whatever it could not take."""
    finder, report = FileFinder(endpoint_url), IngestReport()
    due = [
        file for file in finder.find(paths, report) if settled.get(file.path, ()) != _stamp(file)
    ]
    return store.backend.ingest_files(finder.read(due, report), options, report)


def unfinished_files(report: IngestReport) -> list[Notice]:
    """Return the skipped files that may yet turn out to hold States."""
    return [notice for notice in report.skipped if notice.code in _UNFINISHED_CODES]


def _mark_settled(
    settled: dict[str, FileStamp | None], read: dict[str, FileStamp | None], report: IngestReport
) -> None:
    """Add to `settled` the files that were read without trouble."""
    troubled = {notice.path for notice in (*report.failed, *unfinished_files(report))}
    # A notice may name a part of its file, such as a line. Then none of this scan is trusted.
    if troubled <= read.keys():
        settled.update({path: stamp for path, stamp in read.items() if path not in troubled})


def _stamp(file: FoundFile) -> FileStamp | None:
    if file.remote:
        return file.remote
    try:
        status = os.stat(file.path)  # noqa: PTH116 - once a second for every file
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _model_settings(store: Target) -> list[object]:
    return [(model.name, model.width, model.blocks, model.aliases) for model in store.models()]
