"""Spreading an ingest's reading, decoding and writing of tensors over a Ray cluster.

Workers decode while the store is unlocked, and keep the tensors. The driver, which never sees one,
then takes the write lock and checks their drafts as a local ingest does, which gives each its seq.
Workers write the rows that were accepted, and the driver commits.

The driver alone writes the catalog, which bounds the speed-up. Until the commit, the cluster holds
every tensor and the driver every catalog row. Large files of arrays, and those that need a model's
declared block count, are left to the driver, which commits them afterwards.
"""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from manifold.cluster import Cluster, connect
from manifold.errors import ManifoldError, Unavailable
from manifold.ingest.decode import DecodedFile, decode_files, with_model
from manifold.ingest.find import FileFinder, Progress
from manifold.ingest.sources import FoundFile, SourceFile
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.states import StateDraft
from manifold.storage import layout, remote_drafts
from manifold.storage.remote_drafts import Destination, NumberedDrafts, RemoteDraft

# At a width of 5376, this many make a fragment that Lance's optimize leaves alone.
_FILES_PER_TASK = 512
_BYTES_PER_TASK = 64 * 2**20
_FOLDERS_CHECKED = 1000

_Tensors = Mapping[str, bytes]
"""Tensors by their hashes. They stay in Ray's object store from decoding to writing."""

_Outcome = DecodedFile | SourceFile | IngestReport
"""A file, or the notices that come before the next one."""


@dataclass(frozen=True, slots=True)
class _Settings:
    """What every task is told."""

    options: IngestOptions
    endpoint_url: str | None
    folder: str | None
    """The driver's working folder, if a path is relative to it."""
    marker: Path
    """A file that the driver has put in the store, which no other folder of that name has."""


class ClusterJob:
    """The driver's side of one ingest. Call `decode`, and then `write_fragments`."""

    def __init__(self, cluster: Cluster, options: IngestOptions, marker: Path) -> None:
        self._cluster = cluster
        self._settings = _Settings(options, None, None, marker)
        self._tensors: list[Any] = []  # A reference to what each decoding task holds.

    def decode(
        self,
        finder: FileFinder,
        found: list[FoundFile],
        report: IngestReport,
        progress: Progress | None,
    ) -> Iterator[DecodedFile | SourceFile]:
        """Read and decode the files on the workers, and wait for all of them.

        Returns what `decode_files` would, but with drafts that lack their tensors.
        """
        cluster = self._cluster
        self._settings = settings = replace(
            self._settings, endpoint_url=_endpoint(finder, found), folder=_working_folder(found)
        )
        _require_access(cluster, settings, found)
        groups = list(_split(found))
        started = [
            cluster.start(decode_task, settings, holder, files, num_returns=2)
            for holder, files in enumerate(groups)
        ]
        self._tensors = [tensors for _, tensors in started]
        outcomes: list[_Outcome] = []
        done = 0
        for files, (result, tensors) in zip(groups, started, strict=True):
            outcomes += _with_remote_ids(cluster, tensors, cluster.result(result))
            done += len(files)
            if progress:
                progress(done, len(found))
        notices = (n for each in outcomes if isinstance(each, IngestReport) for n in each.skipped)
        _require_visible("A Ray worker", [n.path for n in notices if n.code == "vanished"])
        return _replay(outcomes, report)

    def write_fragments(self, destination: Destination, drafts: NumberedDrafts) -> list[object]:
        """Have the workers write these drafts' tensors, and return the Lance fragments in order."""
        cluster = self._cluster
        started = [
            cluster.start(write_task, self._settings, self._tensors[holder], destination, [*group])
            for holder, group in groupby(drafts, lambda each: each[1].holder)
        ]
        return [fragment for reference in started for fragment in cluster.result(reference)]


