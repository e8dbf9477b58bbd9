"""Step 2 of an ingest: turn files into drafts of States. No lock is held, and nothing is written.

Transcripts and alias files hold no tensors, so they pass through this step as they are.
"""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import IO, NamedTuple

from manifold import limits, validation
from manifold.codecs import activation_names, array_formats, arrays, chat, sigcap
from manifold.codecs.arrays import ArrayFile
from manifold.errors import InvalidInput, ManifoldError, TooLarge
from manifold.ingest.array_drafts import FileInfo, FileLabels, make_drafts
from manifold.ingest.array_layout import ArrayLayout, resolve_layouts, stated_model
from manifold.ingest.layer_numbering import ENDS_AFTER_THE_NORM
from manifold.ingest.sources import Skip, SourceFile, add_notice, vanished
from manifold.schemas import hashing
from manifold.schemas.exports import ExportedLineage
from manifold.schemas.ingest import (
    ARRAY_OPTIONS,
    IngestOptions,
    IngestReport,
    Notice,
    UnclearOption,
)
from manifold.schemas.states import StateDraft
from manifold.storage import Storage

READING_HASH_DIGITS = 8

_PART_BYTES = 16 * 2**20
_DRAFT_OVERHEAD_BYTES = 2**11
_NOTES_LENGTH = 2**11
_FOLDERS_KEPT = 2


class ArrayReading(NamedTuple):
    """A file of arrays as read under one set of options. Others would give other States."""

    id: str
    """The start of the file's hash, a dash, and a hash of the options."""
    content_hash: str
    keys: frozenset[str]
    """The arrays that became States."""
    left_out: tuple[str, ...]
    """A description of each label or note that is not kept."""


@dataclass(frozen=True, slots=True)
class DecodedFile:
    """The drafts from one file, or from one part of a large file."""

    path: str
    size: int
    drafts: list[StateDraft]
    names_its_model: bool
    lineage: ExportedLineage | None = field(default=None, kw_only=True)
    reading: ArrayReading | None = field(default=None, kw_only=True)

    def drafts_for_model(self, model: str) -> list[StateDraft]:
        """Return the drafts as they would be under another name for their model."""
        return [with_model(draft, model) for draft in self.drafts]


def with_model(draft: StateDraft, model: str) -> StateDraft:
    """Copy a draft under another name for its model, which gives it another id."""
    return replace(draft, payload=replace(draft.payload, source_model=model))


def decode_files(
    files: Iterable[SourceFile], options: IngestOptions, report: IngestReport
) -> Iterator[DecodedFile | SourceFile]:
    """Decode deposits and small files of arrays, and yield other files as they are.

    It needs no store, so a Ray worker can run it. A bad file goes into the report.
    """
    for source in files:
        try:
            if source.kind == "deposit":
                yield decode_deposit(source, options, report)
            elif source.kind == "arrays":
                yield decode_arrays(source, options) or source
            else:
                yield source
        except (Skip, ManifoldError) as problem:
            add_notice(report, source.path, problem)


def decode_deposit(source: SourceFile, options: IngestOptions, report: IngestReport) -> DecodedFile:
    """Decode a sigcap deposit into a draft for each layer."""
    deposit = sigcap.decode(source.data)
    if not deposit.has_states:
        tier = deposit.metadata.get("tier", "unknown")
        raise Skip("no_residual", f"Its tier, {tier!r}, records no residual, so it holds no State.")
    model = deposit.model or options.model or options.as_model
    if model is None:
        raise InvalidInput("It does not say which model it is from. Give --model.")
    if options.layer is not None and options.numbering not in (None, "block"):
        raise InvalidInput("A deposit's --layer is in Manifold's numbers. Leave out --numbering.")
    name = source.file_name or None  # An engine in this process writes no file.
    drafts = sigcap.drafts(deposit, model=model, layer=options.layer, source=name)
    lineage = sigcap.exported_lineage(deposit)
    if others := deposit.other_signals:
        reason = f"These signals are not kept: {validation.quoted(others)}. Keep the file for them."
        report.warnings.append(Notice(path=source.path, code="left_out", reason=reason))
    return DecodedFile(source.path, len(source.data), drafts, bool(deposit.model), lineage=lineage)


