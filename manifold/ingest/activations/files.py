"""From a file of activations to the store. It is taken whole or not at all, however large."""

import io
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO

from manifold import limits, validation
from manifold.codecs import array_formats, arrays, chat, hugging_face, transformer_lens
from manifold.codecs.arrays import ArrayFile
from manifold.errors import InvalidInput, ManifoldError, TooLarge, error_class
from manifold.ingest import aliases, deposits, readings
from manifold.ingest.activations import cutting, layers, plans, questions
from manifold.ingest.activations.labels import Labels
from manifold.ingest.deposits import DecodedFile
from manifold.ingest.sources import Skip, SourceFile, vanished
from manifold.schemas import hashing
from manifold.schemas.ingest import ARRAY_OPTIONS, IngestOptions, IngestReport
from manifold.schemas.states import StateDraft
from manifold.storage import Storage

_PART_BYTES = 16 * 2**20
_BYTES_BESIDE_A_TENSOR = 2**11
_NOTES_LENGTH = 2**11
_FOLDERS_KEPT = 2


class _NeedsTheStore(Exception):
    """Only a model's declaration could say which layer is its last."""


def decode(
    source: SourceFile, options: IngestOptions, storage: Storage | None = None
) -> DecodedFile | SourceFile:
    """A small file joins the deposits' commit. It comes back if it is large, or needs the store."""
    counts_blocks = options.numbering in layers.ENDS_AFTER_THE_NORM or "layer" in str(options.axes)
    if storage is None and options.blocks is None and counts_blocks:
        return source
    with suppress(_NeedsTheStore), _opened(source, options, storage) as file:
        if file.size <= _PART_BYTES:
            (whole,) = file.parts(file.provenance(), 2 * file.size)
            return whole
    return source


def store(
    storage: Storage, source: SourceFile, options: IngestOptions, report: IngestReport
) -> None:
    """Every value is checked before the lock is taken, and then the parts share one commit."""
    outcome = IngestReport()
    with _opened(source, options, storage) as file:
        provenance = file.provenance()
        deque(file.parts(provenance, _PART_BYTES), maxlen=0)
        with storage.write():
            for part in file.parts(provenance, _PART_BYTES):
                deposits.store(storage, [part], options, outcome)
                for failure in outcome.failed:
                    raise error_class(failure.code)(failure.reason)
            aliases.apply_waiting(storage, report)
    skips = {notice.code: notice for notice in outcome.skipped}
    if outcome.added or len(skips) > 1:
        skips.pop("present", None)
    outcome.skipped = list(skips.values())
    report.extend(outcome)


def _declared_blocks(storage: Storage, model: str) -> int | None:
    with storage.read():
        row = storage.models.find(storage.models.canonical_name(model))
    return row.blocks if row else None


@dataclass(frozen=True, slots=True)
class _File:
    source: SourceFile
    stream: IO[bytes]
    stamp: object
    contents: ArrayFile
    cuts: list[plans.ArrayLayout]
    model: str
    names_its_model: bool
    options: IngestOptions

    @property
    def size(self) -> int:
        """Roughly what its drafts take in memory."""
        return sum(cut.size + cut.states * _BYTES_BESIDE_A_TENSOR for cut in self.cuts)

    def provenance(self) -> cutting.Provenance:
        self.stream.seek(0)
        content = hashing.stream_hash(iter(partial(self.stream.read, 2**20), b""))
        notes = _kept_notes(self.contents.notes) | {"file_format": self.contents.format}
        told = (
            self.options.model_dump_json(include={"layer", *ARRAY_OPTIONS} - {"key"}) + self.model
        )
        how = hashing.content_hash(told.encode())[:6]
        notes["reading"] = f"{content[: readings.CONTENT_DIGITS]}-{how}"
        notes |= {"folder": folder} if (folder := _folder(self.source)) else {}
        with arrays.parse_errors(self.contents.format):
            labels = Labels(self.contents, self.cuts)
        return cutting.Provenance(content, self.model, self.source.file_name, notes, labels)

    def _reading(self, file: cutting.Provenance) -> readings.Reading:
        dropped = [
            k for k in self.contents.notes if f"file.{chat.escape_surrogates(k)}" not in file.notes
        ]
        notes = [f"{validation.quoted(key)} (past {_NOTES_LENGTH:,} characters)" for key in dropped]
        keys = frozenset(cut.array.key for cut in self.cuts)
        left_out = (*file.labels.left_out, *notes)
        return readings.Reading(file.notes["reading"], file.content, keys, left_out)

    def parts(self, provenance: cutting.Provenance, most: int) -> Iterator[DecodedFile]:
        part: dict[str, StateDraft] = {}  # A file may hold the same reply twice.
        size = count = 0
        decoded = partial(DecodedFile, self.source.path, reading=self._reading(provenance))
        with arrays.parse_errors(self.contents.format):
            for count, draft in enumerate(cutting.drafts(self.cuts, provenance), 1):  # noqa: B007
                if size > most:
                    yield decoded(size, [*part.values()], self.names_its_model)
                    part, size = {}, 0
                part[draft.id] = draft
                size += draft.payload.tensor.nbytes + _BYTES_BESIDE_A_TENSOR
        if _stamp(self.stream) != self.stamp:
            raise InvalidInput("It changed while it was read. Ingest it once it is written.")
        if not count:
            raise InvalidInput("Its mask leaves nothing. Give another with --mask, or say none.")
        yield decoded(size, [*part.values()], self.names_its_model)


