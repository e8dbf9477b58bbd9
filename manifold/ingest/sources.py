"""Finding files and telling what they are. Nothing here changes a file or knows of a store."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from manifold import limits
from manifold.codecs import aliases, array_formats, prompts, safetensors, sigcap, text, transcript
from manifold.engines.protocol import CONTROL_FOLDER
from manifold.errors import InvalidInput, ManifoldError, NotFound, TooLarge
from manifold.schemas.ingest import IngestReport, Notice
from manifold.storage import layout

Kind = Literal["deposit", "arrays", "aliases", "transcript"]
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_HEAD_BYTES = array_formats.HEAD_BYTES
_SIGCAP_MARK = b'"format":"sigcap-v1"'


class Skip(Exception):
    """This file adds nothing, and that is no fault."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class S3Object(NamedTuple):
    """An object as its bucket listed it."""

    bucket: str
    key: str
    size: int
    etag: str
    sha256s: tuple[str, ...]
    """What the uploader's catalog has on record for it."""


@dataclass(frozen=True, slots=True)
class FoundFile:
    path: str
    by_name: bool = False
    """The user named this very file, so it is refused, not skipped, if it is of no known kind."""
    remote: S3Object | None = None


@dataclass(frozen=True, slots=True)
class SourceFile:
    path: str
    kind: Kind
    data: bytes
    by_name: bool = False
    file: str | None = None
    """Where arrays on this machine's disk are read from as they are needed, in place of `data`."""

    @property
    def file_name(self) -> str:
        return self.path.replace("\\", "/").rpartition("/")[2]


def add_notice(report: IngestReport, path: str, problem: Skip | ManifoldError | OSError) -> None:
    """Put what became of a file into the report."""
    if isinstance(problem, OSError):
        problem = InvalidInput(f"It cannot be read ({problem.strerror}). Check its permissions.")
    notices = report.skipped if isinstance(problem, Skip) else report.failed
    notices.append(Notice(path=printable_path(path), reason=str(problem), code=problem.code))


def printable_path(path: str) -> str:
    """A file name need not be valid text, but what is stored and sent must be."""
    return path if path.isascii() else os.fsencode(path).decode(errors="replace")


def find(paths: Paths, report: IngestReport) -> list[FoundFile]:
    """Every file under these paths, by name within each folder."""
    found = []
    walked: set[tuple[int, int]] = set()
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = os.path.expanduser(given)  # noqa: PTH111 - keeps the path as the user spelled it
        if path and Path(path).is_dir():
            found += [FoundFile(file) for file in _walk(path, walked, report)]
        elif os.path.lexists(path):
            found.append(FoundFile(path, by_name=True))
        else:
            add_notice(report, path, NotFound("There is no such file or folder. Check the path."))
    return found


def _walk(top: str, walked: set[tuple[int, int]], report: IngestReport) -> Iterator[str]:
    def unreadable(error: OSError) -> None:
        add_notice(report, str(error.filename), error)

    for folder, folders, files in os.walk(top, onerror=unreadable, followlinks=True):
        try:
            status = Path(folder).stat()
        except OSError:
            continue
        if (status.st_dev, status.st_ino) in walked or layout.is_store(Path(folder)):
            folders.clear()
            continue
        walked.add((status.st_dev, status.st_ino))
        folders[:] = sorted(set(folders) - {CONTROL_FOLDER})
        prefix = folder.rstrip(os.sep) + os.sep
        yield from (prefix + file for file in sorted(set(files) - {f"{f}.lock" for f in files}))


def read_all(files: Iterable[FoundFile], report: IngestReport) -> Iterator[SourceFile]:
    for file in files:
        try:
            yield _read_file(file)
        except (Skip, ManifoldError, OSError) as problem:
            add_notice(report, file.path, problem)


def read_bytes(file: str | os.PathLike[str] | bytes) -> bytes:
    """One named file's content, or content that is already at hand."""
    if isinstance(file, bytes):
        return file
    try:
        if Path(file).stat().st_size > limits.FILE_BYTES:
            raise TooLarge(f"It is over the limit of {limits.FILE_BYTES:,} bytes. Split it.")
        return Path(file).read_bytes()
    except OSError as error:
        raise InvalidInput(f"It cannot be read ({error.strerror}). Check the path.") from None