@contextmanager
def start_job(address: str, root: Path, options: IngestOptions) -> Iterator[ClusterJob]:
    """Join the cluster at `address` for one ingest into the store at `root`."""
    with connect(address, "Nothing was stored.") as cluster, _marker_file(root, options) as marker:
        yield ClusterJob(cluster, options, marker)


@contextmanager
def _marker_file(root: Path, options: IngestOptions) -> Iterator[Path]:
    """Put a file in the store, by which a worker knows that it sees the same folder."""
    marker = root / layout.CACHE / f"ray-{uuid.uuid4().hex}"
    if not options.dry_run:
        with layout.disk_errors(root):
            marker.parent.mkdir(exist_ok=True)
            marker.touch()
    try:
        yield marker
    finally:
        with suppress(OSError):
            marker.unlink()


def _endpoint(finder: FileFinder, found: list[FoundFile]) -> str | None:
    """Return the S3 endpoint that the driver listed. Workers use it with keys of their own."""
    remote = next((file.remote for file in found if file.remote), None)
    return finder.s3.bucket(remote.bucket).endpoint_url if remote else None


def _working_folder(found: list[FoundFile]) -> str | None:
    local = (file.path for file in found if not file.remote)
    return None if all(map(os.path.isabs, local)) else str(Path.cwd())


def _require_access(cluster: Cluster, settings: _Settings, found: list[FoundFile]) -> None:
    """Check that every node can reach the store and the inputs, before any work starts."""
    samples = {file.path.rpartition(os.sep)[0]: file.path for file in found if not file.remote}
    paths = [settings.folder] if settings.folder else []
    paths += [str(Path(path).absolute()) for path in list(samples.values())[:_FOLDERS_CHECKED]]
    keys = {file.remote.bucket: file.remote.key for file in found if file.remote}
    for node, answer in cluster.on_each_node(_probe_task, settings, paths, keys).items():
        if isinstance(answer, str):
            raise Unavailable(f"The Ray node {node} {answer}")
        _require_visible(f"The Ray node {node}", answer)


def _require_visible(who: str, unseen: list[str]) -> None:
    """Fail if a worker lacks a path that exists here. One that is gone here too has vanished."""
    for path in filter(os.path.exists, unseen):
        raise Unavailable(
            f"{who} cannot see {path}. Mount the inputs there under the same path, or ingest "
            "them from a bucket."
        )


def _split(found: list[FoundFile]) -> Iterator[list[FoundFile]]:
    """Split the files into a group for each task."""
    group, size = [], 0
    for file in found:
        group.append(file)
        with suppress(OSError):  # Its worker will say what is wrong with it.
            size += file.remote.size if file.remote else Path(file.path).stat().st_size
        if len(group) >= _FILES_PER_TASK or size >= _BYTES_PER_TASK:
            yield group
            group, size = [], 0
    if group:
        yield group


@dataclass(frozen=True, slots=True)
class _RemoteFile(DecodedFile):
    """A file that names no model. A worker must hash its tensors anew for another model name."""

    ids_for_model: Callable[[str], dict[str, str]]

    def drafts_for_model(self, model: str) -> list[StateDraft]:
        if model == self.drafts[0].payload.source_model:
            return self.drafts
        ids = self.ids_for_model(model)
        return [
            replace(o, payload=replace(o.payload, source_model=model), known_id=ids[o.id])
            for o in cast(list[RemoteDraft], self.drafts)
        ]


def _with_remote_ids(
    cluster: Cluster, tensors: Any, outcomes: list[_Outcome]
) -> Iterator[_Outcome]:
    """Let each file that names no model ask a worker for its ids, once for each model name."""
    unnamed: list[StateDraft] = []
    ask = cache(lambda model: cluster.result(cluster.start(_ids_task, tensors, unnamed, model)))
    for file in outcomes:
        if isinstance(file, DecodedFile) and not file.names_its_model:
            unnamed += file.drafts
            file = _RemoteFile(file.path, file.size, file.drafts, False, ask, reading=file.reading)
        yield file


