"""An ingest from start to end. One bad file never stops it, and each commit stands alone."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext

from manifold.ingest import aliases, deposits, transcripts
from manifold.ingest.deposits import Decoded
from manifold.ingest.inputs import Inputs, Progress
from manifold.ingest.sources import Paths, Skip, Source, note
from manifold.schemas.errors import Conflict, InvalidInput
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.storage import Storage
from manifold.storage.outlines import Holders

_FILES_PER_COMMIT = 1024
_BYTES_PER_COMMIT = 64 * 2**20


def ingest_paths(
    storage: Storage,
    inputs: Inputs,
    paths: Paths,
    options: IngestOptions,
    ray: str | None,
    progress: Progress | None,
) -> IngestReport:
    if ray is not None:
        from manifold.ingest import cluster

        return cluster.ingest(storage, ray, inputs, paths, options, progress)
    report = IngestReport()
    return ingest(storage, inputs.read_paths(paths, report, progress), options, report)


def ingest(
    storage: Storage, files: Iterable[Source], options: IngestOptions, report: IngestReport
) -> IngestReport:
    return store(storage, decode_all(files, options, report), options, report)


def decode_all(
    files: Iterable[Source], options: IngestOptions, report: IngestReport
) -> Iterator[Decoded | Source]:
    """Deposits decoded, and other files as they are."""
    for source in files:
        try:
            yield deposits.decode(source, options) if source.kind == "deposit" else source
        except (Skip, InvalidInput) as problem:
            note(report, source.path, problem)


def store(
    storage: Storage,
    files: Iterable[Decoded | Source],
    options: IngestOptions,
    report: IngestReport,
    holders: Holders | None = None,
) -> IngestReport:
    """With `holders`, the drafts are outlines, and all the commits become one."""
    with (
        storage.rehearsal() if options.dry_run else nullcontext(storage) as target,
        target.write_through(holders) if holders else nullcontext(),
    ):
        texts: list[Source] = []
        for batch in _deposit_batches(files, texts):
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
    files: Iterable[Decoded | Source], texts: list[Source]
) -> Iterator[list[Decoded]]:
    """Deposits, a commit's worth at a time. Other files are put aside in `texts`."""
    batch, size = [], 0
    for file in files:
        if isinstance(file, Source):
            texts.append(file)
            continue
        batch.append(file)
        size += file.size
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
