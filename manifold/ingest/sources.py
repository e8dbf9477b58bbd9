"""Input files: telling a file's kind from its content, and reporting one that is not taken.

Nothing here changes a file or touches a store.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from manifold import files, limits, validation
from manifold.codecs import (
    aliases,
    array_formats,
    prompt_tables,
    safetensors,
    sigcap,
    text,
    transcript,
)
from manifold.codecs.array_formats import HEAD_BYTES
from manifold.errors import InvalidInput, ManifoldError, TooLarge
from manifold.schemas.ingest import IngestReport, Notice

Kind = Literal["deposit", "arrays", "aliases", "transcript"]
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

SIGCAP_MARK = b'"format":"sigcap-v1"'
"""What the engine writes into every deposit's header."""
_PROMPT_FILES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".arrow", ".xlsx")


class Skip(Exception):
    """Raised for a file that adds nothing, through no fault. It is reported as skipped."""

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
    """The checksums that the uploader's catalog records for it."""


@dataclass(frozen=True, slots=True)
class FoundFile:
    """A file or object that has been listed, but not yet read."""

    path: str
    by_name: bool = False
    """Whether the user named this very file. If so, an unknown kind is refused, not skipped."""
    remote: S3Object | None = None


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file of a known kind, with its content."""

    path: str
    kind: Kind
    data: bytes
    by_name: bool = False
    file: str | None = None
    """For arrays on the local disk, the path to read them from on demand. `data` is then empty."""

    @property
    def file_name(self) -> str:
        return self.path.replace("\\", "/").rpartition("/")[2]


def identify(
    file: FoundFile, stream: BinaryIO, size: int, *, is_on_disk: bool = False
) -> SourceFile:
    """Tell a file's kind from its start, and read the rest only if the kind is known.

    Arrays that are on disk are left there, since they may be of any size.
    """
    if file.path.endswith(".partial"):
        raise Skip("unfinished", "The engine is still writing it.")
    data = stream.read(HEAD_BYTES)
    if (header_end := safetensors.header_end(data) or 0) > len(data):
        data += stream.read(header_end - len(data))
    kind = _detect_kind(file.path, data)
    if kind is None:
        raise unknown_kind(file) if data.strip() else Skip("empty", "It is empty.")
    path = printable_path(file.path)
    if kind == "arrays" and is_on_disk:
        return SourceFile(path, kind, b"", file.by_name, str(Path(file.path).absolute()))
    if kind == "arrays" and size > limits.FILE_BYTES:
        raise too_large_to_transfer(file.by_name, limits.FILE_BYTES)
    # An export was once in memory whole, so it can be again.
    if not (size > limits.FILE_BYTES and sigcap.is_export(data[:header_end])):
        require_size(size)
    return SourceFile(path, kind, data + stream.read() if len(data) < size else data, file.by_name)


def _detect_kind(path: str, head: bytes) -> Kind | None:
    if head.startswith(b"\0\5\26\7"):
        return None  # macOS keeps attributes in a `._` twin with the same suffix.
    if header_end := safetensors.header_end(head):
        if head.find(SIGCAP_MARK, 0, header_end) > 0:
            return "deposit"  # The usual case, without parsing the header twice.
        try:
            return "deposit" if sigcap.is_deposit(safetensors.read_header(head)) else "arrays"
        except InvalidInput:
            return "deposit"  # A broken one must be reported, not passed over.
    if array_formats.detect(head[:HEAD_BYTES]):
        return "arrays"
    if path.endswith(".safetensors"):
        return "deposit"
    preview = text.preview(head)
    if preview.startswith(("{", "[")) or path.lower().endswith((".jsonl", ".ndjson", ".json")):
        if transcript.looks_like(preview):
            return "transcript"
        if aliases.looks_like(preview):
            return "aliases"
    return None


def vanished() -> Skip:
    """Make the notice for a file that was listed and is gone."""
    return Skip("vanished", "It was moved or deleted before it could be read.")


def require_size(size: int) -> None:
    """Refuse a file that is too large to hold in memory."""
    if size > limits.FILE_BYTES:
        raise TooLarge(f"It has {size:,} bytes; the limit is {limits.FILE_BYTES:,}. Split it.")


def too_large_to_transfer(by_name: bool, limit: int) -> Skip | TooLarge:
    """Make the notice for arrays that are too large to upload or download.

    They are skipped unless the user named them, since they may well be a model's weights.
    """
    reason = f"Arrays of over {limit:,} bytes are read only from the store's own machine."
    reason += " Copy the file there, or split it."
    return TooLarge(reason) if by_name else Skip("too_large", reason)


def unknown_kind(file: FoundFile) -> Skip | InvalidInput:
    """Make the notice for a file of no known kind: a refusal if it was named, or else a skip."""
    reason = "It is not a sigcap deposit, a file of arrays, an alias file or a transcript."
    if file.by_name:
        return InvalidInput(f"{reason} docs/reference/formats.md lists them.")
    return Skip("unknown_kind", reason)


def add_notice(report: IngestReport, path: str, problem: Skip | ManifoldError | OSError) -> None:
    """Record a file in the report: as skipped for a `Skip`, and otherwise as failed."""
    if isinstance(problem, OSError):
        problem = InvalidInput(printable_path(f"It {files.why_unreadable(problem)}"))
    notices = report.skipped if isinstance(problem, Skip) else report.failed
    notices.append(Notice(path=printable_path(path), reason=str(problem), code=problem.code))


def is_unreadable(notice: Notice) -> bool:
    """Return whether the system refused the file or folder, so that its content was not judged."""
    return notice.reason.startswith("It cannot be read (")


def printable_path(path: str) -> str:
    """Replace a path's undecodable bytes, since what is stored and sent must be valid text."""
    return path if path.isascii() else os.fsencode(path).decode(errors="replace")


