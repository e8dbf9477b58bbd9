"""The driver's side. It sees outlines and text, and never a tensor.

Workers decode while the store is free. Then the driver takes the write lock and puts the outlines
through the same steps as a local ingest, which gives each its seq. Workers write the rows that
were admitted, and the driver commits.
"""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from manifold.errors import Unavailable
from manifold.ingest import pipeline
from manifold.ingest.cluster import tasks
from manifold.ingest.cluster.connection import Cluster, connected
from manifold.ingest.cluster.tasks import Job, Outcome
from manifold.ingest.deposits import DecodedFile
from manifold.ingest.find import FileFinder, Progress
from manifold.ingest.sources import FoundFile, Paths, SourceFile
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.states import StateDraft
from manifold.storage import Storage, layout
from manifold.storage.remote_drafts import Destination, NumberedDrafts, RemoteDraft

# At a width of 5376, this many make a fragment that upkeep leaves alone.
_FILES_PER_TASK = 512
_BYTES_PER_TASK = 64 * 2**20
_FOLDERS_CHECKED = 1000


def ingest(
    storage: Storage,
    address: str,
    inputs: FileFinder,
    paths: Paths,
    options: IngestOptions,
    progress: Progress | None,
) -> IngestReport:
    report = IngestReport()
    with connected(address) as cluster, _marking(storage.root, options) as mark:
        found = inputs.find(paths, report)
        job = Job(options, _endpoint(inputs, found), _working_folder(found), mark)
        _require_access(cluster, job, found)
        outcomes, held = _decode(cluster, job, found, progress)
        if not outcomes:
            return report
        holders = partial(_write, cluster, job, held)
        return pipeline.store(storage, _replay(outcomes, report), options, report, holders)


def _decode(
    cluster: Cluster, job: Job, found: list[FoundFile], progress: Progress | None
) -> tuple[list[Outcome], list[Any]]:
    """Every outcome in order, and a reference to each task's tensors."""
    shares = list(_shares(found))
    started = [
        cluster.start(tasks.decode, job, holder, files, num_returns=2)
        for holder, files in enumerate(shares)
    ]
    outcomes: list[Outcome] = []
    done = 0
    for files, (light, held) in zip(shares, started, strict=True):
        outcomes += _with_help(cluster, held, cluster.result(light))
        done += len(files)
        if progress:
            progress(done, len(found))
    notices = (n for each in outcomes if isinstance(each, IngestReport) for n in each.skipped)
    _require_shared("A Ray worker", [n.path for n in notices if n.code == "vanished"])
    return outcomes, [held for _, held in started]


def _replay(outcomes: list[Outcome], report: IngestReport) -> Iterator[DecodedFile | SourceFile]:
    for outcome in outcomes:
        if isinstance(outcome, IngestReport):
            report.skipped += outcome.skipped
            report.failed += outcome.failed
        else:
            yield outcome


def _write(
    cluster: Cluster, job: Job, held: list[Any], destination: Destination, placed: NumberedDrafts
) -> list[object]:
    started = [
        cluster.start(tasks.write, job, held[holder], destination, list(share))
        for holder, share in groupby(placed, lambda each: each[1].holder)
    ]
    return [fragment for reference in started for fragment in cluster.result(reference)]


@dataclass(frozen=True, slots=True)
class _Unnamed(DecodedFile):
    """A file that names no model. Its ids under another word need its tensors, so a worker."""

    ids_under: Callable[[str], dict[str, str]]

    def under(self, word: str) -> list[StateDraft]:
        if word == self.drafts[0].payload.source_model:
            return self.drafts
        ids = self.ids_under(word)
        return [
            replace(o, payload=replace(o.payload, source_model=word), known_id=ids[o.id])
            for o in cast(list[RemoteDraft], self.drafts)
        ]


def _with_help(cluster: Cluster, held: Any, outcomes: list[Outcome]) -> Iterator[Outcome]:
    unnamed: list[StateDraft] = []
    ask = cache(lambda word: cluster.result(cluster.start(tasks.ids_under, held, unnamed, word)))
    for file in outcomes:
        if isinstance(file, DecodedFile) and not file.names_its_model:
            unnamed += file.drafts
            file = _Unnamed(file.path, file.size, file.drafts, False, ask, reading=file.reading)
        yield file


def _shares(found: list[FoundFile]) -> Iterator[list[FoundFile]]:
    share, size = [], 0
    for file in found:
        share.append(file)
        with suppress(OSError):  # Its worker will say what is wrong with it.
            size += file.remote.size if file.remote else Path(file.path).stat().st_size
        if len(share) >= _FILES_PER_TASK or size >= _BYTES_PER_TASK:
            yield share
            share, size = [], 0
    if share:
        yield share


@contextmanager
def _marking(root: Path, options: IngestOptions) -> Iterator[Path]:
    mark = root / layout.CACHE / f"ray-{uuid.uuid4().hex}"
    if not options.dry_run:
        with layout.disk_errors(root):
            mark.parent.mkdir(exist_ok=True)
            mark.touch()
    try:
        yield mark
    finally:
        with suppress(OSError):
            mark.unlink()


def _endpoint(inputs: FileFinder, found: list[FoundFile]) -> str | None:
    """The workers ask the server that the driver listed, with keys of their own."""
    remote = next((file.remote for file in found if file.remote), None)
    return inputs.objects.bucket(remote.bucket).endpoint_url if remote else None


def _working_folder(found: list[FoundFile]) -> str | None:
    local = (file.path for file in found if not file.remote)
    return None if all(map(os.path.isabs, local)) else str(Path.cwd())


def _require_access(cluster: Cluster, job: Job, found: list[FoundFile]) -> None:
    samples = {file.path.rpartition(os.sep)[0]: file.path for file in found if not file.remote}
    paths = [job.folder] if job.folder else []
    paths += [str(Path(path).absolute()) for path in list(samples.values())[:_FOLDERS_CHECKED]]
    keys = {file.remote.bucket: file.remote.key for file in found if file.remote}
    for node, answer in cluster.on_each_node(tasks.obstacle, job, paths, keys).items():
        if isinstance(answer, str):
            raise Unavailable(f"The Ray node {node} {answer}")
        _require_shared(f"The Ray node {node}", answer)


def _require_shared(who: str, unseen: list[str]) -> None:
    """A file that is gone here too has only vanished."""
    for path in filter(os.path.exists, unseen):
        raise Unavailable(
            f"{who} cannot see {path}. Mount the inputs there under the same path, or ingest "
            "them from a bucket."
        )
