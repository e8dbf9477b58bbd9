"""An ingest from start to end. One bad file never stops it, and each commit stands alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext

from manifold.errors import Conflict, Damaged, InvalidInput, ManifoldError
from manifold.ingest import activations, aliases, deposits, transcripts
from manifold.ingest.deposits import DecodedFile
from manifold.ingest.find import FileFinder, Progress
from manifold.ingest.sources import Paths, Skip, SourceFile, add_notice
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.storage import Storage
from manifold.storage.remote_drafts import FragmentWriter

_FILES_PER_COMMIT = 1024
_BYTES_PER_COMMIT = 64 * 2**20
_DECODERS: dict[str, Callable[[SourceFile, IngestOptions], DecodedFile | SourceFile]] = {
    "deposit": deposits.decode,
    "arrays": activations.decode,
}


def ingest_paths(
    storage: Storage,
    inputs: FileFinder,
    paths: Paths,
    options: IngestOptions,
    ray: str | None,
    progress: Progress | None,
) -> IngestReport:
    if ray is not None:
        from manifold.ingest import cluster

        return cluster.ingest(storage, ray, inputs, paths, options, progress)
    report = IngestReport()
    return ingest(storage, inputs.find_and_read(paths, report, progress), options, report)


def ingest(
    storage: Storage, files: Iterable[SourceFile], options: IngestOptions, report: IngestReport
) -> IngestReport:
    return store(storage, decode_all(files, options, report), options, report)


def decode_all(
    files: Iterable[SourceFile], options: IngestOptions, report: IngestReport
) -> Iterator[DecodedFile | SourceFile]:
    """Deposits and small files of arrays decoded, and other files as they are."""
    for source in files:
        try:
            decode = _DECODERS.get(source.kind)
            yield decode(source, options) if decode else source
        except (Skip, ManifoldError) as problem:
            add_notice(report, source.path, problem)


def store(
    storage: Storage,
    files: Iterable[DecodedFile | SourceFile],
    options: IngestOptions,
    report: IngestReport,
    holders: FragmentWriter | None = None,
) -> IngestReport:
    """With `holders`, the drafts are outlines, and all the commits become one."""
    with storage.dry_run() if options.dry_run else nullcontext(storage) as target:
        if not holders:
            files = _with_arrays(target, files, options, report)
        with target.write_remote(holders) if holders else nullcontext():
            others = _store_batches(target, files, options, report)
            texts = [source for source in others if source.kind != "arrays"]
            # Any order gives the same store, but this one has nothing wait that need not.
            for source in sorted(texts, key=lambda source: source.kind):
                with target.write():
                    _store_text(target, source, options, report)
        # Holders have no part in the arrays that they left for this process to read.
        left = [source for source in others if source.kind == "arrays"]
        _store_batches(target, _with_arrays(target, left, options, report), options, report)
    if report.turns and not options.dry_run:
        from manifold.propositions import indexing

        indexing.try_index_pending(storage)
    return report


def _store_batches(
    storage: Storage,
    files: Iterable[DecodedFile | SourceFile],
    options: IngestOptions,
    report: IngestReport,
) -> list[SourceFile]:
    """Store what is decoded, and return the rest."""
    others: list[SourceFile] = []
    for batch in _deposit_batches(files, others):
        with storage.write():
            deposits.store(storage, batch, options, report)
            aliases.apply_waiting(storage, report)
    return others


def _deposit_batches(
    files: Iterable[DecodedFile | SourceFile], others: list[SourceFile]
) -> Iterator[list[DecodedFile]]:
    """Deposits, a commit's worth at a time. Other files are put aside in `others`."""
    batch, size = [], 0
    for file in files:
        if isinstance(file, SourceFile):
            others.append(file)
            continue
        batch.append(file)
        size += file.size
        if len(batch) >= _FILES_PER_COMMIT or size >= _BYTES_PER_COMMIT:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _with_arrays(
    storage: Storage,
    files: Iterable[DecodedFile | SourceFile],
    options: IngestOptions,
    report: IngestReport,
) -> Iterator[DecodedFile | SourceFile]:
    """Files of arrays decoded with what the store knows; large ones are stored as they come."""
    for file in files:
        if isinstance(file, DecodedFile) or file.kind != "arrays":
            yield file
            continue
        try:
            if isinstance(decoded := activations.decode(file, options, storage), DecodedFile):
                yield decoded
            else:
                activations.store(storage, file, options, report)
        except Damaged:
            raise
        except (Skip, ManifoldError) as problem:
            add_notice(report, file.path, problem)


def _store_text(
    storage: Storage, source: SourceFile, options: IngestOptions, report: IngestReport
) -> None:
    try:
        if source.kind == "aliases":
            aliases.store(storage, source, report, restore=options.restore)
        else:
            transcripts.store(storage, source, options, report)
    except (Skip, Conflict, InvalidInput) as problem:
        add_notice(report, source.path, problem)
