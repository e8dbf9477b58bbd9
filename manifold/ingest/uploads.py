"""Sending files to a server as tar archives, which it reads in memory and never extracts."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from manifold import limits
from manifold.codecs import sigcap, tar
from manifold.errors import InvalidInput, TooLarge
from manifold.ingest import sources
from manifold.ingest.sources import FoundFile, Skip, SourceFile, add_notice
from manifold.schemas.ingest import IngestReport

_ARCHIVE_BYTES = 32 * 2**20
_LARGEST_FILE = limits.BODY_BYTES - 2**16
_BY_NAME = "MANIFOLD.by_name"


def pack(files: Iterable[SourceFile], report: IngestReport) -> Iterator[bytes]:
    """Yield archives of a size that a server takes. As in a local ingest, deposits go first."""
    members: list[SourceFile] = []
    size = 0
    for source in _deposits_first(_loaded(files, report)):
        if members and size + len(source.data) > _ARCHIVE_BYTES:
            yield _archive(members)
            members, size = [], 0
        members.append(source)
        size += len(source.data) + 4 * tarfile.BLOCKSIZE
    if members:
        yield _archive(members)


def _loaded(files: Iterable[SourceFile], report: IngestReport) -> Iterator[SourceFile]:
    """Read the arrays that were left on disk into memory, and cut what is too large to send."""
    for source in files:
        try:
            size = Path(source.file).stat().st_size if source.file else len(source.data)
            if source.kind == "arrays" and size > _LARGEST_FILE:
                raise sources.too_large_to_transfer(source.by_name, _LARGEST_FILE)
            if size > _LARGEST_FILE:
                yield from _layers(source)
            else:
                data = Path(source.file).read_bytes() if source.file else source.data
                yield replace(source, data=data)
        except (Skip, InvalidInput, OSError) as problem:
            add_notice(report, source.path, problem)


def _layers(source: SourceFile) -> list[SourceFile]:
    """Make a file of each layer of a deposit. Raises TooLarge if that is not enough."""
    deposit = sigcap.decode(source.data) if source.kind == "deposit" else None
    parts = list(sigcap.split_by_layer(deposit)) if deposit and deposit.has_states else []
    if not parts or max(map(len, parts)) > _LARGEST_FILE:
        raise TooLarge(
            f"It is over the {limits.BODY_BYTES:,} bytes that one request may carry. Use the store "
            "on the server's machine."
        )
    return [replace(source, data=part) for part in parts]


def _deposits_first(files: Iterable[SourceFile]) -> Iterator[SourceFile]:
    texts = []
    for source in files:
        if source.kind in ("deposit", "arrays"):
            yield source
        else:
            texts.append(source)
    yield from texts


def _archive(members: list[SourceFile]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:") as archive:
        for source in members:
            entry = tarfile.TarInfo(source.path)
            entry.size = len(source.data)
            if source.by_name and source.kind == "arrays":
                entry.pax_headers = {_BY_NAME: "1"}
            archive.addfile(entry, io.BytesIO(source.data))
    return buffer.getvalue()


def unpack(body: bytes, report: IngestReport) -> Iterator[SourceFile]:
    """Yield the files in an uncompressed tar archive, or else the body as one file."""
    for file, stream, size in _members(body):
        try:
            yield sources.identify(file, stream, size)
        except (Skip, InvalidInput) as problem:
            add_notice(report, file.path, problem)


def _members(body: bytes) -> Iterator[tuple[FoundFile, BinaryIO, int]]:
    if not tar.looks_like(body):
        yield FoundFile("upload", by_name=True), io.BytesIO(body), len(body)
        return
    for name, content, pax in tar.files(body):
        yield FoundFile(name, _BY_NAME.encode() in pax), io.BytesIO(content), len(content)