def decode_arrays(
    source: SourceFile, options: IngestOptions, storage: Storage | None = None
) -> DecodedFile | None:
    """Decode a small file of arrays whole, so that it can share a commit with other files.

    Returns None if the file is large, or if it needs its model's declared block count and there
    is no `storage` to ask.
    """
    counts_blocks = options.numbering in ENDS_AFTER_THE_NORM or "layer" in str(options.axes)
    if storage is None and options.blocks is None and counts_blocks:
        return None
    with suppress(_NeedsStore), open_arrays(source, options, storage) as decoder:
        if decoder.size <= _PART_BYTES and not _mixes_models(decoder.contents):
            (whole,) = decoder.parts(2 * decoder.size)
            return whole
    return None


class _NeedsStore(Exception):
    """Only the model's declaration could say which layer is its last."""


@dataclass(frozen=True)
class ArrayDecoder:
    """An open file of arrays whose layout is settled. Its values are read by `parts`."""

    source: SourceFile
    stream: IO[bytes]
    stamp: object
    """Its size and time when it was opened."""
    contents: ArrayFile
    layouts: list[ArrayLayout]
    model: str
    names_its_model: bool
    options: IngestOptions

    @property
    def size(self) -> int:
        """Roughly how many bytes its drafts take in memory."""
        return sum(each.size + each.states * _DRAFT_OVERHEAD_BYTES for each in self.layouts)

    def parts(self, part_bytes: int | None = None) -> Iterator[DecodedFile]:
        """Yield the file's drafts in parts of about this size, each of one model.

        Each call reads the values anew.
        """
        part_bytes = part_bytes or _PART_BYTES
        part: dict[str, StateDraft] = {}  # A file may hold the same reply twice.
        size, model = 0, self.model
        decoded = partial(DecodedFile, self.source.path, reading=self._reading())
        with arrays.parse_errors(self.contents.format):
            for draft in make_drafts(self.layouts, self._info):
                if part and (size > part_bytes or draft.payload.source_model != model):
                    yield decoded(size, [*part.values()], self.names_its_model)
                    part, size = {}, 0
                part[draft.id], model = draft, draft.payload.source_model
                size += draft.payload.tensor.nbytes + _DRAFT_OVERHEAD_BYTES
        if _stamp(self.stream) != self.stamp:
            raise InvalidInput("It changed while it was read. Ingest it once it is written.")
        if not part:
            raise InvalidInput("Its mask leaves nothing. Give another with --mask, or say none.")
        yield decoded(size, [*part.values()], self.names_its_model)

    @cached_property
    def _info(self) -> FileInfo:
        self.stream.seek(0)
        content_hash = hashing.stream_hash(iter(partial(self.stream.read, 2**20), b""))
        options = self.options.model_dump_json(include={"layer", *ARRAY_OPTIONS} - {"key"})
        options_hash = hashing.content_hash((options + self.model).encode())[:6]
        notes = _kept_notes(self.contents.notes) | {"file_format": self.contents.format}
        notes["reading"] = f"{content_hash[:READING_HASH_DIGITS]}-{options_hash}"
        notes |= {"folder": folder} if (folder := _folder(self.source)) else {}
        with arrays.parse_errors(self.contents.format):
            labels = FileLabels(self.contents, self.layouts)
        return FileInfo(content_hash, self.model, self.source.file_name, notes, labels)

    def _reading(self) -> ArrayReading:
        info = self._info
        dropped = [
            f"{validation.quoted(key)} (past {_NOTES_LENGTH:,} characters)"
            for key in self.contents.notes
            if f"file.{chat.escape_surrogates(key)}" not in info.notes
        ]
        keys = frozenset(layout.array.key for layout in self.layouts)
        left_out = (*info.labels.left_out, *dropped)
        return ArrayReading(info.notes["reading"], info.content_hash, keys, left_out)


@contextmanager
def open_arrays(
    source: SourceFile, options: IngestOptions, storage: Storage | None
) -> Iterator[ArrayDecoder]:
    """Open a file of arrays and settle its layout.

    A file that cannot be made sense of is skipped as `unexplained`, unless the user named it or
    gave an option for it.
    """
    with _open_stream(source) as stream:
        try:
            file = _make_decoder(source, stream, options, storage)
        except ManifoldError as problem:
            # A folder of captures may hold anything, and what nobody asked for is no failure.
            is_unclear = isinstance(problem, UnclearOption)
            relevant = [*ARRAY_OPTIONS] if is_unclear else [*ARRAY_OPTIONS, "model", "layer"]
            if source.by_name or any(getattr(options, name) is not None for name in relevant):
                raise
            raise Skip("unexplained", str(problem)) from None
        yield file


