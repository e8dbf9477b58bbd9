"""An ingest from start to end. One bad file never stops it, and each commit stands alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext

from manifold.ingest import aliases, deposits, sources, transcripts
from manifold.ingest.sources import Found, Paths, Skip, Source, note
from manifold.schemas.errors import Conflict, InvalidInput
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.storage import Storage

Progress = Callable[[int, int], None]
"""Told how many files are done, and how many there are."""

_FILES_PER_COMMIT = 1024
_BYTES_PER_COMMIT = 64 * 2**20


def read_paths(paths: Paths, report: IngestReport, progress: Progress | None) -> Iterator[Source]:
    return sources.read_all(_counting(sources.find(paths, report), progress), report)


def _counting(files: list[Found], progress: Progress | None) -> Iterator[Found]:
    for done, file in enumerate(files, 1):
        yield file
        if progress:
            progress(done, len(files))


def ingest(
    storage: Storage, files: Iterable[Source], options: IngestOptions, report: IngestReport
) -> IngestReport:
    with storage.rehearsal() if options.dry_run else nullcontext(storage) as target:
        texts: list[Source] = []
        for batch in _deposit_batches(files, texts, options, report):
            with target.write():
                deposits.store(target, batch, options, report)
                aliases.apply_waiting(target, report)
        # Any order gives the same store, but this one has nothing wait that need not.
        for source in sorted(texts, key=lambda source: source.kind):
            with target.write():
                _store_text(target, source, options, report)
    if report.turns and not options.dry_run:
        from manifold.propositions import indexing

        indexing.catch_up_quietly(storage)
    return report


def _deposit_batches(
    files: Iterable[Source], texts: list[Source], options: IngestOptions, report: IngestReport
) -> Iterator[list[deposits.Decoded]]:
    """Decoded deposits, a commit's worth at a time. Other files are put aside in `texts`."""
    batch, size = [], 0
    for source in files:
        if source.kind != "deposit":
            texts.append(source)
            continue
        try:
            batch.append(deposits.decode(source, options))
            size += len(source.data)
        except (Skip, InvalidInput) as problem:
            note(report, source.path, problem)
        if len(batch) >= _FILES_PER_COMMIT or size >= _BYTES_PER_COMMIT:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _store_text(
    storage: Storage, source: Source, options: IngestOptions, report: IngestReport
) -> None:
    try:
        if source.kind == "aliases":
            aliases.store(storage, source, report, restore=options.restore)
        else:
            transcripts.store(storage, source, options, report)
    except (Skip, Conflict, InvalidInput) as problem:
        note(report, source.path, problem)
