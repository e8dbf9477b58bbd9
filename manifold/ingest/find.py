"""What an ingest reads: files on disk and objects in buckets, in any mix."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

from manifold.ingest import sources
from manifold.ingest.sources import FoundFile, Paths, SourceFile
from manifold.schemas.ingest import IngestReport

if TYPE_CHECKING:
    from manifold.ingest.s3 import S3Reader

Progress = Callable[[int, int], None]
"""Told how many files are done, and how many there are."""


def is_url(path: str) -> bool:
    return path[:5].lower() == "s3://"


class FileFinder:
    def __init__(self, endpoint_url: str | None = None) -> None:
        self.endpoint_url = endpoint_url

    @cached_property
    def objects(self) -> "S3Reader":
        from manifold.ingest.s3 import S3Reader  # Only a URL pays for boto3.

        return S3Reader(self.endpoint_url)

    def find(self, paths: Paths, report: IngestReport) -> list[FoundFile]:
        """Every file and object under these paths and URLs, in the order given."""
        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        found: list[FoundFile] = []
        for are_urls, run in groupby((os.fspath(path) for path in given), is_url):
            find = self.objects.find if are_urls else sources.find
            found += find(run, report)
        return found

    def read(self, files: Iterable[FoundFile], report: IngestReport) -> Iterator[SourceFile]:
        for on_disk, run in groupby(files, lambda file: file.remote is None):
            read = sources.read_all if on_disk else self.objects.read
            yield from read(run, report)

    def find_and_read(
        self, paths: Paths, report: IngestReport, progress: Progress | None
    ) -> Iterator[SourceFile]:
        return self.read(_counting(self.find(paths, report), progress), report)


def _counting(files: list[FoundFile], progress: Progress | None) -> Iterator[FoundFile]:
    for done, file in enumerate(files, 1):
        yield file
        if progress:
            progress(done, len(files))
