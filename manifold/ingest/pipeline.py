"""An ingest from start to end: find, decode, check, write.

One bad file never stops it, and each commit stands alone, so an interrupted ingest can be repeated.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

from manifold.errors import Damaged, ManifoldError, error_class
from manifold.ingest import aliases, check, decode, ray_cluster, write
from manifold.ingest.decode import DecodedFile
from manifold.ingest.find import FileFinder, Progress, with_progress
from manifold.ingest.sources import Paths, Skip, SourceFile, add_notice
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.storage import Storage, pending_scrubs
from manifold.storage.remote_drafts import FragmentWriter

_FILES_PER_COMMIT = 2048  # A commit's syncs take as long as decoding hundreds of deposits.
_BYTES_PER_COMMIT = 64 * 2**20

_Files = Iterable[DecodedFile | SourceFile]


def ingest_paths(
    storage: Storage,
    finder: FileFinder,
    paths: Paths,
    options: IngestOptions,
    ray: str | None,
    progress: Progress | None,
) -> IngestReport:
    """Ingest everything under these paths and URLs, on the Ray cluster at `ray` if one is given.

    The steps are generators, so only one commit's worth of tensors is in memory at a time.
    """
    if ray is not None:
        return _ingest_on_cluster(storage, finder, paths, options, ray, progress)
    report = IngestReport()
    found = finder.find(paths, report)
    sources = finder.read(with_progress(found, progress), report)
    decoded = decode.decode_files(sources, options, report)
    _check_and_write(storage, decoded, options, report)
    return report


def ingest(
    storage: Storage, sources: Iterable[SourceFile], options: IngestOptions, report: IngestReport
) -> IngestReport:
    """Ingest files that are already at hand, such as an upload's, and return `report` updated."""
    _check_and_write(storage, decode.decode_files(sources, options, report), options, report)
    return report


def _ingest_on_cluster(
    storage: Storage,
    finder: FileFinder,
    paths: Paths,
    options: IngestOptions,
    address: str,
    progress: Progress | None,
) -> IngestReport:
    report = IngestReport()
    with ray_cluster.start_job(address, storage.root, options) as job:
        found = finder.find(paths, report)
        decoded = job.decode(finder, found, report, progress)
        if found:
            _check_and_write(storage, decoded, options, report, job.write_fragments)
    return report


def _check_and_write(
    storage: Storage,
    files: _Files,
    options: IngestOptions,
    report: IngestReport,
    workers: FragmentWriter | None = None,
) -> None:
    """Store the decoded files in batches, and then the alias files and transcripts.

    With `workers`, the tensors are on a cluster, which writes them, and the commits become one.
    """
    with storage.dry_run() if options.dry_run else nullcontext(storage) as target:
        if not workers:
            files = _finish_arrays(target, files, options, report)
        with target.write_remote(workers) if workers else nullcontext():
            others = _commit_batches(target, files, options, report)
            texts = [source for source in others if source.kind != "arrays"]
            # Any order gives the same store, but with aliases first no branch waits for a name.
            for source in sorted(texts, key=lambda source: source.kind):
                with target.write():
                    write.write_text_file(target, source, options, report)
        # The arrays that the workers could not decode are read and written by this process.
        left = [source for source in others if source.kind == "arrays"]
        _commit_batches(target, _finish_arrays(target, left, options, report), options, report)
    if texts and not options.dry_run:  # A transcript can show that a trace holds erased words.
        pending_scrubs.scrub_marked(storage)
    if report.turns and not options.dry_run:
        from manifold.propositions import stored

        stored.try_index_pending(storage)


def _commit_batches(
    storage: Storage, files: _Files, options: IngestOptions, report: IngestReport
) -> list[SourceFile]:
    """Check and write the decoded files, a batch to a commit. Returns the other files."""
    others: list[SourceFile] = []
    for batch in _batches(files, others):
        with storage.write():
            checked = check.check_batch(storage, batch, options, report)
            write.write_batch(storage, checked, options, report)
            aliases.apply_waiting(storage, report)
    return others


def _batches(files: _Files, others: list[SourceFile]) -> Iterator[list[DecodedFile]]:
    """Yield the decoded files, a commit's worth at a time, and append the rest to `others`."""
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


def _finish_arrays(
    storage: Storage, files: _Files, options: IngestOptions, report: IngestReport
) -> Iterator[DecodedFile | SourceFile]:
    """Decode the files of arrays that needed the store, and ingest the large ones as they come."""
    for file in files:
        if isinstance(file, DecodedFile) or file.kind != "arrays":
            yield file
            continue
        try:
            if decoded := decode.decode_arrays(file, options, storage):
                yield decoded
            else:
                _ingest_large_file(storage, file, options, report)
        except Damaged:
            raise
        except (Skip, ManifoldError) as problem:
            add_notice(report, file.path, problem)


def _ingest_large_file(
    storage: Storage, source: SourceFile, options: IngestOptions, report: IngestReport
) -> None:
    """Store a large file of arrays in parts that share one commit: all of it, or none."""
    outcome = IngestReport()
    with decode.open_arrays(source, options, storage) as decoder:
        deque(decoder.parts(), maxlen=0)  # A bad value is found before the lock is taken.
        with storage.write():
            for part in decoder.parts():
                checked = check.check_batch(storage, [part], options, outcome)
                write.write_batch(storage, checked, options, outcome)
                for failure in outcome.failed:
                    raise error_class(failure.code)(failure.reason)
            aliases.apply_waiting(storage, report)
    # The parts' notices become the file's, and it is `present` only if every part was.
    skips = {notice.code: notice for notice in outcome.skipped}
    if outcome.added or len(skips) > 1:
        skips.pop("present", None)
    outcome.skipped = list(skips.values())
    report.extend(outcome)
