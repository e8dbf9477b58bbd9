"""Reading a bucket as if it were a folder. Nothing here changes an object."""

import hashlib
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial

from manifold.buckets import Bucket, ObjectInfo
from manifold.engines.protocol import CONTROL_FOLDER
from manifold.errors import Damaged, InvalidInput, ManifoldError, NotFound, Unavailable
from manifold.ingest import shards, sources
from manifold.ingest.sources import FoundFile, S3Object, Skip, SourceFile, add_notice
from manifold.schemas.ingest import IngestReport
from manifold.storage import layout, threads

_DOWNLOADS = 8
_OBJECTS_AHEAD = 32
_BYTES_AHEAD = 128 * 2**20
_WORTH_A_PEEK = 2**20
_FAILURES_IN_AN_OUTAGE = 8
_SNAPSHOT = re.compile(r"(.*/|)snapshots/[^/]+\.json")
_PACK = re.compile(r"(.*/|)packs/.+")

Download = tuple[FoundFile, Future[SourceFile]]


class S3Reader:
    def __init__(self, endpoint_url: str | None) -> None:
        self._endpoint_url = endpoint_url
        self._buckets: dict[str, Bucket] = {}
        self._shards = shards.Shards()

    def bucket(self, name: str) -> Bucket:
        if name not in self._buckets:
            self._buckets[name] = Bucket(f"s3://{name}", self._endpoint_url)
        return self._buckets[name]

    def find(self, urls: Iterable[str], report: IngestReport) -> list[FoundFile]:
        found = []
        for url in urls:
            try:
                found += self._find(url, report)
            except ManifoldError as problem:
                add_notice(report, url, problem)
        return found

    def read(self, files: Iterable[FoundFile], report: IngestReport) -> Iterator[SourceFile]:
        """In order. An outage is given up on, since each object would wait out its retries."""
        files, failures = iter(files), 0
        ahead: deque[Download] = deque()
        with closing(_Pool(_DOWNLOADS)) as pool:
            while failures < _FAILURES_IN_AN_OUTAGE:
                while _has_room(ahead) and (file := next(files, None)):
                    fetch = partial(_fetch, self.bucket(_remote(file).bucket))
                    ahead.append((file, threads.submit_or_run(pool, fetch, file)))
                if not ahead:
                    return
                file, download = ahead.popleft()
                try:
                    yield download.result()
                    failures = 0
                except (Skip, ManifoldError) as problem:
                    add_notice(report, file.path, problem)
                    failures = failures + 1 if isinstance(problem, Unavailable) else failures
        outage = Unavailable("It was not read, as the bucket had stopped answering. Ingest again.")
        for file in [*(file for file, _ in ahead), *files]:
            add_notice(report, file.path, outage)

    def _find(self, url: str, report: IngestReport) -> list[FoundFile]:
        name, _, path = url[len("s3://") :].partition("/")
        bucket, folder = self.bucket(name), path.strip("/")
        listed, by_name = list(bucket.list(f"{folder}/" if folder else "")), False
        if folder and not listed:
            first = next(bucket.list(folder), None)
            if first is None or first.key != folder:
                raise NotFound("There is no such object, and none under it. Check the URL.")
            listed, by_name = [first], True
        else:
            listed = _without_stores(bucket, folder, listed, report)
        digests = self._shards.digests(bucket, listed, report)
        return [
            FoundFile(f"{bucket.url}/{o.key}", by_name, S3Object(name, *o, digests.get(o.key, ())))
            for o in sorted(listed, key=_as_on_disk)
            if by_name or not (o.key.endswith("/") or shards.is_shard(o.key))
        ]


class _Pool(ThreadPoolExecutor):
    def close(self) -> None:
        """Without waiting for downloads that nobody wants any more."""
        self.shutdown(wait=False, cancel_futures=True)


def _remote(file: FoundFile) -> S3Object:
    assert file.remote is not None
    return file.remote


def _has_room(ahead: deque[Download]) -> bool:
    size = sum(_remote(file).size for file, _ in ahead)
    return len(ahead) < _OBJECTS_AHEAD and size < _BYTES_AHEAD


def _as_on_disk(listed: ObjectInfo) -> tuple[list[str], str]:
    """A folder's own files come before its folders."""
    *folders, name = listed.key.split("/")
    return folders, name


def _without_stores(
    bucket: Bucket, top: str, listed: list[ObjectInfo], report: IngestReport
) -> list[ObjectInfo]:
    """Manifold's own objects are no input. A backup gets a hint, since it does hold States."""
    keys = {each.key for each in listed}
    backups = _folders(_SNAPSHOT, keys) & _folders(_PACK, keys)
    own = [backup + part for backup in backups for part in ("snapshots/", "packs/")]
    folders = (key.removesuffix(layout.CATALOG) for key in keys if key.endswith(layout.CATALOG))
    own += [folder for folder in folders if folder + layout.WRITE_LOCK in keys]
    prefixes = tuple(own)
    rest = [
        each
        for each in listed
        if not each.key.startswith(prefixes)
        and CONTROL_FOLDER not in each.key[len(top) :].split("/")
    ]
    for backup in sorted(backups):
        url = f"{bucket.url}/{backup}".rstrip("/")
        hint = f"It is a Manifold backup, which ingest does not read. Run `manifold pull {url}`."
        was_meant = not rest or backup.rstrip("/") == top
        add_notice(report, url, InvalidInput(hint) if was_meant else Skip("backup", hint))
    return rest


def _folders(pattern: re.Pattern[str], keys: Iterable[str]) -> set[str]:
    return {match[1] for key in keys if (match := pattern.fullmatch(key))}


def _fetch(bucket: Bucket, file: FoundFile) -> SourceFile:
    remote = _remote(file)
    try:
        if remote.size > _WORTH_A_PEEK and not remote.key.endswith(".safetensors"):
            # Its start is enough to pass over, say, a large archive.
            sources.read(file, io.BytesIO(bucket.get(remote.key, range(2**16))), remote.size)
        sources.require_size(remote.size)
        data = bucket.get(remote.key)
    except NotFound:
        raise sources.vanished() from None
    if remote.sha256s and (digest := hashlib.sha256(data).hexdigest()) not in remote.sha256s:
        raise Damaged(
            f"It does not match its sha256 in {shards.FOLDER}: that is {remote.sha256s[0]}, and "
            f"the object's is {digest}. Upload the deposit again, or if you replaced it on "
            "purpose, delete its row."
        )
    return sources.read(file, io.BytesIO(data), len(data))