def read_bytes(file: str | os.PathLike[str] | bytes, *, any_size: bool = False) -> bytes:
    """Read a whole file. Bytes are returned as they are.

    `any_size` lifts the size limit, for the kinds of file that Manifold itself writes.
    """
    if isinstance(file, bytes):
        return file
    try:
        if not any_size and Path(file).stat().st_size > limits.FILE_BYTES:
            raise TooLarge(f"It is over the limit of {limits.FILE_BYTES:,} bytes. Split it.")
        return Path(file).read_bytes()
    except OSError as error:
        raise InvalidInput(f"It {files.why_unreadable(error)}") from None


def read_prompt_table(
    file: str | os.PathLike[str], column: str | None = None
) -> prompt_tables.PromptList:
    """Read a file of prompts, each text or a chat. An error names the file."""
    try:
        return prompt_tables.from_file(read_bytes(file), os.fspath(file), column)
    except ManifoldError as error:
        raise type(error)(f"{os.fspath(file)}: {error}") from None


def is_prompt_file(text: str) -> bool:
    """Return whether what was given as a prompt is the path of a file of them."""
    return text.lower().endswith(_PROMPT_FILES) and os.path.isfile(text)  # noqa: PTH113


def prompts_of(given: object, column: str | None = None) -> prompt_tables.PromptList:
    """Read the prompts in a value, or in the file at a `Path`. A string is always a prompt."""
    if isinstance(given, prompt_tables.PromptList):
        return given
    if isinstance(given, os.PathLike):
        return read_prompt_table(given, column)
    if isinstance(given, str) and is_prompt_file(given):
        raise InvalidInput(
            f"{validation.quoted(given)} names a file. Pass it as a Path to capture the prompts "
            "in it, or in a list to capture the name itself."
        )
    return prompt_tables.from_value(given, column)


def read_prompts(file: str | os.PathLike[str]) -> list[str]:
    """Read a file of prompts that are all plain text."""
    found = read_prompt_table(file).prompts
    texts = [prompt for prompt in found if isinstance(prompt, str)]
    if len(texts) < len(found):
        raise InvalidInput(f"{os.fspath(file)} holds chat messages. Give each prompt as text.")
    return texts