def _replay(outcomes: list[_Outcome], report: IngestReport) -> Iterator[DecodedFile | SourceFile]:
    """Yield the files, and add the workers' notices to the report in their places between them."""
    for outcome in outcomes:
        if isinstance(outcome, IngestReport):
            report.skipped += outcome.skipped
            report.failed += outcome.failed
        else:
            yield outcome


# The rest runs on the workers. A task may run twice, and none opens the catalog.


def _probe_task(
    settings: _Settings, paths: Sequence[str], keys: Mapping[str, str]
) -> str | list[str]:
    """Return why this node cannot do the job, or else those of `paths` that it lacks."""
    if problem := _store_problem(settings):
        return problem
    for bucket, key in keys.items():
        try:
            next(FileFinder(settings.endpoint_url).s3.bucket(bucket).list(key), None)
        except ManifoldError as error:
            return f"cannot read the bucket with its own AWS settings. {error}"
    return [path for path in paths if not os.path.lexists(path)]


def decode_task(
    settings: _Settings, holder: int, files: list[FoundFile]
) -> tuple[list[_Outcome], _Tensors]:
    """Decode files. Returns their outcomes in order, without tensors, and the tensors apart."""
    _require_store(settings)
    outcomes: list[_Outcome] = []
    tensors: dict[str, bytes] = {}
    with chdir(settings.folder) if settings.folder else nullcontext():
        for outcome in _outcomes(settings, files):
            if isinstance(outcome, DecodedFile):
                remotes = [RemoteDraft.of(draft, holder) for draft in outcome.drafts]
                for remote, draft in zip(remotes, outcome.drafts, strict=True):
                    tensors[remote.hash] = draft.payload.tensor.tobytes()
                outcome = replace(outcome, drafts=[*remotes])
            outcomes.append(outcome)
    return outcomes, tensors


def _ids_task(tensors: _Tensors, drafts: Sequence[RemoteDraft], model: str) -> dict[str, str]:
    """Map each draft's id to the one that it would have under this name for its model."""
    return {
        each.id: with_model(each.with_tensor(_tensor(tensors, each)), model).id for each in drafts
    }


def write_task(
    settings: _Settings, tensors: _Tensors, destination: Destination, drafts: NumberedDrafts
) -> list[object]:
    """Write these drafts' tensors into the store's folder, and return their Lance fragments."""
    _require_store(settings)
    return remote_drafts.write_fragments(
        destination, [(seq, each.with_tensor(_tensor(tensors, each))) for seq, each in drafts]
    )


def _outcomes(settings: _Settings, files: list[FoundFile]) -> Iterator[_Outcome]:
    """Decode files, keeping each notice in its place, so that the report reads as a local one."""
    report = IngestReport()
    read = FileFinder(settings.endpoint_url).read(files, report)
    for file in decode_files(read, settings.options, report):
        if report.skipped or report.failed:
            yield report.model_copy()
            report.skipped, report.failed = [], []
        yield file
    yield report


def _tensor(tensors: _Tensors, draft: RemoteDraft) -> bytes:
    if draft.hash not in tensors:
        raise Unavailable(
            f"A worker was lost, and {draft.source} could not be read again as it was. Nothing "
            "was stored. Ingest again."
        )
    return tensors[draft.hash]


def _store_problem(settings: _Settings) -> str | None:
    root = settings.marker.parents[1]
    if settings.options.dry_run or (settings.marker.exists() and os.access(root, os.W_OK)):
        return None
    return f"cannot write to the store at {root}. Mount that folder there, under the same path."


def _require_store(settings: _Settings) -> None:
    """Check that this worker can write to the store, as it may have joined after the probe.

    This also ends the tasks of an ingest that has failed, since its marker is gone. `ray.cancel`
    would too, but it can abort the driver when it meets a task that is just finishing.
    """
    if problem := _store_problem(settings):
        raise Unavailable(f"A Ray worker {problem}")