@contextmanager
def _opened(source: SourceFile, options: IngestOptions, storage: Storage | None) -> Iterator[_File]:
    with _stream(source) as stream:
        try:
            file = _planned(source, stream, options, storage)
        except ManifoldError as problem:
            # A folder of captures may hold anything, and what nobody asked for is no failure.
            is_unclear = isinstance(problem, questions.UnclearOption)
            told = [*ARRAY_OPTIONS] if is_unclear else [*ARRAY_OPTIONS, "model", "layer"]
            if source.by_name or any(getattr(options, name) is not None for name in told):
                raise
            raise Skip("unexplained", str(problem)) from None
        yield file


def _stream(source: SourceFile) -> IO[bytes]:
    try:
        return io.BytesIO(source.data) if source.file is None else Path(source.file).open("rb")
    except FileNotFoundError:
        raise vanished() from None
    except OSError as error:
        raise InvalidInput(f"It cannot be read ({error.strerror}). Check the file.") from None


def _planned(
    source: SourceFile,
    stream: IO[bytes],
    options: IngestOptions,
    storage: Storage | None,
) -> _File:
    stamp, format = _stamp(stream), array_formats.detect(stream.read(array_formats.HEAD_BYTES))
    if format is None:
        raise InvalidInput("It changed while it was read. Ingest it once it is written.")
    with arrays.parse_errors(format.name):
        contents = transformer_lens.interpreted(format.open(stream), options.key)
        contents = hugging_face.interpreted(contents)
        stated = plans.stated_model(contents)
    is_normed = options.site == "final_norm" or any(
        map(hugging_face.is_last_state, contents.arrays)
    )
    if storage is None and options.blocks is None and is_normed:
        raise _NeedsTheStore
    model = stated or options.model or options.as_model
    if storage and model and (declared := _declared_blocks(storage, options.as_model or model)):
        if options.blocks not in (None, declared):
            raise InvalidInput(f"Its model is declared with {declared} blocks. Drop --blocks.")
        options = options.model_copy(update={"blocks": declared})
    with arrays.parse_errors(format.name):
        cuts = questions.settled(partial(plans.cuts, contents), options, contents, source.path)
    most = limits.UPLOADED_STATES if source.file is None else limits.ROWS
    if (states := sum(cut.states for cut in cuts)) > most:
        raise TooLarge(f"It would make {states:,} States; the limit is {most:,}. Split it.")
    arrays.require_no_bomb(sum(cut.size for cut in cuts), arrays.size_of(stream))
    assert model is not None, "the plan asks for one"
    return _File(source, stream, stamp, contents, cuts, model, stated is not None, options)


def _folder(source: SourceFile) -> str:
    """Enough to tell pos/acts.npy from neg/acts.npy, and no more of the user's disk."""
    path = os.path.abspath(source.file) if source.file else source.path  # noqa: PTH100 - keeps links
    folders = [name for name in path.replace("\\", "/").split("/")[:-1] if name.strip(".")]
    return chat.escape_surrogates("/".join(folders[-_FOLDERS_KEPT:]))


def _stamp(stream: IO[bytes]) -> object:
    if isinstance(stream, io.BytesIO):
        return None
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns


def _kept_notes(notes: dict[str, str]) -> dict[str, str]:
    """Each State has its own copy, so only the shortest are kept."""
    pairs = sorted(notes.items(), key=lambda pair: len(pair[0]) + len(pair[1]))
    lengths = accumulate(len(key) + len(text) + 8 for key, text in pairs)
    return {
        f"file.{chat.escape_surrogates(key)}": chat.escape_surrogates(text)
        for (key, text), length in zip(pairs, lengths, strict=True)
        if length <= _NOTES_LENGTH
    }