def _open_stream(source: SourceFile) -> IO[bytes]:
    try:
        return io.BytesIO(source.data) if source.file is None else Path(source.file).open("rb")
    except FileNotFoundError:
        raise vanished() from None
    except OSError as error:
        raise InvalidInput(f"It cannot be read ({error.strerror}). Check the file.") from None


def _make_decoder(
    source: SourceFile,
    stream: IO[bytes],
    options: IngestOptions,
    storage: Storage | None,
) -> ArrayDecoder:
    stamp, format = _stamp(stream), array_formats.detect(stream.read(array_formats.HEAD_BYTES))
    if format is None:
        raise InvalidInput("It changed while it was read. Ingest it once it is written.")
    with arrays.parse_errors(format.name):
        contents = activation_names.annotate(format.open(stream), options.key)
        stated = stated_model(contents)
    is_normed = options.site == "final_norm" or any(
        map(activation_names.is_last_hidden_state, contents.arrays)
    )
    if storage is None and options.blocks is None and is_normed:
        raise _NeedsStore
    model = stated or options.model or options.as_model
    if _mixes_models(contents):
        if options.as_model:
            raise InvalidInput("It holds several models, which --as-model would merge. Drop that.")
        contents.arrays.sort(key=lambda array: array.model or "")
    elif storage and model and (declared := _declared_blocks(storage, options.as_model or model)):
        if options.blocks not in (None, declared):
            raise InvalidInput(f"Its model is declared with {declared} blocks. Drop --blocks.")
        options = options.model_copy(update={"blocks": declared})
    with arrays.parse_errors(format.name):
        layouts = resolve_layouts(contents, options, source.path)
    _require_within_limits(layouts, is_on_disk=bool(source.file), is_export=contents.is_export)
    arrays.require_no_bomb(sum(layout.size for layout in layouts), arrays.size_of(stream))
    assert model is not None, "resolve_layouts asks for one"
    return ArrayDecoder(
        source, stream, stamp, contents, layouts, model, stated is not None, options
    )


def _mixes_models(contents: ArrayFile) -> bool:
    return contents.is_export and len({array.model for array in contents.arrays}) > 1


def _require_within_limits(
    layouts: list[ArrayLayout], *, is_on_disk: bool, is_export: bool
) -> None:
    """Refuse what would take too much memory. Any export is within the limits for a disk."""
    if not is_on_disk:
        cure = "Ingest it from the store's own disk, or split it."
        if (states := sum(layout.states for layout in layouts)) > limits.UPLOADED_STATES:
            raise TooLarge(
                f"It would make {states:,} States; the limit is {limits.UPLOADED_STATES:,}. {cure}"
            )
        if (rows := max(layout.rows for layout in layouts)) > limits.ROWS:
            raise TooLarge(f"It has a trace of {rows:,} rows; the limit is {limits.ROWS:,}. {cure}")
    if not (is_on_disk and is_export):
        for layout in layouts:
            if layout.size // layout.states > limits.FILE_BYTES:
                raise TooLarge(
                    f"A trace of {layout.rows:,} rows is over the {limits.FILE_BYTES:,} bytes of "
                    "one State. Check --axes, or split it."
                )


def _declared_blocks(storage: Storage, model: str) -> int | None:
    with storage.read():
        row = storage.models.find(storage.models.canonical_name(model))
    return row.blocks if row else None


def _folder(source: SourceFile) -> str:
    """Return the last folders of a path: enough to tell pos/acts.npy from neg/acts.npy.

    No more of the user's disk is recorded.
    """
    path = os.path.abspath(source.file) if source.file else source.path  # noqa: PTH100 - keeps links
    folders = [name for name in path.replace("\\", "/").split("/")[:-1] if name.strip(".")]
    return chat.escape_surrogates("/".join(folders[-_FOLDERS_KEPT:]))


def _stamp(stream: IO[bytes]) -> object:
    if isinstance(stream, io.BytesIO):
        return None
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns


def _kept_notes(notes: dict[str, str]) -> dict[str, str]:
    """Keep the shortest notes that fit the limit, since each State gets its own copy."""
    pairs = sorted(notes.items(), key=lambda pair: len(pair[0]) + len(pair[1]))
    lengths = accumulate(len(key) + len(text) + 8 for key, text in pairs)
    return {
        f"file.{chat.escape_surrogates(key)}": chat.escape_surrogates(text)
        for (key, text), length in zip(pairs, lengths, strict=True)
        if length <= _NOTES_LENGTH
    }
