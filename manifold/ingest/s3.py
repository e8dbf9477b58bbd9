"""Listing and downloading a bucket's objects as if they were files. No object is changed.

A deposit is checked against the sha256 that the engine's uploader recorded for it, if any.
"""

import hashlib
import io
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

from manifold.buckets import Bucket, ObjectInfo
from manifold.engines.protocol import CONTROL_FOLDER
from manifold.errors import (
    Damaged,
    Forbidden,
    InvalidInput,
    ManifoldError,
    NotFound,
    TooLarge,
    Unavailable,
)
from manifold.ingest import sources
from manifold.ingest.sources import FoundFile, S3Object, Skip, SourceFile, add_notice
from manifold.schemas.ingest import IngestReport
from manifold.storage import layout, threads

_DOWNLOADS = 8
_OBJECTS_AHEAD = 32
_BYTES_AHEAD = 128 * 2**20
_PEEK_ABOVE_BYTES = 2**20
_MAX_FAILURES_IN_A_ROW = 8
_SNAPSHOT = re.compile(r"(.*/|)snapshots/[^/]+\.json")
_PACK = re.compile(r"(.*/|)packs/.+")
_CATALOG_FOLDER = "_catalog"

_SHARD = re.compile(rf"(.*/|){_CATALOG_FOLDER}/[^/]+\.jsonl")
# <prefix>/<model>/<session>/<day>/<file name>
_DEPOSIT_KEY = re.compile(r"(.*/|)([^/]+/[^/]+/\d{4}-\d\d-\d\d/[^/]+)")
_SHA256 = re.compile(r"[0-9a-f]{64}")

_Rows = list[tuple[str, str]]
"""Object keys, each with a sha256."""

Download = tuple[FoundFile, Future[SourceFile]]


class S3Reader:
    """Finds and reads the objects under `s3://` URLs on one endpoint."""

    def __init__(self, endpoint_url: str | None) -> None:
        self._endpoint_url = endpoint_url
        self._buckets: dict[str, Bucket] = {}
        self._checksums = _Checksums()

    def bucket(self, name: str) -> Bucket:
        if name not in self._buckets:
            self._buckets[name] = Bucket(f"s3://{name}", self._endpoint_url)
        return self._buckets[name]

    def find(self, urls: Iterable[str], report: IngestReport) -> list[FoundFile]:
        """List the objects under each URL, in the order that a folder on disk would give."""
        found = []
        for url in urls:
            try:
                found += self._find(url, report)
            except ManifoldError as problem:
                add_notice(report, url, problem)
        return found

    def read(self, files: Iterable[FoundFile], report: IngestReport) -> Iterator[SourceFile]:
        """Yield the objects in order, downloading a few ahead.

        After several failures in a row the rest are refused untried, since in an outage each would
        wait out its retries.
        """
        files, failures = iter(files), 0
        ahead: deque[Download] = deque()
        with closing(_Pool(_DOWNLOADS)) as pool:
            while failures < _MAX_FAILURES_IN_A_ROW:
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
        digests = self._checksums.by_key(bucket, listed, report)
        return [
            FoundFile(f"{bucket.url}/{o.key}", by_name, S3Object(name, *o, digests.get(o.key, ())))
            for o in sorted(listed, key=_disk_order)
            if by_name or not (o.key.endswith("/") or _is_shard(o.key))
        ]


class _Pool(ThreadPoolExecutor):
    def close(self) -> None:
        """Shut down without waiting for downloads that nobody wants any more."""
        self.shutdown(wait=False, cancel_futures=True)


def _remote(file: FoundFile) -> S3Object:
    assert file.remote is not None
    return file.remote


def _has_room(ahead: deque[Download]) -> bool:
    size = sum(_remote(file).size for file, _ in ahead)
    return len(ahead) < _OBJECTS_AHEAD and size < _BYTES_AHEAD


def _disk_order(listed: ObjectInfo) -> tuple[list[str], str]:
    """Sort a folder's own files before its subfolders."""
    *folders, name = listed.key.split("/")
    return folders, name