def _read_file(file: FoundFile) -> SourceFile:
    try:
        status = os.stat(file.path)  # noqa: PTH116 - a Path costs as much as the read
        if not stat.S_ISREG(status.st_mode):
            raise _unknown(file)
        with open(file.path, "rb", _HEAD_BYTES) as stream:  # noqa: PTH123
            if _SIGCAP_MARK in stream.peek():  # type: ignore[attr-defined]
                return read(file, stream, status.st_size)
        _require_written(file.path)
        with open(file.path, "rb", _HEAD_BYTES) as stream:  # noqa: PTH123
            return read(file, stream, os.fstat(stream.fileno()).st_size, is_on_disk=True)
    except FileNotFoundError:
        raise vanished() from None


def _require_written(path: str) -> None:
    """Stock vLLM writes under the final name, and holds `<name>.lock` until it is done."""
    if sys.platform != "win32" and os.path.isfile(lock := f"{path}.lock"):  # noqa: PTH113
        import fcntl

        try:
            with Path(lock).open("rb") as held:
                fcntl.flock(held, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Skip("locked", "It is not finished yet: its writer holds the lock.") from None
        except FileNotFoundError:
            return


def vanished() -> Skip:
    return Skip("vanished", "It was moved or deleted before it could be read.")


def require_size(size: int) -> None:
    if size > limits.FILE_BYTES:
        raise TooLarge(f"It has {size:,} bytes; the limit is {limits.FILE_BYTES:,}. Split it.")


def read(file: FoundFile, stream: BinaryIO, size: int, *, is_on_disk: bool = False) -> SourceFile:
    """Only the start of a file is read, unless it is of a known kind."""
    if file.path.endswith(".partial"):
        raise Skip("unfinished", "The engine is still writing it.")
    data = stream.read(_HEAD_BYTES)
    if (header_end := safetensors.header_end(data) or 0) > len(data):
        data += stream.read(header_end - len(data))
    kind = _kind(file.path, data)
    if kind is None:
        raise _unknown(file) if data.strip() else Skip("empty", "It is empty.")
    path = printable_path(file.path)
    if kind == "arrays" and is_on_disk:
        return SourceFile(path, kind, b"", file.by_name, str(Path(file.path).absolute()))
    if kind == "arrays" and size > limits.FILE_BYTES:
        raise too_large_to_move(file.by_name, limits.FILE_BYTES)
    require_size(size)
    return SourceFile(path, kind, data + stream.read() if len(data) < size else data, file.by_name)


def too_large_to_move(by_name: bool, limit: int) -> Skip | TooLarge:
    """Arrays that nobody named may well be a model's weights."""
    reason = f"Arrays of over {limit:,} bytes are read only from the store's own machine."
    reason += " Copy the file there, or split it."
    return TooLarge(reason) if by_name else Skip("too_large", reason)


def _kind(path: str, head: bytes) -> Kind | None:
    if head.startswith(b"\0\5\26\7"):
        return None  # macOS keeps attributes in a `._` twin with the same suffix.
    if header_end := safetensors.header_end(head):
        if head.find(_SIGCAP_MARK, 0, header_end) > 0:
            return "deposit"  # The usual case, without parsing the header twice.
        try:
            return "deposit" if sigcap.is_deposit(safetensors.read_header(head)) else "arrays"
        except InvalidInput:
            return "deposit"  # A broken one must be reported, not passed over.
    if array_formats.detect(head[:_HEAD_BYTES]):
        return "arrays"
    if path.endswith(".safetensors"):
        return "deposit"
    preview = text.preview(head).lstrip("\ufeff \t\r\n")
    if preview.startswith(("{", "[")) or path.lower().endswith((".jsonl", ".ndjson", ".json")):
        if transcript.looks_like(preview):
            return "transcript"
        if aliases.looks_like(preview):
            return "aliases"
    return None


def _unknown(file: FoundFile) -> Skip | InvalidInput:
    reason = "It is not a sigcap deposit, a file of arrays, an alias file or a transcript."
    if file.by_name:
        return InvalidInput(f"{reason} docs/formats.md lists them.")
    return Skip("unknown_kind", reason)


def read_prompts(file: str | os.PathLike[str]) -> list[str]:
    try:
        return prompts.decode(read_bytes(file), os.fspath(file))
    except ManifoldError as error:
        raise type(error)(f"{os.fspath(file)}: {error}") from None
