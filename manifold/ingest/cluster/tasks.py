"""What runs on the workers. Any of it may run twice, and none of it opens the catalog."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from manifold.errors import ManifoldError, Unavailable
from manifold.ingest import deposits, pipeline
from manifold.ingest.deposits import DecodedFile
from manifold.ingest.find import FileFinder
from manifold.ingest.sources import FoundFile, SourceFile
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.storage.remote_drafts import Destination, NumberedDrafts, RemoteDraft

Held = Mapping[str, bytes]
"""Tensors by their hashes. They stay in Ray's object store from `decode` to `write`."""

Outcome = DecodedFile | SourceFile | IngestReport


@dataclass(frozen=True, slots=True)
class Job:
    options: IngestOptions
    endpoint_url: str | None
    folder: str | None
    """The driver's working folder, if a path is relative to it."""
    mark: Path
    """A file that the driver has put in the store, which no other folder of that name has."""


def obstacle(job: Job, paths: Sequence[str], keys: Mapping[str, str]) -> str | list[str]:
    """Why this node cannot do the job, or else which of these paths it lacks."""
    if problem := _store_problem(job):
        return problem
    for bucket, key in keys.items():
        try:
            next(FileFinder(job.endpoint_url).objects.bucket(bucket).list(key), None)
        except ManifoldError as error:
            return f"cannot read the bucket with its own AWS settings. {error}"
    return [path for path in paths if not os.path.lexists(path)]


def decode(job: Job, holder: int, files: list[FoundFile]) -> tuple[list[Outcome], Held]:
    """What became of these files, in order, with outlines for drafts; and the tensors apart."""
    _require_store(job)
    outcomes: list[Outcome] = []
    held: dict[str, bytes] = {}
    with chdir(job.folder) if job.folder else nullcontext():
        for outcome in _outcomes(job, files):
            if isinstance(outcome, DecodedFile):
                outlines = [RemoteDraft.of(draft, holder) for draft in outcome.drafts]
                for outline, draft in zip(outlines, outcome.drafts, strict=True):
                    held[outline.hash] = draft.payload.tensor.tobytes()
                outcome = replace(outcome, drafts=[*outlines])
            outcomes.append(outcome)
    return outcomes, held


def ids_under(held: Held, outlines: Sequence[RemoteDraft], word: str) -> dict[str, str]:
    """The id that each would have had with this word for its model."""
    return {o.id: deposits.under(o.with_tensor(_tensor(held, o)), word).id for o in outlines}


def write(job: Job, held: Held, destination: Destination, placed: NumberedDrafts) -> list[object]:
    from manifold.storage import remote_drafts

    _require_store(job)
    return remote_drafts.write_fragments(
        destination, [(seq, o.with_tensor(_tensor(held, o))) for seq, o in placed]
    )


def _outcomes(job: Job, files: list[FoundFile]) -> Iterator[Outcome]:
    """Notices keep their place among the files, so that the report reads as a local one does."""
    report = IngestReport()
    read = FileFinder(job.endpoint_url).read(files, report)
    for file in pipeline.decode_all(read, job.options, report):
        if report.skipped or report.failed:
            yield report.model_copy()
            report.skipped, report.failed = [], []
        yield file
    yield report


def _tensor(held: Held, outline: RemoteDraft) -> bytes:
    if outline.hash not in held:
        raise Unavailable(
            f"A worker was lost, and {outline.source} could not be read again as it was. Nothing "
            "was stored. Ingest again."
        )
    return held[outline.hash]


def _store_problem(job: Job) -> str | None:
    root = job.mark.parents[1]
    if job.options.dry_run or (job.mark.exists() and os.access(root, os.W_OK)):
        return None
    return f"cannot write to the store at {root}. Mount that folder there, under the same path."


def _require_store(job: Job) -> None:
    """A node may have joined since the driver checked them.

    This also ends the tasks of an ingest that has failed, since its mark is gone. `ray.cancel`
    would too, but it can abort the driver when it meets a task that is just finishing.
    """
    if problem := _store_problem(job):
        raise Unavailable(f"A Ray worker {problem}")