def _without_stores(
    bucket: Bucket, top: str, listed: list[ObjectInfo], report: IngestReport
) -> list[ObjectInfo]:
    """Leave out Manifold's own objects. A backup gets a hint, since it does hold States."""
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
    """Download an object, check its sha256, and tell its kind."""
    remote = _remote(file)
    try:
        if remote.size > _PEEK_ABOVE_BYTES and not remote.key.endswith(".safetensors"):
            # Its start is enough to pass over, say, a large archive.
            sources.identify(file, io.BytesIO(bucket.get(remote.key, range(2**16))), remote.size)
        sources.require_size(remote.size)
        data = bucket.get(remote.key)
    except NotFound:
        raise sources.vanished() from None
    if remote.sha256s and (digest := hashlib.sha256(data).hexdigest()) not in remote.sha256s:
        raise Damaged(
            f"It does not match its sha256 in {_CATALOG_FOLDER}: that is {remote.sha256s[0]}, and "
            f"the object's is {digest}. Upload the deposit again, or if you replaced it on "
            "purpose, delete its row."
        )
    return sources.identify(file, io.BytesIO(data), len(data))


class _Checksums:
    """The `_catalog` that the engine's uploader keeps beside its deposits, a shard for each day.

    Hosts overwrite each other's shards and repeat rows, so it says nothing of what exists. Where it
    has a row, though, that is the only record of what the engine wrote. A shard is downloaded again
    only when it changes.
    """

    def __init__(self) -> None:
        self._cache: dict[str, tuple[str, _Rows]] = {}

    def by_key(
        self, bucket: Bucket, listed: list[ObjectInfo], report: IngestReport
    ) -> dict[str, tuple[str, ...]]:
        """Return every sha256 that is on record for each key."""
        found: defaultdict[str, set[str]] = defaultdict(set)
        for shard in _shards_of(bucket, listed, report):
            try:
                for key, digest in self._rows(bucket, shard, report):
                    found[key].add(digest)
            except (Forbidden, NotFound, TooLarge) as problem:
                add_notice(report, f"{bucket.url}/{shard.key}", _unchecked(str(problem)))
        return {key: tuple(sorted(by_key)) for key, by_key in found.items()}

    def _rows(self, bucket: Bucket, shard: ObjectInfo, report: IngestReport) -> _Rows:
        url = f"{bucket.url}/{shard.key}"
        if url not in self._cache or self._cache[url][0] != shard.etag:
            sources.require_size(shard.size)
            lines = [line for line in bucket.get(shard.key).splitlines() if line.strip()]
            prefix = shard.key[: shard.key.rindex(f"{_CATALOG_FOLDER}/")]
            rows = [row for line in lines if (row := _parse_row(line, prefix))]
            if len(rows) < len(lines):
                broken = f"Of its {len(lines):,} rows, {len(lines) - len(rows):,} cannot be read."
                add_notice(report, url, _unchecked(broken))
            self._cache[url] = shard.etag, rows
        return self._cache[url][1]


def _is_shard(key: str) -> bool:
    return _SHARD.fullmatch(key) is not None


def _shards_of(bucket: Bucket, listed: list[ObjectInfo], report: IngestReport) -> list[ObjectInfo]:
    """Return the shards in a listing, and those above it if the URL named a model, day or file."""
    found = [each for each in listed if _is_shard(each.key)]
    folders = {
        f"{match[1]}{_CATALOG_FOLDER}/"
        for each in listed
        if (match := _DEPOSIT_KEY.fullmatch(each.key))
    }
    for folder in sorted(folders - {shard.key.rpartition("/")[0] + "/" for shard in found}):
        try:
            found += [each for each in bucket.list(folder) if _is_shard(each.key)]
        except Forbidden as problem:
            add_notice(report, f"{bucket.url}/{folder}", _unchecked(str(problem)))
    return found


def _parse_row(line: bytes, prefix: str) -> tuple[str, str] | None:
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        row = json.loads(line)
        # The deposits may have been copied from under another prefix since.
        deposit, digest = _DEPOSIT_KEY.fullmatch(row["key"]), row["sha256"].lower()
        if _SHA256.fullmatch(digest):
            return prefix + deposit[2] if deposit else row["key"], digest
    return None


def _unchecked(cause: str) -> Skip:
    return Skip("unchecked", f"Deposits may go unchecked against this catalog. {cause}")
