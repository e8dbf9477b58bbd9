"""The `_catalog` that the engine's uploader keeps beside its deposits, a shard for each day.

Hosts overwrite each other's shards and repeat rows, so it says nothing of what exists. Where it
has a row, though, that is the only record of what the engine wrote.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress

from manifold.buckets import Bucket, ObjectInfo
from manifold.errors import Forbidden, NotFound, TooLarge
from manifold.ingest import sources
from manifold.ingest.sources import Skip, add_notice
from manifold.schemas.ingest import IngestReport

FOLDER = "_catalog"

_SHARD = re.compile(rf"(.*/|){FOLDER}/[^/]+\.jsonl")
# <prefix>/<model>/<session>/<day>/<file name>
_DEPOSIT = re.compile(r"(.*/|)([^/]+/[^/]+/\d{4}-\d\d-\d\d/[^/]+)")
_SHA256 = re.compile(r"[0-9a-f]{64}")

Rows = list[tuple[str, str]]
"""Keys, each with a sha256."""


def is_shard(key: str) -> bool:
    return _SHARD.fullmatch(key) is not None


class Shards:
    """A shard is downloaded again only when it changes."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[str, Rows]] = {}

    def digests(
        self, bucket: Bucket, listed: list[ObjectInfo], report: IngestReport
    ) -> dict[str, tuple[str, ...]]:
        """Every sha256 that is on record for each key."""
        found: defaultdict[str, set[str]] = defaultdict(set)
        for shard in _shards_of(bucket, listed, report):
            try:
                for key, digest in self._rows(bucket, shard, report):
                    found[key].add(digest)
            except (Forbidden, NotFound, TooLarge) as problem:
                add_notice(report, f"{bucket.url}/{shard.key}", _unchecked(str(problem)))
        return {key: tuple(sorted(digests)) for key, digests in found.items()}

    def _rows(self, bucket: Bucket, shard: ObjectInfo, report: IngestReport) -> Rows:
        url = f"{bucket.url}/{shard.key}"
        if url not in self._read or self._read[url][0] != shard.etag:
            sources.require_size(shard.size)
            lines = [line for line in bucket.get(shard.key).splitlines() if line.strip()]
            prefix = shard.key[: shard.key.rindex(f"{FOLDER}/")]
            rows = [row for line in lines if (row := _row(line, prefix))]
            if len(rows) < len(lines):
                broken = f"Of its {len(lines):,} rows, {len(lines) - len(rows):,} cannot be read."
                add_notice(report, url, _unchecked(broken))
            self._read[url] = shard.etag, rows
        return self._read[url][1]


def _shards_of(bucket: Bucket, listed: list[ObjectInfo], report: IngestReport) -> list[ObjectInfo]:
    """Those in the listing, and those above it if the URL named one model, day or deposit."""
    found = [each for each in listed if is_shard(each.key)]
    folders = {f"{match[1]}{FOLDER}/" for each in listed if (match := _DEPOSIT.fullmatch(each.key))}
    for folder in sorted(folders - {shard.key.rpartition("/")[0] + "/" for shard in found}):
        try:
            found += [each for each in bucket.list(folder) if is_shard(each.key)]
        except Forbidden as problem:
            add_notice(report, f"{bucket.url}/{folder}", _unchecked(str(problem)))
    return found


def _row(line: bytes, prefix: str) -> tuple[str, str] | None:
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        row = json.loads(line)
        # The deposits may have been copied from under another prefix since.
        deposit, digest = _DEPOSIT.fullmatch(row["key"]), row["sha256"].lower()
        if _SHA256.fullmatch(digest):
            return prefix + deposit[2] if deposit else row["key"], digest
    return None


def _unchecked(cause: str) -> Skip:
    return Skip("unchecked", f"Deposits may go unchecked against this catalog. {cause}")
